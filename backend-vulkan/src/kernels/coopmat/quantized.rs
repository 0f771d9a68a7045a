//! The main loop of the [GEMM on tensor cores](super::gemm) for quantised weights. Compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/mul_mm.comp`.
//!
//! A thread prefetches the codes of a few *items*, each 16 weights of four columns. It decodes them to half precision as it stores them
//! in shared memory, where they lie with a row for each column. So no expanded weight ever reaches the device's memory.

use cubecl::prelude::*;

use super::epilogue::{epilogue, subgroup_coords, zero_sums};
use super::gemm::{fetch_left, multiply};
use super::gemm_tile::CoopmatTile;
use super::{Float4, pack, store_shared};
use crate::access::{CHUNK, Chunk};
use crate::kernels::gemm_args::{GemmArgs, WorkgroupTile, has_item};
use crate::kernels::panels::{FACTOR_WORDS, HALF, Panels, code_vectors};
use crate::shader::workgroup;

/// The items of a step.
fn items(tile: CoopmatTile) -> usize {
    tile.k() / HALF * tile.width() / 4
}

#[cube]
pub(super) fn quantized_gemm(
    this: &GemmArgs,
    panels: &Panels,
    #[comptime] tile: CoopmatTile,
    #[comptime] is_even_k: bool,
) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(tile.height(), tile.width())]);
        let coords = subgroup_coords(tile);
        let sums = zero_sums(tile);
        let chunks = comptime![tile.k() / CHUNK];
        let threads = comptime![tile.threads()];
        let slots = comptime![items(tile).div_ceil(threads)];
        let origins =
            this.row_origins(&block, UNIT_POS as usize / chunks, comptime![(tile.fetches()[0], threads / chunks)]);
        let mut left = Array::<Chunk>::new(origins.len());
        let mut codes = Array::<Chunk>::new(comptime![slots * code_vectors(panels.layout)]);
        let mut factors = Array::<u32>::new(comptime![slots * FACTOR_WORDS]);
        let mut start = block.start;
        fetch_left(this, &block, &origins, start, &mut left, tile, is_even_k);
        fetch_weights(this, panels, &block, start, &mut codes, &mut factors, tile);
        while start < block.end {
            store_shared(&mut shared, &left, 0usize, comptime![tile.blocks()[0]], threads);
            store_weights(&mut shared, panels, start, &codes, &factors, tile);
            sync_cube();
            start += comptime![tile.k()];
            if start < block.end {
                fetch_left(this, &block, &origins, start, &mut left, tile, is_even_k);
                fetch_weights(this, panels, &block, start, &mut codes, &mut factors, tile);
            }
            multiply(&shared, &coords, &sums, tile);
            sync_cube();
        }
        epilogue(this, &block, &ComptimeOption::new_None(), &coords, &mut shared, &sums, tile);
    }
}

/// The first column of this thread's item number `slot` in its tile, and its half in the step. Eight neighbouring threads take
/// four halves of two vectors of columns, or the like, which spreads their stores over the banks.
#[cube]
fn item(#[comptime] slot: usize, #[comptime] tile: CoopmatTile) -> (usize, usize) {
    let number = UNIT_POS as usize + comptime![slot * tile.threads()];
    let near = comptime![(tile.k() / HALF).min(4)];
    let vectors = comptime![tile.width() / 4];
    (number / near % vectors * 4, number % near + number / comptime![near * vectors] * near)
}

/// Columns and halves past the end repeat the last. The left operand is zero there.
#[cube]
fn fetch_weights(
    this: &GemmArgs,
    panels: &Panels,
    block: &WorkgroupTile,
    start: usize,
    codes: &mut Array<Chunk>,
    factors: &mut Array<u32>,
    #[comptime] tile: CoopmatTile,
) {
    #[unroll]
    for slot in 0..comptime![items(tile).div_ceil(tile.threads())] {
        let (column, half) = item(slot, tile);
        let column = min(block.column + column, (this.columns - 1) / 4 * 4);
        let half = min(start / HALF + half, this.k / HALF - 1);
        if has_item(slot, comptime![items(tile)], comptime![tile.threads()]) {
            panels.fetch_codes(column, half, codes, slot);
            panels.fetch_factors(column, half, factors, slot);
        }
    }
}

#[cube]
fn store_weights(
    shared: &mut Shared<[Chunk]>,
    panels: &Panels,
    start: usize,
    codes: &Array<Chunk>,
    factors: &Array<u32>,
    #[comptime] tile: CoopmatTile,
) {
    let pitch = comptime![tile.pitches()[1]];
    #[unroll]
    for slot in 0..comptime![items(tile).div_ceil(tile.threads())] {
        let (column, half) = item(slot, tile);
        if has_item(slot, comptime![items(tile)], comptime![tile.threads()]) {
            let weights = panels.weights(codes, slot, start / HALF + half, &panels.factors(factors, slot));
            #[unroll]
            for lane in 0..4usize {
                #[unroll]
                for chunk in 0..2usize {
                    let mut low = Float4::new(0.0);
                    let mut high = Float4::new(0.0);
                    #[unroll]
                    for k in 0..4usize {
                        low.insert(k, weights[comptime![CHUNK * chunk + k]].extract(lane));
                        high.insert(k, weights[comptime![CHUNK * chunk + 4 + k]].extract(lane));
                    }
                    shared[column * pitch + 2 * half + comptime![tile.right_at() + lane * pitch + chunk]] =
                        pack(low, high, tile.fragment.operands);
                }
            }
        }
    }
}
