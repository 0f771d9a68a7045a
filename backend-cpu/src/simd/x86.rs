//! The vectors of AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::{Routine, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

/// Defines methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($($(#[$unsafety:tt])? fn $name:ident($($argument:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        $($unsafety)? fn $name($($argument)*) -> $result {
            // SAFETY: a vector proves that the instructions exist; for the rest, the function's caller vouches.
            unsafe { $body }
        }
    )*};
}

macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            intrinsics! {
                fn $method(self, other: Self) -> Self = Self($intrinsic(self.0, other.0));
            }
        }
    )*};
}

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Avx2 {
    pub(super) fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    intrinsics! {
        #[unsafe] fn first(len: usize) -> __m256i =
            _mm256_cmpgt_epi32(_mm256_set1_epi32(len as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        #[unsafe] fn power_of_two(n: __m256i) -> Self =
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_add_epi32(n, _mm256_set1_epi32(127)))));
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[target_feature(enable = "avx2,fma")]
    unsafe fn enter<R: Routine>(args: &R::Args) {
        // SAFETY: the caller's.
        unsafe { R::run::<Self>(args) }
    }

    intrinsics! {
        #[unsafe] fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        #[unsafe] fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        #[unsafe] fn store(self, to: *mut f32) -> () = _mm256_storeu_ps(to, self.0);
        #[unsafe] fn load_part(from: *const f32, len: usize) -> Self = Self(_mm256_maskload_ps(from, Self::first(len)));
        #[unsafe] fn store_part(self, to: *mut f32, len: usize) -> () = _mm256_maskstore_ps(to, Self::first(len), self.0);
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, term.0));
        fn max_or(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn min_or(self, other: Self) -> Self = Self(_mm256_min_ps(self.0, other.0));
        fn nan_or(self, other: Self) -> Self =
            Self(_mm256_blendv_ps(other.0, self.0, _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0)));
        fn round(self) -> Self = Self(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0));
        fn scale(self, n: Self) -> Self = {
            let n = _mm256_cvtps_epi32(n.0);
            let half = _mm256_srai_epi32::<1>(n);
            self * Self::power_of_two(half) * Self::power_of_two(_mm256_sub_epi32(n, half))
        };
        fn dot_pairs(self, other: Self) -> Self =
            Self(_mm256_castsi256_ps(_mm256_madd_epi16(_mm256_castps_si256(self.0), _mm256_castps_si256(other.0))));
        fn add_words(self, other: Self) -> Self =
            Self(_mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(self.0), _mm256_castps_si256(other.0))));
        fn bit_field(self, first: u32, bits: u32) -> Self = {
            let shifted = _mm256_srlv_epi32(_mm256_castps_si256(self.0), _mm256_set1_epi32(first as i32));
            Self(_mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32((1 << bits) - 1))))
        };
        fn sum(self) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
    }
}

impl Avx512 {
    pub(super) fn is_available() -> bool {
        Avx2::is_available()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter<R: Routine>(args: &R::Args) {
        // SAFETY: the caller's.
        unsafe { R::run::<Self>(args) }
    }

    intrinsics! {
        #[unsafe] fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        #[unsafe] fn load(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        #[unsafe] fn store(self, to: *mut f32) -> () = _mm512_storeu_ps(to, self.0);
        #[unsafe] fn load_part(from: *const f32, len: usize) -> Self = Self(_mm512_maskz_loadu_ps((1 << len) - 1, from));
        #[unsafe] fn store_part(self, to: *mut f32, len: usize) -> () = _mm512_mask_storeu_ps(to, (1 << len) - 1, self.0);
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, term.0));
        fn max_or(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn min_or(self, other: Self) -> Self = Self(_mm512_min_ps(self.0, other.0));
        fn nan_or(self, other: Self) -> Self =
            Self(_mm512_mask_mov_ps(other.0, _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0), self.0));
        fn round(self) -> Self = Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0));
        fn scale(self, n: Self) -> Self = Self(_mm512_scalef_ps(self.0, n.0));
        fn dot_pairs(self, other: Self) -> Self =
            Self(_mm512_castsi512_ps(_mm512_madd_epi16(_mm512_castps_si512(self.0), _mm512_castps_si512(other.0))));
        fn add_words(self, other: Self) -> Self =
            Self(_mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(self.0), _mm512_castps_si512(other.0))));
        fn bit_field(self, first: u32, bits: u32) -> Self = {
            let shifted = _mm512_srlv_epi32(_mm512_castps_si512(self.0), _mm512_set1_epi32(first as i32));
            Self(_mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32((1 << bits) - 1))))
        };
        fn sum(self) -> f32 = _mm512_reduce_add_ps(self.0);
    }
}
