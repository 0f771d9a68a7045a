//! Arithmetic on every element type, for the kernels that are not vectorised by hand.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;
use ferrule_runtime::graph::{BinaryOp, Scalar};

/// A Rust type that holds elements. `Bool` is `u8`; the half-precision types reach these kernels as `f32`.
pub(crate) trait Number: Pod + PartialOrd + Send + Sync + 'static {
    /// What sums of it accumulate in.
    type Wide: Number;
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;
    const IS_FLOAT: bool;
    const IS_F32: bool = Self::IS_FLOAT && size_of::<Self>() == size_of::<f32>();

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn to_scalar(self) -> Scalar;
    fn from_scalar(scalar: Scalar) -> Self;
    /// The mean of `count` values with this sum. Only floats have one.
    fn mean(self, count: usize) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// One step of a fold by `Add`, `Mul`, `Min` or `Max`.
    #[inline(always)]
    fn fold(self, op: BinaryOp, other: Self) -> Self {
        match op {
            BinaryOp::Add => self.plus(other),
            BinaryOp::Mul => self.times(other),
            BinaryOp::Min if self.is_nan() || self < other => self,
            BinaryOp::Max if self.is_nan() || self > other => self,
            _ => other,
        }
    }

    /// Whether this comes first in an arg-max, or else in an arg-min, that has met `old` before.
    #[inline(always)]
    fn beats(self, old: Self, is_max: bool) -> bool {
        let is_better = if is_max { self > old } else { self < old };
        is_better | (self.is_nan() & !old.is_nan())
    }

    /// An integer, no wider than this type, that orders as it does. NaN is the greatest, and both zeros are one.
    #[inline(always)]
    fn sort_key(self) -> u64 {
        let bits = 8 * size_of::<Self>();
        let all = u64::MAX >> (64 - bits);
        let sign = 1 << (bits - 1);
        let mut bytes = [0; 8];
        bytes[..size_of::<Self>()].copy_from_slice(bytemuck::bytes_of(&self.plus(Self::ZERO)));
        let code = u64::from_le_bytes(bytes);
        if self.is_nan() {
            all
        } else if Self::IS_FLOAT && code & sign != 0 {
            code ^ all
        } else if Self::LOWEST < Self::ZERO {
            code ^ sign
        } else {
            code
        }
    }
}

/// `f32` or `f64`.
pub(crate) trait Float:
    Number<Wide = f64> + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
}

impl Float for f32 {}
impl Float for f64 {}

macro_rules! numbers {
    ($kind:ident, $wide:ty, $low:ident, $high:ident, $plus:ident, $minus:ident, $times:ident: $($number:ty),*) => {$(
        impl Number for $number {
            type Wide = $wide;
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const LOWEST: Self = Self::$low;
            const HIGHEST: Self = Self::$high;
            const IS_FLOAT: bool = 0.5 as Self != 0 as Self;

            #[inline(always)]
            fn widen(self) -> Self::Wide {
                self as _
            }

            #[inline(always)]
            fn narrow(wide: Self::Wide) -> Self {
                wide as _
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }

            fn to_scalar(self) -> Scalar {
                Scalar::$kind(self.into())
            }

            #[inline(always)]
            fn from_scalar(scalar: Scalar) -> Self {
                if let Scalar::Float(x) = scalar { x as Self } else { scalar.to_i64() as Self }
            }

            fn mean(self, count: usize) -> Self {
                (self as f64 / count as f64) as Self
            }
        }
    )*};
}

numbers!(Float, f64, NEG_INFINITY, INFINITY, add, sub, mul: f32, f64);
numbers!(Int, Self, MIN, MAX, wrapping_add, wrapping_sub, wrapping_mul: i64, i32, i16, i8);
numbers!(Uint, Self, MIN, MAX, wrapping_add, wrapping_sub, wrapping_mul: u64, u32, u16, u8);

/// Evaluates an expression with a name bound to the [`Number`] type of a `DType`. Others are an error.
macro_rules! with_number {
    ($dtype:expr, $number:ident => $body:expr) => {
        with_number!(@ $dtype, $number, $body; F64 f64, F32 f32, I64 i64, I32 i32, I16 i16, I8 i8, U64 u64, U32 u32,
            U16 u16, U8 u8, Bool u8)
    };
    (@ $dtype:expr, $number:ident, $body:expr; $($variant:ident $rust:ty),*) => {
        match $dtype {
            $(ferrule_runtime::graph::DType::$variant => {
                type $number = $rust;
                Ok($body)
            })*
            other => Err(ferrule_runtime::Error::Unsupported(format!("the CPU has no such kernel for {other}"))),
        }
    };
}

pub(crate) use with_number;

/// Like [`with_number`], for a [`Float`].
macro_rules! with_float {
    ($dtype:expr, $number:ident => $body:expr) => {
        crate::number::with_number!(@ $dtype, $number, $body; F64 f64, F32 f32)
    };
}

/// Like [`with_number`], for a kernel that only moves elements: the type is the unsigned integer of their width.
macro_rules! with_bits {
    ($dtype:expr, $number:ident => $body:expr) => {{
        use ferrule_runtime::graph::DType::{U8, U16, U32, U64};
        let bits = [U8, U16, U32, U64][$dtype.bytes().ilog2() as usize];
        crate::number::with_number!(@ bits, $number, $body; U64 u64, U32 u32, U16 u16, U8 u8)
    }};
}

pub(crate) use {with_bits, with_float};
