//! Windows that stay within their channel: depthwise convolution and pooling.
//!
//! A vector holds neighbouring channels. Away from the sides, eight pixels of a line are folded at once, so that
//! they share each load of a weight and hide each other's latency. Taps in the padding are skipped.
//! The common sizes of a depthwise window have [loops of their own](Sliding), which load each input once for all taps.

use std::ops::Range;

use ferrule_runtime::Result;

use super::{Axis, CHANNELS_LAST, Geometry};
use crate::epilogue::{Corner, Epilogue, Region, Target};
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::simd::{Entry, Routine, Simd};
use crate::weights::Packed;

pub(super) enum Fold {
    /// By weights that are packed as one row of channels for each tap.
    Weighted(Packed),
    Sum,
    Max,
}

const WEIGHTED: u8 = 0;
const SUM: u8 = 1;
const MAX: u8 = 2;

struct Channelwise {
    geometry: Geometry,
    picture: View,
    fold: Fold,
    entry: Entry<Line>,
    /// The output columns whose windows lie wholly in the picture.
    interior: Range<usize>,
    epilogue: Epilogue,
}

/// One line of the output.
struct Line {
    geometry: Geometry,
    interior: Range<usize>,
    /// The line's picture.
    picture: *const f32,
    weights: *const f32,
    y: usize,
    target: Target,
}

pub(super) fn bind(
    binder: Binder<'_>,
    picture: View,
    fold: Fold,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let geometry = Geometry::bind(binder, &picture)?;
    let level = binder.engine.level;
    let entry = match (&fold, geometry.across) {
        (Fold::Weighted(_), Axis { taps: 3, stride: 1, dilation: 1, .. }) => level.entry::<Sliding<3, 1>>(),
        (Fold::Weighted(_), Axis { taps: 3, stride: 2, dilation: 1, .. }) => level.entry::<Sliding<3, 2>>(),
        (Fold::Weighted(_), Axis { taps: 5, stride: 1, dilation: 1, .. }) => level.entry::<Sliding<5, 1>>(),
        (Fold::Weighted(_), Axis { taps: 5, stride: 2, dilation: 1, .. }) => level.entry::<Sliding<5, 2>>(),
        (Fold::Weighted(_), Axis { taps: 7, stride: 1, dilation: 1, .. }) => level.entry::<Sliding<7, 1>>(),
        (Fold::Weighted(_), _) => level.entry::<Folding<WEIGHTED>>(),
        (Fold::Sum, _) => level.entry::<Folding<SUM>>(),
        (Fold::Max, _) => level.entry::<Folding<MAX>>(),
    };
    let across = geometry.across;
    let ends_inside = (across.before + across.input).saturating_sub((across.taps - 1) * across.dilation);
    let interior = across.before.div_ceil(across.stride)..ends_inside.div_ceil(across.stride).min(across.output);
    let epilogue = Epilogue::bind(binder, &CHANNELS_LAST, (1, across.output * geometry.channels), workspace)?;
    Ok(Box::new(Channelwise { geometry, picture, fold, entry, interior, epilogue }))
}

impl Launch for Channelwise {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let geometry @ Geometry { batch, channels, down, across, .. } = self.geometry;
        let pictures = frame.start(&self.picture);
        let weights = if let Fold::Weighted(packed) = &self.fold { packed.get(frame) } else { pictures };
        let work = (across.output * channels).saturating_mul(down.taps * across.taps) / 4;
        frame.split(batch * down.output, work, |lines, thread| {
            for line in lines {
                let region = Region { rows: line * across.output..(line + 1) * across.output, columns: 0..channels };
                let target = self.epilogue.open(frame, thread, 0, &region);
                let picture = pictures.at(line / down.output * down.input * across.input * channels);
                let interior = self.interior.clone();
                let y = line % down.output;
                // SAFETY: only taps inside the picture are read, and the line is this task's own.
                unsafe {
                    (self.entry)(&Line { geometry, interior, picture, weights: weights.at(0), y, target });
                    self.epilogue.close(frame, thread, &target, &region);
                }
            }
        });
        Ok(())
    }
}

struct Folding<const FOLD: u8>;

impl<const FOLD: u8> Routine for Folding<FOLD> {
    type Args = Line;

    #[inline(always)]
    unsafe fn run<S: Simd>(line: &Line) {
        let Geometry { down, across, .. } = line.geometry;
        let rows = down.taps_inside(line.y);
        let mut x = 0;
        while x < across.output {
            let run = if line.interior.contains(&x) { line.interior.end - x } else { 0 };
            // SAFETY: the caller's; several pixels are taken at once only where all their taps are inside.
            x += unsafe {
                match run {
                    8.. => Self::pixels::<S, 8>(line, x, &rows, 0..across.taps),
                    4.. => Self::pixels::<S, 4>(line, x, &rows, 0..across.taps),
                    _ => Self::pixels::<S, 1>(line, x, &rows, across.taps_inside(x)),
                }
            };
        }
    }
}

