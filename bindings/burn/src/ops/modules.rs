//! The layers of neural networks, and their gradients.

use burn_backend::IntDType;
use burn_backend::ops::{
    AttentionModuleOptions, ConvOptions, ConvTransposeOptions, DeformConv2dBackward, DeformConvOptions,
    InterpolateOptions, MaxPool2dBackward, MaxPool2dWithIndices, ModuleOps, UnfoldOptions,
};
use ferrule_api::graph::PoolOp;

use super::index_type;
use crate::lower::{self, gradient, pool_windows};
use crate::{Ferrule, FerruleTensor as Tensor};

/// One number for the height and one for the width.
type Pair = [usize; 2];

impl ModuleOps<Self> for Ferrule {
    operations! {
        linear(x: Tensor, weight: Tensor, bias: Option<Tensor>) => lower::add_bias(lower::matmul(x, weight)?, bias);
        linear_weight_backward(x: Tensor, grad: Tensor) =>
            lower::as_matrix(x)?.transpose(0, 1)?.matmul(lower::as_matrix(grad)?);
        linear_bias_backward(grad: Tensor) => lower::as_matrix(grad)?.sum(&[0]);
        layer_norm(x: Tensor, scale: Tensor, bias: Option<Tensor>, epsilon: f64) =>
            lower::add_bias((x.layer_norm(-1, epsilon)? * scale)?, bias);
        attention(
            queries: Tensor, keys: Tensor, values: Tensor, mask: Option<Tensor>, bias: Option<Tensor>,
            options: AttentionModuleOptions
        ) => lower::attention([queries, keys, values], mask, bias, options);

        conv1d(x: Tensor, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<1>) =>
            lower::conv(x, weight, bias, &options);
        conv2d(x: Tensor, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<2>) =>
            lower::conv(x, weight, bias, &options);
        conv3d(x: Tensor, weight: Tensor, bias: Option<Tensor>, options: ConvOptions<3>) =>
            lower::conv(x, weight, bias, &options);
        conv1d_x_backward(x: Tensor, weight: Tensor, grad: Tensor, options: ConvOptions<1>) =>
            lower::conv_gradient([x, weight], 0, grad, &options);
        conv2d_x_backward(x: Tensor, weight: Tensor, grad: Tensor, options: ConvOptions<2>) =>
            lower::conv_gradient([x, weight], 0, grad, &options);
        conv3d_x_backward(x: Tensor, weight: Tensor, grad: Tensor, options: ConvOptions<3>) =>
            lower::conv_gradient([x, weight], 0, grad, &options);
        conv1d_weight_backward(x: Tensor, weight: Tensor, grad: Tensor, options: ConvOptions<1>) =>
            lower::conv_gradient([x, weight], 1, grad, &options);
        conv2d_weight_backward(x: Tensor, weight: Tensor, grad: Tensor, options: ConvOptions<2>) =>
            lower::conv_gradient([x, weight], 1, grad, &options);
        conv3d_weight_backward(x: Tensor, weight: Tensor, grad: Tensor, options: ConvOptions<3>) =>
            lower::conv_gradient([x, weight], 1, grad, &options);
        conv2d_bias_backward(_x: Tensor, _bias: Tensor, grad: Tensor) => grad.sum(&[0, 2, 3]);
        conv_transpose2d(x: Tensor, weight: Tensor, bias: Option<Tensor>, options: ConvTransposeOptions<2>) =>
            lower::conv_transpose(x, weight, bias, &options);
        conv_transpose3d(x: Tensor, weight: Tensor, bias: Option<Tensor>, options: ConvTransposeOptions<3>) =>
            lower::conv_transpose(x, weight, bias, &options);
        deform_conv2d(
            x: Tensor, offset: Tensor, weight: Tensor, mask: Option<Tensor>, bias: Option<Tensor>,
            options: DeformConvOptions<2>
        ) => lower::deform_conv([x, offset, weight], mask, bias, &options);
        unfold4d(x: Tensor, size: Pair, options: UnfoldOptions) => lower::im2col(x, size, &options);

        avg_pool2d(x: Tensor, size: Pair, stride: Pair, padding: Pair, counts_padding: bool, ceil: bool) =>
            lower::average_pool(x, &pool_windows(size, stride, padding, [1, 1], ceil), counts_padding);
        avg_pool2d_backward(
            x: Tensor, grad: Tensor, size: Pair, stride: Pair, padding: Pair, counts_padding: bool, ceil: bool
        ) => {
            let windows = pool_windows(size, stride, padding, [1, 1], ceil);
            gradient(&[x], 0, grad, |x| lower::average_pool(x[0], &windows, counts_padding))
        };
        adaptive_avg_pool2d(x: Tensor, size: Pair) => lower::adaptive_average_pool(x, size);
        adaptive_avg_pool2d_backward(x: Tensor, grad: Tensor) => {
            let size = [lower::len(grad, 2)?, lower::len(grad, 3)?];
            gradient(&[x], 0, grad, |x| lower::adaptive_average_pool(x[0], size))
        };
        max_pool2d(x: Tensor, size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil: bool) =>
            x.pool(PoolOp::Max, &pool_windows(size, stride, padding, dilation, ceil));

        interpolate(x: Tensor, size: Pair, options: InterpolateOptions) => lower::interpolate(x, size, &options);
        interpolate_backward(x: Tensor, grad: Tensor, size: Pair, options: InterpolateOptions) =>
            gradient(&[x], 0, grad, |x| lower::interpolate(x[0], size, &options));
        irfft(real: Tensor, imaginary: Tensor, axis: usize, len: Option<usize>) =>
            lower::irfft(real, imaginary, axis as i64, len);
    }

