//! GGUF, the file format of llama.cpp: metadata by key, and tensors by name. It is specified in `docs/gguf.md` of
//! ggml-org/ggml.

mod read;
mod write;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use ferrule_runtime::Result;
use ferrule_runtime::graph::{BlockFormat, DType, Shape, Tensor};

pub use write::{TensorInfo, write};

use crate::in_file;

/// What a file starts with.
pub const MAGIC: &[u8; 4] = b"GGUF";

/// Tensors start at a multiple of this, unless the metadata has another.
const DEFAULT_ALIGNMENT: usize = 32;
const ALIGNMENT_KEY: &str = "general.alignment";

/// The types of metadata, by their numbers. Those of a string and an array are missing.
const VALUE_TYPES: [(u32, DType); 11] = [
    (0, DType::U8),
    (1, DType::I8),
    (2, DType::U16),
    (3, DType::I16),
    (4, DType::U32),
    (5, DType::I32),
    (6, DType::F32),
    (7, DType::Bool),
    (10, DType::U64),
    (11, DType::I64),
    (12, DType::F64),
];
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The names of ggml's types of tensors, by their numbers. Those that it has withdrawn are empty.
#[rustfmt::skip]
const TENSOR_TYPES: [&str; 42] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K",
    "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M",
    "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0",
];

/// The content of a file, or of all parts of a split one. Its tensors are mapped, and not read.
#[derive(Clone, Debug, Default)]
pub struct Gguf {
    /// By key.
    pub metadata: BTreeMap<String, Value>,
    /// By name.
    pub tensors: BTreeMap<String, StoredTensor>,
    /// The files.
    pub files: Vec<PathBuf>,
}

/// A value of the metadata.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A number or a boolean, with no axis, or a list of them.
    Numbers(Tensor),
    /// A string.
    Text(String),
    /// A list of strings.
    Texts(Vec<String>),
}

/// How a tensor's weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorType {
    /// As `F32`, `F16` or `BF16`.
    Floats(DType),
    /// In blocks along the last axis.
    Blocks(BlockFormat),
}

/// Weights as they are stored.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// Floats, or `U8` blocks. Its axes are in row-major order, which is the reverse of the file's.
    pub data: Tensor,
    /// The format of the blocks, if it has those.
    pub format: Option<BlockFormat>,
}

impl Gguf {
    /// Maps a file of version 2 or 3. For a split model, `path` may be any part, and the others must lie beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let given = read::file(path)?;
        let parts = given.integer("split.count").unwrap_or(1);
        if parts <= 1 {
            return Ok(given);
        }
        let names = path.file_name().and_then(|name| Self::parts(name.to_str()?));
        let names = names.filter(|names| names.len() == parts).ok_or_else(|| {
            in_file(path, format!("it is one of {parts} parts, but is not named like NAME-00001-of-{parts:05}.gguf"))
        })?;
        let mut whole = read::file(&path.with_file_name(&names[0]))?;
        for name in &names[1..] {
            let part = read::file(&path.with_file_name(name))?;
            whole.tensors.extend(part.tensors);
            whole.files.extend(part.files);
        }
        match whole.integer("split.tensors.count") {
            Some(count) if count != whole.tensors.len() => {
                Err(in_file(path, format!("its parts have {} different tensors, not {count}", whole.tensors.len())))
            }
            _ => Ok(whole),
        }
    }

    /// The names of all parts of a split model, if `name` is that of one.
    ///
    /// ```
    /// let names = ferrule_llm::gguf::Gguf::parts("big-00002-of-00002.gguf").unwrap();
    /// assert_eq!(names, ["big-00001-of-00002.gguf", "big-00002-of-00002.gguf"]);
    /// ```
    pub fn parts(name: &str) -> Option<Vec<String>> {
        let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, _) = start.rsplit_once('-')?;
        let count: u16 = count.parse().ok().filter(|&count| count > 0)?;
        Some((1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect())
    }

    /// The string with this key.
    pub fn text(&self, key: &str) -> Option<&str> {
        if let Value::Text(text) = self.metadata.get(key)? { Some(text) } else { None }
    }

    /// The strings with this key.
    pub fn texts(&self, key: &str) -> Option<&[String]> {
        if let Value::Texts(texts) = self.metadata.get(key)? { Some(texts) } else { None }
    }

    /// The number or the numbers with this key.
    pub fn numbers(&self, key: &str) -> Option<&Tensor> {
        if let Value::Numbers(numbers) = self.metadata.get(key)? { Some(numbers) } else { None }
    }

    /// The one integer or boolean with this key, unless it is negative.
    pub fn integer(&self, key: &str) -> Option<usize> {
        let number = self.numbers(key).filter(|number| number.len() == 1 && !number.dtype().is_float())?;
        number.at(0).to_i64().try_into().ok()
    }
}

impl TensorType {
    /// The type of this name, in capitals, if ferrule has it.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "F32" => Some(Self::Floats(DType::F32)),
            "F16" => Some(Self::Floats(DType::F16)),
            "BF16" => Some(Self::Floats(DType::BF16)),
            _ => BlockFormat::named(name).map(Self::Blocks),
        }
    }

    /// The bytes of so many weights, which are whole blocks.
    pub fn bytes(self, weights: usize) -> usize {
        match self {
            Self::Floats(dtype) => weights.saturating_mul(dtype.bytes()),
            Self::Blocks(format) => (weights / format.weights).saturating_mul(format.bytes),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Floats(dtype) => f.pad(&dtype.to_string().to_uppercase()),
            Self::Blocks(format) => f.pad(format.name),
        }
    }
}

impl StoredTensor {
    /// Its type.
    pub fn tensor_type(&self) -> TensorType {
        self.format.map_or(TensorType::Floats(self.data.dtype()), TensorType::Blocks)
    }

    /// The shape of the weights.
    pub fn shape(&self) -> Shape {
        let mut shape = self.data.shape().clone();
        if let Some((format, last)) = self.format.zip(shape.last_mut()) {
            *last = *last / format.bytes * format.weights;
        }
        shape
    }

    /// The weights as `F32`.
    pub fn decode(&self) -> Result<Tensor> {
        Ok(self.format.map_or_else(|| self.data.cast(DType::F32), |format| format.decode(&self.data))?)
    }
}

impl From<Tensor> for StoredTensor {
    fn from(data: Tensor) -> Self {
        Self { data, format: None }
    }
}
