//! Reshaping, permuting, slicing and broadcasting, none of which computes anything.

use super::{Builder, Var, sizes};
use crate::error::ensure;
use crate::{DType, Error, Op, Result, Shape, Size, Type, View};

impl Builder {
    /// The shape that all of `shapes` broadcast to, by NumPy's rule.
    pub fn broadcast_shapes(&self, shapes: &[Shape<Size>]) -> Result<Shape<Size>> {
        let rank = shapes.iter().map(Shape::rank).max().unwrap_or(0);
        let mut result = vec![Size::ONE; rank];
        for shape in shapes {
            for (common, size) in result.iter_mut().rev().zip(shape.iter().rev()) {
                *common = self.broadcast_sizes(common, size).ok_or_else(|| {
                    let all: Vec<String> = shapes.iter().map(|shape| self.display_shape(shape).to_string()).collect();
                    let a = self.display_size(common);
                    let b = self.display_size(size);
                    Error::Invalid(format!("cannot broadcast {}: {a} ≠ {b}", all.join(" with ")))
                })?;
            }
        }
        Ok(self.simplify_shape(&result))
    }

    fn broadcast_sizes(&self, a: &Size, b: &Size) -> Option<Size> {
        let a = self.simplify(a);
        let b = self.simplify(b);
        if a == 1 || b == 1 {
            return Some(a * b);
        }
        if self.may_stretch(&a, &b) || self.may_stretch(&b, &a) {
            return Some(self.open_broadcast(a, b));
        }
        if let Some(common) = self.unified(&a, &b) {
            Some(common)
        } else if self.assume_equal(&a, 1) {
            Some(b)
        } else if self.assume_equal(&b, 1) {
            Some(a)
        } else {
            None
        }
    }

    pub(crate) fn checked_shape(&self, shape: Shape<Size>) -> Result<Shape<Size>> {
        ensure!(
            shape.iter().all(|size| self.assume_at_most(0, size)),
            "a size in {} is negative",
            self.display_shape(&shape)
        );
        Ok(shape)
    }
}

