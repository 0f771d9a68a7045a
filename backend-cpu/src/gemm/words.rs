//! What the words of a product hold, and how each kind is loaded and multiplied.

use ferrule_runtime::graph::DType;

use crate::SimdLevel;
use crate::simd::{Entry, Routine, Simd, with_simd};

/// What the 32-bit words of both operands hold. Depths, segments and strides within a product count words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Words {
    Floats,
    /// Two `i16` that are neighbours in depth. The sums are `i32`.
    Pairs,
    /// Four `u8` on the left and four `i8` on the right. The sums are `i32`.
    Quads,
}

impl Words {
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::I16 => Self::Pairs,
            DType::U8 | DType::I8 => Self::Quads,
            _ => Self::Floats,
        }
    }

    /// The elements in a word.
    pub(crate) fn elements(self) -> usize {
        match self {
            Self::Floats => 1,
            Self::Pairs => 2,
            Self::Quads => 4,
        }
    }

    /// What `T` is for these words at a level.
    pub(super) fn select<T: ForProduct>(self, level: SimdLevel) -> T {
        with_simd!(level, S => match self {
            Self::Pairs if const { S::HAS_QUADS } && level.has_vnni() => T::of::<S, Pairs<true>>(),
            Self::Quads if const { S::HAS_QUADS } && level.has_vnni() => T::of::<S, Quads<true>>(),
            Self::Quads if const { S::HAS_QUADS } => T::of::<S, Quads<false>>(),
            Self::Pairs | Self::Quads => T::of::<S, Pairs<false>>(),
            Self::Floats => T::of::<S, Floats>(),
        })
    }
}

/// Routines that are compiled for each product and instruction set.
pub(super) trait ForProduct {
    fn of<S: Simd, P: Product>() -> Self;
}

/// The arithmetic of one kind of words.
pub(super) trait Product: 'static {
    const IS_INTEGER: bool = false;
    const VNNI: bool = false;
    /// The bytes that a right-hand word takes in memory.
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S {
        // SAFETY: the caller's.
        unsafe { S::load(from.cast()) }
    }

    /// `sums + left · right`, in a routine that was started by [`entry`].
    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        left.mul_add(right, sums)
    }
}

/// A routine, compiled with the instructions that a product needs.
pub(super) const fn entry<S: Simd, P: Product, R: Routine>() -> Entry<R::Args> {
    if const { P::VNNI } { S::enter_with_vnni::<R> } else { S::enter::<R> }
}

pub(super) struct Floats;

impl Product for Floats {}

/// Floats that are stored as `bf16`, or else as `f16`.
pub(super) struct Halved<const BRAIN: bool>;

impl<const BRAIN: bool> Product for Halved<BRAIN> {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S {
        // SAFETY: the caller's.
        unsafe { if BRAIN { S::load_bf16(from) } else { S::load_f16(from) } }
    }
}

struct Pairs<const VNNI: bool>;

impl<const VNNI: bool> Product for Pairs<VNNI> {
    const IS_INTEGER: bool = true;
    const VNNI: bool = VNNI;

    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: the caller's.
        unsafe { sums.add_pairs::<VNNI>(left, right) }
    }
}

struct Quads<const VNNI: bool>;

impl<const VNNI: bool> Product for Quads<VNNI> {
    const IS_INTEGER: bool = true;
    const VNNI: bool = VNNI;

    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: the caller's.
        unsafe { sums.add_quads::<VNNI>(left, right) }
    }
}
