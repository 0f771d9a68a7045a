//! The element types of a GEMM, and how each is loaded and multiplied.
//!
//! Both operands are handled as 32-bit *words*: one `f32`, or two `bf16`, two `i16` or four 8-bit integers that are neighbours
//! along K. Within a GEMM, K, segments and strides all count words. For int8 arithmetic, see "Nuances of int8
//! Computations" in the oneDNN developer guide.

use ferrule_tensor_core::DType;

use super::microkernel::Segment;
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel, with_simd};

/// The element types of a GEMM's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GemmType {
    /// `f32` by `f32`.
    F32,
    /// `bf16` by `bf16`, summed as `f32`, at a level that [has that](SimdLevel::has_bf16). Subnormal numbers count as
    /// zero. The K of A must be even.
    Bf16,
    /// `i16` by `i16`, summed as `i32`. K must be even.
    Int16,
    /// `u8` by `i8`, summed as `i32`. K must be a multiple of 4, and the weights within
    /// [the level's limit](SimdLevel::int8_weight_limit), which must exist.
    Int8,
}

impl GemmType {
    /// The type of a GEMM with an operand of `dtype`.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::BF16 => Self::Bf16,
            DType::I16 => Self::Int16,
            DType::U8 | DType::I8 => Self::Int8,
            _ => Self::F32,
        }
    }

    /// The elements in a 32-bit word.
    pub fn elements(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 | Self::Int16 => 2,
            Self::Int8 => 4,
        }
    }

    /// The table of kernels `T` for this type at a level.
    pub(super) fn select<T: KernelTable>(self, level: SimdLevel) -> T {
        #[cfg(target_arch = "aarch64")]
        if let Some(table) = super::arm::select(self, level) {
            return table;
        }
        with_simd!(level, S => match self {
            Self::Int16 if const { S::HAS_INT8 } && level.has_vnni() => T::of::<S, Int16<true>>(),
            Self::Int8 if const { S::HAS_INT8 } && level.has_vnni() => T::of::<S, Int8<true>>(),
            Self::Int8 if const { S::HAS_INT8 } => T::of::<S, Int8<false>>(),
            Self::Int16 | Self::Int8 => T::of::<S, Int16<false>>(),
            Self::Bf16 if const { S::HAS_BF16 && cfg!(target_arch = "x86_64") } && level.has_bf16() => T::of::<S, Bf16>(),
            Self::Bf16 => unreachable!("no bf16 GEMM is planned for a level without one"),
            Self::F32 => T::of::<S, F32>(),
        })
    }
}

/// Kernels that are compiled for each element type and instruction set.
pub(super) trait KernelTable {
    fn of<S: Simd, P: Arithmetic>() -> Self;
}

/// The loads and multiply-adds of one element type.
pub(super) trait Arithmetic: 'static {
    const IS_INTEGER: bool = false;
    const VNNI: bool = false;
    /// The bytes that a word of B takes in memory.
    const BYTES: usize = 4;
    /// Whether [`sum_tile`](Self::sum_tile) takes the place of the microkernel's loop over [`add`](Self::add).
    const HAS_OWN_LOOP: bool = false;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S {
        // SAFETY: the caller upholds this function's contract.
        unsafe { S::load(from.cast()) }
    }

    /// `sums + left · right`, in a kernel that was started by [`entry`].
    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        left.mul_add(right, sums)
    }

    /// What each row of a tile starts from, given the K block of a panel. All tiles of one call share it.
    #[inline(always)]
    unsafe fn initial_sums<S: Simd, const VECTORS: usize>(_segments: &[Segment], _weights: *const f32) -> [S; VECTORS] {
        // SAFETY: the caller's processor has the instructions.
        [unsafe { S::splat(0.0) }; VECTORS]
    }

    /// Sums a tile over a K block. `sums` holds the [initial ones](Self::initial_sums).
    unsafe fn sum_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        _sums: &mut [[S; VECTORS]; ROWS],
        _rows: [*const f32; ROWS],
        _segments: &[Segment],
        _weights: *const f32,
    ) {
        unreachable!("this arithmetic has no loop of its own")
    }
}

/// A kernel, compiled with the instructions that its arithmetic needs.
pub(super) const fn entry<S: Simd, P: Arithmetic, R: SimdKernel>() -> KernelFn<R::Args> {
    if const { P::VNNI } { S::enter_with_vnni::<R> } else { S::enter::<R> }
}

pub(super) struct F32;

impl Arithmetic for F32 {}

/// `f32` arithmetic on weights that are stored as `bf16`, or else as `f16`.
pub(super) struct HalfWeights<const BF16: bool>;

impl<const BF16: bool> Arithmetic for HalfWeights<BF16> {
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const u8) -> S {
        // SAFETY: the caller upholds this function's contract.
        unsafe { if BF16 { S::load_bf16(from) } else { S::load_f16(from) } }
    }
}

struct Bf16;

impl Arithmetic for Bf16 {
    #[inline(always)]
    unsafe fn add<S: Simd>(sums: S, left: S, right: S) -> S {
        // SAFETY: `select` has checked the level.
        unsafe { sums.dot_bf16(left, right) }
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
