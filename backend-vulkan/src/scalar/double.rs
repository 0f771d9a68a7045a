//! The transcendental functions of `f64`, of which Vulkan has none. They follow their `f32` relatives with longer
//! series, and are made for accuracy, not speed.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, SQRT_2};

use cubecl::prelude::*;

/// ln 2 in two parts, the first so short that its product with an exponent is exact.
const LN_2_HIGH: f64 = f64::from_bits(LN_2.to_bits() >> 21 << 21);
const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;

/// The low and the high half of a value's bits, which need no 64-bit integers.
type Words = Vector<i32, Const<2>>;

#[cube]
fn with_high_word(x: f64, high: i32) -> f64 {
    let mut words = Words::reinterpret(x);
    words.insert(1usize, high);
    f64::reinterpret(words)
}

#[cube]
fn high_word(x: f64) -> i32 {
    Words::reinterpret(x).extract(1usize)
}

#[cube]
fn with_sign(magnitude: f64, sign: f64) -> f64 {
    select(high_word(sign) < 0, -magnitude, magnitude)
}

/// Halves go to the even side, which lavapipe's own instruction gets wrong.
#[cube]
pub(super) fn round(x: f64) -> f64 {
    let below = x.abs().floor();
    let (rest, is_odd) = (x.abs() - below, (below * 0.5f64).floor() * 2.0f64 < below);
    with_sign(below + select(rest > 0.5f64 || (rest >= 0.5f64 && is_odd), 1.0f64, 0.0f64), x)
}

#[cube]
fn power_of_two(exponent: i32) -> f64 {
    with_high_word(0.0f64, (exponent + 1023) << 20)
}

/// `Σ xⁱ / (2i + 1)`, which is `atanh(s) / s` for `x = s²` and `atan(s) / s` for `x = −s²`.
#[cube]
fn odd_series(x: f64, #[comptime] terms: usize) -> f64 {
    let mut sum = 0.0f64;
    #[unroll]
    for i in 0..terms {
        sum = fma(sum, x, comptime![1.0 / (2 * (terms - i) - 1) as f64].runtime());
    }
    sum
}

/// Writes `eˣ` as `(1 + fraction) · 2^exponent`.
#[cube]
fn reduce(x: f64) -> (f64, i32) {
    let bounded = clamp(x, -746.0f64, 710.0f64);
    let exponent = (bounded * LOG2_E).round();
    let rest = fma(exponent, comptime![-LN_2_LOW], fma(exponent, comptime![-LN_2_HIGH], bounded));
    let mut fraction = 0.0f64;
    #[unroll]
    for i in 0..13usize {
        fraction = (fraction + 1.0f64) * rest * comptime![1.0 / (13 - i) as f64].runtime();
    }
    (fraction, i32::cast_from(exponent))
}

#[cube]
pub(super) fn exp(x: f64) -> f64 {
    let (fraction, exponent) = reduce(x);
    let half = exponent >> 1;
    select(x.is_nan(), x, (1.0f64 + fraction) * power_of_two(half) * power_of_two(exponent - half))
}

#[cube]
pub(super) fn expm1(x: f64) -> f64 {
    let (fraction, exponent) = reduce(x);
    let power = power_of_two(clamp(exponent, -100i32, 100i32));
    select(x.is_nan() || (exponent > 100), exp(x), fma(power, fraction, power - 1.0f64))
}

/// `ln(1 + x)` for `1 + x` between √½ and √2.
#[cube]
fn log_near_one(x: f64) -> f64 {
    let s = x / (2.0f64 + x);
    2.0f64 * s * odd_series(s * s, 11usize)
}

#[cube]
pub(super) fn log(x: f64) -> f64 {
    let subnormal = x < f64::MIN_POSITIVE;
    let normal = select(subnormal, x * power_of_two(64i32), x);
    let exponent = (high_word(normal) - comptime![(FRAC_1_SQRT_2.to_bits() >> 32) as i32]) >> 20;
    let mantissa = with_high_word(normal, high_word(normal) - (exponent << 20));
    let finite = fma(f64::cast_from(select(subnormal, exponent - 64, exponent)), LN_2, log_near_one(mantissa - 1.0f64));
    let unsigned = select(x.is_nan() || x.is_inf(), x, finite);
    select(x == 0.0f64, f64::NEG_INFINITY, select(x < 0.0f64, f64::NAN, unsigned))
}

#[cube]
pub(super) fn log1p(x: f64) -> f64 {
    let near = select(x.abs() < 1e-20f64, x, log_near_one(x));
    select(x.abs() < 0.29f64, near, log(1.0f64 + x))
}

#[cube]
pub(super) fn tanh(x: f64) -> f64 {
    let grown = expm1(2.0f64 * min(x.abs(), 20.0f64));
    select(x.is_nan(), x, with_sign(grown / (grown + 2.0f64), x))
}

#[cube]
pub(super) fn sigmoid(x: f64) -> f64 {
    let small = exp(-x.abs());
    select(x < 0.0f64, small, 1.0f64) / (1.0f64 + small)
}

#[cube]
pub(super) fn gelu(x: f64) -> f64 {
    x * fma(erf(x * FRAC_1_SQRT_2), 0.5f64, 0.5f64)
}

#[cube]
pub(super) fn gelu_tanh(x: f64) -> f64 {
    x * sigmoid(x * fma(x * x, 0.044715f64, 1.0f64) * comptime![SQRT_2 * FRAC_2_SQRT_PI])
}

/// `2/√π · e^(−x²) · Σ 2ⁱ x^(2i+1) / (2i+1)!!`, whose terms have one sign and so do not cancel.
#[cube]
pub(super) fn erf(x: f64) -> f64 {
    let size = min(x.abs(), 6.0f64);
    let mut term = size;
    let mut sum = size;
    let mut odd = 1.0f64;
    while term > sum * 1e-17f64 {
        odd += 2.0f64;
        term *= 2.0f64 * size * size / odd;
        sum += term;
    }
    let magnitude = select(size < 6.0f64, min(FRAC_2_SQRT_PI * exp(-size * size) * sum, 1.0f64), 1.0f64);
    select(x.is_nan(), x, with_sign(magnitude, x))
}

#[cube]
pub(super) fn atan(x: f64) -> f64 {
    let size = x.abs();
    let (large, medium) = (size > comptime![SQRT_2 + 1.0], size > comptime![SQRT_2 - 1.0]);
    let rest = select(large, -1.0f64 / size, select(medium, (size - 1.0f64) / (size + 1.0f64), size));
    let start = select(large, FRAC_PI_2, select(medium, FRAC_PI_4, 0.0f64));
    with_sign(fma(rest, odd_series(-rest * rest, 21usize), start), x)
}
