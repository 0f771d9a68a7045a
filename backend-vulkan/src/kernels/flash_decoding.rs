//! The second kernel of split-KV attention (flash decoding). Compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/flash_attn_split_k_reduce.comp`.
//!
//! [Flash attention](super::flash_attention) leaves the undivided sums, the maximum score and the softmax denominator
//! of each split of the keys. Here a thread takes one vector of the output, and merges its splits with an online
//! softmax.
use cubecl::prelude::*;

use super::Float4;
use super::flash_attention::{Finalize, finalize_row, softmax_weight};
use crate::access::{Divisor, Fused, Memory};
use crate::shader::{Kernel, argument, thread};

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
        for split in 0..this.splits {
            let first = (row * this.splits + split) * (this.v_vectors.value + 1);
            let partial = this.partials.read::<Float4>(4 * (first + vector));
            let statistics = this.partials.read::<Float4>(4 * (first + this.v_vectors.value));
            let new_max = max(row_max, statistics.extract(0usize));
            let rescale = softmax_weight(row_max, new_max);
            let split_weight = softmax_weight(statistics.extract(0usize), new_max);
            total = fma(total, rescale, statistics.extract(1usize) * split_weight);
            sums = fma(sums, Float4::new(rescale), partial * Float4::new(split_weight));
            row_max = new_max;
        }
        this.output.write::<Float4>(4 * thread(), finalize_row(sums, total, this.finalize));
    }
}
