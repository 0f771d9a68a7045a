//! Softmax, in three passes over a row that stays in cache.

use ferrule_runtime::Result;

use super::{launch, rows};
use crate::launch::{Binder, Launch};
use crate::simd::{GROUP, Group, Simd, SimdKernel, math};

/// The rows that go through each pass together, so that the waits at their ends overlap.
const INTERLEAVED_ROWS: usize = 4;

/// Even the least subnormal result is kept.
const KEEP_SUBNORMALS: f32 = 32.0;

/// Results below 2⁻¹⁰⁰ are 0, for a product that subnormal operands would slow down many times.
pub(crate) const DROPS_NEGLIGIBLE: f32 = -26.0;

/// `count` rows, `pitch` apart. The output may be the input.
pub(crate) struct SoftmaxArgs {
    pub(crate) input: *const f32,
    pub(crate) output: *mut f32,
    pub(crate) len: usize,
    pub(crate) count: usize,
    pub(crate) pitch: usize,
    /// [`KEEP_SUBNORMALS`] or [`DROPS_NEGLIGIBLE`]: the powers are scaled by 2 to this, and those below 2⁻¹²⁶ are 0.
    pub(crate) exponent: f32,
}

pub(crate) fn bind(binder: Binder<'_>) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let (len, count) = binder.rows()?;
    let softmax = binder.engine.level.dispatch::<SoftmaxArgs>();
    Ok(launch(move |frame| {
        let input = frame.start(&input);
        let output = frame.start(&output);
        frame.split(count, 4 * len, |rows, _| {
            let input = input.at(rows.start * len);
            let output = output.at(rows.start * len);
            // SAFETY: both operands are dense, and each task has rows of its own.
            unsafe {
                softmax(&SoftmaxArgs { input, output, len, count: rows.len(), pitch: len, exponent: KEEP_SUBNORMALS })
            };
        });
        Ok(())
    }))
}

impl SimdKernel for SoftmaxArgs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { input, output, len, count, pitch, exponent }: &Self) {
        let interleaved = if len <= 1024 { INTERLEAVED_ROWS } else { 1 };
        for first in (0..count).step_by(interleaved) {
            let mut numbers = [0.0; INTERLEAVED_ROWS];
            let group = first..count.min(first + interleaved);
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                for (row, max) in group.clone().zip(&mut numbers) {
                    // A NaN that this misses still spoils the sum.
                    *max = rows::fold::<S>(
                        input.add(row * pitch),
                        len,
                        #[inline(always)]
                        |max, x| max.max_or(x),
                    );
                }
                for (row, number) in group.clone().zip(&mut numbers) {
                    *number =
                        exponentials(input.add(row * pitch), output.add(row * pitch), len, S::splat(*number), exponent)
                            .recip() as f32;
                }
                for (row, scale) in group.zip(numbers) {
                    let output = output.add(row * pitch);
                    let scale = S::splat(scale);
                    let whole = len - len % S::LANES;
                    for at in (0..len / S::LANES).map(|vector| vector * S::LANES) {
                        (S::load(output.add(at)) * scale).store(output.add(at));
                    }
                    if whole < len {
                        (S::load_part(output.add(whole), len - whole) * scale)
                            .store_part(output.add(whole), len - whole);
                    }
                }
            }
        }
    }
}

/// Writes `exp(x − max) · 2^exponent` for a row, and gives the sum.
#[inline(always)]
unsafe fn exponentials<S: Simd>(input: *const f32, output: *mut f32, len: usize, max: S, exponent: f32) -> f64 {
    let step = GROUP * S::LANES;
    let mut total = 0.0;
    let whole = len - len % step;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        for first in (0..whole).step_by(rows::CHUNK) {
            let mut sum = max.of(0.0);
            for at in (0..rows::CHUNK.min(whole - first) / step).map(|group| first + group * step) {
                let powers @ Group([a, b, c, d]) =
                    math::scaled_exp_of_negative(Group::load(input.add(at)) - Group([max; GROUP]), exponent);
                powers.store(output.add(at));
                sum = sum + ((a + b) + (c + d));
            }
            total += f64::from(sum.sum());
        }
        let output = output.add(whole);
        let rest = len - whole;
        total
            + rows::sum::<S>(
                input.add(whole),
                rest,
                f32::NEG_INFINITY,
                #[inline(always)]
                |x, at| {
                    let power = math::scaled_exp_of_negative(x - max, exponent);
                    power.store_up_to(output.add(at), rest - at);
                    power
                },
            )
    }
}
