//! MatMul, Gemm, Einsum, their fused forms, distances, determinants and inverses.

use ferrule_graph::{DType, Result, Var};

use super::quantized::quantized_matmul;
use super::{Operator, biased, formula, one, rounded};
use crate::error::{ensure, invalid};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", matmul),
    one("Gemm", |c| rounded(c, gemm(c)?)),
    one("Einsum", einsum),
    one("GroupedMatMul", grouped_matmul),
    one("Det", |c| formula(c, Var::determinant)),
    one("com.microsoft.Inverse", |c| formula(c, Var::inverse)),
    one("com.microsoft.CDist", |c| formula(c, |x| distances(c, x))),
    one("com.microsoft.FusedGemm", |c| rounded(c, super::conv_pool::fused_activation(c, gemm(c)?)?)),
    one("com.microsoft.FusedMatMul", fused_matmul),
    one("com.microsoft.TransposeMatMul", fused_matmul),
];

fn scaled(x: Var<'_>, factor: f64) -> Result<Var<'_>> {
    match factor {
        1.0 => Ok(x),
        _ if x.dtype().is_float() || factor.fract() == 0.0 => x * factor,
        _ => (x.cast(DType::F64)? * factor)?.cast(x.dtype()),
    }
}

pub(super) fn transposed_if<'g>(c: &Call<'_, 'g>, flag: &str, x: Var<'g>) -> Result<Var<'g>> {
    if c.flag(flag, false)? && x.rank() > 1 { x.transpose(-1, -2) } else { Ok(x) }
}

/// The matmul of the first two inputs in int8, if both are quantised. Either may be transposed first.
fn int8_matmul<'g>(c: &Call<'_, 'g>, transposes: [bool; 2]) -> Result<Option<Var<'g>>> {
    let (Some(a), Some(b)) = (c.quantized(0), c.quantized(1)) else { return Ok(None) };
    let order = |index: usize, rank: usize| {
        let mut order: Vec<usize> = (0..rank).collect();
        order[rank.saturating_sub(if transposes[index] { 2 } else { 0 })..].reverse();
        order
    };
    quantized_matmul([a, b], [&order(0, a.codes.rank()), &order(1, b.codes.rank())])
}

fn matmul<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    match int8_matmul(c, [false; 2])? {
        Some(product) => rounded(c, product),
        None => c.input(0)?.matmul(c.input(1)?),
    }
}

/// Gives at least `F32`.
fn gemm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    c.ignore(&["broadcast"]);
    let operand = |index: usize, flag: &str| transposed_if(c, flag, c.input(index)?.widened()?);
    let product = match int8_matmul(c, [c.flag("transA", false)?, c.flag("transB", false)?])? {
        Some(product) => product,
        None => operand(0, "transA")?.matmul(operand(1, "transB")?)?,
    };
    ensure!(
        c.opset >= 29 || product.rank() == 2,
        "it needs matrices, and gives {}",
        c.g.display_shape(&product.shape())
    );
    let product = scaled(product, c.float("alpha", 1.0)?)?;
    let beta = c.float("beta", 1.0)?;
    match c.optional(2)? {
        Some(bias) if beta != 0.0 => (product + scaled(bias.widened()?, beta))?.broadcast_to(product.shape()),
        _ => Ok(product),
    }
}

fn fused_matmul<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let operand = |index: usize, batch_flag: &str, flag: &str| {
        let mut x = c.input(index)?.widened()?;
        if c.flag(batch_flag, false)? && x.rank() > 2 {
            let last = x.rank() - 1;
            x = x.permute(&(1..last).chain([0, last]).collect::<Vec<_>>())?;
        }
        transposed_if(c, flag, x)
    };
    let product = operand(0, "transBatchA", "transA")?.matmul(operand(1, "transBatchB", "transB")?)?;
    rounded(c, scaled(product, c.float("alpha", 1.0)?)?)
}

fn einsum<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let equation = c.optional_text("equation")?.ok_or_else(|| invalid!("the attribute \"equation\" is missing"))?;
    c.g.einsum(equation, &c.inputs()?)
}

fn grouped_matmul<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let rows = c.ranked(0, 2)?.unsqueeze(1)?.unsqueeze(1)?;
    let groups = c.ranked(2, 2)?;
    let weights = transposed_if(c, "transB", c.ranked(1, 3)?.gather(0, groups)?)?;
    let bias = c.optional(3)?.map(|bias| bias.gather(0, groups)).transpose()?;
    rounded(c, biased(rows.widened()?.matmul(weights.widened()?)?.squeeze(&[2])?, bias)?)
}

/// The distance of each row of `x` from each row of the second input.
fn distances<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let squares = squared_distances(x, c.ranked(1, 2)?.widened()?)?;
    if c.choice("metric", &[("sqeuclidean", false), ("euclidean", true)])? { squares.sqrt() } else { Ok(squares) }
}

/// `|a|² − 2·a·b + |b|²` for each pair of rows, as a matmul. Both are centred on `b` first, so that little cancels.
pub(super) fn squared_distances<'g>(a: Var<'g>, b: Var<'g>) -> Result<Var<'g>> {
    let center = b.mean(&[0])?;
    let a = (a - center)?;
    let b = (b - center)?;
    let products = a.matmul((b * -2.0)?.transpose(0, 1)?)?;
    ((products + (a * a)?.sum(&[-1])?.unsqueeze(-1))? + (b * b)?.sum(&[1]))?.relu()
}
