//! Matmuls, reductions and attention.

use std::f64::consts::PI;

use burn_backend::ops::AttentionModuleOptions;
use ferrule_api::graph::{DType, Error, ReduceOp, Result, Size, Var};

use super::len;

/// Burn gives a weight as many axes as its input. The passes that pack weights expect a plain matrix, so drop the extra
/// axes.
pub(crate) fn matmul<'g>(a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    let shape = b.shape();
    let (batch, matrix) = shape.split_at(b.rank().saturating_sub(2));
    let is_shared = a.rank() >= b.rank() && batch.iter().all(|size| *size == 1);
    a.matmul(if is_shared { b.reshape(matrix)? } else { b })
}

pub(crate) fn add_bias<'g>(x: Var<'g>, bias: Option<Var<'g>>) -> Result<Var<'g>> {
    bias.map_or(Ok(x), |bias| x + bias)
}

/// Merges all axes but the last.
pub(crate) fn as_matrix(x: Var<'_>) -> Result<Var<'_>> {
    x.reshape([Size::product(&x.shape()[..x.axis(-1)?]), x.size(-1)?])
}

pub(crate) fn reduce_all(x: Var<'_>, op: ReduceOp) -> Result<Var<'_>> {
    x.reduce(op, &(0..x.rank() as i64).collect::<Vec<_>>())?.reshape([1])
}

/// The sum is taken in 64 bits, so that it does not overflow a narrow type.
pub(crate) fn integer_mean(x: Var<'_>, axis: i64) -> Result<Var<'_>> {
    let wide = x.cast(if x.dtype().is_unsigned() { DType::U64 } else { DType::I64 })?;
    (wide.reduce(ReduceOp::Sum, &[axis])? / x.size(axis)?)?.cast(x.dtype())
}

pub(crate) fn atan2<'g>(y: Var<'g>, x: Var<'g>) -> Result<Var<'g>> {
    let is_sign_negative = |value: Var<'g>| value.less(0)?.or(value.recip()?.less(0));
    y.in_full_precision(|y| {
        let x = x.widened()?;
        // Two zeros or two infinities have no quotient.
        let angle = y.abs()?.equal(x.abs())?.select((y.sign()? * x.sign())?, y / x)?.atan()?;
        is_sign_negative(x)?.select(is_sign_negative(y)?.select((angle - PI)?, angle + PI)?, angle)
    })
}

pub(crate) fn cross<'g>(a: Var<'g>, b: Var<'g>, axis: i64) -> Result<Var<'g>> {
    let term = |i: usize, j: usize| a.slice(axis, i % 3, 1, 1)? * b.slice(axis, j % 3, 1, 1);
    let parts = (0..3).map(|i| term(i + 1, i + 2)? - term(i + 2, i + 1));
    a.builder().concat(&parts.collect::<Result<Vec<_>>>()?, axis)
}

/// `mask` is true for the keys that a query must not see. A query that sees none gives zeros.
pub(crate) fn attention<'g>(
    [queries, keys, values]: [Var<'g>; 3],
    mask: Option<Var<'g>>,
    bias: Option<Var<'g>>,
    options: AttentionModuleOptions,
) -> Result<Var<'g>> {
    let g = queries.builder();
    let head_dim = len(queries, -1)? as f64;
    let scale = options.scale.unwrap_or(head_dim.sqrt().recip());
    let mut scores = (queries.grouped_matmul(keys.transpose(-1, -2)?)? * scale)?;
    match options.softcap {
        Some(cap) if cap > 0.0 => scores = ((scores / cap)?.tanh()? * cap)?,
        Some(cap) => return Err(Error::Invalid(format!("softcap must be positive, not {cap}"))),
        None => {}
    }
    let mut masks = Vec::new();
    if let Some(mask) = mask {
        masks.push(mask);
    }
    if options.is_causal {
        // The queries are aligned with the last keys.
        let query_len = queries.size(-2)?;
        let key_len = keys.size(-2)?;
        let query_positions = (g.iota(&query_len)?.unsqueeze(1)? + (&key_len - &query_len))?;
        masks.push(query_positions.less(g.iota(&key_len))?);
    }
    for mask in &masks {
        scores = mask.select(g.scalar(scores.dtype(), f64::NEG_INFINITY)?, scores)?;
    }
    let mut weights = add_bias(scores, bias)?.softmax(-1)?;
    if !masks.is_empty() || bias.is_some() {
        weights = weights.is_nan()?.select(g.scalar(weights.dtype(), 0)?, weights)?;
    }
    weights.grouped_matmul(values)
}
