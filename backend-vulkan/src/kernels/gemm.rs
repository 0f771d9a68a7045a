//! Tiled GEMM on ordinary (SIMT) cores, for `f32` and integers, with software pipelining, sliced-K and split-K. See
//! "Efficient GEMM in CUDA" (NVIDIA/cutlass, `media/docs/efficient_gemm.md`).
//!
//! A workgroup computes one [tile](GemmTile) of the output, and loops over K. Each step stages both operands in shared
//! memory, and prefetches the next step into registers while it multiplies this one. A vector in shared memory holds
//! four rows or four columns at one K, so a thread needs few registers beside its accumulators.
//!
//! A GEMM too small to fill the device also divides K: first within a workgroup (sliced-K), then among workgroups
//! (split-K). Partial sums are always added in the same order, so the result does not depend on timing.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::gemm_args::{GemmArgs, Vec4, WorkgroupTile, fetch, has_item};
use super::gemm_tile::GemmTile;
use super::window::Point;
use crate::access::{StoreBatch, register_type, snapshot};
use crate::shader::{Kernel, argument, workgroup};

/// The vectors whose epilogues run together.
const EPILOGUE_VECTORS: usize = 4;

argument! {
    struct Gemm {
        args: GemmArgs,
    }
    comptime {
        sums: DType,
        tile: GemmTile,
        /// Whether K is a multiple of the tile's, so that loads need no bounds check along it.
        is_even_k: bool,
        /// Whether a step is straight-line code, which is faster but takes longer to compile.
        unroll: bool,
    }
}

impl Kernel for Gemm {
    const NAME: &'static str = "gemm";

    fn threads(&self) -> usize {
        self.tile.threads()
    }

    fn expand(scope: &Scope, this: &GemmExpand) {
        scope.register_type::<Item>(register_type(this.sums));
        gemm::expand(scope, &this.args, this.tile, this.is_even_k, this.unroll);
    }
}

/// A thread's coordinates in its workgroup.
#[derive(CubeType)]
struct GemmCoords {
    /// Its first vector of rows, and of columns.
    row: usize,
    vector: usize,
    slice: usize,
}

#[cube]
fn gemm(this: &GemmArgs, #[comptime] tile: GemmTile, #[comptime] is_even_k: bool, #[comptime] unroll: bool) {
    let mut shared = Shared::<[Vec4]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(tile.height(), 4 * tile.width())]);
        let coords = thread_coords(tile);
        let mut sums = Array::<Vec4>::new(comptime![tile.accumulators()]);
        let rows = comptime![(tile.fetches()[0], tile.spacing())];
        let origins = this.row_origins(&block, UNIT_POS as usize / comptime![tile.k_vectors()], rows);
        let mut left = Array::<Vec4>::new(origins.len());
        let mut right = Array::<Vec4>::new(comptime![tile.fetches()[1]]);
        let mut start = block.start;
        fetch_left(this, &block, &origins, start, &mut left, tile, is_even_k);
        fetch_right(this, &block, start, &mut right, tile, is_even_k);
        while start < block.end {
            store_shared(&mut shared, &left, &right, tile);
            sync_cube();
            start += tile.k;
            // A useless prefetch after the last step costs less than a branch around it.
            let next = select(is_even_k.runtime() && (start >= block.end), block.start, start);
            fetch_left(this, &block, &origins, next, &mut left, tile, is_even_k);
            fetch_right(this, &block, next, &mut right, tile, is_even_k);
            multiply(&shared, &coords, &mut sums, tile, unroll);
            sync_cube();
        }
        if comptime![tile.slices > 1] {
            sum_slices(&coords, &mut shared, &mut sums, tile);
        }
        if coords.slice < comptime![tile.round()] {
            epilogue(this, &block, &coords, &mut sums, tile);
        }
    }
}

/// Neighbouring threads take two vectors of rows and the same columns, so that pairs of them read the same shared
/// vectors.
#[cube]
fn thread_coords(#[comptime] tile: GemmTile) -> GemmCoords {
    let pair = UNIT_POS as usize / 2;
    GemmCoords {
        row: pair / tile.threads_x % comptime![tile.threads_y / 2] * 2 + UNIT_POS as usize % 2,
        vector: pair % tile.threads_x,
        slice: UNIT_POS as usize / comptime![tile.threads_y * tile.threads_x],
    }
}

/// Whether this thread takes part in loading the left operand.
#[cube]
fn fetches_left(#[comptime] tile: GemmTile) -> bool {
    has_item(0usize, comptime![tile.spacing() * tile.k_vectors()], comptime![tile.threads()])
}

