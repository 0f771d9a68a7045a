//! Depthwise convolution and pooling: windows that stay within their channel. Compare `src/f32-dwconv` in
//! google/XNNPACK.
//!
//! A vector holds neighbouring channels. Away from the borders, eight pixels of a line are computed at once, so that
//! they share each load of a weight and hide each other's latency. Taps in the padding are skipped.
//! The common sizes of a depthwise window have [loops of their own](SlidingWindow), which load each input once for
//! all taps. [Narrow groups](super::grouped) take several passes of the same loops.

use std::ops::Range;

use ferrule_tensor_core::DType;

use super::grouped::rotation;
use super::shape::{ConvAxis, ConvShape};
use crate::context::Context;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region, TileOrigin};
use crate::memory::Address;
use crate::simd::{KernelFn, MAX_LANES, Simd, SimdKernel, SimdLevel, with_simd};

/// What a window computes, as a const generic. Weights are packed as one row of channels for each tap.
const WEIGHTED: u8 = 0;
const SUM: u8 = 1;
const MAX: u8 = 2;

/// What a pooling window computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// The sum. An epilogue's scale makes it the average.
    Sum,
    /// The maximum, or NaN if there is one.
    Max,
}

/// The kernel for images of `dtype`, which is `F32` or `BF16`.
macro_rules! kernel_for {
    ($level:expr, $dtype:expr, $kernel:ident<$($parameter:tt),*>) => {
        with_simd!($level, S => if const { S::HAS_BF16 } && $dtype == DType::BF16 {
            S::enter::<$kernel<u16, $($parameter),*>> as KernelFn<OutputLine>
        } else {
            S::enter::<$kernel<f32, $($parameter),*>>
        })
    };
}

/// Reads up to a vector of `f32`, or of the bits of `bf16`.
#[inline(always)]
unsafe fn load<S: Simd, T>(from: *const T, lanes: usize) -> S {
    // SAFETY: the caller's image holds the lanes.
    unsafe {
        if const { size_of::<T>() == size_of::<f32>() } {
            S::load_up_to(from.cast(), lanes)
        } else {
            S::load_bf16_up_to(from.cast(), lanes)
        }
    }
}

/// The plan for pooling.
pub struct PoolPlan(Depthwise);

impl PoolPlan {
    /// Plans the pooling of images of `F32`, or of `BF16` at a level that [has that](SimdLevel::has_bf16).
    // Inlining this would compile the kernels again in each crate that calls it.
    #[inline(never)]
    pub fn new(level: SimdLevel, kind: PoolKind, shape: ConvShape, dtype: DType) -> Self {
        let kernel = match kind {
            PoolKind::Sum => kernel_for!(level, dtype, AnyWindow<SUM>),
            PoolKind::Max => kernel_for!(level, dtype, AnyWindow<MAX>),
        };
        Self(Depthwise::new(shape, dtype, 1, kernel))
    }

    /// The blocks that [`run`](Self::run) opens.
    pub fn block_limits(&self) -> BlockLimits {
        self.0.block_limits()
    }

    /// Pools.
    ///
    /// # Safety
    /// The processor has the plan's level, `images` is the dense NHWC input, and `epilogue` opens valid blocks for the
    /// results.
    pub unsafe fn run(&self, context: &Context<'_>, images: Address, epilogue: &dyn RawEpilogue) {
        // SAFETY: by the caller's contract; pooling reads no weights.
        unsafe { self.0.run(context, images, Address::default(), epilogue) }
    }
}

pub(super) struct Depthwise {
    conv: ConvShape,
    element_bytes: usize,
    /// The channels of a group.
    passes: usize,
    rotation: [u32; MAX_LANES],
    kernel: KernelFn<OutputLine>,
    /// The output columns whose windows lie wholly in the image.
    interior: Range<usize>,
}

/// One line of the output.
struct OutputLine {
    conv: ConvShape,
    interior: Range<usize>,
    /// The image that the line belongs to.
    image: *const u8,
    weights: *const f32,
    passes: usize,
    rotation: *const f32,
    y: usize,
    target: OutputBlock,
}

impl OutputLine {
    /// Readies the sums for a pass.
    #[inline(always)]
    unsafe fn rotate<S: Simd, const PIXELS: usize>(&self, sums: &mut [[S; 1]; PIXELS]) {
        if self.passes > 1 {
            // SAFETY: the rotation has an index for each lane.
            let indices = unsafe { S::load(self.rotation) };
            for [sum] in sums {
                *sum = sum.permute(indices);
            }
        }
    }
}

