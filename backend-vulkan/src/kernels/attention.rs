//! Attention in one pass, without its scores ever reaching memory.
//!
//! A workgroup has some queries of one group (the heads that share keys and values) and walks along the keys in steps.
//! Each row keeps its greatest score so far, and its sums are rescaled whenever that grows. Keys and values take turns
//! in one shared block; while one of them is used, the other is fetched into registers.
//!
//! Where there are too few queries to fill the device, the keys are split among workgroups, and [`Merge`] joins those.

use cubecl::prelude::*;

use super::sweep::Sweep;
use crate::access::{Axes, Divisor, Fused, Memory, Strides, snapshot};
use crate::scalar::divide;
use crate::shader::{Kernel, THREADS, argument, thread, workgroup};

type Quad = Vector<f32, Const<4>>;

/// What becomes of a row's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ending {
    Plain,
    /// A row without a positive total gives zeros.
    Guarded,
    /// They are stored as they are, followed by a vector with the greatest score and the total of the weights.
    Partial,
}

argument! {
    /// Queries, keys or values whose features lie side by side.
    struct Rows {
        memory: Memory,
        axes: Axes,
        strides: Strides,
    }
}

#[cube]
impl Rows {
    /// The position of the first feature of a row.
    pub(super) fn start(&self, row: usize) -> usize {
        self.strides.position(&self.axes.coordinates(row))
    }
}

argument! {
    struct Attention {
        queries: Fused,
        keys: Fused,
        values: Fused,
        scores: Fused,
        /// The queries and the keys of a group.
        rows: usize,
        len: usize,
        /// The keys that one workgroup covers.
        share: usize,
        /// A workgroup's number counts blocks of rows fastest, then splits, then groups.
        blocks: Divisor,
        splits: Divisor,
        workgroups: usize,
        output: Fused,
    }
    comptime {
        sweep: Sweep,
        ending: Ending,
        unroll: bool,
    }
}

impl Kernel for Attention {
    const NAME: &'static str = "attention";

    fn expand(scope: &Scope, this: &AttentionExpand) {
        attention::expand(scope, this, this.sweep);
    }
}

/// A thread's place in the problem. It has the rows `down + i·sweep.down()` of the block, the four keys
/// from `4·across` on of each step, and the vectors `across + j·sweep.across` of the result.
#[derive(CubeType)]
struct Seat {
    group: usize,
    split: usize,
    /// The first row of the block.
    row: usize,
    /// Where the workgroup's keys end.
    end: usize,
    down: usize,
    across: usize,
}

/// What a thread knows of its rows so far.
#[derive(CubeType)]
struct Running {
    greatest: Array<f32>,
    /// Of the weights of this thread's keys.
    totals: Array<f32>,
    sums: Array<Quad>,
}

#[cube]
fn attention(this: &Attention, #[comptime] sweep: Sweep) {
    let mut shared = Shared::<[Quad]>::new_slice(comptime![sweep.shared()]);
    let mut exchange = Shared::<[f32]>::new_slice(comptime![sweep.exchange()]);
    if workgroup() < this.workgroups {
        let (rest, block) = this.blocks.divide(workgroup());
        let (group, split) = this.splits.divide(rest);
        let seat = Seat {
            group,
            split,
            row: block * comptime![sweep.height()],
            end: min((split + 1) * this.share, this.len),
            down: UNIT_POS as usize / sweep.across,
            across: UNIT_POS as usize % sweep.across,
        };
        let mut running = Running {
            greatest: Array::new(sweep.rows),
            totals: Array::new(sweep.rows),
            sums: Array::new(comptime![sweep.rows * sweep.vectors()]),
        };
        #[unroll]
        for i in 0..sweep.rows {
            running.greatest[i] = f32::NEG_INFINITY;
        }
        walk(this, &seat, &mut shared, &mut exchange, &mut running, sweep);
        finish(this, &seat, &mut exchange, &running, sweep);
    }
}

