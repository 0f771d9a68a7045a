//! The tiled product behind both matmul and convolution.
//!
//! A workgroup walks along the depth in steps. It stages a step of both operands in shared memory as vectors of four
//! (the left one along the depth, the right one along the columns), and fetches the next step into registers while it
//! multiplies this one. A convolution differs only in how the left operand is addressed: its rows are output pixels,
//! and its depth is the window's taps times the channels.
//!
//! A product too small to fill the device is also cut along its depth, first among the slices of a workgroup and then
//! among workgroups. Partial sums are always added in the same order, so the result does not depend on timing.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::tile::Tile;
use super::window::{Point, Window};
use crate::access::{Axes, Burst, Divisor, Fused, Memory, Strides, register_type, snapshot};
use crate::shader::{Kernel, argument, workgroup};

/// Four sums, or four operands widened to the type of the sums.
type Quad = Vector<Item, Const<4>>;

/// Whether there is a tiled product of `operands` that gives `sums`.
pub(crate) fn is_tiled(operands: DType, sums: DType) -> bool {
    matches!((operands, sums), (DType::F32, DType::F32) | (DType::I16 | DType::I32, DType::I32))
}

/// The vectors whose epilogues run together.
const BURST: usize = 4;

argument! {
    /// A batch of matrices. Vector memory means that it is read four elements at a time.
    struct Matrix {
        memory: Memory,
        batches: Strides,
        /// From one row of the left operand, or one column of the right one, to the next.
        stride: usize,
        depth_stride: usize,
    }
}

argument! {
    /// Makes the left operand the patches of an image, whose channels are `depth_stride` apart.
    struct Patches {
        window: Window,
        channels: Divisor,
    }
}

argument! {
    struct Gemm {
        left: Matrix,
        /// Computes the elements of a dense left operand by their position, in place of reading them.
        prologue: ComptimeOption<Fused>,
        patches: ComptimeOption<Patches>,
        right: Matrix,
        batches: Axes,
        rows: usize,
        columns: usize,
        depth: usize,
        /// The depth that one workgroup covers.
        share: usize,
        /// Where the depth of the first split starts.
        start: usize,
        /// A workgroup's number counts column tiles fastest, then row tiles, splits and batches.
        column_tiles: Divisor,
        row_tiles: Divisor,
        splits: Divisor,
        workgroups: usize,
        /// What a row, a split and a batch add to the number of an element of `output`.
        row_step: usize,
        split_step: usize,
        batch_step: usize,
        output: Fused,
    }
    comptime {
        sums: DType,
        tile: Tile,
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
        gemm::expand(scope, this, this.tile);
    }
}

/// The part of the problem that a workgroup has.
#[derive(CubeType)]
struct Block {
    row: usize,
    column: usize,
    start: usize,
    end: usize,
    left: usize,
    right: usize,
    output: usize,
}

/// A thread's place in its workgroup.
#[derive(CubeType)]
struct Seat {
    row: usize,
    vector: usize,
    slice: usize,
}

#[cube]
fn gemm(this: &Gemm, #[comptime] tile: Tile) {
    let mut shared = Shared::<[Quad]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let block = block(this, tile);
        let seat = seat(tile);
        let mut sums = Array::<Quad>::new(comptime![tile.accumulators()]);
        accumulate(this, &block, &seat, &mut shared, &mut sums, tile);
        if comptime![tile.slices > 1] {
            sum_slices(&seat, &mut shared, &mut sums, tile);
        }
        if seat.slice < comptime![tile.round()] {
            finish(this, &block, &seat, &mut sums, tile);
        }
    }
}

#[cube]
fn block(this: &Gemm, #[comptime] tile: Tile) -> Block {
    let (rest, column) = this.column_tiles.divide(workgroup());
    let (rest, row) = this.row_tiles.divide(rest);
    let (batch, split) = this.splits.divide(rest);
    let coordinates = this.batches.coordinates(batch);
    Block {
        row: row * comptime![tile.height()],
        column: column * comptime![4 * tile.width()],
        start: this.start + split * this.share,
        end: min(this.start + (split + 1) * this.share, this.depth),
        left: this.left.batches.position(&coordinates),
        right: this.right.batches.position(&coordinates),
        output: batch * this.batch_step + split * this.split_step,
    }
}

