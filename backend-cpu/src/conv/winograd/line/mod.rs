//! Winograd's algorithm along the lines of an image only, for long or dilated windows and for 1-D convolution.
//!
//! Eight inputs, a dilation apart, give `9 − r` outputs of a window of `r ≤ 5` taps in eight multiplications: less
//! than half of the plain number. A longer window is cut into chunks. Each chunk of each of its lines is a *source*,
//! which is transformed by itself and adds its channels to the depth of the eight products.
//!
//! The points are 0, ±1, ±2, ±½ and infinity. The tiles whose outputs interleave, one for each step of the dilation,
//! are a *strip*. [Uneven](uneven) tiles go the direct way.

mod transforms;

use std::cell::Cell;
use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::DType;
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;

use self::transforms::{Inputs, Outputs};
use super::TileBuffer;
use super::uneven::{self, DirectFallback, TilePosition};
use crate::SimdLevel;
use crate::conv::{CHANNELS_LAST, ConvShape, windows};
use crate::epilogue::{OutputBlock, ProgramEpilogue, Region, TileOrigin};
use crate::gemm::{Gemm, GemmType, PackedRhs};
use crate::launch::{Binder, Engine, Frame, Launch, View, Workspace, split_range};
use crate::memory::{Address, Plane};
use crate::simd::KernelFn;
use crate::weights::PackedInput;

const POINTS: usize = 8;
const ROOTS: [f32; 3] = [1.0, 2.0, 0.5];
const MAX_TILES: usize = 48;

/// Beyond this size the transformed weights cost more in memory than they save in time.
const MAX_WEIGHT_BYTES: usize = 4 << 20;

/// How the taps of a line are cut.
#[derive(Clone, Copy)]
struct Chunking {
    chunks: usize,
    taps: usize,
    outputs: usize,
}

impl Chunking {
    fn of(size: usize) -> Self {
        let chunks = size.div_ceil(5);
        Self { chunks, taps: size.div_ceil(chunks), outputs: POINTS + 1 - size.div_ceil(chunks) }
    }
}

/// Whether this algorithm suits the layer.
pub(in crate::conv) fn is_profitable(kernel: &Kernel, weights: &Layout) -> bool {
    let ([vertical, horizontal], 1) = windows(kernel) else { return false };
    let chunking = Chunking::of(horizontal.size);
    let out_channels = weights.shape()[0];
    let channels = weights.shape()[1];
    let bytes =
        [vertical.size, chunking.chunks, channels, out_channels].into_iter().fold(POINTS * 4, usize::saturating_mul);
    let is_long =
        kernel.shape[3].known().is_none_or(|width| width as usize >= 2 * chunking.outputs * horizontal.dilation);
    let is_suited = horizontal.size >= 3 && horizontal.stride == 1 && horizontal.dilation <= MAX_TILES && is_long;
    is_suited
        && !kernel.needs_plain_sums
        && kernel.inputs[0].dtype == DType::F32
        && channels >= 16
        && bytes <= MAX_WEIGHT_BYTES
}

/// The transformed weights: for each point, a packed matrix of sources and channels by filters. The plain ones follow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TransformedWeights {
    /// `[out_channels, channels, lines, taps]`.
    weights: Layout,
    level: SimdLevel,
}

impl TransformedWeights {
    pub(in crate::conv) fn new(weights: &Layout, level: SimdLevel) -> Self {
        Self { weights: weights.clone(), level }
    }

    fn gemm(&self) -> Gemm {
        let shape = self.weights.shape();
        let len = shape[2] * Chunking::of(shape[3]).chunks * shape[1];
        Gemm::for_packing(self.level, GemmType::F32, len, shape[0])
    }

    pub(crate) fn floats(&self) -> usize {
        POINTS * self.gemm().matrix_floats() + uneven::panels(&self.weights, self.level).floats()
    }

