//! Turns a [`GraphDefinition`] into the messages of a file, so that it passes the same checks as one. Its tensors are
//! not copied: their messages give a position in a list.

use std::collections::BTreeMap;

use ferrule_graph::{Dim, Port, Tensor};

use super::{external, proto, tensors};
use crate::{AttributeValue, GraphDefinition, NodeDefinition};

/// The message of a model, and the tensors to which it refers.
pub(super) fn to_message(graph: &GraphDefinition, opsets: &BTreeMap<String, i64>) -> (proto::Model, Vec<Tensor>) {
    let mut encoder = Encoder::default();
    let opset = |(domain, &version): (&String, &i64)| proto::Opset { domain: domain.clone(), version };
    let model = proto::Model {
        graph: Some(encoder.graph(graph)),
        opset_import: opsets.iter().map(opset).collect(),
        ..Default::default()
    };
    (model, encoder.tensors)
}

#[derive(Default)]
struct Encoder {
    tensors: Vec<Tensor>,
}

impl Encoder {
    fn graph(&mut self, graph: &GraphDefinition) -> proto::Graph {
        proto::Graph {
            input: graph.inputs.iter().map(value_info).collect(),
            output: graph.outputs.iter().map(value_info).collect(),
            initializer: graph.initializers.iter().map(|(name, tensor)| self.tensor(name, tensor)).collect(),
            node: graph.nodes.iter().map(|node| self.node(node)).collect(),
            ..Default::default()
        }
    }

    fn node(&mut self, node: &NodeDefinition) -> proto::Node {
        proto::Node {
            input: node.inputs.clone(),
            output: node.outputs.clone(),
            name: node.name.clone(),
            op_type: node.operator.clone(),
            attribute: node.attributes.iter().map(|(name, value)| self.attribute(name, value)).collect(),
            domain: node.domain.clone(),
            overload: String::new(),
        }
    }

    /// Only a list needs its kind, because it may be empty.
    fn attribute(&mut self, name: &str, value: &AttributeValue) -> proto::Attribute {
        let named = proto::Attribute { name: name.into(), ..Default::default() };
        match value {
            AttributeValue::Int(int) => proto::Attribute { int: Some(*int), ..named },
            AttributeValue::Float(float) => proto::Attribute { float: Some(*float), ..named },
            AttributeValue::String(text) => proto::Attribute { text: Some(text.clone().into()), ..named },
            AttributeValue::Floats(floats) => proto::Attribute { floats: floats.clone(), kind: 6, ..named },
            AttributeValue::Ints(ints) => proto::Attribute { ints: ints.clone(), kind: 7, ..named },
            AttributeValue::Strings(texts) => {
                proto::Attribute { texts: texts.iter().map(|text| text.clone().into()).collect(), kind: 8, ..named }
            }
            AttributeValue::Tensor(tensor) => {
                proto::Attribute { tensor: Some(self.tensor("", tensor).into()), ..named }
            }
            AttributeValue::Graph(graph) => proto::Attribute { graph: Some(self.graph(graph).into()), ..named },
            AttributeValue::Other => named,
        }
    }

    fn tensor(&mut self, name: &str, tensor: &Tensor) -> proto::Tensor {
        let position = proto::Entry { key: external::POSITION.into(), value: self.tensors.len().to_string() };
        self.tensors.push(tensor.clone());
        proto::Tensor { external_data: vec![position], ..tensors::header(name, tensor) }
    }
}

fn value_info(port: &Port) -> proto::ValueInfo {
    let dimension = |dim: &Dim| match dim {
        Dim::Fixed(size) => proto::Dimension { value: Some(*size as i64), ..Default::default() },
        Dim::Free(label) => proto::Dimension { label: label.clone(), ..Default::default() },
    };
    let shape = port.shape.as_ref().map(|shape| proto::TensorShape { dims: shape.iter().map(dimension).collect() });
    let tensor = proto::TensorType { element_type: port.dtype.map_or(0, tensors::code), shape };
    let container = |element| Some(Box::new(proto::ContainerType { element: Some(element) }));
    let mut ty = proto::Type { tensor: Some(tensor), ..Default::default() };
    if port.sequence {
        ty = proto::Type { sequence: container(ty), ..Default::default() };
    }
    if port.optional {
        ty = proto::Type { optional: container(ty), ..Default::default() };
    }
    proto::ValueInfo { name: port.name.clone(), ty: Some(ty) }
}