#[cube]
fn walk(
    this: &Attention,
    seat: &Seat,
    shared: &mut Shared<[Quad]>,
    exchange: &mut Shared<[f32]>,
    running: &mut Running,
    #[comptime] sweep: Sweep,
) {
    let (height, step) = comptime![(sweep.height(), sweep.step())];
    let (queries, keys, values) = comptime![((height, sweep.depth), (step, sweep.depth), (step, sweep.width))];
    let mut held = Array::<Quad>::new(comptime![(height.max(step) * sweep.depth.max(sweep.width)).div_ceil(THREADS)]);
    fetch(&this.queries, seat.group * this.rows, seat.row, this.rows, &mut held, queries);
    stash(shared, &held, queries, 1usize, comptime![(0, sweep.pitch())]);

    let first = seat.group * this.len;
    let mut start = seat.split * this.share;
    fetch(&this.keys, first, start, seat.end, &mut held, keys);
    while start < seat.end {
        stash(shared, &held, keys, 4usize, comptime![(sweep.keys_at(), sweep.pitch())]);
        sync_cube();
        fetch(&this.values, first, start, seat.end, &mut held, values);
        let scores = score(this, seat, start, &*shared, exchange, sweep);
        sync_cube();
        weigh(seat, &scores, shared, &*exchange, running, sweep);
        stash(shared, &held, values, 4usize, comptime![(sweep.keys_at(), sweep.pitch())]);
        sync_cube();
        start += step;
        fetch(&this.keys, first, start, seat.end, &mut held, keys);
        mix(seat, &*shared, running, sweep, this.unroll);
        sync_cube();
    }
}

/// Reads this thread's share of a block of rows by vectors that starts at row `first + start`. Rows from `end` on
/// are zero.
#[cube]
fn fetch(
    source: &Fused,
    first: usize,
    start: usize,
    end: usize,
    held: &mut Array<Quad>,
    #[comptime] block: (usize, usize),
) {
    let (rows, vectors) = comptime![block];
    #[unroll]
    for i in 0..comptime![(rows * vectors).div_ceil(THREADS)] {
        let item = UNIT_POS as usize + comptime![i * THREADS];
        held[i] = Quad::new(0.0);
        if start + item / vectors < end {
            held[i] = source.read::<Quad>(4 * ((first + start) * vectors + item));
        }
    }
}

/// Puts what [`fetch`] read at `place`, which is a start and a pitch. Its rows are dealt out to so many `heaps`, so that
/// threads which each take that many read neighbouring ones together.
#[cube]
fn stash(
    shared: &mut Shared<[Quad]>,
    held: &Array<Quad>,
    #[comptime] block: (usize, usize),
    #[comptime] heaps: usize,
    #[comptime] place: (usize, usize),
) {
    let (rows, vectors, start, pitch) = comptime![(block.0, block.1, place.0, place.1)];
    #[unroll]
    for i in 0..comptime![(rows * vectors).div_ceil(THREADS)] {
        let item = UNIT_POS as usize + comptime![i * THREADS];
        if item < comptime![rows * vectors] {
            let row = item / vectors % heaps * comptime![rows / heaps] + item / vectors / heaps;
            shared[row * pitch + item % vectors + start] = held[i];
        }
    }
}

/// The scores of this thread's rows for its four keys. The greatest of each row's goes to `exchange`.
#[cube]
fn score(
    this: &Attention,
    seat: &Seat,
    start: usize,
    shared: &Shared<[Quad]>,
    exchange: &mut Shared<[f32]>,
    #[comptime] sweep: Sweep,
) -> Array<f32> {
    let (pitch, down) = comptime![(sweep.pitch(), sweep.down())];
    let mut scores = Array::<f32>::new(comptime![4 * sweep.rows]);
    #[unroll]
    for i in 0..comptime![4 * sweep.rows] {
        scores[i] = 0.0;
    }
    #[unroll(this.unroll)]
    for quad in 0..sweep.depth {
        let mut keys = Sequence::<Quad>::new();
        #[unroll]
        for j in 0..4usize {
            let offset = comptime![sweep.keys_at() + j * sweep.across * pitch];
            keys.push(snapshot::<Quad>(shared[seat.across * pitch + quad + offset]));
        }
        #[unroll]
        for i in 0..sweep.rows {
            let query = snapshot::<Quad>(shared[seat.down * pitch + quad + comptime![i * down * pitch]]);
            #[unroll]
            for at in 0..16usize {
                let (score, key, lane) = comptime![(4 * i + at % 4, at % 4, at / 4)];
                scores[score] = fma(query.extract(lane), keys[key].extract(lane), scores[score]);
            }
        }
    }
    #[unroll]
    for i in 0..sweep.rows {
        let row = seat.down + comptime![i * down];
        let first = (seat.group * this.rows + min(seat.row + row, this.rows - 1)) * this.len;
        let mut own = Quad::new(0.0);
        #[unroll]
        for j in 0..4usize {
            own.insert(j, scores[comptime![4 * i + j]]);
        }
        let own = scored(&this.scores, first, start + 4 * seat.across, seat.end, own);
        let mut greatest = f32::NEG_INFINITY.runtime();
        #[unroll]
        for j in 0..4usize {
            scores[comptime![4 * i + j]] = own.extract(j);
            // A NaN that `max` drops still reaches the total.
            greatest = max(greatest, own.extract(j));
        }
        exchange[row * comptime![sweep.across + 1] + seat.across] = greatest;
    }
    scores
}

