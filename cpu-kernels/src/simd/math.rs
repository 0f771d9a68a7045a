//! Transcendental functions of vectors, each within 4e-7 of its value. NaN gives NaN.
//!
//! The coefficients, lowest power first, are series, or minimax fits for relative error over the clamped ranges.

use std::f32::consts::{FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, SQRT_2};

use super::group::Lanes;

/// Adding this rounds to an integer `n` and leaves `n + 127` in the low bits, which a shift makes the exponent of `2ⁿ`.
const SHIFT: f32 = 12_582_912.0 + 127.0;

#[inline(always)]
fn polynomial<S: Lanes, const TERMS: usize>(x: S, coefficients: [f32; TERMS]) -> S {
    let mut sum = x.of(coefficients[TERMS - 1]);
    for i in (0..TERMS - 1).rev() {
        sum = sum.mul_add(x, x.of(coefficients[i]));
    }
    sum
}

/// Limits `x` to `low..=high`, and keeps NaN.
#[inline(always)]
pub fn clamp<S: Lanes>(x: S, low: f32, high: f32) -> S {
    x.of(high).min_or(x.of(low).max_or(x))
}

/// `eˣ = 2ⁿ · eʳ` with `|r| ≤ ln(2)/2`. The clamp leaves just enough room to reach infinity.
#[inline(always)]
pub fn exp<S: Lanes>(x: S) -> S {
    /// Below this the result is 0. It is chosen, since x86 takes a hundred cycles over an underflow.
    const VANISHES: f32 = -104.0;
    let bounded = clamp(x, VANISHES, 89.0);
    let n = (bounded * x.of(LOG2_E)).round();
    x.if_less(x.of(VANISHES), x.of(0.0), exp_of_rest(bounded, n)).scale(n)
}

/// `x − n·ln(2)`.
#[inline(always)]
fn rest<S: Lanes>(x: S, n: S) -> S {
    // ln(2) in two parts, the first short enough for its product with `n` to be exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    n.mul_add(x.of(-LN_2_LOW), n.mul_add(x.of(-LN_2_HIGH), x))
}

#[inline(always)]
fn exp_of_rest<S: Lanes>(x: S, n: S) -> S {
    polynomial(rest(x, n), [1.0, 1.0, 0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_71, 0.001_381_461_3])
}

/// `x` where it is so small that it is its own result, which keeps the sign of a zero.
#[inline(always)]
fn unless_tiny<S: Lanes>(x: S, result: S) -> S {
    x.max_or(x.of(0.0) - x).if_less(x.of(1e-10), x, result)
}

