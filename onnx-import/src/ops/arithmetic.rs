//! Element-wise arithmetic, comparisons and logic.

use ferrule_graph::{BinaryOp, DType, Result, Scalar, UnaryOp, Var};

use super::sizes::{self, Tracking::*};
use super::{Operator, one, rounded};
use crate::error::invalid;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Add", |c| c.input(0)? + c.input(1)).tracking(Computes(sizes::ADD)),
    one("Sub", |c| c.input(0)? - c.input(1)).tracking(Computes(sizes::SUB)),
    one("Mul", |c| c.input(0)? * c.input(1)).tracking(Computes(sizes::MUL)),
    one("Div", |c| c.input(0)? / c.input(1)).tracking(Computes(sizes::DIV)),
    one("Mod", modulo).tracking(Computes(sizes::MOD)),
    one("Pow", pow),
    one("Min", |c| fold(c, BinaryOp::Min)).tracking(Computes(sizes::MIN)),
    one("Max", |c| fold(c, BinaryOp::Max)).tracking(Computes(sizes::MAX)),
    one("Sum", |c| rounded(c, sum(c)?)).tracking(Computes(sizes::ADD)),
    one("Mean", |c| rounded(c, (sum(c)? / c.values().len() as i64)?)),
    one("Clip", clip),
    one("Neg", |c| c.input(0)?.unary(UnaryOp::Neg)).tracking(Computes(sizes::NEG)),
    one("Abs", |c| c.input(0)?.abs()).tracking(Computes(sizes::ABS)),
    one("Sign", |c| c.input(0)?.sign()),
    one("Floor", |c| c.input(0)?.floor()).tracking(Computes(sizes::FLOOR)),
    one("Ceil", |c| c.input(0)?.ceil()).tracking(Computes(sizes::CEIL)),
    one("Round", |c| c.input(0)?.round()),
    one("Reciprocal", |c| c.input(0)?.recip()),
    one("Sqrt", |c| c.input(0)?.sqrt()),
    one("Exp", |c| c.input(0)?.exp()),
    one("Expm1", |c| c.input(0)?.expm1()),
    one("Log", |c| c.input(0)?.log()),
    one("Log1p", |c| c.input(0)?.log1p()),
    one("Erf", |c| c.input(0)?.erf()),
    one("Sin", |c| c.input(0)?.sin()),
    one("Cos", |c| c.input(0)?.cos()),
    one("Tan", |c| c.input(0)?.tan()),
    one("Asin", |c| c.input(0)?.asin()),
    one("Acos", |c| c.input(0)?.acos()),
    one("Atan", |c| c.input(0)?.atan()),
    one("Sinh", |c| c.input(0)?.sinh()),
    one("Cosh", |c| c.input(0)?.cosh()),
    one("Tanh", |c| c.input(0)?.tanh()),
    one("Asinh", |c| c.input(0)?.asinh()),
    one("Acosh", |c| c.input(0)?.acosh()),
    one("Atanh", |c| c.input(0)?.atanh()),
    one("IsNaN", |c| c.input(0)?.is_nan()),
    one("IsInf", is_inf),
    one("Equal", |c| c.input(0)?.equal(c.input(1))).tracking(Tests(sizes::EQUAL)),
    one("Less", |c| c.input(0)?.less(c.input(1))).tracking(Tests(sizes::LESS)),
    one("LessOrEqual", |c| c.input(0)?.less_or_equal(c.input(1))).tracking(Tests(sizes::AT_MOST)),
    one("Greater", |c| c.input(0)?.greater(c.input(1))).tracking(Tests(sizes::GREATER)),
    one("GreaterOrEqual", |c| c.input(0)?.greater_or_equal(c.input(1))).tracking(Tests(sizes::AT_LEAST)),
    one("Not", |c| c.input(0)?.unary(UnaryOp::Not)).tracking(Tests(sizes::NOT)),
    one("And", |c| c.input(0)?.and(c.input(1))).tracking(Tests(sizes::MIN)),
    one("Or", |c| c.input(0)?.or(c.input(1))).tracking(Tests(sizes::MAX)),
    one("Xor", |c| c.input(0)?.xor(c.input(1))),
    one("Where", |c| c.input(0)?.select(c.input(1)?, c.input(2))).tracking(Computes(sizes::WHERE)),
    one("BitwiseNot", |c| c.input(0)?.unary(UnaryOp::Not)),
    one("BitwiseAnd", |c| c.input(0)?.and(c.input(1))),
    one("BitwiseOr", |c| c.input(0)?.or(c.input(1))),
    one("BitwiseXor", |c| c.input(0)?.xor(c.input(1))),
    one("BitShift", bit_shift),
    one("com.microsoft.BiasAdd", |c| rounded(c, sum(c)?)),
];

fn fold<'g>(c: &Call<'_, 'g>, op: BinaryOp) -> Result<Var<'g>> {
    c.inputs()?.into_iter().skip(1).try_fold(c.input(0)?, |total, x| total.binary(op, x))
}

/// The sum of all inputs, in at least `F32`.
fn sum<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    c.inputs()?.into_iter().skip(1).try_fold(c.input(0)?.widened()?, |total, x| total + x.widened())
}

/// Without `fmod`, the remainder has the divisor's sign.
fn modulo<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let divisor = c.input(1)?;
    if c.flag("fmod", false)? { x % divisor } else { x.modulo(divisor) }
}

fn pow<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let base = c.input(0)?;
    let exponent = c.input(1)?;
    if base.dtype() == exponent.dtype() {
        return base.pow(exponent);
    }
    let wide =
        if exponent.dtype().is_float() && base.dtype().is_integer() { base.cast(DType::F64) } else { base.widened() }?;
    wide.pow(exponent.cast(wide.dtype()))?.cast(base.dtype())
}

fn clip<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let mut x = c.input(0)?;
    for (name, index, op) in [("min", 1, BinaryOp::Max), ("max", 2, BinaryOp::Min)] {
        if let Some(bound) = c.optional_float(name)? {
            x = x.binary(op, bound)?;
        } else if c.has(index) {
            x = x.binary(op, c.scalar(index))?;
        }
    }
    Ok(x)
}

fn is_inf<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let negative = x.equal(Scalar::lowest(x.dtype()))?.and(c.flag("detect_negative", true)?)?;
    negative.or(x.equal(Scalar::highest(x.dtype()))?.and(c.flag("detect_positive", true)?))
}

fn bit_shift<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let op = c.choice(
        "direction",
        &[("", None), ("LEFT", Some(BinaryOp::ShiftLeft)), ("RIGHT", Some(BinaryOp::ShiftRight))],
    )?;
    c.input(0)?.binary(op.ok_or_else(|| invalid!("the attribute \"direction\" is missing"))?, c.input(1))
}
