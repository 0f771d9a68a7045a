//! Element-wise operations, all of which become maps.

use std::ops::{Add, Div, Mul, Neg, Not, Rem, Sub};

use super::{Builder, Var, sizes};
use crate::error::ensure;
use crate::{
    BinaryOp, DType, Error, Instr, Op, Program, Reg, Result, Scalar, Shape, Size, Tensor, Text, Type, UnaryOp,
};

/// The other operand of an element-wise operation: a [`Var`], a `Result<Var>`, an [`Array`](crate::Array), a number or a
/// [`Size`].
pub trait IntoVar<'g> {
    /// Converts the operand. A number takes the type of `other`.
    fn into_var(self, other: Var<'g>) -> Result<Var<'g>>;
}

impl<'g> IntoVar<'g> for Var<'g> {
    fn into_var(self, _: Var<'g>) -> Result<Var<'g>> {
        Ok(self)
    }
}

impl<'g> IntoVar<'g> for Result<Var<'g>> {
    fn into_var(self, _: Var<'g>) -> Result<Var<'g>> {
        self
    }
}

impl<'g> IntoVar<'g> for Size {
    fn into_var(self, other: Var<'g>) -> Result<Var<'g>> {
        other.builder.size(self)?.cast(other.dtype())
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl<'g> IntoVar<'g> for $number {
            fn into_var(self, other: Var<'g>) -> Result<Var<'g>> {
                let value = Scalar::from(self);
                let dtype = other.dtype();
                ensure!(dtype.is_float() || value.cast(dtype).to_f64() == value.to_f64(), "{dtype} cannot hold {value}");
                other.builder.scalar(dtype, value)
            }
        }
    )*};
}

numbers!(f64, f32, i64, i32, bool, Scalar);

impl Builder {
    /// A constant with no axes: `value` cast to `dtype`.
    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Result<Var<'_>> {
        let value = value.into();
        Ok(self.constant(Tensor::from_fn(dtype, Shape::scalar(), |_| value)?))
    }

    /// A tensor with `value` everywhere, which takes no memory.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// assert_eq!(g.full(DType::I32, [2, 2], 7)?.fix_value()?.to_vec::<i32>()?, [7; 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn full(
        &self,
        dtype: DType,
        shape: impl IntoIterator<Item: Into<Size>>,
        value: impl Into<Scalar>,
    ) -> Result<Var<'_>> {
        self.scalar(dtype, value)?.broadcast_to(shape)
    }

    /// The value of a size, as an `I64` with no axes.
    pub fn size(&self, size: impl Into<Size>) -> Result<Var<'_>> {
        let program = Program::single(Instr::Size(self.simplify(&size.into())), DType::I64);
        self.push(Op::Map(program), &[], Type::new(DType::I64, Shape::scalar()))
    }

    /// The `I64` vector `0, 1, …, len − 1`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// assert_eq!(g.iota(4)?.fix_value()?.to_vec::<i64>()?, [0, 1, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("arange", "range"))]
    pub fn iota(&self, len: impl Into<Size>) -> Result<Var<'_>> {
        let shape = self.checked_shape(sizes([len]))?;
        self.push(Op::Map(Program::single(Instr::Index(0), DType::I64)), &[], Type::new(DType::I64, shape))
    }

    /// A map of one instruction over broadcast operands. Constants of one element become part of its program.
    fn map<'g>(&'g self, operands: &[Var<'g>], dtype: DType, step: impl FnOnce(&[Reg]) -> Instr) -> Result<Var<'g>> {
        self.own(operands)?;
        let shape = self.broadcast_shapes(&operands.iter().map(|operand| operand.shape()).collect::<Vec<_>>())?;
        let mut program = Program::default();
        let mut inputs = Vec::new();
        let mut regs = Vec::new();
        for &operand in operands {
            let instr = match operand.uniform_value() {
                Some(value) => Instr::Const(value),
                None => {
                    let input = operand.ready_to_broadcast(&shape)?;
                    if !inputs.contains(&input) {
                        inputs.push(input);
                    }
                    Instr::Operand(inputs.iter().take_while(|known| **known != input).count())
                }
            };
            regs.push(program.push(instr, operand.dtype()));
        }
        let result = program.push(step(&regs), dtype);
        program.push_output(result);
        self.push(Op::Map(program), &inputs, Type::new(dtype, shape))
    }
}

