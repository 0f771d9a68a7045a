//! How types, functions and numbers are spelled in the stored form. A word, once released, never changes.

use std::fmt::Debug;

use crate::size::Relation;
use crate::{BinaryOp, Cell, DType, Error, PoolOp, ReduceOp, Result, Scalar, UnaryOp};

/// A type whose values each have a word.
pub(super) trait Named: Copy + PartialEq + Debug + 'static {
    const WORDS: &[(Self, &str)];

    fn word(self) -> Result<String> {
        let found = Self::WORDS.iter().find(|(value, _)| *value == self);
        found.map(|(_, word)| (*word).into()).ok_or_else(|| Error::Unsupported(format!("{self:?} cannot be stored")))
    }

    fn named(word: &str) -> Result<Self> {
        let found = Self::WORDS.iter().find(|(_, own)| *own == word);
        found.map(|(value, _)| *value).ok_or_else(|| Error::Invalid(format!("{word:?} is unknown")))
    }
}

macro_rules! words {
    ($type:ident: $($value:ident $word:literal),*) => {
        impl Named for $type {
            const WORDS: &[(Self, &str)] = &[$((Self::$value, $word)),*];
        }
    };
}

words!(DType:
    F64 "f64", F32 "f32", F16 "f16", BF16 "bf16", I64 "i64", I32 "i32", I16 "i16", I8 "i8", U64 "u64", U32 "u32",
    U16 "u16", U8 "u8", Bool "bool", F8E4M3FN "f8e4m3fn", F8E4M3FNUZ "f8e4m3fnuz", F8E5M2 "f8e5m2",
    F8E5M2FNUZ "f8e5m2fnuz", F8E8M0 "f8e8m0", F4E2M1 "f4e2m1", I4 "i4", U4 "u4", I2 "i2", U2 "u2", String "string"
);
words!(UnaryOp:
    Neg "neg", Abs "abs", Not "not", IsNan "is_nan", Floor "floor", Ceil "ceil", Round "round", Sqrt "sqrt", Exp "exp",
    Expm1 "expm1", Log "log", Log1p "log1p", Sin "sin", Cos "cos", Atan "atan", Tanh "tanh", Erf "erf",
    Sigmoid "sigmoid", Gelu "gelu", GeluTanh "gelu_tanh"
);
words!(BinaryOp:
    Add "add", Sub "sub", Mul "mul", Div "div", Rem "rem", Pow "pow", Min "min", Max "max", Equal "equal", Less "less",
    LessOrEqual "less_or_equal", And "and", Or "or", Xor "xor", ShiftLeft "shift_left", ShiftRight "shift_right"
);
words!(ReduceOp: Sum "sum", Mean "mean", Product "product", Min "min", Max "max", ArgMin "argmin", ArgMax "argmax");
words!(PoolOp: Max "max", Sum "sum");
words!(Cell: Rnn "rnn", Gru "gru", GruResetAfter "gru_reset_after", Lstm "lstm");
words!(Relation: Equal "==", Unequal "!=", AtMost "<=", Above ">");

/// The shortest text from which [`parse`] gets the value back.
pub(super) fn literal(value: Scalar) -> String {
    match value {
        Scalar::Float(x) if x.is_nan() && x.is_sign_negative() => "-NaN".into(),
        Scalar::Float(x) => format!("{x:?}"),
        Scalar::Int(n) => n.to_string(),
        Scalar::Uint(n) => n.to_string(),
        Scalar::Bool(truth) => truth.to_string(),
    }
}

pub(super) fn parse(literal: &str, dtype: DType) -> Result<Scalar> {
    let value = match dtype {
        DType::Bool => literal.parse().ok().map(Scalar::Bool),
        _ if dtype.is_signed() => literal.parse().ok().map(Scalar::Int),
        _ if dtype.is_unsigned() => literal.parse().ok().map(Scalar::Uint),
        _ => literal.parse().ok().map(Scalar::Float),
    };
    value.map(|value| value.cast(dtype)).ok_or_else(|| Error::Invalid(format!("{literal:?} is no value of {dtype}")))
}
