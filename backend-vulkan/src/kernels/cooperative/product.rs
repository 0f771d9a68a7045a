//! The tiled product on matrix units.
//!
//! As on ordinary lanes, a workgroup walks along the depth, and fetches the next step into registers while it
//! multiplies this one. Aligned halves are moved as they are, a chunk at a time; any other operand is rounded on its way.
//!
//! [Small integers](crate::ranges) are multiplied a stretch of the depth at a time, so that the units' sums are exact.
//! Threads add those up as integers.

use cubecl::prelude::cmma::Matrix;
use cubecl::prelude::*;
use ferrule_runtime::graph::DType;
use half::f16;

use super::sums::{Seat, deliver, empty, hand_over, seat, total};
use super::tile::MatrixTile;
use super::{Floats, Side, load, pack, stash};
use crate::access::{CHUNK, Chunk, register_type};
use crate::kernels::Item;
use crate::kernels::product::{Block, Quad, Work, fetch};
use crate::kernels::window::Point;
use crate::ranges::EXACT_DEPTH;
use crate::shader::{Kernel, argument, workgroup};

argument! {
    struct MatrixProduct {
        work: Work,
    }
    comptime {
        sums: DType,
        tile: MatrixTile,
        /// Whether all elements of all steps exist, so that none need be replaced by zero.
        is_whole: bool,
    }
}

impl Kernel for MatrixProduct {
    const NAME: &'static str = "matrix_product";
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.tile.threads()
    }

    fn expand(scope: &Scope, this: &MatrixProductExpand) {
        scope.register_type::<Item>(register_type(this.sums));
        let body = if this.sums.is_float() { product::expand } else { integer_product::expand };
        body(scope, &this.work, this.tile, this.is_whole);
    }
}

#[cube]
fn product(this: &Work, #[comptime] tile: MatrixTile, #[comptime] is_whole: bool) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(tile.height(), tile.width())]);
        let seat = seat(tile);
        let sums = accumulate(this, &block, &seat, &mut shared, tile, is_whole);
        deliver(this, &block, &ComptimeOption::new_None(), &seat, &mut shared, &sums, tile);
    }
}

#[cube]
fn integer_product(this: &Work, #[comptime] tile: MatrixTile, #[comptime] is_whole: bool) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(tile.height(), tile.width())]);
        let seat = seat(tile);
        let (bands, count, stretch) = comptime![(tile.bands(), tile.quads(), EXACT_DEPTH * tile.slices)];
        let mut totals = Array::<Quad>::new(comptime![bands * count]);
        for start in range_stepped(block.start, block.end, stretch) {
            let sums = accumulate(this, &block.part(start, stretch), &seat, &mut shared, tile, is_whole);
            #[unroll]
            for band in 0..bands {
                hand_over(&seat, &mut shared, &sums, band, tile);
                sync_cube();
                #[unroll]
                for i in 0..count {
                    let item = UNIT_POS as usize + comptime![i * tile.threads()];
                    totals[comptime![band * count + i]] += total(&shared, item, tile, true);
                }
                sync_cube();
            }
        }
        let (height, quads) = comptime![(tile.band_height(), tile.width() / 4)];
        #[unroll]
        for i in 0..comptime![bands * count] {
            let item = UNIT_POS as usize + comptime![i % count * tile.threads()];
            if item < comptime![height * quads] {
                let row = block.row + comptime![i / count * height] + item / quads;
                this.write(&block, row, block.column + item % quads * 4, totals[i]);
            }
        }
    }
}

#[cube]
fn accumulate(
    this: &Work,
    block: &Block,
    seat: &Seat,
    shared: &mut Shared<[Chunk]>,
    #[comptime] tile: MatrixTile,
    #[comptime] is_whole: bool,
) -> Sequence<Matrix<f32>> {
    let sums = empty(tile);
    let (depth, chunks, threads) = comptime![(tile.depth(), tile.depth() / CHUNK, tile.threads())];
    let rows = comptime![(tile.fetches()[0], threads / chunks)];
    let origins = this.row_origins(block, UNIT_POS as usize / chunks, rows);
    let mut left = Array::<Chunk>::new(origins.len());
    let mut right = Array::<Chunk>::new(comptime![tile.fetches()[1]]);
    let mut start = block.start;
    if start < block.end {
        fetch_left(this, block, &origins, start, &mut left, tile, is_whole);
        fetch_right(this, block, start, &mut right, tile, is_whole);
    }
    while start < block.end {
        stash(shared, &left, 0usize, comptime![tile.blocks()[0]], threads);
        stash(shared, &right, comptime![tile.right_at()], comptime![tile.blocks()[1]], threads);
        sync_cube();
        start += depth;
        if start < block.end {
            fetch_left(this, block, &origins, start, &mut left, tile, is_whole);
            fetch_right(this, block, start, &mut right, tile, is_whole);
        }
        multiply(&*shared, seat, &sums, tile);
        sync_cube();
    }
    sums
}

