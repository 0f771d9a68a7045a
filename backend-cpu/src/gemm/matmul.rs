//! `MatMul` of `f32`, and of `i16` or bytes to `i32`.

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Instr};
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;

use super::pack::PanelPacking;
use super::tasks::{MAX_ROWS, TaskGrid, TaskOutput};
use super::{Blocking, Gemm, GemmType, PackedRhs, Segment};
use crate::SimdLevel;
use crate::epilogue::ProgramEpilogue;
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::map::Map;
use crate::prologue::ProgramPrologue;
use crate::weights::PackedInput;

struct MatMul {
    prologue: ProgramPrologue,
    /// Makes the left-hand rows adjacent elements, where they are not.
    gather_left: Option<Map>,
    /// The start of each left-hand row, over all products.
    left: View,
    right: PackedInput,
    /// Where a thread widens a slab of weights that are stored in 16 bits.
    scratch: usize,
    /// Which packed matrix each product takes.
    matrices: Layout,
    /// The rows of one product. Neighbours in a batch that share their right-hand matrix count as one.
    rows: usize,
    gemm: Gemm,
    tasks: TaskGrid,
    epilogue: ProgramEpilogue,
}

/// Whether this is the kernel for a `MatMul`.
pub(crate) fn runs(kernel: &Kernel) -> bool {
    let produced = kernel.program.instrs().find(|(instr, _)| **instr == Instr::Produced).map(|(_, dtype)| dtype);
    matches!((kernel.inputs[0].dtype, produced), (DType::F32, _) | (DType::I16 | DType::U8, Some(DType::I32)))
}

/// The view with one index on each batch axis along which it only repeats.
fn distinct(view: &Layout) -> Layout {
    let batch = view.shape().rank() - 2;
    let axes = view
        .axes()
        .enumerate()
        .map(|(axis, (size, stride))| (if axis < batch && stride == 0 { 1 } else { size }, stride));
    Layout::new(axes, view.offset())
}

/// A stack of matrices whose columns follow each other, and the copy that makes it, if `view` is not one already.
pub(crate) fn with_adjacent_columns(view: View, workspace: &mut Workspace) -> (View, Option<Map>) {
    if view.layout.axes().next_back().is_none_or(|(columns, stride)| columns <= 1 || stride == 1) {
        return (view, None);
    }
    let source = view.with_layout(distinct(&view.layout));
    let dense = workspace.tensor(view.dtype, source.layout.shape());
    (dense.with_layout(dense.layout.broadcast(view.layout.shape())), Some(Map::copy(source, dense)))
}

/// The packing of a right-hand operand.
pub(crate) fn panels(right: &Layout, gemm_type: GemmType, level: SimdLevel) -> PanelPacking {
    PanelPacking::new(&distinct(right), right.shape().rank() - 2, gemm_type, level)
}

/// Which packed matrix each matrix of a right-hand operand is.
pub(super) fn packed_positions(right: &Layout) -> Layout {
    let batch = right.shape().rank() - 2;
    Layout::dense(&distinct(right).shape()[..batch]).broadcast(&right.shape()[..batch])
}

pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let (left, gather_left) = with_adjacent_columns(binder.input(0)?, workspace);
    let right = binder.input(1)?;
    let shape = left.layout.shape().clone();
    let level = binder.engine.level;
    let last = shape.rank() - 1;
    let mut starts = [left.layout.permute(&(0..last).collect::<Vec<_>>())];
    Layout::coalesce(&mut starts);

    let matrices = packed_positions(&right.layout);
    let separate = matrices.strides().iter().rposition(|&stride| stride != 0).map_or(0, |axis| axis + 1);
    let matrices = matrices.permute(&(0..separate).collect::<Vec<_>>());
    let rows = shape[separate..last].iter().product();

    let gemm_type = GemmType::of(left.dtype);
    let gemm = Gemm::new(
        level,
        gemm_type,
        [Segment { start: 0, len: shape[last] / gemm_type.elements() }],
        right.layout.shape()[last],
        Blocking::choose(binder),
    )?;
    let tasks = TaskGrid::new(&gemm, matrices.shape().elements(), rows, binder.engine.pool.threads());
    let epilogue =
        ProgramEpilogue::bind(binder, &(0..=last).collect::<Vec<_>>(), (1, tasks.block_elements(&gemm)), workspace)?;
    let right = PackedInput::bind(binder, 1, workspace)?;
    let prologue = ProgramPrologue::bind(binder, tasks.have_disjoint_rows().then_some(shape[last]), workspace)?;
    let [starts] = starts;
    Ok(Box::new(MatMul {
        prologue,
        gather_left,
        left: left.with_layout(starts),
        right,
        scratch: workspace.local(gemm.k_block_floats() * size_of::<f32>()),
        matrices,
        rows,
        gemm,
        tasks,
        epilogue,
    }))
}

impl Launch for MatMul {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        self.prologue.begin(frame);
        self.gather_left.iter().for_each(|copy| copy.apply(frame));
        let left = frame.base(self.left.place);
        let right = self.right.get(frame);
        let (run, stride) = self.left.layout.axes().next_back().unwrap_or((1, 0));
        let bytes = self.left.dtype.bytes();
        let half = self.right.half(frame);
        frame.run(self.tasks.count(), |index, thread| {
            let task = self.tasks.get(index);
            let first = task.matrix * self.rows;
            let mut rows = [std::ptr::null::<f32>(); MAX_ROWS];
            let mut start = std::ptr::null::<f32>();
            let mut left_in_run = 0;
            for (slot, row) in rows.iter_mut().zip(first + task.rows.start..first + task.rows.end) {
                if left_in_run == 0 {
                    (start, left_in_run) = (left.plus(self.left.layout.position(row) * bytes).at(0), run - row % run);
                }
                (*slot, start, left_in_run) =
                    (start, start.wrapping_byte_offset(stride * bytes as isize), left_in_run - 1);
            }
            let half = half.map(|half| (half, frame.local(thread, self.scratch).at(0)));
            let all = PackedRhs { start: right.at(0), half, next: None };
            let matrix =
                PackedRhs { start: all.at(self.matrices.position(task.matrix) * self.gemm.matrix_floats()), ..all };
            let rows = &rows[..task.rows.len()];
            let task_output = TaskOutput { frame, thread, epilogue: &self.epilogue, origin: (first, 0) };
            // SAFETY: the rows are those of a checked operand, and the matrix was packed for this product.
            unsafe {
                self.prologue.make(frame, thread, first + task.rows.start..first + task.rows.end);
                task.run(&self.gemm, task_output, |panels, target| self.gemm.multiply(rows, matrix, panels, target))
            };
        });
        Ok(())
    }
}
