//! The reference interpreter: slow and plainly right. Floats accumulate in `f64`.

mod arithmetic;
mod control_flow;
mod movement;
mod program;
mod text;

use std::collections::HashMap;

use ferrule_tensor_core::limits::{self, Charge};

use crate::decompose::{decompose, define};
use crate::error::ensure;
use crate::{
    Bindings, Builder, DType, DeferredGuards, Error, Graph, Node, Op, RandomState, Result, Shape, Size, Tensor, Type,
    Value, Var,
};

/// Runs `graph` on one tensor for each input, and returns one for each output. A [`RandomState`] may be left out, to
/// draw afresh.
pub fn interpret(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    if inputs.len() + 1 == graph.inputs().len()
        && let Some(position) = graph.random_state_position()
    {
        let mut inputs = inputs.to_vec();
        inputs.insert(position, RandomState::fresh().to_tensor());
        return interpret(graph, &inputs);
    }
    match (graph.bind(inputs), &graph.open) {
        (Err(_), Some(open)) if inputs.len() == graph.inputs().len() => {
            let example = graph.inputs().map(|(name, _)| name.to_owned()).zip(inputs.iter().cloned()).collect();
            interpret(&open.for_example(&example)?, inputs)
        }
        (sizes, _) => interpret_bound(graph, inputs, &sizes?),
    }
}

/// Like [`interpret`] with sizes that are already bound, as they are for a part of a larger graph.
pub fn interpret_bound(graph: &Graph, inputs: &[Tensor], bindings: &Bindings) -> Result<Vec<Tensor>> {
    let mut known = HashMap::new();
    for ((name, node), tensor) in graph.inputs().zip(inputs) {
        let fits = tensor.dtype() == node.dtype() && *tensor.shape() == bindings.shape(node.shape())?;
        ensure!(fits, "input {name:?} must be {}, not {} {}", node.ty(), tensor.dtype(), tensor.shape());
        known.insert(node.value(), tensor.clone());
    }
    let control_flow = graph.nodes().filter(|node| node.op().is_control_flow());
    let roots: Vec<Value> = graph.outputs().map(|(_, node)| node).chain(control_flow).map(Node::value).collect();
    let guards = DeferredGuards::new(graph);
    let check = |node: Node<'_>, _: &Tensor, bindings: &Bindings| guards.check(node.op(), bindings);
    let mut values = evaluate_ancestors(graph, &known, &roots, &mut bindings.clone(), check)?;
    values.truncate(graph.outputs().len());
    values.iter().map(|value| Ok(value.detached()?)).collect()
}

