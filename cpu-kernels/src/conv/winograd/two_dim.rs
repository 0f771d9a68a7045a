//! 3×3 convolution by Winograd's F(4×4, 3×3), which needs a quarter of the multiplications (see andravin/wincnn).
//!
//! A tile has 4×4 outputs, and its 6×6 inputs are [transformed](super::transforms) to 36 points.
//! [Integers and `bf16`](super::pairs) take the same path in tiles of 2×2. Ill-scaled `f32` tiles take the
//! [direct fallback](super::fallback).
//!
//! A task takes some tiles through all three stages, and so reads all points' weights. Where many threads share few tiles,
//! that reading would take most of the time. The stages then run one after another, and threads share out the points.

use std::cell::Cell;
use std::ops::Range;

use ferrule_tensor_core::{DType, Result};

use super::fallback::{DirectFallback, TilePosition};
use super::pairs::{self, Inputs, Outputs};
use super::pipeline::{PointGemms, TaskSplit, Worker};
use super::transforms::{DirectTile, InputTile, OutputTile, POINTS, SIDE};
use crate::context::{Context, Workspace};
use crate::conv::shape::{ConvAxis, ConvShape};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region};
use crate::gemm::{Blocking, Gemm, GemmType, MAX_TASK_ROWS, Segment};
use crate::memory::{Address, Plane};
use crate::simd::KernelFn;

/// The most tiles in a task: a multiple of every register tile's height.
const MAX_TILES: usize = 24;

pub(in crate::conv) struct Winograd {
    conv: ConvShape,
    /// The bytes in an element of the input.
    element_bytes: usize,
    /// The output pixels along one side of a tile.
    side: usize,
    /// The tiles down and across one image.
    tiles_down: usize,
    tiles_across: usize,
    tasks: TaskSplit,
    /// If the stages run one after another: where the shared workspace says which tiles need the direct fallback.
    staged: Option<usize>,
    gemms: PointGemms,
    transform_input: KernelFn<InputTile>,
    transform_output: KernelFn<OutputTile>,
    /// Absent for tiles of 2×2, whose outputs depend only on their own windows.
    fallback: Option<DirectFallback>,
    copy_output: KernelFn<OutputTile>,
}

/// Whether a thread fetches much less if the stages run one after another: its share of the weights, and twice its share
/// of the inputs and of the sums, which pass between threads.
fn gains_from_stages(gemm: &Gemm, tasks: &TaskSplit, points: usize, tiles: usize, threads: usize) -> bool {
    /// The words that a thread could fetch while it waits for the others twice more.
    const BARRIERS: usize = 32 << 10;
    let fused = points * gemm.k * gemm.columns.min(tasks.panels_of_thread() * gemm.width());
    let staged = points * (gemm.matrix_floats() + 2 * tiles * (gemm.k + gemm.columns)) / threads;
    staged + BARRIERS < fused
}

impl Winograd {
    pub(in crate::conv) fn new(
        engine: &Engine,
        conv: ConvShape,
        dtype: DType,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let level = engine.level();
        let is_f32 = dtype == DType::F32;
        let side = if is_f32 { SIDE } else { pairs::SIDE };
        let gemm_type = if is_f32 { GemmType::F32 } else { pairs::gemm_type(dtype) };
        let whole_row = Segment { start: 0, len: conv.channels / gemm_type.elements() };
        let gemm = Gemm::new(level, gemm_type, [whole_row], conv.out_channels, Blocking::DEFAULT)?;
        let tiles_down = conv.vertical.output.div_ceil(side);
        let tiles_across = conv.horizontal.output.div_ceil(side);
        let tiles = conv.batch * tiles_down * tiles_across;
        let points = (side + 2).pow(2);
        let threads = engine.threads();
        let mut tasks = TaskSplit::new(tiles, MAX_TILES, gemm.panels(), threads);
        let is_staged = tiles <= MAX_TASK_ROWS && gains_from_stages(&gemm, &tasks, points, tiles, threads);
        let span = if is_f32 { 32usize.div_ceil(gemm.width()) } else { gemm.min_span() };
        let gemms = if is_staged {
            tasks = TaskSplit::by_items(tiles, MAX_TILES, gemm.panels(), threads);
            PointGemms::shared(gemm, points, tiles, workspace)
        } else {
            PointGemms::new(gemm, points, span, tasks.max_items(), workspace)
        };
        let fallback =
            if is_f32 { Some(DirectFallback::new(conv, [SIDE; 2], [SIDE + 2; 2], level, workspace)?) } else { None };
        Ok(Self {
            conv,
            element_bytes: dtype.bytes(),
            side,
            tiles_down,
            tiles_across,
            gemms,
            tasks,
            staged: is_staged.then(|| workspace.shared(tiles)),
            transform_input: match dtype {
                DType::F32 => level.dispatch::<InputTile>(),
                DType::U8 => level.dispatch::<Inputs<1, false>>(),
                DType::BF16 => level.dispatch::<Inputs<2, true>>(),
                _ => level.dispatch::<Inputs<2, false>>(),
            },
            transform_output: match dtype {
                DType::F32 => level.dispatch::<OutputTile>(),
                DType::BF16 => level.dispatch::<Outputs<true>>(),
                _ => level.dispatch::<Outputs<false>>(),
            },
            fallback,
            copy_output: level.dispatch::<DirectTile>(),
        })
    }

