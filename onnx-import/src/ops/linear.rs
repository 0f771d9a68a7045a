//! Matrix products.

use ferrule_graph::{DType, Result, Var};

use super::{Operator, one};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", |c| c.input(0)?.matmul(c.input(1)?)),
    one("Gemm", gemm),
    one("com.microsoft.FusedGemm", |c| super::windows::fused_activation(c, gemm(c)?)),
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

fn transposed_if<'g>(c: &Call<'_, 'g>, flag: &str, x: Var<'g>) -> Result<Var<'g>> {
    if c.flag(flag, false)? && x.rank() > 1 { x.transpose(-1, -2) } else { Ok(x) }
}

fn gemm<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    c.ignore(&["broadcast"]);
    let (a, b) = (transposed_if(c, "transA", c.ranked(0, 2)?)?, transposed_if(c, "transB", c.ranked(1, 2)?)?);
    let (product, beta) = (scaled(a.matmul(b)?, c.float("alpha", 1.0)?)?, c.float("beta", 1.0)?);
    match c.optional(2)? {
        Some(bias) if beta != 0.0 => (product + scaled(bias, beta))?.broadcast_to(product.shape()),
        _ => Ok(product),
    }
}

fn fused_matmul<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let operand = |index: usize, batch_flag: &str, flag: &str| {
        let mut x = c.input(index)?;
        if c.flag(batch_flag, false)? && x.rank() > 2 {
            let last = x.rank() - 1;
            x = x.permute(&(1..last).chain([0, last]).collect::<Vec<_>>())?;
        }
        transposed_if(c, flag, x)
    };
    let product = operand(0, "transBatchA", "transA")?.matmul(operand(1, "transBatchB", "transB")?)?;
    scaled(product, c.float("alpha", 1.0)?)
}
