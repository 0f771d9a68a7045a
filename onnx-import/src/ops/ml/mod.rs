//! The domain `ai.onnx.ml`: classical models, as scikit-learn, XGBoost and LightGBM export them.

pub(super) mod encoders;
mod forest;
pub(super) mod linear;
pub(super) mod preprocessing;
mod scores;
pub(super) mod trees;

use ferrule_graph::{DType, Result, Tensor, Var};

use crate::error::{ensure, invalid};
use crate::lower::Call;

/// The first of these attributes that is a list or a tensor with any element.
fn optional_list(c: &Call<'_, '_>, names: &[&str]) -> Result<Option<Tensor>> {
    let mut found = None;
    for name in names {
        found = found.or(c.vector(name)?.filter(|list| !list.is_empty()));
    }
    Ok(found)
}

pub(super) fn list(c: &Call<'_, '_>, names: &[&str]) -> Result<Tensor> {
    optional_list(c, names)?.ok_or_else(|| invalid!("it needs one of the attributes {names:?}"))
}

/// A list of floats as a constant, unless it is empty.
pub(super) fn floats<'g>(c: &Call<'_, 'g>, name: &str) -> Result<Option<Var<'g>>> {
    optional_list(c, &[name])?.map(|list| c.g.constant(list).cast(DType::F32)).transpose()
}

/// The first input as `[rows, features]` of floats. A vector is one row.
fn features<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    ensure!(matches!(x.rank(), 1 | 2), "it needs rows of features, not {}", c.g.display_shape(&x.shape()));
    let rows = if x.rank() == 1 { x.unsqueeze(0)? } else { x };
    if x.dtype() == DType::F64 { Ok(rows) } else { rows.cast(DType::F32) }
}
