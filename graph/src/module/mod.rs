//! Modules: `.ferrule` files, which run on any device and need no importer.
//!
//! A module holds named functions, their weights and tuning results. A function is stored with the
//! [variants](Source::variants) that its source has at that time; `ferrule_compiler::Recorder` collects those that
//! calls need. `docs/modules.md` describes the format.
//!
//! ```
//! use ferrule_graph::module::Module;
//! use ferrule_graph::{Builder, DType, Tensor, interpret, shape};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("double.ferrule");
//! let g = Builder::new();
//! let x = g.input("x", DType::I32, shape![g.symbol("n")])?;
//! g.output("y", (x + x)?)?;
//! let mut module = Module::default();
//! module.insert("double", g.finish());
//! module.save(&path)?;
//!
//! let double = Module::open(&path)?.function("double")?.graph(None)?;
//! assert_eq!(interpret(&double, &[Tensor::vector(vec![1, 2])])?, [Tensor::vector(vec![2, 4])]);
//! # Ok::<(), ferrule_graph::Error>(())
//! ```

mod container;
mod decode;
mod encode;
mod form;
mod operators;
mod tensors;
mod text;
mod variants;
mod weights;
mod words;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use ferrule_tensor_core::{self as tensor_core, Bytes, MappedFile, replace_file};
use serde::{Deserialize, Serialize};

pub use container::{FORMAT_VERSION, has_module_header, is_module};

use self::form::TensorType;
use self::tensors::Tensors;
use crate::{Error, Example, Graph, Result, Signature, Source};

/// Why a module cannot be read or written. The public functions add its path.
type Reason = Box<dyn std::error::Error>;

/// Named functions, with tuning results and notes. Clones share the functions.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Module {
    functions: BTreeMap<String, Arc<dyn Source>>,
    /// The name of the candidate that won, by the key of its problem and device.
    pub tunings: BTreeMap<String, String>,
    /// Text for people and tools, which has no bearing on results.
    pub metadata: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    metadata: BTreeMap<String, String>,
    tunings: BTreeMap<String, String>,
    tensors: Vec<TensorType>,
    functions: BTreeMap<String, form::Function>,
}

impl Module {
    /// The default name of a function.
    pub const MAIN: &str = "main";

    /// Checks the file at `path` and maps its weights. If it is then written to in place, sessions keep their answers,
    /// and whatever needs the file again is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = MappedFile::open(&path)?;
        let module = Self::read(file.bytes(), Some(&file));
        file.check_unchanged()?;
        module.map_err(|reason| {
            tensor_core::Error::File { path: path.as_ref().into(), reason: reason.to_string() }.into()
        })
    }

    /// Reads a module that has no file, such as one inside a program. Its weights share `bytes`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        Self::read(bytes.into(), None).map_err(|reason| Error::Invalid(reason.to_string()))
    }

    /// Writes the module, replacing any file at `path` atomically. Equal weights are stored once.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (manifest, tensors) = self.encode()?;
        Ok(replace_file(path.as_ref(), |out| write(out, &manifest, &tensors))?)
    }

    /// What [`save`](Self::save) would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (manifest, tensors) = self.encode()?;
        let mut bytes = Vec::new();
        write(&mut bytes, &manifest, &tensors).map_err(|reason| Error::Invalid(reason.to_string()))?;
        Ok(bytes)
    }

    /// Adds a function, in the place of any other of that name, and takes over its tuning results.
    pub fn insert(&mut self, name: &str, source: impl Source + 'static) {
        self.tunings.extend(source.tunings());
        self.functions.insert(name.into(), Arc::new(source));
    }

    /// The names of the functions, in alphabetical order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.functions.keys().map(String::as_str)
    }

    /// The function called `name`. A session for it uses the module's tuning results.
    pub fn function(&self, name: &str) -> Result<Arc<dyn Source>> {
        let known = || self.names().collect::<Vec<_>>();
        let missing =
            || Error::Invalid(format!("the module has no function {name:?}; its functions are {:?}", known()));
        let source = self.functions.get(name).ok_or_else(missing)?.clone();
        Ok(Arc::new(TunedFunction { source, tunings: self.tunings.clone() }))
    }

    fn read(bytes: Bytes, file: Option<&MappedFile>) -> Result<Self, Reason> {
        let (manifest, weights) = container::read(&bytes, file)?;
        let Manifest { metadata, tunings, tensors, functions } = serde_json::from_slice(&manifest)
            .map_err(|error| format!("the module's manifest is not valid: {error}"))?;
        let tensors = weights::read(&weights, &tensors, file)
            .map_err(|error| format!("the module's weights are not valid: {error}"))?;
        let decode = |(name, function): (String, form::Function)| match function.decode(&tensors) {
            Ok(source) => Ok((name, source)),
            Err(error) => Err(format!("the module's function {name:?} is not valid: {error}")),
        };
        Ok(Self { functions: functions.into_iter().map(decode).collect::<Result<_, _>>()?, tunings, metadata })
    }

    fn encode(&self) -> Result<(Manifest, Tensors)> {
        let mut tensors = Tensors::default();
        let mut functions = BTreeMap::new();
        for (name, source) in &self.functions {
            functions.insert(name.clone(), form::Function::encode(source, &mut tensors)?);
        }
        let types = tensors.all().iter().map(TensorType::of).collect::<Result<_>>()?;
        let metadata = self.metadata.clone();
        let tunings = self.tunings.clone();
        Ok((Manifest { metadata, tunings, tensors: types, functions }, tensors))
    }
}

fn write(out: &mut dyn Write, manifest: &Manifest, tensors: &Tensors) -> Result<(), Reason> {
    let (header, ordered) = weights::arrange(tensors.all())?;
    container::write(out, serde_json::to_vec(manifest)?, &header, &ordered)
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("functions", &self.functions.keys()).finish_non_exhaustive()
    }
}

/// A function with its module's tuning results.
struct TunedFunction {
    source: Arc<dyn Source>,
    tunings: BTreeMap<String, String>,
}

impl Source for TunedFunction {
    fn signature(&self) -> Signature {
        self.source.signature()
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        self.source.graph(example)
    }

    fn variants(&self) -> Result<Vec<Graph>> {
        self.source.variants()
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        self.tunings.clone()
    }
}

#[cfg(test)]
mod tests;
