//! The direct fallback for ill-scaled tiles, whose inputs differ too much in magnitude for Winograd's algorithm.
//!
//! Each output of a tile gets a rounding error in proportion to the greatest input of the whole tile, and a NaN or an
//! infinity spreads over all of them. So a tile is *well scaled* only if each of its windows holds a value that is
//! nearly as great as any. The input transforms have a quick test that passes nearly all such tiles, and the rest get
//! the full test here.

use std::ops::Range;

use ferrule_tensor_core::{Layout, Result};

use super::pipeline::{PointGemms, Worker};
use crate::context::Workspace;
use crate::conv::shape::ConvShape;
use crate::epilogue::OutputBlock;
use crate::gemm::{Blocking, Gemm, GemmType, PackedRhs, PanelPacking, Segment};
use crate::memory::Plane;
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel};

/// The largest ratio of a tile's greatest magnitude to that of one of its windows.
const MAX_RATIO: f32 = 32.0;

/// A transform of greater values may overflow.
const MAX_MAGNITUDE: f32 = 1e30;

/// The most outputs of a tile.
const MAX_OUTPUTS: usize = 16;

/// The quick test. The lanes of `squares` add up to the sum of the squares of a tile's inputs, and those of each probe
/// to that of one pixel. Every window holds one of the probed pixels.
#[inline(always)]
pub(super) fn is_clearly_well_scaled<S: Simd, const COUNT: usize>(squares: S, probes: [S; COUNT]) -> bool {
    let allowed = squares * squares.of(-1.0 / (MAX_RATIO * MAX_RATIO));
    let mut holds = true;
    for probe in probes {
        // Squares too small to count, and those that have overflowed, fail too.
        holds &= (probe + allowed).sum() > 1.0 / MAX_MAGNITUDE;
    }
    holds
}

/// How `[out_channels, channels, height, width]` weights are packed for the fallback, after their transformed form.
pub(super) fn packing(weights: &Layout, level: SimdLevel) -> PanelPacking {
    PanelPacking::new(&weights.permute(&[2, 3, 1, 0]), 0, GemmType::F32, level)
}

/// Where a tile lies: its image, and its first output's row and column.
#[derive(Clone, Copy)]
pub(super) struct TilePosition {
    pub(super) image: usize,
    pub(super) y: usize,
    pub(super) x: usize,
}

/// Finds and computes the ill-scaled tiles of one layer. A tile's outputs, and its inputs, lie a dilation apart.
pub(super) struct DirectFallback {
    conv: ConvShape,
    /// The outputs of a tile, down and across.
    outputs: [usize; 2],
    /// The inputs that its transforms read.
    inputs: [usize; 2],
    gemm: Gemm,
    /// Where a thread copies those inputs.
    patch: usize,
    measure: KernelFn<Magnitude>,
}

impl DirectFallback {
    pub(super) fn new(
        conv: ConvShape,
        outputs: [usize; 2],
        inputs: [usize; 2],
        level: SimdLevel,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let ConvShape { channels, out_channels, vertical, horizontal, .. } = conv;
        let line = |y: usize| Segment { start: y * inputs[1] * channels, len: horizontal.taps * channels };
        let segments: Vec<_> = (0..vertical.taps).map(line).collect();
        Ok(Self {
            conv,
            outputs,
            inputs,
            gemm: Gemm::new(level, GemmType::F32, segments, out_channels, Blocking::DEFAULT)?,
            patch: workspace.local(inputs[0] * inputs[1] * channels * size_of::<f32>()),
            measure: level.dispatch::<Magnitude>(),
        })
    }

    /// The offset in the images of a tile's input pixel, unless that is padding.
    fn input(&self, position: TilePosition, row: usize, column: usize) -> Option<usize> {
        let ConvShape { channels, vertical, horizontal, .. } = self.conv;
        let y = (position.y * vertical.stride + row * vertical.dilation).checked_sub(vertical.before)?;
        let x = (position.x + column * horizontal.dilation).checked_sub(horizontal.before)?;
        if y >= vertical.input || x >= horizontal.input {
            return None;
        }
        Some(((position.image * vertical.input + y) * horizontal.input + x) * channels)
    }

