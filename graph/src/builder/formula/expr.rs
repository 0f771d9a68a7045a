//! The symbolic scalars of a formula.

use std::ops::{Add, Div, Mul, Neg, Not, Rem, Sub};

use super::Formula;
use crate::{BinaryOp, DType, Instr, Reg, Scalar, Size, UnaryOp};

/// A scalar in a [`Formula`]. Both sides of an operator must have one type; a number takes that of the other side.
#[derive(Clone, Copy)]
pub struct Expr<'f> {
    pub(super) formula: &'f Formula,
    pub(super) reg: Reg,
}

/// The other operand of an operation on an [`Expr`]: another one, a number or a [`Size`].
pub trait IntoExpr<'f> {
    /// Converts the operand. A number takes the type of `other`.
    fn into_expr(self, other: Expr<'f>) -> Expr<'f>;
}

impl<'f> IntoExpr<'f> for Expr<'f> {
    fn into_expr(self, _: Expr<'f>) -> Expr<'f> {
        self
    }
}

impl<'f> IntoExpr<'f> for Size {
    fn into_expr(self, other: Expr<'f>) -> Expr<'f> {
        other.formula.size(self).cast(other.dtype())
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl<'f> IntoExpr<'f> for $number {
            fn into_expr(self, other: Expr<'f>) -> Expr<'f> {
                let value = Scalar::from(self);
                let dtype = other.dtype();
                if !dtype.is_float() && value.cast(dtype).to_f64() != value.to_f64() {
                    other.formula.record_error(format!("{dtype} cannot hold {value}"));
                }
                other.formula.number(dtype, value)
            }
        }
    )*};
}

numbers!(f64, i64, i32);

macro_rules! unary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("[`UnaryOp::", stringify!($op), "`].")]
        pub fn $method(self) -> Self {
            self.unary(UnaryOp::$op)
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("[`BinaryOp::", stringify!($op), "`].")]
        pub fn $method(self, other: impl IntoExpr<'f>) -> Self {
            self.binary(BinaryOp::$op, other)
        }
    )*};
}

impl<'f> Expr<'f> {
    /// The formula that it belongs to.
    pub fn formula(self) -> &'f Formula {
        self.formula
    }

    /// Its type.
    pub fn dtype(self) -> DType {
        self.formula.program.borrow().dtype(self.reg)
    }

    /// A constant of its type.
    pub fn of(self, value: impl IntoExpr<'f>) -> Self {
        value.into_expr(self)
    }

    /// Applies `op`.
    pub fn unary(self, op: UnaryOp) -> Self {
        self.formula.push(Instr::Unary(op, self.reg), self.defined(op, op.result(self.dtype())))
    }

    /// Applies `op` to this and `other`. Dividing an integer by zero fails the call, even if the quotient is not used.
    pub fn binary(self, op: BinaryOp, other: impl IntoExpr<'f>) -> Self {
        let other = self.operand_reg(other, &format!("{op:?}"));
        if matches!(op, BinaryOp::Div | BinaryOp::Rem) && self.dtype().is_integer() {
            self.formula.check_divisor(Self { reg: other, ..self });
        }
        self.formula.push(Instr::Binary(op, self.reg, other), self.defined(op, op.result(self.dtype())))
    }

    /// `then` where this `Bool` is true, and else `otherwise`. Both are computed.
    pub fn select(self, then: Self, otherwise: impl IntoExpr<'f>) -> Self {
        if self.dtype() != DType::Bool {
            self.formula.record_error(format!("a condition must be bool, not {}", self.dtype()));
        }
        let test = then.formula.own(self);
        let otherwise = then.operand_reg(otherwise, "a selection");
        then.formula.push(Instr::Select(test, then.reg, otherwise), then.dtype())
    }

    /// Converts it as [`Scalar::cast`] does.
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() { self } else { self.formula.push(Instr::Cast(self.reg), dtype) }
    }

    unary_methods!(
        abs Abs, is_nan IsNan, floor Floor, ceil Ceil, round Round, sqrt Sqrt, exp Exp, expm1 Expm1, log Log,
        log1p Log1p, sin Sin, cos Cos, atan Atan, tanh Tanh, erf Erf, sigmoid Sigmoid
    );

    binary_methods!(
        pow Pow, minimum Min, maximum Max, equal Equal, less Less, less_or_equal LessOrEqual, and And, or Or, xor Xor
    );

    /// Whether it is greater than `other`.
    pub fn greater(self, other: impl IntoExpr<'f>) -> Self {
        self.of(other).less(self)
    }

    /// Whether it is at least `other`.
    pub fn greater_or_equal(self, other: impl IntoExpr<'f>) -> Self {
        self.of(other).less_or_equal(self)
    }

    /// Its square.
    pub fn square(self) -> Self {
        self * self
    }

    /// Evaluates the polynomial with these coefficients, constant term first, by Horner's rule.
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let mut terms = coefficients.iter().rev();
        let highest = self.of(terms.next().copied().unwrap_or(0.0));
        terms.fold(highest, |sum, &coefficient| sum * self + coefficient)
    }

    fn operand_reg(self, other: impl IntoExpr<'f>, work: &str) -> Reg {
        let other = other.into_expr(self);
        if other.dtype() != self.dtype() {
            self.formula.record_error(format!(
                "{work} needs operands of one type, not {} and {}",
                self.dtype(),
                other.dtype()
            ));
        }
        self.formula.own(other)
    }

    fn defined(self, op: impl std::fmt::Debug, result: Option<DType>) -> DType {
        result.unwrap_or_else(|| {
            self.formula.record_error(format!("{op:?} is not defined for {}", self.dtype()));
            self.dtype()
        })
    }
}

/// A vector that a [`Formula`] looks values up in.
#[derive(Clone)]
pub struct Table<'f> {
    pub(super) formula: &'f Formula,
    pub(super) number: usize,
    pub(super) dtype: DType,
    pub(super) len: Size,
}

impl<'f> Table<'f> {
    /// The number of its elements.
    pub fn len(&self) -> Size {
        self.len.clone()
    }

    /// The element at an integer `index`. One that is out of range gives the nearer end.
    pub fn at(&self, index: Expr<'f>) -> Expr<'f> {
        if !index.dtype().is_integer() {
            self.formula.record_error(format!("a table's index must be an integer, not {}", index.dtype()));
        }
        self.formula
            .push(Instr::Load { table: self.number, index: self.formula.own(index.cast(DType::I64)) }, self.dtype)
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<'f, T: IntoExpr<'f>> $op<T> for Expr<'f> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }

        impl<'f> $op<Expr<'f>> for f64 {
            type Output = Expr<'f>;

            fn $method(self, other: Expr<'f>) -> Expr<'f> {
                other.of(self).binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div, Rem rem);

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}

impl Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}
