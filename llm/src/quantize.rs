//! Writing a checkpoint as a GGUF file, with its matrices quantised.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use ferrule_runtime::graph::{BlockFormat, DType, Shape, Tensor};
use ferrule_runtime::tensor_core::limits::Limits;
use ferrule_runtime::tensor_core::split_range;
use ferrule_runtime::{Error, Result};

use crate::checkpoint::{Origin, metadata, names};
use crate::gguf::{self, StoredTensor, TensorInfo, TensorType, Value};
use crate::{Checkpoint, in_file};

/// The names that [`Quantization`] parses, each with its number in `general.file_type`.
const FILE_TYPES: [(&str, usize); 20] = [
    ("F32", 0),
    ("F16", 1),
    ("BF16", 32),
    ("Q8_0", 7),
    ("Q4_0", 2),
    ("Q4_1", 3),
    ("Q5_0", 8),
    ("Q5_1", 9),
    ("Q2_K", 10),
    ("Q3_K", 11),
    ("Q3_K_M", 12),
    ("Q4_K", 14),
    ("Q4_K_S", 14),
    ("Q4_K_M", 15),
    ("Q5_K", 16),
    ("Q5_K_M", 17),
    ("Q6_K", 18),
    ("IQ4_NL", 25),
    ("IQ4_XS", 30),
    ("MXFP4", 38),
];

/// The weights that are quantised at a time, by one thread.
const PIECE: usize = 1 << 20;

/// The types for a model's tensors. It parses from a type's name, such as `Q8_0`, or from that of a mix, such as `Q4_K_M`.
///
/// As in llama.cpp, the head gets at least 6 bits, a mix also gives those to half of the `v_proj` and `down_proj`, and rows that
/// are no multiple of 256 get the nearest type with blocks of 32. Norms, biases and routers stay `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    usual: TensorType,
    is_mix: bool,
    file_type: usize,
}

/// What quantising has done to one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorError {
    /// Its name in the file.
    pub name: String,
    /// Its new type.
    pub tensor_type: TensorType,
    /// The number of its weights.
    pub weights: usize,
    /// The sum of their squares.
    pub squares: f64,
    /// That of their errors' squares.
    pub squared_errors: f64,
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = name.to_uppercase();
        let usual = TensorType::named(name.trim_end_matches("_M").trim_end_matches("_S"));
        let Some((&(_, file_type), usual)) = FILE_TYPES.iter().find(|(own, _)| *own == name).zip(usual) else {
            let known = FILE_TYPES.map(|(name, _)| name).join(", ");
            return Err(Error::Unsupported(format!("a checkpoint cannot become {name}, only {known}")));
        };
        Ok(Self { usual, is_mix: name.ends_with("_M"), file_type })
    }
}

impl Quantization {
    fn type_of(self, name: &str, shape: &Shape, layers: usize, is_head: bool) -> TensorType {
        let is_small = ["ffn_gate_inp", "ssm_conv1d"].iter().any(|kind| name.contains(kind));
        if shape.rank() < 2 || !name.ends_with(".weight") || is_small {
            return TensorType::Floats(DType::F32);
        }
        let TensorType::Blocks(mut format) = self.usual else { return self.usual };
        let is_sensitive =
            |layer: usize| layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let needs_more = (name.contains(".attn_v.") || name.contains(".ffn_down"))
            && names::layer_of(name).is_some_and(is_sensitive);
        if format != BlockFormat::Q8_0 && (is_head || (self.is_mix && needs_more)) {
            format = BlockFormat::Q6_K;
        }
        let k = shape[shape.rank() - 1];
        if !k.is_multiple_of(format.weights) {
            format = match format.name {
                "Q4_K" => BlockFormat::Q5_0,
                "Q5_K" => BlockFormat::Q5_1,
                "Q6_K" => BlockFormat::Q8_0,
                _ => BlockFormat::IQ4_NL,
            };
        }
        if k.is_multiple_of(format.weights) { TensorType::Blocks(format) } else { TensorType::Floats(DType::F16) }
    }
}

/// A tensor of the file, as the tensors that it is stacked from.
struct Source {
    /// Its name in the checkpoint, if it is still to be reordered.
    name: Option<String>,
    parts: Vec<StoredTensor>,
    shape: Shape,
}

impl Source {
    fn of(tensor: &StoredTensor) -> Self {
        Self { name: None, parts: vec![tensor.clone()], shape: tensor.shape() }
    }
}

