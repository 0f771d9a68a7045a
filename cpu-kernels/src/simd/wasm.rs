//! The 128-bit SIMD of WebAssembly, in a build with the target feature `simd128`.
//!
//! It has no fused multiply-add and no `f16`. Relaxed SIMD, which has the former, is not used: its results may differ from one
//! machine to the next, and an engine that lacks it refuses the whole module.

use std::arch::wasm32::*;

use super::portable::Portable;
use super::vector::{Simd, SimdKernel};

#[derive(Clone, Copy)]
pub(crate) struct Wasm(v128);

operators!(Wasm: Add add f32x4_add, Sub sub f32x4_sub, Mul mul f32x4_mul, Div div f32x4_div);

impl Wasm {
    intrinsics! {
        fn power_of_two(n: v128) -> Self = Self(i32x4_shl(i32x4_add(n, i32x4_splat(127)), 23));
        fn to_i32(self) -> v128 = i32x4_trunc_sat_f32x4(self.0);
        fn to_portable(self) -> Portable = Portable::load(self.lanes().as_ptr());
        fn of_portable(vector: Portable) -> Self = Self::load(vector.lanes().as_ptr());
    }
}

impl Simd for Wasm {
    const LANES: usize = 4;
    /// WebAssembly has any number of locals. An engine on x86-64 has 16 registers for them, and keeps one for itself.
    const REGISTERS: usize = 15;
    const HAS_FMA: bool = false;

    unsafe fn enter<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { R::run::<Self>(args) }
    }

    #[inline(always)]
    unsafe fn dot_i16<const VNNI: bool>(self, left: Self, right: Self) -> Self {
        self.add_i32(Self(i32x4_dot_i16x8(left.0, right.0)))
    }

    /// The even and the odd bytes are each widened in place, and multiplied as pairs of `i16`.
    #[inline(always)]
    unsafe fn dot_codes<const DOT: bool, const BITS: u32>(self, codes: Self, x: Self) -> Self {
        let even = i32x4_dot_i16x8(codes.and(0x00ff_00ff).0, i16x8_shr(i16x8_shl(x.0, 8), 8));
        let odd = i32x4_dot_i16x8(u16x8_shr(codes.0, 8), i16x8_shr(x.0, 8));
        self.add_i32(Self(i32x4_add(even, odd)))
    }

    intrinsics! {
        #[unsafe] fn splat(value: f32) -> Self = Self(f32x4_splat(value));
        fn permute(self, indices: Self) -> Self = {
            let bytes = i32x4_add(i32x4_mul(indices.0, u32x4_splat(0x0404_0404)), u32x4_splat(0x0302_0100));
            Self(u8x16_swizzle(self.0, bytes))
        };
        fn look_up(self, table: &[u8; 16]) -> Self = Self(u8x16_swizzle(v128_load(table.as_ptr().cast()), self.0));
        #[unsafe] fn load(from: *const f32) -> Self = Self(v128_load(from.cast()));
        #[unsafe] fn store(self, to: *mut f32) -> () = v128_store(to.cast(), self.0);
        #[unsafe] fn load_part(from: *const f32, len: usize) -> Self = Self::of_portable(Portable::load_part(from, len));
        #[unsafe] fn store_part(self, to: *mut f32, len: usize) -> () = self.to_portable().store_part(to, len);
        #[unsafe] fn load_u8(from: *const u8) -> Self =
            Self(u32x4_extend_low_u16x8(u16x8_extend_low_u8x16(v128_load32_zero(from.cast())))).i32_to_f32();
        #[unsafe] fn load_i8(from: *const u8) -> Self =
            Self(i32x4_extend_low_i16x8(i16x8_extend_low_i8x16(v128_load32_zero(from.cast())))).i32_to_f32();
        #[unsafe] fn load_i16(from: *const u8) -> Self = Self(i32x4_load_extend_i16x4(from.cast())).i32_to_f32();
        #[unsafe] fn load_f16(from: *const u8) -> Self = Self::of_portable(Portable::load_f16(from));
        #[unsafe] fn load_bf16(from: *const u8) -> Self = Self(u32x4_load_extend_u16x4(from.cast())).shift_left(16);
        #[unsafe] fn store_8bit(self, to: *mut u8) -> () = {
            let low_bytes = u8x16_swizzle(self.to_i32(), u32x4_splat(0x0c08_0400));
            v128_store32_lane::<0>(low_bytes, to.cast())
        };
        #[unsafe] fn store_i16(self, to: *mut u8) -> () =
            v128_store64_lane::<0>(i16x8_narrow_i32x4(self.to_i32(), self.to_i32()), to.cast());
        #[unsafe] fn store_f16(self, to: *mut u8) -> () = self.to_portable().store_f16(to);
        fn mul_add(self, factor: Self, term: Self) -> Self = self * factor + term;
        // These two give their first operand if either is NaN.
        fn max_or(self, other: Self) -> Self = Self(f32x4_pmax(other.0, self.0));
        fn min_or(self, other: Self) -> Self = Self(f32x4_pmin(other.0, self.0));
        fn nan_or(self, other: Self) -> Self = Self(v128_bitselect(other.0, self.0, f32x4_eq(self.0, self.0)));
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(v128_bitselect(then.0, otherwise.0, f32x4_lt(self.0, other.0)));
        fn if_at_most(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(v128_bitselect(then.0, otherwise.0, f32x4_le(self.0, other.0)));
        fn round(self) -> Self = Self(f32x4_nearest(self.0));
        fn truncate(self) -> Self = Self(f32x4_trunc(self.0));
        fn round_to_f16(self) -> Self = Self::of_portable(self.to_portable().round_to_f16());
        fn sqrt(self) -> Self = Self(f32x4_sqrt(self.0));
        fn scale(self, n: Self) -> Self = {
            // Adding 1.5 · 2²³ leaves an integer in the low bits, which is quicker than a saturating conversion.
            let shift = self.of(12_582_912.0);
            let n = (n + shift).sub_i32(shift).0;
            let half = i32x4_shr(n, 1);
            self * Self::power_of_two(half) * Self::power_of_two(i32x4_sub(n, half))
        };
        fn sum(self) -> f32 = self.to_portable().sum();
        fn add_i32(self, other: Self) -> Self = Self(i32x4_add(self.0, other.0));
        fn sub_i32(self, other: Self) -> Self = Self(i32x4_sub(self.0, other.0));
        fn shift_right_signed(self, bits: u32) -> Self = Self(i32x4_shr(self.0, bits));
        fn i32_to_f32(self) -> Self = Self(f32x4_convert_i32x4(self.0));
        fn and(self, mask: u32) -> Self = Self(v128_and(self.0, u32x4_splat(mask)));
        fn shift_left(self, bits: u32) -> Self = Self(i32x4_shl(self.0, bits));
        fn shift_right(self, bits: u32) -> Self = Self(u32x4_shr(self.0, bits));
    }
}
