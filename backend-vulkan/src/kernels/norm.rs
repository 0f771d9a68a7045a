//! Softmax, layer norm and RMS norm along the last axis. Compare `ggml/src/ggml-vulkan/vulkan-shaders/soft_max.comp`.
//!
//! In [`RowNorm`], a [reduction group](super::reduction_group) passes over its row three times: twice for the
//! statistics, and once to write. Only the first pass waits for memory, as the row is then in the L1 cache.
//! [`SubgroupNorm`] is for a row that fits the registers of one subgroup: it reads the row once, and needs no barrier.
//!
//! A row with little variance magnifies any error in its mean. So the mean is summed relative to the row's first
//! element, and subtracted as a high and a low part.

use cubecl::prelude::*;

use super::reduction_group::{MAX, ReductionGroup, SUM, group_index, group_lane, group_reduce};
use super::{Lanes, Width};
use crate::access::{Fused, StoreBatch};
use crate::scalar::{divide, exp};
use crate::shader::{Kernel, THREADS, argument, workgroup};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RowOp {
    Softmax,
    LayerNorm,
    RmsNorm,
}

argument! {
    /// The rows to normalise, and how. A kernel that has these registers the input's vector width as `Width`.
    struct NormRows {
        input: Fused,
        count: usize,
        len: usize,
        epsilon: f32,
    }
    comptime {
        op: RowOp,
    }
}

/// The elements of a row that one thread visits.
#[derive(CubeType)]
struct RowRange {
    /// The row's first element, or that of the first row for a thread that has none.
    first: usize,
    start: usize,
    end: usize,
    step: usize,
}

/// What is subtracted from the elements of a row: an `f32`, and its rounding error.
#[derive(CubeType)]
struct Centre {
    high: f32,
    low: f32,
}

#[cube]
impl Centre {
    fn exactly(value: f32) -> Centre {
        Centre { high: value, low: 0.0 }
    }

    /// The mean of `len` elements whose distances from `pivot` have this sum.
    fn of_distances(pivot: f32, sum: f32, len: usize) -> Centre {
        let distance = sum / f32::cast_from(len);
        let high = pivot + distance;
        Centre { high, low: (pivot - high) + distance }
    }

    fn subtract_from<N: Size>(&self, values: Vector<f32, N>, #[comptime] op: RowOp) -> Vector<f32, N> {
        match op {
            RowOp::Softmax => values - Vector::new(self.high),
            RowOp::LayerNorm => (values - Vector::new(self.high)) - Vector::new(self.low),
            RowOp::RmsNorm => values,
        }
    }
}

/// The centre of a row, and what its elements are scaled by in the end.
#[derive(CubeType)]
pub(super) struct Statistics {
    centre: Centre,
    factor: f32,
}

#[cube]
impl Statistics {
    pub(super) fn neutral() -> Statistics {
        Statistics { centre: Centre { high: 0.0, low: 0.0 }, factor: 1.0 }
    }

    pub(super) fn set(&mut self, other: Statistics) {
        self.centre.high = other.centre.high;
        self.centre.low = other.centre.low;
        self.factor = other.factor;
    }
}

#[cube]
impl NormRows {
    fn range(&self, row: usize, #[comptime] group: ReductionGroup) -> RowRange {
        let width = self.input.width();
        RowRange {
            first: select(row < self.count, row * self.len, 0usize),
            start: row * self.len + group_lane(group) * width,
            end: select(row < self.count, (row + 1) * self.len, 0usize),
            step: width * group.size,
        }
    }

    /// The whole workgroup must call it.
    fn statistics(&self, range: &RowRange, #[comptime] group: ReductionGroup) -> Statistics {
        let centre = centre(self, range, self.op, group);
        let mut sums = Lanes::new(0.0);
        for index in range_stepped(range.start, range.end, range.step) {
            let value = self.shifted(index, &centre);
            sums = if comptime![self.op == RowOp::Softmax] { sums + value } else { fma(value, value, sums) };
        }
        Statistics { centre, factor: self.factor(group_reduce::<f32>(sums.vector_sum(), group, SUM)) }
    }

    /// The scale factor, given the sum of a row's exponentials or squares.
    fn factor(&self, sum: f32) -> f32 {
        let is_softmax = comptime![self.op == RowOp::Softmax];
        divide(1.0f32, if is_softmax { sum } else { (sum / f32::cast_from(self.len) + self.epsilon).sqrt() })
    }

    /// The result at `index`, before it is scaled.
    fn shifted(&self, index: usize, centre: &Centre) -> Lanes {
        let mut values = centre.subtract_from::<Width>(self.input.read::<Lanes>(index), self.op);
        if comptime![self.op == RowOp::Softmax] {
            #[unroll]
            for lane in 0..self.input.width() {
                let power = exp(values.extract(lane));
                values.insert(lane, power);
            }
        }
        values
    }
}

/// What is subtracted from the row: its maximum, its mean, or nothing.
#[cube]
fn centre(rows: &NormRows, range: &RowRange, #[comptime] op: RowOp, #[comptime] group: ReductionGroup) -> Centre {
    #[comptime]
    match op {
        RowOp::Softmax => {
            // A NaN that `max` drops still reaches the sum.
            let mut row_max = f32::NEG_INFINITY.runtime();
            for index in range_stepped(range.start, range.end, range.step) {
                let values = rows.input.read::<Lanes>(index);
                #[unroll]
                for lane in 0..rows.input.width() {
                    row_max = max(row_max, values.extract(lane));
                }
            }
            Centre::exactly(group_reduce::<f32>(row_max, group, MAX))
        }
        RowOp::LayerNorm => {
            let pivot = rows.input.read::<Lanes>(range.first).extract(0usize);
            let mut sums = Lanes::new(0.0);
            for index in range_stepped(range.start, range.end, range.step) {
                sums += rows.input.read::<Lanes>(index) - Lanes::new(pivot);
            }
            Centre::of_distances(pivot, group_reduce::<f32>(sums.vector_sum(), group, SUM), rows.len)
        }
        RowOp::RmsNorm => Centre::exactly(0.0f32.runtime()),
    }
}

