//! Deriving graphs from a graph: other outputs, other bodies, and subgraphs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Control, ControlKind, Graph, Input, Node, NodeData};
use crate::{Bindings, DType, Op, Origin, Result, Shape, Size, Source, Tensor, Type, Value};

impl Graph {
    /// The graph with these outputs, and without the nodes that they do not need.
    pub fn with_outputs(&self, outputs: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { outputs: outputs.into_iter().collect(), ..self.clone() }.pruned()
    }

    /// The graph with what `map` gives in place of each body of its branches and loops. A new body must have the
    /// inputs and outputs of the old one.
    pub fn map_bodies(mut self, map: impl Fn(&Arc<dyn Source>) -> Result<Arc<dyn Source>>) -> Result<Self> {
        for node in &mut self.nodes {
            let Op::Control(control) = &mut node.op else { continue };
            *control = Control::new(match control.kind() {
                ControlKind::Branch([then, otherwise]) => ControlKind::Branch([map(then)?, map(otherwise)?]),
                ControlKind::Loop { body, carried, empty } => {
                    ControlKind::Loop { body: map(body)?, carried: *carried, empty: empty.clone() }
                }
            });
        }
        Ok(self)
    }

    /// The subgraph that computes `outputs` from the nodes for which `is_input` is true, and the value of this graph
    /// that each of its inputs stands for.
    ///
    /// It differs from [`extract`](crate::rewrite::extract) in two ways. It finds the inputs that it needs by itself.
    /// And it computes an output even if `is_input` is true for it, while other nodes read an input in its place. Like
    /// an extracted subgraph, it must be run with the whole graph's bindings.
    pub fn subgraph(&self, outputs: &[Value], is_input: impl Fn(Node<'_>) -> bool) -> (Self, Vec<Value>) {
        let is_graph_input = |value: Value| self.nodes[value.0].op == Op::Input;
        let is_boundary = |value: Value| is_graph_input(value) || is_input(self.node(value));
        let operands = |value: &Value| self.nodes[value.0].inputs.iter().copied();
        let (mut inputs, mut computed): (BTreeSet<Value>, BTreeSet<Value>) =
            outputs.iter().partition(|&&output| is_graph_input(output));
        let roots: Vec<Value> = computed.iter().flat_map(operands).collect();
        computed.extend(self.ancestors(&roots, is_boundary));
        inputs.extend(computed.iter().flat_map(operands).filter(|&operand| is_boundary(operand)));
        let inputs: Vec<Value> = inputs.into_iter().collect();
        (self.copy_nodes(&inputs, &computed, outputs), inputs)
    }

    /// A graph with an input for each of `inputs` and a copy of each of the `computed` nodes. If a value is in both,
    /// other nodes read the input, and an output is the copy.
    pub(crate) fn copy_nodes(&self, inputs: &[Value], computed: &BTreeSet<Value>, outputs: &[Value]) -> Self {
        let name = |value: Value| format!("%{}", value.0);
        let mut part = Self { symbols: self.symbols, ..Self::default() };
        let mut new_inputs = HashMap::new();
        for &input in inputs {
            let NodeData { ty, origins, .. } = &self.nodes[input.0];
            let value = Value(part.len());
            part.inputs.push(Input { name: name(input), value, declared: ty.shape.clone(), pinned: None });
            part.nodes.push(NodeData {
                op: Op::Input,
                inputs: SmallVec::new(),
                ty: ty.clone(),
                origins: origins.clone(),
            });
            new_inputs.insert(input, value);
        }
        let mut copies = HashMap::new();
        for &value in computed {
            let mut node = self.nodes[value.0].clone();
            for operand in &mut node.inputs {
                *operand = *new_inputs.get(operand).unwrap_or_else(|| &copies[operand]);
            }
            copies.insert(value, Value(part.len()));
            part.nodes.push(node);
        }
        for output in outputs {
            part.outputs.push((name(*output), *copies.get(output).unwrap_or_else(|| &new_inputs[output])));
        }
        part
    }

    /// Makes a subgraph runnable as a model of its own. Its sizes stay symbolic, so a backend picks the same kernels as
    /// it does in the whole graph.
    ///
    /// A subgraph's inputs may not determine all its symbols. So if it has any, it gets a last input called `sizes`: an
    /// empty tensor with an axis for each symbol that `sizes` binds. The second result is the tensor to pass for that
    /// input.
    pub fn standalone(&self, sizes: &Bindings) -> Result<(Self, Option<Tensor>)> {
        const NAME: &str = "sizes";
        let mut graph = self.clone();
        let symbols = self.symbols();
        if symbols.is_empty() {
            return Ok((graph, None));
        }
        let bound = symbols.into_iter().filter(|size| size.eval(sizes).is_some());
        let declared: Shape<Size> = [Size::ZERO].into_iter().chain(bound).collect();
        let ty = Type::new(DType::F32, &declared);
        let origins = [Origin::new(NAME, "Input")].into();
        let tensor = Tensor::zeros(ty.dtype, sizes.shape(&declared)?)?;
        graph.inputs.push(Input { name: NAME.into(), value: Value(graph.len()), declared, pinned: None });
        graph.nodes.push(NodeData { op: Op::Input, inputs: SmallVec::new(), ty, origins });
        Ok((graph, Some(tensor)))
    }

    /// The distinct symbols in its nodes, inputs and guards, in the order of their creation.
    pub fn symbols(&self) -> Vec<Size> {
        let mut ops: Vec<_> = self.nodes.iter().map(|node| node.op.clone()).collect();
        let in_ops = ops.iter_mut().flat_map(Op::sizes_mut).map(|size| &*size);
        let in_types = self.nodes.iter().flat_map(|node| &node.ty.shape);
        let in_guards = self.guards.iter().flat_map(|guard| [&guard.left, &guard.right]);
        let all = in_ops.chain(in_types).chain(in_guards).chain(self.inputs.iter().flat_map(|input| &input.declared));
        Size::symbols_in(all).into_iter().map(Size::of_symbol).collect()
    }
}
