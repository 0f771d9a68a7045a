//! Random numbers, which are new in each call and in each iteration of a loop.

use std::f64::consts::TAU;

use ferrule_graph::{BinaryOp, DType, ReduceOp, Result, Size, Var, shape};

use super::{Operator, many, one};
use crate::error::{ensure, invalid};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("RandomUniform", |c| shaped(c, uniform)),
    one("RandomUniformLike", |c| like(c, uniform)),
    one("RandomNormal", |c| shaped(c, normal)),
    one("RandomNormalLike", |c| like(c, normal)),
    one("Bernoulli", |c| like(c, |c, shape| unit(c, shape)?.less(c.input(0)?.cast(DType::F32)))),
    one("Multinomial", multinomial),
    many("Dropout", dropout),
];

type Distribution = for<'g> fn(&Call<'_, 'g>, &[Size]) -> Result<Var<'g>>;

/// Whether a node of this operator and with these inputs may draw.
pub(crate) fn is_random_op(operator: &str, inputs: &[String]) -> bool {
    match operator {
        "Dropout" => inputs.get(2).is_some_and(|training_mode| !training_mode.is_empty()),
        _ => OPERATORS.iter().any(|own| own.name == operator),
    }
}

/// `F32` numbers that are uniform strictly between 0 and 1.
fn unit<'g>(c: &Call<'_, 'g>, shape: &[Size]) -> Result<Var<'g>> {
    c.draw_uniform(shape, c.optional_float("seed")?.map(|seed| (seed as f32).to_bits()))
}

fn uniform<'g>(c: &Call<'_, 'g>, shape: &[Size]) -> Result<Var<'g>> {
    let low = c.float("low", 0.0)?;
    (unit(c, shape)? * (c.float("high", 1.0)? - low))? + low
}

/// The Box–Muller transform.
fn normal<'g>(c: &Call<'_, 'g>, shape: &[Size]) -> Result<Var<'g>> {
    let radius = (unit(c, shape)?.log()? * -2)?.sqrt()?;
    let angle = (unit(c, shape)? * TAU)?;
    ((radius * angle.cos())? * c.float("scale", 1.0)?)? + c.float("mean", 0.0)?
}

fn shaped<'g>(c: &Call<'_, 'g>, distribution: Distribution) -> Result<Var<'g>> {
    let shape = c.ints("shape")?.ok_or_else(|| invalid!("the attribute \"shape\" is missing"))?;
    ensure!(shape.iter().all(|&size| size >= 0), "a size in {shape:?} is negative");
    distribution(c, &shape.iter().map(Size::from).collect::<Vec<_>>())?.cast(c.dtype("dtype")?.unwrap_or(DType::F32))
}

fn like<'g>(c: &Call<'_, 'g>, distribution: Distribution) -> Result<Var<'g>> {
    let x = c.input(0)?;
    distribution(c, &x.shape())?.cast(c.dtype("dtype")?.unwrap_or(x.dtype()))
}

/// Inverse transform sampling: a binary search of the cumulative weights.
fn multinomial<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let logits = c.ranked(0, 2)?.cast(DType::F32)?;
    let weights = (logits - logits.reduce(ReduceOp::Max, &[1]))?.exp()?;
    // However the sums are rounded, they never fall, and do not rise at a class that cannot be drawn.
    let sums = weights.greater(0)?.select(weights.scan(BinaryOp::Add, 1)?, 0)?.scan(BinaryOp::Max, 1)?;
    let shares = unit(c, &shape![logits.size(0)?, c.count("sample_size", Some(1))?])?;
    let classes = sums.search_sorted((shares * sums.slice(1, sums.size(1)? - 1, 1, 1))?)?;
    classes.cast(c.dtype("dtype")?.unwrap_or(DType::I32))
}

fn dropout<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    c.ignore(&["ratio", "is_test"]);
    let x = c.input(0)?;
    let seed = c.optional_int("seed")?.map(|seed| seed as u32);
    if !c.has(2) || c.fixed_int(2)? == 0 {
        return Ok(vec![x, c.g.full(if c.opset < 10 { x.dtype() } else { DType::Bool }, x.shape(), 1)?]);
    }
    let ratio = if c.has(1) { c.scalar(1)? } else { c.g.scalar(DType::F32, 0.5)? };
    let is_kept = c.draw_uniform(&x.shape(), seed)?.greater_or_equal(ratio.cast(DType::F32))?;
    let wide = x.widened()?;
    Ok(vec![is_kept.select((wide / (1.0 - ratio.cast(wide.dtype())?))?, 0)?.cast(x.dtype())?, is_kept])
}