/// The scores for the `products` of a query with the four keys from `key` on, and −∞ for those from `end` on. `first`
/// is the number of the query's first score.
#[cube]
pub(super) fn scored(program: &Fused, first: usize, key: usize, end: usize, products: Quad) -> Quad {
    let width = program.width();
    let mut scores = products;
    if comptime![width == 4] {
        scores = select(
            key < end,
            program.transform::<Quad>(first + min(key, end - 4), products),
            Quad::new(f32::NEG_INFINITY),
        );
    } else {
        #[unroll]
        for lane in 0..4usize {
            let score = program.transform::<f32>(first + min(key + lane, end - 1), products.extract(lane));
            scores.insert(lane, select(key + lane < end, score, f32::NEG_INFINITY));
        }
    }
    scores
}

/// Turns scores into shared weights, and rescales what came before.
#[cube]
fn weigh(
    seat: &Seat,
    scores: &Array<f32>,
    shared: &mut Shared<[Quad]>,
    exchange: &Shared<[f32]>,
    running: &mut Running,
    #[comptime] sweep: Sweep,
) {
    #[unroll]
    for i in 0..sweep.rows {
        let first = (seat.down + comptime![i * sweep.down()]) * comptime![sweep.across + 1];
        let mut greatest = running.greatest[i];
        #[unroll]
        for j in 0..sweep.across {
            greatest = max(greatest, exchange[first + j]);
        }
        let mut weights = Quad::new(0.0);
        #[unroll]
        for j in 0..4usize {
            weights.insert(j, weight(scores[comptime![4 * i + j]], greatest));
        }
        shared[first + seat.across + comptime![sweep.weights_at()]] = weights;
        let fading = weight(running.greatest[i], greatest);
        running.greatest[i] = greatest;
        running.totals[i] = fma(running.totals[i], fading, weights.vector_sum());
        #[unroll]
        for j in 0..comptime![sweep.vectors()] {
            running.sums[comptime![i * sweep.vectors() + j]] *= Quad::new(fading);
        }
    }
}

/// `e^(score − greatest)`, and 0 for a score of −∞. The device's own `exp` is accurate wherever a weight matters.
#[cube]
pub(super) fn weight(score: f32, greatest: f32) -> f32 {
    let power = score - select(greatest == f32::NEG_INFINITY, 0.0f32, greatest);
    select(power < -87.0f32, 0.0f32, select(power.is_nan(), power, power.exp()))
}

