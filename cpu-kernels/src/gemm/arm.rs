//! GEMM arithmetic with the extensions of NEON. The instructions are those that Rust's `core::arch::aarch64` wraps as
//! `vdotq_s32`, `vusmmlaq_s32` and `vfmlalq_low_f16`, and their relatives for `bf16`.
//!
//! | Extension | Multiplies | How |
//! | --- | --- | --- |
//! | Dot products | int8 | `sdot` takes only signed bytes. So A is read less 128, and each sum starts at 128 times its column's. |
//! | i8mm, BF16 | int8, `bf16` | `usmmla` and `bfmmla` add a 2 × 2 block of results over two words of K. |
//! | FHM | `f16` in a GEMV | `fmlal` widens its operands itself, and sums in `f32`. |
//!
//! All read the usual panels. For a matrix instruction, two rows of a panel are interleaved in registers, and its blocks are
//! put back into rows at the end of a tile.

use std::arch::aarch64::*;
use std::marker::PhantomData;

use super::gemv::GemvKernels;
use super::microkernel::Segment;
use super::types::{Arithmetic, GemmType, KernelTable};
use crate::simd::neon::Neon;
use crate::simd::{Simd, SimdLevel};

/// The table of kernels `T` for a type, if it needs an extension.
pub(super) fn select<T: KernelTable>(gemm_type: GemmType, level: SimdLevel) -> Option<T> {
    match gemm_type {
        GemmType::Int8 if level.has_i8mm() => Some(T::of::<Neon, Matrix<Int8>>()),
        GemmType::Int8 if level.has_dot_products() => Some(T::of::<Neon, SignedDot>()),
        GemmType::Bf16 if level.has_bf16() => Some(T::of::<Neon, Matrix<Bf16>>()),
        _ => None,
    }
}

/// The GEMV kernels for `f16` weights that need not convert them, if the level has those and `f16` holds all of `rows`
/// exactly, as it does in a half-precision model. Their results are the same, bit for bit.
///
/// # Safety
/// Each row holds `k` floats.
pub(super) unsafe fn f16_gemv(level: SimdLevel, rows: &[*const f32], k: usize) -> Option<GemvKernels> {
    let is_exact = |row: &*const f32| {
        (0..k).step_by(Neon::LANES).all(|at| {
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                let floats = Neon::load_up_to(row.add(at), k - at);
                vminvq_u32(vceqq_u32(floats.words(), floats.round_to_f16().words())) != 0
            }
        })
    };
    if level.has_fhm() && rows.iter().all(is_exact) { Some(GemvKernels::of::<Neon, F16>()) } else { None }
}

/// The same lanes as another type. The kernels here are only ever compiled for [`Neon`], so this costs nothing.
#[inline(always)]
unsafe fn cast<From: Simd, To: Simd>(vector: From) -> To {
    // SAFETY: the array is as long as any vector, and the caller's processor has the instructions.
    unsafe { To::load(vector.lanes().as_ptr()) }
}

#[inline(always)]
unsafe fn cast_tile<From: Simd, To: Simd, const ROWS: usize, const VECTORS: usize>(
    tile: &[[From; VECTORS]; ROWS],
) -> [[To; VECTORS]; ROWS] {
    const { assert!(size_of::<From>() == size_of::<To>()) };
    // SAFETY: both are arrays of the same number of `f32`, and the caller's processor has the instructions.
    unsafe { std::mem::transmute_copy(tile) }
}

/// Words with 128 in each byte. As an `i8` that is −128, and flipping those bits makes a `u8` an `i8` that is 128 less.
const HIGH_BITS: u32 = 0x8080_8080;

/// `u8` by `i8` with `sdot`.
struct SignedDot;