#[cube]
fn fetch_left(
    this: &GemmArgs,
    block: &WorkgroupTile,
    origins: &Sequence<Point>,
    start: usize,
    left: &mut Array<Vec4>,
    #[comptime] tile: GemmTile,
    #[comptime] is_even_k: bool,
) {
    let width = this.left.memory.width();
    #[unroll]
    for lane in 0..comptime![4 / width] {
        let k = start + UNIT_POS as usize % comptime![tile.k_vectors()] * 4 + lane;
        let offset = this.k_offset(k);
        let exists = is_even_k.runtime() || (k < block.end);
        #[unroll]
        for i in 0..origins.len() {
            let origin = &origins[i];
            let is_valid = fetches_left(tile) && exists && this.is_inside(origin, &offset);
            fetch(&this.left.memory, &this.prologue, origin.position + offset.position, is_valid, &mut left[i], lane);
        }
    }
}

#[cube]
fn fetch_right(
    this: &GemmArgs,
    block: &WorkgroupTile,
    start: usize,
    right: &mut Array<Vec4>,
    #[comptime] tile: GemmTile,
    #[comptime] is_even_k: bool,
) {
    let width = this.right.memory.width();
    let vectors = comptime![tile.width()];
    let threads = comptime![tile.threads()];
    #[unroll]
    for lane in 0..comptime![4 / width] {
        #[unroll]
        for i in 0..right.len() {
            // `item` leaves out whole rows, so that the compiler sees which loads share a column.
            let item = UNIT_POS as usize + comptime![i * threads % vectors];
            let column = min(block.column + item % vectors * 4 + lane, this.columns - 1);
            let k = start + item / vectors + comptime![i * threads / vectors];
            let is_in_bounds = comptime![is_even_k && (i + 1) * threads <= tile.k * vectors];
            let position = block.right + column * this.right.stride + k * this.right.k_stride;
            let is_valid = is_in_bounds.runtime() || (k < block.end);
            fetch(&this.right.memory, &ComptimeOption::new_None(), position, is_valid, &mut right[i], lane);
        }
    }
}

/// Stores a prefetched step in shared memory. The left operand is transposed in blocks of 4 × 4, and its K indices lie
/// in the order 0, 4, 8, …, 1, 5, 9, ….
#[cube]
fn store_shared(shared: &mut Shared<[Vec4]>, left: &Array<Vec4>, right: &Array<Vec4>, #[comptime] tile: GemmTile) {
    let tid = UNIT_POS as usize;
    let threads = comptime![tile.threads()];
    let k_vectors = comptime![tile.k_vectors()];
    let pitch = comptime![tile.pitch()];
    if fetches_left(tile) {
        #[unroll]
        for i in 0..left.len() {
            let group = comptime![i / 4];
            let lane = comptime![i % 4];
            let mut rows = Vec4::from_int(0);
            #[unroll]
            for row in 0..4usize {
                rows.insert(row, left[comptime![4 * group + row]].extract(lane));
            }
            shared[tid % k_vectors * pitch
                + tid / k_vectors
                + comptime![lane * k_vectors * pitch + group * tile.spacing()]] = rows;
        }
    }
    #[unroll]
    for i in 0..right.len() {
        if has_item(i, comptime![tile.k * tile.width()], threads) {
            shared[tid + comptime![tile.right_at() + i * threads]] = right[i];
        }
    }
}

/// The row of the tile for this thread's row number `thread_row`. A vector's four rows are those that one thread loaded.
#[cube]
fn row_of(coords: &GemmCoords, thread_row: usize, #[comptime] tile: GemmTile) -> usize {
    let vector = coords.row + thread_row / 4 * tile.threads_y;
    let spacing = comptime![tile.spacing()];
    vector % spacing + (vector / spacing * 4 + thread_row % 4) * spacing
}

