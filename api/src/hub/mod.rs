//! Models on the Hugging Face hub, named `hf:OWNER/REPO[@REVISION][/FILE]`.

mod cache;
mod client;
#[cfg(feature = "llm")]
mod language_model;
mod name;
mod options;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ferrule_tensor_core::limits;

#[cfg(feature = "llm")]
pub use language_model::download_language_model;
pub use options::HubOptions;

use self::cache::Cache;
use self::client::{Client, FileMetadata};
use self::name::{HubName, stays_inside};
use crate::model::location::DEFAULT_FILES;
use crate::{Error, HUB_PREFIX, Result, onnx, onnx_error, tensor_core};

/// How often a request is tried without making progress.
const MAX_ATTEMPTS: u32 = 4;
/// The wait after the first failure. It doubles with each.
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
/// The longest wait that a server may ask for.
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const CHUNK_BYTES: usize = 1 << 18;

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

/// Downloads a model and its external data into the usual cache, unless they are up to date there, and returns its
/// path.
///
/// `FILE` defaults to `onnx/model.onnx`, then `model.onnx`. An interrupted download is resumed, and a file enters the
/// cache only when it is complete. While the hub is unreachable, the cache is used. The [options](HubOptions) come from
/// the environment: `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and others.
pub fn download(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    HubOptions::default().download(name, on_progress)
}

/// Like [`download`] for the one file that `name` ends with, such as a tokenizer.
pub fn download_file(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    HubOptions::default().download_file(name, on_progress)
}

/// Downloads a checkpoint with all its shards, and gives the path for [`Weights::open`](crate::nn::Weights::open).
/// Without a file in the name, it is `model.safetensors` or its index.
#[cfg(feature = "nn")]
pub fn download_weights(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    HubOptions::default().download_weights(name, on_progress)
}

impl HubOptions {
    /// Like the function [`download`], with these options. [`Model::load`](crate::Model::load) takes the path.
    pub fn download(&self, name: &str, on_progress: impl Fn(&Progress)) -> Result<PathBuf> {
        let repository = Repository::open(name, self, &on_progress)?;
        let candidates = repository.name.file.as_deref().map_or(DEFAULT_FILES.to_vec(), |file| vec![file]);
        let found = repository.first_of(&candidates)?;
        let (file, path) = found.ok_or_else(|| repository.not_found(&candidates.join(" or ")))?;
        repository.get_external_data(file, &path)?;
        Ok(path)
    }

    /// Like the function [`download_weights`], with these options.
    #[cfg(feature = "nn")]
    pub fn download_weights(&self, name: &str, on_progress: impl Fn(&Progress)) -> Result<PathBuf> {
        let repository = Repository::open(name, self, &on_progress)?;
        let candidates = repository.name.file.as_deref().map_or(crate::nn::Weights::FILES.to_vec(), |file| vec![file]);
        let found = repository.first_of(&candidates)?;
        let (file, path) = found.ok_or_else(|| repository.not_found(&candidates.join(" or ")))?;
        repository.get_shards(file, &path)?;
        Ok(path)
    }

    /// Like the function [`download_file`], with these options.
    pub fn download_file(&self, name: &str, on_progress: impl Fn(&Progress)) -> Result<PathBuf> {
        let repository = Repository::open(name, self, &on_progress)?;
        let Some(file) = &repository.name.file else {
            return Err(repository.failure("expected hf:OWNER/REPO[@REVISION]/FILE".into()));
        };
        repository.require(file)
    }
}

/// What comes before the name of a `file` in a repository, with its slash.
fn folder_of(file: &str) -> &str {
    &file[..file.rfind('/').map_or(0, |slash| slash + 1)]
}

/// Why a file could not be fetched.
enum FetchError {
    /// There is no such file.
    NotFound,
    /// Another attempt may succeed, after at least `wait`.
    Transient { reason: String, wait: Duration },
    /// Another attempt would fail too.
    Permanent(String),
    /// An interrupt or a deadline.
    Stopped(tensor_core::Error),
}

impl FetchError {
    fn transient(reason: impl ToString) -> Self {
        Self::Transient { reason: reason.to_string(), wait: Duration::ZERO }
    }

    fn file(path: &Path, error: io::Error) -> Self {
        Self::Permanent(format!("{}: {error}", path.display()))
    }

    fn stopped(cause: impl Into<tensor_core::Error>) -> Self {
        Self::Stopped(cause.into())
    }
}

struct Repository<'a> {
    label: &'a str,
    name: HubName,
    options: &'a HubOptions,
    cache: Cache,
    on_progress: &'a dyn Fn(&Progress),
}

impl<'a> Repository<'a> {
    fn open(label: &'a str, options: &'a HubOptions, on_progress: &'a dyn Fn(&Progress)) -> Result<Self> {
        let Some(name) = label.strip_prefix(HUB_PREFIX).and_then(HubName::parse) else {
            return Err(Error::Hub { name: label.into(), reason: "expected hf:OWNER/REPO[@REVISION][/FILE]".into() });
        };
        let cache = Cache::new(&options.cache_dir, &name);
        Ok(Self { label, name, options, cache, on_progress })
    }

    fn failure(&self, reason: String) -> Error {
        Error::Hub { name: self.label.into(), reason }
    }

    fn not_found(&self, file: &str) -> Error {
        if self.options.offline {
            self.failure(format!("offline mode (HF_HUB_OFFLINE) is on, and the cache has no intact {file}"))
        } else {
            self.failure(format!("the hub has no {file} for this repository and revision"))
        }
    }

