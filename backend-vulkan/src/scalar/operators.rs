//! The unary and binary operators, chosen by type while a kernel is generated.

use cubecl::ir::pliron::value::Value;
use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType, UnaryOp};

use super::elementary::{divide, erf, exp, expm1, log, log1p, pow, sigmoid, tanh};
use super::trigonometry::{atan, cos, sin};
use crate::access::register_type;

define_scalar!(Operand);

/// Vulkan has no transcendental functions of `f64`.
pub(crate) fn has_unary(op: UnaryOp, dtype: DType) -> bool {
    use UnaryOp::*;
    match op {
        Neg | Abs | Not | IsNan | Floor | Ceil | Round | Sqrt => true,
        Exp | Expm1 | Log | Log1p | Sin | Cos | Atan | Tanh | Erf | Sigmoid => dtype != DType::F64,
        _ => false,
    }
}

pub(crate) fn has_binary(op: BinaryOp, dtype: DType) -> bool {
    use BinaryOp::*;
    match op {
        Add | Sub | Mul | Div | Rem | Min | Max | Equal | Less | LessOrEqual => true,
        And | Or | Xor | ShiftLeft | ShiftRight => true,
        Pow => dtype != DType::F64,
        _ => false,
    }
}

/// Applies an operator that [`has_unary`] admits to a value of type `dtype`.
pub(crate) fn unary(scope: &Scope, op: UnaryOp, value: Value, dtype: DType) -> Value {
    scope.register_type::<Operand>(register_type(dtype));
    macro_rules! call {
        ($function:ident $(::<$type:ty>)? $(, $argument:expr)*) => {
            $function::expand$(::<$type>)?(scope, value.into() $(, $argument)*).read_value(scope)
        };
    }
    match op {
        UnaryOp::Exp => call!(exp),
        UnaryOp::Expm1 => call!(expm1),
        UnaryOp::Log => call!(log),
        UnaryOp::Log1p => call!(log1p),
        UnaryOp::Sin => call!(sin),
        UnaryOp::Cos => call!(cos),
        UnaryOp::Atan => call!(atan),
        UnaryOp::Tanh => call!(tanh),
        UnaryOp::Erf => call!(erf),
        UnaryOp::Sigmoid => call!(sigmoid),
        UnaryOp::IsNan => cast_value(scope, call!(is_nan::<Operand>), u32::__expand_as_type(scope)),
        _ if dtype.is_float() => call!(float_unary::<Operand>, op),
        _ => call!(integer_unary::<Operand>, op, dtype),
    }
}

/// Applies an operator that [`has_binary`] admits to two values of type `dtype`.
pub(crate) fn binary(scope: &Scope, op: BinaryOp, [a, b]: [Value; 2], dtype: DType) -> Value {
    scope.register_type::<Operand>(register_type(dtype));
    macro_rules! call {
        ($function:ident $(::<$type:ty>)? $(, $argument:expr)*) => {
            $function::expand$(::<$type>)?(scope, a.into(), b.into() $(, $argument)*).read_value(scope)
        };
    }
    match op {
        BinaryOp::Equal | BinaryOp::Less | BinaryOp::LessOrEqual => call!(compare::<Operand>, op),
        BinaryOp::Pow if dtype.is_float() => call!(pow),
        BinaryOp::Div if dtype.is_float() && dtype != DType::F64 => call!(divide),
        _ if dtype.is_float() => call!(float_binary::<Operand>, op),
        _ => call!(integer_binary::<Operand>, op, dtype),
    }
}

/// [`binary`] for kernels, with an operator whose result has the type of its operands.
#[cube]
pub(crate) fn fold<T: CubePrimitive>(a: T, b: T, #[comptime] op: BinaryOp, #[comptime] dtype: DType) -> T {
    intrinsic!(|scope| binary(scope, op, [a.read_value(scope), b.read_value(scope)], dtype).into())
}

/// A total order of the values of a type, in which NaN is equal to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Order {
    pub(crate) dtype: DType,
    pub(crate) descending: bool,
    pub(crate) nan_first: bool,
}

/// Whether `a` comes strictly before `b`.
#[cube]
pub(crate) fn precedes<T: Float>(a: T, b: T, #[comptime] order: Order) -> bool {
    let ordered = if comptime![order.descending] { a > b } else { a < b };
    if comptime![!order.dtype.is_float()] {
        ordered
    } else if comptime![order.nan_first] {
        ordered || (is_nan::<T>(a) && !is_nan::<T>(b))
    } else {
        ordered || (is_nan::<T>(b) && !is_nan::<T>(a))
    }
}

