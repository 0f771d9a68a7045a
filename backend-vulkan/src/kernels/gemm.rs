//! The tiled product on ordinary lanes, for `f32` and for integers.
//!
//! A workgroup walks along the depth in steps. It stages a step of both operands in shared memory, and fetches the
//! next step into registers while it multiplies this one. A shared vector holds four rows or four columns at one depth,
//! so that a thread needs few registers beside its sums.
//!
//! A product too small to fill the device is also cut along its depth, first among the slices of a workgroup and then
//! among workgroups. Partial sums are always added in the same order, so the result does not depend on timing.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::product::{Block, Quad, Work, fetch, has_item};
use super::tile::Tile;
use super::window::Point;
use crate::access::{Burst, register_type, snapshot};
use crate::shader::{Kernel, argument, workgroup};

/// The vectors whose epilogues run together.
const BURST: usize = 4;

argument! {
    struct Gemm {
        work: Work,
    }
    comptime {
        sums: DType,
        tile: Tile,
        /// Whether all elements of all steps exist, so that none need be replaced by zero.
        is_whole: bool,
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
        gemm::expand(scope, &this.work, this.tile, this.is_whole, this.unroll);
    }
}

/// A thread's place in its workgroup.
#[derive(CubeType)]
struct Seat {
    /// Its first vector of rows, and of columns.
    row: usize,
    vector: usize,
    slice: usize,
}

#[cube]
fn gemm(this: &Work, #[comptime] tile: Tile, #[comptime] is_whole: bool, #[comptime] unroll: bool) {
    let mut shared = Shared::<[Quad]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(tile.height(), 4 * tile.width())]);
        let seat = seat(tile);
        let mut sums = Array::<Quad>::new(comptime![tile.accumulators()]);
        let rows = comptime![(tile.fetches()[0], tile.spacing())];
        let origins = this.row_origins(&block, UNIT_POS as usize / comptime![tile.quads()], rows);
        let mut left = Array::<Quad>::new(origins.len());
        let mut right = Array::<Quad>::new(comptime![tile.fetches()[1]]);
        let mut start = block.start;
        fetch_left(this, &block, &origins, start, &mut left, tile, is_whole);
        fetch_right(this, &block, start, &mut right, tile, is_whole);
        while start < block.end {
            stash(&mut shared, &left, &right, tile);
            sync_cube();
            start += tile.depth;
            // To fetch a step in vain costs less than to branch around it.
            let next = select(is_whole.runtime() && (start >= block.end), block.start, start);
            fetch_left(this, &block, &origins, next, &mut left, tile, is_whole);
            fetch_right(this, &block, next, &mut right, tile, is_whole);
            multiply(&shared, &seat, &mut sums, tile, unroll);
            sync_cube();
        }
        if comptime![tile.slices > 1] {
            sum_slices(&seat, &mut shared, &mut sums, tile);
        }
        if seat.slice < comptime![tile.round()] {
            finish(this, &block, &seat, &mut sums, tile);
        }
    }
}

/// Neighbouring threads take two vectors of rows and the same columns, so that pairs of them read the same shared vectors.
#[cube]
fn seat(#[comptime] tile: Tile) -> Seat {
    let pair = UNIT_POS as usize / 2;
    Seat {
        row: pair / tile.across % comptime![tile.down / 2] * 2 + UNIT_POS as usize % 2,
        vector: pair % tile.across,
        slice: UNIT_POS as usize / comptime![tile.down * tile.across],
    }
}

/// Whether this thread has a share in fetching the left operand.
#[cube]
fn fetches_left(#[comptime] tile: Tile) -> bool {
    has_item(0usize, comptime![tile.spacing() * tile.quads()], comptime![tile.threads()])
}

#[cube]
fn fetch_left(
    this: &Work,
    block: &Block,
    origins: &Sequence<Point>,
    start: usize,
    left: &mut Array<Quad>,
    #[comptime] tile: Tile,
    #[comptime] is_whole: bool,
) {
    let width = this.left.memory.width();
    #[unroll]
    for lane in 0..comptime![4 / width] {
        let depth = start + UNIT_POS as usize % comptime![tile.quads()] * 4 + lane;
        let offset = this.depth_offset(depth);
        let exists = is_whole.runtime() || (depth < block.end);
        #[unroll]
        for i in 0..origins.len() {
            let origin = &origins[i];
            let wanted = fetches_left(tile) && exists && this.is_inside(origin, &offset);
            fetch(&this.left.memory, &this.prologue, origin.position + offset.position, wanted, &mut left[i], lane);
        }
    }
}

#[cube]
fn fetch_right(
    this: &Work,
    block: &Block,
    start: usize,
    right: &mut Array<Quad>,
    #[comptime] tile: Tile,
    #[comptime] is_whole: bool,
) {
    let width = this.right.memory.width();
    let vectors = comptime![tile.width()];
    let threads = comptime![tile.threads()];
    #[unroll]
    for lane in 0..comptime![4 / width] {
        #[unroll]
        for i in 0..right.len() {
            // Whole rows are left out of it, so that the compiler sees which items share a column.
            let item = UNIT_POS as usize + comptime![i * threads % vectors];
            let column = min(block.column + item % vectors * 4 + lane, this.columns - 1);
            let depth = start + item / vectors + comptime![i * threads / vectors];
            let is_sure = comptime![is_whole && (i + 1) * threads <= tile.depth * vectors];
            let position = block.right + column * this.right.stride + depth * this.right.depth_stride;
            let wanted = is_sure.runtime() || (depth < block.end);
            fetch(&this.right.memory, &ComptimeOption::new_None(), position, wanted, &mut right[i], lane);
        }
    }
}

