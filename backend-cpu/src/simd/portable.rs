//! Vectors as plain arrays, which the compiler turns into the target's baseline SIMD, such as SSE2 or NEON.

use std::array::from_fn;

use super::{Routine, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn zip(self, other: Self, op: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|i| op(self.0[i], other.0[i])))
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

operators!(Add add, Sub sub, Mul mul, Div div);

impl Simd for Portable {
    const LANES: usize = 4;
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };

    unsafe fn enter<R: Routine>(args: &R::Args) {
        // SAFETY: the caller's.
        unsafe { R::run::<Self>(args) }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[f32; 4]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's.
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
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            Self(from_fn(|i| self.0[i].mul_add(factor.0[i], term.0[i])))
        } else {
            self * factor + term
        }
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
        // Adding 1.5 · 2²³ leaves no bits for a fraction.
        let shift = self.of(12_582_912.0);
        self + shift - shift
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
    fn dot_pairs(self, other: Self) -> Self {
        let product = |a: f32, b: f32, half: u32| {
            i32::from((a.to_bits() >> half) as i16) * i32::from((b.to_bits() >> half) as i16)
        };
        self.zip(other, |a, b| f32::from_bits(product(a, b, 0).wrapping_add(product(a, b, 16)) as u32))
    }

    #[inline(always)]
    fn add_words(self, other: Self) -> Self {
        self.zip(other, |a, b| f32::from_bits(a.to_bits().wrapping_add(b.to_bits())))
    }

    #[inline(always)]
    fn bit_field(self, first: u32, bits: u32) -> Self {
        Self(self.0.map(|lane| (lane.to_bits() >> first & ((1 << bits) - 1)) as i32 as f32))
    }
}
