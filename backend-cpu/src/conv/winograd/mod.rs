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

pub(crate) use self::filters::Filters;
use self::integers::{Inputs, Outputs};
use self::transforms::{InputTile, OutputTile, PlainTile};
use self::uneven::{Place, Uneven};
use super::{CHANNELS_LAST, Geometry, windows};
use crate::SimdLevel;
use crate::epilogue::{Epilogue, Region, Target};
use crate::gemm::{Blocking, Gemm, Matrix, Segment, Words};
use crate::launch::{Binder, Frame, Launch, View, Workspace, split_range};
use crate::memory::{Address, Plane};
use crate::simd::{Entry, MOST_LANES};
use crate::weights::Packed;

/// The output pixels along one side of a tile of floats.
const SIDE: usize = 4;
const POINTS: usize = 36;
/// The most tiles in a task: a multiple of every register tile's height.
const MOST_TILES: usize = 24;

/// Whether this algorithm suits the layer. The transforms must be small beside the products, and there must be
/// enough tiles to pay for reading weights that are four times as large.
pub(super) fn pays(kernel: &Kernel, weights: &Layout, level: SimdLevel) -> bool {
    let (windows, groups) = windows(kernel);
    let is_plain = groups == 1 && windows.iter().all(|w| (w.size, w.stride, w.dilation) == (3, 1, 1));
    let tiles =
        kernel.shape[2..].iter().map(|size| size.estimate().max(0) as usize / SIDE).fold(1, usize::saturating_mul);
    let filters = weights.shape()[0];
    let channels = weights.shape()[1];
    let is_typed = kernel.inputs[0].dtype == DType::F32 || integers::suits(kernel.inputs[0].dtype, channels, level);
    is_plain && is_typed && !kernel.needs_plain_sums && channels >= 16 && filters >= 8 && tiles >= 9
}

struct Winograd {
    geometry: Geometry,
    /// The output pixels along one side of a tile, and its points.
    side: usize,
    points: usize,
    picture: View,
    weights: Packed,
    gemm: Gemm,
    epilogue: Epilogue,
    transform_input: Entry<InputTile>,
    transform_output: Entry<OutputTile>,
    /// Absent for integers, which are exact.
    uneven: Option<Uneven>,
    copy_output: Entry<OutputTile>,
    /// The tiles down and across one picture.
    tiles: (usize, usize),
    /// Tasks are blocks of tiles times groups of panels.
    blocks: usize,
    groups: usize,
    /// The panels whose products are transformed together.
    span: usize,
    inputs: Stage,
    products: Stage,
}

/// A thread's buffer of `[point][tile][channel]`.
#[derive(Clone, Copy)]
struct Stage {
    offset: usize,
    tile_stride: usize,
    point_stride: usize,
}

impl Stage {
    fn new(points: usize, tiles: usize, channels: usize, workspace: &mut Workspace) -> Self {
        let tile_stride = channels.next_multiple_of(MOST_LANES);
        // An odd number of cache lines spreads the points over the cache's sets.
        let point_stride = ((tiles * tile_stride / MOST_LANES) | 1) * MOST_LANES;
        Self { offset: workspace.local(points * point_stride * size_of::<f32>()), tile_stride, point_stride }
    }

    fn at(self, frame: &Frame<'_>, thread: usize, point: usize, tile: usize) -> *mut f32 {
        frame.local(thread, self.offset).at(point * self.point_stride + tile * self.tile_stride)
    }
}

