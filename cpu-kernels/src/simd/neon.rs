//! NEON: the vectors of 64-bit Arm, which every such processor has, and the instructions of its extensions.
//!
//! Those are assembly, which is inlined into kernels that are compiled for plain NEON. So all levels share one copy of each
//! kernel that does not need them.

use std::arch::aarch64::*;
use std::arch::asm;

use super::portable::Portable;
use super::vector::{Simd, SimdKernel};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Neon(float32x4_t);

operators!(Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

/// Defines methods that are one instruction of an extension, which adds the products of two operands to `self`.
macro_rules! accumulating {
    ($($name:ident($operand:ty $(, $field:tt)?) = $extension:literal, $instruction:literal;)*) => {$(
        /// # Safety
        /// The processor has the extension.
        #[inline(always)]
        pub(crate) unsafe fn $name(mut self, left: $operand, right: $operand) -> Self {
            // SAFETY: the caller has checked that the processor has the instruction, which touches only registers.
            unsafe {
                asm!(
                    concat!(".arch_extension ", $extension),
                    $instruction,
                    inout(vreg) self.0, in(vreg) left$(.$field)?, in(vreg) right$(.$field)?,
                    options(pure, nomem, nostack),
                );
            }
            self
        }
    )*};
}

impl Neon {
    accumulating! {
        sdot(Self, 0) = "dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.16b";
        usdot(Self, 0) = "i8mm", "usdot {:v}.4s, {:v}.16b, {:v}.16b";
        usmmla(Self, 0) = "i8mm", "usmmla {:v}.4s, {:v}.16b, {:v}.16b";
        bfdot(Self, 0) = "bf16", "bfdot {:v}.4s, {:v}.8h, {:v}.8h";
        bfmmla(Self, 0) = "bf16", "bfmmla {:v}.4s, {:v}.8h, {:v}.8h";
        fmlal(uint16x4_t) = "fp16fml", "fmlal {:v}.4s, {:v}.4h, {:v}.4h";
    }

    /// Adds to each lane, as an `i32`, the dot product of the four `i8` in that lane of `left` and of `right`.
    ///
    /// # Safety
    /// With `DOT`, the processor has the dot product extension.
    #[inline(always)]
    unsafe fn dot_i8<const DOT: bool>(self, left: Self, right: Self) -> Self {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if DOT {
                return self.sdot(left, right);
            }
            let left = vreinterpretq_s8_f32(left.0);
            let right = vreinterpretq_s8_f32(right.0);
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
            Self(vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(self.0), pairs)))
        }
    }

    intrinsics! {
        pub(crate) fn words(self) -> uint32x4_t = vreinterpretq_u32_f32(self.0);
        #[unsafe] pub(crate) fn of_words(words: uint32x4_t) -> Self = Self(vreinterpretq_f32_u32(words));
        #[unsafe] fn power_of_two(n: int32x4_t) -> Self =
            Self(vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(n, vdupq_n_s32(127)))));
        #[unsafe] fn four_bytes(from: *const u8) -> uint8x8_t = vcreate_u8(from.cast::<u32>().read_unaligned().into());
        #[unsafe] fn four_u16(from: *const u8) -> uint16x4_t = vreinterpret_u16_u8(vld1_u8(from));
        fn to_i16(self) -> int16x4_t = vmovn_s32(vcvtq_s32_f32(self.0));
        pub(crate) fn to_f16(self) -> uint16x4_t = {
            let bits;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) bits, in(vreg) self.0, options(pure, nomem, nostack));
            bits
        };
        #[unsafe] fn to_bf16(self) -> uint16x4_t = {
            let bits;
            asm!(".arch_extension bf16", "bfcvtn {:v}.4h, {:v}.4s", lateout(vreg) bits, in(vreg) self.0, options(pure, nomem, nostack));
            bits
        };
        #[unsafe] fn of_f16(bits: uint16x4_t) -> Self = {
            let floats;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) bits, options(pure, nomem, nostack));
            Self(floats)
        };
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const HAS_BF16: bool = true;

    unsafe fn enter<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { R::run::<Self>(args) }
    }

    #[inline(always)]
    unsafe fn dot_i16<const VNNI: bool>(self, left: Self, right: Self) -> Self {
        // SAFETY: the instructions always exist.
        unsafe {
            let left = vreinterpretq_s16_f32(left.0);
            let right = vreinterpretq_s16_f32(right.0);
            let sums = vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
            self.add_i32(Self(vreinterpretq_f32_s32(sums)))
        }
    }

    #[inline(always)]
    unsafe fn dot_codes<const DOT: bool, const BITS: u32>(self, codes: Self, x: Self) -> Self {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if BITS < 8 {
                return self.dot_i8::<DOT>(codes, x);
            }
            let eighth_bits = self.of(0.0).dot_i8::<DOT>(codes.and(0x8080_8080), x);
            // As an `i8`, that bit is −128.
            self.dot_i8::<DOT>(codes.and(0x7f7f_7f7f), x).sub_i32(eighth_bits)
        }
    }

    #[inline(always)]
    unsafe fn load_bf16_up_to(from: *const u8, len: usize) -> Self {
        // SAFETY: the caller's memory holds `len` elements, and no more are read.
        unsafe {
            if len >= Self::LANES {
                return Self::load_bf16(from);
            }
            let lane = |lane: usize| if lane < len { from.cast::<u16>().add(lane).read_unaligned() } else { 0 };
            Self::load_bf16([lane(0), lane(1), lane(2), 0].as_ptr().cast())
        }
    }

    #[inline(always)]
    unsafe fn store_rounded(self, next: Self, to: *mut u8, len: usize) {
        // SAFETY: the caller has checked the level. Its memory holds `len` elements, and no more are written.
        unsafe {
            let rounded = vreinterpretq_u8_u16(vcombine_u16(self.to_bf16(), next.to_bf16()));
            if len == 2 * Self::LANES {
                return vst1q_u8(to, rounded);
            }
            // In pieces of 4, 2 and 1. A call of `memcpy` would make the kernel save all its sums.
            let halves = vreinterpretq_u64_u8(rounded);
            let mut rest = vgetq_lane_u64::<0>(halves);
            if len & 4 != 0 {
                to.cast::<u64>().write_unaligned(rest);
                rest = vgetq_lane_u64::<1>(halves);
            }
            if len & 2 != 0 {
                to.add(2 * (len & 4)).cast::<u32>().write_unaligned(rest as u32);
                rest >>= 32;
            }
            if len & 1 != 0 {
                to.add(2 * (len & 6)).cast::<u16>().write_unaligned(rest as u16);
            }
        }
    }

    intrinsics! {
        #[unsafe] fn dot_bf16(self, left: Self, right: Self) -> Self = self.bfdot(left, right);
        #[unsafe] fn splat(value: f32) -> Self = Self(vdupq_n_f32(value));
        fn permute(self, indices: Self) -> Self = {
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vreinterpretq_u32_f32(indices.0), 0x0404_0404);
            Self(vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(self.0), vreinterpretq_u8_u32(bytes))))
        };
        fn look_up(self, table: &[u8; 16]) -> Self =
            Self(vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_f32(self.0))));
        #[unsafe] fn load(from: *const f32) -> Self = Self(from.cast::<float32x4_t>().read_unaligned());
        #[unsafe] fn store(self, to: *mut f32) -> () = to.cast::<float32x4_t>().write_unaligned(self.0);
        #[unsafe] fn load_part(from: *const f32, len: usize) -> Self = Self::load(Portable::load_part(from, len).lanes().as_ptr());
        #[unsafe] fn store_part(self, to: *mut f32, len: usize) -> () = Portable::load(self.lanes().as_ptr()).store_part(to, len);
        #[unsafe] fn load_u8(from: *const u8) -> Self = Self(vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(Self::four_bytes(from))))));
        #[unsafe] fn load_i8(from: *const u8) -> Self =
            Self(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(Self::four_bytes(from)))))));
        #[unsafe] fn load_i16(from: *const u8) -> Self = Self(vcvtq_f32_s32(vmovl_s16(vreinterpret_s16_u16(Self::four_u16(from)))));
        #[unsafe] fn load_f16(from: *const u8) -> Self = Self::of_f16(Self::four_u16(from));
        #[unsafe] fn load_bf16(from: *const u8) -> Self = Self::of_words(vshll_n_u16::<16>(Self::four_u16(from)));
        #[unsafe] fn store_8bit(self, to: *mut u8) -> () = {
            let bytes = vmovn_s16(vcombine_s16(self.to_i16(), self.to_i16()));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(bytes)))
        };
        #[unsafe] fn store_i16(self, to: *mut u8) -> () = vst1_u8(to, vreinterpret_u8_s16(self.to_i16()));
        #[unsafe] fn store_f16(self, to: *mut u8) -> () = vst1_u8(to, vreinterpret_u8_u16(self.to_f16()));
        fn mul_add(self, factor: Self, term: Self) -> Self = Self(vfmaq_f32(term.0, self.0, factor.0));
        fn max_or(self, other: Self) -> Self = other.if_less(self, self, other);
        fn min_or(self, other: Self) -> Self = self.if_less(other, self, other);
        fn max(self, other: Self) -> Self = Self(vmaxq_f32(self.0, other.0));
        fn min(self, other: Self) -> Self = Self(vminq_f32(self.0, other.0));
        fn nan_or(self, other: Self) -> Self = Self(vbslq_f32(vceqq_f32(self.0, self.0), other.0, self.0));
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(vbslq_f32(vcltq_f32(self.0, other.0), then.0, otherwise.0));
        fn if_at_most(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(vbslq_f32(vcleq_f32(self.0, other.0), then.0, otherwise.0));
        fn round(self) -> Self = Self(vrndnq_f32(self.0));
        fn truncate(self) -> Self = Self(vrndq_f32(self.0));
        fn round_to_f16(self) -> Self = Self::of_f16(self.to_f16());
        fn sqrt(self) -> Self = Self(vsqrtq_f32(self.0));
        fn scale(self, n: Self) -> Self = {
            let n = vcvtq_s32_f32(n.0);
            let half = vshrq_n_s32::<1>(n);
            self * Self::power_of_two(half) * Self::power_of_two(vsubq_s32(n, half))
        };
        fn sum(self) -> f32 = vaddvq_f32(self.0);
        fn add_i32(self, other: Self) -> Self = Self::of_words(vaddq_u32(self.words(), other.words()));
        fn sub_i32(self, other: Self) -> Self = Self::of_words(vsubq_u32(self.words(), other.words()));
        fn shift_right_signed(self, bits: u32) -> Self =
            Self(vreinterpretq_f32_s32(vshlq_s32(vreinterpretq_s32_f32(self.0), vdupq_n_s32(-(bits as i32)))));
        fn i32_to_f32(self) -> Self = Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0)));
        fn and(self, mask: u32) -> Self = Self::of_words(vandq_u32(self.words(), vdupq_n_u32(mask)));
        fn shift_left(self, bits: u32) -> Self = Self::of_words(vshlq_u32(self.words(), vdupq_n_s32(bits as i32)));
        fn shift_right(self, bits: u32) -> Self = Self::of_words(vshlq_u32(self.words(), vdupq_n_s32(-(bits as i32))));
    }
}
