//! A slice with a shape and strides.

use ferrule_tensor_core::Layout;

use super::checks;
use crate::error::{Error, Result};
use crate::memory::Address;

/// A strided view of a slice of `f32`. Every element of it lies in the slice.
#[derive(Clone, Debug)]
pub struct TensorView<'a> {
    data: &'a [f32],
    layout: Layout,
}

impl<'a> TensorView<'a> {
    /// The whole of `data` as a row-major tensor of `shape`.
    pub fn new(data: &'a [f32], shape: &[usize]) -> Result<Self> {
        checks::length("the view's data", data.len(), shape)?;
        Ok(Self { data, layout: Layout::dense(shape) })
    }

    /// Any view of `data`: a transpose, a slice or a broadcast.
    ///
    /// ```
    /// use ferrule_cpu_kernels::{Layout, TensorView};
    ///
    /// let data = [0.0; 6];
    /// let transposed = TensorView::strided(&data, &Layout::dense(&[2, 3]).permute(&[1, 0]))?;
    /// assert_eq!(transposed.shape(), [3, 2]);
    /// # Ok::<(), ferrule_cpu_kernels::Error>(())
    /// ```
    pub fn strided(data: &'a [f32], layout: &Layout) -> Result<Self> {
        let elements = checks::elements(layout.shape())?;
        if !layout.is_valid() || layout.span().is_none_or(|span| span.end > data.len()) {
            return Err(Error::OutOfBounds { shape: layout.shape().to_vec(), len: data.len() });
        }
        // The bounds say nothing of a stride that is never stepped along, so such strides are replaced.
        if elements == 0 {
            return Ok(Self { data, layout: Layout::dense(layout.shape()) });
        }
        let axes = layout.axes().map(|(size, stride)| (size, if size == 1 { 1 } else { stride }));
        Ok(Self { data, layout: Layout::new(axes, layout.offset()) })
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub(super) fn data(&self) -> &'a [f32] {
        self.data
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The address from which the layout's positions count.
    pub(super) fn base(&self) -> Address {
        Address::of(bytemuck::cast_slice(self.data))
    }

    /// The address of the first element.
    pub(super) fn start(&self) -> Address {
        self.base().plus(self.layout.offset() * size_of::<f32>())
    }

    /// The shape, if it has `RANK` axes.
    pub(super) fn sizes<const RANK: usize>(&self, operand: &'static str) -> Result<[usize; RANK]> {
        self.shape().try_into().map_err(|_| self.wrong_shape(operand, format!("{RANK} axes")))
    }

    pub(super) fn wrong_shape(&self, operand: &'static str, expected: String) -> Error {
        Error::Shape { operand, expected, actual: self.shape().to_vec() }
    }

    pub(super) fn require_contiguous_rows(&self, operand: &'static str) -> Result<()> {
        match self.layout.strides().last() {
            Some(1) | None => Ok(()),
            Some(_) => Err(Error::NotContiguous { operand }),
        }
    }

    pub(super) fn require_dense(&self, operand: &'static str) -> Result<()> {
        if self.layout.is_dense() { Ok(()) } else { Err(Error::NotContiguous { operand }) }
    }
}
