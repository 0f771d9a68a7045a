//! Gauss–Jordan elimination with partial pivoting, one column of all matrices at a time.

use crate::{LoopBody, ReduceOp, Result, Var, shape};

/// The most columns that are written out. More become a loop.
const MAX_UNROLLED: i64 = 4;

pub(super) fn determinant(x: Var<'_>) -> Result<Var<'_>> {
    let [_, product] = eliminate(x)?;
    product.squeeze(&[-2, -1])
}

/// What the elimination makes of the identity beside the matrix.
pub(super) fn inverse(x: Var<'_>) -> Result<Var<'_>> {
    let size = x.size(-1)?;
    let identity = x.axis_indices(x.rank() - 2)?.equal(x.axis_indices(x.rank() - 1))?.cast(x.dtype())?;
    let [reduced, _] = eliminate(x.builder().concat(&[x, identity.broadcast_to(x.shape())?], -1)?)?;
    reduced.slice(-1, &size, &size, 1)
}

/// The reduced matrices, and the products of their signed pivots as `[…, 1, 1]`.
fn eliminate(x: Var<'_>) -> Result<[Var<'_>; 2]> {
    let g = x.builder();
    let size = x.size(-2)?;
    let ones = g.full(x.dtype(), [&x.shape()[..x.rank() - 2], &shape![1, 1]].concat(), 1)?;
    if let Some(size @ ..=MAX_UNROLLED) = size.known() {
        return (0..size).try_fold([x, ones], |state, column| step(state, g.size(column)?));
    }
    let body = LoopBody::new(g)?;
    let state = [body.carry(x)?, body.carry(ones)?];
    let next = step(state, body.iteration())?;
    let positions = [body.update(state[0], next[0])?, body.update(state[1], next[1])?];
    let results = body.finish(size)?;
    Ok(positions.map(|position| results[position]))
}

fn step<'g>([x, product]: [Var<'g>; 2], column: Var<'g>) -> Result<[Var<'g>; 2]> {
    let rows = x.axis_indices(x.rank() - 2)?;
    let index = column.unsqueeze(0)?;
    let candidates = rows.greater_or_equal(column)?.select(x.gather(-1, index)?.abs()?, -1)?;
    let best = candidates.reduce(ReduceOp::ArgMax, &[-2])?;
    let old_row = x.gather(-2, index)?;
    let pivot_row = x.gather_elements(-2, best.broadcast_to(old_row.shape())?)?;
    let pivot = pivot_row.gather(-1, index)?;
    let swapped = rows.equal(best)?.select(old_row, x)?;
    let scaled = (pivot_row / pivot)?;
    let next = rows.equal(column)?.select(scaled, swapped - swapped.gather(-1, index)? * scaled)?;
    // After a pivot of zero, the matrix is not finite.
    let signed = best.equal(column)?.select(pivot, -pivot)?;
    Ok([next, product.equal(0)?.select(product, product * signed)?])
}
