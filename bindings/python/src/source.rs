//! A model as the source of a session's graphs.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use ferrule_api::graph::{self, Dim, Example, Graph, Port, Signature, Source};
use ferrule_api::{Model, Shape, Tensor};

use crate::arrays::owned;

/// A model that sees only copies of its callers' arrays, since a variant keeps the inputs on which its graph depends.
#[derive(Clone)]
pub(crate) struct CopyingSource {
    pub(crate) model: Model,
    /// The outputs of a graph that has no free size, and so is the only variant.
    fixed_outputs: Arc<OnceLock<Vec<Port>>>,
}

impl CopyingSource {
    pub(crate) fn new(model: Model) -> Self {
        Self { model, fixed_outputs: Arc::default() }
    }

    /// The declared outputs, with the types and sizes that follow from inputs of fixed sizes.
    pub(crate) fn outputs(&self) -> Vec<Port> {
        let mut signature = self.signature();
        if signature.inputs.iter().any(|port| port.optional) {
            return signature.outputs;
        }
        for port in signature.outputs.iter_mut().filter(|port| port.keys.is_none()) {
            if let Some(fixed) = self.fixed_outputs.get().into_iter().flatten().find(|own| own.name == port.name) {
                port.dtype = fixed.dtype;
                port.shape = fixed.shape.clone();
            }
        }
        signature.outputs
    }
}

impl Source for CopyingSource {
    fn signature(&self) -> Signature {
        self.model.signature()
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        let copy = |(name, tensor): (&String, &Tensor)| Ok((name.clone(), owned(tensor.clone())?));
        let example = example.map(|example| example.iter().map(copy).collect::<graph::Result<Example>>());
        let example = example.transpose()?;
        let graph = self.model.graph(example.as_ref())?;
        if example.is_none() && graph.symbols().is_empty() {
            self.fixed_outputs.get_or_init(|| fixed_outputs(&graph));
        }
        Ok(graph)
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        self.model.tunings()
    }
}

fn fixed_outputs(graph: &Graph) -> Vec<Port> {
    let mut ports = Vec::new();
    for (name, node) in graph.outputs() {
        let sizes = node.shape().iter().map(|size| Some(Dim::Fixed(size.known()?.try_into().ok()?)));
        if let Some(shape) = sizes.collect::<Option<Shape<Dim>>>() {
            ports.push(Port::new(name, Some(node.dtype()), Some(shape)));
        }
    }
    ports
}
