//! Flash attention on tensor cores of any layout. Compare `ggml/src/ggml-vulkan/vulkan-shaders/flash_attn_cm1.comp`.
//!
//! The main loop is that of the [SIMT kernel](crate::kernels::flash_attention). Tensor cores compute `Q·Kᵀ` and `P·V`,
//! and pass each to the threads through shared memory. The queries stay in fragments throughout. Scores, masks, the
//! online softmax and the running sums stay in `f32`. Only the softmax weights, which lie in 0..1, are rounded.

use cubecl::prelude::*;

use super::flash_tile::CoopmatFlashTile;
use super::matrix::{Matrix, Role};
use super::{Float4, pack, store_rows};
use crate::access::{CHUNK, Chunk, Divisor, Fused, StoreBatch};
use crate::kernels::flash_attention::{
    Finalize, HeadRows, KeyBounds, KeySlots, apply_score_mod, finalize_row, key_row, softmax_weight,
};
use crate::shader::{Kernel, argument, workgroup};

argument! {
    /// What both kernels for tensor cores take.
    struct AttentionArgs {
        /// All three are read in chunks.
        queries: HeadRows,
        keys: HeadRows,
        values: HeadRows,
        scores: Fused,
        slots: ComptimeOption<KeySlots>,
        bounds: ComptimeOption<KeyBounds>,
        /// The numbers of queries and of keys in a group.
        rows: usize,
        kv_len: usize,
        /// A workgroup's number counts blocks of rows fastest, then groups.
        blocks: Divisor,
        workgroups: usize,
        output: Fused,
    }
    comptime {
        /// Never [`Finalize::Partial`].
        finalize: Finalize,
    }
}

#[cube]
impl AttentionArgs {
    /// The first key and the end of those that a group's queries from `row` on need. `block` is the number of those
    /// queries, and the size of a subgroup.
    pub(super) fn visible_keys(&self, group: usize, row: usize, #[comptime] block: (usize, usize)) -> (usize, usize) {
        let mut first = 0usize;
        let mut end = self.kv_len;
        #[comptime]
        if let ComptimeOption::Some(bounds) = &self.bounds {
            let share = comptime![block.0.div_ceil(block.1)];
            let own = row + UNIT_POS_PLANE as usize * share;
            let start = group * self.rows;
            let own_end = min(own + share, min(row + comptime![block.0], self.rows));
            let (from, to) = bounds.visible(start + own, start + own_end, self.kv_len);
            first = plane_min(from as u32) as usize;
            end = plane_max(to as u32) as usize;
        }
        (first, end)
    }
}

argument! {
    struct CoopmatFlashAttention {
        args: AttentionArgs,
    }
    comptime {
        tile: CoopmatFlashTile,
    }
}

impl Kernel for CoopmatFlashAttention {
    const NAME: &'static str = "coopmat_flash_attention";
    const ROLLED: bool = true;
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.tile.threads()
    }

    fn expand(scope: &Scope, this: &CoopmatFlashAttentionExpand) {
        flash_attention::expand(scope, &this.args, this.tile);
    }
}

/// A thread's coordinates: those of its subgroup in the two GEMMs, and its own in the softmax.
#[derive(CubeType)]
struct CoopmatFlashCoords {
    y: usize,
    x: usize,
    /// Its query, counted in the block and in the whole attention.
    row: usize,
    query: usize,
    /// Its number among the threads that share that query.
    query_lane: usize,
}

#[cube]
fn flash_attention(this: &AttentionArgs, #[comptime] tile: CoopmatFlashTile) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let (group, block) = this.blocks.divide(workgroup());
        let tid = PLANE_POS as usize * tile.fragment.subgroup + UNIT_POS_PLANE as usize;
        let threads_per_query = comptime![tile.threads_per_query()];
        let row = block * comptime![tile.height()] + tid / threads_per_query;
        let coords = CoopmatFlashCoords {
            y: PLANE_POS as usize / tile.subgroups_x,
            x: PLANE_POS as usize % tile.subgroups_x,
            row: tid / threads_per_query,
            query: group * this.rows + min(row, this.rows - 1),
            query_lane: tid % threads_per_query,
        };
        let mut sums = Array::<Float4>::new(comptime![tile.vectors()]);
        let mut total = main_loop(this, group, block * comptime![tile.height()], &coords, &mut shared, &mut sums, tile);
        #[unroll]
        for round in 0..comptime![threads_per_query.ilog2()] {
            total += plane_shuffle_xor(total, comptime![1u32 << round]);
        }
        let mut batch = StoreBatch::<Float4>::new();
        #[unroll]
        for j in 0..sums.len() {
            let column = 4 * (coords.query_lane + comptime![j * threads_per_query]);
            let is_valid = (row < this.rows) && (column < tile.v_dim);
            batch.push(coords.query * tile.v_dim + column, is_valid, finalize_row(sums[j], total, this.finalize));
        }
        this.output.write_all::<Float4>(&batch);
    }
}

