//! Models as sources of graphs.
//!
//! A graph is valid for many input sizes, but it may be specialised: it may assume that two sizes are equal, or that an
//! input which gives an axis has a certain value. Guards check that. When a call breaks a guard, a session passes that
//! call's inputs to the source as an example, and asks for another *variant* of the graph.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use crate::{Bindings, DType, Error, Graph, RandomState, Result, Shape, Tensor};

/// Something that makes graphs: an imported model, or a [`Graph`] itself.
pub trait Source: Send + Sync {
    /// The inputs and outputs, as declared.
    fn signature(&self) -> Signature;

    /// A variant of the graph, with the signature's outputs in order. A [sequence](Port::sequence) is its
    /// items, and an optional output may be left out.
    ///
    /// Without an example it is the most general variant, which takes the required inputs; if there is none, the
    /// error's cause is [`Error::NeedsExample`]. With one, it takes exactly the
    /// example's inputs and holds for them, or the error says why no graph can. Either may also take a
    /// [`RandomState`], whether the example has one or not.
    fn graph(&self, example: Option<&Example>) -> Result<Graph>;

    /// The variants that exist without a further example, the most general first. A module stores these.
    fn variants(&self) -> Result<Vec<Graph>> {
        match self.graph(None) {
            Err(error) if matches!(error.cause(), Error::NeedsExample) => Ok(Vec::new()),
            general => Ok(vec![general?]),
        }
    }

    /// The tuning results that come with the model: the name of the best candidate, by the key of its problem.
    fn tunings(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }
}

/// The inputs of one call, by name.
pub type Example = HashMap<String, Tensor>;

/// Calls `attempt` with the variant of `source` that is valid for `example`, and with that variant's inputs in order.
/// Returns the variant, the inputs and the result.
///
/// Like a session, it tries the most general variant first, and builds one for the example only if `attempt` fails on
/// that.
pub fn with_variant<T>(
    source: &dyn Source,
    example: &Example,
    attempt: impl Fn(&Graph, &[Tensor]) -> Result<T>,
) -> Result<(Graph, Vec<Tensor>, T)> {
    let run = |graph: Graph| {
        let inputs = graph.arrange(example);
        attempt(&graph, &inputs).map(|result| (graph, inputs, result))
    };
    let is_port = |name: &&str| *name != RandomState::INPUT;
    let given = example.keys().map(String::as_str).filter(is_port).count();
    let takes_all = |graph: &Graph| graph.inputs().map(|(name, _)| name).filter(is_port).count() == given;
    if let Ok(general) = source.graph(None)
        && takes_all(&general)
        && let Ok(result) = run(general)
    {
        return Ok(result);
    }
    run(source.graph(Some(example))?)
}

impl Graph {
    /// The tensors that `example` has for its inputs, in order.
    fn arrange(&self, example: &Example) -> Vec<Tensor> {
        self.inputs().filter_map(|(name, _)| example_input(example, name)).collect()
    }
}

/// The input called `name` in an example, which need not have a random state.
pub(crate) fn example_input(example: &Example, name: &str) -> Option<Tensor> {
    match example.get(name) {
        None if name == RandomState::INPUT => Some(RandomState::default().to_tensor()),
        given => given.cloned(),
    }
}

/// The declared inputs and outputs of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The inputs, in the model's order.
    pub inputs: Vec<Port>,
    /// The outputs, in the model's order.
    pub outputs: Vec<Port>,
    /// Whether the model may draw random numbers. A session's examples for it then hold the call's [`RandomState`].
    pub is_random: bool,
}

impl Signature {
    /// A signature of these ports.
    pub fn new(inputs: Vec<Port>, outputs: Vec<Port>) -> Self {
        Self { inputs, outputs, is_random: false }
    }
}

