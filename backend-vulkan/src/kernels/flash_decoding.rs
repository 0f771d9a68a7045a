//! The second kernel of split-KV attention (flash decoding). Compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/flash_attn_split_k_reduce.comp`.
//!
//! [Decode](super::decode_attention) or [flash attention](super::flash_attention) leaves the undivided sums, the maximum score and the softmax denominator
//! of each split of the keys. Here a thread takes one vector of the output, and merges its splits with an online
//! softmax.
use cubecl::prelude::*;

use super::Float4;
use super::flash_attention::{Finalize, finalize_row, softmax_weight};
use crate::access::{Divisor, Fused, Memory, snapshot};
use crate::shader::{Kernel, argument, thread};

/// The splits that a thread loads before it waits for any.
const LOADS_IN_FLIGHT: usize = 8;

argument! {
    /// Merges the splits, and runs the attention's epilogue.
    struct SplitKvReduce {
        /// Dense, `[rows, splits, v_vectors + 1]` vectors.
        partials: Memory,
        splits: usize,
        v_vectors: Divisor,
        vectors: usize,
        output: Fused,
    }
    comptime {
        finalize: Finalize,
    }
}

impl Kernel for SplitKvReduce {
    const NAME: &'static str = "split_kv_reduce";

    fn expand(scope: &Scope, this: &SplitKvReduceExpand) {
        split_kv_reduce::expand(scope, this);
    }
}

#[cube]
fn split_kv_reduce(this: &SplitKvReduce) {
    if thread() < this.vectors {
        let (row, vector) = this.v_vectors.divide(thread());
        let mut row_max = f32::NEG_INFINITY.runtime();
        let mut total = 0.0f32;
        let mut sums = Float4::new(0.0);
        for batch in range_stepped(0usize, this.splits, LOADS_IN_FLIGHT) {
            let mut partials = Array::<Float4>::new(LOADS_IN_FLIGHT);
            let mut statistics = Array::<Float4>::new(LOADS_IN_FLIGHT);
            let old_max = snapshot::<f32>(row_max);
            #[unroll]
            for i in 0..LOADS_IN_FLIGHT {
                let first = (row * this.splits + min(batch + i, this.splits - 1)) * (this.v_vectors.value + 1);
                partials[i] = this.partials.read::<Float4>(4 * (first + vector));
                statistics[i] = this.partials.read::<Float4>(4 * (first + this.v_vectors.value));
                row_max = max(row_max, statistics[i].extract(0usize));
            }
            let rescale = softmax_weight(old_max, row_max);
            total *= rescale;
            sums *= Float4::new(rescale);
            #[unroll]
            for i in 0..LOADS_IN_FLIGHT {
                let weight = softmax_weight(statistics[i].extract(0usize), row_max);
                let exists = batch + i < this.splits;
                total = select(exists, fma(statistics[i].extract(1usize), weight, total), total);
                sums = select(exists, fma(partials[i], Float4::new(weight), sums), sums);
            }
        }
        this.output.write::<Float4>(4 * thread(), finalize_row(sums, total, this.finalize));
    }
}
