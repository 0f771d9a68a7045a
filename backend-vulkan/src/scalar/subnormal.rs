//! Arithmetic that keeps subnormal numbers on a device that flushes them to zero.
//!
//! A *tiny* operand is lifted into the normal range by its bits, and a tiny result is lowered again in the same way.

use cubecl::ir::pliron::value::Value;
use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType, UnaryOp};

use super::{double, elementary};
use crate::access::register_type;

define_scalar!(Real);

/// Lifting multiplies by 2 to this. What is then still below the least normal number times that is tiny.
const LIFT: i32 = 63;
const FACTOR: f32 = (1u64 << LIFT) as f32;
const SIGN: i32 = i32::MIN;

/// Like [`super::unary`], for the operators to which subnormal numbers matter.
pub(crate) fn unary(scope: &Scope, op: UnaryOp, value: Value, dtype: DType) -> Option<Value> {
    if !dtype.is_float() || !matches!(op, UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Sqrt | UnaryOp::Log) {
        return None;
    }
    scope.register_type::<Real>(register_type(dtype));
    Some(emulated_unary::expand::<Real>(scope, value.into(), op, dtype == DType::F64).read_value(scope))
}

/// Likewise for [`super::binary`].
pub(crate) fn binary(scope: &Scope, op: BinaryOp, [a, b]: [Value; 2], dtype: DType) -> Option<Value> {
    if !dtype.is_float() || op == BinaryOp::Rem {
        return None;
    }
    let is_double = dtype == DType::F64;
    scope.register_type::<Real>(register_type(dtype));
    let plain = |a: Value, b: Value| super::binary(scope, op, [a, b], dtype);
    Some(match op {
        BinaryOp::Equal | BinaryOp::Less | BinaryOp::LessOrEqual => {
            let left = comparable::expand::<Real>(scope, a.into(), b.into(), is_double).read_value(scope);
            let right = comparable::expand::<Real>(scope, b.into(), a.into(), is_double).read_value(scope);
            plain(left, right)
        }
        BinaryOp::Pow => {
            power::expand::<Real>(scope, a.into(), b.into(), plain(a, b).into(), is_double).read_value(scope)
        }
        _ => emulated_binary::expand::<Real>(scope, a.into(), b.into(), op, is_double).read_value(scope),
    })
}

/// Likewise for [`super::cast`].
pub(crate) fn cast(scope: &Scope, value: Value, from: DType, to: DType) -> Option<Value> {
    if !from.is_float() || !matches!(to, DType::Bool | DType::F64) {
        return None;
    }
    scope.register_type::<Real>(register_type(from));
    if to == DType::F64 {
        return if from == DType::F64 { None } else { Some(widened::expand(scope, value.into()).read_value(scope)) };
    }
    let lifted = lifted::expand::<Real>(scope, value.into(), from == DType::F64).read_value(scope);
    Some(super::cast(scope, lifted, from, to))
}

/// The word that holds the sign and the exponent.
#[cube]
fn high_word<F: Float>(x: F, #[comptime] is_double: bool) -> i32 {
    if is_double { double::high_word(f64::cast_from(x)) } else { i32::reinterpret(f32::cast_from(x)) }
}

#[cube]
fn with_high_word<F: Float>(x: F, high: i32, #[comptime] is_double: bool) -> F {
    if is_double {
        F::cast_from(double::with_high_word(f64::cast_from(x), high))
    } else {
        F::cast_from(f32::reinterpret(high))
    }
}

/// The high word of the least normal number times `2^exponent`.
fn least_normal(exponent: i32, is_double: bool) -> i32 {
    (1 + exponent) << if is_double { 20 } else { 23 }
}

#[cube]
fn is_below<F: Float>(x: F, #[comptime] exponent: i32, #[comptime] is_double: bool) -> bool {
    (high_word::<F>(x, is_double) & i32::MAX) < comptime![least_normal(exponent, is_double)]
}

/// `size`, which is not negative, with the sign of `x`.
#[cube]
fn signed_like<F: Float>(size: F, x: F, #[comptime] is_double: bool) -> F {
    with_high_word::<F>(size, high_word::<F>(size, is_double) | (high_word::<F>(x, is_double) & SIGN), is_double)
}

/// `x · 2^LIFT`. A subnormal number's bits are the distance of a normal one from the power of two below it.
#[cube]
fn lifted<F: Float>(x: F, #[comptime] is_double: bool) -> F {
    let base = comptime![least_normal(LIFT, is_double)].runtime();
    let above = with_high_word::<F>(x, (high_word::<F>(x, is_double) & i32::MAX) + base, is_double);
    let size = above - with_high_word::<F>(F::from_int(0), base, is_double);
    select(is_below::<F>(x, 0i32, is_double), signed_like::<F>(size, x, is_double), x * F::new(FACTOR))
}

