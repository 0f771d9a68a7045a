//! Taking values apart and putting them together, as NumPy and PyTorch spell it.

use ferrule_tensor_core::{Index, Indices};

use super::{Builder, Var};
use crate::error::ensure;
use crate::{Error, Result, Size};

impl Builder {
    /// Joins tensors of one type and shape along a new axis, which is the result's `axis`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.iota(2)?;
    /// assert_eq!(g.stack(&[x, (x + 5)?], -1)?.fix_value()?, Tensor::new([2, 2], vec![0i64, 5, 1, 6])?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn stack<'g>(&'g self, parts: &[Var<'g>], axis: i64) -> Result<Var<'g>> {
        self.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
    }
}

impl Var<'_> {
    /// The part that `indices` pick, as in NumPy: an integer takes one position and removes its axis, and a range is
    /// cut to the axis. Negative positions count from the end. [`slice`](Self::slice) takes symbolic positions.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.input("x", DType::F32, shape![g.symbol("batch"), 10, 8])?;
    /// assert_eq!(x.i((.., -1))?.shape().to_string(), "[batch, 8]");
    /// assert_eq!(x.i((0, ..-1, 2..4))?.shape().to_string(), "[9, 2]");
    /// assert_eq!(x.i((Index::Rest, Index::step(.., 2)))?.shape().to_string(), "[batch, 10, 4]");
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "index")]
    pub fn i(self, indices: impl Indices) -> Result<Self> {
        let indices = indices.into_indices();
        let refuse = || Error::Invalid(format!("the shape {} has no part {indices:?}", self.display_shape()));
        let mut part = self;
        let mut removed = Vec::new();
        for (axis, index) in (0..).zip(Index::for_each_axis(&indices, self.rank()).ok_or_else(refuse)?) {
            let size = self.size(axis)?;
            let counted = |position: i64| if position < 0 { &size + position } else { position.into() };
            let cut = |position: i64| match position {
                0 => Size::ZERO,
                i64::MAX => size.clone(),
                ..0 => counted(position).max(0),
                _ => size.min(position),
            };
            part = match index {
                Index::Range { start, end, step } => {
                    let len = (cut(end) - cut(start)).max(0).div_ceil(step);
                    part.slice(axis, cut(start), len, i64::try_from(step).unwrap_or(i64::MAX))?
                }
                Index::At(position) => {
                    removed.push(axis);
                    part.slice(axis, counted(position), 1, 1).map_err(|_| refuse())?
                }
                Index::Rest => return Err(refuse()),
            };
        }
        part.squeeze(&removed)
    }

    /// Cuts `axis` into `COUNT` parts of equal size.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let [first, second] = g.iota(4)?.chunk(-1)?;
    /// assert_eq!((second - first)?.fix_value()?.to_vec::<i64>()?, [2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "split")]
    pub fn chunk<const COUNT: usize>(self, axis: i64) -> Result<[Self; COUNT]> {
        let parts = self.chunks(axis, COUNT)?;
        Ok(std::array::from_fn(|part| parts[part]))
    }

    /// Like [`chunk`](Self::chunk), for a number of parts that is not a constant of the program.
    pub fn chunks(self, axis: i64, count: usize) -> Result<Vec<Self>> {
        let size = self.size(axis)?;
        let len = &size / count;
        let divides = count > 0 && self.builder.assume_equal(&len * count, size);
        ensure!(divides, "axis {axis} of {} is not {count} equal parts", self.display_shape());
        (0..count).map(|part| self.slice(axis, &len * part, &len, 1)).collect()
    }

    /// Merges the axes from `first` to `last` into one.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// assert_eq!(g.input("x", DType::F32, [2, 3, 4])?.flatten(1, -1)?.shape(), shape![2, 12]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn flatten(self, first: i64, last: i64) -> Result<Self> {
        let merged = self.axis(first)?..self.axis(last)? + 1;
        ensure!(!merged.is_empty(), "axis {first} of {} comes after axis {last}", self.display_shape());
        let mut shape = self.shape().to_vec();
        let size = Size::product(&shape[merged.clone()]);
        shape.splice(merged, [size]);
        self.reshape(shape)
    }
}
