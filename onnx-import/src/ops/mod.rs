//! The operators. Each is one function and one row in the table of its family.

use ferrule_graph::Result;

use crate::lower::{Call, Value};

pub(crate) const NEWEST_OPSET: i64 = 29;

pub(crate) struct Operator;

impl Operator {
    pub(crate) fn lower<'g>(&self, _: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
        Ok(Vec::new())
    }
}

pub(crate) fn find(_: &str) -> Option<&'static Operator> {
    None
}
