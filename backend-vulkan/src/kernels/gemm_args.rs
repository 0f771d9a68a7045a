//! What the GEMM kernels share: their operands, and how workgroups divide the output.
//!
//! A convolution is an implicit GEMM: the im2col matrix is never stored, but addressed as it is loaded. Its rows are
//! output pixels, and its K is the window's taps times the input channels. See "CUTLASS Convolution" (NVIDIA/cutlass,
//! `media/docs/implicit_gemm_convolution.md`).

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::window::{Point, Window};
use crate::access::{Axes, Divisor, Fused, Memory, StoreBatch, Strides};
use crate::shader::{argument, workgroup};

/// Four sums, or four operands widened to the type of the sums.
pub(super) type Vec4 = Vector<Item, Const<4>>;

/// Whether there is a tiled GEMM from `operands` to `sums`. [Int8 operands](crate::int8_ranges) may be stored as `F16`.
pub(crate) fn is_tiled(operands: DType, sums: DType) -> bool {
    use DType::{BF16, F16, F32, I16, I32};
    matches!((operands, sums), (F32 | F16, F32 | F16) | (BF16, F32) | (F16 | I16 | I32, I32))
}

argument! {
    /// A batch of matrices. Vector loads run along K in the left operand, and along the columns in the right one.
    struct GemmOperand {
        memory: Memory,
        batches: Strides,
        /// From one row of the left operand, or one column of the right one, to the next.
        stride: usize,
        k_stride: usize,
    }
}

argument! {
    /// Makes the left operand the im2col matrix of an image whose channels are `k_stride` apart.
    struct Im2col {
        window: Window,
        channels: Divisor,
    }
}

argument! {
    struct GemmArgs {
        left: GemmOperand,
        /// Computes the elements of a dense left operand by their position, in place of reading them.
        prologue: ComptimeOption<Fused>,
        im2col: ComptimeOption<Im2col>,
        right: GemmOperand,
        batches: Axes,
        rows: usize,
        columns: usize,
        k: usize,
        /// The length of K that one workgroup covers.
        k_per_split: usize,
        /// The K at which the first split starts.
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
}

/// A workgroup's tile: its first row and column, its range of K, and where its batch starts in each tensor.
#[derive(CubeType)]
pub(super) struct WorkgroupTile {
    pub(super) row: usize,
    pub(super) column: usize,
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) left: usize,
    pub(super) right: usize,
    pub(super) output: usize,
}

#[cube]
impl WorkgroupTile {
    /// The same tile, restricted to at most `len` of K from `start` on.
    pub(super) fn part(&self, start: usize, #[comptime] len: usize) -> WorkgroupTile {
        let end = min(start + len, self.end);
        WorkgroupTile {
            row: self.row,
            column: self.column,
            start,
            end,
            left: self.left,
            right: self.right,
            output: self.output,
        }
    }
}

#[cube]
impl GemmArgs {
    /// This workgroup's tile, given a tile's rows and columns.
    pub(super) fn block(&self, #[comptime] tile: (usize, usize)) -> WorkgroupTile {
        let (rest, column) = self.column_tiles.divide(workgroup());
        let (rest, row) = self.row_tiles.divide(rest);
        let (batch, split) = self.splits.divide(rest);
        let coordinates = self.batches.coordinates(batch);
        WorkgroupTile {
            row: row * comptime![tile.0],
            column: column * comptime![tile.1],
            start: self.start + split * self.k_per_split,
            end: min(self.start + (split + 1) * self.k_per_split, self.k),
            left: self.left.batches.position(&coordinates),
            right: self.right.batches.position(&coordinates),
            output: batch * self.batch_step + split * self.split_step,
        }
    }

    /// Where some `rows` of the block begin, given as a count and a spacing. Rows past the end repeat the last one,
    /// and are never stored.
    pub(super) fn row_origins(
        &self,
        block: &WorkgroupTile,
        first: usize,
        #[comptime] rows: (usize, usize),
    ) -> Sequence<Point> {
        let mut origins = Sequence::<Point>::new();
        #[unroll]
        for i in 0..comptime![rows.0] {
            let row = min(block.row + first + comptime![i * rows.1], self.rows - 1);
            #[comptime]
            match &self.im2col {
                ComptimeOption::Some(im2col) => origins.push(im2col.window.origin(row, block.left)),
                ComptimeOption::None => origins.push(Point::at(block.left + row * self.left.stride)),
            }
        }
        origins
    }

    /// How far from a row's origin the element at `k` lies.
    pub(super) fn k_offset(&self, k: usize) -> Point {
        #[comptime]
        match &self.im2col {
            ComptimeOption::Some(im2col) => {
                let (tap, channel) = im2col.channels.divide(k);
                im2col.window.tap(tap, channel * self.left.k_stride)
            }
            ComptimeOption::None => Point::at(k * self.left.k_stride),
        }
    }

    pub(super) fn is_inside(&self, origin: &Point, offset: &Point) -> bool {
        #[comptime]
        match &self.im2col {
            ComptimeOption::Some(im2col) => im2col.window.contains(origin, offset),
            ComptimeOption::None => true.runtime(),
        }
    }

    /// Runs the epilogue on those of four neighbouring `sums` of a row that exist.
    pub(super) fn write(&self, block: &WorkgroupTile, row: usize, column: usize, sums: Vec4) {
        let index = block.output + row * self.row_step + column;
        let width = self.output.width();
        if comptime![width == 4] {
            if (row < self.rows) && (column < self.columns) {
                self.output.write::<Vec4>(index, sums);
            }
        } else {
            let mut lanes = StoreBatch::<Item>::new();
            #[unroll]
            for lane in 0..4usize {
                lanes.push(index + lane, (row < self.rows) && (column + lane < self.columns), sums.extract(lane));
            }
            self.output.write_all::<Item>(&lanes);
        }
    }
}

/// A predicated load: all of `into` from vector memory, or else one lane of it. It gives zero unless `is_valid`.
#[cube]
pub(super) fn fetch(
    memory: &Memory,
    prologue: &ComptimeOption<Fused>,
    position: usize,
    is_valid: bool,
    into: &mut Vec4,
    #[comptime] lane: usize,
) {
    let width = memory.width();
    if comptime![width == 4] {
        *into = read_if::<Vec4>(memory, prologue, position, is_valid, Vec4::from_int(0));
    } else {
        into.insert(lane, read_if::<Item>(memory, prologue, position, is_valid, Item::from_int(0)));
    }
}

#[cube]
fn read_if<T: CubePrimitive>(
    memory: &Memory,
    prologue: &ComptimeOption<Fused>,
    position: usize,
    is_valid: bool,
    zero: T,
) -> T {
    #[comptime]
    match prologue {
        ComptimeOption::Some(program) => {
            let mut value = zero;
            if is_valid {
                value = program.read::<T>(position);
            }
            value
        }
        ComptimeOption::None => memory.read_if::<T>(position, is_valid),
    }
}

#[cube]
pub(super) fn read<T: CubePrimitive>(memory: &Memory, prologue: &ComptimeOption<Fused>, position: usize) -> T {
    #[comptime]
    match prologue {
        ComptimeOption::Some(program) => program.read::<T>(position),
        ComptimeOption::None => memory.read::<T>(position),
    }
}

/// Whether this thread has an item in this `round`, when `items` are distributed round-robin over the `threads`.
#[cube]
pub(super) fn has_item(#[comptime] round: usize, #[comptime] items: usize, #[comptime] threads: usize) -> bool {
    if comptime![(round + 1) * threads <= items] {
        true.runtime()
    } else {
        (UNIT_POS as usize) < comptime![items - round * threads]
    }
}
