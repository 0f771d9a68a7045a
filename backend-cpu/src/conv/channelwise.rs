//! Windows that stay within their channel: depthwise convolution and pooling.
//!
//! A vector holds neighbouring channels. Away from the sides, eight pixels of a line are folded at once, so that
//! they share each load of a weight and hide each other's latency. Taps in the padding are skipped.
//! The common sizes of a depthwise window have [loops of their own](SlidingWindow), which load each input once for all taps.

use std::ops::Range;

use ferrule_runtime::Result;

use super::{CHANNELS_LAST, ConvAxis, ConvShape};
use crate::epilogue::{OutputBlock, ProgramEpilogue, Region, TileOrigin};
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::simd::{KernelFn, Simd, SimdKernel};
use crate::weights::PackedInput;

pub(super) enum WindowOp {
    /// By weights that are packed as one row of channels for each tap.
    Weighted(PackedInput),
    Sum,
    Max,
}

const WEIGHTED: u8 = 0;
const SUM: u8 = 1;
const MAX: u8 = 2;

struct Depthwise {
    conv: ConvShape,
    image: View,
    op: WindowOp,
    entry: KernelFn<OutputLine>,
    /// The output columns whose windows lie wholly in the image.
    interior: Range<usize>,
    epilogue: ProgramEpilogue,
}

/// One line of the output.
struct OutputLine {
    conv: ConvShape,
    interior: Range<usize>,
    /// The line's image.
    image: *const f32,
    weights: *const f32,
    y: usize,
    target: OutputBlock,
}

pub(super) fn bind(
    binder: Binder<'_>,
    image: View,
    op: WindowOp,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let conv = ConvShape::bind(binder, &image)?;
    let level = binder.engine.level;
    let entry = match (&op, conv.horizontal) {
        (WindowOp::Weighted(_), ConvAxis { taps: 3, stride: 1, dilation: 1, .. }) => {
            level.dispatch::<SlidingWindow<3, 1>>()
        }
        (WindowOp::Weighted(_), ConvAxis { taps: 3, stride: 2, dilation: 1, .. }) => {
            level.dispatch::<SlidingWindow<3, 2>>()
        }
        (WindowOp::Weighted(_), ConvAxis { taps: 5, stride: 1, dilation: 1, .. }) => {
            level.dispatch::<SlidingWindow<5, 1>>()
        }
        (WindowOp::Weighted(_), ConvAxis { taps: 5, stride: 2, dilation: 1, .. }) => {
            level.dispatch::<SlidingWindow<5, 2>>()
        }
        (WindowOp::Weighted(_), ConvAxis { taps: 7, stride: 1, dilation: 1, .. }) => {
            level.dispatch::<SlidingWindow<7, 1>>()
        }
        (WindowOp::Weighted(_), _) => level.dispatch::<AnyWindow<WEIGHTED>>(),
        (WindowOp::Sum, _) => level.dispatch::<AnyWindow<SUM>>(),
        (WindowOp::Max, _) => level.dispatch::<AnyWindow<MAX>>(),
    };
    let horizontal = conv.horizontal;
    let ends_inside =
        (horizontal.before + horizontal.input).saturating_sub((horizontal.taps - 1) * horizontal.dilation);
    let interior =
        horizontal.before.div_ceil(horizontal.stride)..ends_inside.div_ceil(horizontal.stride).min(horizontal.output);
    let epilogue = ProgramEpilogue::bind(binder, &CHANNELS_LAST, (1, horizontal.output * conv.channels), workspace)?;
    Ok(Box::new(Depthwise { conv, image, op, entry, interior, epilogue }))
}

impl Launch for Depthwise {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let conv @ ConvShape { batch, channels, vertical, horizontal, .. } = self.conv;
        let images = frame.start(&self.image);
        let weights = if let WindowOp::Weighted(packed) = &self.op { packed.get(frame) } else { images };
        let work = (horizontal.output * channels).saturating_mul(vertical.taps * horizontal.taps) / 4;
        frame.split(batch * vertical.output, work, |lines, thread| {
            for line in lines {
                let region =
                    Region { rows: line * horizontal.output..(line + 1) * horizontal.output, columns: 0..channels };
                let target = self.epilogue.open(frame, thread, 0, &region);
                let image = images.at(line / vertical.output * vertical.input * horizontal.input * channels);
                let interior = self.interior.clone();
                let y = line % vertical.output;
                // SAFETY: only taps inside the image are read, and the line is this task's own.
                unsafe {
                    (self.entry)(&OutputLine { conv, interior, image, weights: weights.at(0), y, target });
                    self.epilogue.close(frame, thread, &target, &region);
                }
            }
        });
        Ok(())
    }
}

struct AnyWindow<const OP: u8>;

impl<const OP: u8> SimdKernel for AnyWindow<OP> {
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

impl<const OP: u8> AnyWindow<OP> {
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
                    let input_y = line.y * vertical.stride + row * vertical.dilation - vertical.before;
                    for column in columns.clone() {
                        let input_x = x * horizontal.stride + column * horizontal.dilation - horizontal.before;
                        let first = line.image.add((input_y * horizontal.input + input_x) * channels + channel);
                        let tap = (row * horizontal.taps + column) * padded_channels + channel;
                        let weight = if OP == WEIGHTED { S::load(line.weights.add(tap)) } else { S::splat(1.0) };
                        for (pixel, [sum]) in sums.iter_mut().enumerate() {
                            let value = S::load_up_to(first.add(pixel * pixel_step), lanes);
                            *sum = if OP == MAX { sum.max(value) } else { value.mul_add(weight, *sum) };
                        }
                    }
                }
                line.target.store(sums, TileOrigin { row: x, column: channel, last_lanes: lanes });
            }
        }
        PIXELS
    }
}

/// A weighted window of `TAPS` adjacent taps in each line, which moves by `STRIDE`.
struct SlidingWindow<const TAPS: usize, const STRIDE: usize>;

/// The pixels that it computes at once.
const RUN: usize = 8;

impl<const TAPS: usize, const STRIDE: usize> SimdKernel for SlidingWindow<TAPS, STRIDE> {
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

impl<const TAPS: usize, const STRIDE: usize> SlidingWindow<TAPS, STRIDE> {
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
                    let input_y = line.y * vertical.stride + row * vertical.dilation - vertical.before;
                    let pixel = (input_y * horizontal.input).wrapping_add(first_x);
                    let first = line.image.wrapping_add(pixel.wrapping_mul(channels)).wrapping_add(channel);
                    let mut weights = [S::splat(0.0); TAPS];
                    for (tap, weight) in weights.iter_mut().enumerate() {
                        *weight = S::load(line.weights.add((row * TAPS + tap) * padded_channels + channel));
                    }
                    // Spelled out, so that it is known which sums each input goes to.
                    macro_rules! columns {
                        ($($column:literal)*) => {$(
                            if $column < (RUN - 1) * STRIDE + TAPS && (WHOLE || first_x.wrapping_add($column) < horizontal.input) {
                                let value = S::load_up_to(first.wrapping_add($column * channels), lanes);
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
