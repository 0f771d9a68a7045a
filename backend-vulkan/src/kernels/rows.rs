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
    struct Normalise {
        input: Fused,
        rows: usize,
        len: usize,
        epsilon: f32,
        output: Fused,
    }
    comptime {
        op: RowOp,
        team: Team,
    }
}

impl Kernel for Normalise {
    const NAME: &'static str = "normalise";

    fn expand(scope: &Scope, this: &NormaliseExpand) {
        scope.register_size::<Width>(this.output.width);
        normalise::expand(scope, this, this.op, this.team);
    }
}

/// The elements that one thread visits.
#[derive(CubeType)]
struct Walk {
    start: usize,
    end: usize,
    step: usize,
}

#[cube]
fn normalise(this: &Normalise, #[comptime] op: RowOp, #[comptime] team: Team) {
    let (row, width) = (team_number(team), this.output.width());
    let walk = Walk {
        start: row * this.len + member(team) * width,
        end: select(row < this.rows, (row + 1) * this.len, 0usize),
        step: width * team.size,
    };
    let centre = centre(this, &walk, op, team);
    let mut sums = Lanes::new(0.0);
    for index in range_stepped(walk.start, walk.end, walk.step) {
        let value = shifted(this, index, centre, op);
        sums += if comptime![op == RowOp::Softmax] { value } else { value * value };
    }
    let sum = team_fold::<f32>(sums.vector_sum(), team, SUM);
    let spread =
        if comptime![op == RowOp::Softmax] { sum } else { (sum / f32::cast_from(this.len) + this.epsilon).sqrt() };
    let factor = Lanes::new(divide(1.0f32, spread));
    for index in range_stepped(walk.start, walk.end, walk.step) {
        this.output.write::<Lanes>(index, shifted(this, index, centre, op) * factor);
    }
}

/// What is subtracted from the row: its greatest element, its mean, or nothing.
#[cube]
fn centre(this: &Normalise, walk: &Walk, #[comptime] op: RowOp, #[comptime] team: Team) -> f32 {
    match op {
        RowOp::Softmax => {
            // A NaN that `max` drops still reaches the sum.
            let mut greatest = f32::NEG_INFINITY.runtime();
            for index in range_stepped(walk.start, walk.end, walk.step) {
                let values = this.input.read::<Lanes>(index);
                #[unroll]
                for lane in 0..this.input.width() {
                    greatest = max(greatest, values.extract(lane));
                }
            }
            team_fold::<f32>(greatest, team, MAX)
        }
        RowOp::LayerNorm => {
            let mut sums = Lanes::new(0.0);
            for index in range_stepped(walk.start, walk.end, walk.step) {
                sums += this.input.read::<Lanes>(index);
            }
            divide(team_fold::<f32>(sums.vector_sum(), team, SUM), f32::cast_from(this.len))
        }
        RowOp::RmsNorm => 0.0f32.runtime(),
    }
}

/// The result at `index`, before it is scaled.
#[cube]
fn shifted(this: &Normalise, index: usize, centre: f32, #[comptime] op: RowOp) -> Lanes {
    let mut values = this.input.read::<Lanes>(index) - Lanes::new(centre);
    if comptime![op == RowOp::Softmax] {
        #[unroll]
        for lane in 0..this.input.width() {
            let power = exp(values.extract(lane));
            values.insert(lane, power);
        }
    }
    values
}

argument! {
    /// A norm with one subgroup for each row, which is made of whole vectors.
    struct HeldNorm {
        input: Fused,
        rows: usize,
        len: usize,
        epsilon: f32,
        output: Fused,
    }
    comptime {
        centered: bool,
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
    if row < this.rows {
        let (first, start, zeros) = (row * this.len, 4 * UNIT_POS_PLANE as usize, Lanes::new(0.0));
        let mut values = Array::<Lanes>::new(this.held);
        let mut sums = zeros;
        #[unroll]
        for i in 0..this.held {
            let at = start + comptime![4 * i * subgroup];
            values[i] = select(at < this.len, this.input.read::<Lanes>(first + min(at, this.len - 4)), zeros);
            sums += values[i];
        }
        let mut centre = zeros;
        if comptime![this.centered] {
            centre = Lanes::new(divide(plane_sum(sums.vector_sum()), f32::cast_from(this.len)));
        }
        let mut squares = zeros;
        #[unroll]
        for i in 0..this.held {
            values[i] = select(start + comptime![4 * i * subgroup] < this.len, values[i] - centre, zeros);
            squares += values[i] * values[i];
        }
        let spread = (plane_sum(squares.vector_sum()) / f32::cast_from(this.len) + this.epsilon).sqrt();
        let factor = Lanes::new(divide(1.0f32, spread));
        let mut batch = Burst::<Lanes>::new();
        #[unroll]
        for i in 0..this.held {
            let at = start + comptime![4 * i * subgroup];
            batch.push(first + at, at < this.len, values[i] * factor);
        }
        this.output.write_all::<Lanes>(&batch);
    }
}
