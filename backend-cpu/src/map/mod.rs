//! Maps: elementwise scalar programs, and the block interpreter that runs them.
//!
//! A program runs over blocks of a few hundred elements that stay in the L1 cache. Each instruction is one tight loop
//! over a block, so the cost of interpreting it is shared by all its elements. The simpler programs take the faster
//! [register interpreter](crate::chain).

mod actions;
mod block_ops;
mod grid;
mod lanes;
mod math_f64;
mod program;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::copy::copy_plane;
use ferrule_runtime::Result;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

pub(crate) use self::grid::Grid;
use self::lanes::BLOCK;
pub(crate) use self::program::MapProgram;
use crate::binder::Binder;
use crate::frame::{Frame, Launch};
use crate::program::is_copy;
use crate::view::View;

/// The most elements in a patch, the unit of work. It is a rectangle, so that a transpose reads and writes whole cache
/// lines.
pub(crate) const PATCH: usize = 8 * BLOCK;

pub(crate) struct Map {
    /// `None` for a plain copy.
    program: Option<MapProgram>,
    grid: Grid,
    /// The rows and columns of a patch.
    patch: (usize, usize),
    /// The cost of one element.
    work: usize,
}

impl Map {
    /// The kernel's program, writing to the kernel's outputs.
    pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Self> {
        Self::bind_to(binder, binder.outputs()?, workspace)
    }

    /// The kernel's program, writing to `outputs`.
    pub(crate) fn bind_to(binder: Binder<'_>, outputs: Vec<View>, workspace: &mut Workspace) -> Result<Self> {
        let views = MapProgram::views(binder, outputs)?;
        let is_plain_copy = is_copy(&binder.kernel.program) && views[0].dtype == views[1].dtype;
        let program = if is_plain_copy { None } else { Some(MapProgram::new(binder, workspace)?) };
        let iterations = binder.sizes.size(&binder.kernel.program.loop_iterations())?;
        let map = Self::new(program, views, binder.kernel.program.instrs().len().saturating_mul(iterations.max(1)));
        if iterations == 0 {
            return Ok(map);
        }
        // Loops make a single block worth a task, and need all their registers in the L1 cache.
        let columns = map.patch.1.min(BLOCK / 2);
        Ok(Self { patch: (BLOCK / 2 / columns, columns), ..map })
    }

    /// Copies between two views of one shape.
    pub(crate) fn copy(from: View, to: View) -> Self {
        Self::new(None, vec![to, from], 1)
    }

    fn new(program: Option<MapProgram>, views: Vec<View>, work: usize) -> Self {
        let grid = Grid::for_map(if program.is_none() { widened(views) } else { views });
        let height = match program {
            _ if !grid.transposes() => 1,
            Some(_) => 128,
            None => 16,
        };
        let columns = grid.columns.clamp(1, PATCH / grid.rows.clamp(1, height));
        Self { program, patch: (PATCH / columns, columns), grid, work }
    }

    pub(crate) fn apply(&self, frame: &Frame<'_>) {
        let grid = &self.grid;
        if self.program.is_none() && grid.rows * grid.columns <= BLOCK {
            return frame.context.split(grid.planes, grid.rows * grid.columns + 16, |planes, _| {
                for (to, from) in grid.planes_in(frame, 0, planes.clone()).zip(grid.planes_in(frame, 1, planes)) {
                    // SAFETY: both planes lie in their views, and no other task writes this one.
                    unsafe { copy_plane(from, to, grid.rows, grid.columns, grid.width(0)) };
                }
            });
        }
        let (height, width) = self.patch;
        let patches_down = grid.rows.div_ceil(height);
        let patches_across = grid.columns.div_ceil(width);
        let work = self.work.saturating_mul(height.min(grid.rows) * width);
        frame.context.split(grid.planes * patches_down * patches_across, work, |patches, thread| {
            for patch in patches {
                let row = patch / patches_across % patches_down * height;
                let column = patch % patches_across * width;
                let rows = height.min(grid.rows - row);
                let columns = width.min(grid.columns - column);
                let planes = grid.planes_at(frame, patch / patches_across / patches_down, row, column);
                // SAFETY: the patch lies in every view, and no other patch writes its elements.
                unsafe {
                    match &self.program {
                        Some(program) => program.run(frame, thread, &planes, rows, columns),
                        None => copy_plane(planes[1], planes[0], rows, columns, grid.width(0)),
                    }
                }
            }
        });
    }
}

/// The views of a copy, with a short run that is contiguous in both, such as a complex number, as one wider element.
fn widened(views: Vec<View>) -> Vec<View> {
    let shape = views[0].layout.shape();
    let is_run = |axis: &usize| shape[*axis] > 1 && views.iter().all(|view| view.layout.strides()[*axis] == 1);
    let Some(run) = (0..shape.rank()).find(is_run) else { return views };
    let len = shape[run];
    let wide =
        [DType::U16, DType::U32, DType::U64].into_iter().find(|wide| wide.bytes() == len * views[0].dtype.bytes());
    let widen = |view: &View| {
        let others = view.layout.axes().enumerate().filter(|&(axis, (size, _))| axis != run && size != 1);
        let others = others.map(|(_, axis)| axis);
        let offset = view.layout.offset();
        let is_whole = offset.is_multiple_of(len) && others.clone().all(|(_, stride)| stride % len as isize == 0);
        let layout = Layout::new(others.map(|(size, stride)| (size, stride / len as isize)), offset / len);
        Some(View { place: view.place, dtype: wide.filter(|_| is_whole)?, layout })
    };
    views.iter().map(widen).collect::<Option<_>>().unwrap_or(views)
}

impl Launch for Map {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        self.apply(frame);
        Ok(())
    }
}
