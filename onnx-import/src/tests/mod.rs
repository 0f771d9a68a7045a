//! Small models written in code and run by the interpreter. `cargo xtask conformance` covers each operator's results;
//! these cover what that suite leaves out: symbolic sizes, overrides, control flow and broken files.

mod data;
mod editing;
mod files;
mod functions_and_control;
mod limits;
mod lists;
mod operators;
mod overrides;
mod sizes;

use ferrule_graph::{DType, Example, Graph, RandomState, Result, Source, Tensor, interpret};
use prost::Message;

use crate::Model;
use crate::file::{self, proto};

/// A graph under construction. In lists of names, `_` leaves one out.
#[derive(Clone, Default)]
struct TestGraph(proto::Graph);

fn names(text: &str) -> Vec<String> {
    text.split_whitespace().map(|name| if name == "_" { String::new() } else { name.into() }).collect()
}

fn code(dtype: DType) -> i32 {
    (1..=16).find(|&code| file::dtype(code.into()).ok() == Some(dtype)).unwrap()
}

fn stored(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        name: name.into(),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: code(tensor.dtype()),
        raw_data: tensor.bytes().to_vec().into(),
        ..Default::default()
    }
}

/// A node such as `y = Concat a b axis=0`. An attribute is an integer, `[1,2]`, a float, `@reference` or a word.
fn node(text: &str) -> proto::Node {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = names(call);
    let operator = words.remove(0);
    let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", &operator));
    let (attributes, input): (Vec<String>, Vec<String>) = words.into_iter().partition(|word| word.contains('='));
    let attribute = attributes.iter().map(|text| attribute(text)).collect();
    proto::Node {
        input,
        output: names(outputs),
        op_type: op_type.into(),
        domain: domain.into(),
        attribute,
        ..Default::default()
    }
}

fn attribute(text: &str) -> proto::Attribute {
    let (name, value) = text.split_once('=').unwrap();
    let mut attribute = proto::Attribute { name: name.into(), ..Default::default() };
    match (value.parse(), value.parse(), value.split_at(1)) {
        (Ok(int), ..) => attribute.int = Some(int),
        (_, Ok(float), _) => attribute.float = Some(float),
        (.., ("[", list)) => {
            attribute.ints = list.trim_end_matches(']').split(',').map(|n| n.parse().unwrap()).collect()
        }
        (.., ("@", name)) => attribute.reference = name.into(),
        _ => attribute.text = Some(value.to_string().into()),
    }
    attribute
}

impl TestGraph {
    /// Declares an input whose sizes are numbers or labels.
    fn typed(mut self, name: &str, dtype: DType, dims: &str) -> Self {
        let dimension = |label: String| proto::Dimension { value: label.parse().ok(), label, denotation: None };
        let dims = names(dims).into_iter().map(dimension).collect();
        let tensor = proto::TensorType { element_type: code(dtype), shape: Some(proto::TensorShape { dims }) };
        let ty = Some(proto::Type { tensor: Some(tensor), ..Default::default() });
        self.0.input.push(proto::ValueInfo { name: name.into(), ty });
        self
    }

    fn input(self, name: &str, dims: &str) -> Self {
        self.typed(name, DType::F32, dims)
    }

    fn weight(self, name: &str, tensor: Tensor) -> Self {
        self.stored(stored(name, &tensor))
    }

    fn stored(mut self, tensor: proto::Tensor) -> Self {
        self.0.initializer.push(tensor);
        self
    }

    fn ints(self, name: &str, values: &[i64]) -> Self {
        self.weight(name, Tensor::vector(values.to_vec()))
    }

    /// Adds [`node`]s that semicolons separate.
    fn nodes(mut self, text: &str) -> Self {
        self.0.node.extend(text.split(';').map(node));
        self
    }

    /// Gives the last node a subgraph.
    fn subgraph(mut self, name: &str, body: TestGraph) -> Self {
        let attribute = proto::Attribute { name: name.into(), graph: Some(Box::new(body.0)), ..Default::default() };
        self.0.node.last_mut().unwrap().attribute.push(attribute);
        self
    }

    fn outputs(mut self, text: &str) -> Self {
        self.0.output = names(text).into_iter().map(|name| proto::ValueInfo { name, ty: None }).collect();
        self
    }

    /// The model, whose output is `y` unless others are named.
    fn proto(self, opset: i64) -> proto::Model {
        let graph = if self.0.output.is_empty() { self.outputs("y") } else { self }.0;
        let imports = [("", opset), ("com.microsoft", 1), ("local", 1)];
        let opset_import = imports.map(|(domain, version)| proto::Opset { domain: domain.into(), version }).into();
        proto::Model { ir_version: 10, graph: Some(graph), opset_import, ..Default::default() }
    }

    fn model(self) -> Model {
        load(&self.proto(21))
    }
}

fn load(model: &proto::Model) -> Model {
    Model::from_bytes(model.encode_to_vec()).unwrap()
}

/// `F32` elements that count up from zero.
fn ramp(shape: &[usize]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| i as f64).unwrap()
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

/// The first output of a graph that has one input.
fn apply(graph: &Graph, x: Tensor) -> Tensor {
    interpret(graph, &[x]).unwrap().remove(0)
}

/// The outputs of the variant for these inputs.
fn run(model: &Model, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
    let example: Example = inputs.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
    let graph = model.graph(Some(&example))?;
    let given = graph.inputs().filter(|(name, _)| *name != RandomState::INPUT);
    interpret(&graph, &given.map(|(name, _)| example[name].clone()).collect::<Vec<_>>())
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl ToString>, expected: &str) {
    let message = result.err().expect("there was no error").to_string();
    assert!(message.contains(expected), "{message:?} does not say {expected:?}");
}