/// One input or output, as declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The name that callers use.
    pub name: String,
    /// The element type, if one is declared.
    pub dtype: Option<DType>,
    /// The shape, if a rank is declared.
    pub shape: Option<Shape<Dim>>,
    /// Whether a call may leave this input out, because the model has a default for it.
    pub optional: bool,
    /// Whether it is a sequence: any number of tensors of this type and shape, each called by its [item](Self::item).
    pub sequence: bool,
    /// If the tensor stands for maps, a vector with the key of each position along its last axis. An input is one map, and
    /// an output has one in each row. An input with an empty vector takes the values of any keys, in ascending order.
    pub keys: Option<Tensor>,
}

impl Port {
    /// A required port.
    pub fn new(name: impl Into<String>, dtype: Option<DType>, shape: Option<Shape<Dim>>) -> Self {
        Self { name: name.into(), dtype, shape, optional: false, sequence: false, keys: None }
    }

    /// The name of a sequence's tensor number `index`: `name[index]`.
    pub fn item(&self, index: usize) -> String {
        format!("{}[{index}]", self.name)
    }
}

/// The type and the shape, as far as they are declared.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = self.dtype.map_or("any type".into(), |dtype| dtype.to_string());
        let shape = self.shape.as_ref().map_or("of any shape".into(), Shape::to_string);
        write!(f, "{}{dtype} {shape}", if self.sequence { "a sequence of " } else { "" })?;
        self.keys.as_ref().map_or(Ok(()), |keys| write!(f, " by the keys {keys:?}"))
    }
}

/// The declared size of one axis. There will be no third kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// Any size. The text is a label, which may be empty, and promises nothing.
    Free(String),
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Free(label) if label.is_empty() => f.write_str("?"),
            Self::Free(label) => label.escape_debug().fmt(f),
        }
    }
}

/// What [`Graph::bind`] needs of an input, which may lie on any device.
pub trait Argument {
    /// The element type.
    fn dtype(&self) -> DType;
    /// The shape.
    fn shape(&self) -> &Shape;
    /// Whether the input is exactly `tensor`. Asked only of inputs on whose values a graph is specialised.
    fn equals(&self, tensor: &Tensor) -> bool;
}

impl Argument for Tensor {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn shape(&self) -> &Shape {
        self.shape()
    }

    fn equals(&self, tensor: &Tensor) -> bool {
        self == tensor
    }
}

impl<S: Source + ?Sized> Source for std::sync::Arc<S> {
    fn signature(&self) -> Signature {
        (**self).signature()
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        (**self).graph(example)
    }

    fn variants(&self) -> Result<Vec<Graph>> {
        (**self).variants()
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        (**self).tunings()
    }
}

/// A graph is its own only variant, except where a free size that it broadcasts is 1.
impl Source for Graph {
    fn signature(&self) -> Signature {
        let port = |name: &str, ty: &crate::Type| {
            let dim = |size: &crate::Size| size.known().map_or(Dim::Free(size.to_string()), |n| Dim::Fixed(n as usize));
            Port::new(name, Some(ty.dtype), Some(ty.shape.iter().map(dim).collect()))
        };
        let graph = self.open.as_ref().map_or(self, |open| &open.graph);
        let inputs = graph.inputs().filter(|(name, _)| *name != RandomState::INPUT);
        Signature {
            inputs: inputs.map(|(name, node)| port(name, node.ty())).collect(),
            outputs: graph.outputs().map(|(name, node)| port(name, node.ty())).collect(),
            is_random: self.random_state_position().is_some(),
        }
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        match (example, &self.open) {
            (Some(example), open) => match (self.bind(&self.arrange(example)), open) {
                (Ok(_), _) => Ok(self.clone()),
                (Err(_), Some(open)) => open.for_example(example),
                (Err(error), None) => Err(error),
            },
            (None, Some(_)) if self.guards.iter().any(|guard| guard.check(&Bindings::default()).is_err()) => {
                Err(Error::NeedsExample)
            }
            (None, _) => Ok(self.clone()),
        }
    }
}
