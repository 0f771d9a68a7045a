//! Normalisation.

use ferrule_graph::{DType, PoolOp, ReduceOp, Result, Size, Var, Window, shape};

use super::sampling::in_channels_last;
use super::{Operator, axes_from, biased, formula, many, one, per_channel, rounded};
use crate::error::{ensure, unsupported};
use crate::lower::{self, Call};

pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", batch_norm),
    one("InstanceNormalization", instance_norm),
    one("GroupNormalization", group_norm),
    many("LayerNormalization", |c| layer_norm(c, true)),
    many("RMSNormalization", |c| layer_norm(c, false)),
    many("SimplifiedLayerNormalization", |c| layer_norm(c, false)),
    one("MeanVarianceNormalization", mean_variance_norm),
    one("LpNormalization", lp_norm),
    one("LRN", local_response_norm),
    many("com.microsoft.SkipLayerNormalization", |c| skip_layer_norm(c, true)),
    many("com.microsoft.SkipSimplifiedLayerNormalization", |c| skip_layer_norm(c, false)),
    many("com.microsoft.EmbedLayerNormalization", |c| embed_layer_norm(c, c.optional(8)?, |_, rows| Ok(rows))),
    many("com.microsoft.QEmbedLayerNormalization", |c| {
        embed_layer_norm(c, None, |index, rows| {
            lower::centered(rows, c.optional(index + 11)?, DType::F32)? * c.input(index + 6)
        })
    }),
    one("com.microsoft.GroupNorm", |c| activated_group_norm(c, c.input(0)?)),
    many("com.microsoft.SkipGroupNorm", skip_group_norm),
];

/// The mean along `axes`, and the mean square of the distance from it.
fn moments<'g>(x: Var<'g>, axes: &[i64]) -> Result<(Var<'g>, Var<'g>)> {
    let rough = x.reduce(ReduceOp::Mean, axes)?;
    // Without variance, a norm would magnify the rounding of that.
    let mean = (rough + (x - rough)?.reduce(ReduceOp::Mean, axes))?;
    Ok((mean, (x - mean)?.pow(2)?.reduce(ReduceOp::Mean, axes)?))
}

/// One multiplication and one addition, whose operands are constants if the statistics are.
fn batch_norm<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let input = c.input(0)?;
    let momentum = c.float("momentum", 0.9)?;
    // Older versions train if they give the statistics, and the oldest unless they are told not to.
    let is_training = match c.opset {
        ..7 => !c.flag("is_test", false)?,
        7..14 => (1..5).any(|output| c.wants(output)),
        _ => c.flag("training_mode", false)?,
    };
    let x = input.widened()?;
    let is_spatial = c.flag("spatial", true)?;
    let parameter = |index| {
        let values = c.input(index)?.cast(x.dtype())?;
        if is_spatial { per_channel(values, x.rank()) } else { Ok(values) }
    };
    let mut mean = parameter(3)?;
    let mut variance = parameter(4)?;
    let mut running = Vec::new();
    if is_training {
        (mean, variance) = moments(x, &[vec![0], if is_spatial { axes_from(x, 2) } else { Vec::new() }].concat())?;
        let like =
            |index: usize, values: Var<'g>| values.reshape(c.input(index)?.shape())?.cast(c.input(index)?.dtype());
        for (index, current) in [(3, mean), (4, variance)] {
            running.push(like(index, ((parameter(index)? * momentum)? + current * (1.0 - momentum))?)?);
        }
        if c.opset < 14 {
            // The "saved variance" is the inverse deviation, as in cuDNN and ONNX Runtime.
            let deviation = (variance + c.float("epsilon", 1e-5)?)?.sqrt()?;
            running.extend([like(3, mean)?, like(4, (1.0 / deviation)?)?]);
        }
    }
    let gain = (parameter(1)? / (variance + c.float("epsilon", 1e-5)?)?.sqrt())?;
    let y =
        if is_training { ((x - mean)? * gain)? + parameter(2) } else { (x * gain)? + (parameter(2)? - mean * gain) }?;
    Ok([vec![y.cast(input.dtype())?], running].concat())
}

