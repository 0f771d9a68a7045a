//! Decode attention: flash attention for a few queries, which is bound by memory and its latency. Compare
//! `ggml/src/ggml-cuda/fattn-vec.cuh`. A long KV cache is split among workgroups ([flash decoding](super::flash_decoding)).
//!
//! In each step a thread loads one vector each from several keys and values, so that accesses coalesce. It issues all
//! loads before it uses any, and so waits for memory only once. Up to four queries of a group then use them in turn. The
//! partial dot products of a key meet in shared memory, where one thread adds them up.

use cubecl::prelude::*;

use super::Float4;
use super::flash_attention::{Finalize, HeadRows, KeyBounds, KeySlots, finalize_row, key_row, softmax_weight};
use super::gemm_args::has_item;
use crate::access::{Divisor, Fused, snapshot};
use crate::driver::Limits;
use crate::shader::{Kernel, argument, workgroup};

/// The most vectors of a head.
const MAX_HEAD_VECTORS: usize = 32;

/// The most queries that share a workgroup's loads.
const MAX_ROWS: usize = 4;

/// How the threads of a workgroup divide a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DecodeTile {
    threads: usize,
    subgroups: usize,
    /// The head size in vectors: of queries and keys, and of values.
    qk_vectors: usize,
    v_vectors: usize,
    /// The vectors of values that a thread holds. It has about as many of keys.
    values: usize,
    /// The queries of a workgroup.
    pub(crate) rows: usize,
}

impl DecodeTile {
    /// The tile for these head sizes of queries and of values, which are multiples of four, if it fits the registers.
    pub(crate) fn new(head_sizes: [usize; 2], limits: &Limits) -> Option<Self> {
        let threads = limits.workgroup_threads.min(256);
        let [qk_vectors, v_vectors] = head_sizes.map(|size| size / 4);
        let values = if limits.is_lean() { 4 } else { 16 };
        let tile = Self { threads, subgroups: threads / limits.subgroup, qk_vectors, v_vectors, values, rows: 1 };
        if qk_vectors.max(v_vectors) > MAX_HEAD_VECTORS || !threads.is_multiple_of(limits.subgroup) {
            return None;
        }
        let shared_bytes = 4 * (tile.products() + 5 * threads + tile.subgroups);
        (shared_bytes <= limits.shared_bytes).then_some(tile)
    }

    /// The tile that divides so many queries of a group evenly among as few workgroups as can take them.
    pub(crate) fn for_group(self, queries: usize) -> Self {
        Self { rows: queries.div_ceil(queries.div_ceil(MAX_ROWS)), ..self }
    }

    /// The vectors of keys that a thread holds.
    fn keys_per_thread(self) -> usize {
        (self.step() * self.qk_vectors).div_ceil(self.threads)
    }

    /// The threads that share each vector of the result.
    fn slices(self) -> usize {
        (self.threads / self.v_vectors).min(self.threads / self.values)
    }

    /// The partial dot products of a step in shared memory. Keys have an odd pitch, to avoid bank conflicts.
    fn products(self) -> usize {
        self.step() * (self.qk_vectors | 1)
    }

    /// The keys of a step.
    pub(crate) fn step(self) -> usize {
        self.slices() * self.values
    }
}

argument! {
    struct DecodeAttention {
        /// All three are read in vectors.
        queries: HeadRows,
        keys: HeadRows,
        values: HeadRows,
        slots: ComptimeOption<KeySlots>,
        scores: Fused,
        bounds: ComptimeOption<KeyBounds>,
        /// The numbers of queries and of keys in a group. There is at least one key.
        rows: usize,
        kv_len: usize,
        /// A workgroup's number counts blocks of queries fastest, then splits, then groups.
        blocks: Divisor,
        splits: Divisor,
        workgroups: usize,
        output: Fused,
    }
    comptime {
        tile: DecodeTile,
        finalize: Finalize,
    }
}

