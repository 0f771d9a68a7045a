//! Indexing by single elements.

use crate::{Result, Var};

/// A gather from the flattened data.
pub(super) fn gather_elements<'g>(data: Var<'g>, axis: usize, indices: Var<'g>) -> Result<Var<'g>> {
    data.flatten(0, -1)?.gather(0, data.element_positions(axis, indices)?)
}
