//! The scalar functions, with their meaning on every type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use crate::{DType, Scalar};

/// A function of one scalar. It takes floats only, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UnaryOp {
    /// Also for integers, which wrap.
    Neg,
    /// Also for integers, which wrap.
    Abs,
    /// Logical for `Bool`, bitwise for integers; not for floats.
    Not,
    /// Gives `Bool`.
    IsNan,
    /// Rounds down.
    Floor,
    /// Rounds up.
    Ceil,
    /// Rounds to the nearest integer, and a half to the even one.
    Round,
    /// The square root.
    Sqrt,
    /// `eˣ`.
    Exp,
    /// `eˣ − 1`, accurate near zero.
    Expm1,
    /// The natural logarithm.
    Log,
    /// `ln(1 + x)`, accurate near zero.
    Log1p,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The inverse tangent.
    Atan,
    /// The hyperbolic tangent.
    Tanh,
    /// The error function.
    Erf,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x · (1 + erf(x/√2)) / 2`.
    Gelu,
    /// `x · (1 + tanh(√(2/π) · (x + 0.044715·x³))) / 2`.
    GeluTanh,
}

impl UnaryOp {
    /// The type of the result, if the function takes `dtype`.
    pub fn result(self, dtype: DType) -> Option<DType> {
        match self {
            Self::Neg | Self::Abs => (dtype != DType::Bool).then_some(dtype),
            Self::Not => (!dtype.is_float()).then_some(dtype),
            Self::IsNan => dtype.is_float().then_some(DType::Bool),
            _ => dtype.is_float().then_some(dtype),
        }
    }

    /// The function's value at the full width of the scalar's kind, to be cast to the result's type.
    pub fn apply(self, value: Scalar) -> Scalar {
        let x = value.to_f64();
        Scalar::Float(match (self, value) {
            (Self::IsNan, _) => return Scalar::Bool(x.is_nan()),
            (Self::Not, Scalar::Bool(truth)) => return Scalar::Bool(!truth),
            (Self::Not, _) => return Scalar::Int(!value.to_i64()),
            (Self::Neg, Scalar::Float(_)) => -x,
            (Self::Neg, _) => return Scalar::Int(value.to_i64().wrapping_neg()),
            (Self::Abs, Scalar::Float(_)) => x.abs(),
            (Self::Abs, Scalar::Int(n)) => return Scalar::Int(n.wrapping_abs()),
            (Self::Abs, _) => return value,
            (Self::Floor, _) => x.floor(),
            (Self::Ceil, _) => x.ceil(),
            (Self::Round, _) => x.round_ties_even(),
            (Self::Sqrt, _) => x.sqrt(),
            (Self::Exp, _) => x.exp(),
            (Self::Expm1, _) => x.exp_m1(),
            (Self::Log, _) => x.ln(),
            (Self::Log1p, _) => x.ln_1p(),
            // The system's library is off by 8 units in the last place at some huge angles.
            (Self::Sin, _) => libm::sin(x),
            (Self::Cos, _) => libm::cos(x),
            (Self::Atan, _) => x.atan(),
            (Self::Tanh, _) => x.tanh(),
            (Self::Erf, _) => libm::erf(x),
            (Self::Sigmoid, _) => 1.0 / (1.0 + (-x).exp()),
            (Self::Gelu, _) => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
            (Self::GeluTanh, _) => x / (1.0 + (-SQRT_2 * FRAC_2_SQRT_PI * (x + 0.044715 * x * x * x)).exp()),
        })
    }
}

/// A function of two scalars of one type. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BinaryOp {
    /// The sum.
    Add,
    /// The difference.
    Sub,
    /// The product.
    Mul,
    /// The quotient. Integers truncate, and give 0 for a divisor of 0, against which the builder adds a check.
    Div,
    /// The remainder, with the dividend's sign. Integers give 0 for a divisor of 0.
    Rem,
    /// The power, as C's `pow`. Integers truncate, so a negative exponent gives 0 unless the base is 1 or −1.
    Pow,
    /// The lesser, or NaN if either is. Also for `Bool`.
    Min,
    /// The greater, or NaN if either is. Also for `Bool`.
    Max,
    /// Gives `Bool`.
    Equal,
    /// Gives `Bool`.
    Less,
    /// Gives `Bool`.
    LessOrEqual,
    /// Logical for `Bool`, bitwise for integers.
    And,
    /// Logical for `Bool`, bitwise for integers.
    Or,
    /// Logical for `Bool`, bitwise for integers.
    Xor,
    /// For integers. A count that is negative or at least the type's width shifts every bit out.
    ShiftLeft,
    /// Like `ShiftLeft`; signed integers shift their sign in.
    ShiftRight,
}

impl BinaryOp {
    /// The type of the result, if the function takes `dtype`.
    pub fn result(self, dtype: DType) -> Option<DType> {
        match self {
            Self::Equal | Self::Less | Self::LessOrEqual => Some(DType::Bool),
            Self::Min | Self::Max => Some(dtype),
            Self::And | Self::Or | Self::Xor => (!dtype.is_float()).then_some(dtype),
            Self::ShiftLeft | Self::ShiftRight => dtype.is_integer().then_some(dtype),
            _ => (dtype != DType::Bool).then_some(dtype),
        }
    }

    /// The function's value at the full width of the scalars' kind, to be cast to the result's type.
    pub fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        let wide = |value: Scalar| if let Scalar::Uint(n) = value { i128::from(n) } else { value.to_i64().into() };
        match a {
            Scalar::Float(x) => self.on_floats(x, b.to_f64()),
            _ => self.on_integers(wide(a), wide(b)),
        }
    }

    fn on_floats(self, x: f64, y: f64) -> Scalar {
        Scalar::Float(match self {
            Self::Add => x + y,
            Self::Sub => x - y,
            Self::Mul => x * y,
            Self::Div => x / y,
            Self::Rem => x % y,
            Self::Pow => x.powf(y),
            Self::Min if !x.is_nan() && !y.is_nan() => x.min(y),
            Self::Max if !x.is_nan() && !y.is_nan() => x.max(y),
            Self::Equal => return Scalar::Bool(x == y),
            Self::Less => return Scalar::Bool(x < y),
            Self::LessOrEqual => return Scalar::Bool(x <= y),
            _ => f64::NAN,
        })
    }

    fn on_integers(self, x: i128, y: i128) -> Scalar {
        let count = if (0..64).contains(&y) { y as u32 } else { 64 };
        let exact = match self {
            Self::Add => x + y,
            Self::Sub => x - y,
            Self::Mul => x.wrapping_mul(y),
            Self::Div => x.checked_div(y).unwrap_or(0),
            Self::Rem => x.checked_rem(y).unwrap_or(0),
            Self::Pow if y < 0 && x.abs() != 1 => 0,
            Self::Pow => (0..64).rev().fold(1i128, |power, bit| {
                power.wrapping_mul(power).wrapping_mul(if y.abs() >> bit & 1 == 1 { x } else { 1 })
            }),
            Self::Min => x.min(y),
            Self::Max => x.max(y),
            Self::Equal => return Scalar::Bool(x == y),
            Self::Less => return Scalar::Bool(x < y),
            Self::LessOrEqual => return Scalar::Bool(x <= y),
            Self::And => x & y,
            Self::Or => x | y,
            Self::Xor => x ^ y,
            Self::ShiftLeft => x << count,
            Self::ShiftRight => x >> count,
        };
        Scalar::Int(exact as i64)
    }
}