    /// # Safety
    /// `from` is the first weight, and `to` has room for [`floats`](Self::floats).
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let shape = self.weights.shape();
        let strides = self.weights.strides();
        let gemm = self.gemm();
        let channels = shape[1];
        let chunking = Chunking::of(shape[3]);
        let lanes = self.level.lanes();
        let k = shape[2] * chunking.chunks * channels;
        let factors = factors(chunking.taps);
        let matrix = gemm.matrix_floats();
        let plain = to.plus(POINTS * matrix * size_of::<f32>());
        // SAFETY: the caller upholds this function's contract.
        unsafe { uneven::panels(&self.weights, self.level).pack(engine, from, plain) };
        engine.split(gemm.panels() * k, POINTS * gemm.width(), |rows, _| {
            for (panel, row) in rows.map(|row| (gemm.columns_of(row / k), row % k)) {
                let line = row / channels / chunking.chunks;
                let first = row / channels % chunking.chunks * chunking.taps;
                let width = panel.len().next_multiple_of(lanes);
                let start = (row % channels) as isize * strides[1] + line as isize * strides[2];
                for out_channel in panel.start..panel.start + width {
                    let mut points = [0.0; POINTS];
                    for (tap, factors) in (first..shape[3]).zip(&factors).filter(|_| out_channel < panel.end) {
                        let offset = start + out_channel as isize * strides[0] + tap as isize * strides[3];
                        // SAFETY: it is an element of the caller's weights.
                        let weight = f64::from(unsafe { from.at::<f32>(0).offset(offset).read_unaligned() });
                        points.iter_mut().zip(factors).for_each(|(point, factor)| *point += weight * factor);
                    }
                    let at = panel.start * k + row * width + out_channel - panel.start;
                    for (point, value) in points.into_iter().enumerate() {
                        // SAFETY: it is in this task's row of one of the caller's matrices.
                        unsafe { to.at::<f32>(point * matrix + at).write(value as f32) };
                    }
                }
            }
        });
    }
}

/// What each tap adds to each point: the point's power, over the product of its distances from the others.
fn factors(taps: usize) -> Vec<[f64; POINTS]> {
    let finite: Vec<_> =
        [0.0].into_iter().chain(ROOTS.into_iter().flat_map(|root| [root, -root]).map(f64::from)).collect();
    let distances = |own: f64| finite.iter().filter(|&&other| other != own).map(|other| own - other).product::<f64>();
    let factor = |tap: usize, point: usize| match finite.get(point) {
        Some(&own) => own.powi(tap as i32) / distances(own),
        None => f64::from(tap + 1 == taps),
    };
    (0..taps).map(|tap| std::array::from_fn(|point| factor(tap, point))).collect()
}

struct Winograd1d {
    conv: ConvShape,
    chunking: Chunking,
    image: View,
    weights: PackedInput,
    gemm: Gemm,
    epilogue: ProgramEpilogue,
    transform_input: KernelFn<Inputs>,
    transform_output: KernelFn<Outputs>,
    uneven: DirectFallback,
    /// The strips in a line, and in all images.
    tile_groups: (usize, usize),
    /// Tasks are blocks of strips times groups of panels.
    blocks: usize,
    groups: usize,
    inputs: TileBuffer,
    products: TileBuffer,
}

