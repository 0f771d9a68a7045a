//! Vectors as plain arrays, which the compiler turns into the target's baseline SIMD, such as SSE2.

use std::array::from_fn;

use half::{bf16, f16};

use super::vector::{Simd, SimdKernel};

#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn zip(self, other: Self, op: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|i| op(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn zip_words(self, other: Self, op: impl Fn(u32, u32) -> u32) -> Self {
        self.zip(other, |a, b| f32::from_bits(op(a.to_bits(), b.to_bits())))
    }

    #[inline(always)]
    unsafe fn load_as<T>(from: *const u8, widen: impl Fn(T) -> f32) -> Self {
        // SAFETY: the caller upholds this function's contract.
        Self(unsafe { from.cast::<[T; 4]>().read_unaligned() }.map(widen))
    }

    #[inline(always)]
    unsafe fn store_as<T>(self, to: *mut u8, narrow: impl Fn(f32) -> T) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { to.cast::<[T; 4]>().write_unaligned(self.0.map(narrow)) }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl std::ops::$operator for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, std::ops::$operator::$method)
            }
        }
    )*};
}

/// Defines methods that only pass their caller's conditions on.
macro_rules! methods {
    ($($(#[$unsafety:tt])? fn $name:ident($($argument:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        $($unsafety)? fn $name($($argument)*) -> $result {
            // SAFETY: the caller upholds this function's contract.
            $($unsafety)? { $body }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Simd for Portable {
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const HAS_FMA: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

    unsafe fn enter<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { R::run::<Self>(args) }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller upholds this function's contract.
        Self(unsafe { from.cast::<[f32; 4]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { to.cast::<[f32; 4]>().write_unaligned(self.0) }
    }

    #[inline(always)]
    unsafe fn load_part(from: *const f32, len: usize) -> Self {
        // SAFETY: the caller's, for the first `len` lanes.
        Self(from_fn(|i| if i < len { unsafe { from.add(i).read_unaligned() } } else { 0.0 }))
    }

    #[inline(always)]
    unsafe fn store_part(self, to: *mut f32, len: usize) {
        for (i, value) in self.0.into_iter().enumerate().filter(|&(i, _)| i < len) {
            // SAFETY: the caller's, for the first `len` lanes.
            unsafe { to.add(i).write_unaligned(value) }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // Without the instruction, `f32::mul_add` is a slow call.
        if Self::HAS_FMA { Self(from_fn(|i| self.0[i].mul_add(factor.0[i], term.0[i]))) } else { self * factor + term }
    }

    #[inline(always)]
    fn max_or(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min_or(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn nan_or(self, other: Self) -> Self {
        self.zip(other, |a, b| if a.is_nan() { a } else { b })
    }

    #[inline(always)]
    fn round(self) -> Self {
        // From 2²³ on, an `f32` has no bits for a fraction.
        const WHOLE: f32 = 8_388_608.0;
        Self(self.0.map(|x| if x.abs() < WHOLE { (x.abs() + WHOLE - WHOLE).copysign(x) } else { x }))
    }

    #[inline(always)]
    fn scale(self, n: Self) -> Self {
        let power = |n: i32| f32::from_bits(((n + 127) as u32) << 23);
        self.zip(n, |x, n| x * power(n as i32 >> 1) * power(n as i32 - (n as i32 >> 1)))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    unsafe fn dot_i16<const VNNI: bool>(self, left: Self, right: Self) -> Self {
        let product = |a: u32, b: u32, half: u32| i32::from((a >> half) as i16) * i32::from((b >> half) as i16);
        self.add_i32(left.zip_words(right, |a, b| product(a, b, 0).wrapping_add(product(a, b, 16)) as u32))
    }

    #[inline(always)]
    unsafe fn dot_codes<const DOT: bool, const BITS: u32>(self, codes: Self, x: Self) -> Self {
        let product = |code: u32, x: u32, byte: u32| i32::from((code >> byte) as u8) * i32::from((x >> byte) as i8);
        let dot = |a: u32, b: u32| product(a, b, 0) + product(a, b, 8) + product(a, b, 16) + product(a, b, 24);
        self.add_i32(codes.zip_words(x, |a, b| dot(a, b) as u32))
    }

    #[inline(always)]
    fn permute(self, indices: Self) -> Self {
        Self(indices.0.map(|index| self.0[index.to_bits() as usize % 4]))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        self.zip_words(self, |word, _| u32::from_le_bytes(word.to_le_bytes().map(|byte| table[usize::from(byte % 16)])))
    }

    methods! {
        #[unsafe] fn load_u8(from: *const u8) -> Self = Self::load_as::<u8>(from, f32::from);
        #[unsafe] fn load_i8(from: *const u8) -> Self = Self::load_as::<i8>(from, f32::from);
        #[unsafe] fn load_i16(from: *const u8) -> Self = Self::load_as::<i16>(from, f32::from);
        #[unsafe] fn load_f16(from: *const u8) -> Self = Self::load_as(from, f16::to_f32);
        #[unsafe] fn load_bf16(from: *const u8) -> Self = Self::load_as(from, bf16::to_f32);
        #[unsafe] fn store_8bit(self, to: *mut u8) -> () = self.store_as(to, |x| x as i32 as u8);
        #[unsafe] fn store_i16(self, to: *mut u8) -> () = self.store_as(to, |x| x as i16);
        #[unsafe] fn store_f16(self, to: *mut u8) -> () = self.store_as(to, f16::from_f32);
        fn round_to_f16(self) -> Self = Self(self.0.map(|x| f16::from_f32(x).to_f32()));
        fn truncate(self) -> Self = Self(self.0.map(f32::trunc));
        fn sqrt(self) -> Self = Self(self.0.map(f32::sqrt));
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(from_fn(|i| if self.0[i] < other.0[i] { then.0[i] } else { otherwise.0[i] }));
        fn if_at_most(self, other: Self, then: Self, otherwise: Self) -> Self =
            Self(from_fn(|i| if self.0[i] <= other.0[i] { then.0[i] } else { otherwise.0[i] }));
        fn add_i32(self, other: Self) -> Self = self.zip_words(other, u32::wrapping_add);
        fn sub_i32(self, other: Self) -> Self = self.zip_words(other, u32::wrapping_sub);
        fn shift_right_signed(self, bits: u32) -> Self = self.zip_words(self, |word, _| (word as i32 >> bits) as u32);
        fn i32_to_f32(self) -> Self = Self(self.0.map(|lane| lane.to_bits() as i32 as f32));
        fn and(self, mask: u32) -> Self = self.zip_words(self, |word, _| word & mask);
        fn shift_left(self, bits: u32) -> Self = self.zip_words(self, |word, _| word << bits);
        fn shift_right(self, bits: u32) -> Self = self.zip_words(self, |word, _| word >> bits);
    }
}
