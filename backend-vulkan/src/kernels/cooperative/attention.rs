//! Attention in one pass on matrix units.
//!
//! The walk is that of the kernel on [ordinary lanes](crate::kernels::attention). The units do its two products, and
//! hand each to the threads through shared memory. Scores, masks, the softmax and the running sums stay in `f32`;
//! only the weights, which lie in 0..1, are rounded.

use cubecl::prelude::cmma::Matrix;
use cubecl::prelude::*;
use half::f16;

use super::sweep::MatrixSweep;
use super::{Floats, Side, load, pack, store, zeros};
use crate::access::{Burst, CHUNK, Chunk, Divisor, Fused};
use crate::kernels::attention::{Ending, Rows, ended, scored, weight};
use crate::kernels::product::has_item;
use crate::shader::{Kernel, argument, workgroup};

argument! {
    struct MatrixAttention {
        /// All three are read in chunks.
        queries: Rows,
        keys: Rows,
        values: Rows,
        scores: Fused,
        /// The queries and the keys of a group.
        rows: usize,
        len: usize,
        /// A workgroup's number counts blocks of rows fastest, then groups.
        blocks: Divisor,
        workgroups: usize,
        output: Fused,
    }
    comptime {
        sweep: MatrixSweep,
        /// Not partial.
        ending: Ending,
    }
}

impl Kernel for MatrixAttention {
    const NAME: &'static str = "matrix_attention";
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.sweep.threads()
    }

    fn expand(scope: &Scope, this: &MatrixAttentionExpand) {
        attention::expand(scope, this, this.sweep);
    }
}

/// A thread's place: that of its subgroup in the products, and its own in the softmax.
#[derive(CubeType)]
struct Seat {
    down: usize,
    across: usize,
    /// Its query, counted in the block and in the whole attention.
    row: usize,
    query: usize,
    /// Its number in that query's crew.
    member: usize,
}

#[cube]
fn attention(this: &MatrixAttention, #[comptime] sweep: MatrixSweep) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![sweep.shared()]);
    if workgroup() < this.workgroups {
        let (group, block) = this.blocks.divide(workgroup());
        let unit = PLANE_POS as usize * sweep.fragment.subgroup + UNIT_POS_PLANE as usize;
        let crew = comptime![sweep.crew()];
        let row = block * comptime![sweep.height()] + unit / crew;
        let seat = Seat {
            down: PLANE_POS as usize / sweep.across,
            across: PLANE_POS as usize % sweep.across,
            row: unit / crew,
            query: group * this.rows + min(row, this.rows - 1),
            member: unit % crew,
        };
        let mut sums = Array::<Floats>::new(comptime![sweep.vectors()]);
        let mut total = walk(this, group, block * comptime![sweep.height()], &seat, &mut shared, &mut sums, sweep);
        #[unroll]
        for round in 0..comptime![crew.ilog2()] {
            total += plane_shuffle_xor(total, comptime![1u32 << round]);
        }
        let mut batch = Burst::<Floats>::new();
        #[unroll]
        for j in 0..sums.len() {
            let feature = 4 * (seat.member + comptime![j * crew]);
            let wanted = (row < this.rows) && (feature < sweep.width);
            batch.push(seat.query * sweep.width + feature, wanted, ended(sums[j], total, this.ending));
        }
        this.output.write_all::<Floats>(&batch);
    }
}

