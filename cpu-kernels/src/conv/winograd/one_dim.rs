//! 1-D Winograd, along the width only, for long or dilated windows and for 1-D convolution: F(6, 3), F(5, 4) and
//! F(4, 5), on the eight points of the F(6, 3) example in andravin/wincnn.
//!
//! Eight inputs, a dilation apart, give `9 − r` outputs of a window of `r ≤ 5` taps in eight multiplications: less
//! than half of the direct number. A longer window is cut into chunks. Each chunk of each of its lines is transformed
//! by itself, and adds its channels to the K of the eight GEMMs.
//!
//! The tiles whose outputs interleave, one for each step of the dilation, are a *tile group*. Ill-scaled tiles take the
//! [direct fallback](super::fallback).

use std::cell::Cell;
use std::ops::Range;

use ferrule_tensor_core::{Result, split_range};

use super::chunking::{Chunking, POINTS};
use super::fallback::{DirectFallback, TilePosition};
use super::pipeline::{PointGemms, TaskSplit, Worker};
use super::transforms_1d::{Inputs, Outputs};
use crate::context::{Context, Workspace};
use crate::conv::shape::ConvShape;
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region, TileOrigin};
use crate::gemm::{Blocking, Gemm, GemmType, Segment};
use crate::memory::Address;
use crate::simd::KernelFn;

/// The most tiles in a task, and so the largest dilation.
pub(in crate::conv) const MAX_TILES: usize = 48;

pub(in crate::conv) struct Winograd1d {
    conv: ConvShape,
    chunking: Chunking,
    /// The tile groups in one line of the output.
    groups_per_line: usize,
    /// Its items are tile groups.
    tasks: TaskSplit,
    gemms: PointGemms,
    transform_input: KernelFn<Inputs>,
    transform_output: KernelFn<Outputs>,
    fallback: DirectFallback,
}

impl Winograd1d {
    pub(in crate::conv) fn new(engine: &Engine, conv: ConvShape, workspace: &mut Workspace) -> Result<Self> {
        let ConvShape { batch, channels, out_channels, vertical, horizontal, .. } = conv;
        let level = engine.level();
        let chunking = Chunking::of(horizontal.taps);
        let whole_row = Segment { start: 0, len: vertical.taps * chunking.chunks * channels };
        let gemm = Gemm::new(level, GemmType::F32, [whole_row], out_channels, Blocking::DEFAULT)?;
        let groups_per_line = horizontal.output.div_ceil(chunking.outputs * horizontal.dilation);
        // Few tiles keep the buffers in cache, and many make up for weights that do not fit there.
        let tiles = if POINTS * gemm.matrix_floats() <= 1 << 16 { MAX_TILES / 2 } else { MAX_TILES };
        let groups_per_task = (tiles / horizontal.dilation).max(1);
        let tasks =
            TaskSplit::new(batch * vertical.output * groups_per_line, groups_per_task, gemm.panels(), engine.threads());
        let span = gemm.min_span();
        let reach = (chunking.chunks - 1) * chunking.taps + POINTS;
        Ok(Self {
            conv,
            chunking,
            groups_per_line,
            gemms: PointGemms::new(gemm, POINTS, span, tasks.max_items() * horizontal.dilation, workspace),
            tasks,
            transform_input: level.dispatch::<Inputs>(),
            transform_output: level.dispatch::<Outputs>(),
            fallback: DirectFallback::new(conv, [1, chunking.outputs], [vertical.taps, reach], level, workspace)?,
        })
    }

    /// All pixels of a task are one block.
    pub(in crate::conv) fn block_limits(&self) -> BlockLimits {
        let tiles = self.tasks.max_items() * self.conv.horizontal.dilation;
        BlockLimits { slots: 1, elements: tiles * self.chunking.outputs * self.gemms.span_width() }
    }

