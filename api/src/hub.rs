//! Models on the Hugging Face hub, named `hf:OWNER/REPO[@REVISION][/FILE]`.

use std::path::PathBuf;
use std::sync::Arc;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

use crate::{Error, HUB_PREFIX, Result, onnx};

const DEFAULT_FILES: &[&str] = &["onnx/model.onnx", "model.onnx"];

#[derive(Debug, PartialEq)]
struct Name<'a> {
    owner: &'a str,
    repository: &'a str,
    revision: &'a str,
    file: Option<&'a str>,
}

/// Whether a path stays below the folder that it is joined to.
fn stays_inside(path: &str) -> bool {
    !path.contains(['\\', ':']) && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

impl<'a> Name<'a> {
    /// Reads what follows `hf:`.
    fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.splitn(3, '/');
        let (owner, repository, file) = (parts.next()?, parts.next()?, parts.next());
        let (repository, revision) = repository.split_once('@').unwrap_or((repository, "main"));
        let sound = [owner, repository, revision].into_iter().chain(file).all(stays_inside);
        sound.then_some(Self { owner, repository, revision, file })
    }
}

/// How far the download of one file has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The file's path in the repository.
    pub file: String,
    /// The bytes that have arrived.
    pub done_bytes: u64,
    /// The file's size.
    pub total_bytes: u64,
}

type OnProgress = Arc<dyn Fn(&Progress) + Send + Sync>;

struct Repository<'a> {
    label: &'a str,
    client: HFRepositorySync<RepoTypeModel>,
    revision: &'a str,
    on_progress: OnProgress,
}

/// Brings a model and its external data into the usual cache, unless they are there and current, and gives its path.
///
/// `FILE` defaults to `onnx/model.onnx`, then `model.onnx`. `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE`
/// work as in the hub's other clients.
pub fn download(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    let (repository, file) = Repository::open(name, Arc::new(on_progress))?;
    let candidates = file.map_or(DEFAULT_FILES.to_vec(), |file| vec![file]);
    for file in &candidates {
        let Some(path) = repository.get(file)? else { continue };
        let folder = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
        for location in onnx::external_files(&path)? {
            let data = format!("{folder}{}", location.trim_start_matches("./"));
            repository.get(&data)?.ok_or_else(|| repository.lacks(&data))?;
        }
        return Ok(path);
    }
    Err(repository.lacks(&candidates.join(" or ")))
}

/// Like [`download`] for any one file that `name` ends with, such as a tokenizer.
pub fn download_file(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    let (repository, file) = Repository::open(name, Arc::new(on_progress))?;
    let file = file.ok_or_else(|| repository.failure("expected hf:OWNER/REPO[@REVISION]/FILE".into()))?;
    repository.get(file)?.ok_or_else(|| repository.lacks(file))
}

fn offline() -> bool {
    std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase()))
}

impl<'a> Repository<'a> {
    /// The repository that `name` is in, and the file if it names one.
    fn open(name: &'a str, on_progress: OnProgress) -> Result<(Self, Option<&'a str>)> {
        let failure = |reason: String| Error::Hub { name: name.into(), reason };
        let parsed = name.strip_prefix(HUB_PREFIX).and_then(Name::parse);
        let Name { owner, repository, revision, file } =
            parsed.ok_or_else(|| failure("expected hf:OWNER/REPO[@REVISION][/FILE]".into()))?;
        let client = HFClientSync::new().map_err(|error| failure(error.to_string()))?.model(owner, repository);
        Ok((Self { label: name, client, revision, on_progress }, file))
    }

    fn failure(&self, reason: String) -> Error {
        Error::Hub { name: self.label.into(), reason }
    }

    fn lacks(&self, file: &str) -> Error {
        self.failure(match offline() {
            true => format!("HF_HUB_OFFLINE is set, and the cache has no {file}"),
            false => format!("the hub has no {file} for this repository and revision"),
        })
    }

    /// The file's place in the cache, or none if there is no such file.
    fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let progress = Relay { file: file.into(), on_progress: Arc::clone(&self.on_progress) };
        let request = self.client.download_file().filename(file).revision(self.revision).progress(progress);
        match request.local_files_only(offline()).send() {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => Err(self.failure(
                "the hub refuses access: check the name, and set HF_TOKEN if the repository is private or gated".into(),
            )),
            Err(error) => Err(self.failure(format!("cannot download {file}: {error}"))),
        }
    }
}

/// Passes the client's events on in our own terms.
struct Relay {
    file: String,
    on_progress: OnProgress,
}

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done_bytes, total_bytes) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        (self.on_progress)(&Progress { file: self.file.clone(), done_bytes, total_bytes });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_an_optional_revision_and_file() {
        let name = |revision, file| Some(Name { owner: "o", repository: "r", revision, file });
        assert_eq!(Name::parse("o/r"), name("main", None));
        assert_eq!(Name::parse("o/r@v2"), name("v2", None));
        assert_eq!(Name::parse("o/r@v2/a/b@c.onnx"), name("v2", Some("a/b@c.onnx")));
        for bad in ["", "o", "o/", "/r", "o/r@", "o/r/", "o/r/../x", "o/r@.."] {
            assert_eq!(Name::parse(bad), None, "{bad}");
        }
    }
}
