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

/// The most bytes of A that a task gathers for AMX: half of the L2 cache.
const MAX_GATHERED_BYTES: usize = 1 << 20;

/// How a batch of GEMMs is cut into tasks: blocks of rows, times groups of panels.
pub(crate) struct TaskGrid {
    matrices: usize,
    rows: usize,
    /// A block starts at a multiple of this many rows.
    row_step: usize,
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
        let is_small = gemm.has_small_weights();
        let mut blocks = rows.div_ceil(gemm.blocking.rows.unwrap_or(if is_small { FEW_ROWS } else { MAX_TASK_ROWS }));
        if gemm.has_tiles() {
            return Self::for_tiles(gemm, matrices, rows, blocks, threads);
        }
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
        Self { matrices, rows, row_step: 1, panels, blocks, groups }
    }

    /// The grid of at least `min_blocks` that ends soonest on AMX, where fetching the operands takes about as long as
    /// multiplying them.
    fn for_tiles(gemm: &Gemm, matrices: usize, rows: usize, min_blocks: usize, threads: usize) -> Self {
        let row_step = gemm.row_step();
        let panels = gemm.panels();
        let units = rows.div_ceil(row_step);
        let units_in_cache = (MAX_GATHERED_BYTES / gemm.gathered_bytes(row_step).max(1)).max(2);
        let min_blocks = min_blocks.max(units.div_ceil(units_in_cache)).min(units);
        // In cycles: 6 to gather a cache line of A, 12 to fetch one of B, and 25 to multiply two tiles.
        let time = |&(blocks, groups): &(usize, usize)| {
            let height = units.div_ceil(blocks) * row_step;
            let width = gemm.columns.min(panels.div_ceil(groups) * gemm.width());
            let step = 6 * height + (12 * width).max(height * width / 10) + 2 * width;
            let task = gemm.k.div_ceil(gemm.k_step()).saturating_mul(step).saturating_add(height * width / 4 + 1000);
            (matrices * blocks * groups).div_ceil(threads).saturating_mul(task)
        };
        let block_counts = min_blocks..=units.min(min_blocks + threads - 1);
        let grids = block_counts.flat_map(|blocks| (1..=panels.min(threads)).map(move |groups| (blocks, groups)));
        let (blocks, groups) = grids.min_by_key(time).unwrap_or((min_blocks, 1));
        Self { matrices, rows, row_step, panels, blocks, groups }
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
        let group = index % self.groups;
        let block = index / self.groups % self.blocks;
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
