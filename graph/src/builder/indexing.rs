//! Operations that move elements: joining, padding, gathering and scattering.

use super::{Builder, Var};
use crate::error::ensure;
use crate::{BinaryOp, DType, Error, Op, Result, Scalar, Size, Type};

impl Builder {
    /// Joins tensors along `axis`. They must agree in type and in every other size.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let a = g.constant(Tensor::new([2, 1], vec![1, 2])?);
    /// let b = g.constant(Tensor::new([2, 2], vec![3, 4, 5, 6])?);
    /// assert_eq!(g.concat(&[a, b], 1)?.fix_value()?, Tensor::new([2, 3], vec![1, 3, 4, 2, 5, 6])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cat")]
    pub fn concat<'g>(&'g self, parts: &[Var<'g>], axis: i64) -> Result<Var<'g>> {
        let &first = parts.first().ok_or_else(|| Error::Invalid("there is nothing to concatenate".into()))?;
        let axis = first.axis(axis)?;
        let mut shape = first.shape();
        for part in &parts[1..] {
            let mismatch = || {
                let a = first.display_shape();
                let b = part.display_shape();
                Error::Invalid(format!("cannot join {} {a} and {} {b} along axis {axis}", first.dtype(), part.dtype()))
            };
            if part.dtype() != first.dtype() || part.rank() != first.rank() {
                return Err(mismatch());
            }
            for (i, (common, size)) in shape.iter_mut().zip(part.shape()).enumerate() {
                *common = if i == axis { &*common + size } else { self.unified(common, &size).ok_or_else(mismatch)? };
            }
        }
        let filled: Vec<Var<'_>> = parts.iter().copied().filter(|part| part.shape()[axis] != 0).collect();
        match filled[..] {
            [] => Ok(first),
            [only] => Ok(only),
            _ => self.push(Op::Concat { axis }, &filled, Type::new(first.dtype(), shape)),
        }
    }
}

impl Var<'_> {
    /// Surrounds the tensor with `value`: `padding` has the amounts before and after each axis.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1, 2]));
    /// assert_eq!(x.pad(&[(1.into(), 2.into())], 9)?.fix_value()?.to_vec::<i32>()?, [9, 1, 2, 9, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn pad(self, padding: &[(Size, Size)], value: impl Into<Scalar>) -> Result<Self> {
        let g = self.builder;
        ensure!(padding.len() == self.rank(), "{} pairs of padding do not fit {}", padding.len(), self.display_shape());
        let is_valid = |(before, after): &(Size, Size)| g.assume_at_most(0, before) && g.assume_at_most(0, after);
        ensure!(padding.iter().all(is_valid), "padding cannot be negative: {padding:?}");
        if padding.iter().all(|(before, after)| *before == 0 && *after == 0) {
            return Ok(self);
        }
        let shape: Vec<Size> = self.shape().iter().zip(padding).map(|(size, pair)| size + &pair.0 + &pair.1).collect();
        let before = padding.iter().map(|(before, _)| g.simplify(before)).collect();
        g.push(Op::Pad { before, value: value.into().cast(self.dtype()) }, &[self], Type::new(self.dtype(), shape))
    }

    /// Selects slices along `axis` by index, as an embedding lookup does. The axes of `indices` replace that axis. See
    /// [`Op::Gather`].
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let table = g.constant(Tensor::new([3, 2], vec![0, 1, 10, 11, 20, 21])?);
    /// let tokens = g.constant(Tensor::vector(vec![2i64, 0]));
    /// assert_eq!(table.gather(0, tokens)?.fix_value()?, Tensor::new([2, 2], vec![20, 21, 0, 1])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("index_select", "embedding", "take"))]
    pub fn gather(self, axis: i64, indices: Self) -> Result<Self> {
        let position = self.axis(axis)?;
        indices.check_is_index()?;
        let mut shape = self.shape().to_vec();
        let size = shape.splice(position..=position, indices.shape()).next().unwrap_or(Size::ZERO);
        if indices.is_constant() && indices.shape().iter().all(|size| *size == 1) {
            let index = indices.fix_value()?.at(0).to_i64();
            return self.slice(axis, if index < 0 { size + index } else { index.into() }, 1, 1)?.reshape(shape);
        }
        self.builder.push(Op::Gather { axis: position }, &[self, indices], Type::new(self.dtype(), shape))
    }

    /// A copy in which the slices at `indices`, a vector, along `axis` are replaced by those of `updates`, or are
    /// combined with them by `combine`. See [`Op::Scatter`].
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let counts = g.constant(Tensor::vector(vec![0, 0, 0]));
    /// let indices = g.constant(Tensor::vector(vec![2i64, 0, 2]));
    /// let histogram = counts.scatter(0, indices, g.full(DType::I32, [3], 1)?, Some(BinaryOp::Add))?;
    /// assert_eq!(histogram.fix_value()?.to_vec::<i32>()?, [1, 0, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "index_add")]
    pub fn scatter(self, axis: i64, indices: Self, updates: Self, combine: Option<BinaryOp>) -> Result<Self> {
        let g = self.builder;
        let axis = self.axis(axis)?;
        let dtype = self.dtype();
        indices.check_is_index()?;
        ensure!(
            indices.rank() == 1,
            "a scatter's indices must have one axis, not the shape {}",
            indices.display_shape()
        );
        ensure!(updates.dtype() == dtype, "cannot scatter {} into {dtype}", updates.dtype());
        if let Some(op) = combine {
            check_accumulates(op, dtype)?;
        }
        let mut needed = self.shape();
        needed[axis] = indices.size(0)?;
        let fits =
            updates.rank() == needed.rank() && needed.iter().zip(updates.shape()).all(|(a, b)| g.assume_equal(a, b));
        ensure!(
            fits,
            "a scatter's updates must have the shape {}, not {}",
            g.display_shape(&needed),
            updates.display_shape()
        );
        g.push(Op::Scatter { axis, combine }, &[self, indices, updates], Type::new(dtype, self.shape()))
    }

    fn check_is_index(self) -> Result<()> {
        ensure!(matches!(self.dtype(), DType::I64 | DType::I32), "indices must be i64 or i32, not {}", self.dtype());
        Ok(())
    }
}

/// Checks that `op` can accumulate any number of values of `dtype`.
pub(super) fn check_accumulates(op: BinaryOp, dtype: DType) -> Result<()> {
    let folds = matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max);
    ensure!(folds && op.result(dtype).is_some(), "{op:?} cannot accumulate {dtype}");
    Ok(())
}
