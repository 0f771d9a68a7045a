//! One element of any type.

use std::fmt;
use std::hash::{Hash, Hasher};

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use crate::{DType, codes};

/// One element, widened without loss to the largest type of its kind.
///
/// Scalars are equal when their kind and bits are, so NaN equals itself and 0.0 differs from -0.0.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// A value of any floating-point type.
    Float(f64),
    /// A value of any signed integer type.
    Int(i64),
    /// A value of any unsigned integer type.
    Uint(u64),
    /// A truth value.
    Bool(bool),
}

impl Scalar {
    /// The least value of `dtype`; for floats, minus infinity cast to it.
    pub fn lowest(dtype: DType) -> Self {
        if dtype == DType::Bool { Self::Bool(false) } else { Self::Float(f64::NEG_INFINITY).cast(dtype) }
    }

    /// The greatest value of `dtype`; for floats, infinity cast to it.
    pub fn highest(dtype: DType) -> Self {
        Self::Float(f64::INFINITY).cast(dtype)
    }

    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Int(x) => x as f64,
            Self::Uint(x) => x as f64,
            Self::Bool(x) => f64::from(x),
        }
    }

    /// The value as Rust's `as i64` gives it.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Float(x) => x as i64,
            Self::Int(x) => x,
            Self::Uint(x) => x as i64,
            Self::Bool(x) => i64::from(x),
        }
    }

    /// Whether the value is other than zero.
    pub fn to_bool(self) -> bool {
        self.to_f64() != 0.0
    }

    /// The value that `dtype` holds for this one, by the rules of Rust's `as`: floats round to the nearest,
    /// integers wrap, and a float becomes an integer by truncating and saturating, with NaN as zero.
    ///
    /// Beyond its range, a float type without infinities gives NaN, or its greatest value if it has no NaN either.
    pub fn cast(self, dtype: DType) -> Self {
        macro_rules! via {
            ($narrow:ty, $kind:ident) => {
                Self::$kind(match self {
                    Self::Float(x) => x as $narrow,
                    Self::Int(x) => x as $narrow,
                    Self::Uint(x) => x as $narrow,
                    Self::Bool(x) => u8::from(x) as $narrow,
                } as _)
            };
        }
        match dtype {
            DType::F64 => Self::Float(self.to_f64()),
            DType::F32 => via!(f32, Float),
            DType::F16 => Self::Float(f16::from_f64(self.to_f64()).to_f64()),
            DType::BF16 => Self::Float(bf16::from_f32(self.to_f64() as f32).to_f64()),
            DType::I64 => Self::Int(self.to_i64()),
            DType::I32 => via!(i32, Int),
            DType::I16 => via!(i16, Int),
            DType::I8 => via!(i8, Int),
            DType::U64 => via!(u64, Uint),
            DType::U32 => via!(u32, Uint),
            DType::U16 => via!(u16, Uint),
            DType::U8 => via!(u8, Uint),
            DType::Bool => Self::Bool(self.to_bool()),
            DType::String => self,
            _ => codes::decode(dtype, codes::encode(dtype, self)),
        }
    }

    /// Reads the element that fills `bytes`.
    pub(crate) fn load(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::F64 => Self::Float(read(bytes)),
            DType::F32 => Self::Float(read::<f32>(bytes).into()),
            DType::F16 => Self::Float(read::<f16>(bytes).into()),
            DType::BF16 => Self::Float(read::<bf16>(bytes).into()),
            DType::I64 => Self::Int(read(bytes)),
            DType::I32 => Self::Int(read::<i32>(bytes).into()),
            DType::I16 => Self::Int(read::<i16>(bytes).into()),
            DType::I8 => Self::Int(read::<i8>(bytes).into()),
            DType::U64 => Self::Uint(read(bytes)),
            DType::U32 => Self::Uint(read::<u32>(bytes).into()),
            DType::U16 => Self::Uint(read::<u16>(bytes).into()),
            DType::U8 => Self::Uint(bytes[0].into()),
            DType::Bool => Self::Bool(bytes[0] != 0),
            _ => codes::decode(dtype, bytes[0]),
        }
    }

    /// Casts to `dtype` and fills `bytes` with the element.
    pub(crate) fn store(self, dtype: DType, bytes: &mut [u8]) {
        let value = self.cast(dtype);
        match dtype {
            DType::F64 => bytes.copy_from_slice(&value.to_f64().to_le_bytes()),
            DType::F32 => bytes.copy_from_slice(&(value.to_f64() as f32).to_le_bytes()),
            DType::F16 => bytes.copy_from_slice(&f16::from_f64(value.to_f64()).to_le_bytes()),
            DType::BF16 => bytes.copy_from_slice(&bf16::from_f64(value.to_f64()).to_le_bytes()),
            _ if dtype.is_storage() => bytes[0] = codes::encode(dtype, value),
            _ => bytes.copy_from_slice(&value.to_i64().to_le_bytes()[..bytes.len()]),
        }
    }

    fn identity(self) -> (u8, u64) {
        match self {
            Self::Float(x) => (0, x.to_bits()),
            Self::Int(x) => (1, x as u64),
            Self::Uint(x) => (2, x),
            Self::Bool(x) => (3, x.into()),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Float(x) if f64::from(x as f32) == x => write!(f, "{:?}", x as f32),
            Self::Float(x) => write!(f, "{x:?}"),
            Self::Int(x) => x.fmt(f),
            Self::Uint(x) => x.fmt(f),
            Self::Bool(x) => x.fmt(f),
        }
    }
}

macro_rules! conversions {
    ($($rust:ty => $kind:ident),*) => {$(
        impl From<$rust> for Scalar {
            fn from(value: $rust) -> Self {
                Self::$kind(value.into())
            }
        }
    )*};
}

conversions!(f64 => Float, f32 => Float, i64 => Int, i32 => Int, u64 => Uint, bool => Bool);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn casts_follow_rust() {
        let cases = [
            (Scalar::Float(300.7), DType::U8, Scalar::Uint(255)),
            (Scalar::Float(-2.9), DType::I32, Scalar::Int(-2)),
            (Scalar::Float(f64::NAN), DType::I64, Scalar::Int(0)),
            (Scalar::Float(f64::NAN), DType::Bool, Scalar::Bool(true)),
            (Scalar::Float(1e6), DType::F16, Scalar::Float(f64::INFINITY)),
            (Scalar::Int(200), DType::I8, Scalar::Int(-56)),
            (Scalar::Int(-1), DType::U64, Scalar::Uint(u64::MAX)),
            (Scalar::Int((1 << 24) + 1), DType::F32, Scalar::Float(16_777_216.0)),
        ];
        for (value, dtype, expected) in cases {
            assert_eq!(value.cast(dtype), expected, "{value} as {dtype}");
        }
    }

    #[test]
    fn extremes_survive_storage() {
        for &dtype in DType::ARITHMETIC {
            for value in [Scalar::lowest(dtype), Scalar::highest(dtype)] {
                let mut bytes = vec![0; dtype.bytes()];
                value.store(dtype, &mut bytes);
                assert_eq!(Scalar::load(dtype, &bytes), value, "{dtype}");
            }
        }
    }
}
