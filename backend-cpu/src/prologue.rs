//! The map that makes a product's left-hand side.

use std::ops::Range;

use ferrule_runtime::Result;

use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::map::{Grid, Map, MapProgram};

pub(crate) enum ProgramPrologue {
    None,
    /// It runs before the product.
    Whole(Box<Map>),
    /// Each task makes its own rows, and finds them in its cache.
    ByRows(Box<(Grid, MapProgram)>),
}

impl ProgramPrologue {
    /// `row` is the length of the left-hand rows, if each is read by one task only.
    pub(crate) fn bind(binder: Binder<'_>, row: Option<usize>, workspace: &mut Workspace) -> Result<Self> {
        let Some(binder) = binder.prologue() else { return Ok(Self::None) };
        let views = MapProgram::views(binder, binder.outputs()?)?;
        let output = &views[0].layout;
        let mut order: Vec<_> = (0..output.shape().rank()).collect();
        order.sort_by_key(|&axis| (output.shape()[axis] > 1, std::cmp::Reverse(output.strides()[axis])));
        if order.last().is_some_and(|&axis| Some(output.shape()[axis]) == row) {
            let in_memory = |view: &View| view.with_layout(view.layout.permute(&order));
            let grid = Grid::in_order(views.iter().map(in_memory).collect());
            // Each plane costs a start, which a few rows do not pay for.
            if !grid.transposes() && grid.columns > 0 && (grid.planes == 1 || grid.rows >= 16) {
                return Ok(Self::ByRows(Box::new((grid, MapProgram::new(binder, workspace)?))));
            }
        }
        Ok(Self::Whole(Box::new(Map::bind(binder, workspace)?)))
    }

    /// `launch`, with the whole prologue before it.
    pub(crate) fn before(
        launch: Box<dyn Launch>,
        binder: Binder<'_>,
        workspace: &mut Workspace,
    ) -> Result<Box<dyn Launch>> {
        let prologue = Self::bind(binder, None, workspace)?;
        Ok(crate::kernels::launch(move |frame| {
            prologue.begin(frame);
            launch.run(frame)
        }))
    }

    /// Call it before the tasks.
    pub(crate) fn begin(&self, frame: &Frame<'_>) {
        if let Self::Whole(map) = self {
            map.apply(frame);
        }
    }

    /// Call it in each task, before it reads `rows`.
    ///
    /// # Safety
    /// The rows exist, and no other task uses them.
    pub(crate) unsafe fn make(&self, frame: &Frame<'_>, thread: usize, rows: Range<usize>) {
        let Self::ByRows(job) = self else { return };
        let (grid, code) = &**job;
        for (plane, rows) in grid.runs(rows) {
            // SAFETY: by the caller's contract; these rows lie in one plane.
            unsafe { code.run(frame, thread, &grid.planes_at(frame, plane, rows.start, 0), rows.len(), grid.columns) };
        }
    }
}
