//! A function of a module, and the selection of its outputs.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::graph::{self, Dim, Example, Graph, Port, Signature, Source};
use crate::inputs::is_item;
use crate::{Error, Result, Shape};

#[derive(Clone)]
pub(super) struct ModuleFunction {
    function: Arc<dyn Source>,
    /// The outputs, if they are not the function's own.
    selected: Option<Vec<Port>>,
}

impl ModuleFunction {
    pub(super) fn new(function: Arc<dyn Source>) -> Self {
        Self { function, selected: None }
    }

    pub(super) fn has_custom_operators(&self) -> bool {
        let variants = self.function.variants().unwrap_or_default();
        variants.iter().flat_map(Graph::nodes).any(|node| matches!(node.op(), graph::Op::Custom(_)))
    }

    /// Distinguishes it from every other function that exists at the same time.
    pub(super) fn identity(&self) -> impl std::hash::Hash {
        (Arc::as_ptr(&self.function).addr(), format!("{:?}", self.selected))
    }

    pub(super) fn check_shape(&self, input: &str, shape: &[usize]) -> Result<()> {
        let signature = self.function.signature();
        let port = crate::inputs::Ports::of(&signature).get(input)?;
        let Some(declared) = &port.shape else { return Ok(()) };
        let shape = Shape::from(shape);
        let mismatch = format!("input {input:?} of the module is {port}, so it cannot be {shape}");
        if declared.rank() != shape.rank() {
            Err(Error::Input(mismatch))
        } else if declared.iter().zip(&shape).any(|(dim, size)| matches!(dim, Dim::Fixed(fixed) if fixed != size)) {
            Err(Error::Input(format!(
                "{mismatch}; a size can be overridden only when a module is compiled from its model"
            )))
        } else {
            Ok(())
        }
    }

    pub(super) fn select_outputs(&mut self, names: &[&str]) -> Result<()> {
        let ports = self.function.signature().outputs;
        let mut selected = Vec::new();
        for name in names {
            let Some(port) = ports.iter().find(|port| port.name == *name) else {
                let known: Vec<_> = ports.iter().map(|port| &port.name).collect();
                return Err(Error::Input(format!("the module has no output {name:?}; its outputs are {known:?}")));
            };
            selected.push(port.clone());
        }
        self.selected = Some(selected);
        Ok(())
    }

    fn with_selected_outputs(&self, graph: Graph) -> Graph {
        let Some(ports) = &self.selected else { return graph };
        let outputs =
            ports.iter().flat_map(|port| graph.outputs().filter(|(name, _)| *name == port.name || is_item(port, name)));
        graph.with_outputs(outputs.map(|(name, node)| (name.into(), node.value())))
    }
}

impl Source for ModuleFunction {
    fn signature(&self) -> Signature {
        let mut signature = self.function.signature();
        if let Some(selected) = &self.selected {
            signature.outputs = selected.clone();
        }
        signature
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        Ok(self.with_selected_outputs(self.function.graph(example)?))
    }

    fn variants(&self) -> graph::Result<Vec<Graph>> {
        Ok(self.function.variants()?.into_iter().map(|graph| self.with_selected_outputs(graph)).collect())
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        self.function.tunings()
    }
}

impl fmt::Debug for ModuleFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModuleFunction").field("signature", &self.signature()).finish_non_exhaustive()
    }
}
