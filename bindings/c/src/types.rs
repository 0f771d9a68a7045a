//! Element types, with numbers that never change.

use ferrule_api::DType;

use crate::status::{Failure, Result, Status};

/// The type of a tensor's elements, numbered as in ONNX. A `BOOL` takes one byte. Types narrower than a byte are packed,
/// the first element in the lowest bits.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "named after their kind and width, or their exponent and mantissa bits")]
pub enum Type {
    /// The model does not declare one.
    #[default]
    Unknown = 0,
    F32 = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    Bool = 9,
    F16 = 10,
    F64 = 11,
    U32 = 12,
    U64 = 13,
    Bf16 = 16,
    F8e4m3fn = 17,
    F8e4m3fnuz = 18,
    F8e5m2 = 19,
    F8e5m2fnuz = 20,
    U4 = 21,
    I4 = 22,
    F4e2m1 = 23,
    F8e8m0 = 24,
    U2 = 25,
    I2 = 26,
}

const TYPES: &[(Type, DType)] = &[
    (Type::F32, DType::F32),
    (Type::U8, DType::U8),
    (Type::I8, DType::I8),
    (Type::U16, DType::U16),
    (Type::I16, DType::I16),
    (Type::I32, DType::I32),
    (Type::I64, DType::I64),
    (Type::Bool, DType::Bool),
    (Type::F16, DType::F16),
    (Type::F64, DType::F64),
    (Type::U32, DType::U32),
    (Type::U64, DType::U64),
    (Type::Bf16, DType::BF16),
    (Type::F8e4m3fn, DType::F8E4M3FN),
    (Type::F8e4m3fnuz, DType::F8E4M3FNUZ),
    (Type::F8e5m2, DType::F8E5M2),
    (Type::F8e5m2fnuz, DType::F8E5M2FNUZ),
    (Type::U4, DType::U4),
    (Type::I4, DType::I4),
    (Type::F4e2m1, DType::F4E2M1),
    (Type::F8e8m0, DType::F8E8M0),
    (Type::U2, DType::U2),
    (Type::I2, DType::I2),
];

impl Type {
    pub(crate) fn of(dtype: DType) -> Result<Self> {
        let known = TYPES.iter().find(|(_, known)| *known == dtype).map(|(ty, _)| *ty);
        known.ok_or_else(|| Failure(Status::Unsupported, format!("the C interface has no type {dtype}")))
    }
}

/// The element type that has this number.
pub(crate) fn dtype(number: i32) -> Result<DType> {
    let known = TYPES.iter().find(|(ty, _)| *ty as i32 == number).map(|(_, dtype)| *dtype);
    known.ok_or_else(|| Failure::argument(format!("{number} is not an element type")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_has_the_same_name_in_c() {
        for &each in DType::ARITHMETIC.iter().chain(DType::STORAGE) {
            let ty = Type::of(each).ok().unwrap();
            assert_eq!((format!("{ty:?}").to_lowercase(), dtype(ty as i32).ok()), (each.to_string(), Some(each)));
        }
    }
}
