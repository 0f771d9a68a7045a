//! Moving nodes within a graph.

use std::collections::HashMap;

use super::{Graph, NodeData};
use crate::{Op, Value};

impl Graph {
    /// The graph with each result of a branch or a loop right after that node, where executors expect it.
    pub(crate) fn with_results_in_place(self) -> Self {
        let place = |value: &Value| match &self.nodes[value.0] {
            NodeData { op: Op::TupleElement { .. }, inputs, .. } => inputs[0],
            _ => *value,
        };
        let mut order: Vec<Value> = (0..self.len()).map(Value).collect();
        if order.is_sorted_by_key(place) {
            return self;
        }
        order.sort_by_key(place);
        self.reordered(&order)
    }

    /// The graph with only these inputs, in this order. Nothing that it needs may read another.
    pub(crate) fn taking(mut self, inputs: &[Value]) -> Self {
        let positions: HashMap<Value, usize> = inputs.iter().copied().zip(0..).collect();
        self.inputs.retain(|input| positions.contains_key(&input.value));
        self.inputs.sort_by_key(|input| positions[&input.value]);
        let mut order: Vec<Value> = (0..self.len()).map(Value).collect();
        order.sort_by_key(|value| positions.get(value).copied().unwrap_or(usize::MAX));
        self.reordered(&order).with_results_in_place().pruned()
    }

    /// The values that must be computed: the outputs, and all control flow.
    pub(crate) fn roots(&self) -> Vec<Value> {
        let control_flow = self.nodes().filter(|node| node.op().is_control_flow());
        control_flow.map(|node| node.value()).chain(self.outputs.iter().map(|(_, value)| *value)).collect()
    }

    /// `order` has every node once, after its inputs.
    fn reordered(mut self, order: &[Value]) -> Self {
        let mut moved = vec![Value(0); order.len()];
        for (position, old) in order.iter().enumerate() {
            moved[old.0] = Value(position);
        }
        self.nodes = order.iter().map(|old| self.nodes[old.0].clone()).collect();
        let operands = self.nodes.iter_mut().flat_map(|node| &mut node.inputs);
        let inputs = self.inputs.iter_mut().map(|input| &mut input.value);
        for value in operands.chain(inputs).chain(self.outputs.iter_mut().map(|(_, value)| value)) {
            *value = moved[value.0];
        }
        self
    }
}