/// Normalises each of `groups` runs of channels.
fn normalized_groups<'g>(c: &Call<'_, 'g>, x: Var<'g>, groups: &Size) -> Result<Var<'g>> {
    let shape = x.shape();
    let channels = x.size(1)?;
    let members = if channels == *groups { Size::ONE } else { channels / groups };
    let rows = x.reshape(shape![shape[0], groups, members * Size::product(&shape[2..])])?;
    rows.layer_norm(2, c.float("epsilon", 1e-5)?)
}

fn scale_channels<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let parameter = |index: usize| per_channel(c.input(index)?.cast(x.dtype())?, x.rank());
    (x * parameter(1))? + parameter(2)
}

fn instance_norm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    formula(c, |x| scale_channels(c, normalized_groups(c, x, &x.size(1)?)?.reshape(x.shape())?))
}

/// Before opset 21, the scale and bias have one value for each group.
fn group_norm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let groups = c.count("num_groups", None)?;
    let rows = normalized_groups(c, stashed(c, x)?, &groups.into())?;
    if c.opset < 21 && c.input(1)?.size(0)? == Size::from(groups) {
        return scale_channels(c, rows)?.reshape(x.shape())?.cast(x.dtype());
    }
    scale_channels(c, rows.reshape(x.shape())?)?.cast(x.dtype())
}

fn activated_group_norm<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let layer = |x: Var<'g>| {
        let rows = normalized_groups(c, x, &c.count("groups", None)?.into())?.reshape(x.shape())?;
        let y = scale_channels(c, rows)?;
        rounded(c, if c.flag("activation", false)? { y.silu()? } else { y })
    };
    if c.flag("channels_last", true)? { in_channels_last(x.widened()?, layer) } else { layer(x.widened()?) }
}

fn skip_group_norm<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    if !c.flag("channels_last", true)? {
        return Err(unsupported!("having the channels first"));
    }
    let skip = c.input(3)?;
    let skip = if skip.rank() == 2 { skip.unsqueeze(1)?.unsqueeze(1)? } else { skip };
    let sum = biased((c.ranked(0, 4)?.widened()? + skip.widened())?, c.optional(4)?)?;
    Ok(vec![activated_group_norm(c, sum)?, rounded(c, sum)?])
}

/// `x` in the type for the statistics, which is at least `F32`.
fn stashed<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    if c.dtype("stash_type")? == Some(DType::F64) { x.cast(DType::F64) } else { x.widened() }
}

/// Normalises the axes from `axis` on as one.
fn normalized(x: Var<'_>, axis: usize, centered: bool, epsilon: f64) -> Result<Var<'_>> {
    let shape = x.shape();
    let rows = x.reshape([&shape[..axis], &[Size::product(&shape[axis..])]].concat())?;
    if centered { rows.layer_norm(-1, epsilon) } else { rows.rms_norm(-1, epsilon) }?.reshape(shape)
}

/// The mean, if it is subtracted, and the factor by which a norm multiplies.
fn statistics<'g>(x: Var<'g>, axes: &[i64], centered: bool, epsilon: f64) -> Result<(Var<'g>, Var<'g>)> {
    let x = x.widened()?;
    let (mean, variance) = moments(x, axes)?;
    let spread = if centered { variance } else { (x * x)?.reduce(ReduceOp::Mean, axes)? };
    Ok((mean, (spread + epsilon)?.sqrt()?.recip()?))
}

fn layer_norm<'g>(c: &Call<'_, 'g>, centered: bool) -> Result<Vec<Var<'g>>> {
    let x = stashed(c, c.input(0)?)?;
    let scale = c.input(1)?;
    let epsilon = c.float("epsilon", 1e-5)?;
    let axis = x.axis(c.int("axis", -1)?)?;
    let dtype = if centered { c.input(0)?.dtype() } else { scale.dtype() };
    let y = (normalized(x, axis, centered, epsilon)? * scale.cast(x.dtype()))?;
    let mut results = vec![biased(y, c.optional(2)?)?.cast(dtype)?];
    if c.output_count() > 1 {
        let (mean, factor) = statistics(x, &axes_from(x, axis), centered, epsilon)?;
        let stash = c.dtype("stash_type")?.unwrap_or(DType::F32);
        if centered {
            results.push(mean.cast(stash)?);
        }
        results.push(factor.cast(stash)?);
    }
    Ok(results)
}

