//! Decode attention: flash attention for single queries against a short KV cache, which is bound by latency. Compare
//! `ggml/src/ggml-cuda/fattn-vec.cuh`. Longer caches use [flash decoding](super::flash_decoding).
//!
//! A workgroup has one query. In each step a thread loads one vector each from several keys and values, so that
//! accesses coalesce. It issues all loads before it uses any, and so waits for memory only once. The partial dot
//! products of a key meet in shared memory, where one thread adds them up.

use cubecl::prelude::*;

use super::Float4;
use super::flash_attention::{Finalize, HeadRows, finalize_row, softmax_weight};
use super::gemm_args::has_item;
use crate::access::{Divisor, Fused, snapshot};
use crate::driver::Limits;
use crate::shader::{Kernel, argument, workgroup};

/// The vectors of values that a thread holds.
const VALUES_PER_THREAD: usize = 16;

/// How the threads of a workgroup divide a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DecodeTile {
    threads: usize,
    subgroups: usize,
    /// The head size in vectors: of queries and keys, and of values.
    qk_vectors: usize,
    v_vectors: usize,
}

impl DecodeTile {
    /// The tile for these head sizes of queries and of values, which are multiples of four, if it fits the registers.
    pub(crate) fn new(head_sizes: [usize; 2], limits: &Limits) -> Option<Self> {
        let threads = limits.workgroup_threads.min(256);
        let [qk_vectors, v_vectors] = head_sizes.map(|size| size / 4);
        let tile = Self { threads, subgroups: threads / limits.subgroup, qk_vectors, v_vectors };
        if qk_vectors.max(v_vectors) > 2 * VALUES_PER_THREAD || !threads.is_multiple_of(limits.subgroup) {
            return None;
        }
        let shared_bytes = 4 * (tile.products() + 5 * threads + tile.subgroups);
        (shared_bytes <= limits.shared_bytes).then_some(tile)
    }

    /// The threads that share each vector of the result.
    fn slices(self) -> usize {
        (self.threads / self.v_vectors).min(self.threads / VALUES_PER_THREAD)
    }

    /// The partial dot products of a step in shared memory. Keys have an odd pitch, to avoid bank conflicts.
    fn products(self) -> usize {
        self.step() * (self.qk_vectors | 1)
    }

    /// The keys of a step.
    pub(crate) fn step(self) -> usize {
        self.slices() * VALUES_PER_THREAD
    }
}

argument! {
    struct DecodeAttention {
        /// All three are read in vectors.
        queries: HeadRows,
        keys: HeadRows,
        values: HeadRows,
        scores: Fused,
        /// The numbers of queries and of keys in a group. There is at least one key.
        rows: Divisor,
        kv_len: usize,
        /// The queries of all groups.
        count: usize,
        output: Fused,
    }
    comptime {
        tile: DecodeTile,
        /// Never [`Finalize::Partial`].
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

#[cube]
fn decode_attention(this: &DecodeAttention, #[comptime] tile: DecodeTile) {
    // Each thread's score, and then the maximum of each subgroup.
    let mut scores = Shared::<[f32]>::new_slice(comptime![tile.threads + tile.subgroups]);
    let mut partials = Shared::<[Float4]>::new_slice(tile.threads);
    let mut products = Shared::<[f32]>::new_slice(comptime![tile.products()]);
    if workgroup() < this.count {
        let tid = UNIT_POS as usize;
        let slices = comptime![tile.slices()];
        let slice = min(tid / tile.v_vectors, comptime![slices - 1]);
        let vector = tid % tile.v_vectors;
        let (group, _) = this.rows.divide(workgroup());
        let mut row_max = f32::NEG_INFINITY.runtime();
        let mut total = 0.0f32;
        let mut sums = Float4::new(0.0);
        for start in range_stepped(0usize, this.kv_len, comptime![tile.step()]) {
            let mut values = Array::<Float4>::new(VALUES_PER_THREAD);
            #[unroll]
            for i in 0..VALUES_PER_THREAD {
                let row = group * this.kv_len + min(start + slice + comptime![i * slices], this.kv_len - 1);
                values[i] = this.values.memory.read::<Float4>(this.values.start(row) + 4 * vector);
            }
            multiply(this, group, start, &mut products, tile);
            sync_cube();
            let thread_score = score(this, start, &products, tile);
            let subgroup_max = plane_max(select(thread_score.is_nan(), f32::NEG_INFINITY, thread_score));
            scores[tid] = thread_score;
            if UNIT_POS_PLANE == 0 {
                scores[tile.threads + PLANE_POS as usize] = subgroup_max;
            }
            sync_cube();
            let old_max = snapshot::<f32>(row_max);
            #[unroll]
            for i in 0..tile.subgroups {
                row_max = max(row_max, scores[comptime![tile.threads + i]]);
            }
            let rescale = softmax_weight(old_max, row_max);
            total *= rescale;
            sums *= Float4::new(rescale);
            #[unroll]
            for i in 0..VALUES_PER_THREAD {
                let key = slice + comptime![i * slices];
                let weight = softmax_weight(scores[key], row_max);
                total += weight;
                sums = select(start + key < this.kv_len, fma(Float4::new(weight), values[i], sums), sums);
            }
            sync_cube();
        }
        partials[tid] = sums;
        scores[tid] = total;
        sync_cube();
        if tid < tile.v_vectors {
            #[unroll]
            for i in 1..slices {
                sums += partials[tid + comptime![i * tile.v_vectors]];
                total += scores[tid + comptime![i * tile.v_vectors]];
            }
            this.output
                .write::<Float4>(4 * (workgroup() * tile.v_vectors + tid), finalize_row(sums, total, this.finalize));
        }
    }
}

/// Multiplies the query with the keys of the step from `start` on, vector by vector.
#[cube]
fn multiply(
    this: &DecodeAttention,
    group: usize,
    start: usize,
    products: &mut Shared<[f32]>,
    #[comptime] tile: DecodeTile,
) {
    let query_at = this.queries.start(workgroup());
    let items = comptime![tile.step() * tile.qk_vectors];
    #[unroll]
    for i in 0..comptime![items.div_ceil(tile.threads)] {
        let item = UNIT_POS as usize + comptime![i * tile.threads];
        let key = item / tile.qk_vectors;
        let vector = (UNIT_POS as usize + comptime![i * tile.threads % tile.qk_vectors]) % tile.qk_vectors;
        let key_at = this.keys.start(group * this.kv_len + min(start + key, this.kv_len - 1));
        let product = this.queries.memory.read::<Float4>(query_at + 4 * vector)
            * this.keys.memory.read::<Float4>(key_at + 4 * vector);
        if has_item(i, items, tile.threads) {
            products[key * comptime![tile.qk_vectors | 1] + vector] = product.vector_sum();
        }
    }
}

/// The score of this thread's key in the step from `start` on, and −∞ if it has none.
#[cube]
fn score(this: &DecodeAttention, start: usize, products: &Shared<[f32]>, #[comptime] tile: DecodeTile) -> f32 {
    let first = min(UNIT_POS as usize, comptime![tile.step() - 1]) * comptime![tile.qk_vectors | 1];
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..tile.qk_vectors {
        sum += products[first + i];
    }
    let key = min(start + UNIT_POS as usize, this.kv_len - 1);
    let score = this.scores.transform::<f32>(workgroup() * this.kv_len + key, sum);
    select(UNIT_POS as usize + start < min(start + comptime![tile.step()], this.kv_len), score, f32::NEG_INFINITY)
}
