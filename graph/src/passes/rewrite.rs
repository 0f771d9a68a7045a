//! The engine under every pass: copy a graph node by node, and let a rule build something else for some.

use crate::ir::Input;
use crate::{Builder, Graph, Node, Op, Result, Value, Var};

/// What a rule builds with.
pub(super) struct Rewriter<'b> {
    builder: &'b Builder,
    /// The new value for each old node so far.
    copies: Vec<Var<'b>>,
}

impl<'b> Rewriter<'b> {
    pub(super) fn builder(&self) -> &'b Builder {
        self.builder
    }

    /// The new value of an old node that comes before the current one.
    pub(super) fn var(&self, node: Node<'_>) -> Var<'b> {
        self.copies[node.index()]
    }

    /// The new values of an old node's inputs.
    pub(super) fn inputs(&self, node: Node<'_>) -> Vec<Var<'b>> {
        node.inputs().map(|input| self.var(input)).collect()
    }

    /// Says that what the rule builds next stands for all of `nodes`.
    pub(super) fn stand_for(&self, nodes: &[Node<'_>]) {
        let mut origins: Vec<_> = nodes.iter().flat_map(|node| node.origins()).cloned().collect();
        origins.dedup();
        self.builder.set_origins(&origins);
    }
}

/// Copies `graph`. Where `rule` returns a value for a node, that takes its place; it must have the node's type.
pub(super) fn rewrite(
    graph: &Graph,
    rule: impl for<'b> Fn(&Rewriter<'b>, Node<'_>) -> Result<Option<Var<'b>>>,
) -> Result<Graph> {
    let builder = Builder::like(graph);
    let mut rewriter = Rewriter { builder: &builder, copies: Vec::with_capacity(graph.len()) };
    let mut inputs = graph.inputs.iter();
    for node in graph.nodes() {
        rewriter.stand_for(&[node]);
        let declared = (*node.op() == Op::Input).then(|| inputs.next()).flatten();
        let copy = match declared {
            Some(input) => builder.declare(input.clone(), node.ty().clone()),
            None => rule(&rewriter, node)
                .and_then(|replacement| replacement.map_or_else(|| copy(&builder, node, &rewriter.inputs(node)), Ok))
                .map_err(|error| error.at(&node.origins()[0]))?,
        };
        rewriter.copies.push(copy);
    }
    graph.outputs().try_for_each(|(name, node)| builder.output(name, rewriter.var(node)))?;
    Ok(builder.finish())
}

fn copy<'b>(builder: &'b Builder, node: Node<'_>, inputs: &[Var<'b>]) -> Result<Var<'b>> {
    match node.op() {
        Op::Constant(tensor) => Ok(builder.constant(tensor.clone())),
        op => builder.push(op.clone(), inputs, node.ty().clone()),
    }
}

/// The part of `graph` that computes `outputs` from `inputs`.
///
/// It shares the whole graph's symbols and checks none of its assumptions: run it with the whole graph's bindings.
pub fn extract(graph: &Graph, inputs: &[Value], outputs: &[Value]) -> Graph {
    let mut part = Graph { symbols: graph.symbols, ..Graph::default() };
    let mut moved = std::collections::HashMap::new();
    for &input in inputs {
        let mut node = graph.node(input).data().clone();
        (node.op, node.inputs) = (Op::Input, Default::default());
        let (value, declared) = (Value(part.len()), node.ty.shape.clone());
        part.inputs.push(Input { name: format!("%{}", input.index()), value, declared, pinned: None });
        part.nodes.push(node);
        moved.insert(input, value);
    }
    let (mut needed, mut pending) = (std::collections::BTreeSet::new(), outputs.to_vec());
    while let Some(value) = pending.pop() {
        if !moved.contains_key(&value) && needed.insert(value) {
            pending.extend(graph.node(value).inputs().map(Node::value));
        }
    }
    for value in needed {
        let mut node = graph.node(value).data().clone();
        node.inputs.iter_mut().for_each(|input| *input = moved[input]);
        moved.insert(value, Value(part.len()));
        part.nodes.push(node);
    }
    part.outputs = outputs.iter().map(|output| (format!("%{}", output.index()), moved[output])).collect();
    part
}
