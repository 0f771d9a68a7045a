//! Exponentials, logarithms and their relatives, to a few units in the last place (ULP) of an `f32`. They use range
//! reduction and a polynomial, as fdlibm's `e_exp.c` and `e_log.c` do (ported in rust-lang/libm, `exp.rs` and
//! `log.rs`).
//!
//! Vulkan's own functions are allowed errors of up to 2^-11 and need not handle infinities, so only `sqrt` and a
//! well-conditioned `exp` are taken from it.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use cubecl::prelude::*;

/// ln 2 in two parts, the first so short that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Taylor's series of `(eˣ − 1 − x) / x²`.
const EXP: &[f32] = &[1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
/// Taylor's series of `2 atanh(s) / s` in `s²`.
const ATANH: &[f32] = &[2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0];
/// A least-squares fit of `erf(x) / x` in `x²` on [0, 1].
const ERF_NEAR: &[f32] =
    &[FRAC_2_SQRT_PI, -0.376_126_26, 0.112_835_97, -0.026_854_329, 5.189_312e-3, -8.018_855e-4, 7.882_497e-5];
/// A least-squares fit of `ln erfc(1 + x)` on [0, 3], weighted by `erfc`.
const ERF_FAR: &[f32] = &[-1.849_605_8, -2.638_944_6, -0.843_373_2, -0.040_541_61, 8.430_581e-3, -9.145_849_6e-4];

/// Horner's rule. The constant term comes first.
#[cube]
pub(super) fn polynomial<F: Float>(x: F, #[comptime] coefficients: &'static [F]) -> F {
    let last = comptime![coefficients.len() - 1];
    let mut sum = comptime![coefficients[last]].runtime();
    #[unroll]
    for i in 0..last {
        sum = fma(sum, x, comptime![coefficients[last - 1 - i]].runtime());
    }
    sum
}

/// `magnitude`, which is not negative, with the sign of `sign`.
#[cube]
pub(super) fn with_sign(magnitude: f32, sign: f32) -> f32 {
    f32::reinterpret(u32::reinterpret(magnitude) | (u32::reinterpret(sign) & 0x8000_0000u32))
}

#[cube]
fn power_of_two(exponent: i32) -> f32 {
    f32::reinterpret((exponent + 127) << 23)
}

/// `x · 2^exponent`, in two steps so that the result may overflow or vanish.
#[cube]
fn scale(x: f32, exponent: i32) -> f32 {
    let half = exponent >> 1;
    let scaled = f32::reinterpret(i32::reinterpret(x) + (half << 23));
    scaled * power_of_two(exponent - half)
}

/// `x` with only its first 12 bits, so that products of such are exact.
#[cube]
fn shortened(x: f32) -> f32 {
    f32::reinterpret(u32::reinterpret(x) & 0xffff_f000u32)
}

/// The quotient, corrected by one step of Newton's method, because a GPU's may be 2.5 units off.
#[cube]
pub(crate) fn divide(a: f32, b: f32) -> f32 {
    // A GPU multiplies by the reciprocal, which must neither vanish nor overflow.
    let factor = select(
        b.abs() > 1e19f32,
        comptime![2f32.powi(-32)],
        select(b.abs() < 1e-19f32, comptime![2f32.powi(32)], 1.0f32),
    );
    let dividend = a * factor;
    let divisor = b * factor;
    let rough = dividend / divisor;
    // Vulkan lets `fma` round twice, so the residual is made of exact products.
    let rough_high = shortened(rough);
    let divisor_high = shortened(divisor);
    let rough_low = rough - rough_high;
    let divisor_low = divisor - divisor_high;
    let leading = fma(-rough_high, divisor_low, fma(-rough_high, divisor_high, dividend));
    let correction = fma(-rough_low, divisor_low, fma(-rough_low, divisor_high, leading)) / divisor;
    select(correction.abs() < rough.abs() * 1e-5f32, rough + correction, rough)
}

/// Writes `eˣ` as `(1 + fraction) · 2^exponent`.
#[cube]
fn reduce(x: f32) -> (f32, i32) {
    let bounded = clamp(x, -105.0f32, 89.0f32);
    let exponent = (bounded * LOG2_E).round();
    let rest = fma(exponent, comptime![-LN_2_LOW], fma(exponent, comptime![-LN_2_HIGH], bounded));
    (fma(rest * rest, polynomial::<f32>(rest, EXP), rest), i32::cast_from(exponent))
}

#[cube]
pub(crate) fn exp(x: f32) -> f32 {
    let (fraction, exponent) = reduce(x);
    select(x.is_nan(), x, scale(1.0f32 + fraction, exponent))
}

#[cube]
pub(super) fn expm1(x: f32) -> f32 {
    let (fraction, exponent) = reduce(x);
    let power = power_of_two(clamp(exponent, -60i32, 60i32));
    let result = select(exponent > 60, scale(1.0f32 + fraction, exponent), fma(power, fraction, power - 1.0f32));
    select(x.is_nan(), x, result)
}

/// `ln(1 + x)` for `1 + x` between √½ and √2.
#[cube]
fn log_near_one(x: f32) -> f32 {
    let s = x / (2.0f32 + x);
    s * polynomial::<f32>(s * s, ATANH)
}

/// The logarithm of a positive, finite `x` as `exponent · ln 2 + rest`, both returned as floats.
#[cube]
fn split_log(x: f32) -> (f32, f32) {
    let bits = i32::reinterpret(x);
    let subnormal = bits < 0x0080_0000;
    let normal = select(subnormal, i32::reinterpret(f32::cast_from(bits)), bits);
    let exponent = (normal - comptime![FRAC_1_SQRT_2.to_bits() as i32]) >> 23;
    let mantissa = f32::reinterpret(normal - (exponent << 23));
    (f32::cast_from(select(subnormal, exponent - 149, exponent)), log_near_one(mantissa - 1.0f32))
}

#[cube]
pub(super) fn log(x: f32) -> f32 {
    let (exponent, rest) = split_log(x);
    let finite = fma(exponent, LN_2, rest);
    let unsigned = select(x.is_nan() || x.is_inf(), x, finite);
    select(x == 0.0f32, f32::NEG_INFINITY, select(x < 0.0f32, f32::NAN, unsigned))
}

#[cube]
pub(super) fn log1p(x: f32) -> f32 {
    let near = select(x.abs() < 1e-20f32, x, log_near_one(x));
    select(x.abs() < 0.29f32, near, log(1.0f32 + x))
}

#[cube]
pub(crate) fn tanh(x: f32) -> f32 {
    let grown = expm1(2.0f32 * min(x.abs(), 10.0f32));
    select(x.is_nan(), x, with_sign(select(x.abs() < 10.0f32, grown / (grown + 2.0f32), 1.0f32), x))
}

#[cube]
pub(crate) fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    select(x < 0.0f32, small, 1.0f32) / (1.0f32 + small)
}

