//! Vectors of `f32` behind one trait, so that each kernel is written once for all instruction sets.
//!
//! A kernel is a [`SimdKernel`] whose body is inlined into [`Simd::enter`], the one function that is compiled with
//! an instruction set's features. So all that it calls must be `#[inline(always)]`, closures too.

mod group;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[macro_use]
mod intrinsics;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

pub(crate) use group::{GROUP, Group};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

/// The lanes of the widest vector.
pub(crate) const MAX_LANES: usize = 16;

/// A set of SIMD instructions for which there are kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SimdLevel {
    /// Plain Rust, vectorised by the compiler for the build's target.
    Portable,
    /// The vectors of 64-bit Arm.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// The same with AVX-VNNI, for integer products.
    Avx2Vnni,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// The same with VNNI.
    Avx512Vnni,
}

impl SimdLevel {
    /// The levels that this processor has, the best last.
    pub fn available() -> Vec<Self> {
        let mut levels = vec![Self::Portable];
        #[cfg(target_arch = "x86_64")]
        levels.extend(x86::levels());
        levels.extend(cfg!(target_arch = "aarch64").then_some(Self::Neon));
        levels
    }

    pub(crate) fn has_vnni(self) -> bool {
        matches!(self, Self::Avx2Vnni | Self::Avx512Vnni)
    }

    /// The size of the largest weight for which [`Simd::dot_int8`] is exact, if it is faster than pairs.
    pub(crate) fn int8_weight_limit(self) -> Option<i8> {
        match self {
            Self::Portable | Self::Neon => None,
            Self::Avx2 | Self::Avx512 => Some(64),
            Self::Avx2Vnni | Self::Avx512Vnni => Some(i8::MAX),
        }
    }

    pub(crate) fn lanes(self) -> usize {
        with_simd!(self, S => S::LANES)
    }

    /// The routine compiled for this level. Calling it needs what [`SimdKernel::run`] needs.
    pub(crate) fn dispatch<R: SimdKernel>(self) -> KernelFn<R::Args> {
        with_simd!(self, S => S::enter::<R>)
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase().replace("vnni", "-vnni"))
    }
}

/// Evaluates an expression with a name bound to the [`Simd`] type of a level.
macro_rules! with_simd {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::SimdLevel::Avx512 | $crate::SimdLevel::Avx512Vnni => {
                type $simd = $crate::simd::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::SimdLevel::Avx2 | $crate::SimdLevel::Avx2Vnni => {
                type $simd = $crate::simd::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::SimdLevel::Neon => {
                type $simd = $crate::simd::Neon;
                $body
            }
            _ => {
                type $simd = $crate::simd::Portable;
                $body
            }
        }
    };
}

pub(crate) use with_simd;

/// A compiled [`SimdKernel`].
pub(crate) type KernelFn<Args> = unsafe fn(&Args);

/// The inner part of a kernel, generic over the instruction set.
pub(crate) trait SimdKernel {
    type Args;

    /// # Safety
    /// The processor has the instructions of `S`, and the memory that `args` describes is valid and not in use by
    /// another thread, unless both only read it.
    unsafe fn run<S: Simd>(args: &Self::Args);
}

/// A vector of `f32`. Only unsafe functions make one from nothing, so having one proves that its instructions exist.
/// No pointer needs to be aligned.
pub(crate) trait Simd:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// The number of vector registers.
    const REGISTERS: usize;
    /// Whether [`mul_add`](Self::mul_add) rounds only once.
    const HAS_FMA: bool = true;
    /// Whether it multiplies bytes, and has a form with VNNI.
    const HAS_INT8: bool = false;

    /// Runs a routine with this instruction set enabled.
    unsafe fn enter<R: SimdKernel>(args: &R::Args);

    /// The same with VNNI, which the processor must have.
    unsafe fn enter_with_vnni<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { Self::enter::<R>(args) }
    }

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Reads only the first `len < LANES` lanes; the others are zero.
    unsafe fn load_part(from: *const f32, len: usize) -> Self;
    /// Writes only the first `len < LANES` lanes.
    unsafe fn store_part(self, to: *mut f32, len: usize);

    /// These read a narrower element for each lane, and give its value.
    unsafe fn load_u8(from: *const u8) -> Self;
    unsafe fn load_i8(from: *const u8) -> Self;
    unsafe fn load_i16(from: *const u8) -> Self;
    unsafe fn load_f16(from: *const u8) -> Self;
    unsafe fn load_bf16(from: *const u8) -> Self;
    /// Writes the low byte of each lane's value, which is an integer in −128..=255.
    unsafe fn store_8bit(self, to: *mut u8);
    /// Writes each lane's value, which is an `i16`.
    unsafe fn store_i16(self, to: *mut u8);
    unsafe fn store_f16(self, to: *mut u8);

    /// `self · factor + term`, rounded once where the processor can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The greater; `other` if either is NaN.
    fn max_or(self, other: Self) -> Self;
    /// The lesser; `other` if either is NaN.
    fn min_or(self, other: Self) -> Self;
    /// `self` where it is NaN, and else `other`.
    fn nan_or(self, other: Self) -> Self;
    /// `then` where `self < other`, and else `otherwise`.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// `then` where `self ≤ other`, and else `otherwise`.
    fn if_at_most(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// The nearest integer, and for a half the even one.
    fn round(self) -> Self;
    /// The next integer towards zero.
    fn truncate(self) -> Self;
    /// The nearest `f16`.
    fn round_to_f16(self) -> Self;
    fn sqrt(self) -> Self;
    /// `self · 2ⁿ`, for integers `n` in −252..=254.
    fn scale(self, n: Self) -> Self;
    /// The sum of the lanes.
    fn sum(self) -> f32;

    /// These read the lanes' bits as `i32`, and wrap.
    fn add_i32(self, other: Self) -> Self;
    fn sub_i32(self, other: Self) -> Self;
    fn i32_to_f32(self) -> Self;
    fn shift_right_signed(self, bits: u32) -> Self;
    /// These read the lanes' bits as `u32`.
    fn and(self, mask: u32) -> Self;
    fn shift_left(self, bits: u32) -> Self;
    fn shift_right(self, bits: u32) -> Self;

    /// Adds to each word the products of the two `i16` in each lane of `left` and `right`.
    ///
    /// # Safety
    /// With `VNNI`, it runs under [`enter_with_vnni`](Self::enter_with_vnni).
    unsafe fn dot_i16<const VNNI: bool>(self, left: Self, right: Self) -> Self;

    /// Likewise for the four `u8` of `left` and the four `i8` of `right`, which are within
    /// [the level's limit](SimdLevel::int8_weight_limit).
    unsafe fn dot_int8<const VNNI: bool>(self, _left: Self, _right: Self) -> Self {
        unreachable!("no product of bytes is made for a level without a limit for them")
    }

    /// A vector with `value` in every lane.
    #[inline(always)]
    fn of(self, value: f32) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { Self::splat(value) }
    }

    /// Reads `len` lanes, or all if that is more.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, len: usize) -> Self {
        // SAFETY: the caller upholds this function's contract.
        unsafe { if len >= Self::LANES { Self::load(from) } else { Self::load_part(from, len) } }
    }

    /// Writes `len` lanes, or all if that is more.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, len: usize) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { if len >= Self::LANES { self.store(to) } else { self.store_part(to, len) } }
    }

    /// The greater; NaN if either is.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.nan_or(self.max_or(other))
    }

    /// The lesser; NaN if either is.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.nan_or(self.min_or(other))
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector is wider than the array.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be brought to the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
