//! Operators that look values up among constant keys.

use ferrule_graph::{DType, Result, Scalar, Tensor, Text, Var};

use super::{list, optional_list};
use crate::error::ensure;
use crate::lower::Call;
use crate::ops::{Operator, one};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    one("ai.onnx.ml.LabelEncoder", label_encoder),
    one("ai.onnx.ml.CategoryMapper", |c| either_way(c, list(c, &["cats_strings"])?, list(c, &["cats_int64s"])?)),
    one("ai.onnx.ml.OneHotEncoder", one_hot_encoder),
];

/// For each element of `x`, the position of the last of `keys` that equals it, or else −1. One NaN equals another.
pub(in crate::ops) fn find<'g>(keys: &Tensor, x: Var<'g>) -> Result<Var<'g>> {
    let g = x.builder();
    let is_text = keys.dtype() == DType::String;
    ensure!(is_text == (x.dtype() == DType::String), "it cannot look {} up among {}", x.dtype(), keys.dtype());
    let is_nan = |&index: &usize| keys.dtype().is_float() && keys.at(index).to_f64().is_nan();
    let compare = |&a: &usize, &b: &usize| match (is_text, keys.dtype().is_float()) {
        (true, _) => keys.string_at(a).cmp(keys.string_at(b)),
        (_, true) => (keys.at(a).to_f64() + 0.0).total_cmp(&(keys.at(b).to_f64() + 0.0)),
        _ => keys.at(a).to_i64().cmp(&keys.at(b).to_i64()),
    };
    let mut order: Vec<usize> = (0..keys.len()).rev().filter(|index| !is_nan(index)).collect();
    order.sort_by(compare);
    order.dedup_by(|a, b| compare(a, b).is_eq());
    // A miss is −1, and so takes the last.
    let positions = g.constant(Tensor::vector(order.iter().map(|&index| index as i64).chain([-1]).collect()));
    if is_text {
        let sorted = Tensor::from_strings([order.len()], order.iter().map(|&index| keys.string_at(index)))?;
        return positions.gather(0, x.text(Text::Find, Some(g.constant(sorted)))?);
    }
    let x = if keys.dtype().is_float() && x.dtype().is_float() { x.widened() } else { x.cast(keys.dtype()) }?;
    let mut found = g.full(DType::I64, x.shape(), -1)?;
    if !order.is_empty() {
        let sorted = g.constant(Tensor::from_fn(x.dtype(), [order.len()], |i| keys.at(order[i]))?);
        let places = sorted.search_sorted(x)?;
        found = g.formula_over(x.shape(), |f| {
            let place = f.each(places);
            f.table(sorted).at(place).equal(f.each(x)).select(f.table(positions).at(place), -1)
        })?;
    }
    match (0..keys.len()).rfind(is_nan) {
        Some(position) => x.is_nan()?.select(g.size(position)?, found),
        None => Ok(found),
    }
}

/// The value of each element's key, or else the node's default for the values' type.
fn look_up<'g>(c: &Call<'_, 'g>, keys: &Tensor, values: Tensor) -> Result<Var<'g>> {
    ensure!(keys.len() == values.len(), "it has {} keys and {} values", keys.len(), values.len());
    let text = Tensor::from_strings([1], [c.optional_text("default_string")?.unwrap_or("_Unused")])?;
    let float = Scalar::Float(c.float("default_float", -0.0)?);
    let integer = Scalar::Int(c.int("default_int64", -1)?);
    let default = match optional_list(c, &["default_tensor"])? {
        Some(given) => given.cast(values.dtype())?,
        None if values.dtype() == DType::String => text,
        None => Tensor::from_fn(values.dtype(), [1], |_| if values.dtype().is_float() { float } else { integer })?,
    };
    c.g.constant(Tensor::concat(&[values, default], 0)?).gather(0, find(keys, c.input(0)?)?)
}

/// Turns strings into integers, and integers into strings.
fn either_way<'g>(c: &Call<'_, 'g>, strings: Tensor, integers: Tensor) -> Result<Var<'g>> {
    if c.input(0)?.dtype() == DType::String { look_up(c, &strings, integers) } else { look_up(c, &integers, strings) }
}

fn label_encoder<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    if let Some(classes) = optional_list(c, &["classes_strings"])? {
        let numbers = Tensor::vector((0..classes.len() as i64).collect());
        return either_way(c, classes, numbers);
    }
    let keys = list(c, &["keys_tensor", "keys_strings", "keys_int64s", "keys_floats"])?;
    look_up(c, &keys, list(c, &["values_tensor", "values_strings", "values_int64s", "values_floats"])?)
}

fn one_hot_encoder<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let categories = list(c, &["cats_strings", "cats_int64s"])?;
    let mut found = find(&categories, c.input(0)?)?;
    if !c.flag("zeros", true)? {
        found = found.asserting_not(found.less(0)?, "a value is none of the known categories")?;
    }
    found.unsqueeze(-1)?.equal(c.g.iota(categories.len()))?.cast(DType::F32)
}