/// Adds up the weighted values for the queries from `row` on. Gives the total of this thread's weights.
#[cube]
fn main_loop(
    this: &AttentionArgs,
    group: usize,
    row: usize,
    coords: &CoopmatFlashCoords,
    shared: &mut Shared<[Chunk]>,
    sums: &mut Array<Float4>,
    #[comptime] tile: CoopmatFlashTile,
) -> f32 {
    let qk_chunks = comptime![tile.qk_dim / CHUNK];
    let v_chunks = comptime![tile.v_dim / CHUNK];
    let step = comptime![tile.step];
    let queries = comptime![(tile.height(), qk_chunks)];
    let keys = comptime![(step, qk_chunks)];
    let values = comptime![(step, v_chunks)];
    let mut next_queries = Array::<Chunk>::new(comptime![(tile.height() * qk_chunks).div_ceil(tile.threads())]);
    let mut next_keys = Array::<Chunk>::new(comptime![(step * qk_chunks).div_ceil(tile.threads())]);
    let mut next_values = Array::<Chunk>::new(comptime![(step * v_chunks).div_ceil(tile.threads())]);
    let (first_key, end_key) = this.visible_keys(group, row, comptime![(tile.height(), tile.fragment.subgroup)]);
    fetch(&this.queries, &ComptimeOption::new_None(), group, row, this.rows, &mut next_queries, qk_chunks, tile);
    fetch(&this.keys, &this.slots, group, first_key, this.kv_len, &mut next_keys, qk_chunks, tile);
    fetch(&this.values, &this.slots, group, first_key, this.kv_len, &mut next_values, v_chunks, tile);
    store_rows(shared, &next_queries, comptime![(tile.sums_at(), tile.pitch())], queries, comptime![tile.threads()]);
    sync_cube();
    let query_fragments = load_left(&*shared, coords, comptime![(tile.sums_at(), tile.pitch(), tile.qk_dim)], tile);

    let mut row_max = f32::NEG_INFINITY.runtime();
    let mut total = 0.0f32;
    for start in range_stepped(first_key, end_key, step) {
        store_rows(shared, &next_keys, comptime![(0, tile.pitch())], keys, comptime![tile.threads()]);
        sync_cube();
        fetch(&this.keys, &this.slots, group, start + step, this.kv_len, &mut next_keys, qk_chunks, tile);
        multiply(shared, coords, &query_fragments, Role::RightTransposed, tile);
        sync_cube();
        let (new_max, added) = update_softmax(this, coords, start, row_max, shared, tile);
        let rescale = softmax_weight(row_max, new_max);
        total = fma(total, rescale, added);
        row_max = new_max;
        store_rows(shared, &next_values, comptime![(0, tile.pitch())], values, comptime![tile.threads()]);
        sync_cube();
        fetch(&this.values, &this.slots, group, start + step, this.kv_len, &mut next_values, v_chunks, tile);
        let weights = load_left(&*shared, coords, comptime![(tile.weights_at(), tile.weights_pitch(), step)], tile);
        multiply(shared, coords, &weights, Role::Right, tile);
        sync_cube();
        #[unroll]
        for j in 0..sums.len() {
            let vector =
                min(coords.query_lane + comptime![j * tile.threads_per_query()], comptime![tile.v_dim / 4 - 1]);
            let at = coords.row * comptime![tile.sums_pitch()] + vector + comptime![tile.sums_at()];
            sums[j] = fma(sums[j], Float4::new(rescale), Float4::reinterpret(shared[at]));
        }
    }
    total
}

/// Loads this thread's part of a group's rows from `start` on, each of which has this many `chunks`. Rows from `end`
/// on are zero.
#[cube]
#[allow(clippy::too_many_arguments, reason = "queries, keys and values differ in each")]
fn fetch(
    source: &HeadRows,
    slots: &ComptimeOption<KeySlots>,
    group: usize,
    start: usize,
    end: usize,
    fetched: &mut Array<Chunk>,
    #[comptime] chunks: usize,
    #[comptime] tile: CoopmatFlashTile,
) {
    #[unroll]
    for i in 0..fetched.len() {
        let item = UNIT_POS as usize + comptime![i * tile.threads()];
        let row = start + item / chunks;
        let position = source.start(key_row(slots, group, row, end)) + item % chunks * CHUNK;
        fetched[i] = Chunk::new(0u32);
        if row < end {
            fetched[i] = source.memory.chunk(position);
        }
    }
}