pub(in crate::conv) fn bind(
    binder: Binder<'_>,
    image: View,
    weights: PackedInput,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let conv @ ConvShape { batch, channels, vertical, horizontal, .. } = ConvShape::bind(binder, &image)?;
    let level = binder.engine.level;
    let threads = binder.engine.pool.threads();
    let chunking = Chunking::of(horizontal.taps);
    let gemm = TransformedWeights::new(&binder.input(1)?.layout, level).gemm().over_whole_rows()?;
    let in_line = horizontal.output.div_ceil(chunking.outputs * horizontal.dilation);
    let count = batch * vertical.output * in_line;
    // Few tiles keep the stages in cache, and many make up for weights that do not fit there.
    let tiles = if POINTS * gemm.matrix_floats() <= 1 << 16 { MAX_TILES / 2 } else { MAX_TILES };
    let blocks = count.div_ceil((tiles / horizontal.dilation).max(1));
    let groups = if blocks < 2 * threads { threads.min(gemm.panels()) } else { 1 };
    let blocks = blocks.next_multiple_of(threads.div_ceil(groups)).min(count);
    let most = count.div_ceil(blocks) * horizontal.dilation;
    let width = gemm.columns.min(gemm.min_span() * gemm.width());
    let reach = (chunking.chunks - 1) * chunking.taps + POINTS;
    Ok(Box::new(Winograd1d {
        epilogue: ProgramEpilogue::bind(binder, &CHANNELS_LAST, (1, most * chunking.outputs * width), workspace)?,
        inputs: TileBuffer::new(POINTS, most, vertical.taps * chunking.chunks * channels, workspace),
        products: TileBuffer::new(POINTS, most, width, workspace),
        transform_input: level.dispatch::<Inputs>(),
        transform_output: level.dispatch::<Outputs>(),
        uneven: DirectFallback::new(conv, [1, chunking.outputs], [vertical.taps, reach], level, workspace)?,
        tile_groups: (in_line, count),
        conv,
        chunking,
        image,
        weights,
        gemm,
        blocks,
        groups,
    }))
}

impl Launch for Winograd1d {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let weights = self.weights.get(frame);
        frame.run(self.blocks * self.groups, |index, thread| {
            let tile_groups = split_range(self.tile_groups.1, self.blocks, index % self.blocks);
            let panels = split_range(self.gemm.panels(), self.groups, index / self.blocks);
            let span = self.gemm.min_span();
            let rows = self.first_row(tile_groups.start)..self.first_row(tile_groups.end);
            // SAFETY: the stages are this thread's own, and no other task has these strips with these panels.
            unsafe {
                let needs_direct = self.transform_inputs(frame, thread, tile_groups.clone());
                for panels in panels.clone().step_by(span).map(|first| first..panels.end.min(first + span)) {
                    if frame.poller.should_stop(panels.start / span, self.gemm.work(rows.len(), &panels)) {
                        return;
                    }
                    let region = Region { rows: rows.clone(), columns: self.gemm.columns_in(&panels) };
                    let target = self.epilogue.open(frame, thread, 0, &region);
                    for point in 0..POINTS {
                        let rows = split_range(rows.len(), POINTS, point);
                        target.prefetch(
                            TileOrigin { row: rows.start, column: 0, last_lanes: 0 },
                            rows.len(),
                            region.columns.len(),
                        );
                        self.multiply(
                            frame,
                            thread,
                            tile_groups.len() * self.conv.horizontal.dilation,
                            (weights, point),
                            panels.clone(),
                        );
                    }
                    if needs_direct.contains(&true) {
                        self.convolve(frame, thread, (tile_groups.clone(), &needs_direct), weights, panels.clone());
                    }
                    self.transform_outputs(
                        frame,
                        thread,
                        (tile_groups.clone(), &needs_direct),
                        region.columns.len(),
                        &target,
                    );
                    self.epilogue.close(frame, thread, &target, &region);
                }
            }
        });
        Ok(())
    }
}

impl Winograd1d {
    /// A strip's line, counted through all images, and its pixels there.
    fn locate(&self, tile_group: usize) -> (usize, Range<usize>) {
        let horizontal = self.conv.horizontal;
        let len = self.chunking.outputs * horizontal.dilation;
        let x = tile_group % self.tile_groups.0;
        (tile_group / self.tile_groups.0, x * len..horizontal.output.min((x + 1) * len))
    }

    fn first_row(&self, tile_group: usize) -> usize {
        let (line, pixels) = self.locate(tile_group);
        line * self.conv.horizontal.output + pixels.start
    }

    /// The place of each tile of some strips, and how many of its outputs exist.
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

