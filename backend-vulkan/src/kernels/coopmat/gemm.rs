//! Tiled GEMM on tensor cores, with software pipelining, sliced-K and split-K. See "Efficient GEMM in CUDA"
//! (NVIDIA/cutlass, `media/docs/efficient_gemm.md`).
//!
//! As in the [SIMT GEMM](crate::kernels::gemm), a workgroup computes one [tile](CoopmatTile), loops over K, and
//! prefetches the next step into registers while it multiplies this one. Aligned halves are moved in chunks, unconverted.
//! Any other operand is rounded as it is loaded.
//!
//! [Quantised weights](super::quantized) are decoded on their way into shared memory.
//!
//! [Int8 operands](crate::int8_ranges) are multiplied [`MAX_EXACT_K`] terms at a time, so that the `f32` sums are
//! exact. Threads add those sums as integers.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::epilogue::{SubgroupCoords, epilogue, store_band, subgroup_coords, total, zero_sums};
use super::gemm_tile::CoopmatTile;
use super::matrix::{Matrix, Role};
use super::quantized::quantized_gemm;
use super::{Float4, note_packing, pack, store_shared};
use crate::access::{CHUNK, Chunk, register_type};
use crate::int8_ranges::MAX_EXACT_K;
use crate::kernels::Item;
use crate::kernels::gemm_args::{GemmArgs, Vec4, WorkgroupTile, fetch};
use crate::kernels::panels::Panels;
use crate::kernels::window::Point;
use crate::shader::{Kernel, argument, workgroup};

argument! {
    struct CoopmatGemm {
        args: GemmArgs,
        panels: ComptimeOption<Panels>,
    }
    comptime {
        sums: DType,
        tile: CoopmatTile,
        /// Whether K is a multiple of the tile's, so that loads need no bounds check along it.
        is_even_k: bool,
    }
}

impl Kernel for CoopmatGemm {
    const NAME: &'static str = "coopmat_gemm";
    const ROLLED: bool = true;
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.tile.threads()
    }

    fn expand(scope: &Scope, this: &CoopmatGemmExpand) {
        scope.register_type::<Item>(register_type(this.sums));
        if let ComptimeOptionExpand::Some(panels) = &this.panels {
            return quantized_gemm::expand(scope, &this.args, panels, this.tile, this.is_even_k);
        }
        let body = if this.sums.is_float() { gemm::expand } else { int8_gemm::expand };
        body(scope, &this.args, this.tile, this.is_even_k);
    }
}

#[cube]
fn gemm(this: &GemmArgs, #[comptime] tile: CoopmatTile, #[comptime] is_even_k: bool) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(tile.height(), tile.width())]);
        let coords = subgroup_coords(tile);
        let sums = main_loop(this, &block, &coords, &mut shared, tile, is_even_k);
        epilogue(this, &block, &ComptimeOption::new_None(), &coords, &mut shared, &sums, tile);
    }
}

#[cube]
fn int8_gemm(this: &GemmArgs, #[comptime] tile: CoopmatTile, #[comptime] is_even_k: bool) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(tile.height(), tile.width())]);
        let coords = subgroup_coords(tile);
        let bands = comptime![tile.bands()];
        let count = comptime![tile.band_vectors()];
        let exact_k = comptime![MAX_EXACT_K * tile.slices];
        let mut totals = Array::<Vec4>::new(comptime![bands * count]);
        for start in range_stepped(block.start, block.end, exact_k) {
            let sums = main_loop(this, &block.part(start, exact_k), &coords, &mut shared, tile, is_even_k);
            #[unroll]
            for band in 0..bands {
                store_band(&coords, &mut shared, &sums, band, tile);
                sync_cube();
                #[unroll]
                for i in 0..count {
                    let item = UNIT_POS as usize + comptime![i * tile.threads()];
                    totals[comptime![band * count + i]] += total(&shared, item, tile, true);
                }
                sync_cube();
            }
        }
        let height = comptime![tile.band_height()];
        let row_vectors = comptime![tile.width() / 4];
        #[unroll]
        for i in 0..comptime![bands * count] {
            let item = UNIT_POS as usize + comptime![i % count * tile.threads()];
            if item < comptime![height * row_vectors] {
                let row = block.row + comptime![i / count * height] + item / row_vectors;
                this.write(&block, row, block.column + item % row_vectors * 4, totals[i]);
            }
        }
    }
}

