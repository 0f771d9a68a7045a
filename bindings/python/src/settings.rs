//! The arguments of `InferenceSession`, converted to a model, backends and options.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use ferrule_api::{Backend, Budget, Model, Module, Options, Precision, Result, Tune};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::{self, InputError};
use crate::interrupt::timeout;

#[derive(FromPyObject)]
enum Location {
    Memory(PyBackedBytes),
    File(PathBuf),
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
}

impl Settings {
    pub(crate) fn model(self) -> Result<Model> {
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
