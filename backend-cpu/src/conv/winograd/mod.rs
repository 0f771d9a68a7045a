//! 3×3 convolution by Winograd's F(4×4, 3×3), which needs a quarter of the multiplications.
//!
//! The output is cut into tiles of 4×4 pixels. The 6×6 inputs of each tile, and each filter, are
//! [transformed](transforms) to 36 points. At each point the layer is a plain matrix product of tiles by filters,
//! and a last transform turns a tile's 36 products into its pixels. A task takes a few tiles through all three
//! stages, so that nothing between them leaves the cache. [Integers](integers) go the same way in smaller tiles.
//! [Uneven](uneven) tiles of floats go the direct way.

mod filters;
pub(crate) mod integers;
pub(crate) mod line;
mod transforms;
mod uneven;

use std::cell::Cell;
use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::DType;
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;

pub(crate) use self::filters::TransformedWeights;
use self::integers::{Inputs, Outputs};
use self::transforms::{DirectTile, InputTile, OutputTile};
use self::uneven::{DirectFallback, TilePosition};
use super::{CHANNELS_LAST, ConvShape, windows};
use crate::SimdLevel;
use crate::epilogue::{OutputBlock, ProgramEpilogue, Region};
use crate::gemm::{Blocking, Gemm, GemmType, PackedRhs, Segment};
use crate::launch::{Binder, Frame, Launch, View, Workspace, split_range};
use crate::memory::{Address, Plane};
use crate::simd::{KernelFn, MAX_LANES};
use crate::weights::PackedInput;

/// The output pixels along one side of a tile of floats.
const SIDE: usize = 4;
const POINTS: usize = 36;
/// The most tiles in a task: a multiple of every register tile's height.
const MAX_TILES: usize = 24;

/// Whether this algorithm suits the layer. The transforms must be small beside the products, and there must be
/// enough tiles to pay for reading weights that are four times as large.
pub(super) fn is_profitable(kernel: &Kernel, weights: &Layout, level: SimdLevel) -> bool {
    let (windows, groups) = windows(kernel);
    let is_plain = groups == 1 && windows.iter().all(|w| (w.size, w.stride, w.dilation) == (3, 1, 1));
    let tiles =
        kernel.shape[2..].iter().map(|size| size.estimate().max(0) as usize / SIDE).fold(1, usize::saturating_mul);
    let out_channels = weights.shape()[0];
    let channels = weights.shape()[1];
    let is_typed =
        kernel.inputs[0].dtype == DType::F32 || integers::is_supported(kernel.inputs[0].dtype, channels, level);
    is_plain && is_typed && !kernel.needs_plain_sums && channels >= 16 && out_channels >= 8 && tiles >= 9
}

struct Winograd {
    conv: ConvShape,
    /// The output pixels along one side of a tile, and its points.
    side: usize,
    points: usize,
    image: View,
    weights: PackedInput,
    gemm: Gemm,
    epilogue: ProgramEpilogue,
    transform_input: KernelFn<InputTile>,
    transform_output: KernelFn<OutputTile>,
    /// Absent for integers, which are exact.
    uneven: Option<DirectFallback>,
    copy_output: KernelFn<OutputTile>,
    /// The tiles down and across one image.
    tiles: (usize, usize),
    /// Tasks are blocks of tiles times groups of panels.
    blocks: usize,
    groups: usize,
    /// The panels whose products are transformed together.
    span: usize,
    inputs: TileBuffer,
    products: TileBuffer,
}

/// A thread's buffer of `[point][tile][channel]`.
#[derive(Clone, Copy)]
struct TileBuffer {
    offset: usize,
    tile_stride: usize,
    point_stride: usize,
}

impl TileBuffer {
    fn new(points: usize, tiles: usize, channels: usize, workspace: &mut Workspace) -> Self {
        let tile_stride = channels.next_multiple_of(MAX_LANES);
        // An odd number of cache lines spreads the points over the cache's sets.
        let point_stride = ((tiles * tile_stride / MAX_LANES) | 1) * MAX_LANES;
        Self { offset: workspace.local(points * point_stride * size_of::<f32>()), tile_stride, point_stride }
    }

    fn at(self, frame: &Frame<'_>, thread: usize, point: usize, tile: usize) -> *mut f32 {
        frame.local(thread, self.offset).at(point * self.point_stride + tile * self.tile_stride)
    }
}

