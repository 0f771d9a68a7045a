//! Conversions from and to the arrays of `ndarray`.

use ::ndarray::{Array, ArrayD, ArrayView, CowArray, Dimension, IxDyn};

use super::Tensor;
use crate::{Element, Result};

const FITS: &str = "a tensor has as many elements as its shape says";

impl Tensor {
    /// The tensor as an array, which borrows the elements unless they are misaligned.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let tensor = Tensor::from(ndarray::array![[1.0f32, 2.0], [3.0, 4.0]]);
    /// assert_eq!(tensor.as_array::<f32>()?[[1, 0]], 3.0);
    /// assert_eq!(tensor.into_array::<f32>()?.sum(), 10.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn as_array<T: Element>(&self) -> Result<CowArray<'_, T, IxDyn>> {
        Ok(match self.values::<T>()? {
            std::borrow::Cow::Borrowed(values) => ArrayView::from_shape(IxDyn(&self.shape), values).expect(FITS).into(),
            std::borrow::Cow::Owned(values) => Array::from_shape_vec(IxDyn(&self.shape), values).expect(FITS).into(),
        })
    }

    /// The tensor as an array of its own, without a copy where [`into_vec`](Self::into_vec) needs none.
    pub fn into_array<T: Element>(self) -> Result<ArrayD<T>> {
        let shape = IxDyn(&self.shape);
        Ok(Array::from_shape_vec(shape, self.into_vec()?).expect(FITS))
    }
}

/// It takes over the memory of a row-major array that fills its allocation, and copies any other.
impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        if !array.is_standard_layout() {
            return array.view().into();
        }
        let shape = array.shape().into();
        let len = array.len();
        let (mut values, start) = array.into_raw_vec_and_offset();
        values.drain(..start.unwrap_or(0));
        values.truncate(len);
        Self { shape, ..Self::vector(values) }
    }
}

impl<T: Element, D: Dimension> From<ArrayView<'_, T, D>> for Tensor {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        Self { shape: view.shape().into(), ..Self::vector(view.iter().copied().collect()) }
    }
}

#[cfg(test)]
mod tests {
    use ::ndarray::{array, s};

    use super::*;

    #[test]
    fn transposed_and_sliced_arrays_keep_their_logical_order() {
        let matrix = array![[1, 2, 3], [4, 5, 6], [7, 8, 9]];
        assert_eq!(Tensor::from(matrix.clone().reversed_axes()).i(0).unwrap(), Tensor::vector(vec![1, 4, 7]));
        assert_eq!(Tensor::from(matrix.slice_move(s![1..2, ..])), Tensor::new([1, 3], vec![4, 5, 6]).unwrap());
    }
}
