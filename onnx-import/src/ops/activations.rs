//! Activation functions.

use std::f64::consts::PI;

use ferrule_graph::{DType, Result, Size, Var, shape};

use super::{Operator, biased, formula, one};
use crate::error::{ensure, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Relu", |c| c.input(0)?.relu()),
    one("LeakyRelu", |c| formula(c, |x| leaky_relu(x, c.float("alpha", 0.01)?))),
    one("PRelu", prelu),
    one("ThresholdedRelu", |c| formula(c, |x| x.greater(c.float("alpha", 1.0)?)?.select(x, 0))),
    one("Elu", |c| formula(c, |x| elu(x, c.float("alpha", 1.0)?))),
    one("Selu", |c| formula(c, |x| elu(x, c.float("alpha", 1.673_263_2)?)? * c.float("gamma", 1.050_701)?)),
    one("Celu", celu),
    one("Shrink", shrink),
    one("Sigmoid", |c| c.input(0)?.sigmoid()),
    one("HardSigmoid", |c| formula(c, |x| hard_sigmoid(x, c.float("alpha", 0.2)?, c.float("beta", 0.5)?))),
    one("HardSwish", |c| formula(c, |x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5))),
    one("Swish", |c| formula(c, |x| swish(x, c.float("alpha", 1.0)?))),
    one("Mish", |c| formula(c, |x| x * softplus(x)?.tanh())),
    one("Softplus", |c| formula(c, softplus)),
    one("Softsign", |c| formula(c, softsign)),
    one("Gelu", |c| formula(c, |x| gelu(c, x))),
    one("GeGLU", |c| formula(c, |x| gelu(c, x)? * c.input(1)?.widened())),
    one("SwiGLU", |c| formula(c, |x| swish(x, c.float("alpha", 1.0)?)? * c.input(1)?.widened())),
    one("Softmax", |c| along_rows(c, Var::softmax)),
    one("LogSoftmax", |c| along_rows(c, Var::log_softmax)),
    one("Hardmax", |c| along_rows(c, hardmax)),
    one("com.microsoft.Gelu", |c| formula(c, Var::gelu)),
    one("com.microsoft.BiasGelu", |c| formula(c, |x| biased(x, c.optional(1)?)?.gelu())),
    one("com.microsoft.FastGelu", |c| formula(c, |x| tanh_gelu(biased(x, c.optional(1)?)?))),
    one("com.microsoft.GemmFastGelu", |c| {
        formula(c, |x| tanh_gelu(biased(x.matmul(c.input(1)?.widened()?)?, c.optional(2)?)?))
    }),
    one("com.microsoft.QuickGelu", |c| formula(c, |x| swish(x, c.float("alpha", 1.702)?))),
    one("com.microsoft.BiasSplitGelu", |c| formula(c, |x| split_gelu(biased(x, c.optional(1)?)?))),
];

pub(super) fn leaky_relu(x: Var<'_>, slope: f64) -> Result<Var<'_>> {
    x.less(0)?.select((x * slope)?, x)
}

fn prelu<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let slope = c.input(1)?;
    if c.opset < 7 && Size::product(&slope.shape()) != 1 {
        return Err(unsupported!("a slope for each channel before opset 7"));
    }
    x.less(0)?.select((x * slope)?, x)
}

pub(super) fn elu(x: Var<'_>, alpha: f64) -> Result<Var<'_>> {
    x.less(0)?.select((x.expm1()? * alpha)?, x)
}

fn celu<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let alpha = c.float("alpha", 1.0)?;
    formula(c, |x| x.relu()? + ((x / alpha)?.expm1()? * alpha)?.minimum(0))
}

fn shrink<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let threshold = c.float("lambd", 0.5)?;
    let bias = c.float("bias", 0.0)?;
    formula(c, |x| {
        let x = if x.dtype().is_float() { x } else { x.cast(DType::F64)? };
        x.less(-threshold)?.select((x + bias)?, x.greater(threshold)?.select((x - bias)?, 0))
    })
}

pub(super) fn hard_sigmoid(x: Var<'_>, slope: f64, offset: f64) -> Result<Var<'_>> {
    ((x * slope)? + offset)?.clamp(0, 1)
}

fn swish(x: Var<'_>, alpha: f64) -> Result<Var<'_>> {
    if alpha == 1.0 { x.silu() } else { x * (x * alpha)?.sigmoid() }
}

pub(super) fn softplus(x: Var<'_>) -> Result<Var<'_>> {
    x.relu()? + (-x.abs()?)?.exp()?.log1p()
}

pub(super) fn softsign(x: Var<'_>) -> Result<Var<'_>> {
    x / (x.abs()? + 1)
}

fn gelu<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    if c.choice("approximate", &[("none", false), ("tanh", true)])? { tanh_gelu(x) } else { x.gelu() }
}

/// `(1 + tanh(y))/2` is `sigmoid(2y)`, which does not cancel for negative `y`.
fn tanh_gelu(x: Var<'_>) -> Result<Var<'_>> {
    let factor = 2.0 * (2.0 / PI).sqrt();
    x * (x * (((x * x)? * (0.044715 * factor))? + factor))?.sigmoid()
}

fn split_gelu(x: Var<'_>) -> Result<Var<'_>> {
    let half = x.size(-1)? / 2;
    ensure!(x.builder().assume_equal(&half * 2, x.size(-1)?), "the last axis of {} is odd", x.shape());
    x.slice(-1, 0, &half, 1)? * x.slice(-1, &half, &half, 1)?.gelu()
}

type RowFunction<'g> = fn(Var<'g>, i64) -> Result<Var<'g>>;

fn along_rows<'g>(c: &Call<'_, 'g>, function: RowFunction<'g>) -> Result<Var<'g>> {
    along_rows_since(c, c.opset, c.input(0)?, function)
}

/// Before opset 13, a row is all the axes from `axis` on.
pub(super) fn along_rows_since<'g>(
    c: &Call<'_, 'g>,
    opset: i64,
    x: Var<'g>,
    function: RowFunction<'g>,
) -> Result<Var<'g>> {
    let axis = x.axis(c.int("axis", if opset < 13 { 1 } else { -1 })?)?;
    if opset >= 13 || axis + 1 == x.rank() {
        return function(x, axis as i64);
    }
    let shape = x.shape();
    function(x.reshape(shape![Size::product(&shape[..axis]), Size::product(&shape[axis..])])?, 1)?.reshape(shape)
}

/// One term of the sum is exactly 1. Leaving it out keeps the digits of a probability near 1.
fn hardmax(x: Var<'_>, axis: i64) -> Result<Var<'_>> {
    super::slicing::positions(x, axis)?.equal(x.reduce(ferrule_graph::ReduceOp::ArgMax, &[axis]))?.cast(x.dtype())
}
