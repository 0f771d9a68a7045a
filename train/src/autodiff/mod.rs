//! Reverse-mode automatic differentiation (backpropagation), which adds the backward pass to the graph being built.
//!
//! Each operation has a rule for its vector-Jacobian product (VJP). A rule takes a node and the gradient of its result,
//! also called its cotangent, and gives a term of the gradient of each value that the node read.

mod attention;
mod backward_loop;
mod control_flow;
mod conv;
mod elementwise;
mod formulas;
mod matmul;
mod movement;
mod pool;
mod recompute;
mod reductions;
mod sweep;
mod terms;

use ferrule_nn::Recomputed;
use ferrule_runtime::graph::{Error, Op, Operator, ReduceOp, Result, Size, Var, View};

use self::sweep::{Sweep, Totals};
use self::terms::Term;
use crate::error::ensure;

/// A value, and a term of its gradient.
type Contribution<'g> = (Var<'g>, Term<'g>);

/// The gradient of `output` with respect to each of `inputs`. It is zero for an input that `output` does not depend on.
///
/// `seed` is the gradient (cotangent) of `output` itself, with its type and shape, so the result is a vector-Jacobian
/// product. Without a seed, the sum of the output's elements is differentiated. If an input is a reshape or a transpose
/// of another value, all uses of that value count.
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
    let mut gradients = Vec::new();
    for (&input, gradient) in inputs.iter().zip(differentiate(output, seed, inputs)?) {
        gradients.push(match gradient {
            Some(gradient) => gradient,
            None => zeros_like(input)?,
        });
    }
    Ok(gradients)
}

/// The same value, through which no gradient flows. Other libraries call this `stop_gradient` or `detach`.
pub fn without_gradient(x: Var<'_>) -> Result<Var<'_>> {
    let identity =
        Operator::new("WithoutGradient", |inputs| Ok(inputs[0].clone())).with_decomposition(|inputs| Ok(inputs[0]));
    x.builder().apply(&identity.with_gradient(|_, _| Ok(vec![None])), &[x])
}

/// Like [`gradients`], with `None` for an input that `output` does not depend on.
pub(crate) fn differentiate<'g>(
    output: Var<'g>,
    seed: Option<Var<'g>>,
    inputs: &[Var<'g>],
) -> Result<Vec<Option<Var<'g>>>> {
    let g = output.builder();
    ensure!(output.dtype().is_float(), "{} has no gradient", output.ty());
    let seed = match seed {
        Some(seed) => seed,
        None => g.scalar(output.dtype(), 1)?,
    };
    let seed = seed.broadcast_to(output.shape())?;
    ensure!(seed.dtype() == output.dtype(), "the gradient of {} cannot be {}", output.ty(), seed.ty());
    differentiate_all(&[(output, seed)], inputs)
}

/// The gradients of `inputs`, given some values with their gradients.
fn differentiate_all<'g>(seeds: &[(Var<'g>, Var<'g>)], inputs: &[Var<'g>]) -> Result<Vec<Option<Var<'g>>>> {
    let chains = inputs.iter().map(|&input| ViewChain::of(input)).collect::<Result<Vec<_>>>()?;
    let mut sweep = Sweep::default();
    let mut totals = Totals::default();
    for chain in &chains {
        sweep.add_source(chain.base);
        totals.0.insert(chain.base.index(), None);
    }
    sweep.run(seeds, &mut totals)?;
    chains.iter().map(|chain| totals.0[&chain.base.index()].map(|total| chain.apply(total)).transpose()).collect()
}

fn accumulate<'g>(total: Option<Var<'g>>, term: Var<'g>) -> Result<Var<'g>> {
    match total {
        Some(total) => total + term,
        None => Ok(term),
    }
}

/// An input of the differentiation, as reshapes and transposes of another value. The builder merges such views, so
/// later nodes may read the base without reading the input itself.
struct ViewChain<'g> {
    base: Var<'g>,
    /// The views, in order from the base to the input.
    views: Vec<Var<'g>>,
}

impl<'g> ViewChain<'g> {
    fn of(input: Var<'g>) -> Result<Self> {
        let mut base = input;
        let mut views = Vec::new();
        while matches!(base.op(), Op::View(View::Reshape | View::Permute(_))) {
            views.push(base);
            base = base.inputs()[0];
        }
        views.reverse();
        ensure!(input.dtype().is_float(), "there is no gradient with respect to {}", input.ty());
        let is_folded = input.is_constant() || base.op() == Op::View(View::Broadcast);
        ensure!(!is_folded, "there is no gradient with respect to a constant or a broadcast: make it an input");
        Ok(Self { base, views })
    }