/// Neighbouring threads take two rows of the same columns, so that pairs of them read the same shared vectors.
#[cube]
fn seat(#[comptime] tile: Tile) -> Seat {
    let pair = UNIT_POS as usize / 2;
    Seat {
        row: pair / tile.across % comptime![tile.down / 2] * 2 + UNIT_POS as usize % 2,
        vector: pair % tile.across,
        slice: UNIT_POS as usize / comptime![tile.down * tile.across],
    }
}

#[cube]
fn accumulate(
    this: &Gemm,
    block: &Block,
    seat: &Seat,
    shared: &mut Shared<[Quad]>,
    sums: &mut Array<Quad>,
    #[comptime] tile: Tile,
) {
    let origins = row_origins(this, block, tile);
    let mut left = Array::<Quad>::new(origins.len());
    let mut right = Array::<Quad>::new(comptime![tile.fetches()[1]]);
    let mut start = block.start;
    fetch_left(this, block, &origins, start, &mut left, tile);
    fetch_right(this, block, start, &mut right, tile);
    while start < block.end {
        stash(shared, &left, &right, tile);
        sync_cube();
        start += tile.depth;
        fetch_left(this, block, &origins, start, &mut left, tile);
        fetch_right(this, block, start, &mut right, tile);
        multiply(&*shared, seat, sums, tile, this.unroll);
        sync_cube();
    }
}

/// Where the rows that this thread fetches begin. Rows past the end repeat the last one, and are never stored.
#[cube]
fn row_origins(this: &Gemm, block: &Block, #[comptime] tile: Tile) -> Sequence<Point> {
    let mut origins = Sequence::<Point>::new();
    let rows_at_once = comptime![tile.threads() / tile.quads()];
    #[unroll]
    for i in 0..comptime![tile.fetches()[0]] {
        let row = min(block.row + UNIT_POS as usize / comptime![tile.quads()] + i * rows_at_once, this.rows - 1);
        #[comptime]
        match &this.patches {
            ComptimeOption::Some(patches) => origins.push(patches.window.origin(row, block.left)),
            ComptimeOption::None => origins.push(Point { position: block.left + row * this.left.stride, y: 0, x: 0 }),
        }
    }
    origins
}

/// How far from a row's origin the element at `depth` lies.
#[cube]
fn depth_offset(this: &Gemm, depth: usize) -> Point {
    #[comptime]
    match &this.patches {
        ComptimeOption::Some(patches) => {
            let (tap, channel) = patches.channels.divide(depth);
            patches.window.tap(tap, channel * this.left.depth_stride)
        }
        ComptimeOption::None => Point { position: depth * this.left.depth_stride, y: 0, x: 0 },
    }
}

#[cube]
fn is_inside(this: &Gemm, origin: &Point, offset: &Point) -> bool {
    #[comptime]
    match &this.patches {
        ComptimeOption::Some(patches) => patches.window.contains(origin, offset),
        ComptimeOption::None => true.runtime(),
    }
}

#[cube]
fn fetch_left(
    this: &Gemm,
    block: &Block,
    origins: &Sequence<Point>,
    start: usize,
    left: &mut Array<Quad>,
    #[comptime] tile: Tile,
) {
    let width = this.left.memory.width();
    #[unroll]
    for lane in 0..comptime![4 / width] {
        let depth = start + UNIT_POS as usize % comptime![tile.quads()] * 4 + lane;
        let offset = depth_offset(this, depth);
        #[unroll]
        for i in 0..origins.len() {
            let origin = &origins[i];
            let wanted = (depth < block.end) && is_inside(this, origin, &offset);
            fetch(&this.left.memory, &this.prologue, origin.position + offset.position, wanted, &mut left[i], lane);
        }
    }
}

#[cube]
fn fetch_right(this: &Gemm, block: &Block, start: usize, right: &mut Array<Quad>, #[comptime] tile: Tile) {
    let width = this.right.memory.width();
    let first = start + UNIT_POS as usize / comptime![tile.width()];
    #[unroll]
    for lane in 0..comptime![4 / width] {
        let column = min(block.column + UNIT_POS as usize % comptime![tile.width()] * 4 + lane, this.columns - 1);
        let origin = block.right + column * this.right.stride;
        #[unroll]
        for i in 0..right.len() {
            let depth = first + comptime![i * tile.threads() / tile.width()];
            fetch(
                &this.right.memory,
                &ComptimeOption::new_None(),
                origin + depth * this.right.depth_stride,
                depth < block.end,
                &mut right[i],
                lane,
            );
        }
    }
}

