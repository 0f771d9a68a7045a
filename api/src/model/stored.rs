//! A function of a module, with what can still be chosen about it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::graph::{self, Dim, Example, Graph, Port, Signature, Source};
use crate::inputs::is_item;
use crate::{Error, Result, Shape};

#[derive(Clone)]
pub(super) struct Stored {
    function: Arc<dyn Source>,
    /// The outputs, if they are not the function's own.
    selected: Option<Vec<Port>>,
}

impl Stored {
    pub(super) fn new(function: Arc<dyn Source>) -> Self {
        Self { function, selected: None }
    }

    pub(super) fn has_operators(&self) -> bool {
        let variants = self.function.variants().unwrap_or_default();
        variants.iter().flat_map(Graph::nodes).any(|node| matches!(node.op(), graph::Op::Custom(_)))
    }

    /// What tells it from every other function that is alive.
    pub(super) fn identity(&self) -> impl std::hash::Hash {
        (Arc::as_ptr(&self.function).addr(), format!("{:?}", self.selected))
    }

    pub(super) fn check_shape(&self, input: &str, shape: &[usize]) -> Result<()> {
        let signature = self.function.signature();
        let port = crate::inputs::Ports::of(&signature).get(input)?;
        let (Some(declared), shape) = (&port.shape, Shape::from(shape)) else { return Ok(()) };
        let refusal = format!("input {input:?} of the module is {port}, so it cannot be {shape}");
        if declared.rank() != shape.rank() {
            Err(Error::Input(refusal))
        } else if declared.iter().zip(&shape).any(|(dim, size)| matches!(dim, Dim::Fixed(own) if own != size)) {
            Err(Error::Input(format!(
                "{refusal}; a size can be overridden only when a module is compiled from its model"
            )))
        } else {
            Ok(())
        }
    }

    pub(super) fn select_outputs(&mut self, names: &[&str]) -> Result<()> {
        let ports = self.function.signature().outputs;
        let port = |name: &&str| {
            let known = || ports.iter().map(|port| &port.name).collect::<Vec<_>>();
            let missing = || Error::Input(format!("the module has no output {name:?}; its outputs are {:?}", known()));
            ports.iter().find(|port| port.name == *name).cloned().ok_or_else(missing)
        };
        self.selected = Some(names.iter().map(port).collect::<Result<_>>()?);
        Ok(())
    }

    fn narrowed(&self, graph: Graph) -> Graph {
        let Some(ports) = &self.selected else { return graph };
        let outputs =
            ports.iter().flat_map(|port| graph.outputs().filter(|(name, _)| *name == port.name || is_item(port, name)));
        graph.with_outputs(outputs.map(|(name, node)| (name.into(), node.value())))
    }
}

impl Source for Stored {
    fn signature(&self) -> Signature {
        let mut signature = self.function.signature();
        if let Some(selected) = &self.selected {
            signature.outputs = selected.clone();
        }
        signature
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        Ok(self.narrowed(self.function.graph(example)?))
    }

    fn variants(&self) -> graph::Result<Vec<Graph>> {
        Ok(self.function.variants()?.into_iter().map(|graph| self.narrowed(graph)).collect())
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        self.function.tunings()
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stored").field("signature", &self.signature()).finish_non_exhaustive()
    }
}