    /// Also says which of the tiles are uneven.
    unsafe fn transform_inputs(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        tile_groups: Range<usize>,
    ) -> [bool; MAX_TILES] {
        let ConvShape { channels, horizontal, .. } = self.conv;
        let mut needs_direct = [false; MAX_TILES];
        let mut inputs = Inputs {
            images: frame.start(&self.image).at(0),
            conv: self.conv,
            chunking: self.chunking,
            position: TilePosition { image: 0, y: 0, x: 0 },
            outputs: 0,
            ahead: tile_groups.len() * self.chunking.outputs * horizontal.dilation * channels,
            points: std::ptr::null_mut(),
            point_stride: self.inputs.point_stride,
            is_well_scaled: Cell::new(true),
        };
        for (slot, (position, outputs)) in self.tiles(tile_groups).enumerate() {
            (inputs.position, inputs.outputs, inputs.points) =
                (position, outputs.max(1), self.inputs.at(frame, thread, 0, slot));
            // SAFETY: both read only pixels of the image, and the transform writes this tile's slot.
            unsafe {
                (self.transform_input)(&inputs);
                needs_direct[slot] =
                    outputs > 0 && !inputs.is_well_scaled.get() && self.uneven.needs_direct(inputs.images, position);
            }
        }
        needs_direct
    }

    unsafe fn convolve(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        (tile_groups, needs_direct): (Range<usize>, &[bool]),
        weights: Address,
        panels: Range<usize>,
    ) {
        let sources = [frame.start(&self.image).at(0), weights.at(POINTS * self.gemm.matrix_floats())];
        let sources = sources.map(<*mut f32>::cast_const);
        for (slot, (position, _)) in self.tiles(tile_groups).enumerate().filter(|&(slot, _)| needs_direct[slot]) {
            // SAFETY: the plain weights follow the transformed ones, and the stage is this thread's own.
            unsafe { self.uneven.convolve((frame, thread), sources, position, panels.clone(), (self.products, slot)) };
        }
    }

    unsafe fn multiply(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        tiles: usize,
        (weights, point): (Address, usize),
        panels: Range<usize>,
    ) {
        let matrix = |point: usize| weights.at::<f32>(point * self.gemm.matrix_floats()).cast_const();
        let first = self.inputs.at(frame, thread, point, 0).cast_const();
        let rows: [_; MAX_TILES] = std::array::from_fn(|tile| first.wrapping_add(tile * self.inputs.tile_stride));
        let products = Plane::of_rows(self.products.at(frame, thread, point, 0), self.products.tile_stride as isize);
        let next_panel = if point + 1 < POINTS { panels.start } else { panels.end % self.gemm.panels() };
        let next = matrix((point + 1) % POINTS).wrapping_add(self.gemm.panel_start(next_panel));
        let matrix = PackedRhs::new(matrix(point)).followed_by(next);
        // SAFETY: the stages hold these tiles, and the weights are one packed matrix for each point.
        unsafe { self.gemm.multiply(&rows[..tiles], matrix, panels.clone(), &OutputBlock::plain(products)) };
    }

    unsafe fn transform_outputs(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        (tile_groups, needs_direct): (Range<usize>, &[bool]),
        out_channels: usize,
        target: &OutputBlock,
    ) {
        let dilation = self.conv.horizontal.dilation;
        let mut row = 0;
        for (slot, (_, pixels)) in tile_groups.map(|tile_group| self.locate(tile_group)).enumerate() {
            let points = self.products.at(frame, thread, 0, slot * dilation);
            let rows = row..row + pixels.len();
            let buffer = self.products;
            let outputs = self.chunking.outputs;
            let needs_direct = needs_direct[slot * dilation..][..dilation].as_ptr();
            row = rows.end;
            // SAFETY: the strip writes only its pixels in the open block.
            unsafe {
                (self.transform_output)(&Outputs {
                    points,
                    buffer,
                    out_channels,
                    dilation,
                    outputs,
                    rows,
                    target,
                    needs_direct,
                })
            };
        }
    }
}
