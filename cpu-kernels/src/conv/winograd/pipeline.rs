//! What the 1-D and the 2-D algorithm share: a thread's buffers, the partition into tasks, and the GEMM at each point.

use std::ops::Range;

use ferrule_tensor_core::split_range;

use crate::context::{Context, Workspace};
use crate::epilogue::OutputBlock;
use crate::gemm::{Gemm, MAX_TASK_ROWS, PackedRhs};
use crate::memory::{Address, Plane};
use crate::simd::MAX_LANES;

/// The thread that runs a task, and the operands of the layer.
#[derive(Clone, Copy)]
pub(super) struct Worker<'a> {
    pub(super) context: &'a Context<'a>,
    pub(super) thread: usize,
    pub(super) images: Address,
    pub(super) weights: Address,
    /// Where the task's tiles start in the buffers.
    pub(super) first_slot: usize,
}

/// A buffer of `[point][tile][channel]`: one for each thread, or one that all share.
#[derive(Clone, Copy)]
pub(super) struct TileBuffer {
    offset: usize,
    is_shared: bool,
    pub(super) tile_stride: usize,
    pub(super) point_stride: usize,
}

impl TileBuffer {
    pub(super) fn new(
        points: usize,
        tiles: usize,
        channels: usize,
        is_shared: bool,
        workspace: &mut Workspace,
    ) -> Self {
        let tile_stride = channels.next_multiple_of(MAX_LANES);
        // An odd number of cache lines spreads the points over the cache's sets.
        let point_stride = ((tiles * tile_stride / MAX_LANES) | 1) * MAX_LANES;
        let bytes = points * point_stride * size_of::<f32>();
        let offset = if is_shared { workspace.shared(bytes) } else { workspace.local(bytes) };
        Self { offset, is_shared, tile_stride, point_stride }
    }

    pub(super) fn at(self, worker: Worker<'_>, point: usize, tile: usize) -> *mut f32 {
        let Worker { context, thread, first_slot, .. } = worker;
        let start = if self.is_shared { context.shared(self.offset) } else { context.local(thread, self.offset) };
        start.at(point * self.point_stride + (first_slot + tile) * self.tile_stride)
    }
}

/// The tasks of a layer: blocks of items (tiles, or groups of them) times groups of panels.
pub(super) struct TaskSplit {
    items: usize,
    panels: usize,
    blocks: usize,
    groups: usize,
}

impl TaskSplit {
    pub(super) fn new(items: usize, max_per_task: usize, panels: usize, threads: usize) -> Self {
        let blocks = items.div_ceil(max_per_task);
        // With few tiles, threads split the output channels instead, and each transforms the inputs for itself.
        let groups = if blocks < 2 * threads { threads.min(panels) } else { 1 };
        let blocks = blocks.next_multiple_of(threads.div_ceil(groups)).min(items);
        Self { items, panels, blocks, groups }
    }

    /// Tasks for all threads that each have all panels.
    pub(super) fn by_items(items: usize, max_per_task: usize, panels: usize, threads: usize) -> Self {
        Self { items, panels, blocks: items.div_ceil(max_per_task).next_multiple_of(threads).min(items), groups: 1 }
    }

    /// The panels that a thread reads. Those of several tasks count once, since they may stay in its cache.
    pub(super) fn panels_of_thread(&self) -> usize {
        self.panels.div_ceil(self.groups)
    }

    /// The most items in a task.
    pub(super) fn max_items(&self) -> usize {
        self.items.div_ceil(self.blocks)
    }

    /// Runs `task` in parallel, with its worker, its items and its panels.
    pub(super) fn run(
        &self,
        context: &Context<'_>,
        images: Address,
        weights: Address,
        task: impl Fn(Worker<'_>, Range<usize>, Range<usize>) + Sync,
    ) {
        context.run(self.blocks * self.groups, |index, thread| {
            let items = split_range(self.items, self.blocks, index % self.blocks);
            let panels = split_range(self.panels, self.groups, index / self.blocks);
            task(Worker { context, thread, images, weights, first_slot: 0 }, items, panels);
        });
    }
}

/// The middle stage: one GEMM for each point, from the transformed inputs to the sums.
pub(super) struct PointGemms {
    pub(super) gemm: Gemm,
    pub(super) points: usize,
    /// The number of panels whose sums are transformed together.
    pub(super) span: usize,
    pub(super) inputs: TileBuffer,
    pub(super) sums: TileBuffer,
}

impl PointGemms {
    /// Reserves the buffers for up to `tiles` tiles.
    pub(super) fn new(gemm: Gemm, points: usize, span: usize, tiles: usize, workspace: &mut Workspace) -> Self {
        let inputs = TileBuffer::new(points, tiles, gemm.k, false, workspace);
        let sums = TileBuffer::new(points, tiles, gemm.columns.min(span * gemm.width()), false, workspace);
        Self { gemm, points, span, inputs, sums }
    }

