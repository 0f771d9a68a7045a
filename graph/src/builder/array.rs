//! Values whose operations return no `Result`, so that a model reads like its formulas.

use std::fmt;
use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Not, Rem, RemAssign, Sub, SubAssign};
use std::panic::Location;

use ferrule_tensor_core::Indices;

use super::{Builder, IntoVar, Var};
use crate::{BinaryOp, DType, Origin, PadMode, PoolOp, ReduceOp, Result, Scalar, Shape, Size, UnaryOp, Value, Window};

/// A [`Var`] that needs no `?`. An operation that fails gives an array which holds the error, and so does every operation
/// on that. [`Builder::output`] and [`var`](Self::var) return it, with the layer or the line of source that caused it.
///
/// On the right of an operator stands an `Array`, a `Var`, a number or a [`Size`], and on its left an `Array` or an `f64`.
///
/// ```
/// # use ferrule_graph::*;
/// let g = Builder::new();
/// let x = g.input("x", DType::F32, [2])?.array();
/// let y = g.input("y", DType::F32, [2])?.array();
/// g.output("z", ((x + y) * 2.0).relu() + (1.0 - x * y))?;
///
/// let wrong = (x.reshape([3]) + y).exp();
/// assert!(wrong.var().unwrap_err().to_string().contains("cannot reshape [2] to [3]"));
///
/// let inputs = [Tensor::vector(vec![1.0f32, -2.0]), Tensor::vector(vec![3.0f32, 1.0])];
/// assert_eq!(interpret(&g.finish(), &inputs)?[0].to_vec::<f32>()?, [6.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use = "an array may hold an error"]
pub struct Array<'g> {
    builder: &'g Builder,
    /// The value, or the position of the error among the builder's.
    value: Result<Value, usize>,
}

impl<'g> IntoVar<'g> for Array<'g> {
    fn into_var(self, _: Var<'g>) -> Result<Var<'g>> {
        self.var()
    }
}

impl<'g> From<Var<'g>> for Array<'g> {
    fn from(var: Var<'g>) -> Self {
        Self { builder: var.builder, value: Ok(var.value) }
    }
}

impl<'g> Var<'g> {
    /// The same value as an [`Array`], whose operations need no `?`.
    pub fn array(self) -> Array<'g> {
        self.into()
    }
}

impl Builder {
    /// An array that holds the value or the error.
    #[track_caller]
    pub fn array<'g>(&'g self, result: Result<Var<'g>>) -> Array<'g> {
        self.array_from("Array", result)
    }

    #[track_caller]
    fn array_from<'g>(&'g self, operation: &str, result: Result<Var<'g>>) -> Array<'g> {
        let error = match result {
            Ok(var) => return var.into(),
            Err(error) => error,
        };
        let state = &mut *self.0.borrow_mut();
        let origin = match state.origins.first() {
            Some(origin) => origin.clone(),
            None => Origin::new(Location::caller().to_string(), operation),
        };
        state.failures.push(error.at(&origin));
        Array { builder: self, value: Err(state.failures.len() - 1) }
    }
}

/// Methods that pass their arguments on to the [`Var`]'s of the same name.
macro_rules! methods {
    ($($method:ident($($name:ident: $ty:ty),*);)*) => {$(
        #[doc = concat!("See [`Var::", stringify!($method), "`].")]
        #[track_caller]
        pub fn $method(self, $($name: $ty),*) -> Self {
            self.apply(stringify!($method), |x| x.$method($($name),*))
        }
    )*};
}

