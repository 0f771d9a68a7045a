//! The vectors of AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::vector::{Simd, SimdKernel};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
const TOWARDS_ZERO: i32 = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC;

/// Defines `dot_codes` and `finish_dot`. Without VNNI, pairs of products are `i16`. Those of small codes stay so for all eight
/// steps, and a code's eighth bit is multiplied apart, so that nothing saturates.
macro_rules! quantized_dots {
    ($multiply_pairs:ident, $add_i16:ident, $add_pairs:ident, $splat_i16:ident) => {
        #[inline(always)]
        unsafe fn dot_codes<const DOT: bool, const BITS: u32>(self, codes: Self, x: Self) -> Self {
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                match BITS {
                    _ if DOT => self.dot_int8::<true>(codes, x),
                    ..=4 => Self::of_words($add_i16(self.words(), $multiply_pairs(codes.words(), x.words()))),
                    5..=7 => self.dot_int8::<false>(codes, x),
                    _ => self.dot_int8::<false>(codes.and(0x7f7f_7f7f), x).dot_int8::<false>(codes.and(0x8080_8080), x),
                }
            }
        }

        #[inline(always)]
        fn finish_dot<const DOT: bool, const BITS: u32>(self) -> Self {
            if DOT || BITS > 4 {
                return self.i32_to_f32();
            }
            // SAFETY: a vector proves that the instructions exist.
            unsafe { Self::of_words($add_pairs(self.words(), $splat_i16(1))).i32_to_f32() }
        }
    };
}

impl Avx2 {
    intrinsics! {
        #[unsafe] fn first(len: usize) -> __m256i =
            _mm256_cmpgt_epi32(_mm256_set1_epi32(len as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        fn words(self) -> __m256i = _mm256_castps_si256(self.0);
        #[unsafe] fn of_words(words: __m256i) -> Self = Self(_mm256_castsi256_ps(words));
        fn to_i16(self) -> __m128i = {
            let words = _mm256_cvttps_epi32(self.0);
            _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words))
        };
        #[unsafe] fn power_of_two(n: __m256i) -> Self =
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_add_epi32(n, _mm256_set1_epi32(127)))));
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const HAS_INT8: bool = true;

    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    unsafe fn enter_with_vnni<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { R::run::<Self>(args) }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { R::run::<Self>(args) }
    }

    #[inline(always)]
    unsafe fn dot_i16<const VNNI: bool>(self, left: Self, right: Self) -> Self {
        let sums = self.words();
        let left = left.words();
        let right = right.words();
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            Self::of_words(if VNNI {
                _mm256_dpwssd_avx_epi32(sums, left, right)
            } else {
                _mm256_add_epi32(sums, _mm256_madd_epi16(left, right))
            })
        }
    }

    #[inline(always)]
    unsafe fn dot_int8<const VNNI: bool>(self, left: Self, right: Self) -> Self {
        let sums = self.words();
        let left = left.words();
        let right = right.words();
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            Self::of_words(if VNNI {
                _mm256_dpbusd_avx_epi32(sums, left, right)
            } else {
                // Two products are added as `i16`, which saturates for weights beyond the limit.
                _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(left, right), _mm256_set1_epi16(1)))
            })
        }
    }

    quantized_dots!(_mm256_maddubs_epi16, _mm256_add_epi16, _mm256_madd_epi16, _mm256_set1_epi16);

    intrinsics! {
        #[unsafe] fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        fn look_up(self, table: &[u8; 16]) -> Self =
            Self::of_words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), self.words()));
        #[unsafe] fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        #[unsafe] fn store(self, to: *mut f32) -> () = _mm256_storeu_ps(to, self.0);
        #[unsafe] fn load_part(from: *const f32, len: usize) -> Self = Self(_mm256_maskload_ps(from, Self::first(len)));
        #[unsafe] fn store_part(self, to: *mut f32, len: usize) -> () = _mm256_maskstore_ps(to, Self::first(len), self.0);
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, term.0));
        fn max_or(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn min_or(self, other: Self) -> Self = Self(_mm256_min_ps(self.0, other.0));
        fn nan_or(self, other: Self) -> Self =
            Self(_mm256_blendv_ps(other.0, self.0, _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0)));
        fn round(self) -> Self = Self(_mm256_round_ps::<NEAREST>(self.0));
        fn scale(self, n: Self) -> Self = {
            let n = _mm256_cvtps_epi32(n.0);
            let half = _mm256_srai_epi32::<1>(n);
            self * Self::power_of_two(half) * Self::power_of_two(_mm256_sub_epi32(n, half))
        };
        #[unsafe] fn load_u8(from: *const u8) -> Self = Self(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))));
        #[unsafe] fn load_i8(from: *const u8) -> Self = Self(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))));
        #[unsafe] fn load_i16(from: *const u8) -> Self = Self(_mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128(from.cast()))));
        #[unsafe] fn load_f16(from: *const u8) -> Self = Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
        #[unsafe] fn load_bf16(from: *const u8) -> Self = Self::of_words(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))).shift_left(16);
        #[unsafe] fn store_8bit(self, to: *mut u8) -> () =
            _mm_storel_epi64(to.cast(), _mm_shuffle_epi8(self.to_i16(), _mm_set1_epi64x(0x0e0c_0a08_0604_0200)));
        #[unsafe] fn store_i16(self, to: *mut u8) -> () = _mm_storeu_si128(to.cast(), self.to_i16());
        #[unsafe] fn store_f16(self, to: *mut u8) -> () =
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        fn round_to_f16(self) -> Self = Self(_mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)));
        fn truncate(self) -> Self = Self(_mm256_round_ps::<TOWARDS_ZERO>(self.0));
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)));
        fn if_at_most(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0)));
        fn permute(self, indices: Self) -> Self = Self(_mm256_permutevar8x32_ps(self.0, indices.words()));
        fn sqrt(self) -> Self = Self(_mm256_sqrt_ps(self.0));
        fn add_i32(self, other: Self) -> Self = Self::of_words(_mm256_add_epi32(self.words(), other.words()));
        fn sub_i32(self, other: Self) -> Self = Self::of_words(_mm256_sub_epi32(self.words(), other.words()));
        fn shift_right_signed(self, bits: u32) -> Self =
            Self::of_words(_mm256_srav_epi32(self.words(), _mm256_set1_epi32(bits as i32)));
        fn i32_to_f32(self) -> Self = Self(_mm256_cvtepi32_ps(self.words()));
        fn and(self, mask: u32) -> Self = Self::of_words(_mm256_and_si256(self.words(), _mm256_set1_epi32(mask as i32)));
        fn shift_left(self, bits: u32) -> Self = Self::of_words(_mm256_sllv_epi32(self.words(), _mm256_set1_epi32(bits as i32)));
        fn shift_right(self, bits: u32) -> Self = Self::of_words(_mm256_srlv_epi32(self.words(), _mm256_set1_epi32(bits as i32)));
        fn sum(self) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
    }
}

