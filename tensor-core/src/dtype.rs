//! Element types, as values and as Rust types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
///
/// Those from `F8E4M3FN` to `U2` are [storage types](Self::STORAGE), with the bit patterns that ONNX gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs, reason = "named after the Rust types, or after their exponent and mantissa bits")]
pub enum DType {
    F64,
    F32,
    F16,
    BF16,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    /// One byte: zero for false, one for true.
    Bool,
    F8E4M3FN,
    F8E4M3FNUZ,
    F8E5M2,
    F8E5M2FNUZ,
    F8E8M0,
    F4E2M1,
    I4,
    U4,
    I2,
    U2,
    /// UTF-8 text of any length, which stays on the host. See [`Tensor::from_strings`](crate::Tensor::from_strings).
    String,
}

impl DType {
    /// The types that are only stored, moved and cast. Elements narrower than a byte are packed, the first in the
    /// lowest bits.
    pub const STORAGE: &[DType] = {
        use DType::*;
        &[F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F8E8M0, F4E2M1, I4, U4, I2, U2]
    };

    /// The types that graphs compute in.
    pub const ARITHMETIC: &[DType] = {
        use DType::*;
        &[F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8, Bool]
    };

    /// The width of one element in bits. For a string, that is without its text.
    pub const fn bits(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 | Self::String => 64,
            Self::F32 | Self::I32 | Self::U32 => 32,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 16,
            Self::I8 | Self::U8 | Self::Bool => 8,
            Self::F8E4M3FN | Self::F8E4M3FNUZ | Self::F8E5M2 | Self::F8E5M2FNUZ | Self::F8E8M0 => 8,
            Self::F4E2M1 | Self::I4 | Self::U4 => 4,
            Self::I2 | Self::U2 => 2,
        }
    }

    /// The bytes that one element takes when it is not packed with others.
    pub const fn bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// The bytes that `elements` elements take, or `None` if that exceeds the largest possible allocation.
    pub fn bytes_for(self, elements: usize) -> Option<usize> {
        let unpacked = elements.checked_mul(self.bytes()).filter(|&bytes| bytes <= isize::MAX as usize)?;
        Some(unpacked.div_ceil(8usize.div_ceil(self.bits())))
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        !self.is_integer() && !matches!(self, Self::Bool | Self::String)
    }

    /// Whether this is one of [`STORAGE`](Self::STORAGE).
    pub const fn is_storage(self) -> bool {
        self as u8 > Self::Bool as u8 && !matches!(self, Self::String)
    }

    /// Whether this is `F16` or `BF16`.
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a signed integer type.
    pub const fn is_signed(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::I16 | Self::I8 | Self::I4 | Self::I2)
    }

    /// Whether this is an unsigned integer type.
    pub const fn is_unsigned(self) -> bool {
        matches!(self, Self::U64 | Self::U32 | Self::U16 | Self::U8 | Self::U4 | Self::U2)
    }

    /// Whether this is an integer type. `Bool` is not one.
    pub const fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that tensors hold.
pub trait Element: sealed::Sealed + bytemuck::NoUninit + Send + Sync {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: Clone {
        /// `bytes` as a slice of values, if they are aligned and valid.
        fn view(bytes: &[u8]) -> Option<&[Self]>;

        /// The value in the bytes of one element.
        fn read(bytes: &[u8]) -> Self;
    }
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $rust {
            fn view(bytes: &[u8]) -> Option<&[Self]> {
                bytemuck::try_cast_slice(bytes).ok()
            }

            fn read(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}

elements!(
    f64 => F64, f32 => F32, f16 => F16, bf16 => BF16, i64 => I64, i32 => I32, i16 => I16, i8 => I8,
    u64 => U64, u32 => U32, u16 => U16, u8 => U8
);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Sealed for bool {
    fn view(bytes: &[u8]) -> Option<&[Self]> {
        bytemuck::checked::try_cast_slice(bytes).ok()
    }

    fn read(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}
