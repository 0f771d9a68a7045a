//! Maps: scalar programs, run over blocks of a few hundred elements that stay in the first-level cache.
//!
//! Each instruction is one tight loop over a block, so the cost of interpreting it is shared by all its elements.

mod actions;
mod code;
mod double;
mod grid;
mod lanes;
mod steps;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Instr, Program};

pub(crate) use self::code::MapProgram;
pub(crate) use self::grid::Grid;
use crate::copy::copy_plane;
use crate::launch::{Binder, Frame, Launch, View, Workspace};

/// The most elements in a block.
const BLOCK: usize = 512;

/// The most elements in a task. They are a rectangle, so that a transposition reads and writes whole cache lines.
pub(crate) const PATCH: usize = 8 * BLOCK;

pub(crate) struct Map {
    /// `None` for a plain copy.
    code: Option<MapProgram>,
    grid: Grid,
    /// The rows and columns of a patch.
    patch: (usize, usize),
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
        let code = (!is_copy(&binder.kernel.program)).then(|| MapProgram::new(binder, workspace)).transpose()?;
        let iterations = binder.sizes.size(&binder.kernel.program.loop_iterations())?;
        let map = Self::new(code, views, binder.kernel.program.instrs().len().saturating_mul(iterations.max(1)));
        if iterations == 0 {
            return Ok(map);
        }
        // Loops make a single block worth a task, and want all their registers in the first-level cache.
        let columns = map.patch.1.min(BLOCK / 2);
        Ok(Self { patch: (BLOCK / 2 / columns, columns), ..map })
    }

    /// Copies between two views of one shape.
    pub(crate) fn copy(from: View, to: View) -> Self {
        Self::new(None, vec![to, from], 1)
    }

    fn new(code: Option<MapProgram>, views: Vec<View>, work: usize) -> Self {
        let grid = Grid::for_map(views);
        let columns = grid.columns.clamp(1, if grid.transposes() { 32 } else { PATCH });
        Self { code, patch: (PATCH / columns, columns), grid, work }
    }

    pub(crate) fn apply(&self, frame: &Frame<'_>) {
        let grid = &self.grid;
        let (height, width) = self.patch;
        let patches_down = grid.rows.div_ceil(height);
        let patches_across = grid.columns.div_ceil(width);
        let work = self.work.saturating_mul(height.min(grid.rows) * width);
        frame.split(grid.planes * patches_down * patches_across, work, |patches, thread| {
            for patch in patches {
                let row = patch / patches_across % patches_down * height;
                let column = patch % patches_across * width;
                let rows = height.min(grid.rows - row);
                let columns = width.min(grid.columns - column);
                let planes = grid.planes_at(frame, patch / patches_across / patches_down, row, column);
                // SAFETY: the patch lies in every view, and no other patch writes its elements.
                unsafe {
                    match &self.code {
                        Some(code) => code.run(frame, thread, &planes, rows, columns),
                        None => copy_plane(planes[1], planes[0], rows, columns, grid.width(0)),
                    }
                }
            }
        });
    }
}

/// Whether a program only passes its one operand on.
pub(crate) fn is_copy(program: &Program) -> bool {
    program.outputs().len() == 1 && program.instrs().map(|(instr, _)| instr).eq([&Instr::Operand(0)])
}

impl Launch for Map {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        self.apply(frame);
        Ok(())
    }
}