/// Adds up the weighted values for the queries from `row` on. Gives the total of this thread's weights.
#[cube]
fn walk(
    this: &MatrixAttention,
    group: usize,
    row: usize,
    seat: &Seat,
    shared: &mut Shared<[Chunk]>,
    sums: &mut Array<Floats>,
    #[comptime] sweep: MatrixSweep,
) -> f32 {
    let (depth, width, step) = comptime![(sweep.depth / CHUNK, sweep.width / CHUNK, sweep.step)];
    let (queries, keys, values) = comptime![((sweep.height(), depth), (step, depth), (step, width))];
    let mut held_queries = Array::<Chunk>::new(comptime![(sweep.height() * depth).div_ceil(sweep.threads())]);
    let mut held_keys = Array::<Chunk>::new(comptime![(step * depth).div_ceil(sweep.threads())]);
    let mut held_values = Array::<Chunk>::new(comptime![(step * width).div_ceil(sweep.threads())]);
    let first = group * this.len;
    fetch(&this.queries, group * this.rows, row, this.rows, &mut held_queries, depth, sweep);
    fetch(&this.keys, first, 0usize, this.len, &mut held_keys, depth, sweep);
    fetch(&this.values, first, 0usize, this.len, &mut held_values, width, sweep);
    stash(shared, &held_queries, queries, comptime![sweep.sums_at()], sweep);
    sync_cube();
    let own = load_left(&*shared, seat, comptime![(sweep.sums_at(), sweep.pitch(), sweep.depth)], sweep);

    let mut greatest = f32::NEG_INFINITY.runtime();
    let mut total = 0.0f32;
    for start in range_stepped(0usize, this.len, step) {
        stash(shared, &held_keys, keys, 0usize, sweep);
        sync_cube();
        fetch(&this.keys, first, start + step, this.len, &mut held_keys, depth, sweep);
        multiply(shared, seat, &own, Side::RightTransposed, sweep);
        sync_cube();
        let (grown, added) = weigh(this, seat, start, greatest, shared, sweep);
        let fading = weight(greatest, grown);
        total = fma(total, fading, added);
        greatest = grown;
        stash(shared, &held_values, values, 0usize, sweep);
        sync_cube();
        fetch(&this.values, first, start + step, this.len, &mut held_values, width, sweep);
        let weights = load_left(&*shared, seat, comptime![(sweep.weights_at(), sweep.weights_pitch(), step)], sweep);
        multiply(shared, seat, &weights, Side::Right, sweep);
        sync_cube();
        #[unroll]
        for j in 0..sums.len() {
            let vector = min(seat.member + comptime![j * sweep.crew()], comptime![sweep.width / 4 - 1]);
            let at = seat.row * comptime![sweep.sums_pitch()] + vector + comptime![sweep.sums_at()];
            sums[j] = fma(sums[j], Floats::new(fading), Floats::reinterpret(shared[at]));
        }
    }
    total
}

/// Reads this thread's share of the rows from `first + start` on, which have so many `chunks`. Rows from `end` on
/// are zero.
#[cube]
fn fetch(
    source: &Rows,
    first: usize,
    start: usize,
    end: usize,
    held: &mut Array<Chunk>,
    #[comptime] chunks: usize,
    #[comptime] sweep: MatrixSweep,
) {
    #[unroll]
    for i in 0..held.len() {
        let item = UNIT_POS as usize + comptime![i * sweep.threads()];
        let row = start + item / chunks;
        let position = source.start(first + row) + item % chunks * CHUNK;
        held[i] = Chunk::new(0u32);
        if row < end {
            held[i] = source.memory.chunk(position);
        }
    }
}

/// Puts what [`fetch`] read of a `block` of rows by chunks at `at`.
#[cube]
fn stash(
    shared: &mut Shared<[Chunk]>,
    held: &Array<Chunk>,
    #[comptime] block: (usize, usize),
    #[comptime] at: usize,
    #[comptime] sweep: MatrixSweep,
) {
    let (rows, chunks) = comptime![block];
    #[unroll]
    for i in 0..held.len() {
        let item = UNIT_POS as usize + comptime![i * sweep.threads()];
        if has_item(i, comptime![rows * chunks], comptime![sweep.threads()]) {
            shared[item / chunks * comptime![sweep.pitch()] + item % chunks + at] = held[i];
        }
    }
}

/// This subgroup's rows of a left operand, whose `place` is a start, a pitch and a depth.
#[cube]
fn load_left(
    shared: &Shared<[Chunk]>,
    seat: &Seat,
    #[comptime] place: (usize, usize, usize),
    #[comptime] sweep: MatrixSweep,
) -> Sequence<Matrix<f16>> {
    let (start, pitch, depth, fragment) = comptime![(place.0, place.1, place.2, sweep.fragment)];
    let mut fragments = Sequence::<Matrix<f16>>::new();
    #[unroll]
    for layer in 0..comptime![depth / fragment.depth] {
        let at = seat.down * comptime![fragment.rows * pitch] + comptime![start + layer * fragment.depth / CHUNK];
        fragments.push(load(shared, at, pitch, Side::Left, fragment));
    }
    fragments
}

