//! The epilogue of a tile on tensor cores. The accumulators pass through shared memory, a band of rows at a time, so
//! that threads can read the epilogue's operands and write the output with coalesced accesses.

use cubecl::prelude::*;

use super::Float4;
use super::gemm_tile::CoopmatTile;
use super::matrix::{Matrix, Role};
use crate::access::{Chunk, StoreBatch};
use crate::kernels::gemm_args::{GemmArgs, Vec4, WorkgroupTile, has_item};

/// A subgroup's coordinates in its workgroup. Its rows of fragments are `y + i·subgroups_y`, so the same `i` of all
/// subgroups makes a band of neighbouring rows.
#[derive(CubeType)]
pub(super) struct SubgroupCoords {
    pub(super) y: usize,
    pub(super) x: usize,
    pub(super) slice: usize,
}

#[cube]
pub(super) fn subgroup_coords(#[comptime] tile: CoopmatTile) -> SubgroupCoords {
    SubgroupCoords {
        y: PLANE_POS as usize / tile.subgroups_x % tile.subgroups_y,
        x: PLANE_POS as usize % tile.subgroups_x,
        slice: PLANE_POS as usize / comptime![tile.subgroups_y * tile.subgroups_x],
    }
}

/// In a direct convolution, the rectangle of output pixels that takes the place of a tile's rows. A subgroup's rows of
/// fragments are neighbouring rows of it.
#[derive(CubeType)]
pub(super) struct PixelTile {
    /// The number of its first pixel, and from that to the one below.
    pub(super) first: usize,
    pub(super) pitch: usize,
    /// From its first pixel to the ends of the image.
    pub(super) height: usize,
    pub(super) width: usize,
}

/// A subgroup's fragments, row by row, as zeros.
#[cube]
pub(super) fn zero_sums(#[comptime] tile: CoopmatTile) -> Sequence<Matrix> {
    let mut sums = Sequence::<Matrix>::new();
    #[unroll]
    for _ in 0..comptime![tile.rows * tile.columns] {
        sums.push(Matrix::zeros(Role::Sums, tile.fragment));
    }
    sums
}

/// Runs the epilogue on all sums. The whole workgroup must call it, and must no longer need `shared`.
#[cube]
pub(super) fn epilogue(
    this: &GemmArgs,
    block: &WorkgroupTile,
    pixel_tile: &ComptimeOption<PixelTile>,
    coords: &SubgroupCoords,
    shared: &mut Shared<[Chunk]>,
    sums: &Sequence<Matrix>,
    #[comptime] tile: CoopmatTile,
) {
    for band in 0..comptime![tile.bands()] {
        if band > 0 {
            sync_cube();
        }
        store_band(coords, shared, sums, band, tile);
        sync_cube();
        write_band(this, block, pixel_tile, &*shared, band, tile);
    }
}

/// Stores a band of the sums in shared memory, as `[slices, rows, columns]`.
#[cube]
pub(super) fn store_band(
    coords: &SubgroupCoords,
    shared: &mut Shared<[Chunk]>,
    sums: &Sequence<Matrix>,
    band: usize,
    #[comptime] tile: CoopmatTile,
) {
    let fragment = comptime![tile.fragment];
    let pitch = comptime![tile.sums_pitch()];
    let rows = comptime![tile.rows / tile.bands()];
    let row = coords.slice * comptime![tile.band_height()] + coords.y * fragment.rows;
    let first = row * pitch + coords.x * comptime![tile.columns * fragment.columns / 4];
    #[unroll]
    for i in 0..tile.rows {
        if band == comptime![i / rows] {
            let start = first + comptime![i % rows * tile.subgroups_y * fragment.rows * pitch];
            #[unroll]
            for j in 0..tile.columns {
                let at = start + comptime![j * fragment.columns / 4];
                sums[comptime![i * tile.columns + j]].store(shared, at, pitch);
            }
        }
    }
}

/// The sliced-K reduction for vector number `item` of a band.
#[cube]
pub(super) fn total(
    shared: &Shared<[Chunk]>,
    item: usize,
    #[comptime] tile: CoopmatTile,
    #[comptime] is_integer: bool,
) -> Vec4 {
    let height = comptime![tile.band_height()];
    let row_vectors = comptime![tile.width() / 4];
    let pitch = comptime![tile.sums_pitch()];
    let at = item / row_vectors % height * pitch + item % row_vectors;
    let mut total = Vec4::from_int(0);
    #[unroll]
    for slice in 0..tile.slices {
        let sums = Float4::reinterpret(shared[at + comptime![slice * height * pitch]]);
        let sums = Vec4::cast_from(if comptime![is_integer] { sums.round() } else { sums });
        total = if comptime![slice == 0] { sums } else { total + sums };
    }
    total
}

/// Runs the epilogue on a band. Neighbouring threads write neighbouring columns.
#[cube]
fn write_band(
    this: &GemmArgs,
    block: &WorkgroupTile,
    pixel_tile: &ComptimeOption<PixelTile>,
    shared: &Shared<[Chunk]>,
    band: usize,
    #[comptime] tile: CoopmatTile,
) {
    let height = comptime![tile.band_height()];
    let row_vectors = comptime![tile.width() / 4];
    let count = comptime![tile.band_vectors()];
    let width = this.output.width();
    let batch_len = comptime![if width == 4 { count } else { 1 }];
    for iteration in 0..comptime![count / batch_len] {
        let mut batch = StoreBatch::<Vec4>::new();
        #[unroll]
        for i in 0..batch_len {
            let item = UNIT_POS as usize + (iteration * batch_len + i) * comptime![tile.threads()];
            let is_in_band = has_item(i, comptime![height * row_vectors], comptime![tile.threads()]);
            let sums = total(shared, item, tile, false);
            let row = row_of(this, block, pixel_tile, band * height + item / row_vectors, tile);
            let column = block.column + item % row_vectors * 4;
            if comptime![width == 4] {
                let index = block.output + row * this.row_step + column;
                batch.push(index, is_in_band && (row < this.rows) && (column < this.columns), sums);
            } else if is_in_band {
                this.write(block, row, column, sums);
            }
        }
        this.output.write_all::<Vec4>(&batch);
    }
}

/// The GEMM's row for a `row` of the tile. It is past the last one for a pixel outside the image.
#[cube]
fn row_of(
    this: &GemmArgs,
    block: &WorkgroupTile,
    pixel_tile: &ComptimeOption<PixelTile>,
    row: usize,
    #[comptime] tile: CoopmatTile,
) -> usize {
    #[comptime]
    match pixel_tile {
        ComptimeOption::Some(pixel_tile) => {
            let line = row / tile.fragment.rows;
            let x = row % tile.fragment.rows;
            let y = line % tile.subgroups_y * tile.rows + line / tile.subgroups_y;
            select(
                (y < pixel_tile.height) && (x < pixel_tile.width),
                pixel_tile.first + y * pixel_tile.pitch + x,
                this.rows,
            )
        }
        ComptimeOption::None => block.row + row,
    }
}
