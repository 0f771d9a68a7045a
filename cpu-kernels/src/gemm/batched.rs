//! Batched GEMM over strided views, on top of the [blocked GEMM](super::blocked).
//!
//! Neighbours in a batch that share their B are merged into one GEMM with more rows.

use ferrule_tensor_core::{Layout, Result};

use super::blocked::{Gemm, PackedRhs};
use super::blocking::{Blocking, MAX_TASK_ROWS};
use super::half_weights::HalfFormat;
use super::microkernel::Segment;
use super::pack::PanelPacking;
use super::tasks::{TaskGrid, TaskOutput};
use super::types::GemmType;
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, RawEpilogue, RawPrologue};
use crate::memory::Address;
use crate::simd::SimdLevel;

/// The plan for `[batch.., M, K] · [batch.., K, N]`. Its epilogue sees a matrix of all the batch's rows by N.
pub struct BatchedGemm {
    /// The start of each row of A, over the whole batch.
    row_starts: Layout,
    /// The bytes in an element of A.
    element_bytes: usize,
    /// Where a thread widens a K block of 16-bit weights.
    scratch: usize,
    /// Where it gathers its rows.
    gathered: usize,
    /// Which packed matrix each GEMM takes.
    matrices: Layout,
    /// The rows of one GEMM, after merging.
    rows: usize,
    gemm: Gemm,
    tasks: TaskGrid,
}

/// The matrices B in packed form.
#[derive(Clone, Copy, Debug)]
pub struct PackedWeights {
    /// What [`PanelPacking::pack`] or [`PanelPacking::pack_half`] wrote to.
    pub start: Address,
    /// The format, if it was the latter.
    pub half: Option<HalfFormat>,
}

/// A stack of matrices with each broadcast batch axis shrunk to size 1.
///
/// # Panics
/// If it has fewer than two axes.
pub fn without_broadcast(view: &Layout) -> Layout {
    let batch = view.shape().rank() - 2;
    let axes = view
        .axes()
        .enumerate()
        .map(|(axis, (size, stride))| (if axis < batch && stride == 0 { 1 } else { size }, stride));
    Layout::new(axes, view.offset())
}

/// Which packed matrix each matrix of a stack is.
pub(crate) fn packed_positions(right: &Layout) -> Layout {
    let batch = right.shape().rank() - 2;
    Layout::dense(&without_broadcast(right).shape()[..batch]).broadcast(&right.shape()[..batch])
}

impl BatchedGemm {
    /// How the matrices B, which have the layout `right`, must be packed.
    pub fn packing(right: &Layout, gemm_type: GemmType, level: SimdLevel) -> PanelPacking {
        PanelPacking::new(&without_broadcast(right), right.shape().rank() - 2, gemm_type, level)
    }

    /// Plans the GEMM. Both layouts have the same batch axes and the same K, the rows of `left` are contiguous, and the
    /// result is not empty.
    pub fn new(
        engine: &Engine,
        gemm_type: GemmType,
        left: &Layout,
        right: &Layout,
        blocking: Blocking,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let shape = left.shape();
        let last = shape.rank() - 1;
        let mut row_starts = [Layout::new(left.axes().take(last), left.offset())];
        Layout::coalesce(&mut row_starts);
        let [row_starts] = row_starts;

        let matrices = packed_positions(right);
        let separate = matrices.strides().iter().rposition(|&stride| stride != 0).map_or(0, |axis| axis + 1);
        let matrices = Layout::new(matrices.axes().take(separate), matrices.offset());
        let rows = shape[separate..last].iter().product();

        let whole_row = Segment { start: 0, len: shape[last] / gemm_type.elements() };
        let gemm = Gemm::new(engine.level(), gemm_type, [whole_row], right.shape()[last], blocking)?;
        let tasks = TaskGrid::new(&gemm, matrices.shape().elements(), rows, engine.threads());
        Ok(Self {
            row_starts,
            element_bytes: size_of::<f32>() / gemm_type.elements(),
            scratch: workspace.local(gemm.k_block_floats() * size_of::<f32>()),
            gathered: workspace.local(gemm.gathered_bytes(tasks.max_rows())),
            tasks,
            matrices,
            rows,
            gemm,
        })
    }

    /// The blocks that [`run`](Self::run) opens.
    pub fn block_limits(&self) -> BlockLimits {
        self.tasks.block_limits(&self.gemm)
    }

    /// Whether each row of A is read by one task only, so that a prologue may compute it in that task.
    pub fn takes_prologue(&self) -> bool {
        self.tasks.have_disjoint_rows()
    }

    /// Multiplies.
    ///
    /// # Safety
    /// The context [fits](Context). `left` is the buffer that A's layout indexes, and `right` is packed as
    /// [`packing`](Self::packing) says. `epilogue` opens valid blocks for the results. There is a prologue only if the
    /// plan [takes one](Self::takes_prologue).
    pub unsafe fn run(
        &self,
        context: &Context<'_>,
        left: Address,
        right: PackedWeights,
        prologue: Option<&dyn RawPrologue>,
        epilogue: &dyn RawEpilogue,
    ) {
        let (run, stride) = self.row_starts.axes().next_back().unwrap_or((1, 0));
        let bytes = self.element_bytes;
        context.run(self.tasks.count(), |index, thread| {
            let task = self.tasks.get(index);
            let first_row = task.matrix * self.rows;
            let batch_rows = first_row + task.rows.start..first_row + task.rows.end;
            // Rows come in evenly spaced runs, so only the first of each needs its position worked out.
            let mut rows = [std::ptr::null::<f32>(); MAX_TASK_ROWS];
            let mut start = std::ptr::null::<f32>();
            let mut left_in_run = 0;
            for (slot, row) in rows.iter_mut().zip(batch_rows.clone()) {
                if left_in_run == 0 {
                    start = left.plus(self.row_starts.position(row) * bytes).at(0);
                    left_in_run = run - row % run;
                }
                *slot = start;
                start = start.wrapping_byte_offset(stride * bytes as isize);
                left_in_run -= 1;
            }
            let rows = &mut rows[..task.rows.len()];

            let mut all = PackedRhs::new(right.start.at(0));
            if let Some(format) = right.half {
                all = all.stored_as(format, context.local(thread, self.scratch).at(0));
            }
            let matrix = all
                .skip(self.matrices.position(task.matrix) * self.gemm.matrix_floats())
                .until(self.tasks.last_panel(&task));
            let output = TaskOutput { context, thread, epilogue, first_row, first_column: 0 };
            // SAFETY: by the caller's contract; no other task has these results.
            unsafe {
                if let Some(prologue) = prologue {
                    prologue.produce(thread, batch_rows);
                }
                self.gemm.gather(rows, context.local(thread, self.gathered).at(0));
                task.run(&self.gemm, output, |panels, target| self.gemm.multiply(rows, matrix, panels, target));
            }
        });
    }
}
