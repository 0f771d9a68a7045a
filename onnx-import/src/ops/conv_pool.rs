//! Convolution and pooling.

use ferrule_graph::{DType, PoolOp, ReduceOp, Result, Size, Var, Window, shape};

use super::activations::{elu, hard_sigmoid, leaky_relu, softplus, softsign};
use super::quantized::quantized_conv;
use super::sampling::{channels_first, in_channels_last};
use super::slicing::positions;
use super::{Operator, axes_from, biased, formula, many, one, per_channel, rounded};
use crate::error::{ensure, invalid, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", |c| rounded(c, conv(c)?)),
    one("ConvTranspose", conv_transpose),
    many("MaxPool", max_pool),
    one("AveragePool", |c| average_pool(c, c.input(0)?)),
    one("LpPool", |c| lp(c, |x| Pooling::of(c, x)?.apply(x, PoolOp::Sum))),
    one("GlobalMaxPool", |c| global(c.input(0)?, ReduceOp::Max)),
    one("GlobalAveragePool", |c| global(c.input(0)?, ReduceOp::Mean)),
    one("GlobalLpPool", |c| lp(c, |x| global(x, ReduceOp::Sum))),
    one("MaxUnpool", max_unpool),
    one("Col2Im", col2im),
    one("com.microsoft.FusedConv", |c| rounded(c, fused_activation(c, biased(conv(c)?, c.optional(3)?)?)?)),
    one("com.microsoft.NhwcConv", nhwc_conv),
    one("com.microsoft.NhwcMaxPool", |c| in_channels_last(c.input(0)?, |x| Pooling::of(c, x)?.apply(x, PoolOp::Max))),
];

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Explicit,
    Valid,
    /// The odd element of padding goes after the input.
    SameUpper,
    SameLower,
}

impl AutoPad {
    fn of(c: &Call<'_, '_>) -> Result<Self> {
        let same = [("SAME_UPPER", Self::SameUpper), ("SAME_LOWER", Self::SameLower)];
        c.choice("auto_pad", &[[("NOTSET", Self::Explicit), ("VALID", Self::Valid)], same].concat())
    }

    fn is_same(self) -> bool {
        matches!(self, Self::SameUpper | Self::SameLower)
    }

    fn share_out(self, window: Window, total: Size) -> Window {
        let less = &total / 2;
        let more = &total - &less;
        if self == Self::SameUpper { window.padded(less, more) } else { window.padded(more, less) }
    }
}

/// An attribute with `len` values, each at least `least`, which is also the default.
fn per_axis(c: &Call<'_, '_>, name: &str, len: usize, least: i64) -> Result<Vec<usize>> {
    let values = c.ints(name)?.filter(|values| !values.is_empty()).map_or(vec![least; len], <[i64]>::to_vec);
    let are_valid = values.len() == len && values.iter().all(|value| (least..1 << 31).contains(value));
    ensure!(are_valid, "{name} must be {len} numbers of at least {least}, not {values:?}");
    Ok(values.into_iter().map(|value| value as usize).collect())
}

/// The windows with the strides, dilations and pads that the node spells out.
pub(super) fn explicit_windows(c: &Call<'_, '_>, kernel: &[i64]) -> Result<Vec<Window>> {
    let rank = kernel.len();
    ensure!(kernel.iter().all(|size| (1..1 << 31).contains(size)), "a window cannot have the shape {kernel:?}");
    let strides = per_axis(c, "strides", rank, 1)?;
    let dilations = per_axis(c, "dilations", rank, 1)?;
    let pads = per_axis(c, "pads", 2 * rank, 0)?;
    let window = |i: usize| Window::new(kernel[i] as usize).strided(strides[i]).dilated(dilations[i]);
    Ok((0..rank).map(|i| window(i).padded(pads[i], pads[rank + i])).collect())
}

fn spatial(x: Var<'_>, rank: usize) -> Result<Vec<Size>> {
    let shape = x.shape();
    ensure!(
        x.rank() == rank + 2,
        "{} is not a batch, channels and {rank} spatial axes",
        x.builder().display_shape(&shape)
    );
    Ok(shape[2..].into())
}

/// The windows with `auto_pad` applied.
fn windows(c: &Call<'_, '_>, x: Var<'_>, kernel: &[i64]) -> Result<Vec<Window>> {
    let auto = AutoPad::of(c)?;
    let padded = |(window, size): (Window, Size)| match auto {
        AutoPad::Explicit => window,
        AutoPad::Valid => window.padded(0, 0),
        _ => {
            let total = (size.div_ceil(window.stride) - 1) * window.stride + window.extent() - size;
            let may_skip = window.extent().known() < Some(window.stride as i64);
            auto.share_out(window, if may_skip { total.max(0) } else { total })
        }
    };
    Ok(explicit_windows(c, kernel)?.into_iter().zip(spatial(x, kernel.len())?).map(padded).collect())
}