#[cube]
pub(super) fn erf(x: f32) -> f32 {
    let far = 1.0f32 - polynomial::<f32>(min(x.abs(), 4.0f32) - 1.0f32, ERF_FAR).exp();
    select(x.abs() >= 1.0f32, with_sign(far, x), x * polynomial::<f32>(x * x, ERF_NEAR))
}

#[cube]
pub(super) fn gelu(x: f32) -> f32 {
    x * fma(erf(x * FRAC_1_SQRT_2), 0.5f32, 0.5f32)
}

#[cube]
pub(super) fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * fma(x * x, 0.044715f32, 1.0f32) * comptime![SQRT_2 * FRAC_2_SQRT_PI])
}

/// The power of a positive, finite `base`, as `2^(y·exponent) · e^(y·rest)`. The first product is formed in two exact
/// parts, as its error would be magnified.
#[cube]
pub(super) fn finite_power(base: f32, y: f32) -> f32 {
    let (exponent, rest) = split_log(base);
    let high = shortened(y);
    let twos = clamp(high * exponent, -1e6f32, 1e6f32);
    let whole = twos.round();
    let left = fma(y - high, exponent, twos - whole) + clamp(y * rest * LOG2_E, -5e5f32, 5e5f32);
    let more = left.round();
    let (fraction, last) = reduce((left - more) * LN_2);
    scale(1.0f32 + fraction, last + i32::cast_from(clamp(whole + more, -160.0f32, 160.0f32)))
}
