//! Operations along axes: reductions, scans, sorting and normalisation.

use super::Var;
use super::indexing::check_accumulates;
use crate::error::ensure;
use crate::{Algorithm, BinaryOp, DType, Op, ReduceOp, Result, Scalar, Size, Type};

macro_rules! reductions {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("[`ReduceOp::", stringify!($op), "`] along `axes`, which are removed.")]
        pub fn $method(self, axes: &[i64]) -> Result<Self> {
            self.reduce(ReduceOp::$op, axes)?.squeeze(axes)
        }
    )*};
}

impl Var<'_> {
    /// Reduces along `axes`, which stay with size 1 (`keepdims`) so that the result broadcasts against the input.
    /// [`sum`](Self::sum), [`mean`](Self::mean), [`min`](Self::min) and [`max`](Self::max) remove them.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([2, 3], vec![1, 2, 3, 4, 5, 6])?);
    /// assert_eq!(x.reduce(ReduceOp::Max, &[-1])?.fix_value()?, Tensor::new([2, 1], vec![3, 6])?);
    /// assert_eq!(x.sum(&[0])?.fix_value()?, Tensor::vector(vec![5, 7, 9]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn reduce(self, op: ReduceOp, axes: &[i64]) -> Result<Self> {
        let axes = self.axes(axes)?;
        let mut shape = self.shape();
        let mut dtype = self.dtype();
        match op {
            ReduceOp::Sum | ReduceOp::Product => check_accumulates(BinaryOp::Add, dtype)?,
            ReduceOp::Mean => self.check_is_float("a mean")?,
            ReduceOp::Min | ReduceOp::Max => {}
            ReduceOp::ArgMin | ReduceOp::ArgMax => {
                let has_one = matches!(axes[..], [axis] if self.builder.assume_at_most(1, &shape[axis]));
                ensure!(has_one, "{op:?} needs one axis that is not empty, not {axes:?} of {}", self.display_shape());
                dtype = DType::I64;
            }
        }
        if axes.is_empty() {
            return Ok(self);
        }
        for &axis in &axes {
            shape[axis] = Size::ONE;
        }
        self.builder.push(Op::Reduce { op, axes }, &[self], Type::new(dtype, shape))
    }

    reductions!(sum Sum, mean Mean, min Min, max Max);

    /// The `I64` index of the first greatest element along `axis`, which is removed.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let logits = g.constant(Tensor::new([2, 3], vec![0.1f32, 0.7, 0.2, 0.9, 0.0, 0.1])?);
    /// assert_eq!(logits.argmax(-1)?.fix_value()?.to_vec::<i64>()?, [1, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn argmax(self, axis: i64) -> Result<Self> {
        self.reduce(ReduceOp::ArgMax, &[axis])?.squeeze(&[axis])
    }

    /// The inclusive prefix scan along `axis`, by `Add` (a cumulative sum), `Mul`, `Min` or `Max`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1, 2, 3]));
    /// assert_eq!(x.scan(BinaryOp::Add, 0)?.fix_value()?.to_vec::<i32>()?, [1, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("cumsum", "cumprod"))]
    pub fn scan(self, op: BinaryOp, axis: i64) -> Result<Self> {
        check_accumulates(op, self.dtype())?;
        let axis = self.axis(axis)?;
        if axis + 1 < self.rank() {
            return self.builder.algorithm(Algorithm::Scan { op, axis }, &[self], self.dtype(), self.shape());
        }
        self.builder.push(Op::Scan(op), &[self], self.ty())
    }

    /// The `I64` indices that sort along `axis`. See [`Op::Sort`].
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![30, 10, 20]));
    /// assert_eq!(x.argsort(0, false)?.fix_value()?.to_vec::<i64>()?, [1, 2, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn argsort(self, axis: i64, descending: bool) -> Result<Self> {
        self.along(axis, Op::Sort { descending }, DType::I64)
    }

    /// `exp(x) / Σ exp(x)` along `axis`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let logits = g.constant(Tensor::vector(vec![3.0f32, 3.0, f32::NEG_INFINITY]));
    /// assert_eq!(logits.softmax(-1)?.fix_value()?.to_vec::<f32>()?, [0.5, 0.5, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn softmax(self, axis: i64) -> Result<Self> {
        self.check_is_float("softmax")?;
        self.along(axis, Op::Softmax, self.dtype())
    }

    /// The logarithm of the [`softmax`](Self::softmax), which stays accurate where that is near 0 or 1.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let logits = g.constant(Tensor::vector(vec![0.0f32, -200.0]));
    /// assert_eq!(logits.log_softmax(-1)?.fix_value()?.to_vec::<f32>()?, [0.0, -200.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn log_softmax(self, axis: i64) -> Result<Self> {
        self.check_is_float("softmax")?;
        self.in_full_precision(|x| x.along(axis, Op::Algorithm(Algorithm::LogSoftmax), x.dtype()))
    }

    /// Layer normalisation: zero mean and unit variance along `axis`. Multiply and add for a scale and a bias: both
    /// fuse.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1.0f32, 5.0]));
    /// assert_eq!(x.layer_norm(-1, 0.0)?.fix_value()?.to_vec::<f32>()?, [-1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn layer_norm(self, axis: i64, epsilon: f64) -> Result<Self> {
        self.norm(axis, true, epsilon)
    }

    /// RMS normalisation: unit root mean square along `axis`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![4.0f32, 0.0, 0.0, 0.0]));
    /// assert_eq!(x.rms_norm(-1, 0.0)?.fix_value()?.to_vec::<f32>()?, [2.0, 0.0, 0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rms_norm(self, axis: i64, epsilon: f64) -> Result<Self> {
        self.norm(axis, false, epsilon)
    }

    pub(crate) fn norm(self, axis: i64, centered: bool, epsilon: f64) -> Result<Self> {
        self.check_is_float("normalisation")?;
        self.along(axis, Op::Norm { centered, epsilon: Scalar::Float(epsilon) }, self.dtype())
    }

    /// Applies to `axis` an operation that works on the last axis and keeps the shape.
    fn along(self, axis: i64, op: Op, dtype: DType) -> Result<Self> {
        let axis = self.axis(axis)?;
        let last = self.rank() - 1;
        let forth: Vec<usize> = (0..axis).chain(axis + 1..=last).chain([axis]).collect();
        let back: Vec<usize> = (0..axis).chain([last]).chain(axis..last).collect();
        let rows = self.permute(&forth)?;
        self.builder.push(op, &[rows], Type::new(dtype, rows.shape()))?.permute(&back)
    }

    pub(super) fn check_is_float(self, work: &str) -> Result<()> {
        ensure!(self.dtype().is_float(), "{work} needs floats, not {}", self.dtype());
        Ok(())
    }
}
