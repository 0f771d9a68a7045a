//! Transformations of whole graphs. Each makes a new graph with the same inputs and outputs.

mod legalize;
mod norms;
mod pattern;
mod rewrite;
mod storage;

pub use legalize::legalize;
pub use rewrite::extract;
pub use storage::lower_storage_types;
pub(crate) use storage::on_codes;

use crate::{Graph, Result};

/// Brings a graph into the form that backends expect: composites that were spelled out are recognised.
/// Constants are folded and repeats are shared, as in any graph that a [`Builder`](crate::Builder) makes.
pub fn canonicalize(graph: &Graph) -> Result<Graph> {
    norms::recognize(graph)
}