macro_rules! unary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("[`UnaryOp::", stringify!($op), "`] of each element.")]
        pub fn $method(self) -> Result<Self> {
            self.unary(UnaryOp::$op)
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("[`BinaryOp::", stringify!($op), "`] of each pair of elements.")]
        pub fn $method(self, other: impl IntoVar<'g>) -> Result<Self> {
            self.binary(BinaryOp::$op, other)
        }
    )*};
}

impl<'g> Var<'g> {
    /// Applies `op` to each element.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![4.0f32, 9.0]));
    /// assert_eq!(x.unary(UnaryOp::Sqrt)?.fix_value()?.to_vec::<f32>()?, [2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn unary(self, op: UnaryOp) -> Result<Self> {
        let dtype = op.result(self.dtype()).ok_or_else(|| undefined(op, self.dtype()))?;
        self.builder.map(&[self], dtype, |regs| Instr::Unary(op, regs[0]))
    }

    /// Applies `op` to each pair of elements, broadcasting both sides. They must have one type.
    ///
    /// Dividing an integer by zero is an error, here if that is known and else in the call.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1, 3]));
    /// assert_eq!(x.binary(BinaryOp::ShiftLeft, 2)?.fix_value()?.to_vec::<i32>()?, [4, 12]);
    /// assert!(x.binary(BinaryOp::Div, 0).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn binary(self, op: BinaryOp, other: impl IntoVar<'g>) -> Result<Self> {
        if op == BinaryOp::Equal && self.dtype() == DType::String {
            return self.text(Text::Equal, Some(other.into_var(self)?));
        }
        let other = other.into_var(self)?;
        let result = self.unchecked_binary(op, other)?;
        if matches!(op, BinaryOp::Div | BinaryOp::Rem) && other.dtype().is_integer() {
            return self.unchecked_binary(op, other.checked_divisor(&result.shape())?);
        }
        Ok(result)
    }

    /// Like [`binary`](Self::binary), but an integer divided by zero is 0.
    pub(crate) fn unchecked_binary(self, op: BinaryOp, other: impl IntoVar<'g>) -> Result<Self> {
        let other = other.into_var(self)?;
        let left = self.dtype();
        let right = other.dtype();
        ensure!(left == right, "{op:?} needs operands of one type, not {left} and {right}");
        let dtype = op.result(left).ok_or_else(|| undefined(op, left))?;
        self.builder.map(&[self, other], dtype, |regs| Instr::Binary(op, regs[0], regs[1]))
    }

    /// `then` where this `Bool` is true, and else `otherwise`. All three broadcast.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1, 5, 3]));
    /// assert_eq!(x.greater(2)?.select(x, -1)?.fix_value()?.to_vec::<i32>()?, [-1, 5, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "where")]
    pub fn select(self, then: Self, otherwise: impl IntoVar<'g>) -> Result<Self> {
        if then.dtype() == DType::String {
            return self.select_text(then, otherwise.into_var(then)?);
        }
        let otherwise = otherwise.into_var(then)?;
        let dtype = then.dtype();
        ensure!(self.dtype() == DType::Bool, "a condition must be bool, not {}", self.dtype());
        ensure!(dtype == otherwise.dtype(), "cannot select between {dtype} and {}", otherwise.dtype());
        if let Some(holds) = self.constant_condition()? {
            let shape = self.builder.broadcast_shapes(&[self.shape(), then.shape(), otherwise.shape()])?;
            self.builder.own(&[then, otherwise])?;
            return if holds { then } else { otherwise }.broadcast_to(shape);
        }
        self.builder.map(&[self, then, otherwise], dtype, |regs| Instr::Select(regs[0], regs[1], regs[2]))
    }

    /// Converts each element as [`Scalar::cast`] does.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![2.9f32, -2.9]));
    /// assert_eq!(x.cast(DType::I32)?.fix_value()?.to_vec::<i32>()?, [2, -2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn cast(self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            Ok(self)
        } else if dtype == DType::String || self.dtype() == DType::String {
            self.builder.push(Op::Text(Text::Cast), &[self], Type::new(dtype, self.shape()))
        } else {
            self.builder.map(&[self], dtype, |regs| Instr::Cast(regs[0]))
        }
    }

    unary_methods!(
        abs Abs, is_nan IsNan, floor Floor, ceil Ceil, round Round, sqrt Sqrt, exp Exp, expm1 Expm1, log Log,
        log1p Log1p, sin Sin, cos Cos, atan Atan, tanh Tanh, erf Erf, sigmoid Sigmoid, gelu Gelu, gelu_tanh GeluTanh
    );

    binary_methods!(
        minimum Min, maximum Max, equal Equal, less Less, less_or_equal LessOrEqual, and And, or Or, xor Xor
    );

    /// Whether each element is greater than the other's.
    pub fn greater(self, other: impl IntoVar<'g>) -> Result<Self> {
        other.into_var(self)?.less(self)
    }

    /// Whether each element is at least the other's.
    pub fn greater_or_equal(self, other: impl IntoVar<'g>) -> Result<Self> {
        other.into_var(self)?.less_or_equal(self)
    }

    /// [`BinaryOp::Pow`] of each pair of elements. Squares and cubes become multiplications.
    pub fn pow(self, exponent: impl IntoVar<'g>) -> Result<Self> {
        let exponent = exponent.into_var(self)?;
        let fits = exponent.dtype() == self.dtype() && exponent.rank() <= self.rank();
        let is_number = fits && exponent.shape().iter().all(|size| *size == 1);
        match exponent.uniform_value().map(Scalar::to_f64) {
            Some(2.0) if is_number => self * self,
            Some(3.0) if is_number => self.in_full_precision(|x| x * x * x),
            _ => self.binary(BinaryOp::Pow, exponent),
        }
    }

    /// `1 / x`.
    pub fn recip(self) -> Result<Self> {
        1.0 / self
    }

    /// Each element limited to `low..=high`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![-3, 2, 9]));
    /// assert_eq!(x.clamp(0, 6)?.fix_value()?.to_vec::<i32>()?, [0, 2, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "clip")]
    pub fn clamp(self, low: impl IntoVar<'g>, high: impl IntoVar<'g>) -> Result<Self> {
        self.maximum(low)?.minimum(high)
    }

    /// `max(x, 0)`.
    pub fn relu(self) -> Result<Self> {
        self.maximum(0)
    }

    /// `x · sigmoid(x)`.
    pub fn silu(self) -> Result<Self> {
        self.in_full_precision(|x| x * x.sigmoid())
    }

    /// The condition's value, if it is a small constant whose elements are all equal.
    fn constant_condition(self) -> Result<Option<bool>> {
        if let Some(value) = self.uniform_value() {
            return Ok(Some(value.to_bool()));
        }
        if !self.is_constant()
            || !matches!(Size::product(&self.shape()).known(), Some(1..=super::fold::MAX_SMALL_ELEMENTS))
        {
            return Ok(None);
        }
        let flags = self.fix_value()?;
        let first = flags.at(0);
        Ok(if flags.scalars().all(|flag| flag == first) { Some(first.to_bool()) } else { None })
    }

    /// The value of every element, if this is one constant, perhaps broadcast.
    pub(super) fn uniform_value(self) -> Option<Scalar> {
        match self.op_and_input() {
            (Op::Constant(tensor), _) if tensor.len() == 1 => Some(tensor.at(0)),
            (Op::View(crate::View::Broadcast), Some(source)) => source.uniform_value(),
            _ => None,
        }
    }
}

fn undefined(op: impl std::fmt::Debug, dtype: DType) -> Error {
    Error::Invalid(format!("{op:?} is not defined for {dtype}"))
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<'g, T: IntoVar<'g>> $op<T> for Var<'g> {
            type Output = Result<Var<'g>>;

            fn $method(self, other: T) -> Self::Output {
                self.binary(BinaryOp::$op, other)
            }
        }

        operators!($op $method for Result<Var<'g>>);
        operators!($op $method for f64);
    )*};
    ($op:ident $method:ident for $left:ty) => {
        impl<'g> $op<Var<'g>> for $left {
            type Output = Result<Var<'g>>;

            fn $method(self, other: Var<'g>) -> Self::Output {
                self.into_var(other)?.binary(BinaryOp::$op, other)
            }
        }
    };
}

operators!(Add add, Sub sub, Mul mul, Div div, Rem rem);

impl<'g> Neg for Var<'g> {
    type Output = Result<Var<'g>>;

    fn neg(self) -> Self::Output {
        self.unary(UnaryOp::Neg)
    }
}

impl<'g> Not for Var<'g> {
    type Output = Result<Var<'g>>;

    fn not(self) -> Self::Output {
        self.unary(UnaryOp::Not)
    }
}