#[cube]
fn multiply(
    shared: &Shared<[Vec4]>,
    coords: &GemmCoords,
    sums: &mut Array<Vec4>,
    #[comptime] tile: GemmTile,
    #[comptime] unroll: bool,
) {
    let k_vectors = comptime![tile.k_vectors() / tile.slices];
    let pitch = comptime![tile.pitch()];
    let width = comptime![tile.width()];
    let left_start = coords.slice * comptime![k_vectors * pitch] + coords.row;
    let right_start = comptime![tile.right_at()] + coords.slice * comptime![4 * k_vectors * width] + coords.vector;
    let lane_pitch = comptime![tile.k_vectors() * pitch];
    if comptime![tile.is_rolled] {
        for k in 0..comptime![4 * k_vectors] {
            let left_at = left_start + k / 4 * pitch + k % 4 * lane_pitch;
            add_terms(shared, left_at, right_start + k * width, comptime![(0, 0)], sums, tile);
        }
    } else {
        #[unroll(unroll)]
        for k_vector in 0..k_vectors {
            let left_at = left_start + k_vector * pitch;
            let right_at = right_start + k_vector * comptime![4 * width];
            #[unroll]
            for lane in 0..4usize {
                add_terms(shared, left_at, right_at, comptime![(lane * lane_pitch, lane * width)], sums, tile);
            }
        }
    }
}

/// Adds one term to each sum. The operands lie `offsets` beyond `left_at` and `right_at`.
#[cube]
fn add_terms(
    shared: &Shared<[Vec4]>,
    left_at: usize,
    right_at: usize,
    #[comptime] offsets: (usize, usize),
    sums: &mut Array<Vec4>,
    #[comptime] tile: GemmTile,
) {
    let mut left = Sequence::<Vec4>::new();
    #[unroll]
    for i in 0..comptime![tile.rows / 4] {
        left.push(snapshot::<Vec4>(shared[left_at + comptime![offsets.0 + i * tile.threads_y]]));
    }
    let mut right = Sequence::<Vec4>::new();
    #[unroll]
    for j in 0..tile.vectors {
        right.push(snapshot::<Vec4>(shared[right_at + comptime![offsets.1 + j * tile.threads_x]]));
    }
    #[unroll]
    for i in 0..tile.rows {
        let factor = Vec4::new(left[comptime![i / 4]].extract(comptime![i % 4]));
        #[unroll]
        for j in 0..tile.vectors {
            let at = comptime![i * tile.vectors + j];
            sums[at] = fma(factor, right[j], sums[at]);
        }
    }
}

/// The sliced-K reduction. Afterwards `sums[i]` of slice `s` is the total of accumulator `i * round + s`.
#[cube]
fn sum_slices(coords: &GemmCoords, shared: &mut Shared<[Vec4]>, sums: &mut Array<Vec4>, #[comptime] tile: GemmTile) {
    let round = comptime![tile.round()];
    let threads = comptime![tile.threads()];
    let grid = comptime![tile.threads_y * tile.threads_x];
    let first = coords.slice % round * threads + UNIT_POS as usize % grid;
    #[unroll]
    for i in 0..comptime![tile.accumulators() / round] {
        if comptime![i > 0] {
            sync_cube();
        }
        #[unroll]
        for j in 0..round {
            shared[UNIT_POS as usize + comptime![j * threads]] = sums[comptime![i * round + j]];
        }
        sync_cube();
        sums[i] = shared[first];
        #[unroll]
        for slice in 1..tile.slices {
            sums[i] += shared[first + comptime![slice * grid]];
        }
    }
}

/// Runs the epilogue on a batch of vectors at a time, so that the loads of its operands overlap. The loop is not
/// unrolled, which keeps the code short. Registers cannot be indexed, so the accumulators shift down after each batch.
#[cube]
fn epilogue(
    this: &GemmArgs,
    block: &WorkgroupTile,
    coords: &GemmCoords,
    sums: &mut Array<Vec4>,
    #[comptime] tile: GemmTile,
) {
    let count = comptime![tile.accumulators() / tile.round()];
    let width = this.output.width();
    let batch_len = comptime![if width == 4 { count.min(EPILOGUE_VECTORS) } else { 1 }];
    for iteration in 0..comptime![count / batch_len] {
        let mut batch = StoreBatch::<Vec4>::new();
        #[unroll]
        for i in 0..batch_len {
            let accumulator = (iteration * batch_len + i) * comptime![tile.round()] + coords.slice;
            let row = block.row + row_of(coords, accumulator / tile.vectors, tile);
            let column = block.column + 4 * (coords.vector + accumulator % tile.vectors * tile.threads_x);
            if comptime![width == 4] {
                let index = block.output + row * this.row_step + column;
                batch.push(index, (row < this.rows) && (column < this.columns), sums[i]);
            } else {
                this.write(block, row, column, sums[i]);
            }
        }
        this.output.write_all::<Vec4>(&batch);
        #[unroll]
        for i in batch_len..count {
            sums[comptime![i - batch_len]] = sums[i];
        }
    }
}
