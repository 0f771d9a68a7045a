//! Convolution and pooling.

use burn_backend::ops::{ConvOptions, ConvTransposeOptions, DeformConvOptions, UnfoldOptions};
use ferrule_api::graph::{BinaryOp, Error, ReduceOp, Result, Size, Var, Window, shape};

use super::{gradient, index, len};

fn windows<const N: usize>(
    size: [usize; N],
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
) -> [Window; N] {
    std::array::from_fn(|i| Window::new(size[i]).strided(stride[i]).dilated(dilation[i]).padded(padding[i], padding[i]))
}

/// The sizes of the spatial axes.
fn spatial<const N: usize>(x: Var<'_>) -> Result<[usize; N]> {
    let sizes = (2..x.rank() as i64).map(|axis| len(x, axis)).collect::<Result<Vec<_>>>()?;
    sizes.try_into().map_err(|_| Error::Invalid(format!("{} does not have {N} spatial axes", x.shape())))
}

fn with_channel_bias<'g>(x: Var<'g>, bias: Option<Var<'g>>) -> Result<Var<'g>> {
    bias.map_or(Ok(x), |bias| x + bias.reshape([vec![x.size(1)?], vec![Size::ONE; x.rank() - 2]].concat()))
}

pub(crate) fn conv<'g, const N: usize>(
    x: Var<'g>,
    weight: Var<'g>,
    bias: Option<Var<'g>>,
    options: &ConvOptions<N>,
) -> Result<Var<'g>> {
    let windows = windows(spatial(weight)?, options.stride, options.padding, options.dilation);
    with_channel_bias(x.conv(weight, &windows, options.groups)?, bias)
}

/// The gradient of the input if `wanted` is 0, and of the weight if it is 1.
pub(crate) fn conv_gradient<'g, const N: usize>(
    inputs: [Var<'g>; 2],
    wanted: usize,
    grad: Var<'g>,
    options: &ConvOptions<N>,
) -> Result<Var<'g>> {
    gradient(&inputs, wanted, grad, |inputs| conv(inputs[0], inputs[1], None, options))
}

pub(crate) fn conv_transpose<'g, const N: usize>(
    x: Var<'g>,
    weight: Var<'g>,
    bias: Option<Var<'g>>,
    options: &ConvTransposeOptions<N>,
) -> Result<Var<'g>> {
    let mut windows = windows(spatial(weight)?, options.stride, options.padding, options.dilation);
    for (window, extra) in windows.iter_mut().zip(options.padding_out) {
        window.after = &window.after - extra;
    }
    with_channel_bias(x.conv_transpose(weight, &windows, options.groups)?, bias)
}

pub(crate) fn deform_conv<'g>(
    [x, offsets, weight]: [Var<'g>; 3],
    mask: Option<Var<'g>>,
    bias: Option<Var<'g>>,
    options: &DeformConvOptions<2>,
) -> Result<Var<'g>> {
    let windows = windows(spatial(weight)?, options.stride, options.padding, options.dilation);
    let offsets = offsets.widened()?;
    let mask = mask.map(Var::widened).transpose()?;
    let taps = x.in_full_precision(|x| x.deformed_taps(offsets, mask, &windows, options.offset_groups))?;
    with_channel_bias(taps.conv_taps(weight, options.weight_groups)?, bias)
}

/// The windows as columns: `[batch, channels · taps, windows]`.
pub(crate) fn im2col<'g>(x: Var<'g>, size: [usize; 2], options: &UnfoldOptions) -> Result<Var<'g>> {
    let taps = x.unfold(&windows(size, options.stride, options.padding, options.dilation), 0)?;
    let shape = taps.shape();
    taps.reshape([shape[0].clone(), Size::product(&shape[1..3]), Size::product(&shape[3..])])
}

/// With `ceil`, the last window may overhang the padding by less than a stride.
pub(crate) fn pool_windows(
    size: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    ceil: bool,
) -> [Window; 2] {
    windows(size, stride, padding, dilation).map(|mut window| {
        window.after = &window.after + if ceil { window.stride.saturating_sub(1) } else { 0 };
        window
    })
}

pub(crate) fn average_pool<'g>(x: Var<'g>, windows: &[Window; 2], counts_padding: bool) -> Result<Var<'g>> {
    let counted = windows.each_ref().map(|window| if counts_padding { window.before.clone() } else { Size::ZERO });
    x.average_pool(windows, &counted.map(|padding| (padding.clone(), padding)))
}

pub(crate) fn adaptive_average_pool(x: Var<'_>, size: [usize; 2]) -> Result<Var<'_>> {
    let from: [usize; 2] = spatial(x)?;
    match size {
        [0, _] | [_, 0] => Err(Error::Invalid(format!("cannot pool to the size {size:?}"))),
        [1, 1] => x.reduce(ReduceOp::Mean, &[2, 3]),
        _ if (0..2).all(|i| from[i].is_multiple_of(size[i])) => {
            let taps = [0, 1].map(|i| from[i] / size[i]);
            average_pool(x, &windows(taps, taps, [0, 0], [1, 1]), false)
        }
        _ => x.in_full_precision(|x| bin_means(bin_means(x, size[1])?.transpose(2, 3)?, size[0])?.transpose(2, 3)),
    }
}

/// The means of `bins` ranges along the last axis, which is divided evenly. An element on a boundary is in both.
fn bin_means(x: Var<'_>, bins: usize) -> Result<Var<'_>> {
    let g = x.builder();
    let size = len(x, -1)?;
    let count = bins as i64;
    let edges = (g.iota(bins)? * size as i64)?;
    let starts = (edges / count)?;
    let ends = ((edges + (size + bins - 1) as i64)? / count)?;
    let taps = (starts + g.iota(size.div_ceil(bins) + 1)?.unsqueeze(1))?;
    let terms = taps.less(ends)?.select(x.gather(-1, taps.minimum(size as i64 - 1)?)?, 0)?;
    terms.sum(&[-2])? / (ends - starts)?.cast(x.dtype())
}

/// Scatter-adds `values` at their `indices`, into zeros shaped like `x`.
pub(crate) fn max_pool_backward<'g>(x: Var<'g>, values: Var<'g>, indices: Var<'g>) -> Result<Var<'g>> {
    let flat = |x: Var<'g>| x.reshape(shape![x.size(0)?, x.size(1)?, Size::product(&x.shape()[2..])]);
    let zeros = flat(x.builder().full(values.dtype(), x.shape(), 0)?)?;
    zeros.scatter_elements(2, index(flat(indices)?)?, flat(values)?, Some(BinaryOp::Add))?.reshape(x.shape())
}
