//! A graph, or a part of one, with another interface.

use std::sync::Arc;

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

    /// The part that computes `outputs`, and the value of this graph that each of its inputs stands for.
    ///
    /// Whatever reads a node that `is_given` reads an input instead, even if that node is among the outputs.
    /// Like an [extracted](crate::rewrite::extract) part, it needs the whole graph's bindings.
    pub fn subgraph(&self, outputs: &[Value], is_given: impl Fn(Node<'_>) -> bool) -> (Self, Vec<Value>) {
        let is_given = |node: Node<'_>| *node.op() == Op::Input || is_given(node);
        let mut given = vec![false; self.len()];
        let mut computed = vec![false; self.len()];
        for &output in outputs {
            let marks = if *self.node(output).op() == Op::Input { &mut given } else { &mut computed };
            marks[output.0] = true;
        }
        for node in self.nodes().rev() {
            for input in node.inputs() {
                let is_needed = computed[node.index()];
                let marks = if is_given(input) { &mut given } else { &mut computed };
                marks[input.index()] |= is_needed;
            }
        }
        let inputs: Vec<Value> = self.nodes().map(Node::value).filter(|value| given[value.0]).collect();
        let mut part = crate::rewrite::extract(self, &inputs, &[]);
        let mut read = vec![Value(0); self.len()];
        for (old, new) in inputs.iter().zip(&part.inputs) {
            read[old.0] = new.value;
        }
        let mut made = read.clone();
        for node in self.nodes().filter(|node| computed[node.index()]) {
            made[node.index()] = Value(part.len());
            let inputs = node.inputs().map(|input| read[input.index()]).collect();
            part.nodes.push(NodeData { inputs, ..node.data().clone() });
            if !given[node.index()] {
                read[node.index()] = made[node.index()];
            }
        }
        part.outputs = outputs.iter().map(|output| (format!("%{}", output.0), made[output.0])).collect();
        (part, inputs)
    }

    /// Makes a part of a graph a model of its own, for which a backend picks the same kernels.
    ///
    /// If it has symbols, it gets a last input `sizes`, whose shape gives each one that `sizes` binds. The second
    /// result is then that input, which has no elements.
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
        graph.nodes.push(NodeData { op: Op::Input, inputs: Default::default(), ty, origins });
        Ok((graph, Some(tensor)))
    }

    /// Each symbol in its nodes, inputs and guards.
    pub fn symbols(&self) -> Vec<Size> {
        let mut ops: Vec<_> = self.nodes.iter().map(|node| node.op.clone()).collect();
        let in_ops = ops.iter_mut().flat_map(Op::sizes_mut).map(|size| &*size);
        let in_types = self.nodes.iter().flat_map(|node| &node.ty.shape);
        let in_guards = self.guards.iter().flat_map(|guard| [&guard.left, &guard.right]);
        let all = in_ops.chain(in_types).chain(in_guards).chain(self.inputs.iter().flat_map(|input| &input.declared));
        Size::symbols_in(all).into_iter().map(Size::of_symbol).collect()
    }
}