/// Adds the step's values, by their weights, to the sums.
#[cube]
fn mix(
    seat: &Seat,
    shared: &Shared<[Quad]>,
    running: &mut Running,
    #[comptime] sweep: Sweep,
    #[comptime] unroll: bool,
) {
    let (pitch, across, vectors) = comptime![(sweep.pitch(), sweep.across, sweep.vectors())];
    #[unroll(unroll)]
    for owner in 0..across {
        let mut weights = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..sweep.rows {
            let offset = comptime![sweep.weights_at() + i * sweep.down() * (across + 1)];
            weights.push(snapshot::<Quad>(shared[seat.down * comptime![across + 1] + owner + offset]));
        }
        #[unroll]
        for at in 0..comptime![4 * vectors] {
            let (lane, j) = comptime![(at / vectors, at % vectors)];
            let vector = min(seat.across + comptime![j * across], comptime![sweep.width - 1]);
            let value =
                snapshot::<Quad>(shared[vector + owner * pitch + comptime![sweep.keys_at() + lane * across * pitch]]);
            #[unroll]
            for i in 0..sweep.rows {
                let sum = comptime![i * vectors + j];
                running.sums[sum] = fma(Quad::new(weights[i].extract(lane)), value, running.sums[sum]);
            }
        }
    }
}

#[cube]
fn finish(this: &Attention, seat: &Seat, exchange: &mut Shared<[f32]>, running: &Running, #[comptime] sweep: Sweep) {
    let (down, across, vectors) = comptime![(sweep.down(), sweep.across, sweep.vectors())];
    #[unroll]
    for i in 0..sweep.rows {
        exchange[(seat.down + comptime![i * down]) * comptime![across + 1] + seat.across] = running.totals[i];
    }
    sync_cube();
    #[unroll]
    for i in 0..sweep.rows {
        let mut total = 0.0f32;
        #[unroll]
        for j in 0..across {
            total += exchange[(seat.down + comptime![i * down]) * comptime![across + 1] + j];
        }
        let row = seat.row + seat.down + comptime![i * down];
        let pitch = comptime![sweep.width + usize::from(this.ending == Ending::Partial)];
        let first = ((seat.group * this.rows + row) * this.splits.value + seat.split) * pitch;
        #[unroll]
        for j in 0..vectors {
            let vector = seat.across + comptime![j * across];
            if (row < this.rows) && (vector < sweep.width) {
                let result = ended(running.sums[comptime![i * vectors + j]], total, this.ending);
                this.output.write::<Quad>(4 * (first + vector), result);
            }
        }
        if comptime![this.ending == Ending::Partial] {
            let mut statistics = Quad::new(total);
            statistics.insert(0usize, running.greatest[i]);
            if (row < this.rows) && (seat.across == 0) {
                this.output.write::<Quad>(4 * (first + sweep.width), statistics);
            }
        }
    }
}

#[cube]
pub(super) fn ended(sums: Quad, total: f32, #[comptime] ending: Ending) -> Quad {
    let mut result = sums;
    if comptime![ending != Ending::Partial] {
        let undefined = comptime![if ending == Ending::Guarded { 0.0f32 } else { f32::NAN }].runtime();
        result = Quad::new(undefined);
        if total > 0.0 {
            result = sums * Quad::new(divide(1.0f32, total));
        }
    }
    result
}

argument! {
    /// Joins the partial results of an attention whose keys were split, and runs its epilogue.
    struct Merge {
        /// Dense, `[rows, splits, width + 1]` vectors.
        parts: Memory,
        splits: usize,
        width: Divisor,
        vectors: usize,
        output: Fused,
    }
    comptime {
        ending: Ending,
    }
}

impl Kernel for Merge {
    const NAME: &'static str = "merge";

    fn expand(scope: &Scope, this: &MergeExpand) {
        merge::expand(scope, this);
    }
}

#[cube]
fn merge(this: &Merge) {
    if thread() < this.vectors {
        let (row, vector) = this.width.divide(thread());
        let mut greatest = f32::NEG_INFINITY.runtime();
        let mut total = 0.0f32;
        let mut sums = Quad::new(0.0);
        for split in 0..this.splits {
            let first = (row * this.splits + split) * (this.width.value + 1);
            let part = this.parts.read::<Quad>(4 * (first + vector));
            let statistics = this.parts.read::<Quad>(4 * (first + this.width.value));
            let grown = max(greatest, statistics.extract(0usize));
            let fading = weight(greatest, grown);
            let share = weight(statistics.extract(0usize), grown);
            total = fma(total, fading, statistics.extract(1usize) * share);
            sums = fma(sums, Quad::new(fading), part * Quad::new(share));
            greatest = grown;
        }
        this.output.write::<Quad>(4 * thread(), ended(sums, total, this.ending));
    }
}
