//! The arguments of `InferenceSession`, converted to a model, backends and options.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use ferrule_api::graph::module::{has_module_header, is_module};
use ferrule_api::onnx::{self, ExternalData};
use ferrule_api::{
    Backend, Budget, Error, HUB_PREFIX, Model, Module, Options, Precision, Result, Tensor, Tune, hub, onnx_error,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::{self, InputError};
use crate::interrupt::timeout;
use crate::types;

#[derive(FromPyObject)]
enum Location {
    Memory(PyBackedBytes),
    File(PathBuf),
}

/// The fields of `ferrule._settings.Weight`.
#[derive(FromPyObject)]
struct Weight {
    name: String,
    element_type: i64,
    shape: Vec<usize>,
    content: PyBackedBytes,
}

impl Weight {
    fn tensor(self) -> Result<(String, Tensor)> {
        let unknown = || Error::Input(format!("no tensor has the element type {}", self.element_type));
        let dtype = types::from_code(self.element_type).ok_or_else(unknown)?;
        Ok((self.name, Tensor::from_bytes(dtype, self.shape, Bytes::from_owner(self.content))?))
    }
}

/// The fields of `ferrule._settings.Edits`.
#[derive(FromPyObject)]
struct Edits {
    labelled_sizes: Vec<(String, usize)>,
    denoted_sizes: Vec<(String, usize)>,
    weights: Vec<Weight>,
    external_weights: Vec<Weight>,
    external_files: Vec<(String, PyBackedBytes)>,
    external_folder: Option<PathBuf>,
}

impl Edits {
    fn read(self, location: Location) -> Result<Model> {
        let mut external = ExternalData::default();
        external.tensors = self.external_weights.into_iter().map(Weight::tensor).collect::<Result<_>>()?;
        for (name, content) in self.external_files {
            external.files.insert(name, Bytes::from_owner(content));
        }
        external.folder = self.external_folder;
        let supplied: Vec<_> = external.tensors.clone().into_iter().collect();
        let location = match location {
            Location::File(name) => Location::File(file_of(name)?),
            bytes => bytes,
        };
        let model = match location {
            Location::Memory(bytes) if !has_module_header(&bytes) => {
                onnx::Model::from_bytes_with(Bytes::from_owner(bytes), external)
            }
            Location::File(path) if !is_module(&path) => onnx::Model::open_with(path, external),
            _ => {
                return Err(Error::Unsupported(
                    "only an ONNX model takes other sizes or weights, and not a module".into(),
                ));
            }
        };
        let mut model = model.map_err(onnx_error)?;
        // One set of options may serve several models, so each takes only the weights that it has.
        let mut weights = self.weights.into_iter().map(Weight::tensor).collect::<Result<Vec<_>>>()?;
        weights.retain(|(name, _)| model.has_weight(name));
        model.set_weights(&[supplied, weights].concat()).map_err(onnx_error)?;
        for (label, size) in self.labelled_sizes {
            model.fix_labelled_size(&label, size);
        }
        for (denotation, size) in self.denoted_sizes {
            model.fix_denoted_size(&denotation, size).map_err(onnx_error)?;
        }
        Ok(model.into())
    }
}

/// The file that a name on the hub or a folder stands for.
fn file_of(name: PathBuf) -> Result<PathBuf> {
    match name.to_str().filter(|name| name.starts_with(HUB_PREFIX)) {
        Some(name) => hub::download(name, |_| ()),
        None => Ok(Model::file_in(&name).unwrap_or(name)),
    }
}

/// The fields of `ferrule._settings.Settings`.
#[derive(FromPyObject)]
pub(crate) struct Settings {
    model: Location,
    function: Option<String>,
    device: String,
    threads: Option<NonZeroUsize>,
    split: Option<String>,
    micro_batches: Option<NonZeroUsize>,
    precision: String,
    strict: bool,
    tune: String,
    memory_budget: Option<usize>,
    timeout: Option<f64>,
    seed: Option<u64>,
    edits: Option<Edits>,
}

impl Settings {
    pub(crate) fn model(self) -> Result<Model> {
        if let Some(edits) = self.edits {
            return edits.read(self.model);
        }
        match (self.model, &self.function) {
            (Location::File(path), None) => Model::load(path),
            (Location::File(path), Some(function)) => Model::load_function(path, function),
            (Location::Memory(bytes), None) => Model::from_bytes(Bytes::from_owner(bytes)),
            (Location::Memory(bytes), Some(function)) => {
                Model::from_module(&Module::from_bytes(Bytes::from_owner(bytes))?, function)
            }
        }
    }

    pub(crate) fn path(&self) -> PyResult<&Path> {
        match &self.model {
            Location::File(path) => Ok(path),
            Location::Memory(_) => Err(InputError::new_err("a language model is a path or a name, not bytes")),
        }
    }

    pub(crate) fn backends(&self) -> PyResult<Vec<Arc<dyn Backend>>> {
        let Some(split) = &self.split else {
            return ferrule_api::backends(&self.device, self.threads).map_err(errors::of_call);
        };
        let strategy = split.parse().map_err(|reason| InputError::new_err(format!("split {split:?}: {reason}")))?;
        let mut devices = ferrule_api::split(&self.device, self.threads, strategy).map_err(errors::of_call)?;
        if let Some(count) = self.micro_batches {
            devices = devices.with_micro_batches(count);
        }
        Ok(vec![Arc::new(devices)])
    }

    pub(crate) fn options(&self) -> PyResult<Options> {
        let mut options = Options::default();
        // Arrays take over the memory of outputs.
        options.reuse_outputs = false;
        options.strict = self.strict;
        options.seed = self.seed;
        let precisions =
            [("auto", Precision::Auto), ("f32", Precision::F32), ("f16", Precision::F16), ("bf16", Precision::Bf16)];
        options.precision = choose("precision", &self.precision, &precisions)?;
        let levels = [("off", Tune::Off), ("quick", Tune::Quick), ("exhaustive", Tune::Exhaustive)];
        options.tune = choose("tune", &self.tune, &levels)?;
        options.budget = self.memory_budget.map(Budget::new);
        options.timeout = self.timeout.map(timeout).transpose()?;
        Ok(options)
    }
}

pub(crate) fn choose<T: Copy>(setting: &str, given: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(name, _)| *name == given).map(|(_, choice)| *choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| name).collect();
        InputError::new_err(format!("{setting} must be one of {names:?}, not {given:?}"))
    })
}
