//! A model with its tokenizer and settings, from a repository on the Hugging Face hub or a folder that is laid out so.

#![allow(dead_code, reason = "each example needs other files")]

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use ferrule_api::{HUB_PREFIX, Model, Session, hub};
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::Tokenizer;

/// Each example gives `model` a default of its own.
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
            Some(file) => with_bar(|show| hub::download(&format!("{}/{file}", self.model), show))?,
            None if self.is_on_hub() => with_bar(|show| hub::download(&self.model, show))?,
            None if folder.join("onnx").is_dir() => folder.join("onnx/model.onnx"),
            None => folder.join("model.onnx"),
        };
        Ok(Model::load(path)?)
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
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| path.display().to_string())
    }

    fn file(&self, name: &str) -> Result<PathBuf> {
        if self.is_on_hub() {
            with_bar(|show| hub::download_file(&format!("{}/{name}", self.model), show))
        } else {
            Ok(Path::new(&self.model).join(name))
        }
    }

    fn is_on_hub(&self) -> bool {
        self.model.starts_with(HUB_PREFIX)
    }
}

type Show = Box<dyn Fn(&hub::Progress) + Send + Sync>;

fn with_bar(download: impl FnOnce(Show) -> ferrule_api::Result<PathBuf>) -> Result<PathBuf> {
    let bar =
        ProgressBar::no_length().with_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?);
    let shown = bar.clone();
    let path = download(Box::new(move |progress| {
        shown.set_message(progress.file.clone());
        shown.set_length(progress.total_bytes);
        shown.set_position(progress.done_bytes);
    }));
    bar.finish_and_clear();
    Ok(path?)
}

/// Whether the model has an input of this name. Exporters differ in which they leave out.
pub(crate) fn takes(session: &Session, input: &str) -> bool {
    session.signature().inputs.iter().any(|port| port.name == input)
}

/// The `count` greatest scores with their positions, the greatest first.
pub(crate) fn best(scores: &[f32], count: usize) -> Vec<(usize, f32)> {
    let mut ranked: Vec<_> = scores.iter().copied().enumerate().collect();
    let descending = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1);
    if count < ranked.len() {
        ranked.select_nth_unstable_by(count, descending);
        ranked.truncate(count);
    }
    ranked.sort_by(descending);
    ranked
}
