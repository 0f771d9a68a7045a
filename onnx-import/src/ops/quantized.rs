//! Quantisation, and int8 matmuls and convolutions. Those accumulate exactly in `I32`, unless they stand for a float
//! operation and K is so large that the sum could wrap.

use ferrule_graph::{DType, Result, Scalar, Size, Var, Window};

use super::activations::{along_rows_since, leaky_relu};
use super::conv_pool::{average_pool, convolve, with_channel_bias};
use super::matmul::transposed_if;
use super::sampling::in_channels_last;
use super::sizes::is_at_most;
use super::{Operator, axes_from, biased, many, one, per_channel, values};
use crate::error::{ensure, unsupported};
use crate::lower::{Call, Quantized, Value, centered};

/// The largest K for which `I32` always holds a dot product of int8 values less their zero points.
const MAX_EXACT_K: i64 = i32::MAX as i64 / (255 * 255);

pub(super) const OPERATORS: &[Operator] = &[
    one("QuantizeLinear", quantize_linear),
    values("DequantizeLinear", dequantize_linear),
    many("DynamicQuantizeLinear", |c| Ok(quantize_dynamically(c.input(0)?)?.into())),
    one("MatMulInteger", |c| {
        let [a, b] = matmul_operands([c.input(0)?, c.input(1)?], [c.optional(2)?, c.optional(3)?])?;
        a.matmul_integer(b)
    }),
    one("ConvInteger", |c| {
        let [x, weights] = conv_operands([c.input(0)?, c.input(1)?], [c.optional(2)?, c.optional(3)?])?;
        convolve(c, x, weights, Var::conv_integer)
    }),
    one("QLinearMatMul", qlinear_matmul),
    one("QLinearConv", qlinear_conv),
    one("com.microsoft.QuantizeLinear", quantize_linear),
    values("com.microsoft.DequantizeLinear", dequantize_linear),
    one("com.microsoft.DynamicQuantizeMatMul", dynamic_quantize_matmul),
    one("com.microsoft.MatMulIntegerToFloat", matmul_integer_to_float),
    one("com.microsoft.QGemm", qgemm),
    one("com.microsoft.QLinearConv", qlinear_conv),
    one("com.microsoft.QLinearAdd", |c| requantized(c, 6, (dequantized(c, 0)? + dequantized(c, 3))?)),
    one("com.microsoft.QLinearMul", |c| requantized(c, 6, (dequantized(c, 0)? * dequantized(c, 3))?)),
    one("com.microsoft.QLinearSigmoid", |c| requantized(c, 3, dequantized(c, 0)?.sigmoid()?)),
    one("com.microsoft.QLinearLeakyRelu", |c| {
        requantized(c, 3, leaky_relu(dequantized(c, 0)?, c.float("alpha", 0.01)?)?)
    }),
    one("com.microsoft.QLinearSoftmax", |c| {
        requantized(c, 3, along_rows_since(c, c.required_int("opset")?, dequantized(c, 0)?, Var::softmax)?)
    }),
    one("com.microsoft.QLinearWhere", |c| {
        requantized(c, 7, c.input(0)?.select(dequantized(c, 1)?, dequantized(c, 4))?)
    }),
    one("com.microsoft.QLinearConcat", qlinear_concat),
    one("com.microsoft.QLinearAveragePool", |c| qlinear_pool(c, |x| average_pool(c, x))),
    one("com.microsoft.QLinearGlobalAveragePool", |c| {
        qlinear_pool(c, |x| x.reduce(ferrule_graph::ReduceOp::Mean, &axes_from(x, 2)))
    }),
];

/// A scale or zero point for the whole tensor, for each index along an axis, or for each block of indices, shaped to
/// broadcast against `x`.
fn spread<'g>(c: &Call<'_, 'g>, parameter: Var<'g>, x: Var<'g>) -> Result<Var<'g>> {
    let axis = c.int("axis", 1)?;
    let block = c.int("block_size", 0)?;
    if block > 0 {
        return by_blocks(parameter, axis, block, &x.size(axis)?);
    }
    if Size::product(&parameter.shape()) == 1 {
        return parameter.reshape([0; 0]);
    }
    parameter.reshape(super::slicing::positions(x, axis)?.shape())
}

pub(super) fn by_blocks<'g>(parameter: Var<'g>, axis: i64, block: i64, len: &Size) -> Result<Var<'g>> {
    parameter.repeat_interleave(axis, block)?.slice(axis, 0, len, 1)
}

/// Rounds `steps`, shifts it by the zero point and limits it to the range of the integer type `dtype`.
fn quantized<'g>(steps: Var<'g>, zero: Option<Var<'g>>, dtype: DType) -> Result<Var<'g>> {
    ensure!(dtype.is_integer(), "cannot quantise to {dtype}");
    biased(steps.widened()?.round()?, zero)?.clamp(Scalar::lowest(dtype), Scalar::highest(dtype))?.cast(dtype)
}

