//! All of the interpreter's values for one call, and parts of the graph that start from them.

use std::collections::BTreeSet;

use ferrule_graph::{Bindings, DType, Graph, Node, Op, Tensor, Value, interpret_bound};

use crate::Result;

pub(super) struct ReferenceValues<'g> {
    pub(super) graph: &'g Graph,
    /// By node. Weights, their views, and control-flow nodes without a value have none.
    values: Vec<Option<Tensor>>,
    /// With those that depend on data.
    sizes: Bindings,
}

/// A part of the graph as a model of its own.
pub(super) struct Reproducer {
    pub(super) graph: Graph,
    pub(super) inputs: Vec<Tensor>,
    /// The value of the whole graph that each input is, but for one that only gives sizes.
    pub(super) given: Vec<Value>,
}

impl<'g> ReferenceValues<'g> {
    pub(super) fn new(graph: &'g Graph, inputs: &[Tensor]) -> Result<Self> {
        let mut is_weight = Vec::with_capacity(graph.len());
        for node in graph.nodes() {
            let is_view_of_one = matches!(node.op(), Op::View(_)) && is_weight[node.input(0).index()];
            is_weight.push(matches!(node.op(), Op::Constant(_)) || is_view_of_one);
        }
        let is_kept =
            |node: &Node<'_>| !is_weight[node.index()] && !matches!(node.op(), Op::BindDim(_) | Op::Control(_));
        let kept = || graph.nodes().filter(is_kept).map(Node::value);
        let mut values = vec![None; graph.len()];
        let mut sizes = graph.bind(inputs)?;
        let tensors = interpret_bound(&graph.with_outputs(kept().map(|value| (String::new(), value))), inputs, &sizes)?;
        for (value, tensor) in kept().zip(tensors) {
            values[value.index()] = Some(tensor);
        }
        for node in graph.nodes() {
            match (node.op(), &values[node.index()]) {
                (Op::TupleElement { shape, .. }, Some(result)) => sizes.observe(shape, result.shape())?,
                (Op::BindDim(symbol), _) => {
                    if let Some(value) = &values[node.input(0).index()] {
                        sizes.bind_dim(symbol, value)?;
                    }
                }
                _ => {}
            }
        }
        Ok(Self { graph, values, sizes })
    }

    pub(super) fn has(&self, node: Node<'_>) -> bool {
        self.values[node.index()].is_some()
    }

    /// # Panics
    /// Unless it [has](Self::has) the value.
    pub(super) fn of(&self, value: Value) -> &Tensor {
        self.values[value.index()].as_ref().expect("only computed values and inputs are asked for")
    }

    /// The part that computes `outputs` from the nodes that `is_given` picks. Weights stay weights.
    pub(super) fn part(&self, outputs: &[Value], is_given: impl Fn(Node<'_>) -> bool) -> Result<Reproducer> {
        let given = boundary(self.graph, outputs, |node| self.has(node) && is_given(node));
        let part = self.graph.subgraph(&given, outputs);
        let (graph, carrier) = part.standalone(|symbol| symbol.eval(&self.sizes).is_some());
        let mut inputs: Vec<Tensor> = given.iter().map(|&value| self.of(value).clone()).collect();
        if let Some(shape) = carrier {
            inputs.push(Tensor::zeros(DType::F32, self.sizes.shape(&shape)?)?);
        }
        Ok(Reproducer { graph, inputs, given })
    }
}

/// The values from which `outputs` are computed, in order: inputs of the graph, and nodes that `is_given` picks.
pub(super) fn boundary(graph: &Graph, outputs: &[Value], is_given: impl Fn(Node<'_>) -> bool) -> Vec<Value> {
    let mut pending: Vec<Node<'_>> = outputs.iter().map(|&value| graph.node(value)).collect();
    let mut given: BTreeSet<Value> = BTreeSet::new();
    let mut seen: BTreeSet<Value> = BTreeSet::new();
    while let Some(node) = pending.pop() {
        if *node.op() == Op::Input {
            given.insert(node.value());
        }
        for operand in node.inputs() {
            if is_given(operand) {
                given.insert(operand.value());
            } else if seen.insert(operand.value()) {
                pending.push(operand);
            }
        }
    }
    given.into_iter().collect()
}

impl Reproducer {
    pub(super) fn named_inputs(&self) -> Vec<(String, Tensor)> {
        self.graph.inputs().map(|(name, _)| name.to_owned()).zip(self.inputs.iter().cloned()).collect()
    }
}