#[cube]
fn main_loop(
    this: &GemmArgs,
    block: &WorkgroupTile,
    coords: &SubgroupCoords,
    shared: &mut Shared<[Chunk]>,
    #[comptime] tile: CoopmatTile,
    #[comptime] is_even_k: bool,
) -> Sequence<Matrix> {
    let sums = zero_sums(tile);
    let k = comptime![tile.k()];
    let chunks = comptime![tile.k() / CHUNK];
    let threads = comptime![tile.threads()];
    let rows = comptime![(tile.fetches()[0], threads / chunks)];
    let origins = this.row_origins(block, UNIT_POS as usize / chunks, rows);
    let mut left = Array::<Chunk>::new(origins.len());
    let mut right = Array::<Chunk>::new(comptime![tile.fetches()[1]]);
    let mut start = block.start;
    if start < block.end {
        fetch_left(this, block, &origins, start, &mut left, tile, is_even_k);
        fetch_right(this, block, start, &mut right, tile, is_even_k);
    }
    while start < block.end {
        store_shared(shared, &left, 0usize, comptime![tile.blocks()[0]], threads);
        store_shared(shared, &right, comptime![tile.right_at()], comptime![tile.blocks()[1]], threads);
        sync_cube();
        start += k;
        if start < block.end {
            fetch_left(this, block, &origins, start, &mut left, tile, is_even_k);
            fetch_right(this, block, start, &mut right, tile, is_even_k);
        }
        multiply(&*shared, coords, &sums, tile);
        sync_cube();
    }
    sums
}

#[cube]
pub(super) fn fetch_left(
    this: &GemmArgs,
    block: &WorkgroupTile,
    origins: &Sequence<Point>,
    start: usize,
    left: &mut Array<Chunk>,
    #[comptime] tile: CoopmatTile,
    #[comptime] is_even_k: bool,
) {
    let width = this.left.memory.width();
    let first = start + UNIT_POS as usize % comptime![tile.k() / CHUNK] * CHUNK;
    let mut row_vectors = Array::<Vec4>::new(comptime![2 * tile.fetches()[0]]);
    #[unroll]
    for piece in 0..comptime![CHUNK / width] {
        let lane = comptime![piece * width];
        let offset = this.k_offset(first + lane);
        #[unroll]
        for i in 0..origins.len() {
            let origin = &origins[i];
            let is_valid = (is_even_k.runtime() || (first + lane < block.end)) && this.is_inside(origin, &offset);
            let position = origin.position + offset.position;
            if comptime![width == CHUNK] {
                left[i] = Chunk::new(0u32);
                if is_valid {
                    left[i] = this.left.memory.chunk(position);
                }
            } else {
                let into = &mut row_vectors[comptime![2 * i + lane / 4]];
                fetch(&this.left.memory, &this.prologue, position, is_valid, into, comptime![lane % 4]);
            }
        }
    }
    if comptime![width < CHUNK] {
        pack_all(&row_vectors, left, tile.fragment.operands);
    }
}