/// `x · 2^−LIFT`.
#[cube]
fn lowered<F: Float>(x: F, #[comptime] is_double: bool) -> F {
    let base = comptime![least_normal(LIFT, is_double)].runtime();
    let above = F::cast_from(x.abs()) + with_high_word::<F>(F::from_int(0), base, is_double);
    let size = with_high_word::<F>(above, high_word::<F>(above, is_double) - base, is_double);
    select(is_below::<F>(x, LIFT, is_double), signed_like::<F>(size, x, is_double), x * F::new(comptime![1.0 / FACTOR]))
}

/// `own`, lifted if it and `other` are both tiny.
#[cube]
fn comparable<F: Float>(own: F, other: F, #[comptime] is_double: bool) -> F {
    let are_tiny = is_below::<F>(own, LIFT, is_double) && is_below::<F>(other, LIFT, is_double);
    select(are_tiny, lifted::<F>(own, is_double), own)
}

#[cube]
fn widened(x: f32) -> f64 {
    let small = f64::cast_from(lifted::<f32>(x, false)) * comptime![1.0 / f64::from(FACTOR)];
    select(is_below::<f32>(x, 0i32, false), small, f64::cast_from(x))
}

#[cube]
fn logarithm<F: Float>(x: F, #[comptime] is_double: bool) -> F {
    let is_subnormal = is_below::<F>(x, 0i32, is_double);
    let normal = select(is_subnormal, lifted::<F>(x, is_double), x);
    if is_double {
        let excess = select(is_subnormal, comptime![f64::from(LIFT) * std::f64::consts::LN_2], 0.0f64);
        F::cast_from(double::log(f64::cast_from(normal)) - excess)
    } else {
        let excess = select(is_subnormal, comptime![LIFT as f32 * std::f32::consts::LN_2], 0.0f32);
        F::cast_from(elementary::log(f32::cast_from(normal)) - excess)
    }
}

#[cube]
fn emulated_unary<F: Float>(x: F, #[comptime] op: UnaryOp, #[comptime] is_double: bool) -> F {
    match op {
        UnaryOp::Neg => with_high_word::<F>(x, high_word::<F>(x, is_double) ^ SIGN, is_double),
        UnaryOp::Abs => with_high_word::<F>(x, high_word::<F>(x, is_double) & i32::MAX, is_double),
        UnaryOp::Sqrt => {
            let small = (lifted::<F>(x, is_double) * F::from_int(2)).sqrt() * F::new(comptime![(0.5 / FACTOR).sqrt()]);
            select(is_below::<F>(x, 0i32, is_double), small, x.sqrt())
        }
        _ => logarithm::<F>(x, is_double),
    }
}

#[cube]
fn quotient<F: Float>(a: F, b: F, #[comptime] is_double: bool) -> F {
    if is_double { a / b } else { F::cast_from(elementary::divide(f32::cast_from(a), f32::cast_from(b))) }
}

#[cube]
fn emulated_binary<F: Float>(a: F, b: F, #[comptime] op: BinaryOp, #[comptime] is_double: bool) -> F {
    let a_is_tiny = is_below::<F>(a, LIFT, is_double);
    let b_is_tiny = is_below::<F>(b, LIFT, is_double);
    let left = comparable::<F>(a, b, is_double);
    let right = comparable::<F>(b, a, is_double);
    match op {
        BinaryOp::Add | BinaryOp::Sub => {
            let sum = if comptime![op == BinaryOp::Add] { left + right } else { left + -right };
            select(a_is_tiny && b_is_tiny, lowered::<F>(sum, is_double), sum)
        }
        BinaryOp::Mul => {
            let product = lifted::<F>(select(a_is_tiny, a, b), is_double) * select(a_is_tiny, b, a);
            select(a_is_tiny || b_is_tiny, lowered::<F>(product, is_double), a * b)
        }
        BinaryOp::Div => {
            let dividend = select(a_is_tiny, lifted::<F>(a, is_double), a);
            let ratio = quotient::<F>(dividend, select(b_is_tiny, lifted::<F>(b, is_double), b), is_double);
            let by_normal = select(a_is_tiny, lowered::<F>(ratio, is_double), ratio);
            select(b_is_tiny, select(a_is_tiny, ratio, ratio * F::new(FACTOR)), by_normal)
        }
        _ => {
            let wins = if comptime![op == BinaryOp::Min] { left < right } else { left > right };
            select(bool::cast_from(a.is_nan()) || wins, a, b)
        }
    }
}

/// `plain` is the device's own result, which holds unless the base is a positive subnormal number.
#[cube]
fn power<F: Float>(base: F, exponent: F, plain: F, #[comptime] is_double: bool) -> F {
    let product = logarithm::<F>(base, is_double) * exponent;
    let small = if is_double {
        F::cast_from(double::exp(f64::cast_from(product)))
    } else {
        F::cast_from(elementary::exp(f32::cast_from(product)))
    };
    select(is_below::<F>(base, 0i32, is_double) && (lifted::<F>(base, is_double) > F::from_int(0)), small, plain)
}
