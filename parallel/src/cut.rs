//! Cuts a graph into subgraphs that run one after another.
//!
//! This only finds the values at the boundaries. [`Graph::subgraph`] builds the subgraphs.

use std::collections::{BTreeSet, HashSet};

use ferrule_runtime::graph::{Graph, Node, Op, Value};

pub(crate) struct Subgraph {
    pub(crate) graph: Graph,
    /// The values of the whole graph that it reads, sorted.
    pub(crate) inputs: Vec<Value>,
    /// The values of the whole graph that it computes for later subgraphs or for the caller, sorted.
    pub(crate) outputs: Vec<Value>,
}

/// For each node, whether it depends on an input of the graph.
pub(crate) fn depends_on_input(graph: &Graph) -> Vec<bool> {
    let mut depends = vec![false; graph.len()];
    for node in graph.nodes() {
        depends[node.index()] = *node.op() == Op::Input || node.inputs().any(|input| depends[input.index()]);
    }
    depends
}

/// For each node, whether it is a view or depends on no input. Such a node is rematerialised: every subgraph that reads
/// it gets its own copy, so weights and broadcasts never cross a cut.
pub(crate) fn rematerialized(graph: &Graph) -> Vec<bool> {
    let depends = depends_on_input(graph);
    graph.nodes().map(|node| !depends[node.index()] || matches!(node.op(), Op::View(_))).collect()
}

/// The subgraph of each node: the one that `earliest` gives, or a later one if an input is computed there.
pub(crate) fn assign_nodes(graph: &Graph, earliest: impl Fn(Node<'_>) -> usize) -> Vec<usize> {
    let mut assignment = vec![0; graph.len()];
    for node in graph.nodes() {
        let after_inputs = node.inputs().map(|input| assignment[input.index()]).max().unwrap_or(0);
        assignment[node.index()] = earliest(node).max(after_inputs);
    }
    assignment
}

/// Like [`assign_nodes`], but `earliest` is not asked about inputs and [rematerialised](rematerialized) nodes.
pub(crate) fn assign_computed_nodes(graph: &Graph, earliest: impl Fn(Node<'_>) -> usize) -> Vec<usize> {
    let is_rematerialized = rematerialized(graph);
    assign_nodes(
        graph,
        |node| {
            if is_rematerialized[node.index()] || *node.op() == Op::Input { 0 } else { earliest(node) }
        },
    )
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