    /// The file's path in the cache, or `None` if there is no such file. If the hub is unreachable, the cache is used,
    /// provided that it has one of the `candidates`.
    fn get(&self, file: &str, candidates: &[&str]) -> Result<Option<PathBuf>> {
        match self.fetch(file, candidates) {
            Ok(path) => Ok(Some(path)),
            Err(FetchError::NotFound) => Ok(None),
            Err(FetchError::Transient { reason, .. } | FetchError::Permanent(reason)) => {
                Err(self.failure(format!("cannot download {file}: {reason}")))
            }
            Err(FetchError::Stopped(cause)) => Err(cause.into()),
        }
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        self.get(file, &[file])?.ok_or_else(|| self.not_found(file))
    }

    /// The first of these files that there is, and its path in the cache.
    fn first_of<'f>(&self, candidates: &[&'f str]) -> Result<Option<(&'f str, PathBuf)>> {
        for &file in candidates {
            if let Some(path) = self.get(file, candidates)? {
                return Ok(Some((file, path)));
            }
        }
        Ok(None)
    }

    /// For the ONNX model `file`, which is at `path`.
    fn get_external_data(&self, file: &str, path: &Path) -> Result<()> {
        for location in onnx::external_files(path).map_err(onnx_error)? {
            let data = format!("{}{}", folder_of(file), location.trim_start_matches("./"));
            if !stays_inside(&data) {
                return Err(self.failure(format!("the external data {location:?} lies outside the model's folder")));
            }
            self.require(&data)?;
        }
        Ok(())
    }

    /// For the safetensors `file`, which is at `path` and may be an index.
    #[cfg(feature = "nn")]
    fn get_shards(&self, file: &str, path: &Path) -> Result<()> {
        if file.ends_with(".json") {
            for shard in crate::nn::Weights::shards(path)? {
                self.require(&format!("{}{}", folder_of(file), shard.display()))?;
            }
        }
        Ok(())
    }

    fn fetch(&self, file: &str, candidates: &[&str]) -> Result<PathBuf, FetchError> {
        if self.options.offline {
            return self.cache.cached_path(file)?.ok_or(FetchError::NotFound);
        }
        let client = Client::new(self.options, &self.name);
        let is_cached = |candidate: &&str| matches!(self.cache.cached_path(candidate), Ok(Some(_)));
        let fetch_metadata = || match client.metadata(file) {
            Err(FetchError::Transient { reason, .. }) if candidates.iter().any(is_cached) => {
                log::warn!("{}: using the cache, since the hub is unreachable: {reason}", self.label);
                Ok(None)
            }
            answer => answer.map(Some),
        };
        let Some(remote) = retry(fetch_metadata, || 0)? else {
            return self.cache.cached_path(file)?.ok_or(FetchError::NotFound);
        };
        if !self.cache.contains(&remote)? {
            let _lock = self.cache.lock(&remote)?;
            if !self.cache.contains(&remote)? {
                let partial_bytes =
                    || fs::metadata(self.cache.partial_path(&remote)).map_or(0, |metadata| metadata.len());
                retry(|| self.transfer(&client, file, &remote), partial_bytes)?;
            }
        }
        self.cache.publish(file, &remote)
    }

    /// Adds the rest of the file to its partial file, and puts that in the cache.
    fn transfer(&self, client: &Client, file: &str, remote: &FileMetadata) -> Result<(), FetchError> {
        let path = self.cache.partial_path(remote);
        let unwritable = |error| FetchError::file(&path, error);
        let mut partial = cache::open_to_append(&path)?;
        let kept_bytes = partial.metadata().map_err(unwritable)?.len();
        let can_resume = remote.size.is_some_and(|size| kept_bytes < size);
        let mut stream = client.open(file, if can_resume { kept_bytes } else { 0 })?;
        partial.set_len(stream.start).map_err(unwritable)?;

        let total_bytes = remote.size.unwrap_or(0);
        let mut progress = Progress { file: file.into(), done_bytes: stream.start, total_bytes };
        let mut chunk = vec![0; CHUNK_BYTES];
        while remote.size.is_none_or(|size| progress.done_bytes <= size) {
            limits::check().map_err(FetchError::stopped)?;
            let count = stream.bytes.read(&mut chunk).map_err(FetchError::transient)?;
            if count == 0 {
                break;
            }
            partial.write_all(&chunk[..count]).map_err(unwritable)?;
            progress.done_bytes += count as u64;
            (self.on_progress)(&progress);
        }
        partial.sync_all().map_err(unwritable)?;
        self.cache.commit_partial(remote)
    }
}

/// Retries `attempt` after transient errors, with exponential backoff. An attempt that takes `progress` further than
/// any before it resets the count of failures.
fn retry<T>(attempt: impl Fn() -> Result<T, FetchError>, progress: impl Fn() -> u64) -> Result<T, FetchError> {
    let mut failures = 0;
    let mut furthest = progress();
    loop {
        let (reason, wait) = match attempt() {
            Err(FetchError::Transient { reason, wait }) => (reason, wait),
            outcome => return outcome,
        };
        if progress() > furthest {
            furthest = progress();
            failures = 0;
        }
        failures += 1;
        if failures == MAX_ATTEMPTS {
            return Err(FetchError::Permanent(format!("{reason} (tried {MAX_ATTEMPTS} times)")));
        }
        log::info!("trying the hub again: {reason}");
        sleep(wait.clamp(INITIAL_BACKOFF * (1 << (failures - 1)), MAX_BACKOFF))?;
    }
}

/// Sleeps, unless interrupted.
fn sleep(duration: Duration) -> Result<(), FetchError> {
    let start = Instant::now();
    while start.elapsed() < duration {
        limits::check().map_err(FetchError::stopped)?;
        thread::sleep(Duration::from_millis(25));
    }
    Ok(())
}
