//! A model as read: its nodes in topological order, and its weights as tensors.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use ferrule_graph::tensor_core::MappedFile;
use ferrule_graph::{Origin, Port, Result, Tensor};

use crate::custom::CustomLowering;
use crate::error::unsupported;

/// The version of each operator set, by domain. The default domain is `""`.
pub(crate) type Opsets = BTreeMap<String, i64>;

#[derive(Clone)]
pub(crate) struct Document {
    pub(crate) producer: String,
    pub(crate) header: BTreeMap<String, String>,
    pub(crate) properties: BTreeMap<String, String>,
    pub(crate) opsets: Opsets,
    pub(crate) main: Body,
    /// The model's own file.
    pub(crate) bytes: Bytes,
    /// That file and those with its weights, each with its path.
    pub(crate) files: Vec<(PathBuf, MappedFile)>,
    /// The weights that have been replaced.
    pub(crate) edited: BTreeSet<String>,
    /// The user's operators, by [`Node::callee`].
    pub(crate) registered: BTreeMap<String, CustomLowering>,
    /// By [`Node::callee`].
    pub(crate) functions: HashMap<String, Function>,
    pub(crate) weight_bytes: u64,
    pub(crate) external_files: Vec<String>,
    /// The tensors of a model that was given as values, which `bytes` only refers to.
    pub(crate) given: Vec<Tensor>,
    /// Whether any node, however deep, may draw random numbers.
    pub(crate) is_random: bool,
}

impl Document {
    /// Runs `work`, which reads weights. It is an error if one of their files has changed since it was loaded.
    pub(crate) fn reading<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_unchanged()?;
        let result = work();
        self.check_unchanged()?;
        result
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        for (_, file) in &self.files {
            file.check_unchanged()?;
        }
        Ok(Tensor::check_all_unchanged(&self.given)?)
    }
}

/// The main graph, a subgraph, or the body of a function.
#[derive(Clone)]
pub(crate) struct Body {
    pub(crate) inputs: Vec<Declared>,
    pub(crate) outputs: Vec<Declared>,
    pub(crate) weights: HashMap<String, StoredTensor>,
    /// Each after those whose results it reads.
    pub(crate) nodes: Vec<Node>,
    /// The position of each `Constant` node, by the name of its value.
    pub(crate) constants: HashMap<String, usize>,
    /// The names that it reads from the graphs around it.
    pub(crate) captures: Vec<String>,
}

impl Body {
    /// Whether a node or an output needs the value called `name`.
    pub(crate) fn reads(&self, name: &str) -> bool {
        let outputs = self.outputs.iter().map(|output| &output.port.name);
        self.nodes.iter().flat_map(Node::reads).chain(outputs).any(|read| read == name)
    }

    /// The initialiser, or the tensor of the `Constant` node, that is called `name`.
    pub(crate) fn stored(&self, name: &str) -> Option<&StoredTensor> {
        match self.constants.get(name).map(|&position| &self.nodes[position].attributes[..]) {
            Some([(_, Attribute::Tensor(stored))]) => Some(stored),
            Some(_) => None,
            None => self.weights.get(name),
        }
    }

    /// Replaces the [stored](Self::stored) tensor called `name`.
    pub(crate) fn set_stored(&mut self, name: String, stored: StoredTensor) {
        match self.constants.get(&name) {
            Some(&position) => self.nodes[position].attributes = vec![("value".into(), Attribute::Tensor(stored))],
            None => drop(self.weights.insert(name, stored)),
        }
    }

    /// Removes the [stored](Self::stored) tensor called `name`. A `Constant` node stays in its place, without outputs.
    pub(crate) fn remove_stored(&mut self, name: &str) {
        self.weights.remove(name);
        if let Some(position) = self.constants.remove(name) {
            self.nodes[position].outputs.clear();
        }
    }

    /// The nodes that the values called `names` depend on, in topological order.
    pub(crate) fn needed_for(&self, names: &[&str]) -> impl Iterator<Item = &Node> + use<'_> {
        let mut wanted = names.iter().copied().collect::<HashSet<_>>();
        let mut needed = Vec::new();
        for node in self.nodes.iter().rev() {
            if node.outputs.iter().any(|name| wanted.contains(name.as_str())) {
                wanted.extend(node.reads().map(String::as_str));
                needed.push(node);
            }
        }
        needed.into_iter().rev()
    }
}

#[derive(Clone)]
pub(crate) struct Function {
    pub(crate) body: Body,
    pub(crate) opsets: Opsets,
    pub(crate) defaults: Vec<(String, Attribute)>,
}

/// An input or output of a body.
#[derive(Clone)]
pub(crate) struct Declared {
    pub(crate) port: Port,
    /// The name of its type, if a graph's port cannot have that type.
    pub(crate) unsupported_type: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) origin: Origin,
    pub(crate) domain: String,
    /// The operator with its domain and overload, as in `com.microsoft.Gelu` or `local.Layer:second`.
    pub(crate) callee: String,
    /// An empty name leaves one out.
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    pub(crate) attributes: Vec<(String, Attribute)>,
}

impl Node {
    /// The name of its value, if it is a `Constant`.
    pub(crate) fn constant(&self) -> Option<&String> {
        if self.callee == "Constant" { self.outputs.first() } else { None }
    }

    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &Body> {
        self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(body) => Some(&**body),
            _ => None,
        })
    }

    /// The names that it reads, itself or in its subgraphs.
    pub(crate) fn reads(&self) -> impl Iterator<Item = &String> {
        self.inputs.iter().filter(|name| !name.is_empty()).chain(self.subgraphs().flat_map(|body| &body.captures))
    }
}

#[derive(Clone)]
pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(StoredTensor),
    Graph(Arc<Body>),
    /// Stands for this attribute of the enclosing function's call.
    Reference(String),
    /// A type, or a list of tensors or graphs, none of which bears on a result.
    Other,
}

/// A tensor in the file.
#[derive(Clone)]
pub(crate) enum StoredTensor {
    Tensor(Tensor),
    /// A tensor of the named element type, which graphs lack. It is an error only if a node reads it.
    Unsupported(&'static str),
}

impl StoredTensor {
    pub(crate) fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Unsupported(name) => Err(unsupported!("the element type {name}")),
        }
    }
}
