//! Checkpoints: a safetensors file with every tensor that training changes. `docs/training.md` describes the format.

use std::collections::BTreeMap;
use std::path::Path;

use ferrule_runtime::graph::Tensor;
use ferrule_tensor_core::files;
use xxhash_rust::xxh3::Xxh3;

use crate::trainer::TrainerTensor;
use crate::update::{BATCHES, is_optimizer_state_of, next_name};
use crate::{Error, NamedTensors, Result, Trainer};

/// The tensor that holds the format's version.
const VERSION_KEY: &str = "ferrule.checkpoint_version";
const FORMAT_VERSION: i32 = 2;
/// The tensor that holds the checksum of the state, since version 2.
const CHECKSUM_KEY: &str = "ferrule.checksum";

/// The XXH3 hash of each tensor's name and bytes, in the order of the names.
fn checksum(tensors: &[(String, Tensor)]) -> u64 {
    let mut sorted: Vec<_> = tensors.iter().collect();
    sorted.sort_by_key(|(name, _)| name);
    let mut hasher = Xxh3::new();
    for (name, tensor) in sorted {
        hasher.update(name.as_bytes());
        hasher.update(tensor.bytes());
    }
    hasher.digest()
}

impl Trainer {
    /// Writes a checkpoint, whose name ends in `.safetensors`. An existing file is replaced atomically.
    ///
    /// # Errors
    /// If the optimiser's state is [sharded](crate::Recipe::shard_optimizer), since the checkpoint would lack most of it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        if self.is_sharded() {
            return Err(Error::Input(
                "this replica has only a shard of the optimiser's state, so save all replicas together".into(),
            ));
        }
        self.save_with(path, NamedTensors::new())
    }

    /// Whether other replicas have a part of the optimiser's state.
    pub fn is_sharded(&self) -> bool {
        self.foreign_parameters.is_some()
    }

    /// A copy of the optimiser's state that no other replica has.
    pub fn optimizer_shard(&self) -> Result<NamedTensors> {
        self.values(self.mutable_tensors().filter(|tensor| tensor.is_shard))
    }

    /// Writes a checkpoint with the [`shards`](Self::optimizer_shard) of all other replicas. It is that of a single trainer.
    pub fn save_with(&self, path: impl AsRef<Path>, shards: NamedTensors) -> Result<()> {
        let mut tensors = self.values(self.mutable_tensors())?;
        tensors.extend(shards);
        tensors.push((CHECKSUM_KEY.into(), Tensor::scalar(checksum(&tensors))));
        tensors.push((VERSION_KEY.into(), Tensor::scalar(FORMAT_VERSION)));
        Ok(files::write(path, &tensors)?)
    }

    /// A hash of all its weights and of the optimiser's state that replicas share, by which they can check that they agree.
    pub fn fingerprint(&self) -> Result<u64> {
        let mut tensors = self.values(self.mutable_tensors().filter(|tensor| !tensor.is_shard))?;
        for tensor in &self.tensors {
            if let Some(value) = &tensor.frozen {
                tensors.push((tensor.name.clone(), value.clone()));
            }
        }
        Ok(checksum(&tensors))
    }

    /// Copies the state of another trainer, which must have the same model and optimiser.
    pub fn copy_state_from(&mut self, other: &Self) -> Result<()> {
        self.restore(other.values(self.mutable_tensors())?);
        Ok(())
    }

    /// The tensors that are not frozen.
    fn mutable_tensors(&self) -> impl Iterator<Item = &TrainerTensor> {
        self.tensors.iter().filter(|tensor| tensor.frozen.is_none())
    }

    fn values<'a>(&self, tensors: impl Iterator<Item = &'a TrainerTensor>) -> Result<NamedTensors> {
        tensors.map(|tensor| Ok((tensor.name.clone(), self.state.get(&tensor.name)?))).collect()
    }

    fn restore(&mut self, values: Vec<(String, Tensor)>) {
        for (name, tensor) in values {
            self.state.insert(&name, Some(&next_name(&name)), tensor);
        }
    }

    /// Resumes from a checkpoint of the same model and optimiser. On the same device and with the same batches,
    /// training then gives the same bits as if it had never stopped. After an error, the trainer is unchanged.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let invalid = |reason: String| Error::file(path.as_ref(), reason);
        let mut stored: BTreeMap<String, Tensor> = files::read(&path)?.into_iter().collect();
        let version = stored
            .remove(VERSION_KEY)
            .ok_or_else(|| invalid(format!("it is no checkpoint, as it lacks {VERSION_KEY:?}")))?;
        let stated_checksum = match version.to_vec::<i32>().as_deref() {
            Ok([1]) => None,
            Ok([FORMAT_VERSION]) => Some(
                stored
                    .remove(CHECKSUM_KEY)
                    .ok_or_else(|| invalid(format!("it is damaged: it lacks {CHECKSUM_KEY:?}")))?,
            ),
            Ok(&[newer]) if newer > FORMAT_VERSION => {
                return Err(invalid(format!(
                    "it has format version {newer}, and the newest known is {FORMAT_VERSION}"
                )));
            }
            _ => return Err(invalid(format!("it is damaged: {VERSION_KEY:?} is {version:?}"))),
        };
        let mut values = Vec::new();
        for TrainerTensor { name, dtype, shape, .. } in self.mutable_tensors() {
            let tensor = stored.remove(name).ok_or_else(|| invalid(format!("it lacks {name:?}")))?;
            if tensor.dtype() != *dtype || tensor.shape() != shape {
                return Err(invalid(format!("{name:?} is {} {}, not {dtype} {shape}", tensor.dtype(), tensor.shape())));
            }
            if name == BATCHES && tensor.at(0).to_i64() < 0 {
                return Err(invalid(format!("it is damaged: {name:?} is {tensor:?}")));
            }
            values.push((name.clone(), tensor));
        }
        let is_foreign = |name: &str| {
            self.foreign_parameters.iter().flatten().any(|parameter| is_optimizer_state_of(name, parameter))
        };
        if let Some(name) = stored.keys().find(|name| !is_foreign(name)) {
            return Err(invalid(format!("it has {name:?}, which this training does not change")));
        }
        let all: NamedTensors = values.iter().cloned().chain(stored).collect();
        if stated_checksum.is_some_and(|stated| stated != Tensor::scalar(checksum(&all))) {
            return Err(invalid("it is damaged: its checksum does not match".into()));
        }
        self.restore(values);
        Ok(())
    }
}
