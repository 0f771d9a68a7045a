//! Operations on floats.

use burn_backend::ops::FloatTensorOps;
use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{BoolDType, Distribution, FloatDType, IntDType, Scalar, Shape, Slice};
use ferrule_api::graph::{BinaryOp, ReduceOp};

use super::{full, random_tensor};
use crate::lower::{self, index};
use crate::{Ferrule, FerruleDevice, FerruleTensor as Tensor};

impl FloatTensorOps<Self> for Ferrule {
    transfers!(float_from_data, float_into_data, float_device, float_to_device);

    fn float_empty(shape: Shape, device: &FerruleDevice, dtype: FloatDType) -> Tensor {
        full(shape, 0, device, dtype)
    }

    fn float_zeros(shape: Shape, device: &FerruleDevice, dtype: FloatDType) -> Tensor {
        full(shape, 0, device, dtype)
    }

    fn float_ones(shape: Shape, device: &FerruleDevice, dtype: FloatDType) -> Tensor {
        full(shape, 1, device, dtype)
    }

    fn float_full(shape: Shape, value: Scalar, device: &FerruleDevice, dtype: FloatDType) -> Tensor {
        full(shape, value, device, dtype)
    }

    fn float_random(shape: Shape, distribution: Distribution, device: &FerruleDevice, dtype: FloatDType) -> Tensor {
        random_tensor(shape, distribution, device, dtype)
    }

    fn float_sort_with_indices(x: Tensor, axis: usize, descending: bool, dtype: IntDType) -> (Tensor, Tensor) {
        let order = Self::float_argsort(x.clone(), axis, descending, dtype);
        (Self::float_gather(axis, x, order.clone()), order)
    }