impl Kernel for DecodeAttention {
    const NAME: &'static str = "decode_attention";
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.tile.threads
    }

    fn expand(scope: &Scope, this: &DecodeAttentionExpand) {
        decode_attention::expand(scope, this, this.tile);
    }
}

/// What a workgroup has of the problem.
#[derive(CubeType)]
struct DecodeCoords {
    /// The numbers of its first query and of the group's last, among those of all groups.
    query: usize,
    last_query: usize,
    group: usize,
    split: usize,
    /// Its keys, within the group.
    start: usize,
    end: usize,
}

#[cube]
fn coordinates(this: &DecodeAttention, #[comptime] tile: DecodeTile) -> DecodeCoords {
    let (rest, block) = this.blocks.divide(workgroup());
    let (group, split) = this.splits.divide(rest);
    let query = group * this.rows + block * tile.rows;
    let last_query = (group + 1) * this.rows - 1;
    let mut first = 0usize;
    let mut end = this.kv_len;
    #[comptime]
    if let ComptimeOption::Some(bounds) = &this.bounds {
        let (from, to) = bounds.visible(query, min(query + tile.rows, last_query + 1), this.kv_len);
        first = min(from, to);
        end = to;
    }
    let step = comptime![tile.step()];
    let (steps, _) = this.splits.divide((end - first).div_ceil(step) + this.splits.value - 1);
    let start = first + split * steps * step;
    DecodeCoords { query, last_query, group, split, start, end: min(start + steps * step, end) }
}

#[cube]
fn decode_attention(this: &DecodeAttention, #[comptime] tile: DecodeTile) {
    // Each thread's score, and then the maximum of each subgroup.
    let mut scores = Shared::<[f32]>::new_slice(comptime![tile.threads + tile.subgroups]);
    let mut partials = Shared::<[Float4]>::new_slice(tile.threads);
    let mut products = Shared::<[f32]>::new_slice(comptime![tile.products()]);
    if workgroup() < this.workgroups {
        let coords = coordinates(this, tile);
        let tid = UNIT_POS as usize;
        let slices = comptime![tile.slices()];
        let slice = min(tid / tile.v_vectors, comptime![slices - 1]);
        let mut row_max = Array::<f32>::new(tile.rows);
        let mut totals = Array::<f32>::new(tile.rows);
        let mut sums = Array::<Float4>::new(tile.rows);
        #[unroll]
        for row in 0..tile.rows {
            row_max[row] = f32::NEG_INFINITY;
            totals[row] = 0.0f32;
            sums[row] = Float4::new(0.0);
        }
        for start in range_stepped(coords.start, coords.end, comptime![tile.step()]) {
            let mut keys = Array::<Float4>::new(comptime![tile.keys_per_thread()]);
            let mut values = Array::<Float4>::new(tile.values);
            #[unroll]
            for i in 0..comptime![tile.keys_per_thread()] {
                let (key, vector) = key_vector(i, tile);
                let at =
                    this.keys.start(key_row(&this.slots, coords.group, min(start + key, coords.end - 1), this.kv_len));
                keys[i] = this.keys.memory.read::<Float4>(at + 4 * vector);
            }
            #[unroll]
            for i in 0..tile.values {
                let key = min(start + slice + comptime![i * slices], coords.end - 1);
                let at = this.values.start(key_row(&this.slots, coords.group, key, this.kv_len));
                values[i] = this.values.memory.read::<Float4>(at + 4 * (tid % tile.v_vectors));
            }
            #[unroll]
            for row in 0..tile.rows {
                let query = min(coords.query + row, coords.last_query);
                multiply(this, query, &keys, &mut products, tile);
                sync_cube();
                let thread_score = score(this, query, start, coords.end, &products, tile);
                let subgroup_max = plane_max(select(thread_score.is_nan(), f32::NEG_INFINITY, thread_score));
                scores[tid] = thread_score;
                if UNIT_POS_PLANE == 0 {
                    scores[tile.threads + PLANE_POS as usize] = subgroup_max;
                }
                sync_cube();
                let old_max = snapshot::<f32>(row_max[row]);
                #[unroll]
                for i in 0..tile.subgroups {
                    row_max[row] = max(row_max[row], scores[comptime![tile.threads + i]]);
                }
                let rescale = softmax_weight(old_max, row_max[row]);
                totals[row] *= rescale;
                sums[row] *= Float4::new(rescale);
                #[unroll]
                for i in 0..tile.values {
                    let key = slice + comptime![i * slices];
                    let weight = softmax_weight(scores[key], row_max[row]);
                    totals[row] += weight;
                    sums[row] =
                        select(start + key < coords.end, fma(Float4::new(weight), values[i], sums[row]), sums[row]);
                }
            }
        }
        #[unroll]
        for row in 0..tile.rows {
            sync_cube();
            partials[tid] = sums[row];
            scores[tid] = totals[row];
            sync_cube();
            if (tid < tile.v_vectors) && (coords.query + row <= coords.last_query) {
                #[unroll]
                for i in 1..slices {
                    sums[row] += partials[tid + comptime![i * tile.v_vectors]];
                    totals[row] += scores[tid + comptime![i * tile.v_vectors]];
                }
                let place = (coords.query + row) * this.splits.value + coords.split;
                store(this, place, sums[row], row_max[row], totals[row], tile);
            }
        }
    }
}