/// `eˣ − 1 = 2ⁿ · (eʳ − 1 + 1 − 2⁻ⁿ)`, with Taylor's series of `eʳ − 1`.
#[inline(always)]
pub fn expm1<S: Lanes>(x: S) -> S {
    let one = x.of(1.0);
    let bounded = clamp(x, -20.0, 89.0);
    let n = (bounded * x.of(LOG2_E)).round();
    let r = rest(bounded, n);
    let series = polynomial(r, [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    unless_tiny(x, ((r * r).mul_add(series, r) + (one - one.scale(x.of(0.0) - n))).scale(n))
}

/// Chooses by whether the angle whose tangent is `size` is nearest to 0, to π/4 or to π/2.
#[inline(always)]
fn by_size<S: Lanes>(size: S, small: S, middle: S, large: S) -> S {
    size.if_less(size.of(SQRT_2 - 1.0), small, size.of(SQRT_2 + 1.0).if_less(size, large, middle))
}

/// The arc tangent: Gregory's series, about the nearest multiple of π/4.
#[inline(always)]
pub fn atan<S: Lanes>(x: S) -> S {
    let zero = x.of(0.0);
    let one = x.of(1.0);
    let size = x.max_or(zero - x);
    let r = by_size(size, size, size - one, zero - one) / by_size(size, one, size + one, size);
    let terms = [-1.0 / 3.0, 1.0 / 5.0, -1.0 / 7.0, 1.0 / 9.0, -1.0 / 11.0, 1.0 / 13.0, -1.0 / 15.0, 1.0 / 17.0];
    let angle =
        by_size(size, zero, x.of(FRAC_PI_4), x.of(FRAC_PI_2)) + (r * r * r).mul_add(polynomial(r * r, terms), r);
    unless_tiny(x, x.if_less(zero, zero - angle, angle))
}

/// `eˣ · 2^exponent` for `x ≤ 0`, with half the work. Results below 2⁻¹²⁶ are 0.
#[inline(always)]
pub fn scaled_exp_of_negative<S: Lanes>(x: S, exponent: f32) -> S {
    let x = x.of(-(127.0 + exponent) * LN_2).max_or(x);
    let shifted = x.mul_add(x.of(LOG2_E), x.of(SHIFT + exponent));
    exp_of_rest(x, shifted - x.of(SHIFT + exponent)) * shifted.shift_left(23)
}

/// `eˣ` for `x ≤ 0` within 2e-4 of its value, which is enough for a result in `bf16`. Results below 2⁻¹²⁶ are 0.
#[inline(always)]
pub(crate) fn rough_exp_of_negative<S: Lanes>(x: S) -> S {
    let x = x.of(-127.0 * LN_2).max_or(x);
    let shifted = x.mul_add(x.of(LOG2_E), x.of(SHIFT));
    let fraction = x.mul_add(x.of(LOG2_E), x.of(SHIFT) - shifted);
    polynomial(fraction, [1.0, 0.693_283, 0.242_211, 0.055_009]) * shifted.shift_left(23)
}

/// The logistic function, `1 / (1 + e⁻ˣ)`.
#[inline(always)]
pub fn sigmoid<S: Lanes>(x: S) -> S {
    // From 20 on the result is 1.
    let power = exp(x.of(20.0).min_or(x));
    power / (x.of(1.0) + power)
}

/// SiLU, `x · sigmoid(x)`.
#[inline(always)]
pub fn silu<S: Lanes>(x: S) -> S {
    x * sigmoid(x)
}

/// `x · P(x²) / Q(x²)`, for an odd function that rounds to ±1 beyond `limit`.
#[inline(always)]
fn saturating<S: Lanes, const TERMS: usize>(x: S, limit: f32, p: [f32; TERMS], q: [f32; TERMS]) -> S {
    let inside = clamp(x, -limit, limit);
    // Beyond the limit only the outer factor grows, which takes the result to exactly ±1.
    clamp(x * polynomial(inside * inside, p) / polynomial(inside * inside, q), -1.0, 1.0)
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh<S: Lanes>(x: S) -> S {
    let p = [1.0, 0.133_810_24, 0.003_495_586_8, 2.060_906e-5, 1.335_463_6e-8];
    saturating(x, 9.0, p, [1.0, 0.467_143_4, 0.025_876_977, 3.285_632_7e-4, 7.776_547e-7])
}

/// The error function.
#[inline(always)]
pub fn erf<S: Lanes>(x: S) -> S {
    let p = [FRAC_2_SQRT_PI, 0.190_407_4, 0.052_748_85, 0.003_765_658_2, 2.848_839_2e-4, 2.050_083_4e-6];
    saturating(x, 3.92, p, [1.0, 0.502_076_9, 0.114_109_5, 0.014_969_299, 0.001_162_546, 3.809_173_7e-5])
}

/// GELU, as `max(x, 0) − |x|·Φ(−|x|)` with a fit of `log₂ Φ`, so that nothing cancels for negative `x`. The error is
/// within 4e-7 of `x`, and within 1e-4 of the result down to −6.
#[inline(always)]
pub fn gelu<S: Lanes>(x: S) -> S {
    const LOG2_TAIL: [f32; 9] = [
        -1.0,
        -1.151_113_4,
        -0.459_120_75,
        -0.052_794_486,
        0.007_519_076,
        -4.895_135e-4,
        -4.365_198e-5,
        1.084_052_6e-5,
        -6.040_737e-7,
    ];
    // The tail is 0 from here on, and must not meet +∞.
    let zero = x.of(0.0);
    let limit = x.of(13.0);
    let size = (zero - x).max_or(limit.min_or(x));
    let power = x.of(-127.0).max_or(polynomial(limit.min_or(size), LOG2_TAIL));
    let shifted = power + x.of(SHIFT);
    let tail = polynomial(
        power - (shifted - x.of(SHIFT)),
        [1.0, LN_2, 0.240_222_42, 0.055_507_336, 0.009_671_518, 0.001_326_474_2],
    );
    zero.max_or(x) - size * (tail * shifted.shift_left(23))
}

/// GELU's tanh approximation. It computes `(1 + tanh(y))/2` as `sigmoid(2y)`, which does not cancel.
#[inline(always)]
pub fn gelu_tanh<S: Lanes>(x: S) -> S {
    const SLOPE: f32 = -SQRT_2 * FRAC_2_SQRT_PI;
    x / (x.of(1.0) + exp(x * polynomial(x * x, [SLOPE, 0.044715 * SLOPE])))
}
