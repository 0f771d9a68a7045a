//! The softmax between the two `bf16` GEMMs of attention. Its weights are stored as `bf16`, so a short polynomial does
//! for the exponential. They are not divided by their sum: the far fewer results are, after the second GEMM.

use crate::epilogue::{OutputBlock, TileOrigin};
use crate::memory::Plane;
use crate::rows;
use crate::simd::{GROUP, Group, Simd, SimdKernel, math};

/// Writes `exp(score − max)` for each row, in lines of two vectors. The last line of a row is padded with zeros.
pub(super) struct Weights {
    /// Each row is followed by room to pad it to whole lines.
    pub(super) scores: Plane,
    pub(super) len: usize,
    /// Where each row of weights starts, the line that takes its first score, and the words from one line to the next.
    pub(super) rows: *const [*const f32],
    pub(super) first_line: usize,
    pub(super) line_stride: usize,
    /// Takes the reciprocal of each row's sum.
    pub(super) factors: *mut f32,
    pub(super) safe_softmax: bool,
}

impl SimdKernel for Weights {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { scores, len, rows, first_line, line_stride, factors, safe_softmax }: &Self) {
        if const { !S::HAS_BF16 } {
            unreachable!("no bf16 GEMM is planned for a level without one");
        }
        let line = 2 * S::LANES;
        let lines = len.div_ceil(line);
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            // The maxima come first, so that the latencies of their reductions overlap.
            for row in 0..rows.len() {
                let scores = scores.at::<f32>(row, 0);
                // A NaN that this misses still makes the sum NaN.
                factors.add(row).write(rows::greatest_lane(rows::fold::<S>(
                    scores,
                    len,
                    #[inline(always)]
                    |max, x| max.max_or(x),
                )));
                for at in [len, len + S::LANES].into_iter().filter(|&at| at < lines * line) {
                    S::splat(f32::NEG_INFINITY).store_up_to(scores.add(at), lines * line - at);
                }
            }
            for (row, weights) in (*rows).iter().enumerate() {
                let scores = scores.at::<f32>(row, 0);
                let weights = |line: usize| weights.add((first_line + line) * line_stride).cast_mut().cast::<u8>();
                let max = S::splat(factors.add(row).read());
                let mut sum = S::splat(0.0);
                for first in (0..lines / 2).map(|pair| 2 * pair) {
                    let Group([a, b, c, d]) =
                        math::rough_exp_of_negative(Group::load(scores.add(first * line)) - Group([max; GROUP]));
                    a.store_rounded(b, weights(first), line);
                    c.store_rounded(d, weights(first + 1), line);
                    sum = sum + ((a + b) + (c + d));
                }
                if lines % 2 == 1 {
                    let last = scores.add((lines - 1) * line);
                    let a = math::rough_exp_of_negative(S::load(last) - max);
                    let b = math::rough_exp_of_negative(S::load(last.add(S::LANES)) - max);
                    a.store_rounded(b, weights(lines - 1), line);
                    sum = sum + (a + b);
                }
                let mut factor = sum.sum().recip();
                if safe_softmax && factor.is_nan() {
                    factor = 0.0;
                    for line in 0..lines {
                        S::splat(0.0).store(weights(line).cast());
                    }
                }
                factors.add(row).write(factor);
            }
        }
    }
}

/// Stores each row of `sums` times its factor.
pub(super) struct Normalize {
    pub(super) sums: Plane,
    pub(super) columns: usize,
    pub(super) factors: *const [f32],
    pub(super) target: *const OutputBlock,
}

impl SimdKernel for Normalize {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { sums, columns, factors, target }: &Self) {
        // SAFETY: the caller's sums and target hold the columns, and a row for each factor.
        unsafe {
            for (row, &factor) in (*factors).iter().enumerate() {
                for column in (0..columns).step_by(S::LANES) {
                    let last_lanes = columns - column;
                    let result = S::load_up_to(sums.at(row, column), last_lanes) * S::splat(factor);
                    (*target).store([[result]], TileOrigin { row, column, last_lanes });
                }
            }
        }
    }
}