impl<'g> Array<'g> {
    /// The value, or the error of the first operation that failed on the way to it.
    pub fn var(self) -> Result<Var<'g>> {
        match self.value {
            Ok(value) => Ok(Var { builder: self.builder, value }),
            Err(position) => {
                let failure = &mut self.builder.0.borrow_mut().failures[position];
                let copy = failure.duplicate();
                Err(std::mem::replace(failure, copy))
            }
        }
    }

    /// The builder that it belongs to.
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    /// Applies steps that are written for a [`Var`].
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.iota(3)?.array();
    /// let sums = (x + 1).then(|x| x.scan(BinaryOp::Add, 0));
    /// assert_eq!(sums.var()?.fix_value()?.to_vec::<i64>()?, [1, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn then(self, steps: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Self {
        self.apply("then", steps)
    }

    #[track_caller]
    fn apply(self, operation: &str, steps: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Self {
        match self.value {
            Ok(value) => self.builder.array_from(operation, steps(Var { builder: self.builder, value })),
            Err(_) => self,
        }
    }

    /// The element type.
    pub fn dtype(self) -> Result<DType> {
        Ok(self.var()?.dtype())
    }

    /// The shape.
    pub fn shape(self) -> Result<Shape<Size>> {
        Ok(self.var()?.shape())
    }

    /// The size of one axis.
    pub fn size(self, axis: i64) -> Result<Size> {
        self.var()?.size(axis)
    }

    methods! {
        abs(); sign(); is_nan(); floor(); ceil(); round(); sqrt(); recip(); exp(); expm1(); log(); log1p();
        sin(); cos(); tan(); atan(); tanh(); erf(); sigmoid(); relu(); silu(); gelu(); gelu_tanh();
        unary(op: UnaryOp);
        cast(dtype: DType);
        reshape(shape: impl IntoIterator<Item: Into<Size>>);
        broadcast_to(shape: impl IntoIterator<Item: Into<Size>>);
        flatten(first: i64, last: i64);
        unsqueeze(axis: i64);
        squeeze(axes: &[i64]);
        permute(order: &[usize]);
        transpose(a: i64, b: i64);
        flip(axis: i64);
        i(indices: impl Indices);
        slice(axis: i64, start: impl Into<Size>, len: impl Into<Size>, step: i64);
        pad(padding: &[(Size, Size)], value: impl Into<Scalar>);
        pad_with(padding: &[(Size, Size)], mode: PadMode);
        reduce(op: ReduceOp, axes: &[i64]);
        sum(axes: &[i64]); mean(axes: &[i64]); min(axes: &[i64]); max(axes: &[i64]);
        argmax(axis: i64);
        argsort(axis: i64, descending: bool);
        scan(op: BinaryOp, axis: i64);
        softmax(axis: i64);
        log_softmax(axis: i64);
        layer_norm(axis: i64, epsilon: f64);
        rms_norm(axis: i64, epsilon: f64);
        pool(op: PoolOp, windows: &[Window]);
        average_pool(windows: &[Window], counted: &[(Size, Size)]);
        split_heads(heads: impl Into<Size>);
        merge_heads();
    }

    methods! {
        pow(exponent: impl IntoVar<'g>);
        clamp(low: impl IntoVar<'g>, high: impl IntoVar<'g>);
        minimum(other: impl IntoVar<'g>);
        maximum(other: impl IntoVar<'g>);
        and(other: impl IntoVar<'g>);
        or(other: impl IntoVar<'g>);
        xor(other: impl IntoVar<'g>);
        equal(other: impl IntoVar<'g>);
        less(other: impl IntoVar<'g>);
        less_or_equal(other: impl IntoVar<'g>);
        greater(other: impl IntoVar<'g>);
        greater_or_equal(other: impl IntoVar<'g>);
    }

    /// See [`Var::matmul`].
    #[track_caller]
    pub fn matmul(self, other: impl Into<Self>) -> Self {
        self.apply("matmul", |x| x.matmul(other.into().var()?))
    }

    /// See [`Var::conv`].
    #[track_caller]
    pub fn conv(self, weights: impl Into<Self>, windows: &[Window], groups: usize) -> Self {
        self.apply("conv", |x| x.conv(weights.into().var()?, windows, groups))
    }

    /// See [`Var::gather`].
    #[track_caller]
    pub fn gather(self, axis: i64, indices: impl Into<Self>) -> Self {
        self.apply("gather", |x| x.gather(axis, indices.into().var()?))
    }

    /// See [`Var::select`].
    #[track_caller]
    pub fn select(self, then: impl Into<Self>, otherwise: impl IntoVar<'g>) -> Self {
        self.apply("select", |condition| condition.select(then.into().var()?, otherwise))
    }

    /// See [`Var::chunk`].
    #[track_caller]
    pub fn chunk<const COUNT: usize>(self, axis: i64) -> [Self; COUNT] {
        match self.var().and_then(|x| x.chunk::<COUNT>(axis)) {
            Ok(parts) => parts.map(Self::from),
            Err(error) => [self.builder.array_from("chunk", Err(error)); COUNT],
        }
    }

    /// This array and then the `others`, [joined](Builder::concat) along `axis`.
    #[track_caller]
    pub fn concat(self, others: &[Self], axis: i64) -> Self {
        self.apply("concat", |_| self.builder.concat(&self.followed_by(others)?, axis))
    }

    /// This array and then the `others`, [stacked](Builder::stack) along a new `axis`.
    #[track_caller]
    pub fn stack(self, others: &[Self], axis: i64) -> Self {
        self.apply("stack", |_| self.builder.stack(&self.followed_by(others)?, axis))
    }

    fn followed_by(self, others: &[Self]) -> Result<Vec<Var<'g>>> {
        [self].iter().chain(others).map(|part| part.var()).collect()
    }

    /// See [`Var::tap`].
    pub fn tap(self, name: &str) -> Self {
        self.apply("tap", |x| Ok(x.tap(name)))
    }
}

macro_rules! operators {
    ($($op:ident $method:ident $assign:ident $assign_method:ident),*) => {$(
        impl<'g, T: IntoVar<'g>> $op<T> for Array<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.apply(stringify!($op), |x| x.binary(BinaryOp::$op, other))
            }
        }

        impl<'g, T: IntoVar<'g>> $assign<T> for Array<'g> {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = $op::$method(*self, other);
            }
        }

        impl<'g> $op<Array<'g>> for f64 {
            type Output = Array<'g>;

            #[track_caller]
            fn $method(self, other: Array<'g>) -> Array<'g> {
                other.apply(stringify!($op), |x| $op::$method(self, x))
            }
        }
    )*};
}

operators!(
    Add add AddAssign add_assign, Sub sub SubAssign sub_assign, Mul mul MulAssign mul_assign,
    Div div DivAssign div_assign, Rem rem RemAssign rem_assign
);

impl Neg for Array<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}

impl Not for Array<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value {
            Ok(value) => Var { builder: self.builder, value }.fmt(f),
            Err(position) => write!(f, "error: {}", self.builder.0.borrow().failures[position]),
        }
    }
}