impl Arithmetic for SignedDot {
    const IS_INTEGER: bool = true;
    const HAS_OWN_LOOP: bool = true;

    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: `select` has checked the level.
        unsafe {
            let right: Neon = cast(right);
            let sixty_fours = Neon::of_words(vdupq_n_u32(HIGH_BITS >> 1));
            let left = Neon::of_words(veorq_u32(cast::<S, Neon>(left).words(), vdupq_n_u32(HIGH_BITS)));
            let sums = cast::<S, Neon>(sums).sdot(left, right);
            cast(sums.sdot(sixty_fours, right).sdot(sixty_fours, right))
        }
    }

    #[inline(always)]
    unsafe fn initial_sums<S: Simd, const VECTORS: usize>(
        segments: &[Segment],
        mut weights: *const f32,
    ) -> [S; VECTORS] {
        // SAFETY: `select` has checked the level, and the caller's panel has a row for each word of the segments.
        unsafe {
            let zero = Neon::splat(0.0);
            let mut negated = [zero; VECTORS];
            for _ in 0..segments.iter().map(|segment| segment.len).sum::<usize>() {
                for sum in &mut negated {
                    *sum = sum.sdot(Neon::of_words(vdupq_n_u32(HIGH_BITS)), Neon::load(weights));
                    weights = weights.add(Neon::LANES);
                }
            }
            negated.map(|sum| cast(zero.sub_i32(sum)))
        }
    }

    #[inline(always)]
    unsafe fn sum_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        rows: [*const f32; ROWS],
        segments: &[Segment],
        mut weights: *const f32,
    ) {
        // SAFETY: `select` has checked the level, and the caller's rows and panel hold the segments.
        unsafe {
            // If the compiler knew these, it would flip each word in a scalar register, which is slow to broadcast.
            let high_bits = std::hint::black_box(vdupq_n_u32(HIGH_BITS));
            let mut tile: [[Neon; VECTORS]; ROWS] = cast_tile(sums);
            for segment in segments {
                for step in segment.start..segment.start + segment.len {
                    let right = weights.cast::<[Neon; VECTORS]>().read_unaligned();
                    for (sums, row) in tile.iter_mut().zip(rows) {
                        let left = Neon::splat(row.add(step).read_unaligned());
                        let left = Neon::of_words(veorq_u32(left.words(), high_bits));
                        for (sum, right) in sums.iter_mut().zip(right) {
                            *sum = sum.sdot(left, right);
                        }
                    }
                    weights = weights.add(VECTORS * Neon::LANES);
                }
            }
            *sums = cast_tile(&tile);
        }
    }
}

/// A type that has a matrix instruction. Both methods need a level with its extension.
trait MatrixType: 'static {
    const IS_INTEGER: bool;

    /// Adds to each lane the dot product of that word of `left` and of `right`.
    unsafe fn dot(sums: Neon, left: Neon, right: Neon) -> Neon;

    /// Adds to a row-major 2 × 2 block the products of two rows and two columns, each of two words.
    unsafe fn multiply(block: Neon, rows: Neon, columns: Neon) -> Neon;
}

struct Int8;

impl MatrixType for Int8 {
    const IS_INTEGER: bool = true;

    #[inline(always)]
    unsafe fn dot(sums: Neon, left: Neon, right: Neon) -> Neon {
        // SAFETY: the caller has checked the level.
        unsafe { sums.usdot(left, right) }
    }

    #[inline(always)]
    unsafe fn multiply(block: Neon, rows: Neon, columns: Neon) -> Neon {
        // SAFETY: the caller has checked the level.
        unsafe { block.usmmla(rows, columns) }
    }
}

struct Bf16;

impl MatrixType for Bf16 {
    const IS_INTEGER: bool = false;

    #[inline(always)]
    unsafe fn dot(sums: Neon, left: Neon, right: Neon) -> Neon {
        // SAFETY: the caller has checked the level.
        unsafe { sums.bfdot(left, right) }
    }

    #[inline(always)]
    unsafe fn multiply(block: Neon, rows: Neon, columns: Neon) -> Neon {
        // SAFETY: the caller has checked the level.
        unsafe { block.bfmmla(rows, columns) }
    }
}

/// Arithmetic with a matrix instruction. A GEMV, and the odd last row of a tile, take dot products.
struct Matrix<T>(PhantomData<T>);

