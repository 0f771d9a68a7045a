//! What the words of a product hold, and how each kind is loaded and multiplied.

use ferrule_runtime::graph::DType;

use crate::SimdLevel;
use crate::simd::{KernelFn, Simd, SimdKernel, with_simd};

/// What the 32-bit words of both operands hold. Depths, segments and strides within a product count words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum GemmType {
    F32,
    /// Two `i16` that are neighbours in depth. The sums are `i32`.
    Int16,
    /// Four `u8` on the left and four `i8` on the right. The sums are `i32`.
    Int8,
}

impl GemmType {
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::I16 => Self::Int16,
            DType::U8 | DType::I8 => Self::Int8,
            _ => Self::F32,
        }
    }

    /// The elements in a word.
    pub(crate) fn elements(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Int16 => 2,
            Self::Int8 => 4,
        }
    }

    /// What `T` is for these words at a level.
    pub(super) fn select<T: KernelTable>(self, level: SimdLevel) -> T {
        with_simd!(level, S => match self {
            Self::Int16 if const { S::HAS_INT8 } && level.has_vnni() => T::of::<S, Int16<true>>(),
            Self::Int8 if const { S::HAS_INT8 } && level.has_vnni() => T::of::<S, Int8<true>>(),
            Self::Int8 if const { S::HAS_INT8 } => T::of::<S, Int8<false>>(),
            Self::Int16 | Self::Int8 => T::of::<S, Int16<false>>(),
            Self::F32 => T::of::<S, F32>(),
        })
    }
}

/// Routines that are compiled for each product and instruction set.
pub(super) trait KernelTable {
    fn of<S: Simd, P: Arithmetic>() -> Self;
}

/// The arithmetic of one kind of words.
pub(super) trait Arithmetic: 'static {
    const IS_INTEGER: bool = false;
    const VNNI: bool = false;
    /// The bytes that a right-hand word takes in memory.
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S {
        // SAFETY: the caller upholds this function's contract.
        unsafe { S::load(from.cast()) }
    }

    /// `sums + left · right`, in a routine that was started by [`entry`].
    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        left.mul_add(right, sums)
    }
}

/// A routine, compiled with the instructions that a product needs.
pub(super) const fn entry<S: Simd, P: Arithmetic, R: SimdKernel>() -> KernelFn<R::Args> {
    if const { P::VNNI } { S::enter_with_vnni::<R> } else { S::enter::<R> }
}

pub(super) struct F32;

impl Arithmetic for F32 {}

/// Floats that are stored as `bf16`, or else as `f16`.
pub(super) struct HalfWeights<const BF16: bool>;

impl<const BF16: bool> Arithmetic for HalfWeights<BF16> {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S {
        // SAFETY: the caller upholds this function's contract.
        unsafe { if BF16 { S::load_bf16(from) } else { S::load_f16(from) } }
    }
}

struct Int16<const VNNI: bool>;

impl<const VNNI: bool> Arithmetic for Int16<VNNI> {
    const IS_INTEGER: bool = true;
    const VNNI: bool = VNNI;

    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: the caller upholds this function's contract.
        unsafe { sums.dot_i16::<VNNI>(left, right) }
    }
}

struct Int8<const VNNI: bool>;

impl<const VNNI: bool> Arithmetic for Int8<VNNI> {
    const IS_INTEGER: bool = true;
    const VNNI: bool = VNNI;

    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: the caller upholds this function's contract.
        unsafe { sums.dot_int8::<VNNI>(left, right) }
    }
}
