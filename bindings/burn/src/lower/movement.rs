//! Slicing, concatenating and indexing.

use burn_backend::Slice;
use burn_backend::ops::unfold::calculate_unfold_windows;
use burn_backend::tensor::IndexingUpdateOp;
use ferrule_api::graph::{BinaryOp, DType, Error, Result, Var};

use super::len;

/// Burn accepts indices of any integer type, and the graph only `I32` and `I64`.
pub(crate) fn index(indices: Var<'_>) -> Result<Var<'_>> {
    if indices.dtype() == DType::I32 { Ok(indices) } else { indices.cast(DType::I64) }
}

pub(crate) fn combine_op(update: IndexingUpdateOp) -> Option<BinaryOp> {
    match update {
        IndexingUpdateOp::Assign => None,
        IndexingUpdateOp::Add => Some(BinaryOp::Add),
        IndexingUpdateOp::Mul => Some(BinaryOp::Mul),
        IndexingUpdateOp::Min => Some(BinaryOp::Min),
        IndexingUpdateOp::Max => Some(BinaryOp::Max),
    }
}

pub(crate) fn flip<'g>(x: Var<'g>, axes: &[usize]) -> Result<Var<'g>> {
    axes.iter().try_fold(x, |x, &axis| x.flip(axis as i64))
}

/// A slice of one axis, as the builder takes it.
struct Span {
    start: usize,
    count: usize,
    step: i64,
}

/// With a negative step, Burn's slice starts from the end of its range.
fn span(x: Var<'_>, axis: i64, slice: &Slice) -> Result<Span> {
    let size = len(x, axis)?;
    let range = slice.to_range(size);
    let count = slice.output_size(size);
    let start = if slice.step < 0 && count > 0 { range.end - 1 } else { range.start };
    Ok(Span { start, count, step: slice.step as i64 })
}

pub(crate) fn slice<'g>(mut x: Var<'g>, slices: &[Slice]) -> Result<Var<'g>> {
    for (axis, slice) in (0..).zip(slices) {
        let Span { start, count, step } = span(x, axis, slice)?;
        x = x.slice(axis, start, count, step)?;
    }
    Ok(x)
}

/// `x` with `value` in the place of `slices`, the first of which is along `axis`.
pub(crate) fn assign<'g>(x: Var<'g>, axis: i64, slices: &[Slice], value: Var<'g>) -> Result<Var<'g>> {
    let Some((slice, others)) = slices.split_first() else { return value.broadcast_to(x.shape()) };
    let g = x.builder();
    let Span { start, count, step } = span(x, axis, slice)?;
    let inner = assign(x.slice(axis, start, count, step)?, axis + 1, others, value)?;
    if step != 1 {
        return x.scatter(axis, ((g.iota(count)? * step)? + start as i64)?, inner, None);
    }
    let end = start + count;
    g.concat(&[x.slice(axis, 0, start, 1)?, inner, x.slice(axis, end, len(x, axis)? - end, 1)?], axis)
}

pub(crate) fn concat<'g>(parts: &[Var<'g>], axis: usize) -> Result<Var<'g>> {
    let first = parts.first().ok_or_else(|| Error::Invalid("there is nothing to concatenate".into()))?;
    first.builder().concat(parts, axis as i64)
}

/// Tiles the whole tensor `times` times along `axis`: `a b a b`.
pub(crate) fn repeat(x: Var<'_>, axis: usize, times: usize) -> Result<Var<'_>> {
    let mut spread = x.shape().to_vec();
    let mut merged = x.shape();
    merged[axis] = x.size(axis as i64)? * times;
    spread.insert(axis, times.into());
    x.unsqueeze(axis as i64)?.broadcast_to(spread)?.reshape(merged)
}

/// Sliding windows along `axis`. That axis then counts the windows, and a new last axis has their elements.
pub(crate) fn unfold(x: Var<'_>, axis: usize, size: usize, step: usize) -> Result<Var<'_>> {
    let g = x.builder();
    let windows = calculate_unfold_windows(len(x, axis as i64)?, size, step);
    let taps = x.gather(axis as i64, ((g.iota(windows)? * step as i64)?.unsqueeze(1)? + g.iota(size))?)?;
    taps.permute(&(0..taps.rank()).filter(|&other| other != axis + 1).chain([axis + 1]).collect::<Vec<_>>())
}
