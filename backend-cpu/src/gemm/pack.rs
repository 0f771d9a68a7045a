//! The packed form of right-hand matrices.
//!
//! A matrix is cut into panels of columns. Each panel holds its rows one after the other, so a tile reads it as one
//! stream. The last panel is only as wide as it needs to be, padded with zeros to whole vectors.

use ferrule_runtime::tensor_core::Layout;

use super::Words;
use super::tile::Tiles;
use crate::SimdLevel;
use crate::copy::copy_plane;
use crate::launch::Engine;
use crate::memory::{Address, Plane};

/// How to pack a stack of strided matrices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Panels {
    /// Where each matrix starts.
    matrices: Layout,
    /// Where each run of evenly spaced rows starts in a matrix, as a difference from its start.
    runs: Layout,
    /// The number and the stride of the rows in a run, and of the columns.
    rows: (usize, isize),
    columns: (usize, isize),
    width: usize,
    lanes: usize,
    words: Words,
}

impl Panels {
    /// Packs for a [`Gemm`](super::Gemm) a view whose first `stacked` axes count matrices, whose last counts
    /// columns, and whose others count rows. For pairs, the last of those has an even size.
    pub(crate) fn new(view: &Layout, stacked: usize, words: Words, level: SimdLevel) -> Self {
        let tiles = Tiles::new(level, words);
        let mut axes = view.axes();
        let columns = axes.next_back().unwrap_or((1, 0));
        let mut depth = [Layout::new(axes.clone().skip(stacked), 0)];
        Layout::coalesce(&mut depth);
        let mut depth = depth[0].axes();
        let rows = depth.next_back().unwrap_or((1, 0));
        let matrices = Layout::new(axes.take(stacked), 0);
        Self { matrices, runs: Layout::new(depth, 0), rows, columns, width: tiles.width(), lanes: tiles.lanes, words }
    }

    /// The same with each matrix as one panel.
    pub(crate) fn uncut(self) -> Self {
        Self { width: self.padded_columns().max(1), ..self }
    }

    pub(crate) fn floats(&self) -> usize {
        self.matrices.shape().elements().saturating_mul(self.depth()).saturating_mul(self.padded_columns())
    }

    fn depth(&self) -> usize {
        self.runs.shape().elements() * self.rows.0 / self.words.elements()
    }

    fn padded_columns(&self) -> usize {
        self.columns.0.next_multiple_of(self.lanes)
    }

    /// # Safety
    /// `from` is the view's first element, and `to` has room for [`floats`](Self::floats).
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let (panels, depth) = (self.columns.0.div_ceil(self.width), self.depth());
        let bytes = size_of::<f32>() / self.words.elements();
        engine.split(self.matrices.shape().elements() * panels, depth * self.width, |range, _| {
            for (matrix, first) in range.map(|index| (index / panels, index % panels * self.width)) {
                let columns = self.width.min(self.columns.0 - first);
                let width = columns.next_multiple_of(self.lanes);
                let panel = to.at::<f32>((matrix * self.padded_columns() + first) * depth);
                let start = self.matrices.position(matrix);
                // SAFETY: the caller's; each task writes panels of its own.
                unsafe {
                    if width != columns {
                        panel.write_bytes(0, depth * width);
                    }
                    for (run, offset) in self.runs.positions().enumerate() {
                        let start = from.plus(start.wrapping_add(offset).wrapping_mul(bytes));
                        let source = Plane { start, row_stride: self.rows.1, column_stride: self.columns.1 };
                        let rows = self.rows.0 / self.words.elements();
                        self.copy_run(
                            source.from(0, first, bytes),
                            panel.add(run * rows * width),
                            rows,
                            columns,
                            width,
                        );
                    }
                }
            }
        });
    }

    /// Fills `rows` rows of words, which are `width` apart.
    unsafe fn copy_run(&self, from: Plane, to: *mut f32, rows: usize, columns: usize, width: usize) {
        let words = Plane::of_rows(to, width as isize);
        // SAFETY: the caller's.
        unsafe {
            match self.words {
                Words::Floats => copy_plane(from, words, rows, columns, size_of::<f32>()),
                Words::Pairs if from.row_stride == 1 && from.column_stride % 2 == 0 => {
                    let pairs = Plane { column_stride: from.column_stride / 2, ..from };
                    copy_plane(pairs, words, rows, columns, size_of::<f32>());
                }
                // A constant stride lets the compiler interleave whole vectors.
                Words::Pairs if from.column_stride == 1 => pair_rows(from, 1, words, rows, columns),
                Words::Pairs => pair_rows(from, from.column_stride, words, rows, columns),
            }
        }
    }
}

/// Interleaves each two rows of `i16`, whose elements are `stride` apart, into one of `rows` rows of words.
///
/// # Safety
/// Both planes are valid for that many, and do not overlap.
#[inline(always)]
unsafe fn pair_rows(from: Plane, stride: isize, to: Plane, rows: usize, columns: usize) {
    for row in 0..rows {
        // SAFETY: the caller's.
        unsafe {
            let (sources, words) = ([0, 1].map(|half| from.at::<i16>(2 * row + half, 0)), to.at::<[i16; 2]>(row, 0));
            for column in 0..columns {
                let pair = sources.map(|source| source.offset(column as isize * stride).read_unaligned());
                words.add(column).write_unaligned(pair);
            }
        }
    }
}