impl Avx512 {
    intrinsics! {
        fn words(self) -> __m512i = _mm512_castps_si512(self.0);
        #[unsafe] fn of_words(words: __m512i) -> Self = Self(_mm512_castsi512_ps(words));
    }
}

/// Defines a function that is one instruction of AVX-512 BF16. Unlike an intrinsic, assembly is inlined into kernels
/// that are compiled for plain AVX-512, so those need no second copy for the sake of their last store.
macro_rules! bf16_instruction {
    ($name:ident($($argument:ident),*) -> $result:ident: $kind:ty = $($text:tt)*) => {
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn $name($($argument: __m512),*) -> $kind {
            let $result;
            // SAFETY: the caller has checked that the processor has the instruction, which touches only registers.
            unsafe { asm!($($text)*, options(pure, nomem, nostack, preserves_flags)) };
            $result
        }
    };
}

bf16_instruction!(dot_pairs(sums, left, right) -> result: __m512 =
    "vdpbf16ps {}, {}, {}", inout(zmm_reg) sums => result, in(zmm_reg) left, in(zmm_reg) right);
bf16_instruction!(round_one(floats) -> result: __m256i =
    "vcvtneps2bf16 {}, {}", lateout(ymm_reg) result, in(zmm_reg) floats);
bf16_instruction!(round_two(low, high) -> result: __m512i =
    "vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) result, in(zmm_reg) high, in(zmm_reg) low);

/// The mask of the first `len ≤ 32` lanes.
#[inline(always)]
fn first_lanes(len: usize) -> u32 {
    ((1u64 << len) - 1) as u32
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const HAS_INT8: bool = true;
    const HAS_BF16: bool = true;

    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
    unsafe fn enter_with_vnni<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { R::run::<Self>(args) }
    }

    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { R::run::<Self>(args) }
    }

    #[inline(always)]
    unsafe fn dot_i16<const VNNI: bool>(self, left: Self, right: Self) -> Self {
        let sums = self.words();
        let left = left.words();
        let right = right.words();
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            Self::of_words(if VNNI {
                _mm512_dpwssd_epi32(sums, left, right)
            } else {
                _mm512_add_epi32(sums, _mm512_madd_epi16(left, right))
            })
        }
    }

    #[inline(always)]
    unsafe fn dot_int8<const VNNI: bool>(self, left: Self, right: Self) -> Self {
        let sums = self.words();
        let left = left.words();
        let right = right.words();
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            Self::of_words(if VNNI {
                _mm512_dpbusd_epi32(sums, left, right)
            } else {
                // Two products are added as `i16`, which saturates for weights beyond the limit.
                _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(left, right), _mm512_set1_epi16(1)))
            })
        }
    }

    quantized_dots!(_mm512_maddubs_epi16, _mm512_add_epi16, _mm512_madd_epi16, _mm512_set1_epi16);

    intrinsics! {
        #[unsafe] fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        fn look_up(self, table: &[u8; 16]) -> Self =
            Self::of_words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), self.words()));
        #[unsafe] fn load(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        #[unsafe] fn store(self, to: *mut f32) -> () = _mm512_storeu_ps(to, self.0);
        #[unsafe] fn load_part(from: *const f32, len: usize) -> Self = Self(_mm512_maskz_loadu_ps((1 << len) - 1, from));
        #[unsafe] fn store_part(self, to: *mut f32, len: usize) -> () = _mm512_mask_storeu_ps(to, (1 << len) - 1, self.0);
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, term.0));
        fn max_or(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn min_or(self, other: Self) -> Self = Self(_mm512_min_ps(self.0, other.0));
        fn nan_or(self, other: Self) -> Self =
            Self(_mm512_mask_mov_ps(other.0, _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0), self.0));
        fn round(self) -> Self = Self(_mm512_roundscale_ps::<NEAREST>(self.0));
        fn scale(self, n: Self) -> Self = Self(_mm512_scalef_ps(self.0, n.0));
        #[unsafe] fn load_u8(from: *const u8) -> Self = Self(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))));
        #[unsafe] fn load_i8(from: *const u8) -> Self = Self(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))));
        #[unsafe] fn load_i16(from: *const u8) -> Self = Self(_mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_loadu_si256(from.cast()))));
        #[unsafe] fn load_f16(from: *const u8) -> Self = Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        #[unsafe] fn load_bf16(from: *const u8) -> Self = Self::of_words(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))).shift_left(16);
        #[unsafe] fn store_8bit(self, to: *mut u8) -> () =
            _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(self.0)));
        #[unsafe] fn store_i16(self, to: *mut u8) -> () =
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_cvttps_epi32(self.0)));
        #[unsafe] fn store_f16(self, to: *mut u8) -> () = _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<NEAREST>(self.0));
        #[unsafe] fn store_bf16(self, to: *mut u8) -> () = _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(self.shift_right(16).words()));
        #[unsafe] fn dot_bf16(self, left: Self, right: Self) -> Self = Self(dot_pairs(self.0, left.0, right.0));
        #[unsafe] fn load_bf16_up_to(from: *const u8, len: usize) -> Self = {
            let halves = _mm256_maskz_loadu_epi16(first_lanes(len.min(Self::LANES)) as u16, from.cast());
            // One shuffle puts each in the upper half of its lane, and clears the lower.
            let places = _mm512_slli_epi32::<16>(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
            Self::of_words(_mm512_maskz_permutexvar_epi16(0xaaaa_aaaa, places, _mm512_castsi256_si512(halves)))
        };
        #[unsafe] fn store_rounded(self, next: Self, to: *mut u8, len: usize) -> () = if len <= Self::LANES {
            _mm256_mask_storeu_epi16(to.cast(), first_lanes(len) as u16, round_one(self.0))
        } else {
            _mm512_mask_storeu_epi16(to.cast(), first_lanes(len), round_two(self.0, next.0))
        };
        fn round_to_f16(self) -> Self = Self(_mm512_cvtph_ps(_mm512_cvtps_ph::<NEAREST>(self.0)));
        fn truncate(self) -> Self = Self(_mm512_roundscale_ps::<TOWARDS_ZERO>(self.0));
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm512_mask_mov_ps(otherwise.0, _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0), then.0));
        fn if_at_most(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(_mm512_mask_mov_ps(otherwise.0, _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0), then.0));
        fn permute(self, indices: Self) -> Self = Self(_mm512_permutexvar_ps(indices.words(), self.0));
        fn sqrt(self) -> Self = Self(_mm512_sqrt_ps(self.0));
        fn add_i32(self, other: Self) -> Self = Self::of_words(_mm512_add_epi32(self.words(), other.words()));
        fn sub_i32(self, other: Self) -> Self = Self::of_words(_mm512_sub_epi32(self.words(), other.words()));
        fn shift_right_signed(self, bits: u32) -> Self =
            Self::of_words(_mm512_srav_epi32(self.words(), _mm512_set1_epi32(bits as i32)));
        fn i32_to_f32(self) -> Self = Self(_mm512_cvtepi32_ps(self.words()));
        fn and(self, mask: u32) -> Self = Self::of_words(_mm512_and_si512(self.words(), _mm512_set1_epi32(mask as i32)));
        fn shift_left(self, bits: u32) -> Self = Self::of_words(_mm512_sllv_epi32(self.words(), _mm512_set1_epi32(bits as i32)));
        fn shift_right(self, bits: u32) -> Self = Self::of_words(_mm512_srlv_epi32(self.words(), _mm512_set1_epi32(bits as i32)));
        fn sum(self) -> f32 = _mm512_reduce_add_ps(self.0);
    }
}
