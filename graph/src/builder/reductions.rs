//! Operations along axes: reductions, scans, sorting and normalisation.

use super::Var;
use super::indexing::check_accumulates;
use crate::error::ensure;
use crate::{BinaryOp, DType, Op, ReduceOp, Result, Scalar, Size, Type};

macro_rules! reductions {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("[`ReduceOp::", stringify!($op), "`] along `axes`, which are removed.")]
        pub fn $method(self, axes: &[i64]) -> Result<Self> {
            self.reduce(ReduceOp::$op, axes)?.squeeze(axes)
        }
    )*};
}

impl Var<'_> {
    /// Folds along `axes`, which stay with size 1 so that the result broadcasts against the input.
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
        for &axis in axes.iter() {
            shape[axis] = Size::ONE;
        }
        self.builder.push(Op::Reduce { op, axes }, &[self], Type::new(dtype, shape))
    }

    reductions!(sum Sum, mean Mean, min Min, max Max);

    /// The `I64` index of the first greatest element along `axis`, which is removed.
    pub fn argmax(self, axis: i64) -> Result<Self> {
        self.reduce(ReduceOp::ArgMax, &[axis])?.squeeze(&[axis])
    }

    /// The inclusive running fold along `axis`, by `Add`, `Mul`, `Min` or `Max`.
    pub fn scan(self, op: BinaryOp, axis: i64) -> Result<Self> {
        check_accumulates(op, self.dtype())?;
        self.along(axis, Op::Scan(op), self.dtype())
    }

    /// The `I64` indices that sort along `axis`. See [`Op::Sort`].
    pub fn argsort(self, axis: i64, descending: bool) -> Result<Self> {
        self.along(axis, Op::Sort { descending }, DType::I64)
    }

    /// `exp(x) / Σ exp(x)` along `axis`.
    pub fn softmax(self, axis: i64) -> Result<Self> {
        self.check_is_float("softmax")?;
        self.along(axis, Op::Softmax, self.dtype())
    }

    /// Zero mean and unit variance along `axis`. Multiply and add for a scale and a bias: both fuse.
    pub fn layer_norm(self, axis: i64, epsilon: f64) -> Result<Self> {
        self.norm(axis, true, epsilon)
    }

    /// Unit root mean square along `axis`.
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
