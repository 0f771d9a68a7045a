//! A map fused into a sum, so that the map's results are never stored.
//!
//! Each thread takes an equal run of the map's patches, computes one at a time in its cache, and adds it to partial
//! sums of its own in `f64`. Those are added in the order of the runs, so the result does not depend on timing.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::memory::Plane;
use ferrule_cpu_kernels::rows;
use ferrule_cpu_kernels::simd::{KernelFn, Simd, SimdKernel};
use ferrule_runtime::Result;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::{Layout, split_range};

use crate::binder::Binder;
use crate::frame::{Frame, Launch};
use crate::map::{Grid, MapProgram, PATCH};
use crate::view::{Place, View};

/// With fewer terms in a sum, the totals would be about as large as the map.
const MIN_TERMS: usize = 32;

struct FusedSum {
    program: MapProgram,
    /// The first view only sets the order of the walk. The last one gives each element's place among the totals.
    grid: Grid,
    /// The rows and columns of a patch.
    patch: (usize, usize),
    staging: usize,
    runs: usize,
    /// `[runs, results]`.
    totals: View,
    output: View,
    factor: f64,
    add: KernelFn<Patch>,
}

/// The launch for a sum or a mean of `F32` with a prologue, if fusing it pays.
pub(super) fn bind(binder: Binder<'_>, is_mean: bool, workspace: &mut Workspace) -> Result<Option<Box<dyn Launch>>> {
    let output = binder.output()?;
    let shape = binder.sizes.shape(&binder.kernel.shape)?;
    let results = output.layout.shape().elements();
    let terms = shape.elements() / results;
    if output.dtype != DType::F32 || terms < MIN_TERMS {
        return Ok(None);
    }
    let mut views = MapProgram::views(binder, Vec::new())?;
    let unbroadcast = views.iter().find(|view| view.has_no_broadcast());
    let order = unbroadcast.map_or_else(|| Layout::dense(&shape), |view| view.layout.clone());
    let positions = |layout| View { place: Place::Position, dtype: DType::F32, layout };
    views.insert(0, positions(order));
    views.push(positions(Layout::dense(output.layout.shape()).broadcast(&shape)));

    let grid = Grid::for_map(views);
    let columns = grid.columns.clamp(1, if grid.transposes() { 64 } else { PATCH });
    let runs = binder.engine.threads().min(shape.elements().div_ceil(4 * PATCH)).min(terms / MIN_TERMS);
    Ok(Some(Box::new(FusedSum {
        program: MapProgram::new(binder, workspace)?,
        grid,
        patch: (PATCH / columns, columns),
        staging: workspace.local(PATCH * size_of::<f32>()),
        runs,
        totals: View::in_workspace(workspace, DType::F64, &[runs, results]),
        output,
        factor: if is_mean { 1.0 / terms as f64 } else { 1.0 },
        add: binder.engine.level().dispatch::<Patch>(),
    })))
}

impl Launch for FusedSum {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let grid = &self.grid;
        let (height, width) = self.patch;
        let results = self.totals.layout.shape()[1];
        let patches_down = grid.rows.div_ceil(height);
        let patches_across = grid.columns.div_ceil(width);
        let totals = frame.start(&self.totals);
        frame.context.run(self.runs, |run, thread| {
            let own = totals.at::<f64>(run * results);
            let terms = frame.context.local(thread, self.staging).at::<f32>(0);
            // SAFETY: these totals are this run's own.
            unsafe { own.write_bytes(0, results) };
            for patch in split_range(grid.planes * patches_down * patches_across, self.runs, run) {
                if frame.context.poller.should_stop(patch, 8 * PATCH) {
                    return;
                }
                let row = patch / patches_across % patches_down * height;
                let column = patch % patches_across * width;
                let rows = height.min(grid.rows - row);
                let columns = width.min(grid.columns - column);
                let mut planes = grid.planes_at(frame, patch / patches_across / patches_down, row, column);
                let places = planes[planes.len() - 1];
                planes[0] = Plane::of_rows(terms, columns as isize);
                // SAFETY: the patch lies in every view and fits the staging area, and its places are among the totals.
                unsafe {
                    self.program.run(frame, thread, &planes, rows, columns);
                    (self.add)(&Patch { terms, rows, columns, totals: own, places });
                }
            }
        });
        let output = frame.base(self.output.place);
        for (result, position) in self.output.layout.positions().enumerate() {
            // SAFETY: every run has written its totals, and it is an element of the output.
            unsafe {
                let total: f64 = (0..self.runs).map(|run| totals.at::<f64>(run * results + result).read()).sum();
                output.at::<f32>(position).write((total * self.factor) as f32);
            }
        }
        Ok(())
    }
}

/// Adds dense terms to their totals.
struct Patch {
    terms: *const f32,
    rows: usize,
    columns: usize,
    totals: *mut f64,
    /// A plane without memory, whose positions are those among the totals.
    places: Plane,
}

impl SimdKernel for Patch {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { terms, rows, columns, totals, places }: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let total = |row: usize, column: usize| totals.add(places.at::<u8>(row, column).addr());
            match (places.row_stride, places.column_stride) {
                (_, 0) => {
                    for row in 0..rows {
                        *total(row, 0) += rows::sum::<S>(
                            terms.add(row * columns),
                            columns,
                            0.0,
                            #[inline(always)]
                            |x, _| x,
                        );
                    }
                }
                (0, _) if rows > 1 => {
                    for first in (0..columns.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                        let mut sum = S::splat(0.0);
                        for row in 0..rows {
                            sum = sum + S::load_up_to(terms.add(row * columns + first), columns - first);
                        }
                        for (column, lane) in (first..columns).zip(&sum.lanes()[..S::LANES]) {
                            *total(0, column) += f64::from(*lane);
                        }
                    }
                }
                _ => {
                    for row in 0..rows {
                        for column in 0..columns {
                            *total(row, column) += f64::from(terms.add(row * columns + column).read());
                        }
                    }
                }
            }
        }
    }
}