/// Writes `checkpoint` to `path` as a GGUF file that llama.cpp runs too, and gives the error of each tensor. `on_progress` hears
/// how many of how many are done.
pub fn quantize(
    checkpoint: &Checkpoint,
    quantization: Quantization,
    path: &Path,
    on_progress: impl Fn(usize, usize),
) -> Result<Vec<TensorError>> {
    if path.is_file() && checkpoint.files().iter().any(|own| same_file::is_same_file(own, path).unwrap_or(false)) {
        return Err(in_file(path, "the model is read from this file, which would be lost; choose another name"));
    }
    let (mut metadata, sources) = match &checkpoint.origin {
        Origin::Gguf(gguf) => (
            gguf.metadata.clone(),
            gguf.tensors.iter().map(|(name, tensor)| (name.clone(), Source::of(tensor))).collect(),
        ),
        Origin::Hub(json) => {
            let own =
                metadata::of_settings(checkpoint.architecture, json, &checkpoint.config).map_err(Error::Unsupported)?;
            let mut metadata = own.metadata;
            metadata.extend(checkpoint.tokenizer()?.to_gguf(checkpoint.vocabulary())?);
            let mut sources = hub_sources(checkpoint)?;
            sources.extend(own.tensors.iter().map(|(name, tensor)| (name.clone(), Source::of(tensor))));
            (metadata, sources)
        }
    };
    metadata.retain(|key, _| !key.starts_with("split."));
    metadata.insert("general.file_type".into(), metadata::integer(quantization.file_type));
    metadata.insert("general.quantization_version".into(), Value::Numbers(Tensor::scalar(2u32)));

    let head = if sources.contains_key("output.weight") { "output.weight" } else { "token_embd.weight" };
    let info = |(name, source): (&String, &Source)| {
        let tensor_type = quantization.type_of(name, &source.shape, checkpoint.layers(), name == head);
        TensorInfo { name: name.clone(), shape: source.shape.clone(), tensor_type }
    };
    let infos: Vec<TensorInfo> = sources.iter().map(info).collect();
    let mut errors = Vec::new();
    gguf::write(path, &metadata, &infos, |number| {
        on_progress(number, infos.len());
        let TensorInfo { name, shape, tensor_type } = infos[number].clone();
        let source = &sources[&name];
        let mut error = TensorError { name, tensor_type, weights: shape.elements(), squares: 0.0, squared_errors: 0.0 };
        let mut bytes = Vec::new();
        for part in &source.parts {
            let mut part = part.clone();
            if let Some(name) = source.name.as_ref().filter(|_| part.format.is_none()) {
                part.data = (checkpoint.architecture.to_gguf_order)(name, part.data, &checkpoint.config)?;
            }
            encode(&part, &mut bytes, &mut error)?;
            part.data.check_unchanged()?;
            part.data.evict();
        }
        errors.push(error);
        Ok(Tensor::vector(bytes))
    })?;
    Ok(errors)
}

/// The tensors of a checkpoint from the hub, by their names in GGUF, which has one for each projection of all experts.
fn hub_sources(checkpoint: &Checkpoint) -> Result<BTreeMap<String, Source>> {
    let mut sources = BTreeMap::new();
    let mut experts: BTreeMap<String, BTreeMap<usize, StoredTensor>> = BTreeMap::new();
    for (name, tensor) in &checkpoint.tensors {
        if let Some((stacked, number)) = names::of_all_experts(name) {
            experts.entry(stacked).or_default().insert(number, tensor.clone());
        } else if let (true, &[count, rows, _]) = (name.contains(".gate_up_proj."), &tensor.data.shape()[..]) {
            for (half, projection) in [(0, "gate_proj"), (1, "up_proj")] {
                let range = (half * rows / 2) as i64..((half + 1) * rows / 2) as i64;
                let all = experts.entry(name.replace("gate_up_proj", projection)).or_default();
                for expert in 0..count {
                    all.insert(expert, tensor.data.i(expert as i64)?.slice(0, range.clone())?.into());
                }
            }
        } else {
            sources.insert(name.clone(), Source { name: Some(name.clone()), ..Source::of(tensor) });
        }
    }
    for (name, all) in experts {
        let parts: Vec<StoredTensor> = all.into_values().collect();
        let each = parts.first().map_or(Vec::new(), |part| part.shape().to_vec());
        let shape = [parts.len()].into_iter().chain(each).collect();
        sources.insert(name, Source { name: None, parts, shape });
    }
    let renamed = |(name, source): (String, Source)| Some((names::to_gguf(checkpoint.architecture, &name)?, source));
    Ok(sources.into_iter().filter_map(renamed).collect())
}

/// Appends `tensor` in the type of `error` to `bytes`, and adds to `error`. All cores take a piece at a time.
fn encode(tensor: &StoredTensor, bytes: &mut Vec<u8>, error: &mut TensorError) -> Result<()> {
    let row_len = tensor.data.shape().last().copied().unwrap_or(1).max(1);
    let rows = tensor.data.len() / row_len;
    let matrix = tensor.data.reshape([rows, row_len])?;
    let pieces = tensor.shape().elements().div_ceil(PIECE).min(rows);
    let tensor_type = error.tensor_type;
    let limits = Limits::current();
    let piece = |number: usize| -> Result<(Tensor, [f64; 2])> {
        let own = split_range(rows, pieces, number);
        let stored = StoredTensor { data: matrix.slice(0, own.start as i64..own.end as i64)?, format: tensor.format };
        let weights = stored.decode()?;
        let encoded = match tensor_type {
            _ if tensor_type == stored.tensor_type() => stored,
            TensorType::Floats(dtype) => weights.cast(dtype)?.into(),
            TensorType::Blocks(format) => StoredTensor { data: format.encode(&weights)?, format: Some(format) },
        };
        let mut sums = [0.0; 2];
        for (&old, &new) in weights.values::<f32>()?.iter().zip(&*encoded.decode()?.values::<f32>()?) {
            sums[0] += f64::from(old).powi(2);
            sums[1] += f64::from(new - old).powi(2);
        }
        Ok((encoded.data, sums))
    };
    let limited = &|number: usize| limits.apply(|| piece(number));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    for first in (0..pieces).step_by(threads) {
        let done: Vec<_> = std::thread::scope(|scope| {
            let start = |number: usize| scope.spawn(move || limited(number));
            let workers: Vec<_> = (first..pieces.min(first + threads)).map(start).collect();
            workers.into_iter().map(|worker| worker.join().expect("quantising does not panic")).collect()
        });
        for outcome in done {
            let (encoded, [squares, squared_errors]) = outcome?;
            bytes.extend_from_slice(encoded.bytes());
            error.squares += squares;
            error.squared_errors += squared_errors;
        }
    }
    if !error.squared_errors.is_finite() {
        return Err(Error::Input(format!(
            "{:?} has a weight that is not finite, or too large for {tensor_type}",
            error.name
        )));
    }
    Ok(())
}
