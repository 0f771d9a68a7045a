//! Deriving graphs from a graph: other outputs, other bodies, and subgraphs.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Control, ControlKind, Graph, Input, Node, NodeData};
use crate::{DType, Op, Origin, Result, Shape, Size, Source, Type, Value, View};

/// The most steps from constants to a value that counts as stored.
const MAX_RECIPE_STEPS: usize = 5;

impl Node<'_> {
    /// Whether it is a constant, or reshapes, casts or joins constants. A schedule then holds it as a dense weight.
    pub fn is_stored(self) -> bool {
        self.is_stored_within(MAX_RECIPE_STEPS)
    }

    fn is_stored_within(self, steps: usize) -> bool {
        let is_step = match self.op() {
            Op::Constant(_) => return true,
            Op::View(View::Reshape) | Op::Concat { .. } => true,
            op => op.is_widening() && self.shape() == self.input(0).shape(),
        };
        is_step && steps > 0 && self.inputs().all(|input| input.is_stored_within(steps - 1))
    }

    /// Whether it is a quantised matmul whose weights are stored, and can be packed into panels.
    pub fn has_panels(self) -> bool {
        let Op::QuantizedMatMul { format, .. } = self.op() else { return false };
        let k = self.input(0).shape().last().and_then(Size::known);
        let is_packable = |part: Node<'_>| part.is_stored() && part.dtype() != DType::F64;
        k.is_some_and(|k| format.fits_panels(k as usize))
            && self.op().weight_parts(self.inputs().len()).all(|part| is_packable(self.input(part)))
    }
}

impl Graph {
    /// The graph with these outputs, and without the nodes that they do not need.
    pub fn with_outputs(&self, outputs: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { outputs: outputs.into_iter().collect(), open: None, ..self.clone() }.pruned()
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

    /// The subgraph that computes `outputs` from `inputs`. A value that is among both is computed, unless it is an
    /// input of this graph, while the nodes that read it take the input.
    ///
    /// It shares the whole graph's symbols and checks none of its guards: run it with the whole graph's bindings.
    #[doc(alias = "extract")]
    pub fn subgraph(&self, inputs: &[Value], outputs: &[Value]) -> Self {
        let is_input: HashSet<Value> = inputs.iter().copied().collect();
        let is_passed_on = |value: &Value| self.nodes[value.0].op == Op::Input && is_input.contains(value);
        let mut computed: BTreeSet<Value> = outputs.iter().copied().filter(|value| !is_passed_on(value)).collect();
        let operands: Vec<Value> = computed.iter().flat_map(|value| self.nodes[value.0].inputs.clone()).collect();
        computed.extend(self.ancestors(&operands, |value| is_input.contains(&value)));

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
        for value in computed {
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
    /// A subgraph's inputs may not determine all its symbols. So if `is_given` picks any of them, it gets a last input
    /// called `sizes`: an empty tensor of `F32` with an axis for each. The second result is the shape of that input.
    pub fn standalone(&self, is_given: impl Fn(&Size) -> bool) -> (Self, Option<Shape<Size>>) {
        const NAME: &str = "sizes";
        let mut graph = Self { open: None, ..self.clone() };
        let declared: Shape<Size> =
            [Size::ZERO].into_iter().chain(self.symbols().into_iter().filter(is_given)).collect();
        if declared.rank() == 1 {
            return (graph, None);
        }
        let ty = Type::new(DType::F32, &declared);
        let origins = [Origin::new(NAME, "Input")].into();
        let input = Input { name: NAME.into(), value: Value(graph.len()), declared: declared.clone(), pinned: None };
        graph.inputs.push(input);
        graph.nodes.push(NodeData { op: Op::Input, inputs: SmallVec::new(), ty, origins });
        (graph, Some(declared))
    }

    /// For the body of a loop: if all that it does with carried value number `carried` is to append to it, the axis
    /// along which it does, and what it appends.
    pub fn appended_item(&self, carried: usize) -> Option<(usize, Value)> {
        let next = self.node(self.outputs.get(1 + carried)?.1);
        let Op::Concat { axis } = *next.op() else { return None };
        if next.inputs().len() != 2 || next.input(0).value() != self.inputs.get(2 + carried)?.value {
            return None;
        }
        let item = next.input(1).value();
        let mut outputs = self.outputs.clone();
        outputs[1 + carried].1 = item;
        let without = self.with_outputs(outputs);
        if without.ignores_length(without.inputs[2 + carried].value, axis) { Some((axis, item)) } else { None }
    }

    /// Whether the graph does the same, and holds, however long the input `value` is along `axis`: nothing reads it,
    /// and its length is a symbol that occurs nowhere else.
    fn ignores_length(&self, value: Value, axis: usize) -> bool {
        let len = &self.nodes[value.0].ty.shape[axis];
        let is_read = self.nodes.iter().any(|node| node.inputs.contains(&value));
        if is_read || len.as_symbol().is_none() || self.outputs.iter().any(|(_, output)| *output == value) {
            return false;
        }
        let mut without = self.clone();
        without.nodes[value.0].ty.shape[axis] = Size::ZERO;
        for input in without.inputs.iter_mut().filter(|input| input.value == value) {
            input.declared[axis] = Size::ZERO;
        }
        !without.symbols().contains(len)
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