pub(super) fn bind(
    binder: Binder<'_>,
    image: View,
    weights: PackedInput,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let conv = ConvShape::bind(binder, &image)?;
    let level = binder.engine.level;
    let threads = binder.engine.pool.threads();
    let (side, gemm_type, transform_input, transform_output) = match image.dtype {
        DType::F32 => (SIDE, GemmType::F32, level.dispatch::<InputTile>(), level.dispatch::<OutputTile>()),
        DType::U8 => (integers::SIDE, GemmType::Int16, level.dispatch::<Inputs<1>>(), level.dispatch::<Outputs>()),
        _ => (integers::SIDE, GemmType::Int16, level.dispatch::<Inputs<2>>(), level.dispatch::<Outputs>()),
    };
    let points = (side + 2).pow(2);
    let k = conv.channels / gemm_type.elements();
    let gemm = Gemm::new(level, gemm_type, [Segment { start: 0, len: k }], conv.out_channels, Blocking::DEFAULT)?;
    let tiles = (conv.vertical.output.div_ceil(side), conv.horizontal.output.div_ceil(side));
    let count = conv.batch * tiles.0 * tiles.1;
    // With few tiles, threads share out the filters instead, and each transforms the inputs for itself.
    let blocks = count.div_ceil(MAX_TILES);
    let groups = if blocks < 2 * threads { threads.min(gemm.panels()) } else { 1 };
    let blocks = blocks.next_multiple_of(threads.div_ceil(groups)).min(count);
    let most = count.div_ceil(blocks);
    let span = if gemm_type == GemmType::F32 { 32usize.div_ceil(gemm.width()) } else { gemm.min_span() };
    let width = gemm.columns.min(span * gemm.width());
    let uneven =
        (gemm_type == GemmType::F32).then(|| DirectFallback::new(conv, [SIDE; 2], [SIDE + 2; 2], level, workspace));
    Ok(Box::new(Winograd {
        epilogue: ProgramEpilogue::bind(binder, &CHANNELS_LAST, (side, most * side * width), workspace)?,
        inputs: TileBuffer::new(points, most, k, workspace),
        products: TileBuffer::new(points, most, width, workspace),
        transform_input,
        transform_output,
        uneven: uneven.transpose()?,
        copy_output: level.dispatch::<DirectTile>(),
        side,
        points,
        conv,
        image,
        weights,
        gemm,
        tiles,
        blocks,
        groups,
        span,
    }))
}

impl Launch for Winograd {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let weights = self.weights.get(frame);
        frame.run(self.blocks * self.groups, |index, thread| {
            let tiles = split_range(self.conv.batch * self.tiles.0 * self.tiles.1, self.blocks, index % self.blocks);
            // SAFETY: the stages are this thread's own, and no other task has these tiles with these panels.
            unsafe {
                let needs_direct = self.transform_inputs(frame, thread, tiles.clone());
                let panels = split_range(self.gemm.panels(), self.groups, index / self.blocks);
                for panels in panels.clone().step_by(self.span).map(|first| first..panels.end.min(first + self.span)) {
                    if frame.poller.should_stop(panels.start / self.span, POINTS * self.gemm.work(tiles.len(), &panels))
                    {
                        return;
                    }
                    if needs_direct[..tiles.len()].contains(&false) {
                        self.multiply(frame, thread, tiles.len(), weights, panels.clone());
                    }
                    for (slot, tile) in tiles.clone().enumerate().filter(|&(slot, _)| needs_direct[slot]) {
                        self.convolve(frame, thread, (slot, tile), weights, panels.clone());
                    }
                    self.transform_outputs(frame, thread, tiles.clone(), &needs_direct, self.gemm.columns_in(&panels));
                }
            }
        });
        Ok(())
    }
}

impl Winograd {
    fn locate(&self, tile: usize) -> TilePosition {
        let (vertical, horizontal) = self.tiles;
        TilePosition {
            image: tile / horizontal / vertical,
            y: tile / horizontal % vertical * self.side,
            x: tile % horizontal * self.side,
        }
    }

