//! Lowering a document to a graph: inputs become symbols, and each node is handed to its operator.

mod call;
mod captured;
mod dynamic_sizes;
mod inputs;
mod list;
mod overrides;
mod quantized;
mod random;
mod scope;
mod subgraph;
mod value;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use ferrule_graph::tensor_core::HostBuffer;
use ferrule_graph::{Assumptions, Builder, Error, Example, Graph, Port, Result, Size, Tensor};

pub(crate) use call::Call;
pub(crate) use list::List;
pub(crate) use overrides::{FreedAxes, Overrides};
pub(crate) use quantized::{Quantized, centered};
pub(crate) use subgraph::BodyKind;
pub(crate) use value::{Sizes, Value};

use crate::file::{Document, StoredTensor};
use random::RandomStreams;
use scope::Scope;

/// What all nodes of one lowering share.
struct Context<'g> {
    g: &'g Builder,
    document: &'g Arc<Document>,
    overrides: Overrides,
    has_example: bool,
    /// Whether a branch or a loop may give a [`Value::ScalarOrVector`].
    allows_ambiguous_rank: bool,
    /// The number of branches and loops around this graph.
    nesting: usize,
    /// The number of nodes so far, each counted as often as a loop or a function repeats it.
    lowered: Cell<usize>,
    /// By address, so that a weight is one node however often it is read.
    constants: RefCell<HashMap<*const StoredTensor, Value<'g>>>,
    /// The sizes that each tensor has been read as, by its index.
    dynamic_sizes: RefCell<HashMap<usize, Vec<Size>>>,
    random_streams: RandomStreams<'g>,
}

impl<'g> Context<'g> {
    fn new(
        g: &'g Builder,
        document: &'g Arc<Document>,
        overrides: Overrides,
        example: Option<&Example>,
        nesting: usize,
    ) -> Self {
        let has_example = example.is_some();
        Self {
            g,
            document,
            overrides,
            has_example,
            allows_ambiguous_rank: true,
            nesting,
            lowered: Cell::new(0),
            constants: RefCell::default(),
            dynamic_sizes: RefCell::default(),
            random_streams: RandomStreams::default(),
        }
    }

    /// For an error that may follow from a wrong assumption about the inputs. Without an example to confirm it, the
    /// error becomes [`Error::NeedsExample`].
    fn or_needs_example(&self, error: Error) -> Error {
        if self.has_example || !matches!(error.cause(), Error::Invalid(_)) { error } else { Error::NeedsExample }
    }

    fn constant(&self, stored: &'g StoredTensor) -> Result<Value<'g>> {
        if let Some(value) = self.constants.borrow().get(&std::ptr::from_ref(stored)) {
            return Ok(value.clone());
        }
        let value = Value::Tensor(self.g.constant(stored.tensor()?));
        self.constants.borrow_mut().insert(stored, value.clone());
        Ok(value)
    }
}

/// Which variant of a model, or of a body, to build.
#[derive(Clone, Copy)]
pub(crate) enum Wanted<'a> {
    /// The one for the usual case.
    General,
    /// One that is slower, and holds in more cases. A module needs it, since it cannot build others.
    Fallback,
    For(&'a Example),
}

impl<'a> Wanted<'a> {
    pub(crate) fn of(example: Option<&'a Example>) -> Self {
        example.map_or(Self::General, Self::For)
    }

    fn example(self) -> Option<&'a Example> {
        if let Self::For(example) = self { Some(example) } else { None }
    }

    fn builder(self) -> Builder {
        match self {
            Self::General => Builder::assuming(Assumptions::Usual),
            Self::Fallback => Builder::assuming(Assumptions::Fewest),
            Self::For(example) => Builder::for_example(example),
        }
    }
}

/// The example in memory of its own. A graph keeps the inputs on which its form depends, so a caller that only lends
/// their memory builds it from such a copy.
pub fn copy_example(example: &Example) -> Result<Example> {
    let mut copies = Example::new();
    for (name, tensor) in example {
        let bytes = HostBuffer::copy_of(tensor.bytes())?;
        copies.insert(name.clone(), Tensor::from_buffer(tensor.dtype(), tensor.shape(), bytes)?);
    }
    Ok(copies)
}

/// The variants that need no example, of which `build` makes one.
pub(crate) fn variants(build: impl Fn(Wanted<'_>) -> Result<Graph>) -> Result<Vec<Graph>> {
    let general = match build(Wanted::General) {
        Err(error) if matches!(error.cause(), Error::NeedsExample) => return Ok(Vec::new()),
        general => general?,
    };
    if !Graph::default().lacks_a_guard_of(&general) {
        return Ok(vec![general]);
    }
    match build(Wanted::Fallback) {
        Ok(fallback) if fallback.lacks_a_guard_of(&general) => Ok(vec![general, fallback]),
        Err(error) if matches!(error.cause(), Error::Tensor(_)) => Err(error),
        _ => Ok(vec![general]),
    }
}

/// The variant of the model that gives `outputs`.
pub(crate) fn graph(
    document: &Arc<Document>,
    freed: &FreedAxes,
    outputs: &[Port],
    wanted: Wanted<'_>,
) -> Result<Graph> {
    match attempt(document, freed, outputs, wanted, true) {
        // The rank of a `ScalarOrVector` matters after all, so inline the branches and iterations that the example
        // takes.
        Err(error) if wanted.example().is_some() && matches!(error.cause(), Error::NeedsExample) => {
            attempt(document, freed, outputs, wanted, false)
        }
        result => result,
    }
}

fn attempt(
    document: &Arc<Document>,
    freed: &FreedAxes,
    outputs: &[Port],
    wanted: Wanted<'_>,
    allows_ambiguous_rank: bool,
) -> Result<Graph> {
    let g = wanted.builder();
    let example = wanted.example();
    let overrides = Overrides::new(&g, &document.main, freed);
    let ports: Vec<Port> = document.main.inputs.iter().map(|input| input.port.clone()).collect();
    let inputs = inputs::declare(&g, &document.main, &ports, &overrides, example)?;
    let context = Context { allows_ambiguous_rank, ..Context::new(&g, document, overrides, example, 0) };
    let names: Vec<&str> = outputs.iter().map(|port| port.name.as_str()).collect();
    let blame = |error| if context.dynamic_sizes.borrow().is_empty() { error } else { context.or_needs_example(error) };
    for (port, result) in outputs.iter().zip(Scope::main(&context).run_for(inputs, &names).map_err(blame)?) {
        match result {
            Value::EmptyOptional => {}
            Value::Sequence(_) | Value::List(_) => {
                for (index, item) in result.items(&g)?.iter().enumerate() {
                    g.output(&port.item(index), item.var(&g)?)?;
                }
            }
            tensor => g.output(&port.name, tensor.var(&g)?)?,
        }
    }
    Ok(g.finish())
}
