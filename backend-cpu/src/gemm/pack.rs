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
                Words::Pairs => (0..2).for_each(|half| {
                    let from = Plane { row_stride: 2 * from.row_stride, ..from.from(half, 0, size_of::<i16>()) };
                    let start = words.start.plus(half * size_of::<i16>());
                    let to = Plane { start, row_stride: 2 * words.row_stride, column_stride: 2 };
                    copy_plane(from, to, rows, columns, size_of::<i16>());
                }),
            }
        }
    }
}
