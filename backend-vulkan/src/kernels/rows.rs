//! Softmax and normalisation along the last axis.
//!
//! A team passes over its row three times: twice for the statistics, and once to write. Only the first pass waits for
//! memory, as the row then lies in the nearest cache. A norm's row that fits the registers of one subgroup is read once,
//! and needs no barrier.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use super::team::{Team, member, team_fold, team_number};
use super::{Lanes, Width};
use crate::access::{Burst, Fused};
use crate::scalar::{divide, exp};
use crate::shader::{Kernel, THREADS, argument, workgroup};

const SUM: (BinaryOp, DType) = (BinaryOp::Add, DType::F32);
const MAX: (BinaryOp, DType) = (BinaryOp::Max, DType::F32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RowOp {
    Softmax,
    LayerNorm,
    RmsNorm,
}

argument! {
    /// What is normalised, and how. A kernel that has these lets `Width` be that of the input.
    struct Rows {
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
struct Walk {
    start: usize,
    end: usize,
    step: usize,
}

/// What is subtracted from the elements of a row, and what they are scaled by in the end.
#[derive(CubeType)]
pub(super) struct Statistics {
    centre: f32,
    factor: f32,
}

#[cube]
impl Statistics {
    pub(super) fn neutral() -> Statistics {
        Statistics { centre: 0.0, factor: 1.0 }
    }

    pub(super) fn set(&mut self, other: Statistics) {
        self.centre = other.centre;
        self.factor = other.factor;
    }
}

#[cube]
impl Rows {
    fn walk(&self, row: usize, #[comptime] team: Team) -> Walk {
        let width = self.input.width();
        Walk {
            start: row * self.len + member(team) * width,
            end: select(row < self.count, (row + 1) * self.len, 0usize),
            step: width * team.size,
        }
    }

    /// The whole workgroup must call it.
    fn statistics(&self, walk: &Walk, #[comptime] team: Team) -> Statistics {
        let centre = centre(self, walk, self.op, team);
        let mut sums = Lanes::new(0.0);
        for index in range_stepped(walk.start, walk.end, walk.step) {
            let value = self.shifted(index, centre);
            sums += if comptime![self.op == RowOp::Softmax] { value } else { value * value };
        }
        Statistics { centre, factor: self.factor(team_fold::<f32>(sums.vector_sum(), team, SUM)) }
    }

    /// For the sum of a row's powers or squares.
    fn factor(&self, sum: f32) -> f32 {
        let is_softmax = comptime![self.op == RowOp::Softmax];
        divide(1.0f32, if is_softmax { sum } else { (sum / f32::cast_from(self.len) + self.epsilon).sqrt() })
    }

    /// The result at `index`, before it is scaled.
    fn shifted(&self, index: usize, centre: f32) -> Lanes {
        let mut values = self.input.read::<Lanes>(index) - Lanes::new(centre);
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

/// What is subtracted from the row: its greatest element, its mean, or nothing.
#[cube]
fn centre(rows: &Rows, walk: &Walk, #[comptime] op: RowOp, #[comptime] team: Team) -> f32 {
    match op {
        RowOp::Softmax => {
            // A NaN that `max` drops still reaches the sum.
            let mut greatest = f32::NEG_INFINITY.runtime();
            for index in range_stepped(walk.start, walk.end, walk.step) {
                let values = rows.input.read::<Lanes>(index);
                #[unroll]
                for lane in 0..rows.input.width() {
                    greatest = max(greatest, values.extract(lane));
                }
            }
            team_fold::<f32>(greatest, team, MAX)
        }
        RowOp::LayerNorm => {
            let mut sums = Lanes::new(0.0);
            for index in range_stepped(walk.start, walk.end, walk.step) {
                sums += rows.input.read::<Lanes>(index);
            }
            divide(team_fold::<f32>(sums.vector_sum(), team, SUM), f32::cast_from(rows.len))
        }
        RowOp::RmsNorm => 0.0f32.runtime(),
    }
}

argument! {
    struct Normalise {
        rows: Rows,
        output: Fused,
    }
    comptime {
        team: Team,
    }
}

impl Kernel for Normalise {
    const NAME: &'static str = "normalise";

    fn expand(scope: &Scope, this: &NormaliseExpand) {
        scope.register_size::<Width>(this.output.width);
        normalise::expand(scope, this, this.team);
    }
}

#[cube]
fn normalise(this: &Normalise, #[comptime] team: Team) {
    let walk = this.rows.walk(team_number(team), team);
    let row = this.rows.statistics(&walk, team);
    for index in range_stepped(walk.start, walk.end, walk.step) {
        this.output.write::<Lanes>(index, this.rows.shifted(index, row.centre) * Lanes::new(row.factor));
    }
}

argument! {
    /// A norm that a product of few rows applies to its left operand. Each team works out its row's statistics for
    /// itself, which is quicker than to wait for another dispatch.
    struct InlineNorm {
        rows: Rows,
        epilogue: Fused,
    }
}

/// Must come before the functions below.
pub(super) fn register_norm(scope: &Scope, norm: &ComptimeOptionExpand<InlineNorm>) {
    if let ComptimeOptionExpand::Some(norm) = norm {
        scope.register_size::<Width>(norm.rows.input.width);
    }
}

/// Those of the row that starts at element `start`. The whole workgroup must call it.
#[cube]
pub(super) fn statistics(norm: &ComptimeOption<InlineNorm>, start: usize, #[comptime] team: Team) -> Statistics {
    #[comptime]
    match norm {
        ComptimeOption::Some(norm) => norm.rows.statistics(&norm.rows.walk(start / norm.rows.len, team), team),
        ComptimeOption::None => Statistics::neutral(),
    }
}

/// What becomes of the `values` from element `index` on.
#[cube]
pub(super) fn normed<N: Size>(
    norm: &ComptimeOption<InlineNorm>,
    row: &Statistics,
    index: usize,
    values: Vector<f32, N>,
) -> Vector<f32, N> {
    #[comptime]
    match norm {
        ComptimeOption::Some(norm) => {
            let scaled = (values - Vector::new(row.centre)) * Vector::new(row.factor);
            norm.epilogue.transform::<Vector<f32, N>>(index, scaled)
        }
        ComptimeOption::None => values,
    }
}

argument! {
    /// A norm with one subgroup for each row, which is made of whole vectors.
    struct HeldNorm {
        rows: Rows,
        output: Fused,
    }
    comptime {
        subgroup: usize,
        /// The vectors that a thread holds.
        held: usize,
    }
}

impl Kernel for HeldNorm {
    const NAME: &'static str = "held_norm";
    const SUBGROUPS: bool = true;

    fn expand(scope: &Scope, this: &HeldNormExpand) {
        scope.register_size::<Width>(4);
        held_norm::expand(scope, this, this.subgroup);
    }
}

#[cube]
fn held_norm(this: &HeldNorm, #[comptime] subgroup: usize) {
    let row = workgroup() * comptime![THREADS / subgroup] + PLANE_POS as usize;
    let rows = &this.rows;
    if row < rows.count {
        let (first, start, zeros) = (row * rows.len, 4 * UNIT_POS_PLANE as usize, Lanes::new(0.0));
        let mut values = Array::<Lanes>::new(this.held);
        let mut sums = zeros;
        #[unroll]
        for i in 0..this.held {
            let at = start + comptime![4 * i * subgroup];
            values[i] = select(at < rows.len, rows.input.read::<Lanes>(first + min(at, rows.len - 4)), zeros);
            sums += values[i];
        }
        let mut centre = zeros;
        if comptime![rows.op == RowOp::LayerNorm] {
            centre = Lanes::new(divide(plane_sum(sums.vector_sum()), f32::cast_from(rows.len)));
        }
        let mut squares = zeros;
        #[unroll]
        for i in 0..this.held {
            values[i] = select(start + comptime![4 * i * subgroup] < rows.len, values[i] - centre, zeros);
            squares += values[i] * values[i];
        }
        let factor = Lanes::new(rows.factor(plane_sum(squares.vector_sum())));
        let mut batch = Burst::<Lanes>::new();
        #[unroll]
        for i in 0..this.held {
            let at = start + comptime![4 * i * subgroup];
            batch.push(first + at, at < rows.len, values[i] * factor);
        }
        this.output.write_all::<Lanes>(&batch);
    }
}
