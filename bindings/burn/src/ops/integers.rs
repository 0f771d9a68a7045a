//! Operations on integers.

use burn_backend::ops::{FloatTensorOps, IntTensorOps};
use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{BoolDType, Distribution, FloatDType, IntDType, Scalar, Shape, Slice};
use ferrule_api::graph::{BinaryOp, ReduceOp};

use super::{full, index_type, random_tensor};
use crate::lower::{self, index};
use crate::{Ferrule, FerruleDevice, FerruleTensor as Tensor};

/// The operations that return indices reuse those for floats, which accept any element type.
impl IntTensorOps<Self> for Ferrule {
    transfers!(int_from_data, int_into_data, int_device, int_to_device);

    fn int_empty(shape: Shape, device: &FerruleDevice, dtype: IntDType) -> Tensor {
        full(shape, 0, device, dtype)
    }

    fn int_zeros(shape: Shape, device: &FerruleDevice, dtype: IntDType) -> Tensor {
        full(shape, 0, device, dtype)
    }

    fn int_ones(shape: Shape, device: &FerruleDevice, dtype: IntDType) -> Tensor {
        full(shape, 1, device, dtype)
    }

    fn int_full(shape: Shape, value: Scalar, device: &FerruleDevice, dtype: IntDType) -> Tensor {
        full(shape, value, device, dtype)
    }

    fn int_random(shape: Shape, distribution: Distribution, device: &FerruleDevice, dtype: IntDType) -> Tensor {
        random_tensor(shape, distribution, device, dtype)
    }

    fn int_argmin(x: Tensor, axis: usize) -> Tensor {
        Self::float_argmin(x.clone(), axis, index_type(&x))
    }

    fn int_argmax(x: Tensor, axis: usize) -> Tensor {
        Self::float_argmax(x.clone(), axis, index_type(&x))
    }

    fn int_argtopk(x: Tensor, axis: usize, k: usize) -> Tensor {
        Self::float_argtopk(x.clone(), axis, k, index_type(&x))
    }

    fn int_argsort(x: Tensor, axis: usize, descending: bool) -> Tensor {
        Self::float_argsort(x.clone(), axis, descending, index_type(&x))
    }

    fn int_sort_with_indices(x: Tensor, axis: usize, descending: bool) -> (Tensor, Tensor) {
        Self::float_sort_with_indices(x.clone(), axis, descending, index_type(&x))
    }

