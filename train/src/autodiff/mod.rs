//! Reverse-mode differentiation: one rule for each operation, which adds nodes to the graph that holds it.
//!
//! A rule takes a node and the gradient of its result, and gives a share to each value that the node was made of. Shares
//! are handed on from the latest node to the earliest, so that each node's are complete when its turn comes.

mod conv;
mod elementwise;
mod formulas;
mod matmul;
mod movement;
mod reductions;

use std::collections::{BTreeMap, HashMap};

use ferrule_runtime::graph::{Error, Op, Operator, Origin, ReduceOp, Result, Size, Var, View};

use crate::error::ensure;

/// The gradient of `output` with respect to each of `inputs`: zeros where it does not depend on one.
///
/// `seed` is the gradient of `output` itself, of its type and shape. Without one, that of the sum of its elements is taken.
/// Where an input is a reshaped or transposed value, all uses of that value count.
///
/// ```
/// use ferrule_runtime::graph::{Builder, DType, Tensor, interpret};
///
/// let g = Builder::new();
/// let x = g.input("x", DType::F32, [2])?;
/// g.output("slope", ferrule_train::gradients((x * x)?, None, &[x])?[0])?;
/// assert_eq!(interpret(&g.finish(), &[Tensor::vector(vec![1.0f32, 3.0])])?[0].to_vec::<f32>()?, [2.0, 6.0]);
/// # Ok::<(), ferrule_runtime::graph::Error>(())
/// ```
///
/// # Errors
/// If an operation between them has no gradient, the error names it and its node.
pub fn gradients<'g>(output: Var<'g>, seed: Option<Var<'g>>, inputs: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    let found = inputs.iter().zip(differentiate(output, seed, inputs)?);
    found.map(|(input, gradient)| gradient.map_or_else(|| zeros_like(*input), Ok)).collect()
}

/// The same value, through which no gradient flows.
pub fn without_gradient(x: Var<'_>) -> Result<Var<'_>> {
    let identity =
        Operator::new("WithoutGradient", |inputs| Ok(inputs[0].clone())).with_decomposition(|inputs| Ok(inputs[0]));
    x.builder().apply(&identity.with_gradient(|_, _| Ok(vec![None])), &[x])
}

/// Like [`gradients`], with `None` for the zeros.
pub(crate) fn differentiate<'g>(
    output: Var<'g>,
    seed: Option<Var<'g>>,
    inputs: &[Var<'g>],
) -> Result<Vec<Option<Var<'g>>>> {
    let g = output.builder();
    ensure!(output.dtype().is_float(), "{} has no gradient", output.ty());
    let seed = seed.map_or_else(|| g.scalar(output.dtype(), 1), Ok)?.broadcast_to(output.shape())?;
    ensure!(seed.dtype() == output.dtype(), "the gradient of {} cannot be {}", output.ty(), seed.ty());
    let views = inputs.iter().map(|&input| views_of(input)).collect::<Result<Vec<_>>>()?;
    let mut found: HashMap<usize, Option<Var<'g>>> = views.iter().map(|chain| (chain[0].index(), None)).collect();
    let mut paths = Paths(found.keys().map(|&index| (index, true)).collect());

    let mut pending = BTreeMap::from([(output.index(), (output, seed))]);
    while let Some((_, (node, gradient))) = pending.pop_last() {
        let origin = node.origins().remove(0);
        g.set_origin(Origin::new(format!("gradient of {}", origin.name()), origin.operator()));
        if let Some(total) = found.get_mut(&node.index()) {
            *total = Some(total.map_or(Ok(gradient), |total| total + gradient)?);
        }
        let wanted: Vec<_> = node.inputs().into_iter().map(|input| paths.reaches(input)).collect();
        if !wanted.contains(&true) {
            continue;
        }
        for (value, share) in shares(node, gradient, &wanted).map_err(|error| error.at(&origin))? {
            let total = pending.get(&value.index()).map_or(Ok(share), |&(_, total)| total + share)?;
            pending.insert(value.index(), (value, total));
        }
    }
    g.set_origins(&[]);
    let through = |gradient: Var<'g>, view: &Var<'g>| match view.op() {
        Op::View(View::Permute(order)) => gradient.permute(&order),
        _ => gradient.reshape(view.shape()),
    };
    views
        .iter()
        .map(|chain| found[&chain[0].index()].map(|own| chain[1..].iter().try_fold(own, through)).transpose())
        .collect()
}