    /// The full test: whether the tile is ill scaled.
    ///
    /// # Safety
    /// `images` is the layer's input.
    pub(super) unsafe fn needs_direct(&self, images: *const f32, position: TilePosition) -> bool {
        let ConvShape { channels, vertical, horizontal, .. } = self.conv;
        let rows = self.outputs[0].min(vertical.output - position.y);
        let columns = self.outputs[1].min(horizontal.output.saturating_sub(position.x).div_ceil(horizontal.dilation));
        // The outputs whose windows hold an input.
        let readers =
            |input: usize, taps: usize, outputs: usize| (input + 1).saturating_sub(taps)..outputs.min(input + 1);
        // Magnitudes are compared as bits, which have the order of the numbers and put NaN last.
        let mut greatest = 0;
        let mut windows = [0; MAX_OUTPUTS];
        for row in 0..self.inputs[0] {
            for column in 0..self.inputs[1] {
                let Some(offset) = self.input(position, row, column) else { continue };
                let mut size = 0;
                // SAFETY: the pixel lies in the caller's images.
                unsafe { (self.measure)(&Magnitude { pixel: images.add(offset), channels, bits: &raw mut size }) };
                greatest = greatest.max(size);
                for y in readers(row, vertical.taps, rows) {
                    for x in readers(column, horizontal.taps, columns) {
                        windows[y * columns + x] = size.max(windows[y * columns + x]);
                    }
                }
            }
        }
        let least = windows[..rows * columns].iter().min().map_or(f32::INFINITY, |&bits| f32::from_bits(bits));
        greatest > MAX_MAGNITUDE.min(least * MAX_RATIO).to_bits()
    }

    /// Convolves one tile for some panels. Its outputs, row by row, take the place of the first sums of tile `slot`.
    ///
    /// # Safety
    /// The worker has the layer's operands, and `gemms` is the layer's.
    pub(super) unsafe fn convolve(
        &self,
        worker: Worker<'_>,
        gemms: &PointGemms,
        position: TilePosition,
        slot: usize,
        panels: Range<usize>,
    ) {
        let channels = self.conv.channels;
        let bytes = channels * size_of::<f32>();
        let patch = worker.context.local(worker.thread, self.patch);
        let pixel = |row: usize, column: usize| patch.at::<f32>((row * self.inputs[1] + column) * channels);
        for row in 0..self.inputs[0] {
            for column in 0..self.inputs[1] {
                let to = pixel(row, column).cast::<u8>();
                // SAFETY: it copies a pixel of the caller's images to one of this thread's patch.
                unsafe {
                    match self.input(position, row, column) {
                        Some(offset) => worker.images.at::<f32>(offset).cast::<u8>().copy_to_nonoverlapping(to, bytes),
                        None => to.write_bytes(0, bytes),
                    }
                }
            }
        }
        let [height, width] = self.outputs;
        let windows: [_; MAX_OUTPUTS] = std::array::from_fn(|i| pixel(i / width, i % width).cast_const());
        let weights = PackedRhs::new(gemms.weights(worker, gemms.points));
        let plane = Plane::of_rows(gemms.sums.at(worker, 0, slot), gemms.sums.point_stride as isize);
        // SAFETY: the patch holds the windows, and the buffer has more points than a tile has outputs.
        unsafe { self.gemm.multiply(&windows[..height * width], weights, panels, &OutputBlock::staged(plane)) };
    }
}

/// Finds the bits of the greatest absolute value among a pixel's channels.
struct Magnitude {
    pixel: *const f32,
    channels: usize,
    bits: *mut u32,
}

impl SimdKernel for Magnitude {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { pixel, channels, bits }: &Self) {
        let mut greatest = 0;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            for channel in 0..channels {
                greatest = greatest.max(pixel.add(channel).cast::<u32>().read_unaligned() & (u32::MAX >> 1));
            }
            bits.write(greatest);
        }
    }
}