pub(super) fn bind(
    binder: Binder<'_>,
    picture: View,
    weights: Packed,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let geometry = Geometry::bind(binder, &picture)?;
    let level = binder.engine.level;
    let threads = binder.engine.pool.threads();
    let (side, words, transform_input, transform_output) = match picture.dtype {
        DType::F32 => (SIDE, Words::Floats, level.entry::<InputTile>(), level.entry::<OutputTile>()),
        DType::U8 => (integers::SIDE, Words::Pairs, level.entry::<Inputs<1>>(), level.entry::<Outputs>()),
        _ => (integers::SIDE, Words::Pairs, level.entry::<Inputs<2>>(), level.entry::<Outputs>()),
    };
    let points = (side + 2).pow(2);
    let depth = geometry.channels / words.elements();
    let gemm = Gemm::new(level, words, [Segment { start: 0, len: depth }], geometry.filters, Blocking::USUAL)?;
    let tiles = (geometry.down.output.div_ceil(side), geometry.across.output.div_ceil(side));
    let count = geometry.batch * tiles.0 * tiles.1;
    // With few tiles, threads share out the filters instead, and each transforms the inputs for itself.
    let blocks = count.div_ceil(MOST_TILES);
    let groups = if blocks < 2 * threads { threads.min(gemm.panels()) } else { 1 };
    let blocks = blocks.next_multiple_of(threads.div_ceil(groups)).min(count);
    let most = count.div_ceil(blocks);
    let span = if words == Words::Floats { 32usize.div_ceil(gemm.width()) } else { gemm.least_span() };
    let width = gemm.columns.min(span * gemm.width());
    let uneven = (words == Words::Floats).then(|| Uneven::new(geometry, [SIDE; 2], [SIDE + 2; 2], level, workspace));
    Ok(Box::new(Winograd {
        epilogue: Epilogue::bind(binder, &CHANNELS_LAST, (side, most * side * width), workspace)?,
        inputs: Stage::new(points, most, depth, workspace),
        products: Stage::new(points, most, width, workspace),
        transform_input,
        transform_output,
        uneven: uneven.transpose()?,
        copy_output: level.entry::<PlainTile>(),
        side,
        points,
        geometry,
        picture,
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
            let tiles =
                split_range(self.geometry.batch * self.tiles.0 * self.tiles.1, self.blocks, index % self.blocks);
            // SAFETY: the stages are this thread's own, and no other task has these tiles with these panels.
            unsafe {
                let is_uneven = self.transform_inputs(frame, thread, tiles.clone());
                let panels = split_range(self.gemm.panels(), self.groups, index / self.blocks);
                for panels in panels.clone().step_by(self.span).map(|first| first..panels.end.min(first + self.span)) {
                    if frame.watch.stops(panels.start / self.span, POINTS * self.gemm.work(tiles.len(), &panels)) {
                        return;
                    }
                    if is_uneven[..tiles.len()].contains(&false) {
                        self.multiply(frame, thread, tiles.len(), weights, panels.clone());
                    }
                    for (slot, tile) in tiles.clone().enumerate().filter(|&(slot, _)| is_uneven[slot]) {
                        self.convolve(frame, thread, (slot, tile), weights, panels.clone());
                    }
                    self.transform_outputs(frame, thread, tiles.clone(), &is_uneven, self.gemm.columns_in(&panels));
                }
            }
        });
        Ok(())
    }
}

impl Winograd {
    fn locate(&self, tile: usize) -> Place {
        let (down, across) = self.tiles;
        Place { picture: tile / across / down, y: tile / across % down * self.side, x: tile % across * self.side }
    }