/// The value that `input` renames, and the views that lead from there to it. The builder joins such views, so later nodes
/// need not read `input` itself.
fn views_of(input: Var<'_>) -> Result<Vec<Var<'_>>> {
    let source = |var: &Var<'_>| matches!(var.op(), Op::View(View::Reshape | View::Permute(_)));
    let mut chain: Vec<_> = std::iter::successors(Some(input), |var| source(var).then(|| var.inputs()[0])).collect();
    chain.reverse();
    ensure!(input.dtype().is_float(), "there is no gradient with respect to {}", input.ty());
    let is_folded = input.is_constant() || chain[0].op() == Op::View(View::Broadcast);
    ensure!(!is_folded, "there is no gradient with respect to a constant or a broadcast: make it an input");
    Ok(chain)
}

/// Whether each value, by its index, depends on an input of the differentiation through floats.
struct Paths(HashMap<usize, bool>);

impl Paths {
    fn reaches(&mut self, value: Var<'_>) -> bool {
        let mut stack = vec![value];
        while let Some(&top) = stack.last() {
            let carries =
                !self.0.contains_key(&top.index()) && (top.dtype().is_float() || matches!(top.op(), Op::Control(_)));
            let inputs = if carries { top.inputs() } else { Vec::new() };
            let depth = stack.len();
            stack.extend(inputs.iter().filter(|input| !self.0.contains_key(&input.index())));
            if stack.len() == depth {
                let reaches = inputs.iter().any(|input| self.0[&input.index()]);
                self.0.entry(top.index()).or_insert(reaches);
                stack.pop();
            }
        }
        self.0[&value.index()]
    }
}

/// Values that `node` was made of, each with its share of the node's `gradient`. Only `wanted` inputs need one.
fn shares<'g>(node: Var<'g>, gradient: Var<'g>, wanted: &[bool]) -> Result<Vec<(Var<'g>, Var<'g>)>> {
    let op = node.op();
    let inputs = node.inputs();
    let each = |rule: &dyn Fn(usize) -> Result<Option<Var<'g>>>| {
        let wanted = (0..inputs.len()).filter(|&input| wanted[input]);
        wanted.filter_map(|input| rule(input).map(|share| Some((inputs[input], share?))).transpose()).collect()
    };
    let only = |share: Result<Var<'g>>| Ok(vec![(inputs[0], share?)]);
    match &op {
        Op::Map(program) => each(&|input| formulas::gradient(node, program, 0, input, gradient)),
        Op::Formula { program, tables } => each(&|input| formulas::gradient(node, program, *tables, input, gradient)),
        Op::View(view) => only(movement::view(view, inputs[0], gradient)),
        Op::Pad { before, .. } => only(movement::pad(before, inputs[0], gradient)),
        Op::Concat { axis } => movement::concat(*axis, &inputs, gradient, wanted),
        Op::Gather { axis } => only(movement::gather(*axis, inputs[0], inputs[1], gradient)),
        Op::Scatter { axis, combine } => {
            each(&|input| movement::scatter(node, *axis, *combine, input, gradient).map(Some))
        }
        Op::Reduce { op, axes } => only(reductions::reduce(node, *op, axes, gradient)),
        Op::Scan(op) => only(reductions::scan(node, *op, gradient)),
        Op::Softmax => only(reductions::softmax(node, gradient)),
        Op::Norm { centered, epsilon } => only(reductions::norm(node, *centered, epsilon.to_f64(), gradient)),
        Op::MatMul => matmul::matmul(inputs[0], inputs[1], gradient, wanted),
        Op::Conv { windows, groups } => {
            let conv = conv::Conv { x: inputs[0], weights: inputs[1], windows, groups: *groups, gradient };
            each(&|input| if input == 0 { conv.of_picture() } else { conv.of_weights() }.map(Some))
        }
        Op::Pool { op, windows } if conv::is_small(windows) => only(conv::pool(inputs[0], *op, windows, gradient)),
        Op::Custom(operator) if let Some(given) = operator.gradient(&inputs, gradient) => {
            let given = given?;
            let fits =
                |(input, share): (&Var<'g>, &Option<Var<'g>>)| share.is_none_or(|share| share.ty() == input.ty());
            let is_sound = given.len() == inputs.len() && inputs.iter().zip(&given).all(fits);
            ensure!(is_sound, "{operator:?} gives the gradients {given:?} for the inputs {inputs:?}");
            each(&|input| Ok(given[input]))
        }
        // The definition computes again what its gradient needs, such as attention's weights, so none of it is kept.
        _ => {
            let name = if let Op::TupleElement { .. } = op { inputs[0].op().name() } else { op.name() };
            let definition = node.definition()?.ok_or_else(|| Error::Unsupported(format!("{name} has no gradient")))?;
            Ok(vec![(definition, gradient)])
        }
    }
}

fn zeros_like(x: Var<'_>) -> Result<Var<'_>> {
    x.builder().full(x.dtype(), x.shape(), 0)
}

/// Undoes a broadcast from `shape`.
fn summed_to<'g>(gradient: Var<'g>, shape: &[Size]) -> Result<Var<'g>> {
    let whole = gradient.shape();
    let added = gradient.rank() - shape.len();
    let repeats = |&axis: &usize| whole[axis] != 1 && (axis < added || shape[axis - added] == 1);
    let axes: Vec<_> = (0..whole.rank()).filter(repeats).map(|axis| axis as i64).collect();
    gradient.reduce(ReduceOp::Sum, &axes)?.reshape(shape)
}
