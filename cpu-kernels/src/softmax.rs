//! Three-pass softmax: the maximum, the exponentials and their sum, then the division. Compare
//! `rten-vecmath/src/softmax.rs` in robertknight/rten.
//!
//! Rows are contiguous, and stay in cache from pass to pass. Short rows go through each pass four at a time.

use crate::context::Context;
use crate::memory::Address;
use crate::rows;
use crate::simd::{GROUP, Group, Simd, SimdKernel, math};

/// The rows that go through each pass together, so that the latencies of their final reductions overlap.
const INTERLEAVED_ROWS: usize = 4;

/// Even the least subnormal result is kept.
const KEEP_SUBNORMALS: f32 = 32.0;

/// Results below 2⁻¹⁰⁰ are flushed to 0, since subnormal operands would slow a following GEMM down many times.
pub(crate) const FLUSH_TINY: f32 = -26.0;

/// `count` rows, `pitch` apart. The output may be the input.
pub(crate) struct SoftmaxArgs {
    pub(crate) input: *const f32,
    pub(crate) output: *mut f32,
    pub(crate) len: usize,
    pub(crate) count: usize,
    pub(crate) pitch: usize,
    /// [`KEEP_SUBNORMALS`] or [`FLUSH_TINY`]: the exponentials are scaled by 2 to this, and those below 2⁻¹²⁶ are 0.
    pub(crate) exponent: f32,
}

/// Computes the softmax of `count` rows of `len` elements each.
///
/// # Safety
/// `input` and `output` are dense `f32` matrices of that size, which are the same or do not overlap. `len` is not 0.
pub unsafe fn softmax(context: &Context<'_>, input: Address, output: Address, count: usize, len: usize) {
    let kernel = context.engine.level().dispatch::<SoftmaxArgs>();
    context.split(count, 4 * len, |rows, _| {
        let input = input.at(rows.start * len);
        let output = output.at(rows.start * len);
        // SAFETY: both operands are dense, and each task has rows of its own.
        unsafe {
            kernel(&SoftmaxArgs { input, output, len, count: rows.len(), pitch: len, exponent: KEEP_SUBNORMALS })
        };
    });
}

/// Like [`softmax`], for its logarithm.
///
/// # Safety
/// As for [`softmax`].
pub unsafe fn log_softmax(context: &Context<'_>, input: Address, output: Address, count: usize, len: usize) {
    let kernel = context.engine.level().dispatch::<LogSoftmaxRow>();
    context.split(count, 4 * len, |rows, _| {
        for row in rows {
            // SAFETY: both operands are dense, and each task has rows of its own.
            unsafe { kernel(&LogSoftmaxRow { input: input.at(row * len), output: output.at(row * len), len }) };
        }
    });
}

struct LogSoftmaxRow {
    input: *const f32,
    output: *mut f32,
    len: usize,
}

impl SimdKernel for LogSoftmaxRow {
    type Args = Self;

    /// The greatest terms, which are 1, are counted apart. That keeps the digits of the others.
    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { input, output, len }: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let max = S::splat(rows::max::<S>(input, len, 1.0));
            let others = rows::sum::<S>(
                input,
                len,
                f32::NEG_INFINITY,
                #[inline(always)]
                |x, _| x.if_less(max, math::exp(x - max), x - max),
            );
            let ties = rows::sum::<S>(
                input,
                len,
                f32::NEG_INFINITY,
                #[inline(always)]
                |x, _| x.if_less(max, x.of(0.0), x.of(1.0)),
            );
            let logarithm = max.of(((others + (ties - 1.0)) as f32).ln_1p());
            for at in (0..len.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                (S::load_up_to(input.add(at), len - at) - max - logarithm).store_up_to(output.add(at), len - at);
            }
        }
    }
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
                    // A NaN that this misses still makes the sum NaN.
                    *max = rows::greatest_lane(rows::fold::<S>(
                        input.add(row * pitch),
                        len,
                        #[inline(always)]
                        |max, x| max.max_or(x),
                    ));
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
