//! Operators that reduce, scan or sort along axes.

use ferrule_graph::{BinaryOp, DType, ReduceOp, Result, Size, Var, limits};

use super::sizes::{self, Tracking::Whole};
use super::{Operator, axes_from, formula, many, one};
use crate::error::invalid;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("ReduceSum", |c| reduce(c, sum)).tracking(Whole(|c, x| sizes::reduce(c, x, |a, b| a + b))),
    one("ReduceProd", |c| reduce(c, |x, axes| x.reduce(ReduceOp::Product, axes)))
        .tracking(Whole(|c, x| sizes::reduce(c, x, |a, b| a * b))),
    one("ReduceMin", |c| reduce(c, |x, axes| x.reduce(ReduceOp::Min, axes)))
        .tracking(Whole(|c, x| sizes::reduce(c, x, |a, b| a.min(b)))),
    one("ReduceMax", |c| reduce(c, |x, axes| x.reduce(ReduceOp::Max, axes)))
        .tracking(Whole(|c, x| sizes::reduce(c, x, |a, b| a.max(b)))),
    one("ReduceMean", |c| reduce(c, mean)),
    one("ReduceL1", |c| reduce(c, |x, axes| sum(x.abs()?, axes))),
    one("ReduceL2", |c| reduce(c, |x, axes| in_floats(x, |x| sum((x * x)?, axes)?.sqrt()))),
    one("ReduceSumSquare", |c| reduce(c, |x, axes| x.widened().and_then(|x| sum((x * x)?, axes)))),
    one("ReduceLogSum", |c| reduce(c, |x, axes| in_floats(x, |x| sum(x, axes)?.log()))),
    one("ReduceLogSumExp", |c| reduce(c, |x, axes| in_floats(x, |x| log_sum_exp(x, axes)))),
    one("ArgMin", |c| arg_extreme(c, ReduceOp::ArgMin)),
    one("ArgMax", |c| arg_extreme(c, ReduceOp::ArgMax)),
    one("CumSum", |c| cumulative(c, BinaryOp::Add, 0)),
    one("CumProd", |c| cumulative(c, BinaryOp::Mul, 1)),
    one("LogCumSumExp", |c| formula(c, |x| log_cum_sum_exp(c, x))),
    many("TopK", top_k),
];

fn reduce<'g>(c: &Call<'_, 'g>, reduction: fn(Var<'g>, &[i64]) -> Result<Var<'g>>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let mut axes = c.axes(1)?.unwrap_or_default();
    if !c.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes = axes_from(x, 0);
    }
    let reduced = reduction(x, &axes)?.cast(x.dtype())?;
    if c.flag("keepdims", true)? { Ok(reduced) } else { reduced.squeeze(&axes) }
}

fn in_floats<'g>(x: Var<'g>, steps: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    steps(if x.dtype().is_float() { x.widened()? } else { x.cast(DType::F64)? })
}

fn sum<'g>(x: Var<'g>, axes: &[i64]) -> Result<Var<'g>> {
    x.reduce(ReduceOp::Sum, axes)
}

fn mean<'g>(x: Var<'g>, axes: &[i64]) -> Result<Var<'g>> {
    if x.dtype().is_float() {
        return x.reduce(ReduceOp::Mean, axes);
    }
    let sizes = axes.iter().map(|&axis| x.size(axis)).collect::<Result<Vec<_>>>()?;
    sum(x.cast(if x.dtype().is_signed() { DType::I64 } else { DType::U64 })?, axes)? / Size::product(&sizes).max(1)
}

/// `x` where it is finite, and else 0: a shift that turns no infinity into NaN.
fn finite_or_zero(x: Var<'_>) -> Result<Var<'_>> {
    x.abs()?.less(f64::INFINITY)?.select(x, 0)
}

fn log_sum_exp<'g>(x: Var<'g>, axes: &[i64]) -> Result<Var<'g>> {
    let shift = finite_or_zero(x.reduce(ReduceOp::Max, axes)?)?;
    sum((x - shift)?.exp()?, axes)?.log()? + shift
}

fn arg_extreme<'g>(c: &Call<'_, 'g>, op: ReduceOp) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let axis = c.int("axis", 0)?;
    let index = if c.flag("select_last_index", false)? {
        (c.g.size(x.size(axis)? - 1)? - x.flip(axis)?.reduce(op, &[axis]))?
    } else {
        x.reduce(op, &[axis])?
    };
    if c.flag("keepdims", true)? { Ok(index) } else { index.squeeze(&[axis]) }
}

/// `x` moved `by` places along `axis`, with `filling` behind it.
fn shifted(x: Var<'_>, axis: i64, by: i64, filling: f64) -> Result<Var<'_>> {
    let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
    padding[x.axis(axis)?].0 = by.into();
    x.pad(&padding, filling)?.slice(axis, 0, x.size(axis)?, 1)
}

fn cumulative<'g>(c: &Call<'_, 'g>, op: BinaryOp, identity: i32) -> Result<Var<'g>> {
    let axis = c.fixed_int(1)?;
    let reverse = c.flag("reverse", false)?;
    let oriented = |x: Var<'g>| if reverse { x.flip(axis) } else { Ok(x) };
    let x = oriented(c.input(0)?)?;
    oriented(if c.flag("exclusive", false)? { shifted(x, axis, 1, identity.into())? } else { x }.scan(op, axis)?)
}

/// Doubles the span of each sum at every step, since no one shift is safe for all the prefixes.
fn log_cum_sum_exp<'g>(c: &Call<'_, 'g>, mut x: Var<'g>) -> Result<Var<'g>> {
    let axis = c.int("axis", 0)?;
    let mut span = 1;
    let len = x.size(axis)?;
    while span < limits::MAX_ELEMENTS && !sizes::is_at_most(c.g, &len, span) {
        let earlier = shifted(x, axis, span, f64::NEG_INFINITY)?;
        let greater = x.maximum(earlier)?;
        x = (greater + (x.minimum(earlier)? - finite_or_zero(greater))?.minimum(0)?.exp()?.log1p())?;
        span *= 2;
    }
    Ok(x)
}

fn top_k<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    c.ignore(&["sorted"]);
    let k = match c.optional_int("k")? {
        Some(k) => k.into(),
        None if c.has(1) => c.size(1)?,
        None => return Err(invalid!("k is missing")),
    };
    let (values, indices) = c.input(0)?.top_k(c.int("axis", -1)?, k, c.flag("largest", true)?)?;
    Ok(vec![values, indices])
}