    operations! {
        float_cast(x: Tensor, dtype: FloatDType) => x.cast(dtype);
        float_into_int(x: Tensor, dtype: IntDType) => x.cast(dtype);

        float_reshape(x: Tensor, shape: Shape) => x.reshape(shape);
        float_expand(x: Tensor, shape: Shape) => x.broadcast_to(shape);
        float_permute(x: Tensor, order: &[usize]) => x.permute(&order);
        float_swap_dims(x: Tensor, a: usize, b: usize) => x.transpose(a as i64, b as i64);
        float_flip(x: Tensor, axes: &[usize]) => lower::flip(x, &axes);
        float_slice(x: Tensor, slices: &[Slice]) => lower::slice(x, &slices);
        float_slice_assign(x: Tensor, slices: &[Slice], value: Tensor) => lower::assign(x, 0, &slices, value);
        float_cat(parts: Vec<Tensor>, axis: usize) => lower::concat(&parts, axis);
        float_repeat_dim(x: Tensor, axis: usize, times: usize) => lower::repeat(x, axis, times);
        float_unfold(x: Tensor, axis: usize, size: usize, step: usize) => lower::unfold(x, axis, size, step);
        float_mask_where(x: Tensor, mask: Tensor, value: Tensor) => mask.select(value, x);
        float_mask_fill(x: Tensor, mask: Tensor, value: Scalar) => mask.select(value, x);
        float_select(x: Tensor, axis: usize, indices: Tensor) => x.gather(axis as i64, index(indices)?);
        float_gather(axis: usize, x: Tensor, indices: Tensor) => x.gather_elements(axis as i64, index(indices)?);
        float_select_add(x: Tensor, axis: usize, indices: Tensor, value: Tensor) =>
            x.scatter(axis as i64, index(indices)?, value, Some(BinaryOp::Add));
        float_scatter_add(axis: usize, x: Tensor, indices: Tensor, value: Tensor) =>
            x.scatter_elements(axis as i64, index(indices)?, value, Some(BinaryOp::Add));
        float_gather_nd(x: Tensor, indices: Tensor) => x.gather_nd(index(indices)?, 0);
        float_scatter_nd(x: Tensor, indices: Tensor, value: Tensor, update: IndexingUpdateOp) =>
            x.scatter_nd(index(indices)?, value, lower::combine_op(update));

        float_add(a: Tensor, b: Tensor) => a + b;
        float_add_scalar(a: Tensor, b: Scalar) => a + b;
        float_sub(a: Tensor, b: Tensor) => a - b;
        float_sub_scalar(a: Tensor, b: Scalar) => a - b;
        float_mul(a: Tensor, b: Tensor) => a * b;
        float_mul_scalar(a: Tensor, b: Scalar) => a * b;
        float_div(a: Tensor, b: Tensor) => a / b;
        float_div_scalar(a: Tensor, b: Scalar) => a / b;
        float_remainder(a: Tensor, b: Tensor) => a.modulo(b);
        float_remainder_scalar(a: Tensor, b: Scalar) => a.modulo(b);
        float_neg(x: Tensor) => -x;
        float_abs(x: Tensor) => x.abs();
        float_sign(x: Tensor) => x.sign();
        float_clamp(x: Tensor, low: Scalar, high: Scalar) => x.clamp(low, high);
        float_clamp_min(x: Tensor, low: Scalar) => x.maximum(low);
        float_clamp_max(x: Tensor, high: Scalar) => x.minimum(high);
        float_matmul(a: Tensor, b: Tensor) => lower::matmul(a, b);

        float_equal(a: Tensor, b: Tensor, _dtype: BoolDType) => a.equal(b);
        float_equal_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.equal(b);
        float_lower(a: Tensor, b: Tensor, _dtype: BoolDType) => a.less(b);
        float_lower_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.less(b);
        float_lower_equal(a: Tensor, b: Tensor, _dtype: BoolDType) => a.less_or_equal(b);
        float_lower_equal_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.less_or_equal(b);
        float_greater(a: Tensor, b: Tensor, _dtype: BoolDType) => a.greater(b);
        float_greater_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.greater(b);
        float_greater_equal(a: Tensor, b: Tensor, _dtype: BoolDType) => a.greater_or_equal(b);
        float_greater_equal_elem(a: Tensor, b: Scalar, _dtype: BoolDType) => a.greater_or_equal(b);

        float_sum(x: Tensor) => lower::reduce_all(x, ReduceOp::Sum);
        float_sum_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Sum, &[axis as i64]);
        float_prod(x: Tensor) => lower::reduce_all(x, ReduceOp::Product);
        float_prod_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Product, &[axis as i64]);
        float_min(x: Tensor) => lower::reduce_all(x, ReduceOp::Min);
        float_min_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Min, &[axis as i64]);
        float_max(x: Tensor) => lower::reduce_all(x, ReduceOp::Max);
        float_max_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Max, &[axis as i64]);
        float_mean(x: Tensor) => lower::reduce_all(x, ReduceOp::Mean);
        float_mean_dim(x: Tensor, axis: usize) => x.reduce(ReduceOp::Mean, &[axis as i64]);
        float_cumsum(x: Tensor, axis: usize) => x.scan(BinaryOp::Add, axis as i64);
        float_cumprod(x: Tensor, axis: usize) => x.scan(BinaryOp::Mul, axis as i64);
        float_cummin(x: Tensor, axis: usize) => x.scan(BinaryOp::Min, axis as i64);
        float_cummax(x: Tensor, axis: usize) => x.scan(BinaryOp::Max, axis as i64);
        float_sort(x: Tensor, axis: usize, descending: bool) =>
            x.gather_elements(axis as i64, x.argsort(axis as i64, descending)?);
        float_argsort(x: Tensor, axis: usize, descending: bool, dtype: IntDType) =>
            x.argsort(axis as i64, descending)?.cast(dtype);
        float_argtopk(x: Tensor, axis: usize, k: usize, dtype: IntDType) =>
            x.top_k(axis as i64, k, true)?.1.cast(dtype);
        float_argmin(x: Tensor, axis: usize, dtype: IntDType) =>
            x.reduce(ReduceOp::ArgMin, &[axis as i64])?.cast(dtype);
        float_argmax(x: Tensor, axis: usize, dtype: IntDType) =>
            x.reduce(ReduceOp::ArgMax, &[axis as i64])?.cast(dtype);

        float_recip(x: Tensor) => x.recip();
        float_sqrt(x: Tensor) => x.sqrt();
        float_exp(x: Tensor) => x.exp();
        float_log(x: Tensor) => x.log();
        float_log1p(x: Tensor) => x.log1p();
        float_erf(x: Tensor) => x.erf();
        float_round(x: Tensor) => x.round();
        float_floor(x: Tensor) => x.floor();
        float_ceil(x: Tensor) => x.ceil();
        float_sin(x: Tensor) => x.sin();
        float_cos(x: Tensor) => x.cos();
        float_tan(x: Tensor) => x.tan();
        float_asin(x: Tensor) => x.asin();
        float_acos(x: Tensor) => x.acos();
        float_atan(x: Tensor) => x.atan();
        float_sinh(x: Tensor) => x.sinh();
        float_cosh(x: Tensor) => x.cosh();
        float_tanh(x: Tensor) => x.tanh();
        float_asinh(x: Tensor) => x.asinh();
        float_acosh(x: Tensor) => x.acosh();
        float_atanh(x: Tensor) => x.atanh();
        float_trunc(x: Tensor) => x.less(0)?.select(x.ceil()?, x.floor());
        float_is_nan(x: Tensor, _dtype: BoolDType) => x.is_nan();
        float_powf(a: Tensor, b: Tensor) => a.pow(b);
        float_powf_scalar_impl(a: Tensor, b: Scalar) => a.pow(b);
        float_atan2(y: Tensor, x: Tensor) => lower::atan2(y, x);
        float_cross(a: Tensor, b: Tensor, axis: usize) => lower::cross(a, b, axis as i64);
    }
}
