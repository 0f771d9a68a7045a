//! Joining tensors.

use super::Tensor;
use crate::{DType, Error, Result, Shape};

impl Tensor {
    /// Joins tensors along `axis`. They must agree in type and in every other size.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let left = Tensor::new([2, 1], vec![1, 4])?;
    /// let right = Tensor::new([2, 2], vec![2, 3, 5, 6])?;
    /// assert_eq!(Tensor::concat(&[left, right], -1)?, Tensor::new([2, 3], vec![1, 2, 3, 4, 5, 6])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("cat", "concatenate"))]
    pub fn concat(parts: &[Self], axis: i64) -> Result<Self> {
        let first = parts.first().ok_or(Error::NothingToJoin)?;
        let axis = first.axis(axis)?;
        let mut shape = first.shape.clone();
        for part in &parts[1..] {
            let agrees = |other: usize| other == axis || part.shape[other] == shape[other];
            if part.dtype != first.dtype || part.shape.rank() != shape.rank() || !(0..shape.rank()).all(agrees) {
                return Err(mismatch(first, part));
            }
            shape[axis] = shape[axis].saturating_add(part.shape[axis]);
        }
        if first.dtype.bits() < 8 {
            let codes = parts.iter().map(Self::codes).collect::<Result<Vec<_>>>()?;
            return Self::from_codes(first.dtype, &Self::concat(&codes, axis as i64)?);
        }
        let rows: usize = if shape.elements() == 0 { 0 } else { shape[..axis].iter().product() };
        if first.dtype == DType::String {
            let strings = (0..rows).flat_map(|row| {
                parts.iter().flat_map(move |part| {
                    let len = part.len() / rows;
                    (row * len..(row + 1) * len).map(|index| part.string_at(index))
                })
            });
            return Self::from_strings(shape, strings);
        }
        Self::build(first.dtype, shape, |out| {
            let mut filled = 0;
            for row in 0..rows {
                for part in parts {
                    let len = part.bytes.len() / rows;
                    out[filled..][..len].copy_from_slice(&part.bytes[row * len..][..len]);
                    filled += len;
                }
            }
        })
    }

    /// Joins tensors of one type and shape along a new axis, which is the result's `axis`.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let rows = [Tensor::vector(vec![1, 2]), Tensor::vector(vec![3, 4])];
    /// assert_eq!(Tensor::stack(&rows, 0)?, Tensor::new([2, 2], vec![1, 2, 3, 4])?);
    /// assert_eq!(Tensor::stack(&rows, -1)?, Tensor::new([2, 2], vec![1, 3, 2, 4])?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn stack(parts: &[Self], axis: i64) -> Result<Self> {
        let first = parts.first().ok_or(Error::NothingToJoin)?;
        if let Some(other) = parts.iter().find(|part| part.dtype != first.dtype || part.shape != first.shape) {
            return Err(mismatch(first, other));
        }
        let rank = first.shape.rank() as i64 + 1;
        if !(-rank..rank).contains(&axis) {
            return Err(Error::Axis { axis, shape: first.shape.clone() });
        }
        let mut shape = first.shape.to_vec();
        shape.insert(axis.rem_euclid(rank) as usize, 1);
        let shape = Shape::from(shape);
        Self::concat(&parts.iter().map(|part| part.reshape(&shape)).collect::<Result<Vec<_>>>()?, axis)
    }
}

fn mismatch(first: &Tensor, other: &Tensor) -> Error {
    Error::Join { dtypes: [first.dtype, other.dtype], shapes: Box::new([first.shape.clone(), other.shape.clone()]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_and_empty_parts_join() {
        let int4 = |values: Vec<i32>| Tensor::vector(values).cast(DType::I4).unwrap();
        let parts = [int4(vec![1, -2, 3]), int4(vec![]), int4(vec![-4, 5])];
        assert_eq!(Tensor::concat(&parts, 0).unwrap(), int4(vec![1, -2, 3, -4, 5]));
        let empty = Tensor::zeros(DType::F32, [0, 2]).unwrap();
        assert_eq!(*Tensor::concat(&[empty.clone(), empty], 1).unwrap().shape(), [0, 4]);
    }

    #[test]
    fn parts_that_differ_are_refused() {
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(dtype, shape).unwrap();
        let first = zeros(DType::F32, &[2, 3]);
        for other in [zeros(DType::F32, &[2, 4]), zeros(DType::F32, &[2]), zeros(DType::I32, &[2, 3])] {
            let parts = [first.clone(), other];
            assert!(matches!(Tensor::concat(&parts, 0), Err(Error::Join { .. })));
            assert!(matches!(Tensor::stack(&parts, 0), Err(Error::Join { .. })));
        }
        assert!(matches!(Tensor::stack(&[], 0), Err(Error::NothingToJoin)));
    }
}
