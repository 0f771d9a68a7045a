//! The trait that every instruction set's vector implements, and the trait of the kernels that are generic over it.

use std::ops::{Add, Div, Mul, Sub};

/// The lanes of the widest vector.
pub const MAX_LANES: usize = 16;

/// A [`SimdKernel`], compiled for one instruction set.
pub type KernelFn<Args> = unsafe fn(&Args);

/// The inner part of a kernel, generic over the instruction set.
pub trait SimdKernel {
    /// What it works on.
    type Args;

    /// The kernel's body. Mark it `#[inline(always)]`.
    ///
    /// # Safety
    /// The processor has the instructions of `S`, and the memory that `args` describes is valid and not in use by
    /// another thread, unless both only read it.
    unsafe fn run<S: Simd>(args: &Self::Args);
}

/// A vector of `f32`. Only unsafe functions make one from nothing, so having one proves that its instructions exist.
/// No pointer needs to be aligned.
///
/// # Safety of the methods
/// Those without `self` need a processor that has the instructions. Those with a pointer need it to be valid for one
/// element in each lane that they read or write.
#[allow(clippy::missing_safety_doc, reason = "the trait states the conditions that its methods share")]
pub trait Simd: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// The number of `f32` in a vector.
    const LANES: usize;
    /// The number of vector registers.
    const REGISTERS: usize;
    /// Whether [`mul_add`](Self::mul_add) rounds only once.
    const HAS_FMA: bool = true;
    /// Whether it has [`dot_int8`](Self::dot_int8), and a form with VNNI.
    const HAS_INT8: bool = false;
    /// Whether a level with these vectors may [have `bf16`](super::SimdLevel::has_bf16).
    const HAS_BF16: bool = false;

    /// Runs a kernel with this instruction set enabled.
    ///
    /// # Safety
    /// As for [`SimdKernel::run`].
    unsafe fn enter<R: SimdKernel>(args: &R::Args);

    /// The same with VNNI enabled too.
    ///
    /// # Safety
    /// As for [`SimdKernel::run`], and the processor has VNNI.
    unsafe fn enter_with_vnni<R: SimdKernel>(args: &R::Args) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { Self::enter::<R>(args) }
    }

    /// Broadcasts a value to every lane.
    unsafe fn splat(value: f32) -> Self;
    /// Reads a whole vector.
    unsafe fn load(from: *const f32) -> Self;
    /// Writes a whole vector.
    unsafe fn store(self, to: *mut f32);
    /// Reads only the first `len < LANES` lanes; the others are zero.
    unsafe fn load_part(from: *const f32, len: usize) -> Self;
    /// Writes only the first `len < LANES` lanes.
    unsafe fn store_part(self, to: *mut f32, len: usize);

    /// Reads a `u8` for each lane, and converts it.
    unsafe fn load_u8(from: *const u8) -> Self;
    /// Reads an `i8` for each lane, and converts it.
    unsafe fn load_i8(from: *const u8) -> Self;
    /// Reads an `i16` for each lane, and converts it.
    unsafe fn load_i16(from: *const u8) -> Self;
    /// Reads an `f16` for each lane, and converts it.
    unsafe fn load_f16(from: *const u8) -> Self;
    /// Reads a `bf16` for each lane, and converts it.
    unsafe fn load_bf16(from: *const u8) -> Self;
    /// Writes the low byte of each lane's value, which is an integer in −128..=255.
    unsafe fn store_8bit(self, to: *mut u8);
    /// Writes each lane's value, which is an `i16`.
    unsafe fn store_i16(self, to: *mut u8);
    /// Writes each lane's value, rounded to `f16`.
    unsafe fn store_f16(self, to: *mut u8);

    /// Writes each lane's value, which is a `bf16`.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.shift_right_signed(16).i32_to_f32().store_i16(to) }
    }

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
    /// Rounds to the nearest integer, with ties to even.
    fn round(self) -> Self;
    /// Rounds towards zero.
    fn truncate(self) -> Self;
    /// The nearest `f16`.
    fn round_to_f16(self) -> Self;
    /// The square root.
    fn sqrt(self) -> Self;
    /// `self · 2ⁿ`, for integers `n` in −252..=254.
    fn scale(self, n: Self) -> Self;
    /// The sum of the lanes.
    fn sum(self) -> f32;

    /// Adds the lanes' bits as `i32`, with wrapping.
    fn add_i32(self, other: Self) -> Self;
    /// Subtracts the lanes' bits as `i32`, with wrapping.
    fn sub_i32(self, other: Self) -> Self;
    /// Converts the lanes' bits, read as `i32`, to `f32`.
    fn i32_to_f32(self) -> Self;
    /// An arithmetic shift of each lane's bits.
    fn shift_right_signed(self, bits: u32) -> Self;
    /// Masks each lane's bits.
    fn and(self, mask: u32) -> Self;
    /// Shifts each lane's bits to the left.
    fn shift_left(self, bits: u32) -> Self;
    /// A logical shift of each lane's bits.
    fn shift_right(self, bits: u32) -> Self;

    /// Adds to each lane, as an `i32`, the dot product of the two `i16` in that lane of `left` and of `right`.
    ///
    /// # Safety
    /// With `VNNI`, it runs under [`enter_with_vnni`](Self::enter_with_vnni).
    unsafe fn dot_i16<const VNNI: bool>(self, left: Self, right: Self) -> Self;

    /// Likewise for the four `u8` of `left` and the four `i8` of `right`, which are within
    /// [the level's limit](super::SimdLevel::int8_weight_limit).
    ///
    /// # Safety
    /// As for [`dot_i16`](Self::dot_i16).
    unsafe fn dot_int8<const VNNI: bool>(self, _left: Self, _right: Self) -> Self {
        unreachable!("no int8 GEMM is planned for a level without one")
    }

    /// Adds to each lane the dot product of the two `bf16` in that lane of `left` and of `right`. Subnormal numbers
    /// count as zero.
    ///
    /// # Safety
    /// The level [has `bf16`](super::SimdLevel::has_bf16).
    unsafe fn dot_bf16(self, _left: Self, _right: Self) -> Self {
        unreachable!("no kernel of bf16 is planned for a level without it")
    }

    /// Reads `len` lanes of `bf16`, or a whole vector if `len` is larger.
    ///
    /// # Safety
    /// As for [`dot_bf16`](Self::dot_bf16).
    unsafe fn load_bf16_up_to(_from: *const u8, _len: usize) -> Self {
        unreachable!("no kernel of bf16 is planned for a level without it")
    }

    /// Writes the first `len` lanes of `self` and then `next`, rounded to `bf16`. Subnormal numbers may become zero.
    ///
    /// # Safety
    /// As for [`dot_bf16`](Self::dot_bf16). `len` is at most that of two vectors.
    unsafe fn store_rounded(self, _next: Self, _to: *mut u8, _len: usize) {
        unreachable!("no kernel of bf16 is planned for a level without it")
    }

    /// Adds to each lane the dot product of the four `u8` of `codes`, which are below `2^BITS`, and the four `i8` of `x`,
    /// none of which is −128. The sums start as zero bits, take up to eight such steps, and end in
    /// [`finish_dot`](Self::finish_dot).
    ///
    /// # Safety
    /// With `DOT`, the level [has dot products](super::SimdLevel::has_dot_products), and it runs under
    /// [`enter_with_vnni`](Self::enter_with_vnni).
    unsafe fn dot_codes<const DOT: bool, const BITS: u32>(self, codes: Self, x: Self) -> Self;

    /// The sums of [`dot_codes`](Self::dot_codes) as `f32`.
    #[inline(always)]
    fn finish_dot<const DOT: bool, const BITS: u32>(self) -> Self {
        self.i32_to_f32()
    }

    /// Gives each lane the value of the lane that its bits in `indices` name.
    fn permute(self, indices: Self) -> Self;

    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn look_up(self, table: &[u8; 16]) -> Self;

    /// A vector with `value` in every lane.
    #[inline(always)]
    fn of(self, value: f32) -> Self {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { Self::splat(value) }
    }

    /// Reads `len` lanes, or a whole vector if `len` is larger.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, len: usize) -> Self {
        // SAFETY: the caller upholds this function's contract.
        unsafe { if len >= Self::LANES { Self::load(from) } else { Self::load_part(from, len) } }
    }

    /// Writes `len` lanes, or a whole vector if `len` is larger.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, len: usize) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { if len >= Self::LANES { self.store(to) } else { self.store_part(to, len) } }
    }

    /// The nearest `bf16`, with ties to even.
    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        let bias = self.shift_right(16).and(1).add_i32(self.of(f32::from_bits(0x7fff)));
        self.if_at_most(self, self.add_i32(bias).and(0xffff_0000), self.of(f32::NAN))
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

/// Prefetches the cache line at `address`, which need not be valid, into the L2 cache.
#[inline(always)]
pub fn prefetch(address: *const f32) {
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
