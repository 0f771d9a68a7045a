//! Runs the start of a model on a session's devices, while a variant is built that depends on its results.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use ferrule_graph::{Bindings, Evaluator, Example, Graph, Source, Tensor, interpret_bound, with_evaluator};

use super::{Delivery, OutputBinding, Session, Variant};
use crate::tune::Tune;
use crate::{Backend, Data, Error, Options, Result, graph};

pub(super) struct ExampleRunner {
    backends: Arc<[Arc<dyn Backend>]>,
    options: Options,
    /// The graph that ran last. The next one starts with the same nodes, and so finds their weights packed.
    latest: RefCell<Option<Variant>>,
    /// An error of a device, for which a graph's errors have no form.
    failure: Cell<Option<Error>>,
}

impl ExampleRunner {
    pub(super) fn new(session: &Session) -> Rc<Self> {
        let options = Options { tune: Tune::Off, dump: None, ..Options::clone(&session.options) };
        Rc::new(Self {
            backends: session.backends.clone(),
            options,
            latest: RefCell::default(),
            failure: Cell::new(None),
        })
    }

    /// The variant of `source` that holds for `example`.
    pub(super) fn graph(self: &Rc<Self>, source: &dyn Source, example: &Example) -> Result<Graph> {
        let graph = with_evaluator(self.clone(), || source.graph(Some(example)));
        match self.failure.take() {
            Some(error) => Err(error),
            None => Ok(graph?),
        }
    }

    fn run(&self, graph: &Graph, inputs: &[Tensor], sizes: &Bindings) -> Result<Vec<Tensor>> {
        let variant = Variant::compile(graph, &self.backends, &self.options)?;
        let inputs: Vec<Data> = inputs.iter().map(Data::from).collect();
        let outcome = variant.run(&inputs, sizes.clone(), OutputBinding::default(), Delivery::Return, None);
        self.latest.replace(Some(variant));
        outcome?.into_result()?.iter().map(Data::to_host).collect()
    }
}

impl Evaluator for ExampleRunner {
    fn evaluate(&self, graph: &Graph, inputs: &[Tensor], sizes: &Bindings) -> graph::Result<Vec<Tensor>> {
        match self.run(graph, inputs, sizes) {
            Ok(outputs) => Ok(outputs),
            Err(Error::Graph(error)) => Err(error),
            // A device may refuse the type of an inner value as an output, though it runs the whole model.
            Err(Error::Unsupported(_)) => interpret_bound(graph, inputs, sizes),
            Err(error) => {
                let message = error.to_string();
                self.failure.set(Some(error));
                Err(graph::Error::Invalid(message))
            }
        }
    }
}