    /// Also says which of the tiles are uneven.
    unsafe fn transform_inputs(&self, frame: &Frame<'_>, thread: usize, tiles: Range<usize>) -> [bool; MAX_TILES] {
        let ConvShape { channels, vertical, horizontal, .. } = self.conv;
        let mut needs_direct = [false; MAX_TILES];
        for (slot, position @ TilePosition { image, y, x }) in tiles.map(|tile| self.locate(tile)).enumerate() {
            let inside = |at: usize, axis: super::ConvAxis| {
                axis.before.saturating_sub(at)..(axis.before + axis.input).saturating_sub(at)
            };
            let origin = ((image * vertical.input + y) * horizontal.input + x)
                .wrapping_sub(vertical.before * horizontal.input + horizontal.before);
            let tile = InputTile {
                origin: frame.start(&self.image).plus(origin.wrapping_mul(channels * self.image.dtype.bytes())).at(0),
                line_stride: horizontal.input * channels,
                channels,
                rows: inside(y, vertical),
                columns: inside(x, horizontal),
                points: self.inputs.at(frame, thread, 0, slot),
                point_stride: self.inputs.point_stride,
                is_whole: [y + SIDE <= vertical.output, x + SIDE <= horizontal.output],
                is_well_scaled: Cell::new(true),
            };
            // SAFETY: it reads only the rows and columns that lie in the image, and writes this tile's slot.
            unsafe { (self.transform_input)(&tile) };
            if let Some(uneven) = self.uneven.as_ref().filter(|_| !tile.is_well_scaled.get()) {
                // SAFETY: it is the layer's input.
                needs_direct[slot] = unsafe { uneven.needs_direct(frame.start(&self.image).at(0), position) };
            }
        }
        needs_direct
    }

    unsafe fn convolve(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        (slot, tile): (usize, usize),
        weights: Address,
        panels: Range<usize>,
    ) {
        let Some(uneven) = &self.uneven else { return };
        let sources = [frame.start(&self.image).at(0), weights.at(POINTS * self.gemm.matrix_floats())];
        let sources = sources.map(<*mut f32>::cast_const);
        // SAFETY: the plain weights follow the transformed ones, and the stage is this thread's own.
        unsafe { uneven.convolve((frame, thread), sources, self.locate(tile), panels, (self.products, slot)) };
    }

    unsafe fn multiply(&self, frame: &Frame<'_>, thread: usize, tiles: usize, weights: Address, panels: Range<usize>) {
        let matrix = |point: usize| weights.at::<f32>(point * self.gemm.matrix_floats()).cast_const();
        for point in 0..self.points {
            let first = self.inputs.at(frame, thread, point, 0).cast_const();
            let rows: [_; MAX_TILES] = std::array::from_fn(|tile| first.wrapping_add(tile * self.inputs.tile_stride));
            let products =
                Plane::of_rows(self.products.at(frame, thread, point, 0), self.products.tile_stride as isize);
            let next_panel = if point + 1 < self.points { panels.start } else { panels.end % self.gemm.panels() };
            let next = matrix((point + 1) % self.points).wrapping_add(self.gemm.panel_start(next_panel));
            let matrix = PackedRhs::new(matrix(point)).followed_by(next);
            // SAFETY: the stages hold these tiles, and the weights are one packed matrix for each point.
            unsafe { self.gemm.multiply(&rows[..tiles], matrix, panels.clone(), &OutputBlock::plain(products)) };
        }
    }

    /// Takes the tiles in runs that lie side by side, whose lines are then blocks for the epilogue.
    unsafe fn transform_outputs(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        tiles: Range<usize>,
        needs_direct: &[bool],
        columns: Range<usize>,
    ) {
        let ConvShape { vertical, horizontal, .. } = self.conv;
        let mut first = tiles.start;
        while first < tiles.end {
            let TilePosition { image, y, x } = self.locate(first);
            let run = (self.tiles.1 - x / self.side).min(tiles.end - first);
            let lines = self.side.min(vertical.output - y);
            let pixels = (run * self.side).min(horizontal.output - x);
            let regions: [Region; SIDE] = std::array::from_fn(|line| {
                let start = (image * vertical.output + y + line.min(lines - 1)) * horizontal.output + x;
                Region { rows: start..start + pixels, columns: columns.clone() }
            });
            let open = |line: usize| (line < lines).then(|| self.epilogue.open(frame, thread, line, &regions[line]));
            let targets = std::array::from_fn(|line| open(line).unwrap_or(OutputBlock::plain(Plane::default())));
            let mut tile = OutputTile {
                points: std::ptr::null(),
                point_stride: self.products.point_stride,
                out_channels: columns.len(),
                targets,
                lines,
                pixels: 0..0,
            };
            // SAFETY: each tile writes only its pixels in the open blocks.
            unsafe {
                for i in 0..run {
                    let slot = first - tiles.start + i;
                    tile.points = self.products.at(frame, thread, 0, slot);
                    tile.pixels = i * self.side..pixels.min((i + 1) * self.side);
                    if needs_direct[slot] { (self.copy_output)(&tile) } else { (self.transform_output)(&tile) }
                }
                for (target, region) in tile.targets.iter().zip(&regions).take(lines) {
                    self.epilogue.close(frame, thread, target, region);
                }
            }
            first += run;
        }
    }
}
