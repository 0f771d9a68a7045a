//! Operators that prepare features, and those that turn [maps](ferrule_graph::Port::keys) into tensors and back.

use ferrule_graph::{DType, ReduceOp, Result, Size, Var};

use super::{floats, list};
use crate::error::ensure;
use crate::lower::Call;
use crate::ops::{Operator, biased, one};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    one("ai.onnx.ml.ArrayFeatureExtractor", |c| {
        let x = c.input(0)?;
        let indices = c.input(1)?;
        if x.rank() == 1 { x.unsqueeze(0)? } else { x }.gather(-1, indices.reshape([Size::product(&indices.shape())])?)
    }),
    one("ai.onnx.ml.Binarizer", |c| {
        let x = c.input(0)?;
        if x.dtype().is_float() { x } else { x.cast(DType::F32)? }.greater(c.float("threshold", 0.0)?)?.cast(x.dtype())
    }),
    one("ai.onnx.ml.FeatureVectorizer", feature_vectorizer),
    one("ai.onnx.ml.Imputer", imputer),
    one("ai.onnx.ml.Normalizer", normalizer),
    one("ai.onnx.ml.Scaler", scaler),
    one("ai.onnx.ml.ZipMap", |c| {
        let keys = list(c, &["classlabels_strings", "classlabels_int64s"])?;
        let rows = super::features(c)?;
        ensure!(c.g.assume_equal(rows.size(1)?, keys.len()), "{} labels do not fit {}", keys.len(), rows.shape());
        Ok(rows)
    }),
    one("ai.onnx.ml.DictVectorizer", |c| {
        c.ignore(&["string_vocabulary", "int64_vocabulary"]);
        c.ranked(0, 1)?.unsqueeze(0)
    }),
    one("ai.onnx.ml.CastMap", |c| {
        c.ignore(&["map_form", "max_map"]);
        let types = [("TO_FLOAT", DType::F32), ("TO_STRING", DType::String), ("TO_INT64", DType::I64)];
        c.ranked(0, 1)?.unsqueeze(0)?.cast(c.choice("cast_to", &types)?)
    }),
];

/// Joins its inputs, each cut or filled with zeros to its stated width.
fn feature_vectorizer<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let widths = c.ints("inputdimensions")?.unwrap_or_default();
    ensure!(
        widths.len() == c.values().len(),
        "it has {} inputdimensions for {} inputs",
        widths.len(),
        c.values().len()
    );
    let mut parts = Vec::new();
    for (x, &width) in c.inputs()?.into_iter().zip(widths) {
        let rows = if x.rank() == 1 { x.unsqueeze(0) } else { x.flatten(1, -1) }?.cast(DType::F32)?;
        let len = rows.size(1)?.min(width);
        parts.push(rows.slice(1, 0, &len, 1)?.pad(&[(Size::ZERO, Size::ZERO), (Size::ZERO, -len + width)], 0)?);
    }
    c.g.concat(&parts, 1)
}

fn imputer<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let float = c.float("replaced_value_float", 0.0)?;
    let integer = c.int("replaced_value_int64", 0)?;
    let is_missing = match x.dtype().is_float() {
        true if float.is_nan() => x.is_nan(),
        true => x.equal(float),
        false => x.equal(integer),
    };
    let values = c.g.constant(list(c, &["imputed_value_floats", "imputed_value_int64s"])?);
    is_missing?.select(values.cast(x.dtype())?, x)
}

/// A row whose norm is zero stays as it is.
fn normalizer<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?.cast(DType::F32)?;
    let norm = match c.choice("norm", &[("MAX", 0), ("L1", 1), ("L2", 2)])? {
        0 => x.reduce(ReduceOp::Max, &[-1]),
        1 => x.abs()?.reduce(ReduceOp::Sum, &[-1]),
        _ => (x * x)?.reduce(ReduceOp::Sum, &[-1])?.sqrt(),
    }?;
    norm.equal(0)?.select(x, x / norm)
}

fn scaler<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let x = if x.dtype() == DType::F64 { x } else { x.cast(DType::F32)? };
    let centered = biased(x, floats(c, "offset")?.map(|offset| -offset).transpose()?)?;
    floats(c, "scale")?.map_or(Ok(centered), |scale| centered * scale.cast(x.dtype()))?.cast(DType::F32)
}
