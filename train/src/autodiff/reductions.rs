//! The gradients of operations along axes.

use ferrule_runtime::graph::{BinaryOp, DType, ReduceOp, Result, Size, Var};

use super::zeros_like;

/// One where `flags` are true and else zero, in the type of `like`.
pub(super) fn indicator<'g>(flags: Var<'g>, like: Var<'g>) -> Result<Var<'g>> {
    flags.cast(like.dtype())
}

/// The derivative of a product by its factor `x`, from the product of the factors that are not zero and the number of
/// those that are.
pub(super) fn of_factor<'g>(x: Var<'g>, others: Var<'g>, zeros: Var<'g>) -> Result<Var<'g>> {
    let is_zero = indicator(x.equal(0)?, x)?;
    zeros.equal(is_zero)?.select((others / (x + is_zero))?, 0)
}

pub(super) fn reduce<'g>(y: Var<'g>, op: ReduceOp, axes: &[usize], gradient: Var<'g>) -> Result<Var<'g>> {
    let x = y.inputs()[0];
    let count = Size::product(axes.iter().map(|&axis| x.shape()[axis].clone()).collect::<Vec<_>>().iter());
    let axes: Vec<_> = axes.iter().map(|&axis| axis as i64).collect();
    match op {
        ReduceOp::Sum => gradient.broadcast_to(x.shape()),
        ReduceOp::Mean => (gradient.widened()? / count)?.cast(x.dtype())?.broadcast_to(x.shape()),
        ReduceOp::Product => {
            let is_zero = indicator(x.equal(0)?, x)?;
            of_factor(x, (x + is_zero)?.reduce(op, &axes)?, is_zero.reduce(ReduceOp::Sum, &axes)?)? * gradient
        }
        // Elements that tie share it.
        _ => x.equal(y)?.select((gradient / indicator(x.equal(y)?, x)?.reduce(ReduceOp::Sum, &axes))?, 0),
    }
}

pub(super) fn scan<'g>(y: Var<'g>, op: BinaryOp, gradient: Var<'g>) -> Result<Var<'g>> {
    let x = y.inputs()[0];
    let from_here_on = |terms: Var<'g>| terms.flip(-1)?.scan(BinaryOp::Add, -1)?.flip(-1);
    match op {
        BinaryOp::Add => from_here_on(gradient),
        BinaryOp::Mul => {
            // Only the factors up to the first zero have a share, and its own is as if it were one.
            let zeros = x.equal(0)?.cast(DType::I32)?.scan(BinaryOp::Add, -1)?;
            let is_first = x.equal(0)?.and(zeros.equal(1))?;
            let patched = (x + indicator(is_first, x))?.scan(op, -1)?;
            let before = zeros.equal(0)?.select((from_here_on((gradient * y)?)? / x)?, 0)?;
            is_first.select(from_here_on((gradient * patched)?)?, before)
        }
        _ => {
            let sources = x.equal(y)?.select(x.builder().iota(x.size(-1)?)?, 0)?.scan(BinaryOp::Max, -1)?;
            zeros_like(x)?.scatter_elements(-1, sources, gradient, Some(BinaryOp::Add))
        }
    }
}

pub(super) fn softmax<'g>(y: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    let weights = y.widened()?;
    let gradient = gradient.widened()?;
    (weights * (gradient - (gradient * weights)?.reduce(ReduceOp::Sum, &[-1])))?.cast(y.dtype())
}

pub(super) fn norm<'g>(node: Var<'g>, centered: bool, epsilon: f64, gradient: Var<'g>) -> Result<Var<'g>> {
    let x = node.inputs()[0].widened()?;
    let y = node.widened()?;
    let gradient = gradient.widened()?;
    let mean = |terms: Var<'g>| terms.reduce(ReduceOp::Mean, &[-1]);
    let centre = |terms: Var<'g>| if centered { terms - mean(terms) } else { Ok(terms) };
    let scale = (mean(centre(x)?.pow(2)?)? + epsilon)?.sqrt()?.recip()?;
    let along_result = mean((gradient * y)?)?;
    ((centre(gradient)? - y * along_result)? * scale)?.cast(node.dtype())
}