impl Depthwise {
    pub(super) fn convolution(level: SimdLevel, conv: ConvShape, dtype: DType) -> Self {
        let kernel = match conv.horizontal {
            ConvAxis { taps: 3, stride: 1, dilation: 1, .. } => kernel_for!(level, dtype, SlidingWindow<3, 1>),
            ConvAxis { taps: 3, stride: 2, dilation: 1, .. } => kernel_for!(level, dtype, SlidingWindow<3, 2>),
            ConvAxis { taps: 5, stride: 1, dilation: 1, .. } => kernel_for!(level, dtype, SlidingWindow<5, 1>),
            ConvAxis { taps: 5, stride: 2, dilation: 1, .. } => kernel_for!(level, dtype, SlidingWindow<5, 2>),
            ConvAxis { taps: 7, stride: 1, dilation: 1, .. } => kernel_for!(level, dtype, SlidingWindow<7, 1>),
            _ => kernel_for!(level, dtype, AnyWindow<WEIGHTED>),
        };
        Self::new(conv, dtype, conv.channels / conv.groups, kernel)
    }

    fn new(conv: ConvShape, dtype: DType, passes: usize, kernel: KernelFn<OutputLine>) -> Self {
        let horizontal = conv.horizontal;
        let ends_inside =
            (horizontal.before + horizontal.input).saturating_sub((horizontal.taps - 1) * horizontal.dilation);
        let interior = horizontal.before.div_ceil(horizontal.stride)
            ..ends_inside.div_ceil(horizontal.stride).min(horizontal.output);
        Self { conv, element_bytes: dtype.bytes(), passes, rotation: rotation(passes), kernel, interior }
    }

    pub(super) fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: self.conv.horizontal.output * self.conv.channels }
    }

    /// The contract is that of [`ConvPlan::run`](super::ConvPlan::run).
    pub(super) unsafe fn run(
        &self,
        context: &Context<'_>,
        images: Address,
        weights: Address,
        epilogue: &dyn RawEpilogue,
    ) {
        let conv @ ConvShape { batch, channels, vertical, horizontal, .. } = self.conv;
        let work = (horizontal.output * channels).saturating_mul(vertical.taps * horizontal.taps * self.passes) / 4;
        context.split(batch * vertical.output, work, |lines, thread| {
            for line in lines {
                let region =
                    Region { rows: line * horizontal.output..(line + 1) * horizontal.output, columns: 0..channels };
                let target = epilogue.open(thread, 0, &region);
                let image = images.at(line / vertical.output
                    * vertical.input
                    * horizontal.input
                    * channels
                    * self.element_bytes);
                let interior = self.interior.clone();
                let y = line % vertical.output;
                // SAFETY: only taps inside the image are read, and the line is this task's own.
                unsafe {
                    (self.kernel)(&OutputLine {
                        conv,
                        interior,
                        image,
                        weights: weights.at(0),
                        passes: self.passes,
                        rotation: self.rotation.as_ptr().cast(),
                        y,
                        target,
                    });
                    epilogue.close(thread, &target, &region);
                }
            }
        });
    }
}

/// A window of any size, stride and dilation.
struct AnyWindow<T, const OP: u8>(T);

impl<T, const OP: u8> SimdKernel for AnyWindow<T, OP> {
    type Args = OutputLine;

    #[inline(always)]
    unsafe fn run<S: Simd>(line: &OutputLine) {
        let ConvShape { vertical, horizontal, .. } = line.conv;
        let rows = vertical.taps_inside(line.y);
        let mut x = 0;
        while x < horizontal.output {
            let run = if line.interior.contains(&x) { line.interior.end - x } else { 0 };
            // SAFETY: by the caller's contract; several pixels are taken at once only where all their taps are inside.
            x += unsafe {
                match run {
                    8.. => Self::pixels::<S, 8>(line, x, &rows, 0..horizontal.taps),
                    4.. => Self::pixels::<S, 4>(line, x, &rows, 0..horizontal.taps),
                    _ => Self::pixels::<S, 1>(line, x, &rows, horizontal.taps_inside(x)),
                }
            };
        }
    }
}

impl<T, const OP: u8> AnyWindow<T, OP> {
    /// Computes all channels of `PIXELS` pixels from `x` on, from these rows and columns of their windows.
    #[inline(always)]
    unsafe fn pixels<S: Simd, const PIXELS: usize>(
        line: &OutputLine,
        x: usize,
        rows: &Range<usize>,
        columns: Range<usize>,
    ) -> usize {
        let ConvShape { channels, vertical, horizontal, .. } = line.conv;
        let padded_channels = channels.next_multiple_of(S::LANES);
        let pixel_step = horizontal.stride * channels;
        for channel in (0..padded_channels / S::LANES).map(|vector| vector * S::LANES) {
            let lanes = channels - channel;
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                let mut sums = [[S::splat(if OP == MAX { f32::NEG_INFINITY } else { 0.0 })]; PIXELS];
                for row in rows.clone() {
                    for pass in 0..line.passes {
                        line.rotate(&mut sums);
                        let input_y = line.y * vertical.stride + row * vertical.dilation - vertical.before;
                        for column in columns.clone() {
                            let input_x = x * horizontal.stride + column * horizontal.dilation - horizontal.before;
                            let first =
                                line.image.cast::<T>().add((input_y * horizontal.input + input_x) * channels + channel);
                            let tap =
                                ((pass * vertical.taps + row) * horizontal.taps + column) * padded_channels + channel;
                            let weight = if OP == WEIGHTED { S::load(line.weights.add(tap)) } else { S::splat(1.0) };
                            for (pixel, [sum]) in sums.iter_mut().enumerate() {
                                let value = load::<S, T>(first.add(pixel * pixel_step), lanes);
                                *sum = if OP == MAX { sum.max(value) } else { value.mul_add(weight, *sum) };
                            }
                        }
                    }
                }
                line.target.store(sums, TileOrigin { row: x, column: channel, last_lanes: lanes });
            }
        }
        PIXELS
    }
}