/// Multiplies by the keys, which are the transposed `side`, or by the values, and leaves the sums in shared memory.
#[cube]
fn multiply(
    shared: &mut Shared<[Chunk]>,
    seat: &Seat,
    left: &Sequence<Matrix<f16>>,
    #[comptime] side: Side,
    #[comptime] sweep: MatrixSweep,
) {
    let (fragment, pitch, sums_pitch) = comptime![(sweep.fragment, sweep.pitch(), sweep.sums_pitch())];
    let (columns, across, deeper) = comptime![match side {
        Side::Right => (sweep.width / fragment.columns, fragment.columns / CHUNK, fragment.depth * pitch),
        _ => (sweep.step / fragment.columns, fragment.columns * pitch, fragment.depth / CHUNK),
    }];
    let mut all = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for j in 0..comptime![columns.div_ceil(sweep.across)] {
        let column = min(seat.across + comptime![j * sweep.across], comptime![columns - 1]);
        let sums = zeros(fragment);
        #[unroll]
        for layer in 0..left.len() {
            let right = load(&*shared, column * across + comptime![layer * deeper], pitch, side, fragment);
            cmma::execute(&left[layer], &right, &sums, &sums);
        }
        all.push(sums);
    }
    #[unroll]
    for j in 0..all.len() {
        let column = seat.across + comptime![j * sweep.across];
        if column < columns {
            let at = seat.down * comptime![fragment.rows * sums_pitch] + column * comptime![fragment.columns / 4];
            store(shared, at + comptime![sweep.sums_at()], sums_pitch, &all[j]);
        }
    }
}

/// Turns this thread's scores of a step into shared weights. Gives the greatest score of its row so far, and the
/// total of those weights.
#[cube]
fn weigh(
    this: &MatrixAttention,
    seat: &Seat,
    start: usize,
    before: f32,
    shared: &mut Shared<[Chunk]>,
    #[comptime] sweep: MatrixSweep,
) -> (f32, f32) {
    let (crew, chunks) = comptime![(sweep.crew(), sweep.step / CHUNK / sweep.crew())];
    let mut scores = Array::<Floats>::new(comptime![2 * chunks]);
    let mut greatest = before;
    #[unroll]
    for i in 0..scores.len() {
        let quad = 2 * seat.member + comptime![i / 2 * 2 * crew + i % 2];
        let products = shared[seat.row * comptime![sweep.sums_pitch()] + quad + comptime![sweep.sums_at()]];
        scores[i] =
            scored(&this.scores, seat.query * this.len, start + 4 * quad, this.len, Floats::reinterpret(products));
        #[unroll]
        for lane in 0..4usize {
            // A NaN that `max` drops still reaches the total.
            greatest = max(greatest, scores[i].extract(lane));
        }
    }
    #[unroll]
    for round in 0..comptime![crew.ilog2()] {
        greatest = max(greatest, plane_shuffle_xor(greatest, comptime![1u32 << round]));
    }
    let mut totals = Floats::new(0.0);
    #[unroll]
    for i in 0..chunks {
        let low = weights(scores[comptime![2 * i]], greatest);
        let high = weights(scores[comptime![2 * i + 1]], greatest);
        totals += low + high;
        let at = seat.row * comptime![sweep.weights_pitch()] + seat.member + comptime![sweep.weights_at() + i * crew];
        shared[at] = pack(low, high);
    }
    (greatest, totals.vector_sum())
}

#[cube]
fn weights(scores: Floats, greatest: f32) -> Floats {
    let mut weights = scores;
    #[unroll]
    for lane in 0..4usize {
        weights.insert(lane, weight(scores.extract(lane), greatest));
    }
    weights
}
