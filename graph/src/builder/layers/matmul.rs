//! Matrix multiplication.

use crate::error::ensure;
use crate::{DType, Error, Op, Result, Shape, Size, Type, Var};

impl Var<'_> {
    /// Matrix multiplication, as NumPy's `matmul`: leading axes broadcast, and a vector is a row on the left and a
    /// column on the right.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let a = g.constant(Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?);
    /// let v = g.constant(Tensor::vector(vec![10.0f32, 1.0]));
    /// assert_eq!(a.matmul(a)?.fix_value()?.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
    /// assert_eq!(a.matmul(v)?.fix_value()?.to_vec::<f32>()?, [12.0, 34.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("gemm", "dot", "linear"))]
    pub fn matmul(self, other: Self) -> Result<Self> {
        self.matmul_as(other, self.dtype())
    }

    /// Like [`matmul`](Self::matmul), with a result of the type `result`: that of the operands, or `I32` for `I16`
    /// operands. `F32` from `F16`, and `I32` from `U8` times `I8`, are
    /// [mixed precision](crate::Builder::mixed_precision_node).
    pub fn matmul_as(self, other: Self, result: DType) -> Result<Self> {
        let g = self.builder;
        let dtype = self.dtype();
        let is_int8 = (dtype, other.dtype(), result) == (DType::U8, DType::I8, DType::I32);
        let agree = is_int8 || (dtype == other.dtype() && dtype != DType::Bool);
        ensure!(agree, "cannot multiply {dtype} by {}", other.dtype());
        let widens = is_int8 || matches!((dtype, result), (DType::I16, DType::I32) | (DType::F16, DType::F32));
        ensure!(widens || result == dtype, "a matmul of {dtype} cannot give {result}");
        let refuse = |why: String| {
            Error::Invalid(format!("cannot multiply {} by {}: {why}", self.display_shape(), other.display_shape()))
        };
        if self.rank() == 0 || other.rank() == 0 {
            return Err(refuse("a scalar is no matrix".into()));
        }
        let a = if self.rank() == 1 { self.unsqueeze(0)? } else { self };
        let b = if other.rank() == 1 { other.unsqueeze(1)? } else { other };

        let left = a.size(-1)?;
        let right = b.size(-2)?;
        if !g.assume_equal(&left, &right) {
            return Err(refuse(format!("{} ≠ {}", g.display_size(&left), g.display_size(&right))));
        }
        let leading = |x: Self| Shape::from(&x.shape()[..x.rank() - 2]);
        let batch = g.broadcast_shapes(&[leading(a), leading(b)]).map_err(|error| refuse(error.to_string()))?;
        let batched = |rows: Size, columns: Size| [&batch[..], &[rows, columns]].concat();
        let operands = [a.broadcast_to(batched(a.size(-2)?, left))?, b.broadcast_to(batched(right, b.size(-1)?))?];
        let product = g.push(Op::MatMul, &operands, Type::new(result, batched(a.size(-2)?, b.size(-1)?)))?;

        let mut added_axes = Vec::new();
        if self.rank() == 1 {
            added_axes.push(-2);
        }
        if other.rank() == 1 {
            added_axes.push(-1);
        }
        product.squeeze(&added_axes)
    }
}