    /// Also says which of the tiles are uneven.
    unsafe fn transform_inputs(&self, frame: &Frame<'_>, thread: usize, tiles: Range<usize>) -> [bool; MOST_TILES] {
        let Geometry { channels, down, across, .. } = self.geometry;
        let mut is_uneven = [false; MOST_TILES];
        for (slot, place @ Place { picture, y, x }) in tiles.map(|tile| self.locate(tile)).enumerate() {
            let inside = |at: usize, axis: super::Axis| {
                axis.before.saturating_sub(at)..(axis.before + axis.input).saturating_sub(at)
            };
            let corner = ((picture * down.input + y) * across.input + x)
                .wrapping_sub(down.before * across.input + across.before);
            let tile = InputTile {
                corner: frame
                    .start(&self.picture)
                    .plus(corner.wrapping_mul(channels * self.picture.dtype.bytes()))
                    .at(0),
                line_stride: across.input * channels,
                channels,
                rows: inside(y, down),
                columns: inside(x, across),
                points: self.inputs.at(frame, thread, 0, slot),
                point_stride: self.inputs.point_stride,
                is_whole: [y + SIDE <= down.output, x + SIDE <= across.output],
                is_even: Cell::new(true),
            };
            // SAFETY: it reads only the rows and columns that lie in the picture, and writes this tile's slot.
            unsafe { (self.transform_input)(&tile) };
            if let Some(uneven) = self.uneven.as_ref().filter(|_| !tile.is_even.get()) {
                // SAFETY: it is the layer's input.
                is_uneven[slot] = unsafe { uneven.is_uneven(frame.start(&self.picture).at(0), place) };
            }
        }
        is_uneven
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
        let sources = [frame.start(&self.picture).at(0), weights.at(POINTS * self.gemm.matrix_floats())];
        let sources = sources.map(<*mut f32>::cast_const);
        // SAFETY: the plain weights follow the transformed ones, and the stage is this thread's own.
        unsafe { uneven.convolve((frame, thread), sources, self.locate(tile), panels, (self.products, slot)) };
    }

    unsafe fn multiply(&self, frame: &Frame<'_>, thread: usize, tiles: usize, weights: Address, panels: Range<usize>) {
        let matrix = |point: usize| weights.at::<f32>(point * self.gemm.matrix_floats()).cast_const();
        for point in 0..self.points {
            let first = self.inputs.at(frame, thread, point, 0).cast_const();
            let rows: [_; MOST_TILES] = std::array::from_fn(|tile| first.wrapping_add(tile * self.inputs.tile_stride));
            let products =
                Plane::of_rows(self.products.at(frame, thread, point, 0), self.products.tile_stride as isize);
            let next_panel = if point + 1 < self.points { panels.start } else { panels.end % self.gemm.panels() };
            let next = matrix((point + 1) % self.points).wrapping_add(self.gemm.panel_start(next_panel));
            let matrix = Matrix::of_words(matrix(point)).followed_by(next);
            // SAFETY: the stages hold these tiles, and the weights are one packed matrix for each point.
            unsafe { self.gemm.multiply(&rows[..tiles], matrix, panels.clone(), &Target::plain(products)) };
        }
    }

    /// Takes the tiles in runs that lie side by side, whose lines are then blocks for the epilogue.
    unsafe fn transform_outputs(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        tiles: Range<usize>,
        is_uneven: &[bool],
        columns: Range<usize>,
    ) {
        let Geometry { down, across, .. } = self.geometry;
        let mut first = tiles.start;
        while first < tiles.end {
            let Place { picture, y, x } = self.locate(first);
            let run = (self.tiles.1 - x / self.side).min(tiles.end - first);
            let lines = self.side.min(down.output - y);
            let pixels = (run * self.side).min(across.output - x);
            let regions: [Region; SIDE] = std::array::from_fn(|line| {
                let start = (picture * down.output + y + line.min(lines - 1)) * across.output + x;
                Region { rows: start..start + pixels, columns: columns.clone() }
            });
            let open = |line: usize| (line < lines).then(|| self.epilogue.open(frame, thread, line, &regions[line]));
            let targets = std::array::from_fn(|line| open(line).unwrap_or(Target::plain(Plane::default())));
            let mut tile = OutputTile {
                points: std::ptr::null(),
                point_stride: self.products.point_stride,
                filters: columns.len(),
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
                    if is_uneven[slot] { (self.copy_output)(&tile) } else { (self.transform_output)(&tile) }
                }
                for (target, region) in tile.targets.iter().zip(&regions).take(lines) {
                    self.epilogue.close(frame, thread, target, region);
                }
            }
            first += run;
        }
    }
}
