//! Language models from GGUF files, safetensors checkpoints and ONNX decoders. This is the crate `ferrule-llm`, with
//! [`load`] for all three.
//!
//! ```no_run
//! use ferrule_api::llm::{self, Message, Request, Settings};
//! use ferrule_api::{Options, backends};
//!
//! let mut model = llm::load("model.gguf", backends("auto", None)?, Options::default(), &Settings::default())?;
//! let prompt = model.tokenizer()?.encode_chat(&[Message::user("Why is the sky blue?")])?;
//! for piece in model.generate(Request::new(prompt))? {
//!     print!("{}", piece?.text);
//! }
//! # Ok::<(), ferrule_api::Error>(())
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use ferrule_llm::*;
use serde_json::Value;

use crate::{Backend, Error, Model, Options, Result, Session};

/// Where a folder may have an exported decoder.
const ONNX_FILES: [&str; 2] = ["model.onnx", "onnx/model.onnx"];

/// The files that may state an exported decoder's context, and the place in each.
const CONTEXTS: [(&str, &str); 4] = [
    ("genai_config.json", "/model/context_length"),
    ("config.json", "/max_position_embeddings"),
    ("config.json", "/text_config/max_position_embeddings"),
    ("config.json", "/n_positions"),
];

/// Compiles a language model for the first of the `backends`.
///
/// `name` is what [`Checkpoint::open`] takes, or a decoder that optimum or onnxruntime-genai has exported, or its folder. The
/// tokeniser of that lies beside it or one folder up. With the feature `hub`, it may be `hf:OWNER/REPO[@REVISION][/FILE]`.
pub fn load(
    name: impl AsRef<Path>,
    backends: Vec<Arc<dyn Backend>>,
    options: Options,
    settings: &Settings,
) -> Result<LanguageModel> {
    let path = locate(name.as_ref())?;
    let Some(file) = exported_decoder(&path) else {
        return LanguageModel::new(&Checkpoint::open(path)?, backends, options, settings);
    };
    let model = Model::load(&file)?;
    let own_folder = file.with_file_name("");
    let folders = [own_folder.clone(), own_folder.join("..")];
    let folder = folders.iter().find(|folder| folder.join(Tokenizer::FILES[0]).exists()).unwrap_or(&own_folder);
    let tokenizer = Tokenizer::open(folder)?;
    let context = folders.iter().find_map(|folder| stated_context(folder)).or(settings.context).ok_or_else(|| {
        Error::file(&file, "no config.json or genai_config.json states its context, so that must be given")
    })?;
    let session = Session::new(model, backends, options.clone())?;
    LanguageModel::from_session(&session, tokenizer, context, options, settings)
}

fn locate(name: &Path) -> Result<PathBuf> {
    #[cfg(feature = "hub")]
    if let Some(name) = name.to_str().filter(|name| name.starts_with(crate::HUB_PREFIX)) {
        return crate::hub::download_language_model(name, |_| ());
    }
    if name.is_dir() { Ok(name.into()) } else { crate::model::location::locate(name) }
}

fn exported_decoder(path: &Path) -> Option<PathBuf> {
    if Checkpoint::is_at(path) {
        None
    } else if path.is_dir() {
        ONNX_FILES.iter().map(|name| path.join(name)).find(|file| file.exists())
    } else {
        Some(path.into())
    }
}

fn stated_context(folder: &Path) -> Option<usize> {
    CONTEXTS.iter().find_map(|(file, place)| {
        let text = fs::read_to_string(folder.join(file)).ok()?;
        let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
        json.pointer(place)?.as_u64()?.try_into().ok()
    })
}