impl<T: MatrixType> Matrix<T> {
    /// Adds `WORDS` steps along K, which is two, or one that is padded with zeros. Of a pair of rows of `sums`, the first
    /// holds the block of each vector's first two columns, and the second that of its last two.
    #[inline(always)]
    unsafe fn add_steps<const ROWS: usize, const VECTORS: usize, const WORDS: usize>(
        sums: &mut [[Neon; VECTORS]; ROWS],
        rows: [*const f32; ROWS],
        step: usize,
        weights: *const f32,
    ) {
        // SAFETY: the caller's rows and panel hold so many words from `step` on, and it has checked the level.
        unsafe {
            let mut left = [vdup_n_u32(0); ROWS];
            for (words, row) in left.iter_mut().zip(rows) {
                let from = row.add(step);
                *words = vcreate_u32(match WORDS {
                    2 => from.cast::<u64>().read_unaligned(),
                    _ => from.cast::<u32>().read_unaligned().into(),
                });
            }
            let mut pairs_of_rows = [Neon::splat(0.0); ROWS];
            for (two_rows, &[upper, lower]) in pairs_of_rows.iter_mut().zip(left.as_chunks::<2>().0) {
                *two_rows = Neon::of_words(vcombine_u32(upper, lower));
            }
            for vector in 0..VECTORS {
                let from = weights.add(vector * Neon::LANES);
                let first = Neon::load(from);
                let second = if WORDS == 2 { Neon::load(from.add(VECTORS * Neon::LANES)) } else { first.of(0.0) };
                let low_columns = Neon::of_words(vzip1q_u32(first.words(), second.words()));
                let high_columns = Neon::of_words(vzip2q_u32(first.words(), second.words()));
                let (pairs, odd_row) = sums.as_chunks_mut::<2>();
                for ([low, high], two_rows) in pairs.iter_mut().zip(pairs_of_rows) {
                    low[vector] = T::multiply(low[vector], two_rows, low_columns);
                    high[vector] = T::multiply(high[vector], two_rows, high_columns);
                }
                if let [sums] = odd_row {
                    let words = left[ROWS - 1];
                    sums[vector] = T::dot(sums[vector], Neon::of_words(vdupq_lane_u32::<0>(words)), first);
                    sums[vector] = T::dot(sums[vector], Neon::of_words(vdupq_lane_u32::<1>(words)), second);
                }
            }
        }
    }
}

impl<T: MatrixType> Arithmetic for Matrix<T> {
    const IS_INTEGER: bool = T::IS_INTEGER;
    const HAS_OWN_LOOP: bool = true;

    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: `select` has checked the level.
        unsafe { cast(T::dot(cast(sums), cast(left), cast(right))) }
    }

    #[inline(always)]
    unsafe fn sum_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        rows: [*const f32; ROWS],
        segments: &[Segment],
        mut weights: *const f32,
    ) {
        // SAFETY: `select` has checked the level, and the caller's rows and panel hold the segments.
        unsafe {
            let mut blocks = [[Neon::splat(0.0); VECTORS]; ROWS];
            for segment in segments {
                for pair in 0..segment.len / 2 {
                    Self::add_steps::<ROWS, VECTORS, 2>(&mut blocks, rows, segment.start + 2 * pair, weights);
                    weights = weights.add(2 * VECTORS * Neon::LANES);
                }
                if segment.len % 2 == 1 {
                    Self::add_steps::<ROWS, VECTORS, 1>(&mut blocks, rows, segment.start + segment.len - 1, weights);
                    weights = weights.add(VECTORS * Neon::LANES);
                }
            }
            for [upper, lower] in blocks.as_chunks_mut::<2>().0 {
                for (upper, lower) in upper.iter_mut().zip(lower) {
                    let low = vreinterpretq_u64_u32(upper.words());
                    let high = vreinterpretq_u64_u32(lower.words());
                    *upper = Neon::of_words(vreinterpretq_u32_u64(vzip1q_u64(low, high)));
                    *lower = Neon::of_words(vreinterpretq_u32_u64(vzip2q_u64(low, high)));
                }
            }
            *sums = cast_tile(&blocks);
        }
    }
}

/// Weights of `f16` that stay so in the lower half of their vectors, by floats that `f16` holds exactly.
struct F16;

impl Arithmetic for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S {
        // SAFETY: the caller's panel holds four weights.
        unsafe { cast(Neon::of_words(vcombine_u32(vcreate_u32(from.cast::<u64>().read_unaligned()), vdup_n_u32(0)))) }
    }

    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: `f16_gemv` has checked the level.
        unsafe {
            let right = vreinterpret_u16_u32(vget_low_u32(cast::<S, Neon>(right).words()));
            cast(cast::<S, Neon>(sums).fmlal(cast::<S, Neon>(left).to_f16(), right))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f16_arithmetic_is_chosen_only_where_it_rounds_nothing() {
        let is_chosen = |level: SimdLevel, last: f32| {
            let row = [1.0, -0.5, 65504.0, 2f32.powi(-24), last];
            // SAFETY: the row holds so many floats.
            unsafe { f16_gemv(level, &[row.as_ptr()], row.len()).is_some() }
        };
        assert!(is_chosen(SimdLevel::NeonFhm, 0.25));
        assert!(!is_chosen(SimdLevel::NeonDotprod, 0.25));
        for inexact in [0.1, 65536.0, 2f32.powi(-25)] {
            assert!(!is_chosen(SimdLevel::NeonFhm, inexact), "{inexact}");
        }
    }
}
