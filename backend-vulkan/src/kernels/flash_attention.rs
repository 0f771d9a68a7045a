//! Flash attention: tiled attention with an online softmax, whose scores never reach device memory. See the forward
//! kernel in Dao-AILab/flash-attention, `flash_attn/flash_attn_triton.py`.
//!
//! A workgroup has a [block of queries](FlashTile) from one group (the heads that share keys and values), and loops
//! over the keys. Each row keeps its maximum score so far, and its sums are rescaled whenever that grows. Keys and
//! values alternate in one block of shared memory: while one is in use, the other is prefetched into registers.
//!
//! Where there are too few queries to fill the device, the keys are [split among workgroups](super::flash_decoding).

use cubecl::prelude::*;

use super::Float4;
use super::flash_tile::FlashTile;
use crate::access::{Axes, Divisor, Fused, Memory, Strides, snapshot};
use crate::scalar::divide;
use crate::shader::{Kernel, argument, workgroup};

/// How a row's sums become the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Finalize {
    /// Divides by the total of the weights. A row without a positive total gives NaN.
    Softmax,
    /// Likewise, but such a row, as when all keys are masked, gives zeros.
    SafeSoftmax,
    /// For split-KV: stores the sums undivided, followed by a vector with the maximum score and the total of the
    /// weights.
    Partial,
}

argument! {
    /// Queries, keys or values that are contiguous along the head dimension.
    struct HeadRows {
        memory: Memory,
        axes: Axes,
        strides: Strides,
    }
    comptime {
        /// Whether the rows of a group are evenly spaced.
        is_even: bool,
    }
}

#[cube]
impl HeadRows {
    /// The position of the first element of a row.
    pub(super) fn start(&self, row: usize) -> usize {
        self.strides.position(&self.axes.coordinates(row))
    }

    /// That of row number `row` of the group whose first row is number `first`, and lies at `position`.
    pub(super) fn after(&self, position: usize, first: usize, row: usize) -> usize {
        if comptime![self.is_even] { position + row * self.strides.per_axis[0] } else { self.start(first + row) }
    }
}

argument! {
    /// The table of a paged cache, whose keys and values have a row for each slot of each head.
    struct KeySlots {
        /// Dense, with each sequence's `kv_len` slots.
        table: Fused,
        heads: Divisor,
        /// The slots of a head.
        pool: usize,
    }
}

/// The row that holds a key of a group. In a paged cache, a key past the end stands for the last.
#[cube]
pub(super) fn key_row(slots: &ComptimeOption<KeySlots>, group: usize, key: usize, kv_len: usize) -> usize {
    #[comptime]
    match slots {
        ComptimeOption::Some(slots) => {
            let (sequence, head) = slots.heads.divide(group);
            head * slots.pool + slots.table.read::<i32>(sequence * kv_len + min(key, kv_len - 1)) as usize
        }
        ComptimeOption::None => group * kv_len + key,
    }
}

argument! {
    /// For each query, its first key that is not masked and the end of those. Each is a row of one `i32`.
    struct KeyBounds {
        first: HeadRows,
        end: HeadRows,
    }
}

#[cube]
impl KeyBounds {
    /// The keys that the queries `from..to` need, widened to multiples of four that lie within `kv_len`.
    pub(super) fn visible(&self, from: usize, to: usize, kv_len: usize) -> (usize, usize) {
        let mut first = kv_len;
        let mut end = 0usize;
        for query in from..to {
            first = min(first, self.first.memory.read::<i32>(self.first.start(query)) as usize);
            end = max(end, self.end.memory.read::<i32>(self.end.start(query)) as usize);
        }
        (first / 4 * 4, min(end.div_ceil(4) * 4, kv_len))
    }
}