/// The values of `roots`, given those of the inputs that they depend on. Other values are freed after their last use.
/// `observe` sees each node as soon as it has run.
pub(crate) fn evaluate_ancestors(
    graph: &Graph,
    known: &HashMap<Value, Tensor>,
    roots: &[Value],
    bindings: &mut Bindings,
    mut observe: impl FnMut(Node<'_>, &Tensor, &Bindings) -> Result<()>,
) -> Result<Vec<Tensor>> {
    let needed = graph.ancestors(roots, |value| known.contains_key(&value));
    let nodes = || needed.iter().map(|&value| graph.node(value));
    let reads = nodes().flat_map(|node| node.inputs().map(move |input| (input.value(), node.index())));
    let last_use: HashMap<Value, usize> = reads.chain(roots.iter().map(|&root| (root, usize::MAX))).collect();

    let mut live = HashMap::new();
    let value_of = |value: Value, live: &HashMap<Value, Tensor>| {
        live.get(&value).or_else(|| known.get(&value)).cloned().expect("a value stays until its last use")
    };
    // The results of the latest branch or loop, whose `TupleElement` nodes follow it directly.
    let mut results = Vec::new();
    for node in nodes() {
        let inputs: Vec<_> = node.inputs().map(|input| value_of(input.value(), &live)).collect();
        let result = match node.op() {
            op if op.is_control_flow() => control_flow::evaluate(op, &inputs, &mut results, bindings),
            op => evaluate(op, &inputs, node.ty(), bindings),
        };
        let result = result.map_err(|error| error.at(&node.origins()[0]))?;
        observe(node, &result, bindings)?;
        live.insert(node.value(), result);
        for input in node.inputs().filter(|input| last_use[&input.value()] == node.index()) {
            live.remove(&input.value());
        }
    }
    Ok(roots.iter().map(|&root| value_of(root, &live)).collect())
}

/// The result of one operation.
pub(crate) fn evaluate(op: &Op, inputs: &[Tensor], ty: &Type, bindings: &Bindings) -> Result<Tensor> {
    limits::check()?;
    let result = compute(op, inputs, ty, bindings);
    Tensor::check_all_unchanged(inputs)?;
    result
}

fn compute(op: &Op, inputs: &[Tensor], ty: &Type, bindings: &Bindings) -> Result<Tensor> {
    let dtype = ty.dtype;
    let shape = bindings.shape(&ty.shape)?;
    if shape.elements() == 0 {
        return Ok(Tensor::zeros(dtype, shape)?);
    }
    if dtype.is_storage() && matches!(op, Op::Pad { .. }) {
        let codes = inputs.iter().map(Tensor::codes).collect::<Result<Vec<_>, _>>()?;
        let moved = evaluate(&op.on_codes(dtype)?, &codes, &Type::new(DType::U8, &ty.shape), bindings)?;
        return Ok(Tensor::from_codes(dtype, &moved)?);
    }
    match op {
        Op::Input | Op::BindDim(_) | Op::Control(_) | Op::TupleElement { .. } => Err(Error::NeedsExample),
        Op::Constant(tensor) => Ok(tensor.clone()),
        Op::Map(program) => arithmetic::map(program, inputs, shape, bindings),
        Op::Formula { program, tables } => program::run(program, inputs, *tables, shape, bindings),
        Op::Custom(operator) if operator.has_function() => operator.call(inputs, dtype, &shape),
        Op::Reduce { op, axes } => arithmetic::reduce(*op, axes, &inputs[0], dtype, shape),
        Op::Scan(op) => arithmetic::scan(*op, &inputs[0]),
        Op::Sort { descending } => arithmetic::sort(&inputs[0], *descending),
        Op::Text(op) => text::evaluate(op, inputs, dtype, shape),
        Op::MatMul => arithmetic::matmul(&inputs[0], &inputs[1], dtype, shape),
        Op::View(view) => movement::view(view, &inputs[0], shape, bindings),
        Op::Pad { before, value } => movement::pad(&inputs[0], &bindings.shape(before)?, *value, shape),
        Op::Concat { axis } => Ok(Tensor::concat(inputs, *axis as i64)?),
        Op::Gather { axis } => movement::gather(&inputs[0], &inputs[1], *axis, shape),
        Op::Scatter { axis, combine } => movement::scatter(&inputs[0], &inputs[1], &inputs[2], *axis, *combine),
        Op::Conv { .. } | Op::Pool { .. } | Op::Algorithm(_) => composite(define, op, inputs, dtype, &shape, bindings),
        Op::QuantizedMatMul { .. } | Op::Attention { .. } | Op::Custom(_) => {
            composite(decompose, op, inputs, dtype, &shape, bindings)
        }
        Op::Softmax | Op::Norm { .. } | Op::GroupNorm { .. } => {
            composite(decompose, op, &[inputs[0].cast(DType::F64)?], dtype, &shape, bindings)
        }
    }
}

type Expansion = for<'g> fn(&'g Builder, &Op, &[Var<'g>], &Type) -> Result<Option<Var<'g>>>;

/// Interprets what `expand` builds for these very sizes.
fn composite(
    expand: Expansion,
    op: &Op,
    inputs: &[Tensor],
    dtype: DType,
    shape: &Shape,
    bindings: &Bindings,
) -> Result<Tensor> {
    let mut op = op.clone();
    for size in op.sizes_mut() {
        *size = Size::from(bindings.value(size)?);
    }
    let g = Builder::new();
    let vars = inputs.iter().enumerate().map(|(i, tensor)| g.input(&i.to_string(), tensor.dtype(), tensor.shape()));
    let ty = Type::new(dtype, shape.iter().map(Size::from).collect::<Shape<Size>>());
    if let Some(result) = expand(&g, &op, &vars.collect::<Result<Vec<_>>>()?, &ty)? {
        g.output("result", result)?;
    }
    let result = interpret(&g.finish(), inputs)?.pop();
    result.ok_or_else(|| Error::Unsupported(format!("{} has no decomposition", op.name())))
}

/// `len` copies of `value`, which count against the budget until the charge is dropped.
fn filled<T: Clone>(value: T, len: usize) -> Result<(Vec<T>, Charge)> {
    let (mut values, charge) = limits::reserve(len)?;
    values.resize(len, value);
    Ok((values, charge))
}
