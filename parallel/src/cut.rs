//! Cuts a graph into subgraphs that run one after another.
//!
//! This only finds the values at the boundaries. [`Graph::subgraph`] builds the subgraphs.

use std::collections::{BTreeSet, HashSet};

use ferrule_runtime::compiler::placement::rematerialized;
use ferrule_runtime::graph::{Graph, Node, Op, Value};

pub(crate) struct Subgraph {
    pub(crate) graph: Graph,
    /// The values of the whole graph that it reads, sorted.
    pub(crate) inputs: Vec<Value>,
    /// The values of the whole graph that it computes for later subgraphs or for the caller, sorted.
    pub(crate) outputs: Vec<Value>,
}

/// The subgraph of each node: the one that `earliest` gives, or a later one if an input is computed there. `earliest` is not
/// asked about inputs and [rematerialised](rematerialized) nodes.
pub(crate) fn assign_nodes(graph: &Graph, earliest: impl Fn(Node<'_>) -> usize) -> Vec<usize> {
    let is_rematerialized = rematerialized(graph);
    let mut assignment = vec![0; graph.len()];
    for node in graph.nodes() {
        let own = if is_rematerialized[node.index()] || *node.op() == Op::Input { 0 } else { earliest(node) };
        assignment[node.index()] = node.inputs().map(|input| assignment[input.index()]).fold(own, usize::max);
    }
    assignment
}

/// Cuts `graph` into `count` subgraphs, given the subgraph of each node. An output of the graph comes from the subgraph
/// that its node is assigned to.
pub(crate) fn cut(graph: &Graph, assignment: &[usize], count: usize) -> Vec<Subgraph> {
    let is_rematerialized = rematerialized(graph);
    let mut inputs = vec![BTreeSet::new(); count];
    let mut outputs = vec![BTreeSet::new(); count];
    for (_, node) in graph.outputs() {
        outputs[assignment[node.index()]].insert(node.value());
    }
    // Backwards, since what one subgraph reads adds to the outputs of earlier ones.
    for current in (0..count).rev() {
        let mut pending: Vec<_> = outputs[current].iter().copied().collect();
        let mut seen = HashSet::new();
        while let Some(value) = pending.pop() {
            let node = graph.node(value);
            let owner = assignment[node.index()];
            if *node.op() == Op::Input {
                inputs[current].insert(value);
            } else if owner != current && !is_rematerialized[node.index()] {
                inputs[current].insert(value);
                outputs[owner].insert(value);
            } else if seen.insert(value) {
                pending.extend(node.inputs().map(Node::value));
            }
        }
    }
    let mut subgraphs = Vec::new();
    for (inputs, outputs) in inputs.into_iter().zip(outputs) {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let outputs: Vec<_> = outputs.into_iter().collect();
        subgraphs.push(Subgraph { graph: graph.subgraph(&inputs, &outputs), inputs, outputs });
    }
    subgraphs
}
