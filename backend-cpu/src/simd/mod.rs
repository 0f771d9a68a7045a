//! Vectors of `f32` behind one trait, so that each kernel is written once for all instruction sets.
//!
//! A kernel is a [`Routine`] whose body is inlined into [`Simd::enter`], the one function that is compiled with
//! an instruction set's features. So all that it calls must be `#[inline(always)]`, closures too.

pub(crate) mod math;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

/// The lanes of the widest vector.
pub(crate) const MOST_LANES: usize = 16;

/// A set of SIMD instructions for which there are kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SimdLevel {
    /// Plain Rust, vectorised by the compiler for the build's target.
    Portable,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl SimdLevel {
    /// The levels that this processor has, the best last.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let levels =
            [(Self::Portable, true), (Self::Avx2, Avx2::is_available()), (Self::Avx512, Avx512::is_available())];
        #[cfg(not(target_arch = "x86_64"))]
        let levels = [(Self::Portable, true)];
        levels.into_iter().filter_map(|(level, available)| available.then_some(level)).collect()
    }

    pub(crate) fn lanes(self) -> usize {
        with_simd!(self, S => S::LANES)
    }

    /// The routine compiled for this level. Calling it needs what [`Routine::run`] needs.
    pub(crate) fn entry<R: Routine>(self) -> Entry<R::Args> {
        with_simd!(self, S => S::enter::<R>)
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Evaluates an expression with a name bound to the [`Simd`] type of a level.
macro_rules! with_simd {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::SimdLevel::Avx512 => {
                type $simd = $crate::simd::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::SimdLevel::Avx2 => {
                type $simd = $crate::simd::Avx2;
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

/// A compiled [`Routine`].
pub(crate) type Entry<Args> = unsafe fn(&Args);

/// The inner part of a kernel, generic over the instruction set.
pub(crate) trait Routine {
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

    /// Runs a routine with this instruction set enabled.
    unsafe fn enter<R: Routine>(args: &R::Args);

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Reads only the first `len < LANES` lanes; the others are zero.
    unsafe fn load_part(from: *const f32, len: usize) -> Self;
    /// Writes only the first `len < LANES` lanes.
    unsafe fn store_part(self, to: *mut f32, len: usize);

    /// `self · factor + term`, rounded once where the processor can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The greater; `other` if either is NaN.
    fn max_or(self, other: Self) -> Self;
    /// The lesser; `other` if either is NaN.
    fn min_or(self, other: Self) -> Self;
    /// `self` where it is NaN, and else `other`.
    fn nan_or(self, other: Self) -> Self;
    /// The nearest integer, for values below 2²² in size.
    fn round(self) -> Self;
    /// `self · 2ⁿ`, for integers `n` in −252..=254.
    fn scale(self, n: Self) -> Self;
    /// The sum of the lanes.
    fn sum(self) -> f32;

    /// Reads the lanes' bits as pairs of `i16`, and gives those of the `i32` sums of their products.
    fn dot_pairs(self, other: Self) -> Self;
    /// Adds the lanes' bits as `i32`.
    fn add_words(self, other: Self) -> Self;
    /// The number in the `bits` bits of each lane from bit `first` on.
    fn bit_field(self, first: u32, bits: u32) -> Self;

    /// A vector with `value` in every lane.
    #[inline(always)]
    fn of(self, value: f32) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { Self::splat(value) }
    }

    /// Reads `len` lanes, or all if that is more.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, len: usize) -> Self {
        // SAFETY: the caller's.
        unsafe { if len >= Self::LANES { Self::load(from) } else { Self::load_part(from, len) } }
    }

    /// Writes `len` lanes, or all if that is more.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, len: usize) {
        // SAFETY: the caller's.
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
    fn lanes(self) -> [f32; MOST_LANES] {
        let mut lanes = [0.0; MOST_LANES];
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
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
