//! Partitioning a GEMM among threads, along M and N. K is never split, so results do not depend on timing.

use std::ops::Range;

use ferrule_tensor_core::split_range;

use super::blocked::Gemm;
use super::blocking::MAX_TASK_ROWS;
use super::gemv;
use crate::context::Context;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region};

/// The rows in a task whose weights stay in cache anyway: few enough for its results to stay there too.
const FEW_ROWS: usize = 96;

/// The fewest multiply-adds that are worth a task of their own.
const MIN_TASK_WORK: usize = 1 << 18;

/// What starting a task costs.
const TASK_CYCLES: usize = 1000;

/// The most bytes of A that a task gathers for AMX: half of the L2 cache.
const MAX_GATHERED_BYTES: usize = 1 << 20;

/// How a batch of GEMMs is cut into tasks: blocks of rows, times groups of panels.
#[derive(Clone, Copy)]
pub(crate) struct TaskGrid {
    matrices: usize,
    rows: usize,
    /// A block starts at a multiple of this many rows.
    row_step: usize,
    panels: usize,
    blocks: usize,
    groups: usize,
    /// Whether neighbouring tasks have the same panels, and not the same rows.
    is_by_columns: bool,
}

/// One block of rows of one GEMM, times some panels.
pub(crate) struct GemmTask {
    pub(crate) matrix: usize,
    pub(crate) rows: Range<usize>,
    pub(crate) panels: Range<usize>,
}

impl TaskGrid {
    pub(crate) fn new(gemm: &Gemm, matrices: usize, rows: usize, threads: usize) -> Self {
        let panels = gemm.panels();
        let row_step = gemm.row_step();
        let few_rows = if gemm.columns <= 32 { 2 * FEW_ROWS } else { FEW_ROWS };
        let max_rows = gemm.blocking.rows.unwrap_or(if gemm.has_small_weights() { few_rows } else { MAX_TASK_ROWS });
        let gathered_rows = (MAX_GATHERED_BYTES / gemm.gathered_bytes(row_step).max(1)).max(2) * row_step;
        let blocks = rows.div_ceil(max_rows.min(gathered_rows).next_multiple_of(row_step));
        let grid = Self { matrices, rows, row_step, panels, blocks, groups: 1, is_by_columns: false };
        // Reading a weight takes as long as multiplying it by a dozen rows.
        let work = [matrices, rows.max(12), gemm.matrix_floats()].into_iter().fold(1, usize::saturating_mul);
        let wanted = if threads == 1 { 1 } else { (work / MIN_TASK_WORK).clamp(1, 4 * threads) };
        if grid.count() >= wanted {
            grid
        } else if rows <= gemv::MAX_ROWS {
            // Long runs of panels stream best.
            let tasks_per_thread = (panels / (16 * threads)).clamp(1, 4);
            Self { groups: wanted.min(tasks_per_thread * threads).div_ceil(matrices).min(panels), ..grid }
        } else {
            grid.shared_among(gemm, threads.min(wanted)).refined(gemm, wanted)
        }
    }

    /// The finer grid that `threads` finish soonest. Each has its own cache, so each that needs a row or a panel must
    /// fetch it.
    fn shared_among(self, gemm: &Gemm, threads: usize) -> Self {
        // In cycles for 16 words of K: a cache line of A takes 6 to fetch, and one of B takes 12, mostly during the
        // multiplications.
        let products_per_cycle = if gemm.has_tiles() { 10 } else { gemm.lanes().div_ceil(8) };
        let time = |grid: &Self| {
            let height = grid.max_rows().next_multiple_of(self.row_step);
            let width = gemm.columns.min(self.panels.div_ceil(grid.groups) * gemm.width());
            let step = 6 * height + 2 * width + (12 * width).max(height * width / products_per_cycle);
            let task = gemm.k.div_ceil(16).saturating_mul(step).saturating_add(height * width / 4 + TASK_CYCLES);
            grid.count().div_ceil(threads).saturating_mul(task)
        };
        let max_blocks = self.rows.div_ceil(self.row_step).min(self.blocks + threads - 1);
        let with_blocks = |blocks| (1..=self.panels.min(threads)).map(move |groups| Self { blocks, groups, ..self });
        (self.blocks..=max_blocks).flat_map(with_blocks).min_by_key(time).unwrap_or(self)
    }

