//! Checkpoints: a safetensors file with all that changes in training. `docs/training.md` describes the format.

use std::collections::BTreeMap;
use std::path::Path;

use ferrule_runtime::graph::Tensor;
use ferrule_tensor_core::files;

use crate::update::{BATCHES, next};
use crate::{Error, Result, Trainer};

/// The tensor that holds the format's version.
const VERSION: &str = "ferrule.checkpoint_version";
const FORMAT_VERSION: i32 = 1;

impl Trainer {
    /// Writes a checkpoint, whose name ends in `.safetensors`. Any old file is replaced in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = vec![(VERSION.to_owned(), Tensor::scalar(FORMAT_VERSION))];
        for held in self.held.iter().filter(|held| held.frozen.is_none()) {
            tensors.push((held.name.clone(), self.state.get(&held.name)?));
        }
        Ok(files::write(path, &tensors)?)
    }

    /// Goes on from a checkpoint of the same model and optimiser. On the same device, with the same batches from there on,
    /// it gives the same bits as if it had never stopped. An error changes nothing.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let refuse = |reason: String| Error::Checkpoint { path: path.as_ref().into(), reason };
        let mut stored: BTreeMap<String, Tensor> = files::read(&path)?.into_iter().collect();
        let version =
            stored.remove(VERSION).ok_or_else(|| refuse(format!("it is no checkpoint, as it lacks {VERSION:?}")))?;
        match version.to_vec::<i32>().as_deref() {
            Ok([FORMAT_VERSION]) => {}
            Ok(&[newer]) if newer > FORMAT_VERSION => {
                return Err(refuse(format!("it has format version {newer}, and the newest known is {FORMAT_VERSION}")));
            }
            _ => return Err(refuse(format!("it is damaged: {VERSION:?} is {version}"))),
        }
        let mut values = Vec::new();
        for held in self.held.iter().filter(|held| held.frozen.is_none()) {
            let (name, (dtype, shape)) = (&held.name, &held.shape);
            let tensor = stored.remove(name).ok_or_else(|| refuse(format!("it lacks {name:?}")))?;
            if (tensor.dtype(), tensor.shape()) != (*dtype, shape) {
                return Err(refuse(format!("{name:?} is {} {}, not {dtype} {shape}", tensor.dtype(), tensor.shape())));
            }
            if name == BATCHES && tensor.at(0).to_i64() < 0 {
                return Err(refuse(format!("it is damaged: {name:?} is {tensor}")));
            }
            values.push((name, tensor));
        }
        if let Some(name) = stored.keys().next() {
            return Err(refuse(format!("it has {name:?}, which this training does not change")));
        }
        values.into_iter().for_each(|(name, tensor)| self.state.insert(name, Some(&next(name)), tensor));
        Ok(())
    }
}
