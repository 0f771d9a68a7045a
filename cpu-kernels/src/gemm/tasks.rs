//! Partitioning a GEMM among threads, along M and N. K is never split, so results do not depend on timing.

use std::ops::Range;

use ferrule_tensor_core::split_range;

use super::blocked::Gemm;
use super::blocking::{Blocking, MAX_TASK_ROWS};
use super::gemv;
use crate::context::Context;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region};

/// The rows in a task whose weights stay in cache anyway: few enough for its results to stay there too.
const FEW_ROWS: usize = 96;

/// The fewest multiply-adds that are worth a task of their own.
const MIN_TASK_WORK: usize = 1 << 18;

/// How a batch of GEMMs is cut into tasks: blocks of rows, times groups of panels.
pub(crate) struct TaskGrid {
    matrices: usize,
    rows: usize,
    panels: usize,
    blocks: usize,
    groups: usize,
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
        let weights = gemm.matrix_floats() * size_of::<f32>();
        let is_small = weights <= 2 * Blocking::DEFAULT.k_block_bytes;
        let mut blocks = rows.div_ceil(gemm.blocking.rows.unwrap_or(if is_small { FEW_ROWS } else { MAX_TASK_ROWS }));
        // Reading a weight takes as long as multiplying it by a dozen rows.
        let work = [matrices, rows.max(12), gemm.matrix_floats()].into_iter().fold(1, usize::saturating_mul);
        let wanted = if threads == 1 { 1 } else { (work / MIN_TASK_WORK).clamp(1, 4 * threads) };
        let mut groups = 1;
        if matrices * blocks < wanted && rows <= gemv::MAX_ROWS {
            // Long runs of panels stream best.
            let tasks_per_thread = (panels / (16 * threads)).clamp(1, 4);
            groups = wanted.min(tasks_per_thread * threads).div_ceil(matrices).min(panels);
        } else if matrices * blocks < wanted {
            // Splitting N lets each weight be read once; splitting M makes up the rest of the tasks.
            groups = if is_small && rows >= 24 * threads { 1 } else { wanted.div_ceil(matrices * blocks).min(panels) };
            let max_blocks = blocks.max((2 * wanted).div_ceil(matrices * groups).min(rows.div_ceil(12)));
            let min_blocks = blocks.max((wanted / 2).div_ceil(matrices * groups)).min(max_blocks);
            // The time until the last thread is done, where a task costs a few rows more than it has.
            let time = |&blocks: &usize| (matrices * blocks * groups).div_ceil(threads) * (rows.div_ceil(blocks) + 4);
            blocks = (min_blocks..=max_blocks).min_by_key(time).unwrap_or(blocks);
        }
        Self { matrices, rows, panels, blocks, groups }
    }

    /// Whether no two tasks have the same rows.
    pub(crate) fn have_disjoint_rows(&self) -> bool {
        self.groups == 1
    }

    pub(crate) fn count(&self) -> usize {
        self.matrices * self.blocks * self.groups
    }

    pub(crate) fn get(&self, index: usize) -> GemmTask {
        let group = index % self.groups;
        let block = index / self.groups % self.blocks;
        let rows = split_range(self.rows, self.blocks, block);
        let panels = split_range(self.panels, self.groups, group);
        GemmTask { matrix: index / self.groups / self.blocks, rows, panels }
    }

    /// The blocks that a task hands to its epilogue.
    pub(crate) fn block_limits(&self, gemm: &Gemm) -> BlockLimits {
        BlockLimits { slots: 1, elements: gemm.block_elements(self.rows.div_ceil(self.blocks)) }
    }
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
