//! Gathering and scattering by single elements or by coordinates, through positions in the flattened tensor.

use crate::error::ensure;
use crate::{Algorithm, BinaryOp, DType, Result, Size, Var};

impl Var<'_> {
    /// A tensor shaped like `indices`. Each element is read from the same position, except along `axis`, where
    /// `indices` gives the index. This is PyTorch's `gather`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([2, 2], vec![1, 2, 3, 4])?);
    /// let columns = g.constant(Tensor::new([2, 1], vec![1i64, 0])?);
    /// assert_eq!(x.gather_elements(1, columns)?.fix_value()?.to_vec::<i32>()?, [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "take_along_axis")]
    pub fn gather_elements(self, axis: i64, indices: Self) -> Result<Self> {
        let axis = self.indexed_axis(axis, indices)?;
        if !DType::ARITHMETIC.contains(&self.dtype()) {
            return self.flattened(self.rank())?.gather(0, self.element_positions(axis, indices)?);
        }
        let mut data = self;
        for (other, size) in indices.shape().iter().enumerate().filter(|(other, _)| *other != axis) {
            data = data.slice(other as i64, 0, size, 1)?;
        }
        self.builder.algorithm(Algorithm::GatherElements { axis }, &[data, indices], self.dtype(), indices.shape())
    }

    /// A copy in which each of `updates` goes where [`gather_elements`](Self::gather_elements) would read.
    /// See [`Op::Scatter`](crate::Op::Scatter) for `combine`.
    pub fn scatter_elements(self, axis: i64, indices: Self, updates: Self, combine: Option<BinaryOp>) -> Result<Self> {
        let positions = self.element_positions(self.indexed_axis(axis, indices)?, indices)?;
        self.scatter_rows(self.rank(), positions, updates, combine)
    }

    /// The slices whose leading coordinates lie along the last axis of `indices`. The first `batch_axes` of both
    /// tensors go together, and the coordinates start after them.
    pub fn gather_nd(self, indices: Self, batch_axes: usize) -> Result<Self> {
        let (axes, positions) = self.slice_positions(indices, batch_axes)?;
        self.flattened(axes)?.gather(0, positions)
    }

    /// A copy in which each slice of `updates` goes where [`gather_nd`](Self::gather_nd) would read.
    pub fn scatter_nd(self, indices: Self, updates: Self, combine: Option<BinaryOp>) -> Result<Self> {
        let (axes, positions) = self.slice_positions(indices, 0)?;
        self.scatter_rows(axes, positions, updates, combine)
    }

    /// The tensor with its first `axes` as one.
    fn flattened(self, axes: usize) -> Result<Self> {
        let shape = self.shape();
        self.reshape([&[Size::product(&shape[..axes])], &shape[axes..]].concat())
    }

    fn scatter_rows(self, axes: usize, positions: Self, updates: Self, combine: Option<BinaryOp>) -> Result<Self> {
        let g = self.builder;
        let needed = [&positions.shape(), &self.shape()[axes..]].concat();
        let fits =
            needed.len() == updates.rank() && needed.iter().zip(updates.shape()).all(|(a, b)| g.assume_equal(a, b));
        ensure!(
            fits,
            "a scatter's updates must have the shape {}, not {}",
            g.display_shape(&needed),
            updates.display_shape()
        );
        let rank = positions.rank();
        let rows = self.flattened(axes)?;
        rows.scatter(0, positions.flattened(rank)?, updates.flattened(rank)?, combine)?.reshape(self.shape())
    }

    /// The position of `axis`, if `indices` fit the others.
    fn indexed_axis(self, axis: i64, indices: Self) -> Result<usize> {
        let g = self.builder;
        let axis = self.axis(axis)?;
        let shape = self.shape();
        let is_inside = |(i, size): (usize, &Size)| i == axis || g.assume_at_most(size, &shape[i]);
        let fits = indices.rank() == self.rank() && indices.shape().iter().enumerate().all(is_inside);
        ensure!(fits, "indices {} do not fit {} beside axis {axis}", indices.display_shape(), self.display_shape());
        Ok(axis)
    }

    /// Where each of `indices` along `axis` lies in the flattened tensor.
    pub(crate) fn element_positions(self, axis: usize, indices: Self) -> Result<Self> {
        let g = self.builder;
        let shape = self.shape();
        let coordinate = |i: usize| if i == axis { indices.checked(&shape[i]) } else { indices.axis_indices(i) };
        (0..shape.rank()).try_fold(g.size(0)?, |position, i| (position * shape[i].clone())? + coordinate(i))
    }

    /// The number of axes that are indexed, and the positions among them.
    fn slice_positions(self, indices: Self, batch_axes: usize) -> Result<(usize, Self)> {
        let g = self.builder;
        let shape = self.shape();
        let axes = batch_axes.saturating_add(g.fix_size(&indices.size(-1)?)? as usize);
        let fits = batch_axes < indices.rank()
            && axes <= self.rank()
            && shape[..batch_axes].iter().zip(indices.shape()).all(|(a, b)| g.assume_equal(a, b));
        ensure!(
            fits,
            "indices {} with {batch_axes} batch axes do not fit {}",
            indices.display_shape(),
            self.display_shape()
        );
        let mut position = g.full(DType::I64, &indices.shape()[..indices.rank() - 1], 0)?;
        for (i, size) in shape[..axes].iter().enumerate() {
            let coordinate = match i.checked_sub(batch_axes) {
                Some(column) => indices.slice(-1, column, 1, 1)?.squeeze(&[-1])?.checked(size),
                None => position.axis_indices(i),
            };
            position = ((position * size.clone())? + coordinate)?;
        }
        Ok((axes, position))
    }

    /// These indices with negative ones counted from the end. The gather makes an index that is out of range an error;
    /// otherwise its flat position would fall into the next row.
    fn checked(self, size: &Size) -> Result<Self> {
        self.builder.iota(size)?.gather(0, self)
    }

    /// The index of each element along `axis`, shaped to broadcast against the tensor.
    pub(crate) fn axis_indices(self, axis: usize) -> Result<Self> {
        let len = self.shape()[axis].clone();
        self.builder.iota(&len)?.reshape([vec![len], vec![Size::ONE; self.rank() - 1 - axis]].concat())
    }
}