/// A weighted window with `TAPS` neighbouring taps in each line, which moves by `STRIDE`.
struct SlidingWindow<T, const TAPS: usize, const STRIDE: usize>(T);

/// The pixels that a [`SlidingWindow`] computes at once.
const RUN: usize = 8;

impl<T, const TAPS: usize, const STRIDE: usize> SimdKernel for SlidingWindow<T, TAPS, STRIDE> {
    type Args = OutputLine;

    #[inline(always)]
    unsafe fn run<S: Simd>(line: &OutputLine) {
        let ConvShape { channels, vertical, horizontal, .. } = line.conv;
        let rows = vertical.taps_inside(line.y);
        for x in (0..horizontal.output).step_by(RUN) {
            let is_inside = line.interior.start <= x && x + RUN <= line.interior.end;
            let whole = if is_inside { channels - channels % S::LANES } else { 0 };
            // SAFETY: by the caller's contract; inputs are taken unchecked only where all are inside.
            unsafe {
                Self::pixels::<S, true>(line, x, &rows, 0..whole);
                Self::pixels::<S, false>(line, x, &rows, whole..channels);
            }
        }
    }
}

impl<T, const TAPS: usize, const STRIDE: usize> SlidingWindow<T, TAPS, STRIDE> {
    /// Computes some channels of a run of pixels from `x` on, from these rows of their windows.
    #[inline(always)]
    unsafe fn pixels<S: Simd, const WHOLE: bool>(line: &OutputLine, x: usize, rows: &Range<usize>, part: Range<usize>) {
        let ConvShape { channels, vertical, horizontal, .. } = line.conv;
        let padded_channels = channels.next_multiple_of(S::LANES);
        let first_x = (x * STRIDE).wrapping_sub(horizontal.before);
        for channel in (0..part.len().div_ceil(S::LANES)).map(|vector| part.start + vector * S::LANES) {
            let lanes = if WHOLE { S::LANES } else { channels - channel };
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                let mut sums = [[S::splat(0.0)]; RUN];
                for row in rows.clone() {
                    for pass in 0..line.passes {
                        line.rotate(&mut sums);
                        let input_y = line.y * vertical.stride + row * vertical.dilation - vertical.before;
                        let pixel = (input_y * horizontal.input).wrapping_add(first_x);
                        let first =
                            line.image.cast::<T>().wrapping_add(pixel.wrapping_mul(channels)).wrapping_add(channel);
                        let mut weights = [S::splat(0.0); TAPS];
                        for (tap, weight) in weights.iter_mut().enumerate() {
                            *weight = S::load(
                                line.weights
                                    .add(((pass * vertical.taps + row) * TAPS + tap) * padded_channels + channel),
                            );
                        }
                        // Unrolled by a macro, so that the compiler knows which accumulators each input goes to.
                        macro_rules! columns {
                        ($($column:literal)*) => {$(
                            if $column < (RUN - 1) * STRIDE + TAPS && (WHOLE || first_x.wrapping_add($column) < horizontal.input) {
                                let value = load::<S, T>(first.wrapping_add($column * channels), lanes);
                                for (pixel, [sum]) in sums.iter_mut().enumerate() {
                                    if let Some(&weight) = weights.get(usize::wrapping_sub($column, pixel * STRIDE)) {
                                        *sum = value.mul_add(weight, *sum);
                                    }
                                }
                            }
                        )*};
                    }
                        columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
                    }
                }
                let origin = TileOrigin { row: x, column: channel, last_lanes: lanes };
                let [a, b, c, d, e, f, g, _] = sums;
                match horizontal.output - x {
                    left if WHOLE || left >= RUN => line.target.store(sums, origin),
                    7 => line.target.store([a, b, c, d, e, f, g], origin),
                    6 => line.target.store([a, b, c, d, e, f], origin),
                    4 => line.target.store([a, b, c, d], origin),
                    left => {
                        for (row, sum) in (x..).zip([a, b, c, d, e]).take(left) {
                            line.target.store([sum], TileOrigin { row, ..origin });
                        }
                    }
                }
            }
        }
    }
}