fn quantize_linear<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    c.ignore(&["saturate"]);
    let x = c.input(0)?;
    let scale = c.input(1)?;
    let zero = c.optional(2)?.map(|zero| spread(c, zero, x)).transpose()?;
    let precision = c.dtype("precision")?.unwrap_or(if scale.dtype().is_float() { scale.dtype() } else { DType::F64 });
    let steps = (x.cast(precision)? / spread(c, scale, x)?.cast(precision))?;
    match c.dtype("output_dtype")?.or(zero.map(Var::dtype)).unwrap_or(DType::U8) {
        dtype if dtype.is_float() => super::casts::convert(c, biased(steps, zero)?, dtype),
        dtype => quantized(steps, zero, dtype),
    }
}

fn dequantize_linear<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let codes = c.input(0)?;
    let scale = c.input(1)?;
    let zero = c.optional(2)?.map(|zero| spread(c, zero, codes)).transpose()?;
    let wide = spread(c, if scale.dtype() == DType::F64 { scale } else { scale.cast(DType::F32)? }, codes)?;
    Ok(vec![Quantized::new(codes, zero, wide, c.dtype("output_dtype")?.unwrap_or(scale.dtype())).into()])
}

/// The matmul of two tensors that have not been dequantised yet, in int8, if their scales allow that. Each is first
/// permuted by its entry of `orders`. The result is in at least `F32`.
pub(super) fn quantized_matmul<'g>(stored: [&Quantized<'g>; 2], orders: [&[usize]; 2]) -> Result<Option<Var<'g>>> {
    let a = stored[0].permute(orders[0])?;
    let b = stored[1].permute(orders[1])?;
    if !a.suits_int8_matmul([-1]) || !b.suits_int8_matmul([-2]) {
        return Ok(None);
    }
    // Weights are widened as they lie, and transposed only when they are packed.
    let operand = |index: usize| stored[index].centered(DType::I16)?.permute(orders[index]);
    let sums = matmul_sums(operand(0)?, operand(1)?)?;
    rescaled(sums, a.scale, b.scale).map(Some)
}

/// Like [`quantized_matmul`] for the node's convolution.
pub(super) fn quantized_conv<'g>(
    c: &Call<'_, 'g>,
    x: &Quantized<'g>,
    weights: &Quantized<'g>,
) -> Result<Option<Var<'g>>> {
    let rank = x.codes.rank();
    if !x.suits_int8_matmul(-(rank as i64)..0) || !weights.suits_int8_matmul(1 - rank as i64..0) {
        return Ok(None);
    }
    let sums = convolve(c, x.centered(DType::I16)?, weights.centered(DType::I16)?, conv_sums)?;
    rescaled(sums, x.scale, per_channel(weights.scale, rank)?).map(Some)
}

/// The codes, the scale and the zero point that cover the range of `x` and zero.
fn quantize_dynamically(x: Var<'_>) -> Result<[Var<'_>; 3]> {
    let all = axes_from(x, 0);
    let low = x.min(&all)?.minimum(0)?;
    let high = x.max(&all)?.relu()?;
    let scale = high.greater(low)?.select(((high - low)? / 255)?, 1)?;
    let zero = quantized(((-low)? / scale)?, None, DType::U8)?;
    Ok([quantized((x / scale)?, Some(zero), DType::U8)?, scale, zero])
}

/// A vector on the left of a matmul has one value for each row.
fn per_row(parameter: Var<'_>) -> Result<Var<'_>> {
    if parameter.rank() == 1 && parameter.size(0)? != 1 { parameter.unsqueeze(1) } else { Ok(parameter) }
}

pub(super) fn centered_int8<'g>(codes: Var<'g>, zero: Option<Var<'g>>) -> Result<Var<'g>> {
    if !matches!(codes.dtype(), DType::I8 | DType::U8) {
        return Err(unsupported!("an integer matmul or convolution of {}", codes.dtype()));
    }
    centered(codes, zero, DType::I16)
}

fn matmul_operands<'g>([a, b]: [Var<'g>; 2], [a_zero, b_zero]: [Option<Var<'g>>; 2]) -> Result<[Var<'g>; 2]> {
    Ok([centered_int8(a, a_zero.map(per_row).transpose()?)?, centered_int8(b, b_zero)?])
}

fn conv_operands<'g>([x, w]: [Var<'g>; 2], [x_zero, w_zero]: [Option<Var<'g>>; 2]) -> Result<[Var<'g>; 2]> {
    let per_out_channel = w_zero.map(|zero| per_channel(zero, w.rank() + 1)).transpose()?;
    Ok([centered_int8(x, x_zero)?, centered_int8(w, per_out_channel)?])
}

/// The matmul of two `I16` tensors in `I32`, or in `F32` if that could wrap.
fn matmul_sums<'g>(a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    if is_at_most(a.builder(), a.size(-1)?, MAX_EXACT_K) {
        return a.matmul_integer(b);
    }
    a.cast(DType::F32)?.matmul(b.cast(DType::F32)?)
}