    operations! {
        int_cast(x: Tensor, dtype: IntDType) => x.cast(dtype);
        int_into_float(x: Tensor, dtype: FloatDType) => x.cast(dtype);

        int_reshape(x: Tensor, shape: Shape) => x.reshape(shape);
        int_expand(x: Tensor, shape: Shape) => x.broadcast_to(shape);
        int_permute(x: Tensor, order: &[usize]) => x.permute(&order);
        int_swap_dims(x: Tensor, a: usize, b: usize) => x.transpose(a as i64, b as i64);
        int_flip(x: Tensor, axes: &[usize]) => lower::flip(x, &axes);
        int_slice(x: Tensor, slices: &[Slice]) => lower::slice(x, &slices);
        int_slice_assign(x: Tensor, slices: &[Slice], value: Tensor) => lower::assign(x, 0, &slices, value);
        int_cat(parts: Vec<Tensor>, axis: usize) => lower::concat(&parts, axis);
        int_repeat_dim(x: Tensor, axis: usize, times: usize) => lower::repeat(x, axis, times);
        int_unfold(x: Tensor, axis: usize, size: usize, step: usize) => lower::unfold(x, axis, size, step);
        int_mask_where(x: Tensor, mask: Tensor, value: Tensor) => mask.select(value, x);
        int_mask_fill(x: Tensor, mask: Tensor, value: Scalar) => mask.select(value, x);
        int_select(x: Tensor, axis: usize, indices: Tensor) => x.gather(axis as i64, index(indices)?);
        int_gather(axis: usize, x: Tensor, indices: Tensor) => x.gather_elements(axis as i64, index(indices)?);
        int_select_add(x: Tensor, axis: usize, indices: Tensor, value: Tensor) =>
            x.scatter(axis as i64, index(indices)?, value, Some(BinaryOp::Add));
        int_scatter_add(axis: usize, x: Tensor, indices: Tensor, value: Tensor) =>
            x.scatter_elements(axis as i64, index(indices)?, value, Some(BinaryOp::Add));
        int_gather_nd(x: Tensor, indices: Tensor) => x.gather_nd(index(indices)?, 0);
        int_scatter_nd(x: Tensor, indices: Tensor, value: Tensor, update: IndexingUpdateOp) =>
            x.scatter_nd(index(indices)?, value, lower::combine_op(update));

        int_add(a: Tensor, b: Tensor) => a + b;
        int_add_scalar(a: Tensor, b: Scalar) => a + b;
        int_sub(a: Tensor, b: Tensor) => a - b;
        int_sub_scalar(a: Tensor, b: Scalar) => a - b;
        int_mul(a: Tensor, b: Tensor) => a * b;
        int_mul_scalar(a: Tensor, b: Scalar) => a * b;
        int_div(a: Tensor, b: Tensor) => a / b;
        int_div_scalar(a: Tensor, b: Scalar) => a / b;
        int_remainder(a: Tensor, b: Tensor) => a.modulo(b);
        int_remainder_scalar(a: Tensor, b: Scalar) => a.modulo(b);
        int_neg(x: Tensor) => -x;
        int_abs(x: Tensor) => x.abs();
        int_sign(x: Tensor) => x.sign();
        int_clamp(x: Tensor, low: Scalar, high: Scalar) => x.clamp(low, high);
        int_clamp_min(x: Tensor, low: Scalar) => x.maximum(low);
        int_clamp_max(x: Tensor, high: Scalar) => x.minimum(high);
        int_matmul(a: Tensor, b: Tensor) => lower::matmul(a, b);

        int_equal(a: Tensor, b: Tensor, _dtype: BoolDType) => a.equal(b);
        int_equal_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.equal(b);
        int_lower(a: Tensor, b: Tensor, _dtype: BoolDType) => a.less(b);
        int_lower_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.less(b);
        int_lower_equal(a: Tensor, b: Tensor, _dtype: BoolDType) => a.less_or_equal(b);
        int_lower_equal_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.less_or_equal(b);
        int_greater(a: Tensor, b: Tensor, _dtype: BoolDType) => a.greater(b);
        int_greater_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.greater(b);
        int_greater_equal(a: Tensor, b: Tensor, _dtype: BoolDType) => a.greater_or_equal(b);
        int_greater_equal_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.greater_or_equal(b);

        int_sum(x: Tensor) => lower::reduce_all(x, ReduceOp::Sum);
        int_sum_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Sum, &[axis as i64]);
        int_prod(x: Tensor) => lower::reduce_all(x, ReduceOp::Product);
        int_prod_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Product, &[axis as i64]);
        int_min(x: Tensor) => lower::reduce_all(x, ReduceOp::Min);
        int_min_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Min, &[axis as i64]);
        int_max(x: Tensor) => lower::reduce_all(x, ReduceOp::Max);
        int_max_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Max, &[axis as i64]);
        int_mean_dim(x: Tensor, axis: usize) => lower::integer_mean(x, axis as i64);
        int_cumsum(x: Tensor, axis: usize) => x.scan(BinaryOp::Add, axis as i64);
        int_cumprod(x: Tensor, axis: usize) => x.scan(BinaryOp::Mul, axis as i64);
        int_cummin(x: Tensor, axis: usize) => x.scan(BinaryOp::Min, axis as i64);
        int_cummax(x: Tensor, axis: usize) => x.scan(BinaryOp::Max, axis as i64);
        int_sort(x: Tensor, axis: usize, descending: bool) =>
            x.gather_elements(axis as i64, x.argsort(axis as i64, descending)?);

        int_powi(a: Tensor, b: Tensor) => a.pow(b);
        int_powi_scalar_impl(a: Tensor, b: Scalar) => a.pow(b);
        bitwise_not(x: Tensor) => !x;
        bitwise_and(a: Tensor, b: Tensor) => a.and(b);
        bitwise_and_scalar(a: Tensor, b: Scalar) => a.and(b);
        bitwise_or(a: Tensor, b: Tensor) => a.or(b);
        bitwise_or_scalar(a: Tensor, b: Scalar) => a.or(b);
        bitwise_xor(a: Tensor, b: Tensor) => a.xor(b);
        bitwise_xor_scalar(a: Tensor, b: Scalar) => a.xor(b);
        bitwise_left_shift(a: Tensor, b: Tensor) => a.binary(BinaryOp::ShiftLeft, b);
        bitwise_left_shift_scalar(a: Tensor, b: Scalar) => a.binary(BinaryOp::ShiftLeft, b);
        bitwise_right_shift(a: Tensor, b: Tensor) => a.binary(BinaryOp::ShiftRight, b);
        bitwise_right_shift_scalar(a: Tensor, b: Scalar) => a.binary(BinaryOp::ShiftRight, b);
    }
}
