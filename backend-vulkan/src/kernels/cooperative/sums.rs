//! The sums of a tile on matrix units, and their way through shared memory to the epilogue.

use cubecl::prelude::cmma::Matrix;
use cubecl::prelude::*;

use super::tile::MatrixTile;
use super::{Floats, store, zeros};
use crate::access::{Burst, Chunk};
use crate::kernels::product::{Block, Quad, Work, has_item};

/// A subgroup's place in its workgroup. Its rows of fragments are `down + i·tile.down`, so that the same `i` of all
/// subgroups make a band of neighbouring rows.
#[derive(CubeType)]
pub(super) struct Seat {
    pub(super) down: usize,
    pub(super) across: usize,
    pub(super) slice: usize,
}

#[cube]
pub(super) fn seat(#[comptime] tile: MatrixTile) -> Seat {
    Seat {
        down: PLANE_POS as usize / tile.across % tile.down,
        across: PLANE_POS as usize % tile.across,
        slice: PLANE_POS as usize / comptime![tile.down * tile.across],
    }
}

/// A rectangle of pixels that stands in for a block's rows. A subgroup's rows of fragments are neighbouring rows of it.
#[derive(CubeType)]
pub(super) struct Frame {
    /// The number of its first pixel, and from that to the one below.
    pub(super) first: usize,
    pub(super) pitch: usize,
    /// From its first pixel to the ends of the image.
    pub(super) height: usize,
    pub(super) width: usize,
}

/// A subgroup's fragments, row by row, as zeros.
#[cube]
pub(super) fn empty(#[comptime] tile: MatrixTile) -> Sequence<Matrix<f32>> {
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime![tile.rows * tile.columns] {
        sums.push(zeros(tile.fragment));
    }
    sums
}

/// Runs the epilogue on all sums. The whole workgroup must call it, and have done with `shared`.
#[cube]
pub(super) fn deliver(
    this: &Work,
    block: &Block,
    frame: &ComptimeOption<Frame>,
    seat: &Seat,
    shared: &mut Shared<[Chunk]>,
    sums: &Sequence<Matrix<f32>>,
    #[comptime] tile: MatrixTile,
) {
    for band in 0..comptime![tile.bands()] {
        if band > 0 {
            sync_cube();
        }
        hand_over(seat, shared, sums, band, tile);
        sync_cube();
        finish(this, block, frame, &*shared, band, tile);
    }
}

/// Stores a band of the sums in shared memory, as `[slices, rows, columns]`.
#[cube]
pub(super) fn hand_over(
    seat: &Seat,
    shared: &mut Shared<[Chunk]>,
    sums: &Sequence<Matrix<f32>>,
    band: usize,
    #[comptime] tile: MatrixTile,
) {
    let (fragment, pitch, rows) = comptime![(tile.fragment, tile.sums_pitch(), tile.rows / tile.bands())];
    let row = seat.slice * comptime![tile.band_height()] + seat.down * fragment.rows;
    let first = row * pitch + seat.across * comptime![tile.columns * fragment.columns / 4];
    #[unroll]
    for i in 0..tile.rows {
        if band == comptime![i / rows] {
            #[unroll]
            for j in 0..tile.columns {
                let offset = comptime![i % rows * tile.down * fragment.rows * pitch + j * fragment.columns / 4];
                store(shared, first + offset, pitch, &sums[comptime![i * tile.columns + j]]);
            }
        }
    }
}

/// Adds up the slices of vector number `item` of a band.
#[cube]
pub(super) fn total(
    shared: &Shared<[Chunk]>,
    item: usize,
    #[comptime] tile: MatrixTile,
    #[comptime] is_integer: bool,
) -> Quad {
    let (height, quads, pitch) = comptime![(tile.band_height(), tile.width() / 4, tile.sums_pitch())];
    let at = item / quads % height * pitch + item % quads;
    let mut total = Quad::from_int(0);
    #[unroll]
    for slice in 0..tile.slices {
        let sums = Floats::reinterpret(shared[at + comptime![slice * height * pitch]]);
        let sums = Quad::cast_from(if comptime![is_integer] { sums.round() } else { sums });
        total = if comptime![slice == 0] { sums } else { total + sums };
    }
    total
}

/// Runs the epilogue on a band. Neighbouring threads write neighbouring columns.
#[cube]
fn finish(
    this: &Work,
    block: &Block,
    frame: &ComptimeOption<Frame>,
    shared: &Shared<[Chunk]>,
    band: usize,
    #[comptime] tile: MatrixTile,
) {
    let (height, quads, count) = comptime![(tile.band_height(), tile.width() / 4, tile.quads())];
    let width = this.output.width();
    let burst = comptime![if width == 4 { count } else { 1 }];
    for turn in 0..comptime![count / burst] {
        let mut batch = Burst::<Quad>::new();
        #[unroll]
        for i in 0..burst {
            let item = UNIT_POS as usize + (turn * burst + i) * comptime![tile.threads()];
            let is_dealt = has_item(i, comptime![height * quads], comptime![tile.threads()]);
            let sums = total(shared, item, tile, false);
            let row = row_of(this, block, frame, band * height + item / quads, tile);
            let column = block.column + item % quads * 4;
            if comptime![width == 4] {
                let index = block.output + row * this.row_step + column;
                batch.push(index, is_dealt && (row < this.rows) && (column < this.columns), sums);
            } else if is_dealt {
                this.write(block, row, column, sums);
            }
        }
        this.output.write_all::<Quad>(&batch);
    }
}

/// The product's row for one of the tile's. It is past the last if there is none.
#[cube]
fn row_of(
    this: &Work,
    block: &Block,
    frame: &ComptimeOption<Frame>,
    row: usize,
    #[comptime] tile: MatrixTile,
) -> usize {
    #[comptime]
    match frame {
        ComptimeOption::Some(frame) => {
            let line = row / tile.fragment.rows;
            let x = row % tile.fragment.rows;
            let y = line % tile.down * tile.rows + line / tile.down;
            select((y < frame.height) && (x < frame.width), frame.first + y * frame.pitch + x, this.rows)
        }
        ComptimeOption::None => block.row + row,
    }
}
