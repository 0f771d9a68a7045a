//! Winograd's algorithm along the lines of a picture only, for long or dilated windows and for 1-D convolution.
//!
//! Eight inputs, a dilation apart, give `9 − r` outputs of a window of `r ≤ 5` taps in eight multiplications: less
//! than half of the plain number. A longer window is cut into chunks. Each chunk of each of its lines is a *source*,
//! which is transformed by itself and adds its channels to the depth of the eight products.
//!
//! The points are 0, ±1, ±2, ±½ and infinity. The tiles whose outputs interleave, one for each step of the dilation,
//! are a *strip*.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::DType;
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;

use super::Stage;
use crate::SimdLevel;
use crate::conv::{CHANNELS_LAST, Geometry, windows};
use crate::epilogue::{Corner, Epilogue, Region, Target};
use crate::gemm::{Gemm, Matrix, Words};
use crate::launch::{Binder, Engine, Frame, Launch, View, Workspace, share};
use crate::memory::{Address, Plane};
use crate::simd::{Entry, Routine, Simd, prefetch};
use crate::weights::Packed;

const POINTS: usize = 8;
const ROOTS: [f32; 3] = [1.0, 2.0, 0.5];
const MOST_TILES: usize = 48;

/// Beyond this size the transformed weights cost more in memory than they save in time.
const MOST_WEIGHT_BYTES: usize = 4 << 20;

/// How the taps of a line are cut.
#[derive(Clone, Copy)]
struct Cut {
    chunks: usize,
    taps: usize,
    outputs: usize,
}

impl Cut {
    fn of(size: usize) -> Self {
        let chunks = size.div_ceil(5);
        Self { chunks, taps: size.div_ceil(chunks), outputs: POINTS + 1 - size.div_ceil(chunks) }
    }
}

/// Whether this algorithm suits the layer.
pub(in crate::conv) fn pays(kernel: &Kernel, weights: &Layout) -> bool {
    let ([down, across], 1) = windows(kernel) else { return false };
    let (cut, filters, channels) = (Cut::of(across.size), weights.shape()[0], weights.shape()[1]);
    let bytes = [down.size, cut.chunks, channels, filters].into_iter().fold(POINTS * 4, usize::saturating_mul);
    let is_long = kernel.shape[3].known().is_none_or(|width| width as usize >= 2 * cut.outputs * across.dilation);
    let is_suited = across.size >= 3 && across.stride == 1 && across.dilation <= MOST_TILES && is_long;
    is_suited && kernel.inputs[0].dtype == DType::F32 && channels >= 16 && bytes <= MOST_WEIGHT_BYTES
}

/// The transformed weights: for each point, a packed matrix of sources and channels by filters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Filters {
    /// `[filters, channels, lines, taps]`.
    weights: Layout,
    level: SimdLevel,
}

impl Filters {
    pub(in crate::conv) fn new(weights: &Layout, level: SimdLevel) -> Self {
        Self { weights: weights.clone(), level }
    }

    fn gemm(&self) -> Gemm {
        let shape = self.weights.shape();
        let len = shape[2] * Cut::of(shape[3]).chunks * shape[1];
        Gemm::for_packing(self.level, Words::Floats, len, shape[0])
    }

    pub(crate) fn floats(&self) -> usize {
        POINTS * self.gemm().matrix_floats()
    }