/// The key within a step, and the vector of that, which is number `i` of this thread's.
#[cube]
fn key_vector(#[comptime] i: usize, #[comptime] tile: DecodeTile) -> (usize, usize) {
    let key = (UNIT_POS as usize + comptime![i * tile.threads]) / tile.qk_vectors;
    (key, (UNIT_POS as usize + comptime![i * tile.threads % tile.qk_vectors]) % tile.qk_vectors)
}

/// Multiplies a query with the keys of a step, vector by vector.
#[cube]
fn multiply(
    this: &DecodeAttention,
    query: usize,
    keys: &Array<Float4>,
    products: &mut Shared<[f32]>,
    #[comptime] tile: DecodeTile,
) {
    let query_at = this.queries.start(query);
    #[unroll]
    for i in 0..comptime![tile.keys_per_thread()] {
        let (key, vector) = key_vector(i, tile);
        let product = this.queries.memory.read::<Float4>(query_at + 4 * vector) * keys[i];
        if has_item(i, comptime![tile.step() * tile.qk_vectors], tile.threads) {
            products[key * comptime![tile.qk_vectors | 1] + vector] = product.vector_sum();
        }
    }
}

/// The score of this thread's key in the step from `start` on, and −∞ if it has none before `end`.
#[cube]
fn score(
    this: &DecodeAttention,
    query: usize,
    start: usize,
    end: usize,
    products: &Shared<[f32]>,
    #[comptime] tile: DecodeTile,
) -> f32 {
    let first = min(UNIT_POS as usize, comptime![tile.step() - 1]) * comptime![tile.qk_vectors | 1];
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..tile.qk_vectors {
        sum += products[first + i];
    }
    let key = min(start + UNIT_POS as usize, end - 1);
    let score = this.scores.transform::<f32>(query * this.kv_len + key, sum);
    select(UNIT_POS as usize + start < min(start + comptime![tile.step()], end), score, f32::NEG_INFINITY)
}

/// Stores this thread's vector of result number `place`.
#[cube]
fn store(this: &DecodeAttention, place: usize, sums: Float4, row_max: f32, total: f32, #[comptime] tile: DecodeTile) {
    let is_partial = comptime![this.finalize == Finalize::Partial];
    let first = place * comptime![tile.v_vectors + usize::from(is_partial)];
    this.output.write::<Float4>(4 * (first + UNIT_POS as usize), finalize_row(sums, total, this.finalize));
    if is_partial {
        let mut statistics = Float4::new(total);
        statistics.insert(0usize, row_max);
        if UNIT_POS == 0 {
            this.output.write::<Float4>(4 * (first + tile.v_vectors), statistics);
        }
    }
}