/// Reads all of `into` from vector memory, or else one lane of it. What is not wanted is zero.
#[cube]
fn fetch(
    memory: &Memory,
    prologue: &ComptimeOption<Fused>,
    position: usize,
    wanted: bool,
    into: &mut Quad,
    #[comptime] lane: usize,
) {
    let width = memory.width();
    if comptime![width == 4] {
        *into = Quad::from_int(0);
        if wanted {
            *into = read::<Quad>(memory, prologue, position);
        }
    } else {
        let mut value = Item::from_int(0);
        if wanted {
            value = read::<Item>(memory, prologue, position);
        }
        into.insert(lane, value);
    }
}

#[cube]
fn read<T: CubePrimitive>(memory: &Memory, prologue: &ComptimeOption<Fused>, position: usize) -> T {
    #[comptime]
    match prologue {
        ComptimeOption::Some(program) => program.read::<T>(position),
        ComptimeOption::None => memory.read::<T>(position),
    }
}

#[cube]
fn stash(shared: &mut Shared<[Quad]>, left: &Array<Quad>, right: &Array<Quad>, #[comptime] tile: Tile) {
    let unit = UNIT_POS as usize;
    let (threads, quads, pitch) = comptime![(tile.threads(), tile.quads(), tile.pitch())];
    let first = unit / quads * pitch + unit % quads;
    #[unroll]
    for i in 0..left.len() {
        if has_item(i, comptime![tile.height() * quads], threads) {
            shared[first + comptime![i * threads / quads * pitch]] = left[i];
        }
    }
    #[unroll]
    for i in 0..right.len() {
        if has_item(i, comptime![tile.depth * tile.width()], threads) {
            shared[unit + comptime![tile.height() * pitch + i * threads]] = right[i];
        }
    }
}

/// Whether this thread gets one of `items` in round `round` of dealing them out.
#[cube]
fn has_item(#[comptime] round: usize, #[comptime] items: usize, #[comptime] threads: usize) -> bool {
    if comptime![(round + 1) * threads <= items] {
        true.runtime()
    } else {
        (UNIT_POS as usize) < comptime![items - round * threads]
    }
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
    let left_start = seat.row * pitch + seat.slice * quads;
    let right_start = comptime![tile.height() * pitch] + seat.slice * comptime![4 * quads * width] + seat.vector;
    #[unroll(unroll)]
    for quad in 0..quads {
        let (left_at, right_at) = (left_start + quad, right_start + quad * comptime![4 * width]);
        let mut left = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..tile.rows {
            left.push(snapshot::<Quad>(shared[left_at + comptime![i * tile.down * pitch]]));
        }
        #[unroll]
        for lane in 0..4usize {
            let mut right = Sequence::<Quad>::new();
            #[unroll]
            for j in 0..tile.vectors {
                right.push(snapshot::<Quad>(shared[right_at + comptime![lane * width + j * tile.across]]));
            }
            #[unroll]
            for i in 0..tile.rows {
                let factor = Quad::new(left[i].extract(lane));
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
fn finish(this: &Gemm, block: &Block, seat: &Seat, sums: &mut Array<Quad>, #[comptime] tile: Tile) {
    let count = comptime![tile.accumulators() / tile.round()];
    let width = this.output.width();
    let burst = comptime![if width == 4 { count.min(BURST) } else { 1 }];
    for turn in 0..comptime![count / burst] {
        let mut batch = Burst::<Quad>::new();
        let mut lanes = Burst::<Item>::new();
        #[unroll]
        for i in 0..burst {
            let accumulator = (turn * burst + i) * comptime![tile.round()] + seat.slice;
            let row = block.row + seat.row + accumulator / tile.vectors * tile.down;
            let column = block.column + 4 * (seat.vector + accumulator % tile.vectors * tile.across);
            let index = block.output + row * this.row_step + column;
            if comptime![width == 4] {
                batch.push(index, (row < this.rows) && (column < this.columns), sums[i]);
            } else {
                #[unroll]
                for lane in 0..4usize {
                    lanes.push(
                        index + lane,
                        (row < this.rows) && (column + lane < this.columns),
                        sums[i].extract(lane),
                    );
                }
            }
        }
        this.output.write_all::<Quad>(&batch);
        this.output.write_all::<Item>(&lanes);
        #[unroll]
        for i in burst..count {
            sums[comptime![i - burst]] = sums[i];
        }
    }
}
