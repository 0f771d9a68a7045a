//! The VJPs of operations that only move elements. Each moves the gradient back to where its element came from.

use ferrule_runtime::graph::{BinaryOp, DType, Error, Result, Size, Var, View};

use super::reductions::{indicator, product_derivative};
use super::terms::Term;
use super::{Contribution, unbroadcast, zeros_like};

pub(super) fn view<'g>(view: &View, x: Var<'g>, gradient: Var<'g>) -> Result<Term<'g>> {
    Ok(match *view {
        View::Reshape => Term::Dense(gradient.reshape(x.shape())?),
        View::Broadcast => Term::Dense(unbroadcast(gradient, &x.shape())?),
        View::Permute(ref order) => {
            let mut inverse: Vec<_> = (0..order.len()).collect();
            inverse.sort_by_key(|&axis| order[axis]);
            Term::Dense(gradient.permute(&inverse)?)
        }
        View::Slice { axis, ref start, step } => {
            let len = gradient.size(axis as i64)?;
            match step {
                _ if len == 0 => Term::Dense(zeros_like(x)?),
                1 => Term::Slice { axis, start: start.clone(), gradient },
                -1 => Term::Slice { axis, start: start + 1 - len, gradient: gradient.flip(axis as i64)? },
                _ => Term::Rows { axis, indices: ((x.builder().iota(len)? * step)? + start.clone())?, gradient },
            }
        }
        _ => return Err(Error::Unsupported(format!("{view:?} has no gradient"))),
    })
}

/// Pads `x` with `fill` along one axis, so that it starts at `start` and the axis has `len` elements.
pub(super) fn pad_axis(x: Var<'_>, axis: usize, start: Size, len: Size, fill: f64) -> Result<Var<'_>> {
    let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
    padding[axis] = (start.clone(), len - start - &x.shape()[axis]);
    x.pad(&padding, fill)
}

pub(super) fn pad<'g>(before: &[Size], x: Var<'g>, mut gradient: Var<'g>) -> Result<Var<'g>> {
    for (axis, (start, len)) in before.iter().zip(x.shape()).enumerate() {
        gradient = gradient.slice(axis as i64, start, len, 1)?;
    }
    Ok(gradient)
}

pub(super) fn concat<'g>(
    axis: usize,
    parts: &[Var<'g>],
    gradient: Var<'g>,
    needs_grad: &[bool],
) -> Result<Vec<Contribution<'g>>> {
    let mut contributions = Vec::new();
    let mut start = Size::ZERO;
    for (&part, &is_needed) in parts.iter().zip(needs_grad) {
        let len = part.size(axis as i64)?;
        if is_needed {
            contributions.push((part, Term::Dense(gradient.slice(axis as i64, &start, &len, 1)?)));
        }
        start = start + len;
    }
    Ok(contributions)
}

/// The gradient of the data, which is input 0, or of the updates. `y` is the result of the scatter.
pub(super) fn scatter<'g>(
    y: Var<'g>,
    axis: usize,
    combine: Option<BinaryOp>,
    input: usize,
    gradient: Var<'g>,
) -> Result<Var<'g>> {
    let g = y.builder();
    let inputs = y.inputs();
    let inner = y.rank() - 1 - axis;
    let axis = axis as i64;
    let data = inputs[0];
    let indices = inputs[1];
    let updates = inputs[2];
    // Brings a value that is shaped like the result into the shape of the input in question.
    let like_input = |x: Var<'g>| if input == 0 { Ok(x) } else { x.gather(axis, indices) };
    match combine {
        None if input == 0 => gradient.scatter(axis, indices, zeros_like(updates)?, None),
        None => {
            // Of several updates with the same index, only the last reaches the result.
            let positions = g.iota(indices.size(0)?)?;
            let writers = g.full(DType::I64, [data.size(axis)?], -1)?.scatter(0, indices, positions, None)?;
            let mut is_last = writers.gather(0, indices)?.equal(positions)?;
            for _ in 0..inner {
                is_last = is_last.unsqueeze(-1)?;
            }
            is_last.select(like_input(gradient)?, 0)
        }
        Some(BinaryOp::Add) => like_input(gradient),
        Some(BinaryOp::Mul) => {
            let is_zero = |x: Var<'g>| indicator(x.equal(0)?, x);
            let zero_to_one = |x: Var<'g>| x + is_zero(x);
            let zeros = is_zero(data)?.scatter(axis, indices, is_zero(updates)?, Some(BinaryOp::Add))?;
            let product = zero_to_one(data)?.scatter(axis, indices, zero_to_one(updates)?, Some(BinaryOp::Mul))?;
            product_derivative(inputs[input], like_input(product)?, like_input(zeros)?)? * like_input(gradient)
        }
        // A minimum or a maximum. Elements that tie get equal parts of the gradient.
        Some(_) => {
            let winners = indicator(updates.equal(y.gather(axis, indices))?, y)?;
            let ties = indicator(data.equal(y)?, y)?.scatter(axis, indices, winners, Some(BinaryOp::Add))?;
            inputs[input].equal(like_input(y))?.select(like_input((gradient / ties)?)?, 0)
        }
    }
}
