//! The files of a language model, in any of its forms.

use std::path::PathBuf;

use super::{DEFAULT_FILES, HubOptions, Progress, Repository};
use crate::Result;
use crate::llm::Tokenizer;
use crate::llm::gguf::Gguf;
use crate::nn::Weights;

/// Downloads all that [`llm::load`](crate::llm::load) needs, and gives the path for that. Without a file in the name, it takes
/// the safetensors, or else the ONNX model.
pub fn download_language_model(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    HubOptions::default().download_language_model(name, on_progress)
}

impl HubOptions {
    /// Like the function [`download_language_model`], with these options.
    pub fn download_language_model(&self, name: &str, on_progress: impl Fn(&Progress)) -> Result<PathBuf> {
        self.download_first_of(name, &[&Weights::FILES, DEFAULT_FILES].concat(), true, &on_progress)
    }

    /// Like [`download`](Self::download) for an ONNX model, and else like
    /// [`download_language_model`](Self::download_language_model).
    pub fn download_any(&self, name: &str, on_progress: impl Fn(&Progress)) -> Result<PathBuf> {
        self.download_first_of(name, &[DEFAULT_FILES, &Weights::FILES].concat(), false, &on_progress)
    }

    fn download_first_of(
        &self,
        name: &str,
        defaults: &[&str],
        is_language_model: bool,
        on_progress: &dyn Fn(&Progress),
    ) -> Result<PathBuf> {
        let repository = Repository::open(name, self, on_progress)?;
        let candidates = repository.name.file.as_deref().map_or(defaults.to_vec(), |file| vec![file]);
        let found = repository.first_of(&candidates)?;
        let (file, path) = found.ok_or_else(|| repository.not_found(&candidates.join(" or ")))?;
        if file.ends_with(".gguf") {
            for part in Gguf::parts(file).unwrap_or_default() {
                repository.require(&part)?;
            }
            return Ok(path);
        }
        let folder = super::folder_of(file);
        let mut folders = vec![folder];
        if file.ends_with(".safetensors") || file.ends_with(".json") {
            repository.get_shards(file, &path)?;
        } else {
            repository.get_external_data(file, &path)?;
            if !is_language_model {
                return Ok(path);
            }
            folders.push(super::folder_of(folder.trim_end_matches('/')));
            folders.dedup();
        }
        for folder in folders {
            for name in Tokenizer::FILES {
                repository.get(&format!("{folder}{name}"), &[file])?;
            }
        }
        Ok(path)
    }
}
