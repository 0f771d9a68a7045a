//! Winograd's algorithm along the lines of a picture only, for long or dilated windows and for 1-D convolution.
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
use super::Stage;
use super::uneven::{self, Place, Uneven};
use crate::SimdLevel;
use crate::conv::{CHANNELS_LAST, Geometry, windows};
use crate::epilogue::{Corner, Epilogue, Region, Target};
use crate::gemm::{Gemm, Matrix, Words};
use crate::launch::{Binder, Engine, Frame, Launch, View, Workspace, split_range};
use crate::memory::{Address, Plane};
use crate::simd::Entry;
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
    let cut = Cut::of(across.size);
    let filters = weights.shape()[0];
    let channels = weights.shape()[1];
    let bytes = [down.size, cut.chunks, channels, filters].into_iter().fold(POINTS * 4, usize::saturating_mul);
    let is_long = kernel.shape[3].known().is_none_or(|width| width as usize >= 2 * cut.outputs * across.dilation);
    let is_suited = across.size >= 3 && across.stride == 1 && across.dilation <= MOST_TILES && is_long;
    is_suited
        && !kernel.needs_plain_sums
        && kernel.inputs[0].dtype == DType::F32
        && channels >= 16
        && bytes <= MOST_WEIGHT_BYTES
}

/// The transformed weights: for each point, a packed matrix of sources and channels by filters. The plain ones follow.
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
        POINTS * self.gemm().matrix_floats() + uneven::panels(&self.weights, self.level).floats()
    }

    /// # Safety
    /// `from` is the first weight, and `to` has room for [`floats`](Self::floats).
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let shape = self.weights.shape();
        let strides = self.weights.strides();
        let gemm = self.gemm();
        let channels = shape[1];
        let cut = Cut::of(shape[3]);
        let lanes = self.level.lanes();
        let depth = shape[2] * cut.chunks * channels;
        let factors = factors(cut.taps);
        let matrix = gemm.matrix_floats();
        let plain = to.plus(POINTS * matrix * size_of::<f32>());
        // SAFETY: the caller's.
        unsafe { uneven::panels(&self.weights, self.level).pack(engine, from, plain) };
        engine.split(gemm.panels() * depth, POINTS * gemm.width(), |rows, _| {
            for (panel, row) in rows.map(|row| (gemm.columns_of(row / depth), row % depth)) {
                let line = row / channels / cut.chunks;
                let first = row / channels % cut.chunks * cut.taps;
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
    let finite: Vec<_> =
        [0.0].into_iter().chain(ROOTS.into_iter().flat_map(|root| [root, -root]).map(f64::from)).collect();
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
    uneven: Uneven,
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
    let level = binder.engine.level;
    let threads = binder.engine.pool.threads();
    let cut = Cut::of(across.taps);
    let gemm = Filters::new(&binder.input(1)?.layout, level).gemm().over_whole_rows()?;
    let in_line = across.output.div_ceil(cut.outputs * across.dilation);
    let count = batch * down.output * in_line;
    // Few tiles keep the stages in cache, and many make up for weights that do not fit there.
    let tiles = if POINTS * gemm.matrix_floats() <= 1 << 16 { MOST_TILES / 2 } else { MOST_TILES };
    let blocks = count.div_ceil((tiles / across.dilation).max(1));
    let groups = if blocks < 2 * threads { threads.min(gemm.panels()) } else { 1 };
    let blocks = blocks.next_multiple_of(threads.div_ceil(groups)).min(count);
    let most = count.div_ceil(blocks) * across.dilation;
    let width = gemm.columns.min(gemm.least_span() * gemm.width());
    let reach = (cut.chunks - 1) * cut.taps + POINTS;
    Ok(Box::new(Lines {
        epilogue: Epilogue::bind(binder, &CHANNELS_LAST, (1, most * cut.outputs * width), workspace)?,
        inputs: Stage::new(POINTS, most, down.taps * cut.chunks * channels, workspace),
        products: Stage::new(POINTS, most, width, workspace),
        transform_input: level.entry::<Inputs>(),
        transform_output: level.entry::<Outputs>(),
        uneven: Uneven::new(geometry, [1, cut.outputs], [down.taps, reach], level, workspace)?,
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
            let strips = split_range(self.strips.1, self.blocks, index % self.blocks);
            let panels = split_range(self.gemm.panels(), self.groups, index / self.blocks);
            let span = self.gemm.least_span();
            let rows = self.first_row(strips.start)..self.first_row(strips.end);
            // SAFETY: the stages are this thread's own, and no other task has these strips with these panels.
            unsafe {
                let is_uneven = self.transform_inputs(frame, thread, strips.clone());
                for panels in panels.clone().step_by(span).map(|first| first..panels.end.min(first + span)) {
                    if frame.watch.stops(panels.start / span, self.gemm.work(rows.len(), &panels)) {
                        return;
                    }
                    let region = Region { rows: rows.clone(), columns: self.gemm.columns_in(&panels) };
                    let target = self.epilogue.open(frame, thread, 0, &region);
                    for point in 0..POINTS {
                        let rows = split_range(rows.len(), POINTS, point);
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
                    if is_uneven.contains(&true) {
                        self.convolve(frame, thread, (strips.clone(), &is_uneven), weights, panels.clone());
                    }
                    self.transform_outputs(frame, thread, (strips.clone(), &is_uneven), region.columns.len(), &target);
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
        let len = self.cut.outputs * across.dilation;
        let x = strip % self.strips.0;
        (strip / self.strips.0, x * len..across.output.min((x + 1) * len))
    }

    fn first_row(&self, strip: usize) -> usize {
        let (line, pixels) = self.locate(strip);
        line * self.geometry.across.output + pixels.start
    }

    /// The place of each tile of some strips, and how many of its outputs exist.
    fn tiles(&self, strips: Range<usize>) -> impl Iterator<Item = (Place, usize)> {
        let Geometry { down, across, .. } = self.geometry;
        strips.map(|strip| self.locate(strip)).flat_map(move |(line, pixels)| {
            let picture = line / down.output;
            let y = line % down.output;
            let is_whole = pixels.len() == self.cut.outputs * across.dilation;
            (pixels.start..pixels.start + across.dilation).map(move |x| {
                let outputs =
                    if is_whole { self.cut.outputs } else { pixels.end.saturating_sub(x).div_ceil(across.dilation) };
                (Place { picture, y, x }, outputs)
            })
        })
    }

    /// Also says which of the tiles are uneven.
    unsafe fn transform_inputs(&self, frame: &Frame<'_>, thread: usize, strips: Range<usize>) -> [bool; MOST_TILES] {
        let Geometry { channels, across, .. } = self.geometry;
        let mut is_uneven = [false; MOST_TILES];
        let mut inputs = Inputs {
            pictures: frame.start(&self.picture).at(0),
            geometry: self.geometry,
            cut: self.cut,
            place: Place { picture: 0, y: 0, x: 0 },
            outputs: 0,
            ahead: strips.len() * self.cut.outputs * across.dilation * channels,
            points: std::ptr::null_mut(),
            point_stride: self.inputs.point_stride,
            is_even: Cell::new(true),
        };
        for (slot, (place, outputs)) in self.tiles(strips).enumerate() {
            (inputs.place, inputs.outputs, inputs.points) =
                (place, outputs.max(1), self.inputs.at(frame, thread, 0, slot));
            // SAFETY: both read only pixels of the picture, and the transform writes this tile's slot.
            unsafe {
                (self.transform_input)(&inputs);
                is_uneven[slot] = outputs > 0 && !inputs.is_even.get() && self.uneven.is_uneven(inputs.pictures, place);
            }
        }
        is_uneven
    }

    unsafe fn convolve(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        (strips, is_uneven): (Range<usize>, &[bool]),
        weights: Address,
        panels: Range<usize>,
    ) {
        let sources = [frame.start(&self.picture).at(0), weights.at(POINTS * self.gemm.matrix_floats())];
        let sources = sources.map(<*mut f32>::cast_const);
        for (slot, (place, _)) in self.tiles(strips).enumerate().filter(|&(slot, _)| is_uneven[slot]) {
            // SAFETY: the plain weights follow the transformed ones, and the stage is this thread's own.
            unsafe { self.uneven.convolve((frame, thread), sources, place, panels.clone(), (self.products, slot)) };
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
        (strips, is_uneven): (Range<usize>, &[bool]),
        filters: usize,
        target: &Target,
    ) {
        let dilation = self.geometry.across.dilation;
        let mut row = 0;
        for (slot, (_, pixels)) in strips.map(|strip| self.locate(strip)).enumerate() {
            let points = self.products.at(frame, thread, 0, slot * dilation);
            let rows = row..row + pixels.len();
            let stage = self.products;
            let outputs = self.cut.outputs;
            let is_uneven = is_uneven[slot * dilation..][..dilation].as_ptr();
            row = rows.end;
            // SAFETY: the strip writes only its pixels in the open block.
            unsafe {
                (self.transform_output)(&Outputs { points, stage, filters, dilation, outputs, rows, target, is_uneven })
            };
        }
    }
}
