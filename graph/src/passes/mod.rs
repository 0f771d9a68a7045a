//! Transformations of whole graphs. Each makes a new graph with the same inputs and outputs.

mod hoist;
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

/// Brings a graph into the form that backends expect: composites that were spelled out are recognised, and
/// maps stand where they can fuse. Constants are folded and repeats are shared, as in any graph.
pub fn canonicalize(graph: &Graph) -> Result<Graph> {
    hoist::hoist_maps(&norms::recognize(graph)?)
}