    fn max_pool2d_with_indices(
        x: Tensor,
        size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        ceil: bool,
    ) -> MaxPool2dWithIndices<Self> {
        let indices = max_pool2d_indices(x.clone(), size, stride, padding, dilation, ceil, index_type(&x));
        MaxPool2dWithIndices::new(Self::max_pool2d(x, size, stride, padding, dilation, ceil), indices)
    }

    fn max_pool2d_with_indices_backward(
        x: Tensor,
        _size: Pair,
        _stride: Pair,
        _padding: Pair,
        _dilation: Pair,
        _ceil: bool,
        grad: Tensor,
        indices: Tensor,
    ) -> MaxPool2dBackward<Self> {
        MaxPool2dBackward::new(max_pool2d_backward(x, grad, indices))
    }

    fn deform_conv2d_backward(
        x: Tensor,
        offset: Tensor,
        weight: Tensor,
        mask: Option<Tensor>,
        bias: Option<Tensor>,
        grad: Tensor,
        options: DeformConvOptions<2>,
    ) -> DeformConv2dBackward<Self> {
        let bias = bias.map(|bias| Self::conv2d_bias_backward(x.clone(), bias, grad.clone()));
        let has_mask = mask.is_some();
        let inputs: Vec<_> = [x, offset, weight].into_iter().chain(mask).collect();
        let gradient_of = |input: usize| deform_conv2d_gradient(inputs.clone(), input, grad.clone(), options.clone());
        DeformConv2dBackward::new(
            gradient_of(0),
            gradient_of(1),
            gradient_of(2),
            has_mask.then(|| gradient_of(3)),
            bias,
        )
    }

    fn rfft(signal: Tensor, axis: usize, len: Option<usize>) -> (Tensor, Tensor) {
        (rfft_part(signal.clone(), axis, len, 0), rfft_part(signal, axis, len, 1))
    }
}

// An operation with several results is recorded once for each. The builder merges their common subexpressions.
operations! {
    max_pool2d_indices(
        x: Tensor, size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil: bool, dtype: IntDType
    ) => x.max_pool_indices(&pool_windows(size, stride, padding, dilation, ceil))?.cast(dtype);
    max_pool2d_backward(x: Tensor, grad: Tensor, indices: Tensor) => lower::max_pool_backward(x, grad, indices);
    deform_conv2d_gradient(inputs: Vec<Tensor>, input: usize, grad: Tensor, options: DeformConvOptions<2>) =>
        gradient(&inputs, input, grad, |x| lower::deform_conv([x[0], x[1], x[2]], x.get(3).copied(), None, &options));
    rfft_part(signal: Tensor, axis: usize, len: Option<usize>, part: usize) =>
        lower::rfft(signal, axis as i64, len)?.slice(-1, part, 1, 1)?.squeeze(&[-1]);
}
