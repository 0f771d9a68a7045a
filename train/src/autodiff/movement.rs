//! The gradients of operations that move elements: each moves them back.

use ferrule_runtime::graph::{BinaryOp, DType, Error, Result, Size, Var, View};

use super::reductions::{indicator, of_factor};
use super::{summed_to, zeros_like};

pub(super) fn view<'g>(view: &View, x: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    match *view {
        View::Reshape => gradient.reshape(x.shape()),
        View::Broadcast => summed_to(gradient, &x.shape()),
        View::Permute(ref order) => {
            let mut inverse: Vec<_> = (0..order.len()).collect();
            inverse.sort_by_key(|&axis| order[axis]);
            gradient.permute(&inverse)
        }
        View::Slice { axis, ref start, step } => {
            let along = axis as i64;
            let len = gradient.size(axis as i64)?;
            match step {
                _ if len == 0 => zeros_like(x),
                1 => padded(gradient, axis, start.clone(), x.size(along)?, 0.0),
                -1 => padded(gradient.flip(along)?, axis, start + 1 - len, x.size(along)?, 0.0),
                _ => zeros_like(x)?.scatter(along, ((x.builder().iota(len)? * step)? + start.clone())?, gradient, None),
            }
        }
        _ => Err(Error::Unsupported(format!("{view:?} has no gradient"))),
    }
}

/// `x` from `start` on along an axis of `len` elements, the others of which are `filling`.
pub(super) fn padded(x: Var<'_>, axis: usize, start: Size, len: Size, filling: f64) -> Result<Var<'_>> {
    let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
    padding[axis] = (start.clone(), len - start - &x.shape()[axis]);
    x.pad(&padding, filling)
}

pub(super) fn pad<'g>(before: &[Size], x: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    (0..)
        .zip(before.iter().zip(x.shape()))
        .try_fold(gradient, |rest, (axis, (start, len))| rest.slice(axis, start, len, 1))
}

/// The share of each part that is `wanted`.
pub(super) fn concat<'g>(
    axis: usize,
    parts: &[Var<'g>],
    gradient: Var<'g>,
    wanted: &[bool],
) -> Result<Vec<(Var<'g>, Var<'g>)>> {
    let mut shares = Vec::new();
    let mut start = Size::ZERO;
    for (&part, &is_wanted) in parts.iter().zip(wanted) {
        let len = part.size(axis as i64)?;
        if is_wanted {
            shares.push((part, gradient.slice(axis as i64, &start, &len, 1)?));
        }
        start = start + len;
    }
    Ok(shares)
}

pub(super) fn gather<'g>(axis: usize, data: Var<'g>, indices: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    let mut rows = data.shape();
    rows[axis] = Size::product(&indices.shape());
    zeros_like(data)?.scatter(
        axis as i64,
        indices.reshape([&rows[axis]])?,
        gradient.reshape(rows)?,
        Some(BinaryOp::Add),
    )
}

/// The share of the data, which is input 0, or of the updates.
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
    let beside_input = |x: Var<'g>| if input == 0 { Ok(x) } else { x.gather(axis, indices) };
    let folded = |op, of: &dyn Fn(Var<'g>) -> Result<Var<'g>>| of(data)?.scatter(axis, indices, of(updates)?, Some(op));
    match combine {
        None if input == 0 => gradient.scatter(axis, indices, zeros_like(updates)?, None),
        None => {
            let numbers = g.iota(indices.size(0)?)?;
            let last =
                g.full(DType::I64, [data.size(axis)?], -1)?.scatter(0, indices, numbers, None)?.gather(0, indices)?;
            let survives = (0..inner).try_fold(last.equal(numbers)?, |flags, _| flags.unsqueeze(-1))?;
            survives.select(beside_input(gradient)?, 0)
        }
        Some(BinaryOp::Add) => beside_input(gradient),
        Some(BinaryOp::Mul) => {
            let zeros = folded(BinaryOp::Add, &|x| indicator(x.equal(0)?, x))?;
            let others = folded(BinaryOp::Mul, &|x| x + indicator(x.equal(0)?, x))?;
            of_factor(inputs[input], beside_input(others)?, beside_input(zeros)?)? * beside_input(gradient)
        }
        Some(_) => {
            let winners = indicator(updates.equal(y.gather(axis, indices))?, y)?;
            let ties = indicator(data.equal(y)?, y)?.scatter(axis, indices, winners, Some(BinaryOp::Add))?;
            inputs[input].equal(beside_input(y))?.select(beside_input((gradient / ties)?)?, 0)
        }
    }
}