argument! {
    struct FlashAttention {
        queries: Fused,
        keys: Fused,
        values: Fused,
        slots: ComptimeOption<KeySlots>,
        scores: Fused,
        bounds: ComptimeOption<KeyBounds>,
        /// The numbers of queries and of keys in a group.
        rows: usize,
        kv_len: usize,
        /// The keys that one workgroup covers.
        keys_per_split: usize,
        /// A workgroup's number counts blocks of rows fastest, then splits, then groups.
        blocks: Divisor,
        splits: Divisor,
        workgroups: usize,
        output: Fused,
    }
    comptime {
        tile: FlashTile,
        finalize: Finalize,
        unroll: bool,
    }
}

impl Kernel for FlashAttention {
    const NAME: &'static str = "flash_attention";

    fn threads(&self) -> usize {
        self.tile.threads
    }
    const ROLLED: bool = true;

    fn expand(scope: &Scope, this: &FlashAttentionExpand) {
        flash_attention::expand(scope, this, this.tile);
    }
}

/// A thread's coordinates. It has the rows `y + i·threads_y` of the block, the four keys from `4·x` on of each step,
/// and the vectors `x + j·threads_x` of the output.
#[derive(CubeType)]
struct FlashCoords {
    group: usize,
    split: usize,
    /// The first row of the block.
    row: usize,
    /// Where the workgroup's keys start and end.
    start: usize,
    end: usize,
    y: usize,
    x: usize,
}

/// The running state of the online softmax for a thread's rows.
#[derive(CubeType)]
struct OnlineSoftmax {
    row_max: Array<f32>,
    /// The softmax denominators, over this thread's keys only.
    totals: Array<f32>,
    sums: Array<Float4>,
}

#[cube]
fn flash_attention(this: &FlashAttention, #[comptime] tile: FlashTile) {
    let mut shared = Shared::<[Float4]>::new_slice(comptime![tile.shared()]);
    let mut exchange = Shared::<[f32]>::new_slice(comptime![tile.exchange()]);
    if workgroup() < this.workgroups {
        let (rest, block) = this.blocks.divide(workgroup());
        let (group, split) = this.splits.divide(rest);
        let row = block * comptime![tile.height()];
        let mut start = split * this.keys_per_split;
        let mut end = min(start + this.keys_per_split, this.kv_len);
        #[comptime]
        if let ComptimeOption::Some(bounds) = &this.bounds {
            let queries = group * this.rows;
            let rows_end = min(row + comptime![tile.height()], this.rows);
            let (first, last) = bounds.visible(queries + row, queries + rows_end, this.kv_len);
            let step = comptime![tile.step()];
            let (steps, _) = this.splits.divide((last - min(first, last)).div_ceil(step) + this.splits.value - 1);
            start = first + split * steps * step;
            end = min(start + steps * step, last);
        }
        let coords = FlashCoords {
            group,
            split,
            row,
            start,
            end,
            y: UNIT_POS as usize / tile.threads_x,
            x: UNIT_POS as usize % tile.threads_x,
        };
        let mut state = OnlineSoftmax {
            row_max: Array::new(tile.rows),
            totals: Array::new(tile.rows),
            sums: Array::new(comptime![tile.rows * tile.vectors()]),
        };
        #[unroll]
        for i in 0..tile.rows {
            state.row_max[i] = f32::NEG_INFINITY;
        }
        main_loop(this, &coords, &mut shared, &mut exchange, &mut state, tile);
        finish(this, &coords, &mut exchange, &state, tile);
    }
}

