//! A model's tensors by name, and reading them from a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrule_graph::{BlockFormat, Builder, Result, Tensor};
use ferrule_tensor_core::sync::Mutex;
use ferrule_tensor_core::{Error, files};

use crate::Scope;
use crate::context::Inference;

/// The most names that an error suggests, and how alike they must be, from 0 to 1.
const MAX_SUGGESTIONS: usize = 3;
const MIN_SIMILARITY: f64 = 0.4;

/// Tensors by name. Clones share them, and those that a [`Scope`] makes are added.
#[derive(Clone, Default)]
pub struct Weights {
    tensors: Arc<Mutex<BTreeMap<String, Tensor>>>,
    /// The format of each tensor that holds blocks.
    formats: Arc<Mutex<BTreeMap<String, BlockFormat>>>,
    /// If a weight that is missing is made, the seed for it.
    pub(crate) seed: Option<u64>,
}

/// The index of a sharded checkpoint.
#[derive(serde::Deserialize)]
struct ShardIndex {
    /// The file of each tensor.
    weight_map: BTreeMap<String, PathBuf>,
}

impl Weights {
    /// The files that stand for a folder or a repository, in the order in which they are looked for.
    pub const FILES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

    /// No weights yet: each is drawn from its initialiser when a layer first asks for it.
    pub fn seeded(seed: u64) -> Self {
        Self { seed: Some(seed), ..Self::default() }
    }

    /// The weights in a `.safetensors` or `.npz` file, in the shards that a `.safetensors.index.json` lists, or in a
    /// folder that has `model.safetensors` or its index. A safetensors file is mapped, and read as a session packs it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            let file = Self::FILES.iter().map(|name| path.join(name)).find(|file| file.exists());
            let missing = || in_file(path, format!("the folder has neither {}", Self::FILES.join(" nor ")));
            return Self::open(file.ok_or_else(missing)?);
        }
        if path.extension().is_none_or(|extension| extension != "json") {
            return Ok(files::map(path)?.into_iter().collect());
        }
        let index = ShardIndex::read(path)?;
        let mut tensors = BTreeMap::new();
        for shard in index.shards() {
            let stored = files::map(path.with_file_name(shard))?;
            tensors.extend(stored.into_iter().filter(|(name, _)| index.weight_map.get(name) == Some(shard)));
        }
        match index.weight_map.iter().find(|(name, _)| !tensors.contains_key(*name)) {
            Some((name, shard)) => Err(in_file(&path.with_file_name(shard), format!("it lacks {name:?}")).into()),
            None => Ok(tensors.into_iter().collect()),
        }
    }

    /// The names of the files that the index of a sharded checkpoint lists. They lie beside it.
    pub fn shards(index: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        Ok(ShardIndex::read(index.as_ref())?.shards().into_iter().cloned().collect())
    }

    /// Writes all weights to a `.safetensors` or `.npz` file. Blocks are written as the floats that they hold.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut tensors = self.to_vec();
        for (name, tensor) in &mut tensors {
            if let Some(format) = self.format(name) {
                *tensor = format.decode(tensor)?;
            }
        }
        Ok(files::write(path, &tensors)?)
    }

    /// The root of these weights, for inference: they are constants of `builder`, and dropout does nothing.
    pub fn scope<'g>(&self, builder: &'g Builder) -> Scope<'g> {
        Scope::new(self, Inference(builder))
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<Tensor> {
        self.tensors.lock().get(name).cloned()
    }

    /// Adds a tensor, or replaces the one of its name.
    pub fn insert(&self, name: impl Into<String>, tensor: Tensor) {
        let name = name.into();
        self.formats.lock().remove(&name);
        self.tensors.lock().insert(name, tensor);
    }

    /// Likewise for quantised weights: `U8`, with whole blocks along the last axis. Linear layers, embeddings and experts
    /// read them as they are, and may round their inputs to 8 bits as GGUF's runtime does.
    pub fn insert_blocks(&self, name: impl Into<String>, blocks: Tensor, format: BlockFormat) {
        let name = name.into();
        self.insert(&name, blocks);
        self.formats.lock().insert(name, format);
    }

    /// The format of the tensor of this name, if it holds blocks.
    pub fn format(&self, name: &str) -> Option<BlockFormat> {
        self.formats.lock().get(name).copied()
    }

    /// All names, sorted.
    pub fn names(&self) -> Vec<String> {
        self.tensors.lock().keys().cloned().collect()
    }

    /// All tensors, sorted by their names.
    pub fn to_vec(&self) -> Vec<(String, Tensor)> {
        self.tensors.lock().clone().into_iter().collect()
    }

    /// The names most like `name`, of the other tensors that `fit`.
    pub(crate) fn near_matches(&self, name: &str, fit: impl Fn(&Tensor) -> bool) -> Vec<String> {
        let similarity = |other: &str| {
            // A wrong prefix is the usual mistake, however long it is.
            let differs_by_prefix = other.ends_with(&format!(".{name}")) || name.ends_with(&format!(".{other}"));
            strsim::normalized_levenshtein(name, other) + f64::from(differs_by_prefix)
        };
        let tensors = self.tensors.lock();
        let candidates = tensors.iter().filter(|(other, tensor)| *other != name && fit(tensor));
        let mut ranked: Vec<(f64, &String)> = candidates.map(|(other, _)| (similarity(other), other)).collect();
        ranked.retain(|(similarity, _)| *similarity >= MIN_SIMILARITY);
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        ranked.into_iter().take(MAX_SUGGESTIONS).map(|(_, other)| other.clone()).collect()
    }
}

impl ShardIndex {
    fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|error| in_file(path, error))?;
        let index: Self =
            serde_json::from_slice(&bytes).map_err(|error| in_file(path, format!("no index of shards: {error}")))?;
        match index.weight_map.values().find(|shard| shard.file_name() != Some(shard.as_os_str())) {
            Some(shard) => Err(in_file(path, format!("the shard {shard:?} does not lie beside its index")).into()),
            None => Ok(index),
        }
    }

    fn shards(&self) -> BTreeSet<&PathBuf> {
        self.weight_map.values().collect()
    }
}

fn in_file(path: &Path, reason: impl ToString) -> Error {
    Error::File { path: path.into(), reason: reason.to_string() }
}

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for Weights {
    fn from_iter<Tensors: IntoIterator<Item = (Name, Tensor)>>(tensors: Tensors) -> Self {
        let weights = Self::default();
        for (name, tensor) in tensors {
            weights.insert(name, tensor);
        }
        weights
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(name, tensor): (String, Tensor)| (name, format!("{} {}", tensor.dtype(), tensor.shape()));
        f.debug_map().entries(self.to_vec().into_iter().map(describe)).finish()
    }
}
