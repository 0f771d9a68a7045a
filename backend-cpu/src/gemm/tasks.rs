//! Cutting products into tasks for the threads.

use std::ops::Range;

use super::{Blocking, Gemm, streams};
use crate::epilogue::{OutputBlock, ProgramEpilogue, Region};
use crate::launch::{Frame, split_range};

/// The most rows in a task. Each byte of a panel is then used often enough to hide fetching it from memory.
pub(crate) const MAX_ROWS: usize = 256;

/// The rows in a task whose weights stay in cache anyway: few enough for its results to stay there too.
const FEW_ROWS: usize = 96;

/// The fewest multiply-adds that are worth a task of their own.
const TASK_WORK: usize = 1 << 18;

/// How a stack of products is cut into tasks: blocks of rows, times groups of panels.
pub(crate) struct TaskGrid {
    matrices: usize,
    rows: usize,
    panels: usize,
    blocks: usize,
    groups: usize,
}

/// One block of rows of one product, times some panels.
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
        let mut blocks = rows.div_ceil(gemm.blocking.rows.unwrap_or(if is_small { FEW_ROWS } else { MAX_ROWS }));
        // Reading a weight takes as long as multiplying it by a dozen rows.
        let work = [matrices, rows.max(12), gemm.matrix_floats()].into_iter().fold(1, usize::saturating_mul);
        let wanted = if threads == 1 { 1 } else { (work / TASK_WORK).clamp(1, 4 * threads) };
        let mut groups = 1;
        if matrices * blocks < wanted && rows <= streams::MAX_ROWS {
            // Long runs of panels stream best.
            let turns = (panels / (16 * threads)).clamp(1, 4);
            groups = wanted.min(turns * threads).div_ceil(matrices).min(panels);
        } else if matrices * blocks < wanted {
            // Threads that share out the panels read each weight once; sharing out the rows makes up the rest.
            groups = if is_small && rows >= 24 * threads { 1 } else { wanted.div_ceil(matrices * blocks).min(panels) };
            let most = blocks.max((2 * wanted).div_ceil(matrices * groups).min(rows.div_ceil(12)));
            let least = blocks.max((wanted / 2).div_ceil(matrices * groups)).min(most);
            // The time until the last thread is done, where a task costs a few rows more than it has.
            let time = |&blocks: &usize| (matrices * blocks * groups).div_ceil(threads) * (rows.div_ceil(blocks) + 4);
            blocks = (least..=most).min_by_key(time).unwrap_or(blocks);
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

    /// The most results that a task hands to its epilogue at once.
    pub(crate) fn block_elements(&self, gemm: &Gemm) -> usize {
        gemm.block_elements(self.rows.div_ceil(self.blocks))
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
        let TaskOutput { frame, thread, epilogue, origin: (row, column) } = task_output;
        for (step, panels) in gemm.spans(self.rows.len(), self.panels.clone()).enumerate() {
            if frame.poller.should_stop(step, gemm.work(self.rows.len(), &panels)) {
                return;
            }
            let columns = gemm.columns_in(&panels);
            let region = Region {
                rows: row + self.rows.start..row + self.rows.end,
                columns: column + columns.start..column + columns.end,
            };
            let target = epilogue.open(frame, thread, 0, &region);
            multiply(panels, &target);
            // SAFETY: the caller upholds this function's contract.
            unsafe { epilogue.close(frame, thread, &target, &region) };
        }
    }
}

/// Where a task's results go.
#[derive(Clone, Copy)]
pub(crate) struct TaskOutput<'a> {
    pub(crate) frame: &'a Frame<'a>,
    pub(crate) thread: usize,
    pub(crate) epilogue: &'a ProgramEpilogue,
    /// The row and the column, in the epilogue's matrix, of the product's first result.
    pub(crate) origin: (usize, usize),
}
