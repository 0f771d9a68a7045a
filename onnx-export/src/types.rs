//! Element types.
//!
//! Runtimes have most operators for a few types only. So a value of any other type is held in a wider *carrier*, from the
//! model's inputs to its outputs, and is wrapped or rounded wherever its own type would have been.

use ferrule_graph::{DType, Error, Result, Scalar};

use crate::proto::Attribute;
use crate::writer::{Name, Writer};

/// The opset of a model without the newest types.
pub(crate) const BASE_OPSET: i64 = 21;

/// The number of a type in `TensorProto.DataType`.
pub(crate) fn code(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 1,
        DType::U8 => 2,
        DType::I8 => 3,
        DType::U16 => 4,
        DType::I16 => 5,
        DType::I32 => 6,
        DType::I64 => 7,
        DType::Bool => 9,
        DType::F16 => 10,
        DType::F64 => 11,
        DType::U32 => 12,
        DType::U64 => 13,
        DType::BF16 => 16,
        DType::F8E4M3FN => 17,
        DType::F8E4M3FNUZ => 18,
        DType::F8E5M2 => 19,
        DType::F8E5M2FNUZ => 20,
        DType::U4 => 21,
        DType::I4 => 22,
        DType::F4E2M1 => 23,
        DType::F8E8M0 => 24,
        DType::U2 => 25,
        DType::I2 => 26,
        _ => 0,
    }
}

/// The least opset that an export with this type can have.
pub(crate) fn first_opset(dtype: DType) -> i64 {
    match dtype {
        DType::F4E2M1 => 23,
        DType::F8E8M0 => 24,
        DType::I2 | DType::U2 => 25,
        _ => BASE_OPSET,
    }
}

/// The type that holds values of `dtype`. That of `U64` has the same bits.
pub(crate) fn carrier(dtype: DType) -> DType {
    match dtype {
        DType::F64 | DType::F16 | DType::I64 | DType::Bool => dtype,
        DType::U32 | DType::U64 => DType::I64,
        _ if dtype.is_float() => DType::F32,
        _ => DType::I32,
    }
}

impl Writer<'_> {
    pub(crate) fn type_code(&self, dtype: DType) -> i32 {
        self.shared.opset.set(self.shared.opset.get().max(first_opset(dtype)));
        code(dtype)
    }

    /// ONNX's own `Cast`, for a value that the type `to` can hold.
    pub(crate) fn retype(&self, x: &str, from: DType, to: DType) -> Name {
        if from == to {
            return x.into();
        }
        let mut attributes = vec![Attribute::of_int("to", self.type_code(to).into())];
        if to.is_float() && to.bits() == 8 {
            attributes.push(Attribute::of_int("saturate", 0));
        }
        if to == DType::F8E8M0 {
            attributes.push(Attribute::of_text("round_mode", "nearest"));
        }
        self.op_with("Cast", &[x], attributes)
    }

    /// A carrier's integers, wrapped to the range of `dtype`.
    pub(crate) fn wrapped(&self, x: Name, dtype: DType) -> Result<Name> {
        let wide = carrier(dtype);
        if !dtype.is_integer() || dtype.bits() == wide.bits() {
            return Ok(x);
        }
        let mask = self.number(wide, (1i64 << dtype.bits()) - 1)?;
        if dtype.is_unsigned() {
            return Ok(self.op("BitwiseAnd", &[&x, &mask]));
        }
        let half = self.number(wide, 1i64 << (dtype.bits() - 1))?;
        Ok(self.op("Sub", &[&self.op("BitwiseAnd", &[&self.op("Add", &[&x, &half]), &mask]), &half]))
    }

    /// A cast as a graph defines it, between the carriers of the two types.
    pub(crate) fn cast(&self, x: &str, from: DType, to: DType) -> Result<Name> {
        if code(from) == 0 || code(to) == 0 {
            return Err(Error::Unsupported(format!("ONNX cannot cast {from} to {to}")));
        }
        if from.is_float() && to.is_integer() {
            return self.saturated(x, carrier(from), to);
        }
        if !to.is_float() {
            let is_within = from == DType::Bool || (from.bits() < to.bits() && (from.is_unsigned() || to.is_signed()));
            let result = self.retype(x, carrier(from), carrier(to));
            return if is_within { Ok(result) } else { self.wrapped(result, to) };
        }
        let held = if from == DType::U64 { from } else { carrier(from) };
        let rounded = self.retype(&self.retype(x, carrier(from), held), held, to);
        Ok(self.retype(&rounded, to, carrier(to)))
    }

    /// Floats as integers of `to`: truncated, limited to its range, and 0 for NaN. ONNX defines only the first.
    fn saturated(&self, x: &str, from: DType, to: DType) -> Result<Name> {
        let float = if from == DType::F16 { DType::F32 } else { from };
        let x = self.retype(x, from, float);
        let exact = if to == DType::U64 { to } else { carrier(to) };
        let number = self.op("Where", &[&self.op("IsNaN", &[&x]), &self.number(float, 0)?, &x]);
        let mut result = self.retype(&self.retype(&number, float, exact), exact, carrier(to));
        for (comparison, bound) in [("LessOrEqual", Scalar::lowest(to)), ("GreaterOrEqual", Scalar::highest(to))] {
            let is_beyond = self.op(comparison, &[&x, &self.number(float, bound)?]);
            result = self.op("Where", &[&is_beyond, &self.number(to, bound)?, &result]);
        }
        Ok(result)
    }

    /// `x` in a type that is ordered as `dtype` is, and that comparisons and reductions take.
    pub(crate) fn ordered(&self, x: &str, dtype: DType) -> Result<Name> {
        Ok(match dtype {
            DType::Bool => self.retype(x, dtype, DType::I32),
            DType::U64 => self.op("BitwiseXor", &[x, &self.number(DType::I64, i64::MIN)?]),
            _ => x.into(),
        })
    }

    /// The inverse of [`ordered`](Self::ordered).
    pub(crate) fn unordered(&self, x: &str, dtype: DType) -> Result<Name> {
        match dtype {
            DType::Bool => Ok(self.op("Greater", &[x, &self.number(DType::I32, 0)?])),
            _ => self.ordered(x, dtype),
        }
    }
}
