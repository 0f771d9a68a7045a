//! The transcendental functions of `f64`, of which Vulkan has none. They follow [those of `f32`](super::elementary)
//! with longer series, and are made for accuracy, not speed.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, SQRT_2};

use cubecl::prelude::*;

use super::elementary::polynomial;

/// ln 2 in two parts, the first so short that its product with an exponent is exact.
const LN_2_HIGH: f64 = f64::from_bits(LN_2.to_bits() >> 21 << 21);
const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;

/// Taylor's series of `(2·atanh(s) − 2s) / s³` in `s²`, and of `atan(s) / s` in `−s²`.
const ATANH: &[f64] = &over_odd_numbers::<11>(2.0, 3);
const ATAN: &[f64] = &over_odd_numbers::<21>(1.0, 1);

const fn over_odd_numbers<const N: usize>(numerator: f64, first: usize) -> [f64; N] {
    let mut terms = [0.0; N];
    let mut i = 0;
    while i < N {
        terms[i] = numerator / (first + 2 * i) as f64;
        i += 1;
    }
    terms
}

/// Taylor's series of `erf(x) / x` in `x²`.
const ERF_NEAR: &[f64] = &{
    let mut terms = [0.0; 18];
    let mut factor = FRAC_2_SQRT_PI;
    let mut i = 0;
    while i < terms.len() {
        terms[i] = factor / (2 * i + 1) as f64;
        i += 1;
        factor /= -(i as f64);
    }
    terms
};

/// A Chebyshev fit of `erfc(x) · e^(x²)` in `2 / (2 + x) − ½`, for `x` from 1 to 6.
const ERF_FAR: &[f64] = &[
    0.2553956763105057,
    0.854371694827917,
    0.9666327769699505,
    0.6318286481257015,
    0.059726278426503174,
    -0.2239187756544184,
    -0.05421715986825813,
    0.12569307026868115,
    0.01114947932113378,
    -0.0892747635571545,
    0.028221801222838593,
    0.05660821057927752,
    -0.05802532482710367,
    -0.01523242915782166,
    0.0679330149706709,
    0.007301134995856917,
];

/// The low and the high half of a value's bits, which need no 64-bit integers.
type Words = Vector<i32, Const<2>>;

#[cube]
pub(super) fn with_high_word(x: f64, high: i32) -> f64 {
    let mut words = Words::reinterpret(x);
    words.insert(1usize, high);
    f64::reinterpret(words)
}

#[cube]
pub(super) fn high_word(x: f64) -> i32 {
    Words::reinterpret(x).extract(1usize)
}

#[cube]
pub(super) fn low_word(x: f64) -> u32 {
    u32::reinterpret(Words::reinterpret(x).extract(0usize))
}

/// `x` with only its first 26 bits, so that products of such are exact.
#[cube]
fn shortened(x: f64) -> f64 {
    let mut words = Words::reinterpret(x);
    words.insert(0usize, i32::reinterpret(low_word(x) & 0xf800_0000u32));
    f64::reinterpret(words)
}

#[cube]
fn with_sign(magnitude: f64, sign: f64) -> f64 {
    select(high_word(sign) < 0, -magnitude, magnitude)
}

/// Ties go to the even side, which lavapipe's own instruction gets wrong.
#[cube]
pub(super) fn round(x: f64) -> f64 {
    let below = x.abs().floor();
    let rest = x.abs() - below;
    let is_odd = (below * 0.5f64).floor() * 2.0f64 < below;
    with_sign(below + select(rest > 0.5f64 || (rest >= 0.5f64 && is_odd), 1.0f64, 0.0f64), x)
}

#[cube]
fn power_of_two(exponent: i32) -> f64 {
    with_high_word(0.0f64, (exponent + 1023) << 20)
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
    select(x.is_nan(), x, scale(1.0f64 + fraction, exponent))
}

/// `x · 2^exponent`, in two steps so that the result may overflow or vanish.
#[cube]
fn scale(x: f64, exponent: i32) -> f64 {
    let half = exponent >> 1;
    x * power_of_two(half) * power_of_two(exponent - half)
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
    x - s * (x - s * s * polynomial::<f64>(s * s, ATANH))
}

/// A positive, finite `x` as `2^exponent · (1 + rest)`, with `1 + rest` between √½ and √2.
#[cube]
fn split(x: f64) -> (f64, f64) {
    let subnormal = x < f64::MIN_POSITIVE;
    let normal = select(subnormal, x * power_of_two(64i32), x);
    let exponent = (high_word(normal) - comptime![(FRAC_1_SQRT_2.to_bits() >> 32) as i32]) >> 20;
    let mantissa = with_high_word(normal, high_word(normal) - (exponent << 20));
    (f64::cast_from(select(subnormal, exponent - 64, exponent)), mantissa - 1.0f64)
}

/// The power of a positive, finite `base`. The logarithm's error would be magnified, so its leading terms are
/// multiplied exactly, and each part of the product gets an exponential of its own.
#[cube]
pub(super) fn finite_power(base: f64, y: f64) -> f64 {
    let (exponent, f) = split(base);
    let y = clamp(y, -1e19f64, 1e19f64);
    let s = f / (2.0f64 + f);
    let y_high = shortened(y);
    let f_high = shortened(f);
    let s_high = shortened(s);
    let s_low = fma(-s_high, f - f_high, fma(-s_high, f_high, fma(s_high, -2.0f64, f))) / (2.0f64 + f);
    let tail = fma(s * s * s, polynomial::<f64>(s * s, ATANH), 2.0f64 * s_low);

    let twos = clamp(y_high * exponent, -1e5f64, 1e5f64);
    let whole = twos.round();
    let small = fma(y - y_high, exponent, twos - whole) * LN_2 + fma(y - y_high, 2.0f64 * s_high, y * tail);
    let (first, first_twos) = reduce(y_high * 2.0f64 * s_high);
    let (second, second_twos) = reduce(clamp(small, -30.0f64, 30.0f64));
    let all = clamp(i32::cast_from(whole) + first_twos + second_twos, -1100i32, 1100i32);
    scale(1.0f64 + fma(first, second, first + second), all)
}

#[cube]
pub(super) fn log(x: f64) -> f64 {
    let (exponent, rest) = split(x);
    let finite = fma(exponent, LN_2_HIGH, fma(exponent, LN_2_LOW, log_near_one(rest)));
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

#[cube]
pub(super) fn erf(x: f64) -> f64 {
    let size = min(x.abs(), 6.0f64);
    let far = 1.0f64 - exp(-size * size) * polynomial::<f64>(2.0f64 / (2.0f64 + size) - 0.5f64, ERF_FAR);
    select(x.abs() >= 1.0f64, with_sign(far, x), x * polynomial::<f64>(x * x, ERF_NEAR))
}

#[cube]
pub(super) fn atan(x: f64) -> f64 {
    let size = x.abs();
    let large = size > comptime![SQRT_2 + 1.0];
    let medium = size > comptime![SQRT_2 - 1.0];
    let rest = select(large, -1.0f64 / size, select(medium, (size - 1.0f64) / (size + 1.0f64), size));
    let start = select(large, FRAC_PI_2, select(medium, FRAC_PI_4, 0.0f64));
    with_sign(fma(rest, polynomial::<f64>(-rest * rest, ATAN), start), x)
}