fn skip_layer_norm<'g>(c: &Call<'_, 'g>, centered: bool) -> Result<Vec<Var<'g>>> {
    let (shift, bias) = if centered { (c.optional(3)?, c.optional(4)?) } else { (None, c.optional(3)?) };
    let sum = (biased(c.input(0)?.widened()?, bias)? + c.input(1)?.widened())?;
    let epsilon = c.float("epsilon", 1e-12)?;
    let y = biased((normalized(sum, sum.axis(-1)?, centered, epsilon)? * c.input(2)?.cast(sum.dtype()))?, shift)?;
    let (mean, factor) = statistics(sum, &[-1], centered, epsilon)?;
    Ok(vec![rounded(c, y)?, mean.cast(DType::F32)?, factor.cast(DType::F32)?, rounded(c, sum)?])
}

/// Returns the normalised sum of the embeddings, the length of each unmasked sequence, and the sum itself. `dequantize`
/// makes floats of the values that are read from the input with a given index.
fn embed_layer_norm<'g>(
    c: &Call<'_, 'g>,
    position_ids: Option<Var<'g>>,
    dequantize: impl Fn(usize, Var<'g>) -> Result<Var<'g>>,
) -> Result<Vec<Var<'g>>> {
    c.ignore(&["mask_index_type"]);
    let tokens = c.ranked(0, 2)?;
    let dtype = dequantize(5, c.input(5)?)?.dtype();
    let dequantize = |index: usize, values: Var<'g>| dequantize(index, values)?.widened();
    let rows = |table: usize, indices| dequantize(table, c.input(table)?.gather(0, indices)?);
    let mut sum = (rows(2, tokens)? + rows(3, position_ids.map_or_else(|| c.g.iota(tokens.size(1)?), Ok)?))?;
    if let Some(segments) = c.optional(1)? {
        sum = (sum + rows(4, segments))?;
    }
    let y =
        ((sum.layer_norm(-1, c.float("epsilon", 1e-12)?)? * dequantize(5, c.input(5)?))? + dequantize(6, c.input(6)?))?;
    let lens = match c.optional(7)? {
        Some(mask) => mask.equal(1)?.cast(DType::I32)?.sum(&[1])?,
        None => c.g.full(DType::I32, [tokens.size(0)?], 0)?,
    };
    Ok(vec![y.cast(dtype)?, lens, sum.cast(dtype)?])
}

fn mean_variance_norm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    formula(c, |x| {
        // The two flags are those of the form before opset 9.
        let usual: &[i64] = if c.flag("across_channels", false)? { &[] } else { &[0, 2, 3] };
        let axes = c.ints("axes")?.unwrap_or(usual);
        let (mean, variance) = moments(x, &if axes.is_empty() { axes_from(x, 0) } else { axes.into() })?;
        let deviation = (variance.sqrt()? + c.float("epsilon", 1e-9)?)?;
        if c.flag("normalize_variance", true)? { (x - mean)? / deviation } else { x - mean }
    })
}

fn lp_norm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let axes = [c.int("axis", -1)?];
    let p = c.int("p", 2)?;
    ensure!(p == 1 || p == 2, "p must be 1 or 2, not {p}");
    formula(c, |x| {
        let total = if p == 1 { x.abs()? } else { (x * x)? }.reduce(ReduceOp::Sum, &axes)?;
        let norm = if p == 1 { total } else { total.sqrt()? };
        (!norm.equal(0)?)?.select((x / norm)?, 0)
    })
}

fn local_response_norm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let size = c.count("size", None)?;
    let alpha = c.float("alpha", 1e-4)?;
    formula(c, |x| {
        let batch = x.size(0)?;
        let channels = x.size(1)?;
        let squares = (x * x)?.reshape(shape![batch, 1, channels, Size::product(&x.shape()[2..])])?;
        let windows = [Window::new(size).padded((size - 1) / 2, size / 2), Window::new(1)];
        let sums = squares.pool(PoolOp::Sum, &windows)?.reshape(x.shape())?;
        x / ((sums * (alpha / size as f64))? + c.float("bias", 1.0)?)?.pow(c.float("beta", 0.75)?)
    })
}
