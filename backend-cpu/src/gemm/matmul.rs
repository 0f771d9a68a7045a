//! `MatMul` of `f32`, and of `i16` or bytes to `i32`.

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Instr};
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;

use super::pack::Panels;
use super::tasks::{MOST_ROWS, Sink, Tasks};
use super::{Blocking, Gemm, Matrix, Segment, Words};
use crate::SimdLevel;
use crate::epilogue::Epilogue;
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::map::Map;
use crate::prologue::Prologue;
use crate::weights::Packed;

struct MatMul {
    prologue: Prologue,
    /// Makes the left-hand rows adjacent elements, where they are not.
    gather_left: Option<Map>,
    /// The start of each left-hand row, over all products.
    left: View,
    right: Packed,
    /// Where a thread widens a slab of weights that are stored in 16 bits.
    room: usize,
    /// Which packed matrix each product takes.
    matrices: Layout,
    /// The rows of one product. Neighbours in a batch that share their right-hand matrix count as one.
    rows: usize,
    gemm: Gemm,
    tasks: Tasks,
    epilogue: Epilogue,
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
pub(crate) fn panels(right: &Layout, words: Words, level: SimdLevel) -> Panels {
    Panels::new(&distinct(right), right.shape().rank() - 2, words, level)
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

    let words = Words::of(left.dtype);
    let gemm = Gemm::new(
        level,
        words,
        [Segment { start: 0, len: shape[last] / words.elements() }],
        right.layout.shape()[last],
        Blocking::choose(binder),
    )?;
    let tasks = Tasks::new(&gemm, matrices.shape().elements(), rows, binder.engine.pool.threads());
    let epilogue =
        Epilogue::bind(binder, &(0..=last).collect::<Vec<_>>(), (1, tasks.block_elements(&gemm)), workspace)?;
    let right = Packed::bind(binder, 1, workspace)?;
    let prologue = Prologue::bind(binder, tasks.own_their_rows().then_some(shape[last]), workspace)?;
    let [starts] = starts;
    Ok(Box::new(MatMul {
        prologue,
        gather_left,
        left: left.with_layout(starts),
        right,
        room: workspace.local(gemm.slab_floats() * size_of::<f32>()),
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
            let mut rows = [std::ptr::null::<f32>(); MOST_ROWS];
            let mut start = std::ptr::null::<f32>();
            let mut left_in_run = 0;
            for (slot, row) in rows.iter_mut().zip(first + task.rows.start..first + task.rows.end) {
                if left_in_run == 0 {
                    (start, left_in_run) = (left.plus(self.left.layout.position(row) * bytes).at(0), run - row % run);
                }
                (*slot, start, left_in_run) =
                    (start, start.wrapping_byte_offset(stride * bytes as isize), left_in_run - 1);
            }
            let halves = half.map(|half| (half, frame.local(thread, self.room).at(0)));
            let all = Matrix { start: right.at(0), halves, next: None };
            let matrix =
                Matrix { start: all.at(self.matrices.position(task.matrix) * self.gemm.matrix_floats()), ..all };
            let rows = &rows[..task.rows.len()];
            let sink = Sink { frame, thread, epilogue: &self.epilogue, corner: (first, 0) };
            // SAFETY: the rows are those of a checked operand, and the matrix was packed for this product.
            unsafe {
                self.prologue.make(frame, thread, first + task.rows.start..first + task.rows.end);
                task.run(&self.gemm, sink, |panels, target| self.gemm.multiply(rows, matrix, panels, target))
            };
        });
        Ok(())
    }
}
