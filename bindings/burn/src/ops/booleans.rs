//! Operations on booleans.

use burn_backend::ops::BoolTensorOps;
use burn_backend::{BoolDType, FloatDType, IntDType, Scalar, Shape, Slice};
use ferrule_api::graph::BinaryOp;

use super::full;
use crate::lower::{self, index};
use crate::{Ferrule, FerruleDevice, FerruleTensor as Tensor};

impl BoolTensorOps<Self> for Ferrule {
    transfers!(bool_from_data, bool_into_data, bool_device, bool_to_device);

    fn bool_empty(shape: Shape, device: &FerruleDevice, dtype: BoolDType) -> Tensor {
        full(shape, 0, device, dtype)
    }

    fn bool_zeros(shape: Shape, device: &FerruleDevice, dtype: BoolDType) -> Tensor {
        full(shape, 0, device, dtype)
    }

    fn bool_ones(shape: Shape, device: &FerruleDevice, dtype: BoolDType) -> Tensor {
        full(shape, 1, device, dtype)
    }

    operations! {
        bool_into_int(x: Tensor, dtype: IntDType) => x.cast(dtype);
        bool_into_float(x: Tensor, dtype: FloatDType) => x.cast(dtype);

        bool_reshape(x: Tensor, shape: Shape) => x.reshape(shape);
        bool_expand(x: Tensor, shape: Shape) => x.broadcast_to(shape);
        bool_permute(x: Tensor, order: &[usize]) => x.permute(&order);
        bool_swap_dims(x: Tensor, a: usize, b: usize) => x.transpose(a as i64, b as i64);
        bool_flip(x: Tensor, axes: &[usize]) => lower::flip(x, &axes);
        bool_slice(x: Tensor, slices: &[Slice]) => lower::slice(x, &slices);
        bool_slice_assign(x: Tensor, slices: &[Slice], value: Tensor) => lower::assign(x, 0, &slices, value);
        bool_cat(parts: Vec<Tensor>, axis: usize) => lower::concat(&parts, axis);
        bool_repeat_dim(x: Tensor, axis: usize, times: usize) => lower::repeat(x, axis, times);
        bool_unfold(x: Tensor, axis: usize, size: usize, step: usize) => lower::unfold(x, axis, size, step);
        bool_mask_where(x: Tensor, mask: Tensor, value: Tensor) => mask.select(value, x);
        bool_mask_fill(x: Tensor, mask: Tensor, value: Scalar) => mask.select(value, x);
        bool_select(x: Tensor, axis: usize, indices: Tensor) => x.gather(axis as i64, index(indices)?);
        bool_gather(axis: usize, x: Tensor, indices: Tensor) => x.gather_elements(axis as i64, index(indices)?);
        bool_select_or(x: Tensor, axis: usize, indices: Tensor, value: Tensor) =>
            x.scatter(axis as i64, index(indices)?, value, Some(BinaryOp::Max));
        bool_scatter_or(axis: usize, x: Tensor, indices: Tensor, value: Tensor) =>
            x.scatter_elements(axis as i64, index(indices)?, value, Some(BinaryOp::Max));

        bool_equal(a: Tensor, b: Tensor) => a.equal(b);
        bool_equal_elem(a: Tensor, b: Scalar) => a.equal(b);
        bool_not(x: Tensor) => !x;
        bool_and(a: Tensor, b: Tensor) => a.and(b);
        bool_or(a: Tensor, b: Tensor) => a.or(b);
        bool_xor(a: Tensor, b: Tensor) => a.xor(b);
    }
}
