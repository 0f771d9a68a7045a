//! Weight packing: B as column panels, the layout that a microkernel reads (`docs/KernelsHowTo.md` in flame/blis).
//!
//! A panel is as wide as the widest register tile, and holds its rows one after the other, so a microkernel reads it
//! as one stream. The last panel is only as wide as it needs to be, padded with zeros to whole vectors. For
//! [AMX](super::amx), K is padded with zeros to whole tiles.

use std::ops::Range;

use ferrule_tensor_core::{Layout, Result, bf16};

use super::blocked::Gemm;
use super::half_weights::HalfFormat;
use super::types::GemmType;
use crate::copy::copy_plane;
use crate::engine::Engine;
use crate::memory::{Address, PageBuffer, Plane};
use crate::simd::{SimdLevel, prefetch};

/// How to pack a stack of strided matrices into panels. Equal packings of the same data give the same result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PanelPacking {
    /// Where each matrix starts.
    matrices: Layout,
    /// Where each run of evenly spaced rows starts, relative to its matrix.
    runs: Layout,
    /// The number and the stride of the rows in a run, and of the columns.
    rows: (usize, isize),
    columns: (usize, isize),
    width: usize,
    lanes: usize,
    /// K is padded to a multiple of this many words.
    k_step: usize,
    gemm_type: GemmType,
    /// Whether the source is `f32` that is rounded to `bf16`.
    rounds: bool,
}

impl PanelPacking {
    /// The packing of a view whose first `stacked` axes count matrices, whose last counts columns, and whose others
    /// make up K. The innermost of those holds whole words, or for `bf16` is padded to them.
    pub(crate) fn new(view: &Layout, stacked: usize, gemm_type: GemmType, level: SimdLevel) -> Self {
        let gemm = Gemm::for_packing(level, gemm_type, 0, 0);
        let mut axes = view.axes();
        let columns = axes.next_back().unwrap_or((1, 0));
        let mut k_layout = [Layout::new(axes.clone().skip(stacked), 0)];
        if k_layout[0].shape().last().is_none_or(|len| len.is_multiple_of(gemm_type.elements())) {
            Layout::coalesce(&mut k_layout);
        }
        let mut k_axes = k_layout[0].axes();
        let rows = k_axes.next_back().unwrap_or((1, 0));
        Self {
            matrices: Layout::new(axes.take(stacked), 0),
            runs: Layout::new(k_axes, 0),
            rows,
            columns,
            width: gemm.width(),
            lanes: level.lanes(),
            k_step: gemm.k_step(),
            gemm_type,
            rounds: false,
        }
    }

    /// The same for a source of `f32`. If the GEMM is of `bf16`, the packing rounds it.
    pub fn of_f32(self) -> Self {
        Self { rounds: self.gemm_type == GemmType::Bf16, ..self }
    }

    /// The size of the packed form, in 32-bit words.
    pub fn floats(&self) -> usize {
        self.matrices.shape().elements().saturating_mul(self.k()).saturating_mul(self.padded_columns())
    }

    fn k(&self) -> usize {
        (self.runs.shape().elements() * self.run_words()).next_multiple_of(self.k_step)
    }

    fn run_words(&self) -> usize {
        self.rows.0.div_ceil(self.gemm_type.elements())
    }

    fn padded_columns(&self) -> usize {
        self.columns.0.next_multiple_of(self.lanes)
    }

    /// Packs the elements.
    ///
    /// # Safety
    /// `from` is the view's first element, and `to` is aligned and valid for [`floats`](Self::floats) words.
    pub unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        self.each_panel(engine, |matrix, first, place, _| {
            // SAFETY: by the caller's contract; each task writes panels of its own.
            unsafe { self.pack_panel(from, matrix, first, to.at(place.start)) }
        });
    }

    /// Packs `f32` weights, and converts them to `half`.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack), with a destination of half the size.
    pub unsafe fn pack_half(&self, engine: &Engine, from: Address, to: Address, half: HalfFormat) -> Result<()> {
        let each = self.k() * self.width.min(self.padded_columns());
        let staging = PageBuffer::new(each.saturating_mul(engine.threads() * size_of::<f32>()))?;
        self.each_panel(engine, |matrix, first, place, thread| {
            let floats = staging.start().at::<f32>(thread * each);
            // SAFETY: by the caller's contract; each task writes panels of its own, through its thread's part of the
            // staging area.
            unsafe {
                self.pack_panel(from, matrix, first, floats);
                let narrow = std::slice::from_raw_parts_mut(to.at(place.start), place.len());
                half.narrow(std::slice::from_raw_parts(floats, place.len()), narrow);
            }
        });
        Ok(())
    }

    /// Calls `task` for each panel, with its matrix, its first column, its range of packed words, and the thread.
    fn each_panel(&self, engine: &Engine, task: impl Fn(usize, usize, Range<usize>, usize) + Sync) {
        // An empty view may have any number of runs or columns, so they must not be walked.
        let panels = if self.floats() == 0 { 0 } else { self.columns.0.div_ceil(self.width) };
        let k = self.k();
        engine.split(self.matrices.shape().elements() * panels, k * self.width, |range, thread| {
            for (matrix, first) in range.map(|index| (index / panels, index % panels * self.width)) {
                let start = (matrix * self.padded_columns() + first) * k;
                task(matrix, first, start..start + k * self.width.min(self.padded_columns() - first), thread);
            }
        });
    }

    /// Packs the panel of a matrix that starts at column `first`.
    unsafe fn pack_panel(&self, from: Address, matrix: usize, first: usize, panel: *mut f32) {
        let bytes = size_of::<f32>() / if self.rounds { 1 } else { self.gemm_type.elements() };
        let rows = self.run_words();
        let columns = self.width.min(self.columns.0 - first);
        let start = self.matrices.position(matrix);
        let width = columns.next_multiple_of(self.lanes);
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let filled = if width == columns { self.runs.shape().elements() * rows } else { 0 };
            panel.add(filled * width).write_bytes(0, (self.k() - filled) * width);
            for (run, offset) in self.runs.positions().enumerate() {
                let start = from.plus(start.wrapping_add(offset).wrapping_mul(bytes));
                let source =
                    Plane { start, row_stride: self.rows.1, column_stride: self.columns.1 }.from(0, first, bytes);
                let words = Plane::of_rows(panel.add(run * rows * width), width as isize);
                match self.gemm_type {
                    GemmType::F32 => copy_floats(source, words, rows, columns),
                    GemmType::Bf16 if self.rounds => round_pairs(source, words, self.rows.0, columns),
                    GemmType::Bf16 => copy_pairs(source, words, self.rows.0, columns),
                    GemmType::Int16 => interleave::<u16, 2>(source, words, rows, columns),
                    GemmType::Int8 => interleave::<u8, 4>(source, words, rows, columns),
                }
            }
        }
    }
}