/// The window's shape, as the weights give it.
pub(super) fn kernel_of(c: &Call<'_, '_>, weights: Var<'_>) -> Result<Vec<i64>> {
    let kernel = weights.shape().iter().skip(2).map(|size| c.g.fix_size(size)).collect::<Result<Vec<_>>>()?;
    let stated = c.ints("kernel_shape")?.unwrap_or(&kernel);
    ensure!(stated == kernel, "weights {} do not fit a window of {stated:?}", weights.shape());
    Ok(kernel)
}

type Convolution<'g> = fn(Var<'g>, Var<'g>, &[Window], usize) -> Result<Var<'g>>;

/// The convolution that the node's attributes describe, without a bias.
pub(super) fn convolve<'g>(c: &Call<'_, 'g>, x: Var<'g>, weights: Var<'g>, conv: Convolution<'g>) -> Result<Var<'g>> {
    conv(x, weights, &windows(c, x, &kernel_of(c, weights)?)?, c.count("group", Some(1))?)
}

pub(super) fn with_channel_bias<'g>(y: Var<'g>, bias: Option<Var<'g>>) -> Result<Var<'g>> {
    biased(y, bias.map(|bias| per_channel(bias, y.rank())).transpose()?)
}

/// Gives at least `F32`.
fn conv<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    if let (Some(x), Some(weights)) = (c.quantized(0), c.quantized(1))
        && let Some(y) = quantized_conv(c, x, weights)?
    {
        return with_channel_bias(y, c.optional(2)?);
    }
    let y = convolve(c, c.input(0)?.widened()?, c.input(1)?.widened()?, Var::conv)?;
    with_channel_bias(y, c.optional(2)?)
}

fn nhwc_conv<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let weights = channels_first(c.input(1)?.widened()?)?;
    formula(c, |x| biased(in_channels_last(x, |x| convolve(c, x, weights, Var::conv))?, c.optional(2)?))
}

fn conv_transpose<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?.widened()?;
    let weights = c.input(1)?.widened()?;
    let auto = AutoPad::of(c)?;
    let mut windows = explicit_windows(c, &kernel_of(c, weights)?)?;
    let rank = windows.len();
    let sizes = spatial(x, windows.len())?;
    let extra = per_axis(c, "output_padding", rank, 0)?;
    let stated = c.ints("output_shape")?.filter(|shape| !shape.is_empty());
    ensure!(stated.is_none_or(|shape| shape.len() >= rank), "the output_shape has fewer than {rank} sizes");
    if stated.is_some() && sizes.iter().any(|size| c.overrides().is_freed(size)) {
        return Err(c.overrides().ambiguous("its output_shape is fixed"));
    }
    for (i, window) in windows.iter_mut().enumerate() {
        let full = (&sizes[i] - 1) * window.stride + window.extent() + extra[i];
        let wanted: Option<Size> = match stated {
            Some(shape) => Some(shape[shape.len() - rank + i].into()),
            None if auto.is_same() => Some(&sizes[i] * window.stride),
            None => None,
        };
        if let Some(wanted) = wanted {
            let total = full - wanted;
            let grows = !super::sizes::is_at_most(c.g, 0, &total);
            *window = if grows { window.clone().padded(0, total) } else { auto.share_out(window.clone(), total) };
        } else if auto == AutoPad::Valid {
            *window = window.clone().padded(0, 0);
        }
        window.after = &window.after - extra[i];
    }
    rounded(c, with_channel_bias(x.conv_transpose(weights, &windows, c.count("group", Some(1))?)?, c.optional(2)?)?)
}

/// The activation that an optimiser has fused into a convolution or a GEMM.
pub(super) fn fused_activation<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let listed = c.floats("activation_params")?.unwrap_or_default();
    let parameter = |i: usize, name: &str| {
        let value = listed.get(i).map(|&value| f64::from(value)).or(c.optional_float(name)?);
        value.ok_or_else(|| invalid!("parameter {i} of the activation is missing"))
    };
    let alpha = parameter(0, "activation_alpha");
    let beta = parameter(1, "activation_beta");
    match c.optional_text("activation")?.unwrap_or_default() {
        "" => Ok(x),
        "Relu" => x.relu(),
        "Tanh" => x.tanh(),
        "Sigmoid" => x.sigmoid(),
        "LeakyRelu" => leaky_relu(x, alpha.unwrap_or(0.01)),
        "Clip" => x.clamp(alpha?, beta?),
        "HardSigmoid" => hard_sigmoid(x, alpha.unwrap_or(0.2), beta.unwrap_or(0.5)),
        "HardSwish" => x * hard_sigmoid(x, 1.0 / 6.0, 0.5),
        "Elu" => elu(x, alpha.unwrap_or(1.0)),
        "Selu" => elu(x, alpha.unwrap_or(1.673_263_2))? * parameter(1, "activation_gamma").unwrap_or(1.050_701),
        "Softplus" => softplus(x),
        "Softsign" => softsign(x),
        "ThresholdedRelu" => x.greater(alpha.unwrap_or(1.0))?.select(x, 0),
        other => Err(unsupported!("the activation {other:?}")),
    }
}

