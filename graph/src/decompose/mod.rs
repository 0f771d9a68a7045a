//! Each composite in terms of simpler operations.
//!
//! A composite may have two such forms. Its *definition* is the plainest: the interpreter, gradients and exports use
//! it. Its *decomposition* is what a backend without the kernel runs, and so is made to be fast.

mod elimination;
mod indexing;
mod interpolation;
mod program;
mod recurrent;
mod selection;
mod suppression;
mod trees;
mod windows;

use crate::{
    Algorithm, BinaryOp, Builder, Op, PoolOp, Program, ReduceOp, Result, Scalar, Size, Tensor, Type, Var, View,
    WeightFormat, shape,
};
use program::ProgramExpander;

/// Builds a composite whose result is of the type `ty` from simpler operations, or a user's operator as it says. Gives
/// `None` for any other operation.
pub(crate) fn decompose<'g>(g: &'g Builder, op: &Op, inputs: &[Var<'g>], ty: &Type) -> Result<Option<Var<'g>>> {
    let result = match op {
        Op::Algorithm(_) if ty.elements() == Some(0) => g.full(ty.dtype, &ty.shape, 0)?,
        Op::Conv { windows, groups } if windows.len() > 2 => {
            windows::conv_by_planes(inputs[0], inputs[1], windows, *groups, ty.dtype)?
        }
        Op::Conv { windows, groups } => windows::conv(inputs[0], inputs[1], windows, *groups, ty.dtype)?,
        Op::Algorithm(Algorithm::Interpolate { op: PoolOp::Sum, axis }) => interpolation::formula(inputs, *axis, ty)?,
        Op::Algorithm(Algorithm::Pool { op, axis, window }) if window.size <= windows::MAX_SLICES => {
            windows::pool_by_slices(inputs[0], *op, *axis, window)?
        }
        Op::Algorithm(algorithm) => define_algorithm(algorithm, inputs, ty)?,
        Op::QuantizedMatMul { format, experts, .. } => {
            let weights = dequantized(*format, &inputs[op.weight_parts(inputs.len())])?;
            quantized_matmul(inputs[0].widened()?, weights, experts.zip(inputs.last().copied()))?
        }
        Op::Attention { has_slots: true, .. } => return Ok(None),
        Op::Pool { op, windows } => windows::separable_pool(inputs[0], *op, windows)?,
        Op::Attention { scores, safe_softmax, .. } => attention(inputs, scores, *safe_softmax, softmax)?,
        Op::Softmax => softmax(inputs[0].widened()?)?,
        Op::Norm { centered: false, epsilon } => rms_norm(inputs[0].widened()?, *epsilon)?,
        // Centring twice removes the rounding error of the first mean, which a row without variance would magnify.
        Op::Norm { centered: true, epsilon } => rms_norm(centered(centered(inputs[0].widened()?)?)?, *epsilon)?,
        Op::GroupNorm { groups, epsilon } => {
            let rows = [ty.shape[0].clone(), Size::from(*groups), Size::product(&ty.shape[1..]) / *groups];
            inputs[0].reshape(rows)?.layer_norm(-1, epsilon.to_f64())?.reshape(&ty.shape)?
        }
        Op::Formula { program, tables } => {
            let (operands, tables) = inputs.split_at(inputs.len() - tables);
            ProgramExpander::new(g, program, &ty.shape, operands, tables, None).result()?
        }
        Op::Custom(operator) => return operator.decomposed(inputs, ty),
        _ => return Ok(None),
    };
    result.cast(ty.dtype).map(Some)
}

/// Like [`decompose`], but in the plainest form, which keeps the composites that a composite is made of.
pub(crate) fn define<'g>(g: &'g Builder, op: &Op, inputs: &[Var<'g>], ty: &Type) -> Result<Option<Var<'g>>> {
    match op {
        Op::Attention { scores, safe_softmax, has_slots: false, .. } => {
            attention(inputs, scores, *safe_softmax, |x| x.softmax(-1)).map(Some)
        }
        Op::Norm { centered: true, epsilon } => {
            inputs[0].in_full_precision(|x| rms_norm(centered(x)?, *epsilon)).map(Some)
        }
        Op::Conv { windows, groups } => windows::conv(inputs[0], inputs[1], windows, *groups, ty.dtype).map(Some),
        Op::Pool { op, windows } => windows::pool(inputs[0], *op, windows).map(Some),
        Op::Algorithm(algorithm) => define_algorithm(algorithm, inputs, ty)?.cast(ty.dtype).map(Some),
        _ => decompose(g, op, inputs, ty),
    }
}

fn define_algorithm<'g>(algorithm: &Algorithm, inputs: &[Var<'g>], ty: &Type) -> Result<Var<'g>> {
    let x = inputs[0];
    match *algorithm {
        Algorithm::TopK { descending } => x.argsort(-1, descending)?.slice(-1, 0, &ty.shape[x.rank() - 1], 1),
        Algorithm::Compact => selection::compact(x, &ty.shape[0]),
        Algorithm::FirstOccurrence => selection::first_occurrence(x),
        Algorithm::NonMaxSuppression => suppression::non_max_suppression(x, inputs[1], inputs[2], &ty.shape),
        Algorithm::Determinant => elimination::determinant(x.widened()?),
        Algorithm::Inverse => elimination::inverse(x.widened()?),
        Algorithm::LogSoftmax => log_softmax(x.widened()?),
        Algorithm::Scan { op, axis } => x.transpose(axis as i64, -1)?.scan(op, -1)?.transpose(axis as i64, -1),
        Algorithm::Pool { op, axis, ref window } => windows::pool_along(x, op, axis, window),
        Algorithm::ArgMaxPool { ref windows } => windows::arg_max_pool(x, windows),
        Algorithm::GatherElements { axis } => indexing::gather_elements(x, axis, inputs[1]),
        Algorithm::Interpolate { op, axis } => interpolation::gathered(inputs, op, axis),
        Algorithm::Recurrent(cell) => recurrent::layers(cell, inputs),
        Algorithm::TreeEnsemble { combine, depth } => trees::ensemble(inputs, combine, depth, ty),
    }
}