argument! {
    struct RowNorm {
        rows: NormRows,
        output: Fused,
    }
    comptime {
        group: ReductionGroup,
    }
}

impl Kernel for RowNorm {
    const NAME: &'static str = "row_norm";

    fn expand(scope: &Scope, this: &RowNormExpand) {
        scope.register_size::<Width>(this.output.width);
        row_norm::expand(scope, this, this.group);
    }
}

#[cube]
fn row_norm(this: &RowNorm, #[comptime] group: ReductionGroup) {
    let range = this.rows.range(group_index(group), group);
    let row = this.rows.statistics(&range, group);
    for index in range_stepped(range.start, range.end, range.step) {
        this.output.write::<Lanes>(index, this.rows.shifted(index, &row.centre) * Lanes::new(row.factor));
    }
}

argument! {
    /// A norm that a GEMV applies to its left operand as a prologue. Each reduction group computes its row's statistics
    /// itself, which is quicker than waiting for another dispatch.
    struct FusedNorm {
        rows: NormRows,
        epilogue: Fused,
    }
}

/// A kernel must call this before it expands [`statistics`] or [`normed`].
pub(super) fn register_norm(scope: &Scope, norm: &ComptimeOptionExpand<FusedNorm>) {
    if let ComptimeOptionExpand::Some(norm) = norm {
        scope.register_size::<Width>(norm.rows.input.width);
    }
}

/// The statistics of the row that starts at element `start`. The whole workgroup must call it.
#[cube]
pub(super) fn statistics(
    norm: &ComptimeOption<FusedNorm>,
    start: usize,
    #[comptime] group: ReductionGroup,
) -> Statistics {
    #[comptime]
    match norm {
        ComptimeOption::Some(norm) => norm.rows.statistics(&norm.rows.range(start / norm.rows.len, group), group),
        ComptimeOption::None => Statistics::neutral(),
    }
}

/// Applies the norm, if there is one, and its epilogue to the `values` from element `index` on.
#[cube]
pub(super) fn normed<N: Size>(
    norm: &ComptimeOption<FusedNorm>,
    row: &Statistics,
    index: usize,
    values: Vector<f32, N>,
) -> Vector<f32, N> {
    #[comptime]
    match norm {
        ComptimeOption::Some(norm) => {
            let scaled = row.centre.subtract_from::<N>(values, norm.rows.op) * Vector::new(row.factor);
            norm.epilogue.transform::<Vector<f32, N>>(index, scaled)
        }
        ComptimeOption::None => values,
    }
}

argument! {
    /// A norm that holds each row in the registers of one subgroup. The row's length is a multiple of four.
    struct SubgroupNorm {
        rows: NormRows,
        output: Fused,
    }
    comptime {
        subgroup: usize,
        /// The vectors that a thread holds.
        vectors: usize,
    }
}

impl Kernel for SubgroupNorm {
    const NAME: &'static str = "subgroup_norm";
    const SUBGROUPS: bool = true;

    fn expand(scope: &Scope, this: &SubgroupNormExpand) {
        scope.register_size::<Width>(4);
        subgroup_norm::expand(scope, this, this.subgroup);
    }
}

#[cube]
fn subgroup_norm(this: &SubgroupNorm, #[comptime] subgroup: usize) {
    let row = workgroup() * comptime![THREADS / subgroup] + PLANE_POS as usize;
    let rows = &this.rows;
    if row < rows.count {
        let first = row * rows.len;
        let start = 4 * UNIT_POS_PLANE as usize;
        let zeros = Lanes::new(0.0);
        let mut values = Array::<Lanes>::new(this.vectors);
        #[unroll]
        for i in 0..this.vectors {
            values[i] = rows.input.read::<Lanes>(first + min(start + comptime![4 * i * subgroup], rows.len - 4));
        }
        let mut centre = Centre { high: 0.0, low: 0.0 };
        if comptime![rows.op == RowOp::LayerNorm] {
            let pivot = rows.input.read::<Lanes>(first).extract(0usize);
            let mut sums = zeros;
            #[unroll]
            for i in 0..this.vectors {
                sums += select(start + comptime![4 * i * subgroup] < rows.len, values[i] - Lanes::new(pivot), zeros);
            }
            let mean = Centre::of_distances(pivot, plane_sum(sums.vector_sum()), rows.len);
            centre.high = mean.high;
            centre.low = mean.low;
        }
        let mut squares = zeros;
        #[unroll]
        for i in 0..this.vectors {
            let distances = centre.subtract_from::<Width>(values[i], rows.op);
            values[i] = select(start + comptime![4 * i * subgroup] < rows.len, distances, zeros);
            squares = fma(values[i], values[i], squares);
        }
        let factor = Lanes::new(rows.factor(plane_sum(squares.vector_sum())));
        let mut batch = StoreBatch::<Lanes>::new();
        #[unroll]
        for i in 0..this.vectors {
            let at = start + comptime![4 * i * subgroup];
            batch.push(first + at, at < rows.len, values[i] * factor);
        }
        this.output.write_all::<Lanes>(&batch);
    }
}
