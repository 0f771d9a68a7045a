//! A pretrained model with its tokenizer and settings, from the Hugging Face hub or a folder with the same files.

#![allow(dead_code, reason = "each example needs other files")]

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use ferrule_api::nn::Weights;
use ferrule_api::{HUB_PREFIX, Model, Session, Tensor, hub};
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::{Encoding, Tokenizer};

/// The flags that choose a model and a device. Each example gives `model` a default of its own.
#[derive(clap::Args)]
pub(crate) struct Pretrained {
    /// hf:OWNER/REPO[@REVISION], or a folder with the same files
    #[arg(long, required = false)]
    model: String,
    /// The ONNX file: a path inside the model, or an absolute one [default: onnx/model.onnx, then model.onnx]
    #[arg(long, value_name = "FILE")]
    onnx: Option<String>,
    /// auto, cpu, vulkan or vulkan:N
    #[arg(long, default_value = "auto")]
    pub(crate) device: String,
}

impl Pretrained {
    pub(crate) fn model(&self) -> Result<Model> {
        let folder = Path::new(&self.model);
        let path = match &self.onnx {
            Some(file) if Path::new(file).is_absolute() || !self.is_on_hub() => folder.join(file),
            Some(file) => with_bar(|on_progress| hub::download(&format!("{}/{file}", self.model), on_progress))?,
            None if self.is_on_hub() => with_bar(|on_progress| hub::download(&self.model, on_progress))?,
            None if folder.join("onnx").is_dir() => folder.join("onnx/model.onnx"),
            None => folder.join("model.onnx"),
        };
        Ok(Model::load(path)?)
    }

    /// The model's safetensors.
    pub(crate) fn weights(&self) -> Result<Weights> {
        if self.is_on_hub() {
            Ok(Weights::open(with_bar(|on_progress| hub::download_weights(&self.model, on_progress))?)?)
        } else {
            Ok(Weights::open(&self.model)?)
        }
    }

    pub(crate) fn session(&self) -> Result<Session> {
        let session = self.model()?.session(&self.device)?;
        eprintln!("running on {}", session.backends()[0].device().name);
        for (operator, nodes) in session.report().unwrap_or_default().fallback_operators() {
            eprintln!("note: {nodes} {operator} nodes fall back to the CPU");
        }
        Ok(session)
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.file("tokenizer.json")?;
        Tokenizer::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))
    }

    pub(crate) fn json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.file(name)?;
        let bytes = fs::read(&path).with_context(|| path.display().to_string())?;
        serde_json::from_slice(&bytes).with_context(|| path.display().to_string())
    }

    fn file(&self, name: &str) -> Result<PathBuf> {
        if self.is_on_hub() {
            with_bar(|on_progress| hub::download_file(&format!("{}/{name}", self.model), on_progress))
        } else {
            Ok(Path::new(&self.model).join(name))
        }
    }

    fn is_on_hub(&self) -> bool {
        self.model.starts_with(HUB_PREFIX)
    }
}

type OnProgress = Box<dyn Fn(&hub::Progress) + Send + Sync>;

/// Runs a download, and shows its progress in a bar.
fn with_bar(download: impl FnOnce(OnProgress) -> ferrule_api::Result<PathBuf>) -> Result<PathBuf> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let handle = bar.clone();
    let path = download(Box::new(move |progress| {
        handle.set_message(progress.file.clone());
        handle.set_length(progress.total_bytes);
        handle.set_position(progress.done_bytes);
    }));
    bar.finish_and_clear();
    Ok(path?)
}

/// Whether the model has an input of this name. Exporters differ in which they leave out.
pub(crate) fn has_input(session: &Session, name: &str) -> bool {
    session.signature().inputs.iter().any(|input| input.name == name)
}

/// A text encoder's input of this name, as `[batch, sequence]`, for encodings that are padded to one length.
pub(crate) fn token_input(name: &str, encodings: &[Encoding]) -> Result<Tensor> {
    let mut values = Vec::new();
    for encoding in encodings {
        let row = match name {
            "attention_mask" => encoding.get_attention_mask(),
            "token_type_ids" => encoding.get_type_ids(),
            _ => encoding.get_ids(),
        };
        values.extend(row.iter().map(|&value| i64::from(value)));
    }
    Ok(Tensor::new([encodings.len(), encodings[0].len()], values)?)
}

/// The `k` greatest scores with their indices, the greatest first.
pub(crate) fn top_k(scores: &[f32], k: usize) -> Vec<(usize, f32)> {
    let mut ranked: Vec<_> = scores.iter().copied().enumerate().collect();
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    ranked.truncate(k);
    ranked
}
