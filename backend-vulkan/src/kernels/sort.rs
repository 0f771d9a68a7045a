//! Bitonic argsort: one pass of the sorting network over the indices of each row. Compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/argsort.comp`.
//!
//! A thread does one comparison, in device memory, so a row may have any length. All comparisons point the same way, so
//! a row sorts as if it were padded with elements that come last. Ties are broken by index, which makes the sort
//! stable.

use cubecl::prelude::*;

use super::Item;
use crate::access::{Divisor, Fused, Memory, register_type};
use crate::scalar::{Order, precedes};
use crate::shader::{Kernel, argument, thread};

argument! {
    /// Compares each position whose bit `span` is clear with the position that differs from it in the bits of `mask`.
    struct SortPass {
        keys: Fused,
        /// Dense `u32`, `[rows, len]`.
        indices: Memory,
        rows: usize,
        len: usize,
        /// The comparisons of one row.
        pairs: Divisor,
        span: usize,
        mask: usize,
    }
    comptime {
        order: Order,
    }
}

impl Kernel for SortPass {
    const NAME: &'static str = "sort";

    fn expand(scope: &Scope, this: &SortPassExpand) {
        scope.register_type::<Item>(register_type(this.order.dtype));
        sort_pass::expand::<Item>(scope, this, this.order);
    }
}

#[cube]
fn sort_pass<T: Float>(this: &SortPass, #[comptime] order: Order) {
    let (row, pair) = this.pairs.divide(thread());
    let low = 2 * pair - (pair & (this.span - 1));
    let high = low ^ this.mask;
    if (row < this.rows) && (high < this.len) {
        let start = row * this.len;
        let first = this.indices.read::<u32>(start + low);
        let second = this.indices.read::<u32>(start + high);
        let a = this.keys.read::<T>(start + first as usize);
        let b = this.keys.read::<T>(start + second as usize);
        if precedes::<T>(b, a, order) || (!precedes::<T>(a, b, order) && (second < first)) {
            this.indices.write::<u32>(start + low, second);
            this.indices.write::<u32>(start + high, first);
        }
    }
}