#[cube]
fn fetch_left(
    this: &Work,
    block: &Block,
    origins: &Sequence<Point>,
    start: usize,
    left: &mut Array<Chunk>,
    #[comptime] tile: MatrixTile,
    #[comptime] is_whole: bool,
) {
    let width = this.left.memory.width();
    let first = start + UNIT_POS as usize % comptime![tile.depth() / CHUNK] * CHUNK;
    let mut quads = Array::<Quad>::new(comptime![2 * tile.fetches()[0]]);
    #[unroll]
    for piece in 0..comptime![CHUNK / width] {
        let lane = comptime![piece * width];
        let offset = this.depth_offset(first + lane);
        #[unroll]
        for i in 0..origins.len() {
            let origin = &origins[i];
            let wanted = (is_whole.runtime() || (first + lane < block.end)) && this.is_inside(origin, &offset);
            let position = origin.position + offset.position;
            if comptime![width == CHUNK] {
                left[i] = Chunk::new(0u32);
                if wanted {
                    left[i] = this.left.memory.chunk(position);
                }
            } else {
                let into = &mut quads[comptime![2 * i + lane / 4]];
                fetch(&this.left.memory, &this.prologue, position, wanted, into, comptime![lane % 4]);
            }
        }
    }
    if comptime![width < CHUNK] {
        pack_all(&quads, left);
    }
}

#[cube]
fn fetch_right(
    this: &Work,
    block: &Block,
    start: usize,
    right: &mut Array<Chunk>,
    #[comptime] tile: MatrixTile,
    #[comptime] is_whole: bool,
) {
    let width = this.right.memory.width();
    let chunks = comptime![tile.width() / CHUNK];
    let first = start + UNIT_POS as usize / chunks;
    let mut quads = Array::<Quad>::new(comptime![2 * tile.fetches()[1]]);
    #[unroll]
    for piece in 0..comptime![CHUNK / width] {
        let lane = comptime![piece * width];
        let column = min(block.column + UNIT_POS as usize % chunks * CHUNK + lane, this.columns - 1);
        let origin = block.right + column * this.right.stride;
        #[unroll]
        for i in 0..right.len() {
            let depth = first + comptime![i * tile.threads() / chunks];
            let is_sure = comptime![is_whole && (i + 1) * tile.threads() <= tile.depth() * chunks];
            let position = origin + depth * this.right.depth_stride;
            let wanted = is_sure.runtime() || (depth < block.end);
            if comptime![width == CHUNK] {
                right[i] = Chunk::new(0u32);
                if wanted {
                    right[i] = this.right.memory.chunk(position);
                }
            } else {
                let into = &mut quads[comptime![2 * i + lane / 4]];
                fetch(&this.right.memory, &ComptimeOption::new_None(), position, wanted, into, comptime![lane % 4]);
            }
        }
    }
    if comptime![width < CHUNK] {
        pack_all(&quads, right);
    }
}

#[cube]
fn pack_all(quads: &Array<Quad>, chunks: &mut Array<Chunk>) {
    #[unroll]
    for i in 0..chunks.len() {
        chunks[i] = pack(Floats::cast_from(quads[comptime![2 * i]]), Floats::cast_from(quads[comptime![2 * i + 1]]));
    }
}

#[cube]
fn multiply(shared: &Shared<[Chunk]>, seat: &Seat, sums: &Sequence<Matrix<f32>>, #[comptime] tile: MatrixTile) {
    let (fragment, layers) = comptime![(tile.fragment, tile.layers / tile.slices)];
    let (left_pitch, right_pitch) = comptime![(tile.pitches()[0], tile.pitches()[1])];
    // From one fragment to the next, along the rows and the depth on the left, and the depth and columns on the right.
    let (down, left_deeper) = comptime![(fragment.rows * left_pitch, fragment.depth / CHUNK)];
    let (right_deeper, across) = comptime![(fragment.depth * right_pitch, fragment.columns / CHUNK)];
    let left_at = seat.down * down + seat.slice * comptime![layers * left_deeper];
    let right_at = seat.slice * comptime![layers * right_deeper] + seat.across * comptime![tile.columns * across];
    #[unroll]
    for layer in 0..layers {
        let mut right = Sequence::<Matrix<f16>>::new();
        #[unroll]
        for j in 0..tile.columns {
            let at = right_at + comptime![tile.right_at() + layer * right_deeper + j * across];
            right.push(load(shared, at, right_pitch, Side::Right, fragment));
        }
        #[unroll]
        for i in 0..tile.rows {
            let at = left_at + comptime![i * tile.down * down + layer * left_deeper];
            let left = load(shared, at, left_pitch, Side::Left, fragment);
            #[unroll]
            for j in 0..tile.columns {
                let sum = &sums[comptime![i * tile.columns + j]];
                cmma::execute(&left, &right[j], sum, sum);
            }
        }
    }
}