#[cube]
fn main_loop(
    this: &FlashAttention,
    coords: &FlashCoords,
    shared: &mut Shared<[Float4]>,
    exchange: &mut Shared<[f32]>,
    state: &mut OnlineSoftmax,
    #[comptime] tile: FlashTile,
) {
    let height = comptime![tile.height()];
    let step = comptime![tile.step()];
    let queries = comptime![(height, tile.qk_vectors, tile.threads)];
    let keys = comptime![(step, tile.qk_vectors, tile.threads)];
    let values = comptime![(step, tile.v_vectors, tile.threads)];
    let mut fetched = Array::<Float4>::new(comptime![
        (height.max(step) * tile.qk_vectors.max(tile.v_vectors)).div_ceil(tile.threads)
    ]);
    fetch(
        &this.queries,
        &ComptimeOption::new_None(),
        coords.group,
        this.rows,
        coords.row,
        this.rows,
        &mut fetched,
        queries,
    );
    store_shared(shared, &fetched, queries, 1usize, comptime![(0, tile.pitch())]);

    let mut start = coords.start;
    fetch(&this.keys, &this.slots, coords.group, this.kv_len, start, coords.end, &mut fetched, keys);
    while start < coords.end {
        store_shared(shared, &fetched, keys, 4usize, comptime![(tile.keys_at(), tile.pitch())]);
        sync_cube();
        fetch(&this.values, &this.slots, coords.group, this.kv_len, start, coords.end, &mut fetched, values);
        let scores = score(this, coords, start, &*shared, exchange, tile);
        sync_cube();
        update_softmax(coords, &scores, shared, &*exchange, state, tile);
        store_shared(shared, &fetched, values, 4usize, comptime![(tile.keys_at(), tile.pitch())]);
        sync_cube();
        start += step;
        fetch(&this.keys, &this.slots, coords.group, this.kv_len, start, coords.end, &mut fetched, keys);
        accumulate_values(coords, &*shared, state, tile, this.unroll);
        sync_cube();
    }
}

/// Loads this thread's part of a `block` (rows, vectors and threads) that starts at row `start` of a group's `len`. Rows from `end`
/// on are zero.
#[cube]
#[allow(clippy::too_many_arguments, reason = "queries, keys and values differ in each")]
fn fetch(
    source: &Fused,
    slots: &ComptimeOption<KeySlots>,
    group: usize,
    len: usize,
    start: usize,
    end: usize,
    fetched: &mut Array<Float4>,
    #[comptime] block: (usize, usize, usize),
) {
    let (rows, vectors, threads) = comptime![block];
    #[unroll]
    for i in 0..comptime![(rows * vectors).div_ceil(threads)] {
        let item = UNIT_POS as usize + comptime![i * threads];
        fetched[i] = Float4::new(0.0);
        if start + item / vectors < end {
            fetched[i] = source
                .read::<Float4>(4 * (key_row(slots, group, start + item / vectors, len) * vectors + item % vectors));
        }
    }
}

/// Stores what [`fetch`] loaded in shared memory at `place`, which is a start and a pitch. Rows are regrouped by their
/// number modulo `interleave`, so that threads which each take that many consecutive rows read adjacent ones together.
#[cube]
fn store_shared(
    shared: &mut Shared<[Float4]>,
    fetched: &Array<Float4>,
    #[comptime] block: (usize, usize, usize),
    #[comptime] interleave: usize,
    #[comptime] place: (usize, usize),
) {
    let rows = comptime![block.0];
    let vectors = comptime![block.1];
    let threads = comptime![block.2];
    let start = comptime![place.0];
    let pitch = comptime![place.1];
    #[unroll]
    for i in 0..comptime![(rows * vectors).div_ceil(threads)] {
        let item = UNIT_POS as usize + comptime![i * threads];
        if item < comptime![rows * vectors] {
            let row = item / vectors % interleave * comptime![rows / interleave] + item / vectors / interleave;
            shared[row * pitch + item % vectors + start] = fetched[i];
        }
    }
}

