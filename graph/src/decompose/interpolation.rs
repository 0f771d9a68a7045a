//! Sampling with a separable filter.

use super::windows::{identity, reduction};
use crate::{DType, Expr, PoolOp, Result, Size, Table, Type, Var};

/// The most terms of a point that a formula writes out.
const MAX_UNROLLED: i64 = 16;

/// Gathers every term, with one axis for each dimension of the filter, and reduces those.
pub(super) fn gathered<'g>(inputs: &[Var<'g>], op: PoolOp, axis: usize) -> Result<Var<'g>> {
    let data = inputs[0].widened()?;
    let g = data.builder();
    let dimensions = inputs.len() / 2;
    let size = &data.shape()[axis];
    let mut position = g.size(0)?;
    let mut weight = g.scalar(data.dtype(), 1)?;
    let mut is_read = g.scalar(DType::Bool, true)?;
    for (dimension, pair) in inputs[1..].chunks(2).enumerate() {
        let mut shape = vec![Size::ONE; 1 + dimensions];
        shape[0] = pair[0].size(0)?;
        shape[1 + dimension] = pair[0].size(1)?;
        let offsets = pair[0].reshape(&shape)?;
        position = (position + offsets.cast(DType::I64))?;
        weight = (weight * pair[1].widened()?.reshape(&shape))?;
        is_read = is_read.and(offsets.greater_or_equal(0))?;
    }
    is_read = is_read.and(position.less(size.clone()))?;
    let values = data.gather(axis as i64, is_read.select(position, 0)?)?;
    let aligned = |x: Var<'g>| x.reshape([x.shape().to_vec(), vec![Size::ONE; data.rank() - 1 - axis]].concat());
    // Select on both sides, since what is left out need not be finite, and must not reach a gradient either.
    let terms = (aligned(is_read)?.select(values, 0)? * aligned(is_read.select(weight, 0)?))?;
    let taps: Vec<i64> = (1..=dimensions).map(|dimension| (axis + dimension) as i64).collect();
    let terms = aligned(is_read)?.select(terms, g.scalar(data.dtype(), identity(op, data.dtype())))?;
    terms.reduce(reduction(op), &taps)?.squeeze(&taps)
}

/// The sums as one formula, which stores no term.
pub(super) fn formula<'g>(inputs: &[Var<'g>], axis: usize, ty: &Type) -> Result<Var<'g>> {
    let shape = inputs[0].shape();
    let tables = inputs.iter().map(|input| input.flatten(0, -1)).collect::<Result<Vec<_>>>()?;
    let taps = inputs.iter().skip(1).step_by(2).map(|offsets| offsets.size(1)).collect::<Result<Vec<_>>>()?;
    let is_unrolled = Size::product(&taps).known().is_some_and(|terms| terms <= MAX_UNROLLED);
    inputs[0].builder().formula_over(&ty.shape, |f| {
        let stride = |axis: usize| Size::product(&shape[axis + 1..]);
        let others = (0..shape.rank()).filter(|&other| other != axis);
        let sampler = Sampler {
            tables: tables.iter().map(|&table| f.table(table)).collect(),
            taps: &taps,
            is_unrolled,
            point: f.index(axis),
            start: others.fold(f.size(0), |start, other| start + f.index(other) * stride(other)),
            stride: stride(axis),
            size: shape[axis].clone(),
        };
        sampler.sum(0, f.size(0), f.number(DType::Bool, true))
    })
}

struct Sampler<'a, 'f> {
    /// The inputs, flattened.
    tables: Vec<Table<'f>>,
    taps: &'a [Size],
    is_unrolled: bool,
    point: Expr<'f>,
    /// Where the sampled axis starts in the data, for this element of the result.
    start: Expr<'f>,
    stride: Size,
    size: Size,
}

impl<'f> Sampler<'_, 'f> {
    /// The sum over the filter's dimensions from this one on, given the `position` that the earlier ones have reached.
    fn sum(&self, dimension: usize, position: Expr<'f>, is_read: Expr<'f>) -> Expr<'f> {
        let f = position.formula();
        let widened = |x: Expr<'f>| if x.dtype().is_half() { x.cast(DType::F32) } else { x };
        let Some(taps) = self.taps.get(dimension) else {
            return widened(self.tables[0].at(self.start + position * self.stride.clone()));
        };
        let term = |tap: Expr<'f>| {
            let entry = self.point * taps.clone() + tap;
            let offset = self.tables[1 + 2 * dimension].at(entry).cast(DType::I64);
            let position = position + offset;
            let is_read = is_read.and(offset.greater_or_equal(0)).and(position.less(self.size.clone()));
            let weight = widened(self.tables[2 + 2 * dimension].at(entry));
            is_read.select(weight * self.sum(dimension + 1, position, is_read), 0)
        };
        match taps.known().filter(|_| self.is_unrolled) {
            Some(taps) => (1..taps).fold(term(f.size(0)), |sum, tap| sum + term(f.size(tap))),
            None => f.sum(taps, term),
        }
    }
}
