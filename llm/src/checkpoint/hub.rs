//! A folder as the hub has it: `config.json`, safetensors and the tokeniser's files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrule_nn::Weights;
use ferrule_runtime::{Error, Result};
use serde_json::Value;

use super::config::Config;
use super::{Checkpoint, Json, Origin, Tensors, names, read_json, unknown_tensor};
use crate::architectures::Architecture;
use crate::{Tokenizer, in_file};

pub(super) const CONFIG: &str = "config.json";

/// What the names of the language model's weights may start with, the longest first. Others are a vision tower's, or the like.
const PREFIXES: [&str; 5] = ["model.language_model.", "language_model.model.", "language_model.", "model.", ""];

pub(super) fn weights_in(folder: &Path) -> Option<PathBuf> {
    Weights::FILES.iter().map(|name| folder.join(name)).find(|file| file.exists())
}

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let folder = if path.is_dir() { path.to_owned() } else { path.with_file_name("") };
    let config_path = folder.join(CONFIG);
    let (architecture, json) = settings(&config_path)?;
    let config = Config::new(&json, architecture.activations).map_err(|reason| in_file(&config_path, reason))?;

    let is_weights = !path.is_dir() && path.file_name() != Some(CONFIG.as_ref());
    let weights_path = if is_weights { path.to_owned() } else { weights_in(&folder).unwrap_or(folder.clone()) };
    let mut tensors = Tensors::new();
    for (name, tensor) in Weights::open(&weights_path)?.to_vec() {
        let own = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(&name);
        let is_needed = match names::layer_of(own) {
            Some(layer) => layer < config.layers.len() && !own.ends_with(".inv_freq"),
            None => names::to_gguf(architecture, own).is_some(),
        };
        if is_needed {
            // The experts of a layer may be one parameter, which has no module of its own.
            let ending = if own.ends_with("_proj") { ".weight" } else { "" };
            tensors.insert(format!("{own}{ending}"), tensor.into());
        }
    }
    if json.get("tie_word_embeddings") == Some(&Value::Bool(true)) && tensors.contains_key(super::EMBEDDINGS) {
        tensors.remove("lm_head.weight");
    } else if !tensors.contains_key("lm_head.weight") {
        return Err(in_file(&weights_path, "it has no lm_head.weight, and its embeddings are not tied to that"));
    }
    (architecture.convert)(&mut tensors, &config)?;
    for (name, tensor) in &tensors {
        let stacked = names::of_all_experts(name).map(|(name, _)| name);
        names::to_gguf(architecture, stacked.as_ref().unwrap_or(name)).ok_or_else(|| unknown_tensor(path, name))?;
        let dtype = tensor.data.dtype();
        if tensor.format.is_none() && (!dtype.is_float() || dtype.is_storage()) {
            return Err(Error::Unsupported(format!(
                "{}: the type {dtype} of {name:?} is not supported",
                path.display()
            )));
        }
    }

    let mut files = vec![config_path, weights_path.clone()];
    if weights_path.extension().is_some_and(|extension| extension == "json") {
        files.extend(Weights::shards(&weights_path)?.iter().map(|shard| folder.join(shard)));
    }
    let tokenizer = Tokenizer::open(&folder).map(Arc::new).map_err(|error| error.to_string());
    Checkpoint { architecture, config, tensors, origin: Origin::Hub(json), tokenizer, files }.checked(&weights_path)
}

/// The settings of the language model, with the defaults of those that the file leaves out.
fn settings(path: &Path) -> Result<(&'static Architecture, Json)> {
    let mut given = read_json(path)?;
    let method = given.get("quantization_config").and_then(|settings| settings.get("quant_method")?.as_str());
    if let Some(method) = method.filter(|&method| method != "mxfp4") {
        let reason = format!("{}: the quantisation {method:?} is not supported: take a GGUF file", path.display());
        return Err(Error::Unsupported(reason));
    }
    if let Some(Value::Object(text)) = given.remove("text_config") {
        given.extend(text);
    }
    let model_type =
        given.get("model_type").and_then(Value::as_str).ok_or_else(|| in_file(path, "it has no model_type"))?;
    let architecture = Architecture::of_hub(model_type)?;
    let Value::Object(mut json) = (architecture.defaults)() else { unreachable!("defaults are an object") };
    json.extend(given);
    Ok((architecture, json))
}