/// `Q·Kᵀ` for this thread's rows and its four keys. Its maximum for each row goes to `exchange`.
#[cube]
fn score(
    this: &FlashAttention,
    coords: &FlashCoords,
    start: usize,
    shared: &Shared<[Float4]>,
    exchange: &mut Shared<[f32]>,
    #[comptime] tile: FlashTile,
) -> Array<f32> {
    let pitch = comptime![tile.pitch()];
    let threads_y = comptime![tile.threads_y()];
    let mut scores = Array::<f32>::new(comptime![4 * tile.rows]);
    #[unroll]
    for i in 0..comptime![4 * tile.rows] {
        scores[i] = 0.0;
    }
    #[unroll(this.unroll)]
    for k_vector in 0..tile.qk_vectors {
        let mut keys = Sequence::<Float4>::new();
        #[unroll]
        for j in 0..4usize {
            let offset = comptime![tile.keys_at() + j * tile.threads_x * pitch];
            keys.push(snapshot::<Float4>(shared[coords.x * pitch + k_vector + offset]));
        }
        #[unroll]
        for i in 0..tile.rows {
            let query = snapshot::<Float4>(shared[coords.y * pitch + k_vector + comptime![i * threads_y * pitch]]);
            #[unroll]
            for at in 0..16usize {
                let score = comptime![4 * i + at % 4];
                let key = comptime![at % 4];
                let lane = comptime![at / 4];
                scores[score] = fma(query.extract(lane), keys[key].extract(lane), scores[score]);
            }
        }
    }
    #[unroll]
    for i in 0..tile.rows {
        let row = coords.y + comptime![i * threads_y];
        let first = (coords.group * this.rows + min(coords.row + row, this.rows - 1)) * this.kv_len;
        let mut row_scores = Float4::new(0.0);
        #[unroll]
        for j in 0..4usize {
            row_scores.insert(j, scores[comptime![4 * i + j]]);
        }
        let row_scores = apply_score_mod(&this.scores, first, start + 4 * coords.x, coords.end, row_scores);
        let mut row_max = f32::NEG_INFINITY.runtime();
        #[unroll]
        for j in 0..4usize {
            scores[comptime![4 * i + j]] = row_scores.extract(j);
            // A NaN that `max` drops still reaches the total.
            row_max = max(row_max, row_scores.extract(j));
        }
        exchange[row * comptime![tile.threads_x + 1] + coords.x] = row_max;
    }
    scores
}

