//! Loading, inspecting and saving a model.

mod compilation;
mod content;
#[cfg(feature = "onnx")]
mod editing;
mod function;
pub(crate) mod location;
mod summary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub use crate::graph::Summary;
pub use compilation::Compilation;

use self::function::ModuleFunction;
use self::location::locate;
use crate::graph::module::{Module, is_module};
use crate::graph::{self, Example, Graph, Signature, Source};
use crate::{Error, Options, Result, Session};

/// The description of a model, with nothing compiled: an ONNX file, one function of a module, or a graph.
/// Clones share the weights, which stay in the mapped file. It can be serialised and sent to another process.
///
/// Loading checks the file, but not whether ferrule can run it, so that any model can be inspected.
#[derive(Clone, Debug)]
pub struct Model {
    format: Format,
    summary: Summary,
    /// The model's file, and those with its weights.
    files: Vec<PathBuf>,
    /// A hash of its content, once that has been needed.
    key: Arc<OnceLock<u128>>,
}

#[derive(Clone, Debug)]
enum Format {
    #[cfg(feature = "onnx")]
    Onnx(crate::onnx::Model),
    Module(ModuleFunction),
}

impl Model {
    /// Reads an `.onnx` file, [a folder's](Self::file_in) or a `.ferrule` module or, with the feature `hub`, downloads
    /// `hf:OWNER/REPO[@REVISION][/FILE]` first. Of a module it takes the only function, or else `main`.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::read(name.as_ref(), None)
    }

    /// Like [`load`](Self::load), for the function of a module that is called `function`.
    pub fn load_function(name: impl AsRef<Path>, function: &str) -> Result<Self> {
        Self::read(name.as_ref(), Some(function))
    }

    /// The function of `module` that is called `function`.
    pub fn from_module(module: &Module, function: &str) -> Result<Self> {
        let source = module.function(function)?;
        let summary = summary::of_function(module, function, &source)?;
        Ok(Self::new(Format::Module(ModuleFunction::new(source)), summary))
    }

    /// The model of a graph that was built in code.
    pub fn from_graph(graph: Graph) -> Result<Self> {
        let mut module = Module::default();
        module.insert(Module::MAIN, graph);
        Self::from_module(&module, Module::MAIN)
    }

    /// The model of a [graph](crate::llm::Checkpoint::graph) of `checkpoint`, which knows its files.
    #[cfg(feature = "llm")]
    pub fn from_checkpoint(checkpoint: &crate::llm::Checkpoint, graph: Graph) -> Result<Self> {
        let mut model = Self { files: checkpoint.files().into(), ..Self::from_graph(graph)? };
        model.summary.producer = format!("a checkpoint of {checkpoint}");
        model.summary.functions.clear();
        Ok(model)
    }

    fn new(format: Format, summary: Summary) -> Self {
        Self { format, summary, files: Vec::new(), key: Arc::default() }
    }

    /// The named function of `module`; without a name its only one, or else `main`.
    fn from_module_or_default(module: &Module, function: Option<&str>) -> Result<Self> {
        let only = if module.names().len() == 1 { module.names().next() } else { None };
        Self::from_module(module, function.or(only).unwrap_or(Module::MAIN))
    }

    /// Access for a change of content, which invalidates the hash.
    fn format_mut(&mut self) -> &mut Format {
        self.key = Arc::default();
        &mut self.format
    }

    fn read(name: &Path, function: Option<&str>) -> Result<Self> {
        let path = locate(name)?;
        if is_module(&path) {
            let model = Self::from_module_or_default(&Module::open(&path)?, function)?;
            return Ok(Self { files: vec![path], ..model });
        }
        let model = Self::import(&path)?;
        if let Some(function) = function
            && function != Module::MAIN
        {
            return Err(Error::file(path, format!("it is not a module, so it has no function {function:?}")));
        }
        Ok(model)
    }

    #[cfg(feature = "onnx")]
    fn import(path: &Path) -> Result<Self> {
        Ok(crate::onnx::Model::open(path).map_err(crate::onnx_error)?.into())
    }

    #[cfg(not(feature = "onnx"))]
    fn import(path: &Path) -> Result<Self> {
        path.metadata().map_err(|error| Error::file(path, error))?;
        Err(Error::file(path, "it is not a module, and ferrule-api was built without its feature `onnx`"))
    }

    /// What the file holds, and which of its features are unsupported.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The size of the model's file and its external data.
    pub fn file_bytes(&self) -> u64 {
        self.files.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
    }

    /// Lets `input` have `shape`, even though the model declares other sizes. Call it for each shape that is to run.
    ///
    /// Constants that repeat such a size are adjusted too. Where that is impossible, compiling or running fails and
    /// names the node. A module has only the overrides that it was compiled with.
    pub fn override_shape(&mut self, input: &str, shape: &[usize]) -> Result<()> {
        match self.format_mut() {
            #[cfg(feature = "onnx")]
            Format::Onnx(onnx) => onnx.override_shape(input, shape).map_err(crate::onnx_error),
            Format::Module(function) => function.check_shape(input, shape),
        }
    }

    /// Makes the named values the outputs; nodes that they do not need are not computed. Each may be any value of an
    /// ONNX model's main graph, or any output of a module.
    pub fn select_outputs(&mut self, names: &[impl AsRef<str>]) -> Result<()> {
        let names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
        match self.format_mut() {
            #[cfg(feature = "onnx")]
            Format::Onnx(onnx) => onnx.select_outputs(&names).map_err(crate::onnx_error),
            Format::Module(function) => function.select_outputs(&names),
        }
    }

    /// Compiles the model for the named devices, as [`backends`](crate::backends) reads them, with default options.
    /// For other choices, pass the model to [`Session::new`].
    pub fn session(&self, devices: &str) -> Result<Session> {
        Session::new(self.clone(), crate::backends(devices, None)?, Options::default())
    }

    /// Writes the model as a module. For one whose graph depends on its inputs, or for tuning, use a [`Compilation`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_module_output(&path)?;
        Ok(self.to_module()?.save(path)?)
    }

    /// Fails if writing to `path` would replace the model's own file or its external data.
    pub fn check_output(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        // Opening a named pipe to compare it would wait for ever.
        let is_own = |own: &PathBuf| path.is_file() && same_file::is_same_file(own, path).unwrap_or(false);
        if self.files.iter().any(is_own) {
            return Err(Error::file(
                path,
                "the model is read from this file, which would be lost; choose another name",
            ));
        }
        Ok(())
    }

    /// Like [`check_output`](Self::check_output) for a module, which may replace the one that it came from.
    pub fn check_module_output(&self, path: impl AsRef<Path>) -> Result<()> {
        if is_module(path.as_ref()) && self.is_module() { Ok(()) } else { self.check_output(path) }
    }

    /// Whether it is a function of a module, and not an ONNX model.
    pub fn is_module(&self) -> bool {
        matches!(self.format, Format::Module(_))
    }

    fn to_module(&self) -> Result<Module> {
        let mut module = Module::default();
        Compilation::new(self)?.add_to(&mut module, Module::MAIN)?;
        Ok(module)
    }

    fn source(&self) -> &dyn Source {
        match &self.format {
            #[cfg(feature = "onnx")]
            Format::Onnx(onnx) => onnx,
            Format::Module(function) => function,
        }
    }
}

impl Source for Model {
    fn signature(&self) -> Signature {
        self.source().signature()
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        self.source().graph(example)
    }

    fn variants(&self) -> graph::Result<Vec<Graph>> {
        self.source().variants()
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        self.source().tunings()
    }
}
