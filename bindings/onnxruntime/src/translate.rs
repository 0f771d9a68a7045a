//! Rewrites some nodes of ONNX Runtime's graph as a model for the importer.

#![allow(unsafe_code, reason = "weights are read in ONNX Runtime's memory")]

use std::collections::HashSet;

use ferrule_api::Tensor;
use ferrule_api::graph::Port;
use ferrule_api::onnx::{AttributeValue, GraphDefinition, NodeDefinition};

use crate::error::{Error, Result};
use crate::ort::{Graph, Node, ValueInfo};
use crate::weights::ExternalFiles;

pub(crate) struct Translator {
    pub(crate) files: ExternalFiles,
}

impl Translator {
    /// # Safety
    /// The weights of its results may lie in the memory of `graph`, and must not be read after that is gone.
    pub(crate) unsafe fn new(graph: Graph<'_>) -> Result<Self> {
        Ok(Self { files: ExternalFiles::beside(&graph.model_path()?) })
    }

    /// The graph of `nodes`. Its inputs are the values that they read from elsewhere, other than constants.
    pub(crate) fn partition(&mut self, nodes: &[Node<'_>], outputs: &[String]) -> Result<GraphDefinition> {
        let outputs = outputs.iter().map(|name| Port::new(name, None, None)).collect();
        let mut graph = GraphDefinition { outputs, ..GraphDefinition::default() };
        let mut defined = HashSet::new();
        for &node in nodes {
            for value in node.reads()? {
                let name = value.name()?;
                if !defined.insert(name.clone()) {
                    continue;
                }
                let is_constant = value.is_constant()?;
                if is_constant || value.has_default()? {
                    graph.initializers.insert(name, self.weight(value)?);
                }
                if !is_constant {
                    graph.inputs.push(port(value)?);
                }
            }
            let node = self.node(node)?;
            defined.extend(node.outputs.iter().cloned());
            graph.nodes.push(node);
        }
        Ok(graph)
    }

    fn node(&mut self, node: Node<'_>) -> Result<NodeDefinition> {
        let mut attributes = node.attributes()?;
        for (name, body) in node.bodies()? {
            attributes.insert(name, AttributeValue::Graph(self.body(body)?));
        }
        Ok(NodeDefinition {
            name: node.name()?,
            domain: node.domain()?,
            operator: node.operator()?,
            inputs: names(node.inputs()?)?,
            outputs: names(node.outputs()?)?,
            attributes,
        })
    }

    fn body(&mut self, body: Graph<'_>) -> Result<GraphDefinition> {
        let mut graph = GraphDefinition {
            inputs: body.inputs()?.into_iter().map(port).collect::<Result<_>>()?,
            outputs: body.outputs()?.into_iter().map(port).collect::<Result<_>>()?,
            nodes: body.nodes()?.into_iter().map(|node| self.node(node)).collect::<Result<_>>()?,
            ..GraphDefinition::default()
        };
        for value in body.initializers()? {
            graph.initializers.insert(value.name()?, self.weight(value)?);
        }
        Ok(graph)
    }

    fn weight(&mut self, value: ValueInfo<'_>) -> Result<Tensor> {
        // ONNX Runtime checks the path of external data here, and maps the file without reading it.
        let initializer = value.initializer()?;
        if let Some(data) = value.external_data()?
            && let Some(tensor) = self.files.tensor(&data, initializer.dtype, &initializer.shape)
        {
            return Ok(tensor);
        }
        // SAFETY: the promise of whoever made the translator.
        unsafe { initializer.lend() }
    }
}

fn port(value: ValueInfo<'_>) -> Result<Port> {
    match value.port()? {
        Some(port) => Ok(port),
        None => Err(Error::failure(format!("the type of {:?} is not supported", value.name()?))),
    }
}

/// An empty name stands for a value that is left out.
pub(crate) fn names(values: Vec<Option<ValueInfo<'_>>>) -> Result<Vec<String>> {
    values.into_iter().map(|value| value.map_or(Ok(String::new()), ValueInfo::name)).collect()
}