    /// Reserves buffers that all threads share, for all `tiles` of a layer and all its panels.
    pub(super) fn shared(gemm: Gemm, points: usize, tiles: usize, workspace: &mut Workspace) -> Self {
        let inputs = TileBuffer::new(points, tiles, gemm.k, true, workspace);
        let sums = TileBuffer::new(points, tiles, gemm.columns, true, workspace);
        Self { span: gemm.panels(), gemm, points, inputs, sums }
    }

    /// Multiplies all `tiles` of [shared](Self::shared) buffers at all points, in parallel.
    ///
    /// # Safety
    /// The inputs are complete, there are at most [`MAX_TASK_ROWS`] tiles, and `weights` is a packed matrix for each point.
    pub(super) unsafe fn multiply_all(&self, context: &Context<'_>, weights: Address, tiles: usize) {
        let panels = self.gemm.panels();
        context.split(self.points * panels, self.gemm.work(tiles, &(0..1)), |tasks, thread| {
            let worker = Worker { context, thread, images: Address::default(), weights, first_slot: 0 };
            let mut rows = [std::ptr::null(); MAX_TASK_ROWS];
            for (point, panel) in tasks.map(|task| (task / panels, task % panels)) {
                for (tile, row) in rows[..tiles].iter_mut().enumerate() {
                    *row = self.inputs.at(worker, point, tile).cast_const();
                }
                let sums = self.sums.at(worker, point, 0).wrapping_add(panel * self.gemm.width());
                let target = OutputBlock::staged(Plane::of_rows(sums, self.sums.tile_stride as isize));
                let matrix = PackedRhs::new(self.weights(worker, point));
                // SAFETY: by the caller's contract; no other task has these sums.
                unsafe { self.gemm.multiply(&rows[..tiles], matrix, panel..panel + 1, &target) };
            }
        });
    }

    /// The most output channels in a span.
    pub(super) fn span_width(&self) -> usize {
        self.gemm.columns.min(self.span * self.gemm.width())
    }

    /// Cuts a task's panels into spans.
    pub(super) fn spans(&self, panels: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let span = self.span;
        panels.clone().step_by(span).map(move |first| first..panels.end.min(first + span))
    }

    /// The packed weights of a point. The untransformed weights of the fallback follow those of the last.
    pub(super) fn weights(&self, worker: Worker<'_>, point: usize) -> *const f32 {
        worker.weights.at(point * self.gemm.matrix_floats())
    }

    /// Multiplies the first `tiles` tiles at one point by a span of panels.
    ///
    /// # Safety
    /// The worker's buffer holds the inputs of that many tiles, and its weights are one packed matrix for each point.
    pub(super) unsafe fn multiply<const MAX_TILES: usize>(
        &self,
        worker: Worker<'_>,
        point: usize,
        tiles: usize,
        panels: Range<usize>,
    ) {
        let first = self.inputs.at(worker, point, 0).cast_const();
        let rows: [_; MAX_TILES] = std::array::from_fn(|tile| first.wrapping_add(tile * self.inputs.tile_stride));
        let sums = Plane::of_rows(self.sums.at(worker, point, 0), self.sums.tile_stride as isize);
        let next_panel = if point + 1 < self.points { panels.start } else { panels.end % self.gemm.panels() };
        let next_point = if point + 1 < self.points { point + 1 } else { 0 };
        let next = self.weights(worker, next_point).wrapping_add(self.gemm.panel_start(next_panel));
        let matrix = PackedRhs::new(self.weights(worker, point)).followed_by(next);
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.gemm.multiply(&rows[..tiles], matrix, panels, &OutputBlock::staged(sums)) };
    }
}
