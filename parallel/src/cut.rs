//! Cuts a graph into parts that run one after another.

use std::collections::{BTreeSet, HashSet};

use ferrule_runtime::graph::rewrite::extract;
use ferrule_runtime::graph::{Graph, Node, Op, Value};

pub(crate) struct Part {
    pub(crate) graph: Graph,
    /// The values of the whole graph that it reads and that it makes for others, each in order.
    pub(crate) inputs: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
}

/// For each node, whether an input bears on it.
pub(crate) fn varying(graph: &Graph) -> Vec<bool> {
    let mut varies = vec![false; graph.len()];
    for node in graph.nodes() {
        varies[node.index()] = *node.op() == Op::Input || node.inputs().any(|input| varies[input.index()]);
    }
    varies
}

/// For each node, whether it belongs to no part: a view, or what no input bears on. Each part that reads such a node
/// makes its own, so neither weights nor broadcasts ever cross.
pub(crate) fn floating(graph: &Graph) -> Vec<bool> {
    let varies = varying(graph);
    graph.nodes().map(|node| !varies[node.index()] || matches!(node.op(), Op::View(_))).collect()
}

/// The part of each node: no earlier than it `wishes`, nor than its inputs.
pub(crate) fn earliest(graph: &Graph, wishes: impl Fn(Node<'_>) -> usize) -> Vec<usize> {
    let mut parts = vec![0; graph.len()];
    for node in graph.nodes() {
        parts[node.index()] = node.inputs().map(|input| parts[input.index()]).fold(wishes(node), usize::max);
    }
    parts
}

/// Like [`earliest`], but inputs and [floating] nodes have no wish of their own.
pub(crate) fn placed(graph: &Graph, wishes: impl Fn(Node<'_>) -> usize) -> Vec<usize> {
    let floats = floating(graph);
    earliest(graph, |node| if floats[node.index()] || *node.op() == Op::Input { 0 } else { wishes(node) })
}

/// `count` parts, from the part of each node. Each output of the graph is made by the part that its node has.
pub(crate) fn cut(graph: &Graph, parts: &[usize], count: usize) -> Vec<Part> {
    let floats = floating(graph);
    let mut inputs = vec![BTreeSet::new(); count];
    let mut outputs = vec![BTreeSet::new(); count];
    for (_, node) in graph.outputs() {
        outputs[parts[node.index()]].insert(node.value());
    }
    for part in (0..count).rev() {
        let mut pending: Vec<_> = outputs[part].iter().copied().collect();
        let mut seen = HashSet::new();
        while let Some(node) = pending.pop().map(|value| graph.node(value)) {
            if *node.op() == Op::Input {
                inputs[part].insert(node.value());
            } else if !floats[node.index()] && parts[node.index()] != part {
                inputs[part].insert(node.value());
                outputs[parts[node.index()]].insert(node.value());
            } else if seen.insert(node.value()) {
                pending.extend(node.inputs().map(Node::value));
            }
        }
    }
    let part = |(inputs, outputs): (BTreeSet<Value>, BTreeSet<Value>)| {
        let inputs = Vec::from_iter(inputs);
        let outputs = Vec::from_iter(outputs);
        Part { graph: extract(graph, &inputs, &outputs), inputs, outputs }
    };
    inputs.into_iter().zip(outputs).map(part).collect()
}
