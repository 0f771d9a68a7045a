//! Checkpoints: a safetensors file with all that changes in training. `docs/training.md` describes the format.

use std::collections::BTreeMap;
use std::path::Path;

use ferrule_runtime::graph::Tensor;
use ferrule_tensor_core::files;
use xxhash_rust::xxh3::Xxh3;

use crate::update::{BATCHES, next};
use crate::{Error, Result, Trainer};

/// The tensor that holds the format's version.
const VERSION: &str = "ferrule.checkpoint_version";
const FORMAT_VERSION: i32 = 2;
/// The tensor that holds the checksum of the state, since version 2.
const CHECKSUM: &str = "ferrule.checksum";

/// The XXH3 hash of each tensor's name and bytes, in the order of the names.
fn checksum(tensors: &[(String, Tensor)]) -> u64 {
    let mut sorted = Vec::from_iter(tensors);
    sorted.sort_by_key(|(name, _)| name);
    let mut hasher = Xxh3::new();
    for (name, tensor) in sorted {
        hasher.update(name.as_bytes());
        hasher.update(tensor.bytes());
    }
    hasher.digest()
}

impl Trainer {
    /// Writes a checkpoint, whose name ends in `.safetensors`. Any old file is replaced in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = self.changing_state()?;
        tensors.push((CHECKSUM.into(), Tensor::scalar(checksum(&tensors))));
        tensors.push((VERSION.into(), Tensor::scalar(FORMAT_VERSION)));
        Ok(files::write(path, &tensors)?)
    }

    /// A hash of all its weights and of the optimiser's state, by which replicas can tell that they are alike.
    pub fn fingerprint(&self) -> Result<u64> {
        let mut tensors = self.changing_state()?;
        tensors.extend(self.held.iter().filter_map(|held| Some((held.name.clone(), held.frozen.clone()?))));
        Ok(checksum(&tensors))
    }

    /// Takes over the state of a trainer of the same model and optimiser.
    pub fn copy_state_from(&mut self, other: &Self) -> Result<()> {
        self.restore(other.changing_state()?);
        Ok(())
    }

    fn changing_state(&self) -> Result<Vec<(String, Tensor)>> {
        let changing = self.held.iter().filter(|held| held.frozen.is_none());
        changing.map(|held| Ok((held.name.clone(), self.state.get(&held.name)?))).collect()
    }

    fn restore(&mut self, values: Vec<(String, Tensor)>) {
        for (name, tensor) in values {
            self.state.insert(&name, Some(&next(&name)), tensor);
        }
    }

    /// Goes on from a checkpoint of the same model and optimiser. On the same device, with the same batches from there on,
    /// it gives the same bits as if it had never stopped. An error changes nothing.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let refuse = |reason: String| Error::file(path.as_ref(), reason);
        let mut stored: BTreeMap<String, Tensor> = files::read(&path)?.into_iter().collect();
        let version =
            stored.remove(VERSION).ok_or_else(|| refuse(format!("it is no checkpoint, as it lacks {VERSION:?}")))?;
        let stated_checksum = match version.to_vec::<i32>().as_deref() {
            Ok([1]) => None,
            Ok([FORMAT_VERSION]) => {
                Some(stored.remove(CHECKSUM).ok_or_else(|| refuse(format!("it is damaged: it lacks {CHECKSUM:?}")))?)
            }
            Ok(&[newer]) if newer > FORMAT_VERSION => {
                return Err(refuse(format!("it has format version {newer}, and the newest known is {FORMAT_VERSION}")));
            }
            _ => return Err(refuse(format!("it is damaged: {VERSION:?} is {version}"))),
        };
        let mut values = Vec::new();
        for held in self.held.iter().filter(|held| held.frozen.is_none()) {
            let name = &held.name;
            let (dtype, shape) = &held.shape;
            let tensor = stored.remove(name).ok_or_else(|| refuse(format!("it lacks {name:?}")))?;
            if (tensor.dtype(), tensor.shape()) != (*dtype, shape) {
                return Err(refuse(format!("{name:?} is {} {}, not {dtype} {shape}", tensor.dtype(), tensor.shape())));
            }
            if name == BATCHES && tensor.at(0).to_i64() < 0 {
                return Err(refuse(format!("it is damaged: {name:?} is {tensor}")));
            }
            values.push((name.clone(), tensor));
        }
        if let Some(name) = stored.keys().next() {
            return Err(refuse(format!("it has {name:?}, which this training does not change")));
        }
        if stated_checksum.is_some_and(|stated| stated != Tensor::scalar(checksum(&values))) {
            return Err(refuse("it is damaged: its checksum does not match".into()));
        }
        self.restore(values);
        Ok(())
    }
}