fn global(x: Var<'_>, op: ReduceOp) -> Result<Var<'_>> {
    x.reduce(op, &axes_from(x, 2))
}

/// The windows of a pooling node.
struct Pooling {
    /// With the padding that the node asks for.
    written: Vec<Window>,
    /// With the further padding that makes room for the last window of `ceil_mode`.
    windows: Vec<Window>,
    /// Whether one window covers the declared input, as it then should an overridden one.
    is_global: bool,
}

impl Pooling {
    fn of(c: &Call<'_, '_>, x: Var<'_>) -> Result<Self> {
        let kernel = c.ints("kernel_shape")?.ok_or_else(|| invalid!("the attribute \"kernel_shape\" is missing"))?;
        let written = windows(c, x, kernel)?;
        let sizes = spatial(x, kernel.len())?;
        let mut windows = written.clone();
        if c.flag("ceil_mode", false)? && AutoPad::of(c)? == AutoPad::Explicit {
            // A window may overhang by less than a stride, but must start before the padding does.
            for w in &mut windows {
                w.after = (&w.after + (w.stride - 1)).min(w.extent() - 1);
            }
        }
        let covers = |(w, size): (&Window, &Size)| {
            w.before == 0 && w.after == 0 && w.dilation == 1 && c.overrides().declared(size) == w.extent()
        };
        let is_global = written.iter().zip(&sizes).all(covers);
        Ok(Self { written, windows, is_global })
    }

    fn apply<'g>(&self, x: Var<'g>, op: PoolOp) -> Result<Var<'g>> {
        match (self.is_global, op) {
            (true, PoolOp::Max) => global(x, ReduceOp::Max),
            (true, _) => global(x, ReduceOp::Sum),
            (false, _) => x.pool(op, &self.windows),
        }
    }
}

pub(super) fn average_pool<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let pooling = Pooling::of(c, x)?;
    let counts_padding = c.flag("count_include_pad", false)?;
    if pooling.is_global {
        return global(x, ReduceOp::Mean);
    }
    // ONNX counts what a `ceil_mode` window overhangs as padding. PyTorch does not, and the models that use the mode
    // were trained there. PyTorch cannot dilate an average, so nothing speaks against ONNX for one that is dilated.
    let is_dilated = pooling.windows.iter().any(|window| window.dilation > 1);
    let padded = if is_dilated { &pooling.windows } else { &pooling.written };
    let counted = |w: &Window| if counts_padding { (w.before.clone(), w.after.clone()) } else { (0.into(), 0.into()) };
    x.average_pool(&pooling.windows, &padded.iter().map(counted).collect::<Vec<_>>())
}

fn lp<'g>(c: &Call<'_, 'g>, sum: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    let p = c.count("p", Some(2))? as f64;
    formula(c, |x| sum(x.abs()?.pow(p)?)?.pow(1.0 / p))
}

fn max_pool<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let x = c.input(0)?;
    let pooling = Pooling::of(c, x)?;
    let is_column_major = c.flag("storage_order", false)?;
    let greatest = pooling.apply(x, PoolOp::Max)?;
    if !c.wants(1) {
        return Ok(vec![greatest]);
    }
    let sizes = &x.shape()[2..];
    let area = Size::product(sizes);
    let mut indices = x.max_pool_indices(&pooling.windows)?;
    if is_column_major {
        let numbers = c.g.iota(&area)?.reshape(sizes.iter().rev())?;
        indices = numbers.permute(&(0..sizes.len()).rev().collect::<Vec<_>>())?.reshape([&area])?.gather(0, indices)?;
    }
    let planes = ((positions(x, 0)? * x.size(1)?)? + positions(x, 1))?;
    Ok(vec![greatest, (indices + planes * area)?])
}

fn max_unpool<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let indices = c.input(1)?;
    let windows = explicit_windows(c, c.ints("kernel_shape")?.unwrap_or_default())?;
    let grown = |(w, size): (&Window, Size)| (size - 1) * w.stride + w.extent() - &w.before - &w.after;
    let inferred = windows.iter().zip(spatial(x, windows.len())?).map(grown);
    let shape: Vec<Size> = if c.has(2) { c.sizes(2)? } else { x.shape().into_iter().take(2).chain(inferred).collect() };
    let zeros = c.g.full(x.dtype(), [Size::product(&shape)], 0)?;
    zeros.scatter(0, indices.reshape([-1])?, x.reshape([-1])?, None)?.reshape(shape)
}

/// Adds each tap of each window to the place that it would have been read from.
fn col2im<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let columns = c.ranked(0, 3)?;
    let sizes = c.sizes(1)?;
    let kernel = c.fixed_ints(2)?;
    let windows = explicit_windows(c, &kernel)?;
    let taps = Size::product(&kernel.iter().map(Size::from).collect::<Vec<_>>());
    let by_taps = columns.reshape(shape![columns.size(0)?, columns.size(1)? / &taps, taps, columns.size(2)?])?;
    let floats = if columns.dtype().is_float() { by_taps.widened() } else { by_taps.cast(DType::F64) };
    floats?.fold_windows(&windows, &sizes)?.cast(columns.dtype())
}
