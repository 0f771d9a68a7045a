//! The greatest elements along an axis. NaN is the greatest, and of equal elements the first wins.

use std::cmp::Reverse;

use super::Tensor;
use crate::{DType, Error, Layout, Result, Shape};

const SIGN: u64 = 1 << 63;

/// An integer that is ordered as `x` is.
fn float_key(x: f64) -> u64 {
    // Adding zero makes −0 equal to 0.
    let bits = (x + 0.0).to_bits();
    if x.is_nan() {
        u64::MAX
    } else if bits & SIGN == 0 {
        bits | SIGN
    } else {
        !bits
    }
}

impl Tensor {
    /// The `I64` index of the greatest element along `axis`, which is removed.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let logits = Tensor::new([2, 3], vec![0.1f32, 0.7, 0.2, 0.9, 0.0, 0.1])?;
    /// assert_eq!(logits.argmax(-1)?.to_vec::<i64>()?, [1, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn argmax(&self, axis: i64) -> Result<Self> {
        self.top_k(axis, 1)?.1.slice(axis, 0)
    }

    /// The `k` greatest elements along `axis`, the greatest first, and their `I64` indices.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let (values, indices) = Tensor::vector(vec![0.1f32, 0.7, 0.2]).top_k(0, 2)?;
    /// assert_eq!(values.to_vec::<f32>()?, [0.7, 0.2]);
    /// assert_eq!(indices.to_vec::<i64>()?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "topk")]
    pub fn top_k(&self, axis: i64, k: usize) -> Result<(Self, Self)> {
        let axis = self.axis(axis)?;
        let len = self.shape[axis];
        if k > len {
            return Err(Error::TooFew { wanted: k, axis, shape: self.shape.clone() });
        }
        let rows = self.with_last_axis_swapped(axis)?;
        let mut indices: Vec<i64> = Vec::new();
        for row in rows.keys()?.chunks(len.max(1)) {
            let rank = |index: &usize| (Reverse(row[*index]), *index);
            if k == 1 {
                indices.extend((0..len).min_by_key(rank).map(|index| index as i64));
                continue;
            }
            let mut order: Vec<usize> = (0..len).collect();
            if k < len {
                order.select_nth_unstable_by_key(k, rank);
            }
            order[..k].sort_unstable_by_key(rank);
            indices.extend(order[..k].iter().map(|&index| index as i64));
        }
        let mut shape: Shape = rows.shape.clone();
        let last = shape.rank() - 1;
        shape[last] = k;
        let values = Self::from_fn(self.dtype, &shape, |i| rows.at(i / k * len + indices[i] as usize))?;
        Ok((values.with_last_axis_swapped(axis)?, Self::new(shape, indices)?.with_last_axis_swapped(axis)?))
    }

    fn with_last_axis_swapped(&self, axis: usize) -> Result<Self> {
        let mut order: Vec<usize> = (0..self.shape.rank()).collect();
        order.swap(axis, self.shape.rank() - 1);
        self.select(&Layout::dense(&self.shape).permute(&order))
    }

    /// Integers that are ordered as the elements are.
    fn keys(&self) -> Result<Vec<u64>> {
        Ok(if self.dtype == DType::F64 {
            self.values::<f64>()?.iter().map(|&x| float_key(x)).collect()
        } else if self.dtype.is_float() {
            self.cast(DType::F32)?.values::<f32>()?.iter().map(|&x| float_key(x.into())).collect()
        } else if self.dtype.is_signed() {
            self.cast(DType::I64)?.values::<i64>()?.iter().map(|&x| x as u64 ^ SIGN).collect()
        } else {
            self.cast(DType::U64)?.into_vec()?
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nan_is_greatest_and_ties_keep_their_order() {
        let x = Tensor::vector(vec![-0.0f32, -3.0, f32::INFINITY, 0.0, -f32::NAN, -1.0]);
        assert_eq!(x.top_k(0, 6).unwrap().1, Tensor::vector(vec![4i64, 2, 0, 3, 5, 1]));
        assert_eq!(x.argmax(0).unwrap(), Tensor::scalar(4i64));
    }

    #[test]
    fn any_axis_is_ranked() {
        let x = Tensor::new([3, 2], vec![-5i8, 2, 7, 2, 1, -9]).unwrap();
        let (values, indices) = x.top_k(0, 2).unwrap();
        assert_eq!(values, Tensor::new([2, 2], vec![7i8, 2, 1, 2]).unwrap());
        assert_eq!(indices, Tensor::new([2, 2], vec![1i64, 0, 2, 1]).unwrap());
        assert_eq!(*x.top_k(1, 0).unwrap().0.shape(), [3, 0]);
        assert!(matches!(x.top_k(1, 3), Err(Error::TooFew { .. })));
        assert!(matches!(x.i(..0).unwrap().argmax(0), Err(Error::TooFew { .. })));
    }
}
