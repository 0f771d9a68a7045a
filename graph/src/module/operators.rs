//! Replaces users' operators by their decompositions, which is the only form in which a file can hold them.

use crate::rewrite::replace_deferring;
use crate::{Error, Graph, Node, Op, Result};

/// How deep decompositions may apply other custom operators.
const MAX_DEPTH: usize = 16;

pub(super) fn expand_operators(graph: &Graph) -> Result<Graph> {
    let operator = |node: Node<'_>| if let Op::Custom(operator) = node.op() { Some(operator.clone()) } else { None };
    let mut graph = graph.clone();
    // A decomposition may apply other operators.
    for _ in 0..MAX_DEPTH {
        if graph.nodes().all(|node| operator(node).is_none()) {
            return Ok(graph);
        }
        graph = replace_deferring(&graph, operator, |new, node, operator| {
            let missing = || Error::Unsupported(format!("{operator:?} cannot be stored, as it has no decomposition"));
            operator.decomposed(&new.inputs(node), node.ty())?.ok_or_else(missing)
        })?;
    }
    Err(Error::Invalid(format!("decompositions are nested more than {MAX_DEPTH} deep")))
}
