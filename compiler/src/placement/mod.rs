//! Placement: which of several devices gets each node of a graph.
//!
//! Devices get consecutive runs of nodes, so the question is where to cut. [`NodeLoads`] has what that is decided by, and
//! [`offload`] decides it for weights that do not fit one device.

mod loads;
mod offload;

use ferrule_graph::{Graph, Node, Op};

pub use loads::NodeLoads;
pub use offload::{Offload, offload};

/// For each node, whether it depends on an input of the graph.
pub fn depends_on_input(graph: &Graph) -> Vec<bool> {
    let mut depends = vec![false; graph.len()];
    for node in graph.nodes() {
        depends[node.index()] = *node.op() == Op::Input || node.inputs().any(|input| depends[input.index()]);
    }
    depends
}

/// For each node, whether every device that reads it should make its own, so that it never crosses a cut.
///
/// That holds for a view, for what depends on no input, and for what is cheaply made of integer inputs alone: a mask, or the
/// angles of RoPE. A mask grows with the KV cache, and every layer reads it.
pub fn rematerialized(graph: &Graph) -> Vec<bool> {
    let depends = depends_on_input(graph);
    let mut is_bookkeeping = vec![false; graph.len()];
    for node in graph.nodes() {
        let has_such_inputs = node.inputs().all(|input| !depends[input.index()] || is_bookkeeping[input.index()]);
        is_bookkeeping[node.index()] = match node.op() {
            Op::Input => !node.dtype().is_float(),
            // A table, such as that of the embeddings, should lie on one device.
            Op::Gather { .. } => has_such_inputs && depends[node.input(0).index()],
            Op::Map(_) | Op::View(_) | Op::Pad { .. } | Op::Concat { .. } | Op::Reduce { .. } | Op::Scan(_) => {
                has_such_inputs
            }
            _ => false,
        };
    }
    let is_rematerialized = |node: Node<'_>| match node.op() {
        Op::Input => false,
        Op::View(_) => true,
        _ => !depends[node.index()] || is_bookkeeping[node.index()],
    };
    graph.nodes().map(is_rematerialized).collect()
}
