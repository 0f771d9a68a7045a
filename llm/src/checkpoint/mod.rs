//! A model's configuration, weights and tokeniser, from a GGUF file or from a folder as the hub has it.
//!
//! Both become one form: the names of transformers without their prefix, and the values that GGUF stores, such as a norm's
//! weight with its 1 added.

pub(crate) mod config;
mod hub;
pub(crate) mod metadata;
pub(crate) mod names;
mod rope;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use ferrule_runtime::graph::{DType, Tensor};
use ferrule_runtime::{Error, Result};
use serde_json::{Map, Value};

use self::config::Config;
use crate::architectures::Architecture;
use crate::gguf::{self, Gguf, StoredTensor};
use crate::{Tokenizer, in_file};

/// The settings of a `config.json`.
pub(crate) type Json = Map<String, Value>;

pub(crate) type Tensors = BTreeMap<String, StoredTensor>;

pub(crate) const EMBEDDINGS: &str = "embed_tokens.weight";

/// A language model as it is stored. Its weights are mapped, and are read as a device packs them.
#[derive(Clone)]
pub struct Checkpoint {
    pub(crate) architecture: &'static Architecture,
    pub(crate) config: Config,
    pub(crate) tensors: Tensors,
    pub(crate) origin: Origin,
    /// Or why there is none: a model without one can still continue tokens.
    tokenizer: Result<Arc<Tokenizer>, String>,
    files: Vec<PathBuf>,
}

/// What a checkpoint's configuration was read from.
#[derive(Clone)]
pub(crate) enum Origin {
    Gguf(Arc<Gguf>),
    Hub(Json),
}

impl Checkpoint {
    /// Opens a GGUF file, or a folder with `config.json` and safetensors. Any file of such a folder stands for it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_of_folder = path.extension().is_some_and(|extension| extension == "safetensors" || extension == "json");
        if path.is_dir() || is_of_folder { hub::open(path) } else { Self::from_gguf(Gguf::open(path)?) }
    }

    /// The model that a GGUF file holds.
    pub fn from_gguf(gguf: Gguf) -> Result<Self> {
        let path = gguf.files.first().cloned().unwrap_or_default();
        let name = gguf.text("general.architecture").ok_or_else(|| in_file(&path, "it names no architecture"))?;
        let architecture = Architecture::of_gguf(name)?;
        let config = metadata::config(architecture, &gguf).map_err(|reason| in_file(&path, reason))?;
        let mut tensors = Tensors::new();
        for (name, tensor) in gguf.tensors.iter().filter(|(name, _)| *name != metadata::ROPE_DIVISORS) {
            if names::layer_of(name).is_some_and(|layer| layer >= config.layers.len()) {
                continue;
            }
            let own = names::from_gguf(architecture, name).ok_or_else(|| unknown_tensor(&path, name))?;
            let mut tensor = tensor.clone();
            if own.ends_with("shared_expert_gate.weight") {
                tensor.data = tensor.data.reshape([1, tensor.data.len()])?;
            }
            tensors.insert(own, tensor);
        }
        let tokenizer = Tokenizer::from_gguf(&gguf).map(Arc::new).map_err(|error| error.to_string());
        let files = gguf.files.clone();
        Self { architecture, config, tensors, origin: Origin::Gguf(Arc::new(gguf)), tokenizer, files }.checked(&path)
    }

    fn checked(self, path: &Path) -> Result<Self> {
        match self.tensors.get(EMBEDDINGS).map(StoredTensor::shape) {
            Some(shape) if shape.rank() == 2 && shape[1] == self.config.width && shape[0] > 0 => Ok(self),
            Some(shape) => Err(in_file(path, format!("its embeddings are {shape}, not {} wide", self.config.width))),
            None => Err(in_file(path, "it has no embeddings of tokens")),
        }
    }

    /// The architecture's name in transformers, such as `llama`.
    pub fn architecture(&self) -> &'static str {
        self.architecture.model_type
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.config.layers.len()
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// The number of tokens that it knows.
    pub fn vocabulary(&self) -> usize {
        self.tensors[EMBEDDINGS].data.shape()[0]
    }

    /// The weights, by their names in transformers.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &StoredTensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The files that it was read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Its tokeniser, or why it has none.
    pub fn tokenizer(&self) -> Result<Arc<Tokenizer>> {
        self.tokenizer.clone().map_err(Error::Unsupported)
    }

    /// Whether `path` is a GGUF file, or a folder or a file that [`open`](Self::open) would take for a checkpoint's.
    pub fn is_at(path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        let starts_like_gguf = || {
            let mut magic = [0; 4];
            let read = fs::File::open(path).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut magic));
            read.is_ok() && magic == *gguf::MAGIC
        };
        match path.extension().and_then(|extension| extension.to_str()) {
            _ if path.is_dir() => hub::weights_in(path).is_some(),
            Some("gguf") => true,
            Some("safetensors" | "json") => path.with_file_name(hub::CONFIG).exists(),
            _ => path.is_file() && starts_like_gguf(),
        }
    }

    /// The embeddings of `tokens`, as `F32`. They are looked up in the file, so that no device holds the whole table.
    pub(crate) fn embed(table: &StoredTensor, tokens: &[u32]) -> Result<Tensor> {
        let &[vocabulary, len] = &table.data.shape()[..] else { unreachable!("opening has checked the table") };
        let row_bytes = len * table.data.dtype().bytes();
        let mut bytes = Vec::with_capacity(tokens.len() * row_bytes);
        for &token in tokens {
            if token as usize >= vocabulary {
                return Err(Error::Input(format!("the token {token} is not among the model's {vocabulary}")));
            }
            bytes.extend_from_slice(&table.data.bytes()[token as usize * row_bytes..][..row_bytes]);
        }
        table.data.check_unchanged()?;
        let data = Tensor::from_bytes(table.data.dtype(), [tokens.len(), len], bytes)?;
        StoredTensor { data, format: table.format }.decode()
    }
}

/// Such as `llama: 30 layers, 49152 tokens, a context of 8192, weights in F32, Q4_0`.
impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types: BTreeSet<String> = self.tensors.values().map(|tensor| tensor.tensor_type().to_string()).collect();
        write!(f, "{}: {} layers, {} tokens, ", self.architecture(), self.layers(), self.vocabulary())?;
        write!(f, "a context of {}, weights in {}", self.context(), Vec::from_iter(types).join(", "))
    }
}

fn unknown_tensor(path: &Path, name: &str) -> Error {
    Error::Unsupported(format!("{}: the tensor {name:?} has no place in this architecture", path.display()))
}

/// The content of a JSON file that holds an object.
pub(crate) fn read_json(path: &Path) -> Result<Json> {
    let text = fs::read_to_string(path).map_err(|error| in_file(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| in_file(path, error))
}

/// `tensor` with `change` applied to each weight, as `F32`.
pub(crate) fn mapped(tensor: &StoredTensor, change: impl Fn(f32) -> f32) -> Result<StoredTensor> {
    let weights = tensor.decode()?;
    let values = weights.values::<f32>()?;
    Ok(Tensor::from_fn(DType::F32, weights.shape(), |index| change(values[index]))?.into())
}