    /// Turns the gradient of the base into that of the input.
    fn apply(&self, mut gradient: Var<'g>) -> Result<Var<'g>> {
        for view in &self.views {
            gradient = match view.op() {
                Op::View(View::Permute(order)) => gradient.permute(&order)?,
                _ => gradient.reshape(view.shape())?,
            };
        }
        Ok(gradient)
    }
}

/// The VJP of `node`, given the `gradient` of its result. Inputs for which `needs_grad` is false may be left out.
fn vjp<'g>(node: Var<'g>, gradient: Var<'g>, needs_grad: &[bool]) -> Result<Vec<Contribution<'g>>> {
    let op = node.op();
    let inputs = node.inputs();
    let each_input = |rule: &dyn Fn(usize) -> Result<Option<Var<'g>>>| {
        let mut contributions = Vec::new();
        for (position, &input) in inputs.iter().enumerate() {
            if needs_grad[position]
                && let Some(term) = rule(position)?
            {
                contributions.push((input, Term::Dense(term)));
            }
        }
        Ok(contributions)
    };
    let first_input = |term: Var<'g>| Ok(vec![(inputs[0], Term::Dense(term))]);
    match &op {
        Op::Map(program) => each_input(&|input| formulas::vjp(node, program, 0, input, gradient)),
        Op::Formula { program, tables } => each_input(&|input| formulas::vjp(node, program, *tables, input, gradient)),
        Op::View(view) => Ok(vec![(inputs[0], movement::view(view, inputs[0], gradient)?)]),
        Op::Pad { before, .. } => first_input(movement::pad(before, inputs[0], gradient)?),
        Op::Concat { axis } => movement::concat(*axis, &inputs, gradient, needs_grad),
        Op::Gather { axis } => Ok(vec![(inputs[0], Term::gathered(inputs[0], *axis, inputs[1], gradient)?)]),
        Op::Scatter { axis, combine } => {
            each_input(&|input| movement::scatter(node, *axis, *combine, input, gradient).map(Some))
        }
        Op::Reduce { op, axes } => first_input(reductions::reduce(node, *op, axes, gradient)?),
        Op::Scan(op) => first_input(reductions::scan(node, *op, gradient)?),
        Op::Softmax => first_input(reductions::softmax(node, gradient)?),
        Op::Norm { centered, epsilon } => first_input(reductions::norm(node, *centered, epsilon.to_f64(), gradient)?),
        Op::MatMul => matmul::vjp(inputs[0], inputs[1], gradient, needs_grad),
        Op::Conv { windows, groups } => {
            let conv = conv::ConvBackward { x: inputs[0], weights: inputs[1], windows, groups: *groups, gradient };
            each_input(&|input| Ok(Some(if input == 0 { conv.input_gradient()? } else { conv.weight_gradient()? })))
        }
        Op::Pool { op, windows } if pool::has_small_windows(windows) => {
            first_input(pool::vjp(inputs[0], *op, windows, gradient)?)
        }
        Op::Attention { .. } => attention::vjp(node, gradient, needs_grad),
        &Op::TupleElement { index, .. } => Ok(vec![(inputs[0], Term::Result { index, gradient })]),
        Op::Custom(operator) if operator.kernel::<Recomputed>().is_some() => {
            Ok(vec![(recompute::replay(inputs[0], inputs[1])?, Term::Dense(gradient))])
        }
        Op::Custom(operator) if let Some(given) = operator.gradient(&inputs, gradient) => {
            let given = given?;
            let types_match =
                inputs.iter().zip(&given).all(|(input, term)| term.is_none_or(|term| term.ty() == input.ty()));
            let is_valid = given.len() == inputs.len() && types_match;
            ensure!(is_valid, "{operator:?} gives the gradients {given:?} for the inputs {inputs:?}");
            each_input(&|input| Ok(given[input]))
        }
        // Differentiate the decomposition instead, which computes again what the backward pass needs.
        _ => {
            let definition =
                node.definition()?.ok_or_else(|| Error::Unsupported(format!("{} has no gradient", op.name())))?;
            Ok(vec![(definition, Term::Dense(gradient))])
        }
    }
}

fn zeros_like(x: Var<'_>) -> Result<Var<'_>> {
    x.builder().full(x.dtype(), x.shape(), 0)
}

/// The VJP of a broadcast from `shape`: a sum over the axes that were repeated.
fn unbroadcast<'g>(gradient: Var<'g>, shape: &[Size]) -> Result<Var<'g>> {
    let full = gradient.shape();
    let added = gradient.rank() - shape.len();
    let is_repeated = |&axis: &usize| full[axis] != 1 && (axis < added || shape[axis - added] == 1);
    let axes: Vec<_> = (0..full.rank()).filter(is_repeated).map(|axis| axis as i64).collect();
    gradient.reduce(ReduceOp::Sum, &axes)?.reshape(shape)
}
