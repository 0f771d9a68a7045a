//! A model that has been read, as a source of graphs.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use ferrule_graph::{Dim, Example, Graph, Port, Signature, Source, Summary, Var};

use crate::file::{self, Document, ExternalData};
use crate::lower::{self, FreedAxes, Wanted};
use crate::{Error, GraphDefinition, Node, Result, summary};

/// An ONNX model. Clones share the file, but each has its own shape overrides and outputs.
///
/// Reading one checks the file, but not whether ferrule has all that it needs, so that any model can be inspected.
#[derive(Clone)]
pub struct Model {
    path: Option<PathBuf>,
    pub(crate) document: Arc<Document>,
    summary: Arc<Summary>,
    pub(crate) freed: FreedAxes,
    pub(crate) outputs: Vec<Port>,
}

impl Model {
    /// Maps the model at `path` and its external data. If they are then written to in place, sessions keep their
    /// answers, and whatever needs the files again is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, ExternalData::default())
    }

    /// Like [`open`](Self::open), for a model whose external data is elsewhere.
    pub fn open_with(path: impl AsRef<Path>, external: ExternalData) -> Result<Self> {
        Ok(Self::new(Some(path.as_ref().into()), file::open(path.as_ref(), external)?))
    }

    /// Reads a model that has no external data. Its weights share `bytes`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        Self::from_bytes_with(bytes, ExternalData::default())
    }

    /// Like [`from_bytes`](Self::from_bytes), for a model that has external data.
    pub fn from_bytes_with(bytes: impl Into<Bytes>, external: ExternalData) -> Result<Self> {
        Ok(Self::new(None, file::parse(bytes.into(), external)?))
    }

    /// The model of a graph in memory. `opsets` has the version of each domain, of which the default one is `""`.
    /// It cannot be saved as an ONNX file.
    pub fn from_definition(graph: &GraphDefinition, opsets: &BTreeMap<String, i64>) -> Result<Self> {
        Ok(Self::new(None, file::define(graph, opsets)?))
    }

    fn new(path: Option<PathBuf>, document: Document) -> Self {
        let summary = summary::of(&document);
        let outputs = document.main.outputs.iter().map(|output| output.port.clone());
        Self {
            path,
            summary: Arc::new(summary),
            outputs: outputs.collect(),
            document: Arc::new(document),
            freed: FreedAxes::new(),
        }
    }

    /// The model's own file, then those with its external data.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.document.files.iter().map(|(path, _)| path.as_path())
    }

    /// What the file holds, and what ferrule lacks for it.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Fails with [`Error::Unsupported`], which lists all of [`Summary::unsupported`], unless that is empty.
    pub fn check_supported(&self) -> Result<()> {
        self.check_nothing_is_missing().map_err(|cause| Error::in_file(self.path.as_deref(), cause))
    }

    /// Lets `input` have `shape`, by freeing each axis where that differs from a size that the model declares.
    /// Call it once for each shape that is to run.
    ///
    /// Constants that stand for a freed size, such as the target of a Reshape, follow it. Where it is not clear
    /// how, making the graph fails and names the node.
    pub fn override_shape(&mut self, input: &str, shape: &[usize]) -> Result<()> {
        let refuse = |reason| Error::Override { input: input.into(), reason };
        let ports = || self.document.main.inputs.iter().map(|declared| &declared.port);
        let Some(port) = ports().find(|port| port.name == input) else {
            let required: Vec<&str> = ports().filter(|port| !port.optional).map(|port| port.name.as_str()).collect();
            return Err(refuse(format!("the model has no such input, only {required:?}")));
        };
        let Some(declared) = &port.shape else { return Ok(()) };
        if declared.rank() != shape.len() {
            return Err(refuse(format!("{shape:?} has {} axes, but {declared} has {}", shape.len(), declared.rank())));
        }
        let differs = |&axis: &usize| matches!(declared[axis], Dim::Fixed(size) if size != shape[axis]);
        self.freed.extend((0..shape.len()).filter(differs).map(|axis| (input.to_string(), axis)));
        Ok(())
    }

    /// Gives each free axis of an input that has this label a fixed size. A saved file still has the label.
    pub fn fix_labelled_size(&mut self, label: &str, size: usize) {
        for input in &mut Arc::make_mut(&mut self.document).main.inputs {
            for dim in input.port.shape.iter_mut().flat_map(|shape| shape.iter_mut()) {
                if matches!(dim, Dim::Free(own) if own == label && !label.is_empty()) {
                    *dim = Dim::Fixed(size);
                }
            }
        }
    }

    /// Likewise for each axis with this denotation, such as `DATA_BATCH`. One that has another fixed size is an error.
    pub fn fix_denoted_size(&mut self, denotation: &str, size: usize) -> Result<()> {
        let axes = file::denoted_axes(&self.document, denotation);
        let axes = axes.map_err(|cause| Error::in_file(self.path.as_deref(), cause))?;
        let mut inputs = self.document.main.inputs.clone();
        for (name, axis) in axes {
            let input = inputs.iter_mut().find(|input| input.port.name == name);
            let Some(dim) = input.and_then(|input| input.port.shape.as_mut()?.get_mut(axis)) else { continue };
            if let Dim::Fixed(own) = *dim
                && own != size
            {
                let reason = format!("its axis {axis}, which is {denotation}, has the size {own} and not {size}");
                return Err(Error::Override { input: name, reason });
            }
            *dim = Dim::Fixed(size);
        }
        Arc::make_mut(&mut self.document).main.inputs = inputs;
        Ok(())
    }

    /// Makes the values called `names` the outputs, in place of the present ones. Each may be any value of the main
    /// graph, and what none of them needs is not computed.
    pub fn select_outputs(&mut self, names: &[&str]) -> Result<()> {
        let main = &self.document.main;
        let port = |&name: &&str| {
            if let Some(declared) = main.outputs.iter().chain(&main.inputs).find(|declared| declared.port.name == name)
            {
                return Ok(declared.port.clone());
            }
            let mut computed = main.nodes.iter().flat_map(|node| &node.outputs).chain(main.weights.keys());
            if !name.is_empty() && computed.any(|own| own == name) {
                Ok(Port::new(name, None, None))
            } else {
                Err(Error::NoSuchValue { name: name.into() })
            }
        };
        self.outputs = names.iter().map(port).collect::<Result<_>>()?;
        Ok(())
    }

    /// Registers a custom operator: `lower` builds the outputs of each of its nodes, instead of any lowering that
    /// ferrule has for it. The name starts with the domain unless that is the default one, as in `org.example.Mish`.
    pub fn register(
        &mut self,
        operator: &str,
        lower: impl for<'g> Fn(&Node<'_, 'g>) -> ferrule_graph::Result<Vec<Var<'g>>> + Send + Sync + 'static,
    ) {
        Arc::make_mut(&mut self.document).registered.insert(operator.into(), Arc::new(lower));
        self.summary = Arc::new(summary::of(&self.document));
    }

    fn build(&self, wanted: Wanted<'_>) -> ferrule_graph::Result<Graph> {
        self.check_nothing_is_missing()?;
        self.document.reading(|| lower::graph(&self.document, &self.freed, &self.outputs, wanted))
    }

    fn check_nothing_is_missing(&self) -> ferrule_graph::Result<()> {
        match &self.summary.unsupported[..] {
            [] => Ok(()),
            missing => Err(ferrule_graph::Error::Unsupported(format!("not supported: {}", missing.join(", ")))),
        }
    }
}

