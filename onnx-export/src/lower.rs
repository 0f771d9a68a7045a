//! Replaces what ONNX has no operator for by its decomposition.

use ferrule_graph::rewrite::replace_deferring;
use ferrule_graph::{Error, Graph, Node, Op, Result};

use crate::layers::has_operator;

/// How deep decompositions may hold other composites.
const MAX_DEPTH: usize = 16;

pub(crate) fn lower(graph: &Graph) -> Result<Graph> {
    if graph.nodes().any(|node| node.has_strings()) {
        return Err(Error::Unsupported("strings cannot be written as ONNX".into()));
    }
    let mut graph = graph.clone();
    let is_foreign =
        |node: Node<'_>| matches!(node.op(), Op::Custom(_)) || (node.op().is_composite() && !has_operator(node));
    for _ in 0..MAX_DEPTH {
        if !graph.nodes().any(is_foreign) {
            return Ok(graph);
        }
        let find = |node: Node<'_>| if is_foreign(node) { Some(()) } else { None };
        graph = replace_deferring(&graph, find, |new, node, ()| {
            let copy = new.builder().node(node.op().clone(), &new.inputs(node), node.dtype(), node.shape().clone())?;
            let missing = || {
                Error::Unsupported(format!(
                    "{} cannot be written as ONNX, as it has no decomposition",
                    node.op().name()
                ))
            };
            if copy.is_constant() { Ok(copy) } else { copy.definition()?.ok_or_else(missing) }
        })?;
    }
    Err(Error::Invalid(format!("decompositions are nested more than {MAX_DEPTH} deep")))
}