/// Copies a part of a panel. Its short pieces lie far apart in the source, which defeats the hardware prefetcher.
unsafe fn copy_floats(from: Plane, to: Plane, rows: usize, columns: usize) {
    const LINE: usize = 16;
    if from.row_stride == 1 && rows <= 16 * LINE {
        for column in columns..2 * columns {
            for row in (0..rows).step_by(LINE) {
                prefetch(from.at(row, column));
            }
        }
    }
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        if from.column_stride != 1 || !columns.is_multiple_of(LINE) {
            return copy_plane(from, to, rows, columns, size_of::<f32>());
        }
        for row in 0..rows {
            for column in (0..columns / LINE).map(|line| line * LINE) {
                prefetch(from.at(row + LINE, column));
                let line = from.at::<f32>(row, column).cast::<[f32; LINE]>().read_unaligned();
                to.at::<f32>(row, column).cast::<[f32; LINE]>().write_unaligned(line);
            }
        }
    }
}

/// Interleaves `rows` rows of `bf16` into words. An odd last row is paired with zeros.
unsafe fn copy_pairs(from: Plane, to: Plane, rows: usize, columns: usize) {
    // SAFETY: the caller's planes hold the rows and their words.
    unsafe {
        interleave::<u16, 2>(from, to, rows / 2, columns);
        if rows % 2 == 1 {
            for column in 0..columns {
                to.at::<[u16; 2]>(rows / 2, column).write([from.at::<u16>(rows - 1, column).read_unaligned(), 0]);
            }
        }
    }
}

/// Like [`copy_pairs`], and rounds `f32` on the way. It goes through a dense block, on which the rounding is vectorised.
unsafe fn round_pairs(from: Plane, to: Plane, rows: usize, columns: usize) {
    const SIDE: usize = 64;
    let mut block = std::mem::MaybeUninit::<[f32; SIDE * SIDE]>::uninit();
    let block = Plane::of_rows(block.as_mut_ptr().cast(), SIDE as isize);
    let round = |row: usize, column: usize| {
        // SAFETY: it is called only for the elements that were copied to the block.
        bf16::from_f32(unsafe { block.at::<f32>(row, column).read() }).to_bits()
    };
    for first in (0..rows).step_by(SIDE) {
        let height = SIDE.min(rows - first);
        // SAFETY: the caller's planes hold the rows and their words, and no panel is wider than the block.
        unsafe {
            copy_floats(from.from(first, 0, size_of::<f32>()), block, height, columns);
            if height % 2 == 1 {
                block.at::<f32>(height, 0).write_bytes(0, columns);
            }
            for row in (0..height).step_by(2) {
                let words = to.at::<u32>((first + row) / 2, 0);
                for column in 0..columns {
                    words.add(column).write(u32::from(round(row, column)) | u32::from(round(row + 1, column)) << 16);
                }
            }
        }
    }
}

/// Interleaves each `N` rows of `T` into one row of words, for `rows` rows of words.
///
/// # Safety
/// Both planes are valid for that many, and do not overlap.
unsafe fn interleave<T: Copy, const N: usize>(from: Plane, to: Plane, rows: usize, columns: usize) {
    let with_stride = |stride: isize| {
        for row in 0..rows {
            let sources: [_; N] = std::array::from_fn(|i| from.at::<T>(N * row + i, 0));
            let words = to.at::<[T; N]>(row, 0);
            for column in 0..columns {
                // SAFETY: the caller upholds this function's contract.
                unsafe {
                    words
                        .add(column)
                        .write_unaligned(sources.map(|source| source.offset(column as isize * stride).read_unaligned()))
                };
            }
        }
    };
    match (from.row_stride, from.column_stride) {
        // SAFETY: by the caller's contract; the source already consists of such words.
        (1, stride) if stride % N as isize == 0 => unsafe {
            copy_plane(Plane { column_stride: stride / N as isize, ..from }, to, rows, columns, size_of::<f32>())
        },
        // A constant stride lets the compiler interleave whole vectors.
        (_, 1) => with_stride(1),
        (_, stride) => with_stride(stride),
    }
}
