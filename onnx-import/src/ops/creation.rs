//! Operators that make tensors from attributes and sizes.

use ferrule_graph::{DType, Result, Scalar, Size, Tensor, Var, limits};

use super::sizes::is_at_most;
use super::slicing::positions;
use super::{Operator, one, values};
use crate::error::{ensure, invalid};
use crate::lower::{Call, Value};

pub(super) const OPERATORS: &[Operator] = &[
    values("Constant", constant),
    one("ConstantOfShape", constant_of_shape),
    one("Range", range),
    one("EyeLike", eye_like),
    one("Trilu", trilu),
    one("com.microsoft.Trilu", trilu),
    one("OneHot", one_hot),
];

fn constant<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    if let Some(stored) = c.tensor("value")?.or(c.tensor("sparse_value")?) {
        return Ok(vec![c.constant(stored)?]);
    }
    let forms = [
        c.optional_int("value_int")?.map(Tensor::scalar),
        c.optional_float("value_float")?.map(|value| Tensor::scalar(value as f32)),
        c.ints("value_ints")?.map(|all| Tensor::from_fn(DType::I64, [all.len()], |i| all[i])).transpose()?,
        c.floats("value_floats")?.map(|all| Tensor::from_fn(DType::F32, [all.len()], |i| all[i])).transpose()?,
        c.optional_text("value_string")?.map(|text| Tensor::from_strings([0usize; 0], [text])).transpose()?,
        c.texts("value_strings")?.map(|all| Tensor::from_strings([all.len()], all)).transpose()?,
    ];
    let tensor = forms.into_iter().flatten().next();
    Ok(vec![c.g.constant(tensor.ok_or_else(|| invalid!("it has no value"))?).into()])
}

/// Such a tensor takes no memory itself, so without this the error would name whichever node reads it.
fn check_filling(shape: &[Size]) -> Result<()> {
    if Size::product(shape).known().is_some_and(|elements| elements > limits::MAX_FILLED_ELEMENTS) {
        return Err(limits::exceeded(format_args!("the shape {shape:?}"), limits::MAX_FILLED_ELEMENTS, "elements"));
    }
    Ok(())
}

fn constant_of_shape<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let value = c.tensor("value")?.map_or(Ok(Tensor::scalar(0f32)), |stored| stored.tensor())?;
    ensure!(value.len() == 1, "the value must have one element, not {}", value.len());
    let shape = c.sizes(0)?;
    check_filling(&shape)?;
    c.g.full(value.dtype(), shape, value.at(0))
}

fn range<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let start = c.scalar(0)?;
    let step = c.scalar(2)?;
    let len = range_length(c, start.dtype())?;
    check_filling(std::slice::from_ref(&len))?;
    let stash = c.dtype("stash_type")?.unwrap_or(DType::F32);
    let wide = if start.dtype().is_half() { stash } else { start.dtype() };
    ((c.g.iota(len)?.cast(wide)? * step.cast(wide))? + start.cast(wide))?.cast(start.dtype())
}

fn range_length(c: &Call<'_, '_>, dtype: DType) -> Result<Size> {
    let is_whole = |index| c.value(index).ok().and_then(Value::as_sizes).is_some_and(|sizes| sizes.denominator == 1);
    if !(0..3).all(is_whole) {
        let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
        let distance = (c.scalar(1)?.cast(wide)? - c.scalar(0)?.cast(wide))?;
        let step = c.scalar(2)?.cast(wide)?;
        ensure!(!step.is_constant() || step.fix_value()?.at(0).to_bool(), "a range's step cannot be 0");
        let steps =
            if dtype.is_float() { (distance / step)?.ceil() } else { ((distance + step)? - step.sign())? / step };
        return steps?.relu()?.cast(DType::I64)?.to_size();
    }
    let distance = c.size(1)? - c.size(0)?;
    let step = c.size(2)?;
    ensure!(c.g.assume_unequal(&step, 0), "a range's step cannot be 0");
    let len = distance.div_ceil(step);
    Ok(if is_at_most(c.g, 0, &len) { len } else { Size::ZERO })
}

/// How far each element of the last two axes lies above the diagonal.
fn diagonals(x: Var<'_>) -> Result<Var<'_>> {
    positions(x, -1)? - positions(x, -2)
}

fn eye_like<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.ranked(0, 2)?;
    diagonals(x)?.equal(c.int("k", 0)?)?.cast(c.dtype("dtype")?.unwrap_or(x.dtype()))
}

fn trilu<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let diagonals = diagonals(x)?;
    let k = if c.has(1) { c.scalar(1)? } else { c.g.size(0)? };
    let kept = if c.flag("upper", true)? { diagonals.greater_or_equal(k) } else { diagonals.less_or_equal(k) };
    kept?.select(x, Scalar::Int(0))
}

fn one_hot<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let depth = c.size(1)?;
    let values = c.ranked(2, 1)?;
    let axis = c.int("axis", -1)?;
    if !c.g.assume_equal(values.size(0)?, 2) {
        return Err(invalid!("the values must be a pair, not of shape {}", values.shape()));
    }
    let indices = c.input(0)?.cast(DType::I64)?.unsqueeze(axis)?;
    let indices = if c.opset < 11 { indices } else { indices.less(0)?.select((indices + depth.clone())?, indices)? };
    let mut shape = indices.shape();
    shape[indices.axis(axis)?] = depth;
    let is_hot = positions(indices.broadcast_to(shape)?, axis)?.equal(indices)?;
    is_hot.select(values.slice(0, 1, 1, 1)?, values.slice(0, 0, 1, 1))
}
