//! Functions of `f64` without branches, so that loops over them vectorise. Each is within 4 units in the last place,
//! unless it says that it serves `f32`.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E};

/// Adding this to a number below 2⁵¹ rounds it to an integer, which the sum's lowest bits then hold.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// π in parts, the first three so short that their products with an integer multiple are exact.
const PI: [f64; 4] =
    [3.141_592_653_468_251_2, 1.215_420_101_260_793_2e-10, 4.044_532_497_422_333e-21, 1.695_685_532_073_78e-31];

/// The magnitude up to which [`sin`] and [`cos`] are accurate.
pub(super) const MAX_ANGLE: f64 = 1e6;

/// ln 2 in two parts, the first so short that its product with an exponent is exact.
const LN_2_HIGH: f64 = f64::from_bits(LN_2.to_bits() >> 21 << 21);
const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;

/// `signⁱ / (first + step·i)!` for each `i`.
const fn taylor<const TERMS: usize>(first: usize, step: usize, sign: f64) -> [f64; TERMS] {
    let mut terms = [0.0; TERMS];
    let mut factorial = 1.0;
    let mut n = 1;
    let mut i = 0;
    while i < TERMS {
        while n < first + step * i {
            n += 1;
            factorial *= n as f64;
        }
        terms[i] = if i % 2 == 0 { 1.0 } else { sign } / factorial;
        i += 1;
    }
    terms
}

/// The even and the odd powers each by Horner's rule, which halves the chain of dependent steps.
#[inline(always)]
fn polynomial<const TERMS: usize>(x: f64, coefficients: [f64; TERMS]) -> f64 {
    let square = x * x;
    let mut even = coefficients[TERMS - 2];
    let mut odd = coefficients[TERMS - 1];
    for pair in (0..TERMS / 2 - 1).rev() {
        even = even * square + coefficients[2 * pair];
        odd = odd * square + coefficients[2 * pair + 1];
    }
    even + odd * x
}

/// The sine of `x − half_turns·π`, negated if `parity` is odd.
#[inline(always)]
fn reduced_sine(x: f64, half_turns: f64, parity: u64) -> f64 {
    let rest = x - half_turns * PI[0] - half_turns * PI[1] - half_turns * PI[2] - half_turns * PI[3];
    let sine = rest * (1.0 - rest * rest * polynomial(rest * rest, const { taylor::<10>(3, 2, -1.0) }));
    f64::from_bits(sine.to_bits() ^ parity << 63)
}

#[inline(always)]
pub(super) fn sin(x: f64) -> f64 {
    let rounded = x * FRAC_1_PI + ROUNDER;
    reduced_sine(x, rounded - ROUNDER, rounded.to_bits())
}

#[inline(always)]
pub(super) fn cos(x: f64) -> f64 {
    let rounded = x * FRAC_1_PI + 0.5 + ROUNDER;
    reduced_sine(x, rounded - ROUNDER - 0.5, rounded.to_bits())
}

/// For a whole `n` in the range of normal exponents.
#[inline(always)]
fn power_of_two(n: f64) -> f64 {
    f64::from_bits((n + (ROUNDER + 1023.0)).to_bits() << 52)
}

#[inline(always)]
pub(super) fn exp(x: f64) -> f64 {
    let x = x.clamp(-746.0, 710.0);
    let n = x * LOG2_E + ROUNDER - ROUNDER;
    let rest = x - n * LN_2_HIGH - n * LN_2_LOW;
    let half = n * 0.5 + ROUNDER - ROUNDER;
    let fraction = rest + rest * rest * polynomial(rest, const { taylor::<12>(2, 1, 1.0) });
    (1.0 + fraction) * power_of_two(half) * power_of_two(n - half)
}

/// For a positive, normal, finite `x`: the exponent, and `2·atanh(s)` of the mantissa.
#[inline(always)]
pub(super) fn log(x: f64) -> f64 {
    const ATANH: [f64; 10] = {
        let mut terms = [0.0; 10];
        let mut i = 0;
        while i < terms.len() {
            terms[i] = 2.0 / (2 * i + 3) as f64;
            i += 1;
        }
        terms
    };
    let biased = x.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits()) >> 52;
    let exponent = f64::from_bits(ROUNDER.to_bits() | biased) - (ROUNDER + 1023.0);
    let f = f64::from_bits(x.to_bits().wrapping_sub(biased.wrapping_sub(1023) << 52)) - 1.0;
    let s = f / (2.0 + f);
    exponent * LN_2_HIGH + (f - (s * (f - s * s * polynomial(s * s, ATANH)) - exponent * LN_2_LOW))
}

/// `eˣ − 1`, by its series where the difference would cancel.
#[inline(always)]
fn expm1(x: f64) -> f64 {
    let series = x * (1.0 + x * polynomial(x, const { taylor::<16>(2, 1, 1.0) }));
    if x.abs() < LN_2 { series } else { exp(x) - 1.0 }
}

#[inline(always)]
pub(super) fn tanh(x: f64) -> f64 {
    let less_one = expm1(-2.0 * x.abs());
    (less_one / (2.0 + less_one)).copysign(x)
}

#[inline(always)]
pub(super) fn sigmoid(x: f64) -> f64 {
    let power = exp(-x.abs());
    (if x < 0.0 { power } else { 1.0 }) / (1.0 + power)
}

/// `log(1 + x)` for a finite `f32` above −1. The sum loses nothing that matters, unless `x` is its own result.
#[inline(always)]
pub(super) fn log1p(x: f64) -> f64 {
    if x.abs() < 1e-8 { x } else { log(1.0 + x) }
}
