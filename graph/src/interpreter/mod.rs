//! The reference interpreter: slow and plainly right. Floats accumulate in `f64`.

mod arithmetic;
mod movement;
mod program;
mod structure;

use crate::decompose::decompose;
use crate::error::ensure;
use crate::passes::on_codes;
use crate::{Bindings, Builder, DType, Error, Graph, Node, Op, Result, Shape, Size, Tensor, Type, Value};

/// Runs `graph` on one tensor for each input, and returns one for each output.
pub fn interpret(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    interpret_bound(graph, inputs, &graph.bind(inputs)?)
}

/// Like [`interpret`] with sizes that are already bound, as they are for a part of a larger graph.
pub fn interpret_bound(graph: &Graph, inputs: &[Tensor], bindings: &Bindings) -> Result<Vec<Tensor>> {
    let mut known = vec![None; graph.len()];
    for ((name, node), tensor) in graph.inputs().zip(inputs) {
        let fits = tensor.dtype() == node.dtype() && *tensor.shape() == bindings.shape(node.shape())?;
        ensure!(fits, "input {name:?} must be {}, not {} {}", node.ty(), tensor.dtype(), tensor.shape());
        known[node.index()] = Some(tensor.clone());
    }
    let structure = graph.nodes().filter(|node| node.op().is_structure());
    let roots: Vec<Value> = graph.outputs().map(|(_, node)| node).chain(structure).map(Node::value).collect();
    let mut values = evaluate_ancestors(graph, known, &roots, &mut bindings.clone())?;
    values.truncate(graph.outputs().len());
    Ok(values)
}

/// The values of `roots`, given those of the inputs that they depend on. Other values go after their last use.
pub(crate) fn evaluate_ancestors(
    graph: &Graph,
    mut known: Vec<Option<Tensor>>,
    roots: &[Value],
    bindings: &mut Bindings,
) -> Result<Vec<Tensor>> {
    let mut needed = graph.ancestors(roots.iter().copied(), |index| known[index].is_some());
    needed.iter_mut().zip(&known).for_each(|(needed, known)| *needed &= known.is_none());
    let nodes = || graph.nodes().filter(|node| needed[node.index()]);
    let mut last_use = vec![0; graph.len()];
    nodes().for_each(|node| node.inputs().for_each(|input| last_use[input.index()] = node.index()));
    roots.iter().for_each(|root| last_use[root.index()] = usize::MAX);

    let missing = || Error::Invalid("an input is missing".into());
    // The results of the latest branch or loop, whose `Result` nodes follow it at once.
    let mut results = Vec::new();
    for node in nodes() {
        let inputs: Option<Vec<Tensor>> = node.inputs().map(|input| known[input.index()].clone()).collect();
        let inputs = inputs.ok_or_else(missing)?;
        let result = match node.op() {
            op if op.is_structure() => structure::evaluate(op, &inputs, &mut results, bindings),
            op => evaluate(op, &inputs, node.ty(), bindings),
        };
        known[node.index()] = Some(result.map_err(|error| error.at(&node.origins()[0]))?);
        if node.op().is_structure() {
            graph.check(bindings)?;
        }
        for input in node.inputs().filter(|input| last_use[input.index()] == node.index()) {
            known[input.index()] = None;
        }
    }
    roots.iter().map(|root| known[root.index()].clone().ok_or_else(missing)).collect()
}

/// The result of one operation.
pub(crate) fn evaluate(op: &Op, inputs: &[Tensor], ty: &Type, bindings: &Bindings) -> Result<Tensor> {
    let (dtype, shape) = (ty.dtype, bindings.shape(&ty.shape)?);
    if shape.elements() == 0 {
        return Ok(Tensor::zeros(dtype, shape)?);
    }
    if dtype.is_storage() && matches!(op, Op::Pad { .. } | Op::Concat { .. }) {
        let codes = inputs.iter().map(Tensor::codes).collect::<Result<Vec<_>, _>>()?;
        let moved = evaluate(&on_codes(op, dtype)?, &codes, &Type::new(DType::U8, &ty.shape), bindings)?;
        return Ok(Tensor::from_codes(dtype, &moved)?);
    }
    match op {
        Op::Input | Op::Measure(_) | Op::Control(_) | Op::Result { .. } => Err(Error::NeedsExample),
        Op::Constant(tensor) => Ok(tensor.clone()),
        Op::Map(program) => arithmetic::map(program, inputs, shape, bindings),
        Op::Formula { program, tables } => program::run(program, inputs, *tables, shape, bindings),
        Op::Custom(operator) if operator.has_function() => operator.call(inputs, dtype, &shape),
        Op::Reduce { op, axes } => arithmetic::reduce(*op, axes, &inputs[0], dtype, shape),
        Op::Scan(op) => arithmetic::scan(*op, &inputs[0]),
        Op::Sort { descending } => arithmetic::sort(&inputs[0], *descending),
        Op::MatMul => arithmetic::matmul(&inputs[0], &inputs[1], dtype, shape),
        Op::View(view) => movement::view(view, &inputs[0], shape, bindings),
        Op::Pad { before, value } => movement::pad(&inputs[0], &bindings.shape(before)?, *value, shape),
        Op::Concat { axis } => movement::concat(inputs, *axis, shape),
        Op::Gather { axis } => movement::gather(&inputs[0], &inputs[1], *axis, shape),
        Op::Scatter { axis, combine } => movement::scatter(&inputs[0], &inputs[1], &inputs[2], *axis, *combine),
        Op::Conv { .. } | Op::Pool { .. } | Op::PackedMatMul { .. } | Op::Attention { .. } | Op::Custom(_) => {
            composite(op, inputs, dtype, &shape, bindings)
        }
        Op::Softmax | Op::Norm { .. } => composite(op, &[inputs[0].cast(DType::F64)?], dtype, &shape, bindings),
    }
}

/// Interprets the decomposition for these very sizes.
fn composite(op: &Op, inputs: &[Tensor], dtype: DType, shape: &Shape, bindings: &Bindings) -> Result<Tensor> {
    let mut op = op.clone();
    for size in op.sizes_mut() {
        *size = Size::from(bindings.value(size)?);
    }
    let g = Builder::new();
    let vars = inputs.iter().enumerate().map(|(i, tensor)| g.input(&i.to_string(), tensor.dtype(), tensor.shape()));
    let ty = Type::new(dtype, Shape::from_iter(shape.iter().map(Size::from)));
    if let Some(result) = decompose(&g, &op, &vars.collect::<Result<Vec<_>>>()?, &ty)? {
        g.output("result", result)?;
    }
    let result = interpret(&g.finish(), inputs)?.pop();
    result.ok_or_else(|| Error::Unsupported(format!("{} has no decomposition", op.name())))
}

/// `len` copies of `value`, or an error if memory runs out.
fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    values.try_reserve_exact(len).map_err(|_| ferrule_tensor_core::Error::OutOfMemory { bytes })?;
    values.resize(len, value);
    Ok(values)
}