/// Applies the score `program` (scale, bias, mask) to the dot `products` of a query with the four keys from `key` on.
/// Keys from `end` on get −∞. `first` is the number of the query's first score.
#[cube]
pub(super) fn apply_score_mod(program: &Fused, first: usize, key: usize, end: usize, products: Float4) -> Float4 {
    let width = program.width();
    let mut scores = products;
    if comptime![width == 4] {
        scores = select(
            key < end,
            program.transform::<Float4>(first + min(key, end - 4), products),
            Float4::new(f32::NEG_INFINITY),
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

/// One step of the online softmax: stores the weights in shared memory, and rescales the earlier sums.
#[cube]
fn update_softmax(
    coords: &FlashCoords,
    scores: &Array<f32>,
    shared: &mut Shared<[Float4]>,
    exchange: &Shared<[f32]>,
    state: &mut OnlineSoftmax,
    #[comptime] tile: FlashTile,
) {
    #[unroll]
    for i in 0..tile.rows {
        let first = (coords.y + comptime![i * tile.threads_y()]) * comptime![tile.threads_x + 1];
        let mut row_max = state.row_max[i];
        #[unroll]
        for j in 0..tile.threads_x {
            row_max = max(row_max, exchange[first + j]);
        }
        let mut weights = Float4::new(0.0);
        #[unroll]
        for j in 0..4usize {
            weights.insert(j, softmax_weight(scores[comptime![4 * i + j]], row_max));
        }
        shared[first + coords.x + comptime![tile.weights_at()]] = weights;
        let rescale = softmax_weight(state.row_max[i], row_max);
        state.row_max[i] = row_max;
        state.totals[i] = fma(state.totals[i], rescale, weights.vector_sum());
        #[unroll]
        for j in 0..comptime![tile.vectors()] {
            state.sums[comptime![i * tile.vectors() + j]] *= Float4::new(rescale);
        }
    }
}

/// `e^(score − row_max)`, and 0 for a score of −∞. The device's own `exp` is accurate wherever a weight matters.
#[cube]
pub(super) fn softmax_weight(score: f32, row_max: f32) -> f32 {
    let power = score - select(row_max == f32::NEG_INFINITY, 0.0f32, row_max);
    select(power < -87.0f32, 0.0f32, select(power.is_nan(), power, power.exp()))
}

/// `P·V`: adds the step's values, times their weights, to the sums.
#[cube]
fn accumulate_values(
    coords: &FlashCoords,
    shared: &Shared<[Float4]>,
    state: &mut OnlineSoftmax,
    #[comptime] tile: FlashTile,
    #[comptime] unroll: bool,
) {
    let pitch = comptime![tile.pitch()];
    let threads_x = comptime![tile.threads_x];
    let vectors = comptime![tile.vectors()];
    #[unroll(unroll)]
    for owner in 0..threads_x {
        let mut weights = Sequence::<Float4>::new();
        #[unroll]
        for i in 0..tile.rows {
            let offset = comptime![tile.weights_at() + i * tile.threads_y() * (threads_x + 1)];
            weights.push(snapshot::<Float4>(shared[coords.y * comptime![threads_x + 1] + owner + offset]));
        }
        #[unroll]
        for at in 0..comptime![4 * vectors] {
            let lane = comptime![at / vectors];
            let j = comptime![at % vectors];
            let vector = min(coords.x + comptime![j * threads_x], comptime![tile.v_vectors - 1]);
            let value = snapshot::<Float4>(
                shared[vector + owner * pitch + comptime![tile.keys_at() + lane * threads_x * pitch]],
            );
            #[unroll]
            for i in 0..tile.rows {
                let sum = comptime![i * vectors + j];
                state.sums[sum] = fma(Float4::new(weights[i].extract(lane)), value, state.sums[sum]);
            }
        }
    }
}

#[cube]
fn finish(
    this: &FlashAttention,
    coords: &FlashCoords,
    exchange: &mut Shared<[f32]>,
    state: &OnlineSoftmax,
    #[comptime] tile: FlashTile,
) {
    let threads_y = comptime![tile.threads_y()];
    let threads_x = comptime![tile.threads_x];
    let vectors = comptime![tile.vectors()];
    #[unroll]
    for i in 0..tile.rows {
        exchange[(coords.y + comptime![i * threads_y]) * comptime![threads_x + 1] + coords.x] = state.totals[i];
    }
    sync_cube();
    #[unroll]
    for i in 0..tile.rows {
        let mut total = 0.0f32;
        #[unroll]
        for j in 0..threads_x {
            total += exchange[(coords.y + comptime![i * threads_y]) * comptime![threads_x + 1] + j];
        }
        let row = coords.row + coords.y + comptime![i * threads_y];
        let pitch = comptime![tile.v_vectors + usize::from(this.finalize == Finalize::Partial)];
        let first = ((coords.group * this.rows + row) * this.splits.value + coords.split) * pitch;
        #[unroll]
        for j in 0..vectors {
            let vector = coords.x + comptime![j * threads_x];
            if (row < this.rows) && (vector < tile.v_vectors) {
                let result = finalize_row(state.sums[comptime![i * vectors + j]], total, this.finalize);
                this.output.write::<Float4>(4 * (first + vector), result);
            }
        }
        if comptime![this.finalize == Finalize::Partial] {
            let mut statistics = Float4::new(total);
            statistics.insert(0usize, state.row_max[i]);
            if (row < this.rows) && (coords.x == 0) {
                this.output.write::<Float4>(4 * (first + tile.v_vectors), statistics);
            }
        }
    }
}

#[cube]
pub(super) fn finalize_row(sums: Float4, total: f32, #[comptime] finalize: Finalize) -> Float4 {
    let mut result = sums;
    if comptime![finalize != Finalize::Partial] {
        let undefined = comptime![if finalize == Finalize::SafeSoftmax { 0.0f32 } else { f32::NAN }].runtime();
        result = Float4::new(undefined);
        if total > 0.0 {
            result = sums * Float4::new(divide(1.0f32, total));
        }
    }
    result
}