impl<const FOLD: u8> Folding<FOLD> {
    /// Computes all channels of `PIXELS` pixels from `x` on, from these rows and columns of their windows.
    #[inline(always)]
    unsafe fn pixels<S: Simd, const PIXELS: usize>(
        line: &Line,
        x: usize,
        rows: &Range<usize>,
        columns: Range<usize>,
    ) -> usize {
        let Geometry { channels, down, across, .. } = line.geometry;
        let padded_channels = channels.next_multiple_of(S::LANES);
        let pixel_step = across.stride * channels;
        for channel in (0..padded_channels / S::LANES).map(|vector| vector * S::LANES) {
            let lanes = channels - channel;
            // SAFETY: the caller's.
            unsafe {
                let mut sums = [[S::splat(if FOLD == MAX { f32::NEG_INFINITY } else { 0.0 })]; PIXELS];
                for row in rows.clone() {
                    let input_y = line.y * down.stride + row * down.dilation - down.before;
                    for column in columns.clone() {
                        let input_x = x * across.stride + column * across.dilation - across.before;
                        let first = line.picture.add((input_y * across.input + input_x) * channels + channel);
                        let tap = (row * across.taps + column) * padded_channels + channel;
                        let weight = if FOLD == WEIGHTED { S::load(line.weights.add(tap)) } else { S::splat(1.0) };
                        for (pixel, [sum]) in sums.iter_mut().enumerate() {
                            let value = S::load_up_to(first.add(pixel * pixel_step), lanes);
                            *sum = if FOLD == MAX { sum.max(value) } else { value.mul_add(weight, *sum) };
                        }
                    }
                }
                line.target.store(sums, Corner { row: x, column: channel, last_lanes: lanes });
            }
        }
        PIXELS
    }
}

/// A weighted window of `TAPS` adjacent taps in each line, which moves by `STRIDE`.
struct Sliding<const TAPS: usize, const STRIDE: usize>;

/// The pixels that it computes at once.
const RUN: usize = 8;

impl<const TAPS: usize, const STRIDE: usize> Routine for Sliding<TAPS, STRIDE> {
    type Args = Line;

    #[inline(always)]
    unsafe fn run<S: Simd>(line: &Line) {
        let Geometry { channels, down, across, .. } = line.geometry;
        let rows = down.taps_inside(line.y);
        for x in (0..across.output).step_by(RUN) {
            let is_inside = line.interior.start <= x && x + RUN <= line.interior.end;
            let whole = if is_inside { channels - channels % S::LANES } else { 0 };
            // SAFETY: the caller's; inputs are taken unchecked only where all are inside.
            unsafe {
                Self::pixels::<S, true>(line, x, &rows, 0..whole);
                Self::pixels::<S, false>(line, x, &rows, whole..channels);
            }
        }
    }
}

impl<const TAPS: usize, const STRIDE: usize> Sliding<TAPS, STRIDE> {
    /// Computes some channels of a run of pixels from `x` on, from these rows of their windows.
    #[inline(always)]
    unsafe fn pixels<S: Simd, const WHOLE: bool>(line: &Line, x: usize, rows: &Range<usize>, part: Range<usize>) {
        let Geometry { channels, down, across, .. } = line.geometry;
        let padded_channels = channels.next_multiple_of(S::LANES);
        let first_x = (x * STRIDE).wrapping_sub(across.before);
        for channel in (0..part.len().div_ceil(S::LANES)).map(|vector| part.start + vector * S::LANES) {
            let lanes = if WHOLE { S::LANES } else { channels - channel };
            // SAFETY: the caller's.
            unsafe {
                let mut sums = [[S::splat(0.0)]; RUN];
                for row in rows.clone() {
                    let input_y = line.y * down.stride + row * down.dilation - down.before;
                    let pixel = (input_y * across.input).wrapping_add(first_x);
                    let first = line.picture.wrapping_add(pixel.wrapping_mul(channels)).wrapping_add(channel);
                    let mut weights = [S::splat(0.0); TAPS];
                    for (tap, weight) in weights.iter_mut().enumerate() {
                        *weight = S::load(line.weights.add((row * TAPS + tap) * padded_channels + channel));
                    }
                    // Spelled out, so that it is known which sums each input goes to.
                    macro_rules! columns {
                        ($($column:literal)*) => {$(
                            if $column < (RUN - 1) * STRIDE + TAPS && (WHOLE || first_x.wrapping_add($column) < across.input) {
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
                let corner = Corner { row: x, column: channel, last_lanes: lanes };
                let [a, b, c, d, e, f, g, _] = sums;
                match across.output - x {
                    left if WHOLE || left >= RUN => line.target.store(sums, corner),
                    7 => line.target.store([a, b, c, d, e, f, g], corner),
                    6 => line.target.store([a, b, c, d, e, f], corner),
                    4 => line.target.store([a, b, c, d], corner),
                    left => {
                        for (row, sum) in (x..).zip([a, b, c, d, e]).take(left) {
                            line.target.store([sum], Corner { row, ..corner });
                        }
                    }
                }
            }
        }
    }
}
