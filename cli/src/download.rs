//! From a model's name to its file, which is downloaded with a progress bar if it is on the hub.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ferrule_api::hub::{HubOptions, Progress};
use ferrule_api::{HUB_PREFIX, Model};
use indicatif::{ProgressBar, ProgressStyle};

/// A repository's ONNX model, or else its language model.
pub(crate) fn any_model(name: &Path) -> Result<PathBuf> {
    if let Some(file) = Model::file_in(name) {
        return Ok(file);
    }
    #[cfg(feature = "llm")]
    return locate(name, |options, name, on_progress| options.download_any(name, on_progress));
    #[cfg(not(feature = "llm"))]
    locate(name, |options, name, on_progress| options.download(name, on_progress))
}

/// A repository's checkpoint, or else its ONNX decoder, with the tokeniser.
#[cfg(feature = "llm")]
pub(crate) fn language_model(name: &Path) -> Result<PathBuf> {
    locate(name, |options, name, on_progress| options.download_language_model(name, on_progress))
}

fn locate(
    model: &Path,
    download: impl Fn(&HubOptions, &str, &dyn Fn(&Progress)) -> ferrule_api::Result<PathBuf>,
) -> Result<PathBuf> {
    let Some(name) = model.to_str().filter(|name| name.starts_with(HUB_PREFIX)) else { return Ok(model.into()) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let path = download(&HubOptions::default(), name, &|progress| {
        bar.set_message(progress.file.clone());
        bar.set_length(progress.total_bytes);
        bar.set_position(progress.done_bytes);
    });
    bar.finish_and_clear();
    Ok(path?)
}
