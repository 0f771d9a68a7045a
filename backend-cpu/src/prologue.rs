//! A kernel's prologue: the map that computes the left-hand operand of a GEMM, or the input of a convolution.

use std::ops::Range;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::epilogue::RawPrologue;
use ferrule_runtime::Result;

use crate::binder::Binder;
use crate::frame::Frame;
use crate::map::{Grid, Map, MapProgram};
use crate::view::View;

pub(crate) enum ProgramPrologue {
    None,
    /// It runs before the kernel.
    Whole(Box<Map>),
    /// Each task computes its own rows, and finds them in its cache.
    ByRows(Box<RowMap>),
}

pub(crate) struct RowMap {
    grid: Grid,
    program: MapProgram,
}

/// A prologue that runs by rows, with the memory of one run.
pub(crate) struct FramePrologue<'a> {
    map: &'a RowMap,
    frame: &'a Frame<'a>,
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
            // Each plane has a start-up cost, which a few rows do not pay for.
            if !grid.transposes() && grid.columns > 0 && (grid.planes == 1 || grid.rows >= 16) {
                return Ok(Self::ByRows(Box::new(RowMap { grid, program: MapProgram::new(binder, workspace)? })));
            }
        }
        Ok(Self::Whole(Box::new(Map::bind(binder, workspace)?)))
    }

    /// Runs a whole prologue now. One that runs by rows is returned, for the kernel's tasks to call.
    pub(crate) fn begin<'a>(&'a self, frame: &'a Frame<'a>) -> Option<FramePrologue<'a>> {
        match self {
            Self::None => None,
            Self::Whole(map) => {
                map.apply(frame);
                None
            }
            Self::ByRows(map) => Some(FramePrologue { map, frame }),
        }
    }
}

impl RawPrologue for FramePrologue<'_> {
    unsafe fn produce(&self, thread: usize, rows: Range<usize>) {
        let RowMap { grid, program } = self.map;
        for (plane, rows) in grid.runs(rows) {
            let planes = grid.planes_at(self.frame, plane, rows.start, 0);
            // SAFETY: by the caller's contract; these rows lie in one plane.
            unsafe { program.run(self.frame, thread, &planes, rows.len(), grid.columns) };
        }
    }
}