/// Four vectors of the left operand are transposed on their way. Its depths lie lane by lane: 0, 4, 8, …, 1, 5, 9, ….
#[cube]
fn stash(shared: &mut Shared<[Quad]>, left: &Array<Quad>, right: &Array<Quad>, #[comptime] tile: Tile) {
    let unit = UNIT_POS as usize;
    let (threads, quads, pitch) = comptime![(tile.threads(), tile.quads(), tile.pitch())];
    if fetches_left(tile) {
        #[unroll]
        for i in 0..left.len() {
            let (group, lane) = comptime![(i / 4, i % 4)];
            let mut rows = Quad::from_int(0);
            #[unroll]
            for row in 0..4usize {
                rows.insert(row, left[comptime![4 * group + row]].extract(lane));
            }
            shared[unit % quads * pitch + unit / quads + comptime![lane * quads * pitch + group * tile.spacing()]] =
                rows;
        }
    }
    #[unroll]
    for i in 0..right.len() {
        if has_item(i, comptime![tile.depth * tile.width()], threads) {
            shared[unit + comptime![tile.right_at() + i * threads]] = right[i];
        }
    }
}

/// The tile's row that is number `own` of a thread's. The rows of a vector are those that were fetched together.
#[cube]
fn row_of(seat: &Seat, own: usize, #[comptime] tile: Tile) -> usize {
    let vector = seat.row + own / 4 * tile.down;
    let spacing = comptime![tile.spacing()];
    vector % spacing + (vector / spacing * 4 + own % 4) * spacing
}

#[cube]
fn multiply(
    shared: &Shared<[Quad]>,
    seat: &Seat,
    sums: &mut Array<Quad>,
    #[comptime] tile: Tile,
    #[comptime] unroll: bool,
) {
    let (quads, pitch, width) = comptime![(tile.quads() / tile.slices, tile.pitch(), tile.width())];
    let left_start = seat.slice * comptime![quads * pitch] + seat.row;
    let right_start = comptime![tile.right_at()] + seat.slice * comptime![4 * quads * width] + seat.vector;
    #[unroll(unroll)]
    for quad in 0..quads {
        let left_at = left_start + quad * pitch;
        let right_at = right_start + quad * comptime![4 * width];
        #[unroll]
        for lane in 0..4usize {
            let mut left = Sequence::<Quad>::new();
            #[unroll]
            for i in 0..comptime![tile.rows / 4] {
                left.push(snapshot::<Quad>(shared[left_at + comptime![lane * tile.quads() * pitch + i * tile.down]]));
            }
            let mut right = Sequence::<Quad>::new();
            #[unroll]
            for j in 0..tile.vectors {
                right.push(snapshot::<Quad>(shared[right_at + comptime![lane * width + j * tile.across]]));
            }
            #[unroll]
            for i in 0..tile.rows {
                let factor = Quad::new(left[comptime![i / 4]].extract(comptime![i % 4]));
                #[unroll]
                for j in 0..tile.vectors {
                    let at = comptime![i * tile.vectors + j];
                    sums[at] = fma(factor, right[j], sums[at]);
                }
            }
        }
    }
}

/// Adds up the slices. Afterwards `sums[i]` of slice `s` is the total of accumulator `i * round + s`.
#[cube]
fn sum_slices(seat: &Seat, shared: &mut Shared<[Quad]>, sums: &mut Array<Quad>, #[comptime] tile: Tile) {
    let (round, threads, grid) = comptime![(tile.round(), tile.threads(), tile.down * tile.across)];
    let first = seat.slice % round * threads + UNIT_POS as usize % grid;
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

/// Runs the epilogue, a burst of vectors at a time so that their operands are fetched together. The loop is a real
/// one, which keeps the code short; as registers cannot be indexed, the sums move up after each burst.
#[cube]
fn finish(this: &Work, block: &Block, seat: &Seat, sums: &mut Array<Quad>, #[comptime] tile: Tile) {
    let count = comptime![tile.accumulators() / tile.round()];
    let width = this.output.width();
    let burst = comptime![if width == 4 { count.min(BURST) } else { 1 }];
    for turn in 0..comptime![count / burst] {
        let mut batch = Burst::<Quad>::new();
        #[unroll]
        for i in 0..burst {
            let accumulator = (turn * burst + i) * comptime![tile.round()] + seat.slice;
            let row = block.row + row_of(seat, accumulator / tile.vectors, tile);
            let column = block.column + 4 * (seat.vector + accumulator % tile.vectors * tile.across);
            if comptime![width == 4] {
                let index = block.output + row * this.row_step + column;
                batch.push(index, (row < this.rows) && (column < this.columns), sums[i]);
            } else {
                this.write(block, row, column, sums[i]);
            }
        }
        this.output.write_all::<Quad>(&batch);
        #[unroll]
        for i in burst..count {
            sums[comptime![i - burst]] = sums[i];
        }
    }
}
