//! Models that are given as values in memory, by a program that has parsed the file itself.

use std::collections::BTreeMap;

use ferrule_graph::{Port, Tensor};

/// An ONNX graph: the main one, or the body of an If, a Loop or a Scan.
///
/// ```
/// use ferrule_graph::{DType, Port, Source, Tensor, interpret};
/// use ferrule_onnx_import::{GraphDefinition, Model, NodeDefinition};
///
/// let add = NodeDefinition {
///     operator: "Add".into(),
///     inputs: vec!["x".into(), "bias".into()],
///     outputs: vec!["y".into()],
///     ..NodeDefinition::default()
/// };
/// let graph = GraphDefinition {
///     inputs: vec![Port::new("x", Some(DType::F32), Some(Vec::new().into()))],
///     outputs: vec![Port::new("y", None, None)],
///     initializers: [("bias".into(), Tensor::scalar(2.0f32))].into(),
///     nodes: vec![add],
/// };
/// let model = Model::from_definition(&graph, &[(String::new(), 21)].into())?;
/// assert_eq!(interpret(&model.graph(None)?, &[Tensor::scalar(1.0f32)])?, [Tensor::scalar(3.0f32)]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct GraphDefinition {
    /// Its inputs. One that has an initialiser of its name may be left out of a call.
    pub inputs: Vec<Port>,
    /// Its outputs.
    pub outputs: Vec<Port>,
    /// Its weights, which the model shares.
    pub initializers: BTreeMap<String, Tensor>,
    /// Its nodes, in any order.
    pub nodes: Vec<NodeDefinition>,
}

/// A node of a [`GraphDefinition`].
#[derive(Clone, Debug, Default)]
pub struct NodeDefinition {
    /// Its name in messages. Without one, that of its first output serves.
    pub name: String,
    /// The operator's domain, which is empty for the default one.
    pub domain: String,
    /// The operator, such as `Conv`.
    pub operator: String,
    /// The names of its inputs. An empty name leaves one out.
    pub inputs: Vec<String>,
    /// Those of its outputs.
    pub outputs: Vec<String>,
    /// Its attributes by name.
    pub attributes: BTreeMap<String, AttributeValue>,
}

/// The value of an attribute of a [`NodeDefinition`].
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the variants are ONNX's types of attribute")]
pub enum AttributeValue {
    Int(i64),
    Float(f32),
    String(Vec<u8>),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<Vec<u8>>),
    Tensor(Tensor),
    Graph(GraphDefinition),
    /// One whose value is not at hand. It is an error if the operator needs it.
    Other,
}