/// This subgroup's rows of a left operand, whose `place` is a start, a pitch and a length along K.
#[cube]
fn load_left(
    shared: &Shared<[Chunk]>,
    coords: &CoopmatFlashCoords,
    #[comptime] place: (usize, usize, usize),
    #[comptime] tile: CoopmatFlashTile,
) -> Sequence<Matrix> {
    let start = comptime![place.0];
    let pitch = comptime![place.1];
    let k = comptime![place.2];
    let fragment = comptime![tile.fragment];
    let mut fragments = Sequence::<Matrix>::new();
    #[unroll]
    for k_fragment in 0..comptime![k / fragment.k] {
        let at = coords.y * comptime![fragment.rows * pitch] + comptime![start + k_fragment * fragment.k / CHUNK];
        fragments.push(Matrix::load(shared, at, pitch, Role::Left, fragment));
    }
    fragments
}

/// Multiplies by the keys, which are the transposed `side`, or by the values, and leaves the sums in shared memory.
#[cube]
fn multiply(
    shared: &mut Shared<[Chunk]>,
    coords: &CoopmatFlashCoords,
    left: &Sequence<Matrix>,
    #[comptime] side: Role,
    #[comptime] tile: CoopmatFlashTile,
) {
    let fragment = comptime![tile.fragment];
    let pitch = comptime![tile.pitch()];
    let sums_pitch = comptime![tile.sums_pitch()];
    let (columns, across, k_pitch) = comptime![match side {
        Role::Right => (tile.v_dim / fragment.columns, fragment.columns / CHUNK, fragment.k * pitch),
        _ => (tile.step / fragment.columns, fragment.columns * pitch, fragment.k / CHUNK),
    }];
    let mut all = Sequence::<Matrix>::new();
    #[unroll]
    for j in 0..comptime![columns.div_ceil(tile.subgroups_x)] {
        let column = min(coords.x + comptime![j * tile.subgroups_x], comptime![columns - 1]);
        let sums = Matrix::zeros(Role::Sums, fragment);
        #[unroll]
        for k_fragment in 0..left.len() {
            let right =
                Matrix::load(&*shared, column * across + comptime![k_fragment * k_pitch], pitch, side, fragment);
            sums.add_product(&left[k_fragment], &right);
        }
        all.push(sums);
    }
    #[unroll]
    for j in 0..all.len() {
        let column = coords.x + comptime![j * tile.subgroups_x];
        if column < columns {
            let at = coords.y * comptime![fragment.rows * sums_pitch] + column * comptime![fragment.columns / 4];
            all[j].store(shared, at + comptime![tile.sums_at()], sums_pitch);
        }
    }
}

/// One step of the online softmax: stores this thread's weights in shared memory. Gives its row's maximum score so far,
/// and the total of those weights.
#[cube]
fn update_softmax(
    this: &AttentionArgs,
    coords: &CoopmatFlashCoords,
    start: usize,
    old_max: f32,
    shared: &mut Shared<[Chunk]>,
    #[comptime] tile: CoopmatFlashTile,
) -> (f32, f32) {
    let threads_per_query = comptime![tile.threads_per_query()];
    let chunks = comptime![tile.step / CHUNK / tile.threads_per_query()];
    let mut scores = Array::<Float4>::new(comptime![2 * chunks]);
    let mut row_max = old_max;
    #[unroll]
    for i in 0..scores.len() {
        let vector = 2 * coords.query_lane + comptime![i / 2 * 2 * threads_per_query + i % 2];
        let products = shared[coords.row * comptime![tile.sums_pitch()] + vector + comptime![tile.sums_at()]];
        scores[i] = apply_score_mod(
            &this.scores,
            coords.query * this.kv_len,
            start + 4 * vector,
            this.kv_len,
            Float4::reinterpret(products),
        );
        #[unroll]
        for lane in 0..4usize {
            // A NaN that `max` drops still reaches the total.
            row_max = max(row_max, scores[i].extract(lane));
        }
    }
    #[unroll]
    for round in 0..comptime![threads_per_query.ilog2()] {
        row_max = max(row_max, plane_shuffle_xor(row_max, comptime![1u32 << round]));
    }
    let mut totals = Float4::new(0.0);
    #[unroll]
    for i in 0..chunks {
        let low = weights(scores[comptime![2 * i]], row_max);
        let high = weights(scores[comptime![2 * i + 1]], row_max);
        totals += low + high;
        let at = coords.row * comptime![tile.weights_pitch()]
            + coords.query_lane
            + comptime![tile.weights_at() + i * threads_per_query];
        shared[at] = pack(low, high, tile.fragment.operands);
    }
    (row_max, totals.vector_sum())
}

#[cube]
fn weights(scores: Float4, row_max: f32) -> Float4 {
    let mut weights = scores;
    #[unroll]
    for lane in 0..4usize {
        weights.insert(lane, softmax_weight(scores.extract(lane), row_max));
    }
    weights
}