    /// Each line of a run of tiles is a block.
    pub(in crate::conv) fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: self.side, elements: self.tasks.max_items() * self.side * self.gemms.span_width() }
    }

    /// The contract is that of [`ConvPlan::run`](crate::conv::ConvPlan::run).
    pub(in crate::conv) unsafe fn run(
        &self,
        context: &Context<'_>,
        images: Address,
        weights: Address,
        epilogue: &dyn RawEpilogue,
    ) {
        if let Some(offset) = self.staged {
            // SAFETY: the caller upholds this function's contract.
            return unsafe { self.run_stages(context, images, weights, context.shared(offset), epilogue) };
        }
        let gemms = &self.gemms;
        self.tasks.run(context, images, weights, |worker, tiles, panels| {
            // SAFETY: by the caller's contract; the buffers are this thread's, and no other task has these results.
            unsafe {
                let needs_direct = self.transform_inputs(worker, tiles.clone());
                let needs_direct = &needs_direct[..tiles.len()];
                for panels in gemms.spans(panels) {
                    let work = POINTS * gemms.gemm.work(tiles.len(), &panels);
                    if context.poller.should_stop(panels.start / gemms.span, work) {
                        return;
                    }
                    if needs_direct.contains(&false) {
                        for point in 0..gemms.points {
                            gemms.multiply::<MAX_TILES>(worker, point, tiles.len(), panels.clone());
                        }
                    }
                    self.finish(worker, tiles.clone(), needs_direct, panels, epilogue);
                }
            }
        });
    }

    /// `needs_direct` has a byte for each tile.
    unsafe fn run_stages(
        &self,
        context: &Context<'_>,
        images: Address,
        weights: Address,
        needs_direct: Address,
        epilogue: &dyn RawEpilogue,
    ) {
        // SAFETY: by the caller's contract; a task has the slots of its tiles, and a stage starts once the last has ended.
        unsafe {
            self.tasks.run(context, images, weights, |worker, tiles, _| {
                let found = self.transform_inputs(Worker { first_slot: tiles.start, ..worker }, tiles.clone());
                needs_direct.at::<bool>(tiles.start).copy_from_nonoverlapping(found.as_ptr(), tiles.len());
            });
            self.gemms.multiply_all(context, weights, self.conv.batch * self.tiles_down * self.tiles_across);
            self.tasks.run(context, images, weights, |worker, tiles, panels| {
                // An interrupted run may not have written them.
                let found: [bool; MAX_TILES] = std::array::from_fn(|slot| {
                    slot < tiles.len() && needs_direct.at::<u8>(tiles.start + slot).read() == 1
                });
                self.finish(Worker { first_slot: tiles.start, ..worker }, tiles, &found, panels, epilogue);
            });
        }
    }

    /// The last stage for a span of panels, and before it the fallback for the tiles that need that.
    unsafe fn finish(
        &self,
        worker: Worker<'_>,
        tiles: Range<usize>,
        needs_direct: &[bool],
        panels: Range<usize>,
        epilogue: &dyn RawEpilogue,
    ) {
        // SAFETY: the caller's worker has the sums of these tiles, and no other has their results.
        unsafe {
            for (slot, tile) in tiles.clone().enumerate() {
                if needs_direct[slot]
                    && let Some(fallback) = &self.fallback
                {
                    fallback.convolve(worker, &self.gemms, self.locate(tile), slot, panels.clone());
                }
            }
            self.transform_outputs(worker, tiles, needs_direct, self.gemms.gemm.columns_in(&panels), epilogue);
        }
    }

    fn locate(&self, tile: usize) -> TilePosition {
        let line = tile / self.tiles_across;
        TilePosition {
            image: line / self.tiles_down,
            y: line % self.tiles_down * self.side,
            x: tile % self.tiles_across * self.side,
        }
    }

    /// Also says which of the tiles need the direct fallback.
    unsafe fn transform_inputs(&self, worker: Worker<'_>, tiles: Range<usize>) -> [bool; MAX_TILES] {
        let ConvShape { channels, vertical, horizontal, .. } = self.conv;
        let mut needs_direct = [false; MAX_TILES];
        for (slot, position @ TilePosition { image, y, x }) in tiles.map(|tile| self.locate(tile)).enumerate() {
            let inside = |at: usize, axis: ConvAxis| {
                axis.before.saturating_sub(at)..(axis.before + axis.input).saturating_sub(at)
            };
            let origin = ((image * vertical.input + y) * horizontal.input + x)
                .wrapping_sub(vertical.before * horizontal.input + horizontal.before);
            let tile = InputTile {
                origin: worker.images.plus(origin.wrapping_mul(channels * self.element_bytes)).at(0),
                line_stride: horizontal.input * channels,
                channels,
                rows: inside(y, vertical),
                columns: inside(x, horizontal),
                points: self.gemms.inputs.at(worker, 0, slot),
                point_stride: self.gemms.inputs.point_stride,
                is_whole: [y + SIDE <= vertical.output, x + SIDE <= horizontal.output],
                is_well_scaled: Cell::new(true),
            };
            // SAFETY: it reads only the rows and columns that lie in the image, and writes this tile's slot.
            unsafe { (self.transform_input)(&tile) };
            if !tile.is_well_scaled.get()
                && let Some(fallback) = &self.fallback
            {
                // SAFETY: it is the layer's input.
                needs_direct[slot] = unsafe { fallback.needs_direct(worker.images.at(0), position) };
            }
        }
        needs_direct
    }

    /// Takes the tiles in runs that lie side by side, whose lines are then blocks for the epilogue.
    unsafe fn transform_outputs(
        &self,
        worker: Worker<'_>,
        tiles: Range<usize>,
        needs_direct: &[bool],
        columns: Range<usize>,
        epilogue: &dyn RawEpilogue,
    ) {
        let ConvShape { vertical, horizontal, .. } = self.conv;
        let mut first = tiles.start;
        while first < tiles.end {
            let TilePosition { image, y, x } = self.locate(first);
            let run = (self.tiles_across - x / self.side).min(tiles.end - first);
            let lines = self.side.min(vertical.output - y);
            let pixels = (run * self.side).min(horizontal.output - x);
            let regions: [Region; SIDE] = std::array::from_fn(|line| {
                let start = (image * vertical.output + y + line.min(lines - 1)) * horizontal.output + x;
                Region { rows: start..start + pixels, columns: columns.clone() }
            });
            let targets = std::array::from_fn(|line| {
                if line < lines {
                    epilogue.open(worker.thread, line, &regions[line])
                } else {
                    OutputBlock::staged(Plane::default())
                }
            });
            let mut tile = OutputTile {
                points: std::ptr::null(),
                point_stride: self.gemms.sums.point_stride,
                out_channels: columns.len(),
                targets,
                lines,
                pixels: 0..0,
            };
            // SAFETY: each tile writes only its pixels in the open blocks.
            unsafe {
                for i in 0..run {
                    let slot = first - tiles.start + i;
                    tile.points = self.gemms.sums.at(worker, 0, slot);
                    tile.pixels = i * self.side..pixels.min((i + 1) * self.side);
                    if needs_direct[slot] { (self.copy_output)(&tile) } else { (self.transform_output)(&tile) }
                }
                for (target, region) in tile.targets.iter().zip(&regions).take(lines) {
                    epilogue.close(worker.thread, target, region);
                }
            }
            first += run;
        }
    }
}