    /// Cuts each task into a few, for a thread that is ahead to steal. Those follow each other, and share an operand.
    fn refined(self, gemm: &Gemm, wanted: usize) -> Self {
        let pieces = (wanted / self.count()).clamp(1, 4);
        if self.groups == self.panels || self.groups == 1 && gemm.has_small_weights() {
            let min_rows = if gemm.has_tiles() { 64 } else { 24 };
            Self { blocks: self.blocks * pieces.min(self.max_rows() / min_rows).max(1), is_by_columns: true, ..self }
        } else if gemm.has_tiles() {
            // Each piece would gather the same rows again.
            self
        } else {
            Self { groups: self.groups * pieces.min(self.panels / self.groups), ..self }
        }
    }

    /// The task's last panel, if the next one is left to another thread.
    pub(crate) fn last_panel(&self, task: &GemmTask) -> Option<usize> {
        let is_own_share = self.is_by_columns || self.row_step > 1;
        (is_own_share && task.panels.end < self.panels).then(|| task.panels.end - 1)
    }

    /// The most rows in a task.
    pub(crate) fn max_rows(&self) -> usize {
        (self.rows.div_ceil(self.row_step).div_ceil(self.blocks) * self.row_step).min(self.rows)
    }

    /// Whether no two tasks have the same rows.
    pub(crate) fn have_disjoint_rows(&self) -> bool {
        self.groups == 1
    }

    pub(crate) fn count(&self) -> usize {
        self.matrices * self.blocks * self.groups
    }

    pub(crate) fn get(&self, index: usize) -> GemmTask {
        let (block, group) = if self.is_by_columns {
            (index % self.blocks, index / self.blocks % self.groups)
        } else {
            (index / self.groups % self.blocks, index % self.groups)
        };
        let rows = split_rows(self.rows, self.row_step, self.blocks, block);
        let panels = split_range(self.panels, self.groups, group);
        GemmTask { matrix: index / self.groups / self.blocks, rows, panels }
    }

    /// The blocks that a task hands to its epilogue.
    pub(crate) fn block_limits(&self, gemm: &Gemm) -> BlockLimits {
        BlockLimits { slots: 1, elements: gemm.block_elements(self.max_rows()) }
    }
}

/// One of `blocks` nearly equal parts of `0..rows`, which start at multiples of `step`.
pub(crate) fn split_rows(rows: usize, step: usize, blocks: usize, block: usize) -> Range<usize> {
    let units = split_range(rows.div_ceil(step), blocks, block);
    units.start * step..rows.min(units.end * step)
}

impl GemmTask {
    /// Runs the task, where `multiply` fills the target with its rows times some panels.
    ///
    /// # Safety
    /// No other task has the same results.
    pub(crate) unsafe fn run(
        &self,
        gemm: &Gemm,
        task_output: TaskOutput<'_>,
        multiply: impl Fn(Range<usize>, &OutputBlock),
    ) {
        let TaskOutput { context, thread, epilogue, first_row: row, first_column: column } = task_output;
        for (step, panels) in gemm.spans(self.rows.len(), self.panels.clone()).enumerate() {
            if context.poller.should_stop(step, gemm.work(self.rows.len(), &panels)) {
                return;
            }
            let columns = gemm.columns_in(&panels);
            let region = Region {
                rows: row + self.rows.start..row + self.rows.end,
                columns: column + columns.start..column + columns.end,
            };
            let target = epilogue.open(thread, 0, &region);
            multiply(panels, &target);
            // SAFETY: the caller upholds this function's contract.
            unsafe { epilogue.close(thread, &target, &region) };
        }
    }
}

/// Where a task's results go.
#[derive(Clone, Copy)]
pub(crate) struct TaskOutput<'a> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) thread: usize,
    pub(crate) epilogue: &'a dyn RawEpilogue,
    /// Where this GEMM's first result lies in the epilogue's matrix.
    pub(crate) first_row: usize,
    pub(crate) first_column: usize,
}