/// Like [`matmul_sums`] for a convolution.
fn conv_sums<'g>(x: Var<'g>, weights: Var<'g>, windows: &[Window], groups: usize) -> Result<Var<'g>> {
    let k = Size::product(weights.shape().get(1..).unwrap_or_default());
    if is_at_most(x.builder(), k, MAX_EXACT_K) {
        return x.conv_integer(weights, windows, groups);
    }
    x.cast(DType::F32)?.conv(weights.cast(DType::F32)?, windows, groups)
}

/// The accumulators of an int8 matmul with these zero points, before they are scaled to floats.
pub(super) fn int8_matmul_sums<'g>(codes: [Var<'g>; 2], zeros: [Option<Var<'g>>; 2]) -> Result<Var<'g>> {
    let [a, b] = matmul_operands(codes, zeros)?;
    matmul_sums(a, b)
}

/// Sums times the product of two scales, in `F32` unless the first is wider.
pub(super) fn rescaled<'g>(sums: Var<'g>, a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    let dtype = if a.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    sums.cast(dtype)? * (a.cast(dtype)? * b.cast(dtype))
}

/// The input `first`, with the scale and the zero point that follow it applied.
fn dequantized<'g>(c: &Call<'_, 'g>, first: usize) -> Result<Var<'g>> {
    centered(c.input(first)?, c.optional(first + 2)?, DType::F32)? * c.input(first + 1)
}

/// `y` in the scale of input `scale` and the zero point after it.
fn requantized<'g>(c: &Call<'_, 'g>, scale: usize, y: Var<'g>) -> Result<Var<'g>> {
    let zero = c.optional(scale + 1)?;
    quantized((y / c.input(scale)?.cast(DType::F32))?, zero, zero.map_or(c.input(0)?.dtype(), Var::dtype))
}

fn qlinear_matmul<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let sums = int8_matmul_sums([c.input(0)?, c.input(3)?], [c.optional(2)?, c.optional(5)?])?;
    requantized(c, 6, rescaled(sums, per_row(c.input(1)?)?, c.input(4)?)?)
}

fn qlinear_conv<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    laid_out(c, c.input(0)?, |x| {
        let [x, weights] = conv_operands([x, c.input(3)?], [c.optional(2)?, c.optional(5)?])?;
        let sums = convolve(c, x, weights, conv_sums)?;
        let per_out_channel = per_channel(c.input(4)?, sums.rank())?;
        requantized(c, 6, rescaled(with_channel_bias(sums, c.optional(8)?)?, c.input(1)?, per_out_channel)?)
    })
}

/// Quantises `x` by its own range, and multiplies it by `I16` weights that have had their zero point taken off.
pub(super) fn dynamic_quantized_matmul<'g>(x: Var<'g>, weights: Var<'g>, weight_scale: Var<'g>) -> Result<Var<'g>> {
    let [codes, scale, zero] = quantize_dynamically(x)?;
    rescaled(matmul_sums(centered_int8(codes, Some(zero))?, weights)?, scale, weight_scale)
}

fn dynamic_quantize_matmul<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    biased(
        dynamic_quantized_matmul(c.input(0)?, centered_int8(c.input(1)?, c.optional(3)?)?, c.input(2)?)?,
        c.optional(4)?,
    )
}

fn matmul_integer_to_float<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let sums = int8_matmul_sums([c.input(0)?, c.input(1)?], [c.optional(4)?, c.optional(5)?])?;
    biased(rescaled(sums, c.input(2)?, c.input(3)?)?, c.optional(6)?)?.cast(c.input(2)?.dtype())
}

fn qgemm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let operands = [transposed_if(c, "transA", c.input(0)?)?, transposed_if(c, "transB", c.input(3)?)?];
    let sums = biased(int8_matmul_sums(operands, [c.optional(2)?, c.optional(5)?])?, c.optional(6)?)?;
    let y = rescaled(sums, (c.input(1)? * c.float("alpha", 1.0)?)?, c.input(4)?)?;
    if c.has(7) { requantized(c, 7, y) } else { Ok(y) }
}

fn qlinear_concat<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let parts = (2..c.values().len()).step_by(3).map(|first| dequantized(c, first)).collect::<Result<Vec<_>>>()?;
    requantized(c, 0, c.g.concat(&parts, c.required_int("axis")?)?)
}

/// Applies `layer` to `x` in the layout that the node says.
fn laid_out<'g>(c: &Call<'_, 'g>, x: Var<'g>, layer: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    if c.flag("channels_last", false)? { in_channels_last(x, layer) } else { layer(x) }
}

fn qlinear_pool<'g>(c: &Call<'_, 'g>, pool: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    requantized(c, 3, laid_out(c, dequantized(c, 0)?, pool)?)
}
