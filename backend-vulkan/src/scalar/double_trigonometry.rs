//! The sine and the cosine of `f64`, accurate over its whole range. As in fdlibm's `e_rem_pio2.c` (ported in
//! rust-lang/libm, `rem_pio2.rs`), small angles are reduced with π in several parts, and large ones with a table of
//! bits.

use std::f64::consts::{FRAC_1_PI, PI};

use cubecl::prelude::*;

use super::double::{high_word, low_word};
use super::elementary::polynomial;

/// π in parts, the first three so short that their products with a number of half turns are exact.
const PI_PARTS: [f64; 4] =
    [3.141_592_653_468_251_2, 1.215_420_101_260_793_2e-10, 4.044_532_497_422_333e-21, 1.695_685_532_073_78e-31];
/// The size up to which those parts serve.
const LARGE: f64 = 1e6;

/// The bits of 1/π, after two words for its integer part.
pub(super) const ONE_OVER_PI: [u32; 40] = [
    0,
    0,
    0x517c_c1b7,
    0x2722_0a94,
    0xfe13_abe8,
    0xfa9a_6ee0,
    0x6db1_4acc,
    0x9e21_c820,
    0xff28_b1d5,
    0xef5d_e2b0,
    0xdb92_371d,
    0x2126_e970,
    0x0324_9775,
    0x04e8_c90e,
    0x7f0e_f58e,
    0x5894_d39f,
    0x7441_1afa,
    0x975d_a242,
    0x74ce_3813,
    0x5a2f_bf20,
    0x9cc8_eb1c,
    0xc1a9_9cfa,
    0x4e42_2fc5,
    0xdefc_941d,
    0x8ffc_4bff,
    0xef02_cc07,
    0xf797_88c5,
    0xad05_368f,
    0xb69b_3f67,
    0x93e5_84db,
    0xa7a3_1fb3,
    0x4f2f_f516,
    0xba93_dd63,
    0xf5f2_f8bd,
    0x9e83_9cfb,
    0xc529_4975,
    0x35fd_afd8,
    0x8fc6_ae84,
    0x2b01_9823,
    0x7e3d_b5d5,
];

/// The words of 1/π that are multiplied: enough for a mantissa, a result, and what the worst angle cancels.
const WORDS: u32 = 6;

/// Taylor's series of `(x − sin x) / x³` in `x²`.
const SINE: &[f64] = &{
    let mut terms = [1.0 / 6.0; 10];
    let mut i = 1;
    while i < terms.len() {
        terms[i] = -terms[i - 1] / ((2 * i + 2) * (2 * i + 3)) as f64;
        i += 1;
    }
    terms
};

#[cube]
#[allow(clippy::needless_range_loop, reason = "cubecl unrolls only ranges")]
fn table_word(number: u32) -> u32 {
    let mut word = 0u32;
    #[unroll]
    for i in 2..40usize {
        word = select(number == comptime![i as u32], comptime![ONE_OVER_PI[i]], word);
    }
    word
}

/// Payne and Hanek's reduction of a large `|x|`, plus `quarters` quarter turns, to an angle within ±π/2 that has the
/// same sine. The mantissa is multiplied by a window of 1/π from its lowest word up, modulo one whole turn.
#[cube]
fn reduce_large(x: f64, #[comptime] quarters: u32) -> f64 {
    let high = u32::reinterpret(high_word(x));
    let upper = (high & 0x000f_ffffu32) | 0x0010_0000u32;
    let lower = low_word(x);
    let start = ((high >> 20) & 0x7ffu32) - 1012;
    let first = start / 32;
    let shift = start % 32;
    let mut next = table_word(first + WORDS);
    let mut carry_low = 0u32;
    let mut carry_high = 0u32;
    // The words so far as a fraction of the next one's unit, and what they lack of a whole such unit.
    let mut fraction = 0.0f64;
    let mut complement = 1.0f64;
    let mut angle = 0.0f64;
    for i in 0..WORDS {
        let own = table_word(first + (WORDS - 1 - i));
        let window = (own << shift) | (next >> 1 >> (31 - shift));
        next = own;
        let word = window * lower + carry_low;
        let spill = window.mul_hi(lower) + u32::cast_from(word < carry_low);
        let middle = window * upper + carry_high;
        let top = window.mul_hi(upper) + u32::cast_from(middle < carry_high);
        carry_low = middle + spill;
        carry_high = top + u32::cast_from(carry_low < spill);

        let turned = word + comptime![quarters << 30];
        let half_turns = (turned + 0x4000_0000u32) >> 31;
        let whole = f64::cast_from(i32::reinterpret(turned - (half_turns << 31)));
        let rest = select(whole == -1.0f64, -complement, whole + fraction) * comptime![PI * 0.5f64.powi(31)];
        angle = select(half_turns == 0, rest, -rest);
        fraction = (fraction + f64::cast_from(word)) * comptime![0.5f64.powi(32)];
        complement = (complement + f64::cast_from(0xffff_ffffu32 - word)) * comptime![0.5f64.powi(32)];
    }
    angle
}

/// The sine of `|x|` plus no quarter turn, or one.
#[cube]
#[allow(clippy::needless_range_loop, reason = "cubecl unrolls only ranges")]
fn shifted_sine(x: f64, #[comptime] quarters: u32) -> f64 {
    let size = x.abs();
    let shift = comptime![f64::from(quarters) / 2.0].runtime();
    let turns = (min(size, LARGE) * FRAC_1_PI + shift + 0.5f64).floor();
    let mut angle = size;
    #[unroll]
    for part in 0..4usize {
        angle = fma(shift - turns, comptime![PI_PARTS[part]].runtime(), angle);
    }
    angle = select(i32::cast_from(turns) & 1 == 0, angle, -angle);
    if size > LARGE {
        angle = select(x.is_inf(), f64::NAN, reduce_large(x, quarters));
    }
    angle * (1.0f64 - angle * angle * polynomial::<f64>(angle * angle, SINE))
}

#[cube]
pub(super) fn sin(x: f64) -> f64 {
    let sine = shifted_sine(x, 0u32);
    select(high_word(x) < 0, -sine, sine)
}

#[cube]
pub(super) fn cos(x: f64) -> f64 {
    shifted_sine(x, 1u32)
}
