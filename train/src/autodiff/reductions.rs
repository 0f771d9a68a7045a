//! The VJPs of reductions, scans, softmax and norms. `y` is the result of the forward operation.

use ferrule_runtime::graph::{BinaryOp, DType, ReduceOp, Result, Size, Var};

use super::zeros_like;

/// One where `flags` are true and else zero, in the type of `like`.
pub(super) fn indicator<'g>(flags: Var<'g>, like: Var<'g>) -> Result<Var<'g>> {
    flags.cast(like.dtype())
}

/// The derivative of a product with respect to its factor `x`. `nonzero_product` is the product of all factors that are
/// not zero, and `zeros` is the number of those that are.
pub(super) fn product_derivative<'g>(x: Var<'g>, nonzero_product: Var<'g>, zeros: Var<'g>) -> Result<Var<'g>> {
    let is_zero = indicator(x.equal(0)?, x)?;
    zeros.equal(is_zero)?.select((nonzero_product / (x + is_zero))?, 0)
}

pub(super) fn reduce<'g>(y: Var<'g>, op: ReduceOp, axes: &[usize], gradient: Var<'g>) -> Result<Var<'g>> {
    let x = y.inputs()[0];
    let shape = x.shape();
    let count = Size::product(axes.iter().map(|&axis| &shape[axis]));
    let axes: Vec<_> = axes.iter().map(|&axis| axis as i64).collect();
    match op {
        ReduceOp::Sum => gradient.broadcast_to(x.shape()),
        ReduceOp::Mean => (gradient.widened()? / count)?.cast(x.dtype())?.broadcast_to(x.shape()),
        ReduceOp::Product => {
            let is_zero = indicator(x.equal(0)?, x)?;
            product_derivative(x, (x + is_zero)?.reduce(op, &axes)?, is_zero.reduce(ReduceOp::Sum, &axes)?)? * gradient
        }
        // A minimum or a maximum. Elements that tie get equal parts of the gradient.
        _ => x.equal(y)?.select((gradient / indicator(x.equal(y)?, x)?.reduce(ReduceOp::Sum, &axes))?, 0),
    }
}

pub(super) fn scan<'g>(y: Var<'g>, op: BinaryOp, gradient: Var<'g>) -> Result<Var<'g>> {
    let x = y.inputs()[0];
    let reverse_cumsum = |terms: Var<'g>| terms.flip(-1)?.scan(BinaryOp::Add, -1)?.flip(-1);
    match op {
        BinaryOp::Add => reverse_cumsum(gradient),
        BinaryOp::Mul => {
            // Factors after the first zero have no gradient. That of the first zero is computed with a one in its
            // place.
            let zeros = x.equal(0)?.cast(DType::I32)?.scan(BinaryOp::Add, -1)?;
            let is_first_zero = x.equal(0)?.and(zeros.equal(1))?;
            let patched = (x + indicator(is_first_zero, x))?.scan(op, -1)?;
            let before = zeros.equal(0)?.select((reverse_cumsum((gradient * y)?)? / x)?, 0)?;
            is_first_zero.select(reverse_cumsum((gradient * patched)?)?, before)
        }
        // A running minimum or maximum. Each gradient goes to the latest element that equals the result.
        _ => {
            let sources = x.equal(y)?.select(x.builder().iota(x.size(-1)?)?, 0)?.scan(BinaryOp::Max, -1)?;
            zeros_like(x)?.scatter_elements(-1, sources, gradient, Some(BinaryOp::Add))
        }
    }
}

pub(super) fn softmax<'g>(y: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    let probabilities = y.widened()?;
    let gradient = gradient.widened()?;
    (probabilities * (gradient - (gradient * probabilities)?.reduce(ReduceOp::Sum, &[-1])))?.cast(y.dtype())
}

pub(super) fn norm<'g>(node: Var<'g>, centered: bool, epsilon: f64, gradient: Var<'g>) -> Result<Var<'g>> {
    let x = node.inputs()[0].widened()?;
    let y = node.widened()?;
    let gradient = gradient.widened()?;
    let mean = |terms: Var<'g>| terms.reduce(ReduceOp::Mean, &[-1]);
    let centre = |terms: Var<'g>| if centered { terms - mean(terms) } else { Ok(terms) };
    let scale = (mean(centre(x)?.pow(2)?)? + epsilon)?.sqrt()?.recip()?;
    let projection = mean((gradient * y)?)?;
    ((centre(gradient)? - y * projection)? * scale)?.cast(node.dtype())
}