    /// The contract is that of [`ConvPlan::run`](crate::conv::ConvPlan::run).
    pub(in crate::conv) unsafe fn run(
        &self,
        context: &Context<'_>,
        images: Address,
        weights: Address,
        epilogue: &dyn RawEpilogue,
    ) {
        let gemms = &self.gemms;
        self.tasks.run(context, images, weights, |worker, tile_groups, panels| {
            let rows = self.first_row(tile_groups.start)..self.first_row(tile_groups.end);
            let tiles = tile_groups.len() * self.conv.horizontal.dilation;
            // SAFETY: by the caller's contract; the buffers are this thread's, and no other task has these results.
            unsafe {
                let needs_direct = self.transform_inputs(worker, tile_groups.clone());
                for panels in gemms.spans(panels) {
                    if context.poller.should_stop(panels.start / gemms.span, gemms.gemm.work(rows.len(), &panels)) {
                        return;
                    }
                    let region = Region { rows: rows.clone(), columns: gemms.gemm.columns_in(&panels) };
                    let target = epilogue.open(worker.thread, 0, &region);
                    for point in 0..POINTS {
                        // Each GEMM hides the prefetch of an eighth of the output.
                        let share = split_range(rows.len(), POINTS, point);
                        let origin = TileOrigin { row: share.start, column: 0, last_lanes: 0 };
                        target.prefetch(origin, share.len(), region.columns.len());
                        gemms.multiply::<MAX_TILES>(worker, point, tiles, panels.clone());
                    }
                    if needs_direct.contains(&true) {
                        for (slot, (position, _)) in self.tiles(tile_groups.clone()).enumerate() {
                            if needs_direct[slot] {
                                self.fallback.convolve(worker, gemms, position, slot, panels.clone());
                            }
                        }
                    }
                    self.transform_outputs(worker, tile_groups.clone(), &needs_direct, region.columns.len(), &target);
                    epilogue.close(worker.thread, &target, &region);
                }
            }
        });
    }

    /// A tile group's line, counted through all images, and its pixels there.
    fn locate(&self, tile_group: usize) -> (usize, Range<usize>) {
        let horizontal = self.conv.horizontal;
        let len = self.chunking.outputs * horizontal.dilation;
        let x = tile_group % self.groups_per_line;
        (tile_group / self.groups_per_line, x * len..horizontal.output.min((x + 1) * len))
    }

    /// The row of a tile group's first pixel in the epilogue's matrix.
    fn first_row(&self, tile_group: usize) -> usize {
        let (line, pixels) = self.locate(tile_group);
        line * self.conv.horizontal.output + pixels.start
    }

    /// The position of each tile of some groups, and how many of its outputs exist.
    fn tiles(&self, tile_groups: Range<usize>) -> impl Iterator<Item = (TilePosition, usize)> {
        let ConvShape { vertical, horizontal, .. } = self.conv;
        tile_groups.map(|tile_group| self.locate(tile_group)).flat_map(move |(line, pixels)| {
            let image = line / vertical.output;
            let y = line % vertical.output;
            let is_whole = pixels.len() == self.chunking.outputs * horizontal.dilation;
            (pixels.start..pixels.start + horizontal.dilation).map(move |x| {
                let outputs = if is_whole {
                    self.chunking.outputs
                } else {
                    pixels.end.saturating_sub(x).div_ceil(horizontal.dilation)
                };
                (TilePosition { image, y, x }, outputs)
            })
        })
    }

    /// Also says which of the tiles need the direct fallback.
    unsafe fn transform_inputs(&self, worker: Worker<'_>, tile_groups: Range<usize>) -> [bool; MAX_TILES] {
        let ConvShape { channels, horizontal, .. } = self.conv;
        let mut needs_direct = [false; MAX_TILES];
        let mut inputs = Inputs {
            images: worker.images.at(0),
            conv: self.conv,
            chunking: self.chunking,
            position: TilePosition { image: 0, y: 0, x: 0 },
            outputs: 0,
            ahead: tile_groups.len() * self.chunking.outputs * horizontal.dilation * channels,
            points: std::ptr::null_mut(),
            point_stride: self.gemms.inputs.point_stride,
            is_well_scaled: Cell::new(true),
        };
        for (slot, (position, outputs)) in self.tiles(tile_groups).enumerate() {
            inputs.position = position;
            inputs.outputs = outputs.max(1);
            inputs.points = self.gemms.inputs.at(worker, 0, slot);
            // SAFETY: both read only pixels of the image, and the transform writes this tile's slot.
            unsafe {
                (self.transform_input)(&inputs);
                needs_direct[slot] =
                    outputs > 0 && !inputs.is_well_scaled.get() && self.fallback.needs_direct(inputs.images, position);
            }
        }
        needs_direct
    }

    unsafe fn transform_outputs(
        &self,
        worker: Worker<'_>,
        tile_groups: Range<usize>,
        needs_direct: &[bool],
        out_channels: usize,
        target: &OutputBlock,
    ) {
        let dilation = self.conv.horizontal.dilation;
        let mut row = 0;
        for (slot, (_, pixels)) in tile_groups.map(|tile_group| self.locate(tile_group)).enumerate() {
            let outputs = Outputs {
                points: self.gemms.sums.at(worker, 0, slot * dilation),
                buffer: self.gemms.sums,
                out_channels,
                dilation,
                outputs: self.chunking.outputs,
                rows: row..row + pixels.len(),
                target,
                needs_direct: needs_direct[slot * dilation..][..dilation].as_ptr(),
            };
            row += pixels.len();
            // SAFETY: the tile group writes only its pixels in the open block.
            unsafe { (self.transform_output)(&outputs) };
        }
    }
}