impl Var<'_> {
    /// The same elements under another shape, in which one size may be −1 for "the rest".
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.input("x", DType::F32, shape![g.symbol("batch"), 3, 4])?;
    /// assert_eq!(x.reshape(shape![x.size(0)?, -1])?.shape().to_string(), "[batch, 12]");
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "view")]
    pub fn reshape(self, shape: impl IntoIterator<Item: Into<Size>>) -> Result<Self> {
        let g = self.builder;
        let mut shape = g.simplify_shape(&sizes(shape));
        let asked = g.display_shape(&shape);
        let elements = Size::product(&self.shape());
        if let Some(open) = shape.iter().position(|size| *size == -1) {
            shape[open] = Size::ONE;
            let others = Size::product(&shape);
            ensure!(others != 0, "cannot reshape {} to {asked}: -1 beside 0 could be any size", self.display_shape());
            shape[open] = elements.div_exact(&others).unwrap_or_else(|| &elements / others);
        }
        let fits =
            shape.iter().all(|size| g.assume_at_most(0, size)) && g.assume_equal(elements, Size::product(&shape));
        ensure!(fits, "cannot reshape {} to {asked}", self.display_shape());
        self.view(View::Reshape, shape)
    }

    /// Inserts an axis of size 1, so that it is the result's `axis`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.input("x", DType::F32, [2, 3])?;
    /// assert_eq!(x.unsqueeze(-1)?.shape(), shape![2, 3, 1]);
    /// assert_eq!(x.unsqueeze(0)?.squeeze(&[0])?.shape(), shape![2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn unsqueeze(self, axis: i64) -> Result<Self> {
        let rank = self.rank() as i64 + 1;
        ensure!((-rank..rank).contains(&axis), "cannot insert an axis at {axis} into {}", self.display_shape());
        let mut shape = self.shape().to_vec();
        shape.insert(axis.rem_euclid(rank) as usize, Size::ONE);
        self.view(View::Reshape, shape.into())
    }

    /// Removes `axes`, which must have size 1.
    pub fn squeeze(self, axes: &[i64]) -> Result<Self> {
        let axes = self.axes(axes)?;
        let shape = self.shape();
        for &axis in &axes {
            ensure!(
                self.builder.assume_equal(&shape[axis], 1),
                "cannot squeeze axis {axis} of {}",
                self.display_shape()
            );
        }
        let kept = shape.into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        self.view(View::Reshape, kept.map(|(_, size)| size).collect())
    }

    /// Reorders the axes: the result's axis `i` is this one's `order[i]`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let nchw = g.input("x", DType::F32, [1, 3, 32, 64])?;
    /// assert_eq!(nchw.permute(&[0, 2, 3, 1])?.shape(), shape![1, 32, 64, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn permute(self, order: &[usize]) -> Result<Self> {
        let is_permutation = order.len() == self.rank() && (0..order.len()).all(|axis| order.contains(&axis));
        ensure!(is_permutation, "{order:?} is no order of the axes of {}", self.display_shape());
        if let (Op::View(View::Permute(first)), Some(source)) = self.op_and_input() {
            return source.permute(&order.iter().map(|&axis| first[axis]).collect::<Vec<_>>());
        }
        if order.is_sorted() {
            return Ok(self);
        }
        let shape = self.shape();
        self.view(View::Permute(order.into()), order.iter().map(|&axis| shape[axis].clone()).collect())
    }

    /// Swaps two axes.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([2, 3], vec![1, 2, 3, 4, 5, 6])?);
    /// assert_eq!(x.transpose(0, 1)?.fix_value()?, Tensor::new([3, 2], vec![1, 4, 2, 5, 3, 6])?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn transpose(self, a: i64, b: i64) -> Result<Self> {
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(self.axis(a)?, self.axis(b)?);
        self.permute(&order)
    }

    /// Repeats the tensor along new leading axes and along axes of size 1, to fill `shape`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let row = g.constant(Tensor::vector(vec![1, 2]));
    /// assert_eq!(row.broadcast_to([2, 2])?.fix_value()?.to_vec::<i32>()?, [1, 2, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "expand")]
    pub fn broadcast_to(self, shape: impl IntoIterator<Item: Into<Size>>) -> Result<Self> {
        let g = self.builder;
        let shape = g.checked_shape(sizes(shape))?;
        let stretched = self.stretched(&shape)?;
        let fits = |(own, size): (&Size, &Size)| *own == 1 || g.assume_equal(own, size) || g.assume_equal(own, 1);
        let all_fit = self.rank() <= shape.rank() && stretched.shape().iter().rev().zip(shape.iter().rev()).all(fits);
        ensure!(all_fit, "cannot broadcast {} to {}", self.display_shape(), g.display_shape(&shape));
        stretched.ready_to_broadcast(&shape)?.view(View::Broadcast, shape)
    }

    /// The `len` indices `start, start + step, …` along `axis`, all of which must exist.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.iota(6)?;
    /// assert_eq!(x.slice(0, 1, 3, 2)?.fix_value()?.to_vec::<i64>()?, [1, 3, 5]);
    /// assert_eq!(x.slice(0, 5, 2, -1)?.fix_value()?.to_vec::<i64>()?, [5, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "narrow")]
    pub fn slice(self, axis: i64, start: impl Into<Size>, len: impl Into<Size>, step: i64) -> Result<Self> {
        let g = self.builder;
        let axis = self.axis(axis)?;
        let start = g.simplify(&start.into());
        let len = g.simplify(&len.into());
        let mut shape = self.shape();
        ensure!(step != 0, "a slice's step cannot be 0");
        if start == 0 && step == 1 && len == shape[axis] {
            return Ok(self);
        }
        let last = &start + (&len - 1) * step;
        let (lowest, highest) = if step > 0 { (&start, &last) } else { (&last, &start) };
        let inside = || g.assume_at_most(0, lowest) && g.assume_at_most(highest + 1, &shape[axis]);
        ensure!(
            len == 0 || (g.assume_at_most(0, &len) && inside()) || g.assume_equal(&len, 0),
            "axis {axis} of {} has no {} indices from {} in steps of {step}",
            self.display_shape(),
            g.display_size(&len),
            g.display_size(&start),
        );
        let step = if *len.bounds().end() <= 1 { 1 } else { step };
        let start = if len == 0 { Size::ZERO } else { start };
        shape[axis] = len;
        self.view(View::Slice { axis, start, step }, shape)
    }

    /// Reverses the order along `axis`.
    pub fn flip(self, axis: i64) -> Result<Self> {
        let size = self.size(axis)?;
        self.slice(axis, &size - 1, size, -1)
    }

    /// Like [`cast`](Self::cast), but a broadcast is made after it, so that a shared weight is converted once.
    pub fn cast_before_broadcast(self, dtype: DType) -> Result<Self> {
        match self.op_and_input() {
            (Op::View(View::Broadcast), Some(source)) => source.cast(dtype)?.view(View::Broadcast, self.shape()),
            _ => self.cast(dtype),
        }
    }

    /// The positions of `axes`, which must differ, in ascending order.
    pub(super) fn axes(self, axes: &[i64]) -> Result<Vec<usize>> {
        let mut positions = axes.iter().map(|&axis| self.axis(axis)).collect::<Result<Vec<_>>>()?;
        positions.sort_unstable();
        ensure!(positions.windows(2).all(|pair| pair[0] != pair[1]), "an axis repeats in {axes:?}");
        Ok(positions)
    }

    /// Writes the constant 1 for each size that is only assumed to be 1, since only such axes repeat.
    pub(super) fn ready_to_broadcast(self, target: &[Size]) -> Result<Self> {
        let stretched = self.stretched(target)?;
        let mut shape = stretched.shape();
        for (size, target) in shape.iter_mut().rev().zip(target.iter().rev()) {
            if *size != 1 && size != target && *target != 1 && !self.builder.assume_equal(&*size, target) {
                *size = Size::ONE;
            }
        }
        stretched.view(View::Reshape, shape)
    }

    /// Adds a view that the caller has checked, unless it changes nothing.
    pub(crate) fn view(self, view: View, shape: Shape<Size>) -> Result<Self> {
        if matches!(view, View::Reshape | View::Broadcast) {
            if self.builder.simplify_shape(&shape) == self.shape() {
                return Ok(self);
            }
            if let (Op::View(previous), Some(source)) = self.op_and_input()
                && previous == view
            {
                return source.view(view, shape);
            }
        }
        self.builder.push(Op::View(view), &[self], Type::new(self.dtype(), shape))
    }
}