#[cube]
pub(super) fn is_nan<F: Float>(x: F) -> bool {
    bool::cast_from(x.is_nan())
}

#[cube]
fn float_unary<F: Float>(x: F, #[comptime] op: UnaryOp) -> F {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round(),
        UnaryOp::Sqrt => x.sqrt(),
        _ => F::cast_from(x.abs()),
    }
}

#[cube]
fn integer_unary<I: Int>(x: I, #[comptime] op: UnaryOp, #[comptime] dtype: DType) -> I {
    let negated = I::from_int(0) - x;
    match op {
        UnaryOp::Neg => negated,
        UnaryOp::Abs => select(x < I::from_int(0), negated, x),
        _ => {
            if comptime![dtype == DType::Bool] {
                x ^ I::from_int(1)
            } else {
                negated - I::from_int(1)
            }
        }
    }
}

#[cube]
fn compare<T: Numeric>(a: T, b: T, #[comptime] op: BinaryOp) -> u32 {
    u32::cast_from(match op {
        BinaryOp::Equal => a == b,
        BinaryOp::Less => a < b,
        _ => a <= b,
    })
}

#[cube]
fn float_binary<F: Float>(a: F, b: F, #[comptime] op: BinaryOp) -> F {
    match op {
        BinaryOp::Add => a + b,
        // cubecl rewrites `x - x` as zero, which is wrong for NaN and infinities.
        BinaryOp::Sub => a + -b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Min => select(is_nan::<F>(a) || (a < b), a, b),
        BinaryOp::Max => select(is_nan::<F>(a) || (a > b), a, b),
        _ => remainder::<F>(a, b),
    }
}

/// C's `fmod`, by long division, which is exact where Vulkan's `a - b·trunc(a / b)` is not.
#[cube]
fn remainder<F: Float>(a: F, b: F) -> F {
    let (zero, two) = (F::from_int(0), F::from_int(2));
    let unit = F::cast_from(b.abs());
    let mut rest = F::cast_from(a.abs());
    if (unit > zero) && !bool::cast_from(a.is_inf()) {
        let mut multiple = unit;
        let mut doublings = 0u32;
        while multiple * two <= rest {
            multiple *= two;
            doublings += 1;
        }
        for _ in 0..doublings + 1 {
            rest = select(rest >= multiple, rest - multiple, rest);
            multiple *= F::new(0.5f32);
        }
    } else {
        rest = F::new(f32::NAN);
    }
    select(a < zero, -rest, rest)
}

#[cube]
fn integer_binary<I: Int>(a: I, b: I, #[comptime] op: BinaryOp, #[comptime] dtype: DType) -> I {
    let zero = I::from_int(0);
    let last_bit = I::from_int(comptime![dtype.bits() as i64 - 1]);
    let in_range = (b >= zero) && (b <= last_bit);
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => quotient::<I>(a, b),
        BinaryOp::Rem => select(b == zero, zero, a - quotient::<I>(a, b) * b),
        BinaryOp::Pow => integer_power::<I>(a, b),
        BinaryOp::Min => select(a < b, a, b),
        BinaryOp::Max => select(a > b, a, b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::ShiftLeft => select(in_range, a << (b & last_bit), zero),
        _ => select(in_range, a >> (b & last_bit), a >> last_bit >> I::from_int(1)),
    }
}

#[cube]
fn is_minus_one<I: Int>(x: I) -> bool {
    (x < I::from_int(0)) && (x + I::from_int(1) == I::from_int(0))
}

/// Keeps the two divisions that are undefined, by zero and of the least integer by −1, from the device.
#[cube]
fn quotient<I: Int>(a: I, b: I) -> I {
    let trivial = (b == I::from_int(0)) || is_minus_one::<I>(b);
    select(trivial, a * b, a / select(trivial, I::from_int(1), b))
}

#[cube]
fn integer_power<I: Int>(base: I, exponent: I) -> I {
    let (zero, one) = (I::from_int(0), I::from_int(1));
    let negative = exponent < zero;
    let mut power = select(negative && (base != one) && !is_minus_one::<I>(base), zero, one);
    let mut bits = select(negative, exponent & one, exponent);
    let mut square = base;
    while bits > zero {
        power *= select(bits & one == one, square, one);
        square = square * square;
        bits /= one + one;
    }
    power
}