    /// # Safety
    /// `from` is the first weight, and `to` has room for [`floats`](Self::floats).
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let (shape, strides, gemm) = (self.weights.shape(), self.weights.strides(), self.gemm());
        let (channels, cut, lanes) = (shape[1], Cut::of(shape[3]), self.level.lanes());
        let (depth, factors, matrix) = (shape[2] * cut.chunks * channels, factors(cut.taps), gemm.matrix_floats());
        engine.split(gemm.panels() * depth, POINTS * gemm.width(), |rows, _| {
            for (panel, row) in rows.map(|row| (gemm.columns_of(row / depth), row % depth)) {
                let (line, first) = (row / channels / cut.chunks, row / channels % cut.chunks * cut.taps);
                let width = panel.len().next_multiple_of(lanes);
                let start = (row % channels) as isize * strides[1] + line as isize * strides[2];
                for filter in panel.start..panel.start + width {
                    let mut points = [0.0; POINTS];
                    for (tap, factors) in (first..shape[3]).zip(&factors).filter(|_| filter < panel.end) {
                        let offset = start + filter as isize * strides[0] + tap as isize * strides[3];
                        // SAFETY: it is an element of the caller's weights.
                        let weight = f64::from(unsafe { from.at::<f32>(0).offset(offset).read_unaligned() });
                        points.iter_mut().zip(factors).for_each(|(point, factor)| *point += weight * factor);
                    }
                    let at = panel.start * depth + row * width + filter - panel.start;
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
    let finite =
        Vec::from_iter([0.0].into_iter().chain(ROOTS.into_iter().flat_map(|root| [root, -root]).map(f64::from)));
    let distances = |own: f64| finite.iter().filter(|&&other| other != own).map(|other| own - other).product::<f64>();
    let factor = |tap: usize, point: usize| match finite.get(point) {
        Some(&own) => own.powi(tap as i32) / distances(own),
        None => f64::from(tap + 1 == taps),
    };
    (0..taps).map(|tap| std::array::from_fn(|point| factor(tap, point))).collect()
}

struct Lines {
    geometry: Geometry,
    cut: Cut,
    picture: View,
    weights: Packed,
    gemm: Gemm,
    epilogue: Epilogue,
    transform_input: Entry<Inputs>,
    transform_output: Entry<Outputs>,
    /// The strips in a line, and in all pictures.
    strips: (usize, usize),
    /// Tasks are blocks of strips times groups of panels.
    blocks: usize,
    groups: usize,
    inputs: Stage,
    products: Stage,
}

pub(in crate::conv) fn bind(
    binder: Binder<'_>,
    picture: View,
    weights: Packed,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let geometry @ Geometry { batch, channels, down, across, .. } = Geometry::bind(binder, &picture)?;
    let (level, threads, cut) = (binder.engine.level, binder.engine.pool.threads(), Cut::of(across.taps));
    let gemm = Filters::new(&binder.input(1)?.layout, level).gemm().over_whole_rows()?;
    let in_line = across.output.div_ceil(cut.outputs * across.dilation);
    let count = batch * down.output * in_line;
    // Few tiles keep the stages in cache, and many make up for weights that do not fit there.
    let tiles = if POINTS * gemm.matrix_floats() <= 1 << 16 { MOST_TILES / 2 } else { MOST_TILES };
    let blocks = count.div_ceil((tiles / across.dilation).max(1));
    let groups = if blocks < 2 * threads { threads.min(gemm.panels()) } else { 1 };
    let blocks = blocks.next_multiple_of(threads.div_ceil(groups)).min(count);
    let (most, width) = (count.div_ceil(blocks) * across.dilation, gemm.columns.min(gemm.least_span() * gemm.width()));
    Ok(Box::new(Lines {
        epilogue: Epilogue::bind(binder, &CHANNELS_LAST, (1, most * cut.outputs * width), workspace)?,
        inputs: Stage::new(POINTS, most, down.taps * cut.chunks * channels, workspace),
        products: Stage::new(POINTS, most, width, workspace),
        transform_input: level.entry::<Inputs>(),
        transform_output: level.entry::<Outputs>(),
        strips: (in_line, count),
        geometry,
        cut,
        picture,
        weights,
        gemm,
        blocks,
        groups,
    }))
}

impl Launch for Lines {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let weights = self.weights.get(frame);
        frame.run(self.blocks * self.groups, |index, thread| {
            let strips = share(self.strips.1, self.blocks, index % self.blocks);
            let (panels, span) = (share(self.gemm.panels(), self.groups, index / self.blocks), self.gemm.least_span());
            let rows = self.first_row(strips.start)..self.first_row(strips.end);
            // SAFETY: the stages are this thread's own, and no other task has these strips with these panels.
            unsafe {
                self.transform_inputs(frame, thread, strips.clone());
                for panels in panels.clone().step_by(span).map(|first| first..panels.end.min(first + span)) {
                    if frame.watch.stops(panels.start / span, self.gemm.work(rows.len(), &panels)) {
                        return;
                    }
                    let region = Region { rows: rows.clone(), columns: self.gemm.columns_in(&panels) };
                    let target = self.epilogue.open(frame, thread, 0, &region);
                    for point in 0..POINTS {
                        let rows = share(rows.len(), POINTS, point);
                        target.prefetch(
                            Corner { row: rows.start, column: 0, last_lanes: 0 },
                            rows.len(),
                            region.columns.len(),
                        );
                        self.multiply(
                            frame,
                            thread,
                            strips.len() * self.geometry.across.dilation,
                            (weights, point),
                            panels.clone(),
                        );
                    }
                    self.transform_outputs(frame, thread, strips.clone(), region.columns.len(), &target);
                    self.epilogue.close(frame, thread, &target, &region);
                }
            }
        });
        Ok(())
    }
}

impl Lines {
    /// A strip's line, counted through all pictures, and its pixels there.
    fn locate(&self, strip: usize) -> (usize, Range<usize>) {
        let across = self.geometry.across;
        let (len, x) = (self.cut.outputs * across.dilation, strip % self.strips.0);
        (strip / self.strips.0, x * len..across.output.min((x + 1) * len))
    }

    fn first_row(&self, strip: usize) -> usize {
        let (line, pixels) = self.locate(strip);
        line * self.geometry.across.output + pixels.start
    }

    unsafe fn transform_inputs(&self, frame: &Frame<'_>, thread: usize, strips: Range<usize>) {
        let Geometry { channels, down, across, .. } = self.geometry;
        let ahead = strips.len() * self.cut.outputs * across.dilation * channels;
        for (slot, (line, pixels)) in strips.map(|strip| self.locate(strip)).enumerate() {
            let (picture, mut points) = (line / down.output, self.inputs.at(frame, thread, 0, slot * across.dilation));
            for tap in 0..down.taps {
                let y = (line % down.output * down.stride + tap * down.dilation).wrapping_sub(down.before);
                let start = (picture * down.input).wrapping_add(y).wrapping_mul(across.input * channels);
                for chunk in 0..self.cut.chunks {
                    let inputs = Inputs {
                        line: frame.start(&self.picture).at(start),
                        width: if y < down.input { across.input } else { 0 },
                        first: (pixels.start + chunk * self.cut.taps * across.dilation).wrapping_sub(across.before),
                        dilation: across.dilation,
                        channels,
                        ahead,
                        points,
                        stage: self.inputs,
                    };
                    // SAFETY: it reads only pixels of the picture, and writes one source of this strip's tiles.
                    unsafe { (self.transform_input)(&inputs) };
                    points = points.wrapping_add(channels);
                }
            }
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
        let rows: [_; MOST_TILES] = std::array::from_fn(|tile| first.wrapping_add(tile * self.inputs.tile_stride));
        let products = Plane::of_rows(self.products.at(frame, thread, point, 0), self.products.tile_stride as isize);
        let next_panel = if point + 1 < POINTS { panels.start } else { panels.end % self.gemm.panels() };
        let next = matrix((point + 1) % POINTS).wrapping_add(self.gemm.panel_start(next_panel));
        let matrix = Matrix::of_words(matrix(point)).followed_by(next);
        // SAFETY: the stages hold these tiles, and the weights are one packed matrix for each point.
        unsafe { self.gemm.multiply(&rows[..tiles], matrix, panels.clone(), &Target::plain(products)) };
    }

    unsafe fn transform_outputs(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        strips: Range<usize>,
        filters: usize,
        target: &Target,
    ) {
        let (dilation, mut row) = (self.geometry.across.dilation, 0);
        for (slot, (_, pixels)) in strips.map(|strip| self.locate(strip)).enumerate() {
            let (points, rows) = (self.products.at(frame, thread, 0, slot * dilation), row..row + pixels.len());
            let (stage, outputs) = (self.products, self.cut.outputs);
            row = rows.end;
            // SAFETY: the strip writes only its pixels in the open block.
            unsafe { (self.transform_output)(&Outputs { points, stage, filters, dilation, outputs, rows, target }) };
        }
    }
}

/// Takes one source of a strip's tiles to their points.
struct Inputs {
    line: *const f32,
    /// The pixels in the line, or 0 if it is padding.
    width: usize,
    /// The first tile's first pixel, which wraps around if it lies before the line.
    first: usize,
    dilation: usize,
    channels: usize,
    /// How many floats further on the next task reads.
    ahead: usize,
    points: *mut f32,
    stage: Stage,
}

impl Routine for Inputs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { line, width, first, dilation, channels, ahead, points, stage }: &Self) {
        for tile in 0..dilation {
            let x = first.wrapping_add(tile);
            let is_inside = x < width && x + (POINTS - 1) * dilation < width;
            for channel in (0..channels.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                let (lanes, start) =
                    (channels - channel, line.wrapping_add(x.wrapping_mul(channels)).wrapping_add(channel));
                // SAFETY: the caller's.
                unsafe {
                    let (mut d, to) = ([S::splat(0.0); POINTS], points.add(tile * stage.tile_stride + channel));
                    for (i, value) in d.iter_mut().enumerate() {
                        let address = start.wrapping_add(i * dilation * channels);
                        if is_inside || x.wrapping_add(i * dilation) < width {
                            *value = S::load_up_to(address, lanes);
                        }
                        if channel.is_multiple_of(16) {
                            prefetch(address.wrapping_add(ahead));
                        }
                    }
                    for (point, value) in input(d).into_iter().enumerate() {
                        value.store_up_to(to.add(point * stage.point_stride), lanes);
                    }
                }
            }
        }
    }
}

/// Each point's row holds the coefficients of the polynomial whose roots are the other finite points.
#[inline(always)]
fn input<S: Simd>(d: [S; POINTS]) -> [S; POINTS] {
    let (v, mut points) = (d[0], d);
    // For these roots, the polynomial with all of them is x⁷ − 21/4·x⁵ + 21/4·x³ − x.
    points[0] = (d[2] - d[4]).mul_add(v.of(5.25), d[6] - d[0]);
    points[7] = (d[3] - d[5]).mul_add(v.of(5.25), d[7] - d[1]);
    for (i, root) in ROOTS.into_iter().enumerate() {
        let (b, c) = (ROOTS[(i + 1) % 3], ROOTS[(i + 2) % 3]);
        let (sum, product) = (v.of(-(b * b + c * c)), v.of(b * b * c * c));
        let (even, odd) =
            (d[2].mul_add(product, d[4].mul_add(sum, d[6])), d[1].mul_add(product, d[3].mul_add(sum, d[5])));
        (points[2 * i + 1], points[2 * i + 2]) = (odd.mul_add(v.of(root), even), odd.mul_add(v.of(-root), even));
    }
    points
}

/// Takes the products of a strip's tiles to its pixels.
struct Outputs {
    points: *const f32,
    stage: Stage,
    filters: usize,
    dilation: usize,
    /// Those of a whole tile.
    outputs: usize,
    /// The strip's rows in the target's block.
    rows: Range<usize>,
    target: *const Target,
}

impl Routine for Outputs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { points, stage, filters, dilation, outputs, ref rows, target }: &Self) {
        // SAFETY: the caller's.
        let (target, rows) = (unsafe { &*target }, rows.clone());
        let (is_plain, plane) = (target.is_plain(), target.plane);
        for tile in 0..dilation.min(rows.len()) {
            for column in (0..filters.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                // SAFETY: the caller's; the products are padded to whole vectors.
                unsafe {
                    let mut m = [S::splat(0.0); POINTS];
                    for (point, value) in m.iter_mut().enumerate() {
                        *value = S::load(points.add(point * stage.point_stride + tile * stage.tile_stride + column));
                    }
                    // The roots' powers, times the sum of their two points for even ones and the difference for odd.
                    let (b, c) = (m[0].of(ROOTS[1]), m[0].of(ROOTS[2]));
                    let mut now = [m[1] + m[2], m[3] + m[4], m[5] + m[6]];
                    let (mut next, mut end) = ([m[1] - m[2], (m[3] - m[4]) * b, (m[5] - m[6]) * c], m[0]);
                    let mut corner = Corner { row: rows.start + tile, column, last_lanes: filters - column };
                    for output in 0..outputs {
                        let pixel = [[(now[0] + now[1]) + (now[2] + end)]];
                        if is_plain {
                            corner.store(&pixel, plane)
                        } else {
                            target.store(pixel, corner)
                        }
                        (now, next) = (next, [now[0], now[1] * (b * b), now[2] * (c * c)]);
                        end = if output + 2 == outputs { m[7] } else { b.of(0.0) };
                        corner.row += dilation;
                        if corner.row >= rows.end {
                            break;
                        }
                    }
                }
            }
        }
    }
}
