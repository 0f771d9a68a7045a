//! Bitonic argsort and top-k over the indices of each row. Compare `ggml/src/ggml-vulkan/vulkan-shaders/argsort.comp`, and
//! Shanbhag et al., "Efficient Top-K Query Processing on Massively Parallel Hardware" (2018).
//!
//! A workgroup sorts a tile in shared memory. Passes that reach further compare in device memory, so a row may have any
//! length. All comparisons point the same way, so a row sorts as if it were padded with elements that come last. Ties
//! are broken by index, which makes the sort stable.
//!
//! A short row, such as a router's scores, is sorted by counting instead, in one dispatch.

use cubecl::prelude::*;

use super::Item;
use crate::access::{Divisor, Fused, Memory, register_type};
use crate::scalar::{Order, precedes};
use crate::shader::{Kernel, THREADS, argument, thread, workgroup};

/// The keys that a thread of a [`RankSort`] loads before it waits for any.
const LOADS_IN_FLIGHT: usize = 16;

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

argument! {
    /// Runs the merges of `first_run` to `last_run` elements as far as they stay within a tile, and writes the first
    /// `keep` indices of each tile.
    struct TileSort {
        keys: Fused,
        rows: usize,
        len: usize,
        /// Dense `u32`, `[rows, count]`. Without them, all of a row's indices are sorted.
        candidates: ComptimeOption<Memory>,
        count: usize,
        /// The tiles of one row.
        tiles: Divisor,
        first_run: usize,
        last_run: usize,
        keep: usize,
        /// Dense `u32`, `[rows, kept]`.
        output: Memory,
        kept: usize,
    }
    comptime {
        order: Order,
        tile: usize,
    }
}

impl Kernel for TileSort {
    const NAME: &'static str = "tile_sort";

    fn expand(scope: &Scope, this: &TileSortExpand) {
        scope.register_type::<Item>(register_type(this.order.dtype));
        tile_sort::expand::<Item>(scope, this, this.order, this.tile);
    }
}

#[cube]
fn tile_sort<T: Float>(this: &TileSort, #[comptime] order: Order, #[comptime] tile: usize) {
    let tid = UNIT_POS as usize;
    let (row, number) = this.tiles.divide(workgroup());
    let start = number * tile;
    let filled = select(row < this.rows, min(this.count - start, tile), 0usize);
    let mut keys = Shared::<[T]>::new_slice(tile);
    let mut indices = Shared::<[u32]>::new_slice(tile);
    for place in range_stepped(tid, filled, THREADS) {
        let mut index = start + place;
        #[comptime]
        if let ComptimeOption::Some(candidates) = &this.candidates {
            index = candidates.read::<u32>(row * this.count + index) as usize;
        }
        keys[place] = this.keys.read::<T>(row * this.len + index);
        indices[place] = index as u32;
    }
    let mut run = this.first_run;
    while run <= this.last_run {
        let mut span = min(run, tile) / 2;
        while span > 0 {
            let mask = select(2 * span == run, run - 1, span);
            sync_cube();
            #[unroll]
            for round in 0..comptime![tile / 2 / THREADS] {
                let pair = comptime![round * THREADS] + tid;
                let low = 2 * pair - (pair & (span - 1));
                let high = low ^ mask;
                if high < filled {
                    let a = keys[low];
                    let b = keys[high];
                    let first = indices[low];
                    let second = indices[high];
                    if precedes::<T>(b, a, order) || (!precedes::<T>(a, b, order) && (second < first)) {
                        keys[low] = b;
                        keys[high] = a;
                        indices[low] = second;
                        indices[high] = first;
                    }
                }
            }
            span /= 2;
        }
        run *= 2;
    }
    sync_cube();
    for place in range_stepped(tid, min(filled, this.keep), THREADS) {
        this.output.write::<u32>(row * this.kept + number * this.keep + place, indices[place]);
    }
}

argument! {
    /// A thread counts the elements of its row that come before its own, which gives that one's place.
    struct RankSort {
        keys: Fused,
        len: Divisor,
        elements: usize,
        indices: Fused,
    }
    comptime {
        order: Order,
    }
}

impl Kernel for RankSort {
    const NAME: &'static str = "rank_sort";

    fn expand(scope: &Scope, this: &RankSortExpand) {
        scope.register_type::<Item>(register_type(this.order.dtype));
        rank_sort::expand::<Item>(scope, this, this.order);
    }
}

#[cube]
fn rank_sort<T: Float>(this: &RankSort, #[comptime] order: Order) {
    if thread() < this.elements {
        let (row, own) = this.len.divide(thread());
        let start = row * this.len.value;
        let key = this.keys.read::<T>(thread());
        let mut rank = 0usize;
        for first in range_stepped(0usize, this.len.value, LOADS_IN_FLIGHT) {
            #[unroll]
            for i in 0..LOADS_IN_FLIGHT {
                let other = this.keys.read::<T>(start + min(first + i, this.len.value - 1));
                let is_before =
                    precedes::<T>(other, key, order) || (!precedes::<T>(key, other, order) && (first + i < own));
                rank += select(is_before && (first + i < this.len.value), 1usize, 0usize);
            }
        }
        this.indices.write::<u32>(start + rank, own as u32);
    }
}