#[cube]
fn fetch_right(
    this: &GemmArgs,
    block: &WorkgroupTile,
    start: usize,
    right: &mut Array<Chunk>,
    #[comptime] tile: CoopmatTile,
    #[comptime] is_even_k: bool,
) {
    let width = this.right.memory.width();
    let chunks = comptime![tile.width() / CHUNK];
    let first = start + UNIT_POS as usize / chunks;
    let mut row_vectors = Array::<Vec4>::new(comptime![2 * tile.fetches()[1]]);
    #[unroll]
    for piece in 0..comptime![CHUNK / width] {
        let lane = comptime![piece * width];
        let column = min(block.column + UNIT_POS as usize % chunks * CHUNK + lane, this.columns - 1);
        let origin = block.right + column * this.right.stride;
        #[unroll]
        for i in 0..right.len() {
            let k = first + comptime![i * tile.threads() / chunks];
            let is_in_bounds = comptime![is_even_k && (i + 1) * tile.threads() <= tile.k() * chunks];
            let position = origin + k * this.right.k_stride;
            let is_valid = is_in_bounds.runtime() || (k < block.end);
            if comptime![width == CHUNK] {
                right[i] = Chunk::new(0u32);
                if is_valid {
                    right[i] = this.right.memory.chunk(position);
                }
            } else {
                let into = &mut row_vectors[comptime![2 * i + lane / 4]];
                fetch(&this.right.memory, &ComptimeOption::new_None(), position, is_valid, into, comptime![lane % 4]);
            }
        }
    }
    if comptime![width < CHUNK] {
        pack_all(&row_vectors, right, tile.fragment.operands);
    }
}

#[cube]
fn pack_all(row_vectors: &Array<Vec4>, chunks: &mut Array<Chunk>, #[comptime] dtype: DType) {
    #[unroll]
    for i in 0..chunks.len() {
        let low = Float4::cast_from(row_vectors[comptime![2 * i]]);
        let high = Float4::cast_from(row_vectors[comptime![2 * i + 1]]);
        #[unroll]
        for lane in 0..4usize {
            note_packing(max(low.extract(lane).abs(), high.extract(lane).abs()));
        }
        chunks[i] = pack(low, high, dtype);
    }
}

#[cube]
pub(super) fn multiply(
    shared: &Shared<[Chunk]>,
    coords: &SubgroupCoords,
    sums: &Sequence<Matrix>,
    #[comptime] tile: CoopmatTile,
) {
    let fragment = comptime![tile.fragment];
    let k_fragments = comptime![tile.k_fragments / tile.slices];
    let left_pitch = comptime![tile.pitches()[0]];
    let right_pitch = comptime![tile.pitches()[1]];
    // The distances between fragments: along M and K on the left, and along K and N on the right.
    let down = comptime![fragment.rows * left_pitch];
    let left_k_pitch = comptime![fragment.k / CHUNK];
    let right_k_pitch = comptime![if tile.is_transposed { fragment.k / CHUNK } else { fragment.k * right_pitch }];
    let across = comptime![if tile.is_transposed { fragment.columns * right_pitch } else { fragment.columns / CHUNK }];
    let side = comptime![if tile.is_transposed { Role::RightTransposed } else { Role::Right }];
    let left_at = coords.y * down + coords.slice * comptime![k_fragments * left_k_pitch];
    let right_at = coords.slice * comptime![k_fragments * right_k_pitch] + coords.x * comptime![tile.columns * across];
    let unroll = comptime![!tile.is_rolled];
    #[unroll(unroll)]
    for k_fragment in 0..k_fragments {
        let mut right = Sequence::<Matrix>::new();
        #[unroll]
        for j in 0..tile.columns {
            let at = right_at + (k_fragment * right_k_pitch + comptime![tile.right_at() + j * across]);
            right.push(Matrix::load(shared, at, right_pitch, side, fragment));
        }
        #[unroll]
        for i in 0..tile.rows {
            let at = left_at + (k_fragment * left_k_pitch + comptime![i * tile.subgroups_y * down]);
            let left = Matrix::load(shared, at, left_pitch, Role::Left, fragment);
            #[unroll]
            for j in 0..tile.columns {
                let sum = &sums[comptime![i * tile.columns + j]];
                sum.add_product(&left, &right[j]);
            }
        }
    }
}
