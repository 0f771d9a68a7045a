//! Sine, cosine and inverse tangent, accurate over the whole range of an `f32`. Each reduces its argument to a small
//! interval and evaluates a polynomial. Compare fdlibm's `k_rem_pio2.c` and `s_atan.c` (ported in rust-lang/libm,
//! `rem_pio2_large.rs` and `atan.rs`).

use std::f32::consts::{FRAC_PI_2, FRAC_PI_4, SQRT_2};

use cubecl::prelude::*;

use super::double_trigonometry::ONE_OVER_PI;
use super::elementary::{polynomial, with_sign};

/// The bits of 2/π, after one word for its integer part.
const TWO_OVER_PI: [u32; 8] = {
    let mut words = [0; 8];
    let mut i = 0;
    while i < words.len() {
        words[i] = ONE_OVER_PI[i + 1] << 1 | ONE_OVER_PI[i + 2] >> 31;
        i += 1;
    }
    words
};

// Taylor's series in `x²` of `sin(x) / x`, `cos(x)` and `atan(x) / x`.
const SIN: &[f32] = &[1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
const COS: &[f32] = &[1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0, -1.0 / 3_628_800.0];
const ATAN: &[f32] =
    &[1.0, -1.0 / 3.0, 1.0 / 5.0, -1.0 / 7.0, 1.0 / 9.0, -1.0 / 11.0, 1.0 / 13.0, -1.0 / 15.0, 1.0 / 17.0];

/// Word number `first + offset` of [`TWO_OVER_PI`], for a `first` of at most 4.
#[cube]
fn table_word(first: u32, #[comptime] offset: usize) -> u32 {
    let mut word = comptime![TWO_OVER_PI[offset]].runtime();
    #[unroll]
    for i in 1..5usize {
        word = select(first == comptime![i as u32], comptime![TWO_OVER_PI[i + offset]], word);
    }
    word
}

/// 32 bits of 2/π, from `offset` words after bit number `start`.
#[cube]
fn table_bits(start: u32, #[comptime] offset: usize) -> u32 {
    let first = start / 32;
    let shift = start % 32;
    (table_word(first, offset) << shift) | (table_word(first, comptime![offset + 1]) >> 1 >> (31 - shift))
}

/// Payne and Hanek's reduction of `|x|` to quarter turns and an angle within ±π/4. Only the 96 bits of 2/π that
/// reach the fraction of the product are multiplied.
#[cube]
fn reduce(x: f32) -> (u32, f32) {
    let bits = u32::reinterpret(x.abs());
    let mantissa = (bits & 0x007f_ffffu32) | 0x0080_0000u32;
    let start = max(bits >> 23, 120u32) - 120;
    let middle = table_bits(start, 1usize);
    let lowest = mantissa.mul_hi(table_bits(start, 2usize));
    let low = mantissa * middle + lowest;
    let high = mantissa * table_bits(start, 0usize) + mantissa.mul_hi(middle) + u32::cast_from(low < lowest);
    let quarters = (high + 0x2000_0000u32) >> 30;
    let fraction =
        f32::cast_from(i32::reinterpret(high - (quarters << 30))) + f32::cast_from(low) * comptime![0.5f32.powi(32)];
    let small = x.abs() <= FRAC_PI_4;
    (select(small, 0u32, quarters), select(small, x.abs(), fraction * comptime![FRAC_PI_2 * 0.5f32.powi(30)]))
}

/// The sine of `|x|` plus some quarter turns.
#[cube]
fn shifted_sine(x: f32, shift: u32) -> f32 {
    let (quarters, angle) = reduce(x);
    let quadrant = quarters + shift;
    let square = angle * angle;
    let size = select(quadrant & 1 == 0, angle * polynomial::<f32>(square, SIN), polynomial::<f32>(square, COS));
    select(x.is_nan() || x.is_inf(), f32::NAN, select(quadrant & 2 == 0, size, -size))
}

#[cube]
pub(super) fn sin(x: f32) -> f32 {
    shifted_sine(x, u32::reinterpret(x) >> 31 << 1)
}

#[cube]
pub(super) fn cos(x: f32) -> f32 {
    shifted_sine(x, 1u32)
}

#[cube]
pub(super) fn atan(x: f32) -> f32 {
    let size = x.abs();
    let large = size > comptime![SQRT_2 + 1.0];
    let medium = size > comptime![SQRT_2 - 1.0];
    let rest = select(large, -1.0f32 / size, select(medium, (size - 1.0f32) / (size + 1.0f32), size));
    let start = select(large, FRAC_PI_2, select(medium, FRAC_PI_4, 0.0f32));
    with_sign(fma(rest, polynomial::<f32>(rest * rest, ATAN), start), x)
}