impl Source for Model {
    fn signature(&self) -> Signature {
        let inputs = self.document.main.inputs.iter().map(|input| input.port.clone());
        let mut signature = Signature::new(inputs.collect(), self.outputs.clone());
        signature.is_random = self.document.is_random;
        for port in &mut signature.inputs {
            for (axis, dim) in port.shape.iter_mut().flat_map(|shape| shape.iter_mut().enumerate()) {
                if self.freed.contains(&(port.name.clone(), axis)) {
                    *dim = Dim::Free(String::new());
                }
            }
        }
        // The declared sizes of the outputs were worked out for those of the inputs.
        let output_dims =
            signature.outputs.iter_mut().flat_map(|port| &mut port.shape).flat_map(|shape| shape.iter_mut());
        for dim in output_dims.filter(|dim| matches!(dim, Dim::Fixed(_)) && !self.freed.is_empty()) {
            *dim = Dim::Free(String::new());
        }
        signature
    }

    fn graph(&self, example: Option<&Example>) -> ferrule_graph::Result<Graph> {
        self.build(Wanted::of(example))
    }

    fn variants(&self) -> ferrule_graph::Result<Vec<Graph>> {
        lower::variants(|wanted| self.build(wanted))
    }
}

/// All that its graphs depend on. A registered operator counts by its address.
impl Hash for Model {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Document { bytes, main, registered, external_files, edited, given, .. } = &*self.document;
        (&bytes[..], format!("{:?}", self.signature())).hash(state);
        for (name, lower) in registered {
            (name, Arc::as_ptr(lower).addr()).hash(state);
        }
        if !external_files.is_empty()
            && let Some(path) = &self.path
        {
            path.hash(state);
        }
        if !edited.is_empty() || !external_files.is_empty() {
            let mut weights: Vec<_> = main.weights.iter().collect();
            weights.sort_by_key(|(name, _)| *name);
            for tensor in weights.iter().flat_map(|(_, stored)| stored.tensor()) {
                tensor.bytes().hash(state);
            }
        }
        for tensor in given {
            tensor.bytes().hash(state);
        }
        // A model whose file has been rewritten must not hash like the model that the file now holds.
        self.document.check_unchanged().is_ok().hash(state);
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("path", &self.path).field("summary", &self.summary).finish_non_exhaustive()
    }
}