fn softmax(x: Var<'_>) -> Result<Var<'_>> {
    let powers = (x - x.reduce(ReduceOp::Max, &[-1]))?.exp()?;
    powers / powers.reduce(ReduceOp::Sum, &[-1])
}

fn log_softmax(x: Var<'_>) -> Result<Var<'_>> {
    let shifted = (x - x.reduce(ReduceOp::Max, &[-1]))?;
    // The greatest term of the sum is 1. Leaving it out keeps the digits of the others.
    let is_greatest = shifted.equal(0)?;
    let others = (!is_greatest)?.select(shifted.exp()?, 0)?.reduce(ReduceOp::Sum, &[-1])?;
    let ties = (is_greatest.cast(x.dtype())?.reduce(ReduceOp::Sum, &[-1])? - 1)?;
    shifted - (others + ties)?.log1p()
}

fn centered(x: Var<'_>) -> Result<Var<'_>> {
    x - x.reduce(ReduceOp::Mean, &[-1])
}

fn rms_norm(x: Var<'_>, epsilon: Scalar) -> Result<Var<'_>> {
    x / ((x * x)?.reduce(ReduceOp::Mean, &[-1])? + epsilon)?.sqrt()
}

fn attention<'g>(
    inputs: &[Var<'g>],
    scores: &Program,
    safe_softmax: bool,
    softmax: fn(Var<'g>) -> Result<Var<'g>>,
) -> Result<Var<'g>> {
    // GQA: a group of query heads that share a KV head is one taller matrix.
    let grouped_matmul = |a: Var<'g>, b: Var<'g>| {
        let mut stacked = a.shape();
        let mut result = a.shape();
        let heads = a.rank() - 3;
        if a.size(-3)? != b.size(-3)? {
            stacked[heads + 1] = a.size(-3)? / b.size(-3)? * a.size(-2)?;
            stacked[heads] = b.size(-3)?;
        }
        result[heads + 2] = b.size(-1)?;
        a.view(View::Reshape, stacked)?.matmul(b)?.view(View::Reshape, result)
    };
    let raw_scores = grouped_matmul(inputs[0], inputs[1].transpose(-1, -2)?)?;
    let weights = softmax(
        ProgramExpander::new(raw_scores.builder(), scores, &raw_scores.shape(), &inputs[3..], &[], Some(raw_scores))
            .result()?,
    )?;
    let zero = weights.builder().scalar(weights.dtype(), 0)?;
    grouped_matmul(if safe_softmax { weights.is_nan()?.select(zero, weights)? } else { weights }, inputs[2])
}

/// The weights that the `parts` of a format stand for, as `[n, k]`.
fn dequantized<'g>(format: WeightFormat, parts: &[Var<'g>]) -> Result<Var<'g>> {
    let codes = parts[0];
    let g = codes.builder();
    let outputs = codes.size(0)?;
    let blocks = codes.size(1)?;
    let weights = match format {
        WeightFormat::Floats => codes,
        WeightFormat::Blocks(format) => codes.decode_blocks(format)?,
        WeightFormat::Planar { bits, .. } => {
            let per_byte = |parameter: Var<'g>| parameter.widened()?.reshape(shape![outputs, blocks, 1, 1]);
            let scales = per_byte(parts[1])?;
            let zeros =
                parts.get(2).map_or_else(|| g.scalar(scales.dtype(), 1 << (bits - 1)), |&zeros| per_byte(zeros));
            let shifts = g.constant(Tensor::vector((0..8).step_by(bits).collect::<Vec<u8>>()));
            let codes = codes.unsqueeze(3)?.binary(BinaryOp::ShiftRight, shifts)?.and((1 << bits) - 1)?;
            ((codes.cast(scales.dtype())? - zeros)? * scales)?
        }
    };
    weights.reshape(shape![outputs, &blocks * format.block()])
}

fn quantized_matmul<'g>(x: Var<'g>, weights: Var<'g>, experts: Option<(usize, Var<'g>)>) -> Result<Var<'g>> {
    let weights = weights.cast(x.dtype())?;
    let Some((count, choices)) = experts else { return x.matmul(weights.transpose(0, 1)?) };
    let matrices = weights.reshape(shape![count, weights.size(0)? / count, weights.size(1)?])?;
    matrices.gather(0, choices)?.matmul(x.unsqueeze(-1)?)?.squeeze(&[-1])
}
