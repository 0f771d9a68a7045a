//! Views of one shape, seen as a stack of planes of rows and columns.

use std::ops::Range;

use ferrule_cpu_kernels::memory::Plane;
use ferrule_runtime::tensor_core::Layout;
use smallvec::SmallVec;

use super::lanes::BLOCK;
use crate::frame::Frame;
use crate::view::{Place, View};

const MIN_TRANSPOSED: usize = 4;

pub(crate) struct Grid {
    pub(crate) planes: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    views: Vec<GridView>,
}

/// One view of a grid.
struct GridView {
    place: Place,
    /// The bytes in an element.
    width: usize,
    /// Where each plane starts.
    starts: Layout,
    row_stride: isize,
    column_stride: isize,
}

impl Grid {
    /// The grid that is fastest to walk, for work whose order does not matter. Its columns are the first view's
    /// innermost axis. If another view is transposed against that, the rows are its innermost axis. Otherwise, if a
    /// plane would not fill a block, the rows are the longest axis.
    pub(crate) fn for_map(views: Vec<View>) -> Self {
        let mut order: Vec<usize> = (0..views[0].layout.shape().rank()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(views[0].layout.strides()[axis].unsigned_abs()));
        let mut layouts: Vec<Layout> = views.iter().map(|view| view.layout.permute(&order)).collect();
        Layout::coalesce(&mut layouts);

        let mut order: Vec<usize> = (0..layouts[0].shape().rank()).collect();
        let transposed = layouts.iter().find(|layout| layout.strides().last().is_some_and(|step| step.abs() > 1));
        if let Some(axis) = transposed.and_then(|layout| layout.strides().iter().position(|step| step.abs() == 1)) {
            let before_last = order.len() - 1;
            // A transpose needs more than a few columns, so such an axis goes before the other two.
            if axis + 1 < before_last && layouts[0].shape()[before_last] < MIN_TRANSPOSED {
                order.swap(before_last - 1, before_last);
            }
            order[axis..before_last].rotate_left(1);
        } else if let [outer @ .., rows, columns] = &layouts[0].shape()[..]
            && rows * columns < BLOCK
            && let Some(axis) = (0..outer.len()).max_by_key(|&axis| outer[axis]).filter(|&axis| outer[axis] > *rows)
        {
            order[axis..=outer.len()].rotate_left(1);
        }
        Self::new(&views, layouts.iter().map(|layout| layout.permute(&order)))
    }

    /// The grid whose columns are the last axis, and whose rows keep the row-major order of the others.
    pub(crate) fn in_order(views: Vec<View>) -> Self {
        let last = views[0].layout.shape().rank() - 1;
        let mut leading: Vec<Layout> =
            views.iter().map(|view| Layout::new(view.layout.axes().take(last), view.layout.offset())).collect();
        Layout::coalesce(&mut leading);
        let with_columns = |(leading, view): (&Layout, &View)| {
            Layout::new(leading.axes().chain(view.layout.axes().skip(last)), leading.offset())
        };
        Self::new(&views, leading.iter().zip(&views).map(with_columns))
    }

    fn new(views: &[View], layouts: impl Iterator<Item = Layout>) -> Self {
        let mut grid = Self { planes: 1, rows: 1, columns: 1, views: Vec::new() };
        for (view, layout) in views.iter().zip(layouts) {
            let mut axes = layout.axes();
            let (columns, column_stride) = axes.next_back().unwrap_or((1, 1));
            let (rows, row_stride) = axes.next_back().unwrap_or((1, 0));
            let starts = Layout::new(axes, layout.offset());
            grid.planes = starts.shape().elements();
            grid.rows = rows;
            grid.columns = columns;
            let width = if view.place == Place::Position { 1 } else { view.dtype.bytes() };
            grid.views.push(GridView { place: view.place, width, starts, row_stride, column_stride });
        }
        grid
    }

    /// Whether some view has its rows closer together than its columns.
    pub(crate) fn transposes(&self) -> bool {
        self.views.iter().any(|view| view.row_stride != 0 && view.row_stride.abs() < view.column_stride.abs())
    }

    /// Cuts rows that count through all planes into those of each plane.
    pub(crate) fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let of_plane = move |plane: usize| {
            let first = plane * self.rows;
            (plane, rows.start.max(first) - first..self.rows.min(rows.end - first))
        };
        (rows.start / self.rows..rows.end.div_ceil(self.rows)).map(of_plane)
    }

    /// The bytes in an element of a view.
    pub(crate) fn width(&self, view: usize) -> usize {
        self.views[view].width
    }

    /// Whether a view's columns follow each other.
    pub(crate) fn has_adjacent_columns(&self, view: usize) -> bool {
        self.views[view].column_stride == 1 || self.columns == 1
    }

    /// One view's plane, starting at the given element.
    #[inline]
    pub(crate) fn plane_at(&self, frame: &Frame<'_>, view: usize, plane: usize, row: usize, column: usize) -> Plane {
        let GridView { place, width, ref starts, row_stride, column_stride } = self.views[view];
        let start = frame.base(place).plus(starts.position(plane) * width);
        Plane { start, row_stride, column_stride }.from(row, column, width)
    }

    /// Some of one view's planes, in order.
    pub(crate) fn planes_in(
        &self,
        frame: &Frame<'_>,
        view: usize,
        planes: Range<usize>,
    ) -> impl Iterator<Item = Plane> {
        let GridView { place, width, ref starts, row_stride, column_stride } = self.views[view];
        let base = frame.base(place);
        let positions = starts.positions_from(planes.start).take(planes.len());
        positions.map(move |position| Plane { start: base.plus(position * width), row_stride, column_stride })
    }

    /// Each view's plane, starting at the given element.
    pub(crate) fn planes_at(
        &self,
        frame: &Frame<'_>,
        plane: usize,
        row: usize,
        column: usize,
    ) -> SmallVec<[Plane; 12]> {
        (0..self.views.len()).map(|view| self.plane_at(frame, view, plane, row, column)).collect()
    }
}
