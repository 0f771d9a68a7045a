//! Models on the Hugging Face hub, named `hf:OWNER/REPO[@REVISION][/FILE]`.

mod cache;
mod client;
mod name;
mod settings;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ferrule_tensor_core::limits;

use self::cache::Cache;
use self::client::{Client, Listing};
use self::name::{Name, stays_inside};
use self::settings::Settings;
use crate::{Error, HUB_PREFIX, Result, onnx, onnx_error, tensor_core};

const DEFAULT_FILES: &[&str] = &["onnx/model.onnx", "model.onnx"];

/// How often a request is made without getting any further.
const MAX_ATTEMPTS: u32 = 4;
/// The wait after the first failure. It doubles with each.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The longest wait that a server may ask for.
const MAX_WAIT: Duration = Duration::from_secs(30);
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

/// Brings a model and its external data into the usual cache, unless they are there and current, and gives its path.
///
/// `FILE` defaults to `onnx/model.onnx`, then `model.onnx`. `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE`
/// work as in the hub's other clients. A download that breaks off is resumed, and a file enters the cache only when it
/// is whole. While the hub is out of reach, the cache answers.
pub fn download(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    let repository = Repository::open(name, &on_progress)?;
    let candidates = repository.name.file.as_deref().map_or(DEFAULT_FILES.to_vec(), |file| vec![file]);
    for file in &candidates {
        let Some(path) = repository.get(file, &candidates)? else { continue };
        let folder = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
        for location in onnx::external_files(&path).map_err(onnx_error)? {
            let data = format!("{folder}{}", location.trim_start_matches("./"));
            if !stays_inside(&data) {
                return Err(
                    repository.failure(format!("the external data {location:?} lies outside the model's folder"))
                );
            }
            repository.get(&data, &[&data])?.ok_or_else(|| repository.lacks(&data))?;
        }
        return Ok(path);
    }
    Err(repository.lacks(&candidates.join(" or ")))
}

/// Like [`download`] for any one file that `name` ends with, such as a tokenizer.
pub fn download_file(name: &str, on_progress: impl Fn(&Progress) + Send + Sync + 'static) -> Result<PathBuf> {
    let repository = Repository::open(name, &on_progress)?;
    let Some(file) = &repository.name.file else {
        return Err(repository.failure("expected hf:OWNER/REPO[@REVISION]/FILE".into()));
    };
    repository.get(file, &[file])?.ok_or_else(|| repository.lacks(file))
}

/// Why a file could not be had.
enum Fault {
    /// There is no such file.
    Missing,
    /// Another attempt may succeed, after at least `wait`.
    Passing { reason: String, wait: Duration },
    /// Another attempt would fail too.
    Lasting(String),
    /// An interrupt or a deadline.
    Stopped(tensor_core::Error),
}

impl Fault {
    fn passing(reason: impl ToString) -> Self {
        Self::Passing { reason: reason.to_string(), wait: Duration::ZERO }
    }

    fn file(path: &Path, error: io::Error) -> Self {
        Self::Lasting(format!("{}: {error}", path.display()))
    }

    fn stopped(cause: impl Into<tensor_core::Error>) -> Self {
        Self::Stopped(cause.into())
    }
}

struct Repository<'a> {
    label: &'a str,
    name: Name,
    settings: Settings,
    cache: Cache,
    on_progress: &'a dyn Fn(&Progress),
}

impl<'a> Repository<'a> {
    fn open(label: &'a str, on_progress: &'a dyn Fn(&Progress)) -> Result<Self> {
        let Some(name) = label.strip_prefix(HUB_PREFIX).and_then(Name::parse) else {
            return Err(Error::Hub { name: label.into(), reason: "expected hf:OWNER/REPO[@REVISION][/FILE]".into() });
        };
        let settings = Settings::from_environment();
        let cache = Cache::new(&settings.cache, &name);
        Ok(Self { label, name, settings, cache, on_progress })
    }

    fn failure(&self, reason: String) -> Error {
        Error::Hub { name: self.label.into(), reason }
    }

    fn lacks(&self, file: &str) -> Error {
        if self.settings.is_offline {
            self.failure(format!("HF_HUB_OFFLINE is set, and the cache has no intact {file}"))
        } else {
            self.failure(format!("the hub has no {file} for this repository and revision"))
        }
    }

    /// The file's place in the cache, or none if there is no such file. If the hub is out of reach, the cache answers,
    /// provided that it has one of the `candidates`.
    fn get(&self, file: &str, candidates: &[&str]) -> Result<Option<PathBuf>> {
        match self.fetch(file, candidates) {
            Ok(path) => Ok(Some(path)),
            Err(Fault::Missing) => Ok(None),
            Err(Fault::Passing { reason, .. } | Fault::Lasting(reason)) => {
                Err(self.failure(format!("cannot download {file}: {reason}")))
            }
            Err(Fault::Stopped(cause)) => Err(cause.into()),
        }
    }

    fn fetch(&self, file: &str, candidates: &[&str]) -> Result<PathBuf, Fault> {
        if self.settings.is_offline {
            return self.cache.last_known(file)?.ok_or(Fault::Missing);
        }
        let client = Client::new(&self.settings, &self.name);
        let is_cached = |candidate: &&str| matches!(self.cache.last_known(candidate), Ok(Some(_)));
        let ask = || match client.list(file) {
            Err(Fault::Passing { reason, .. }) if candidates.iter().any(is_cached) => {
                log::warn!("{}: using the cache, since the hub is out of reach: {reason}", self.label);
                Ok(None)
            }
            answer => answer.map(Some),
        };
        let Some(listing) = retry(ask, || 0)? else {
            return self.cache.last_known(file)?.ok_or(Fault::Missing);
        };
        if !self.cache.holds(&listing)? {
            let _lock = self.cache.lock(&listing)?;
            if !self.cache.holds(&listing)? {
                let draft_bytes = || fs::metadata(self.cache.draft(&listing)).map_or(0, |metadata| metadata.len());
                retry(|| self.transfer(&client, file, &listing), draft_bytes)?;
            }
        }
        self.cache.publish(file, &listing)
    }

    /// Adds the rest of the file to its draft, and puts that in the cache.
    fn transfer(&self, client: &Client, file: &str, listing: &Listing) -> Result<(), Fault> {
        let path = self.cache.draft(listing);
        let unwritable = |error| Fault::file(&path, error);
        let mut draft = cache::open_to_append(&path)?;
        let kept_bytes = draft.metadata().map_err(unwritable)?.len();
        let can_resume = listing.size.is_some_and(|size| kept_bytes < size);
        let mut stream = client.open(file, if can_resume { kept_bytes } else { 0 })?;
        draft.set_len(stream.start).map_err(unwritable)?;

        let total_bytes = listing.size.unwrap_or(0);
        let mut progress = Progress { file: file.into(), done_bytes: stream.start, total_bytes };
        let mut chunk = vec![0; CHUNK_BYTES];
        while listing.size.is_none_or(|size| progress.done_bytes <= size) {
            limits::check().map_err(Fault::stopped)?;
            let count = stream.bytes.read(&mut chunk).map_err(Fault::passing)?;
            if count == 0 {
                break;
            }
            draft.write_all(&chunk[..count]).map_err(unwritable)?;
            progress.done_bytes += count as u64;
            (self.on_progress)(&progress);
        }
        draft.sync_all().map_err(unwritable)?;
        self.cache.accept_draft(listing)
    }
}

/// Repeats `attempt` while its faults may pass. One that raises `progress` beyond all before it starts the count anew.
fn retry<T>(attempt: impl Fn() -> Result<T, Fault>, progress: impl Fn() -> u64) -> Result<T, Fault> {
    let mut failures = 0;
    let mut furthest = progress();
    loop {
        let (reason, wait) = match attempt() {
            Err(Fault::Passing { reason, wait }) => (reason, wait),
            outcome => return outcome,
        };
        if progress() > furthest {
            furthest = progress();
            failures = 0;
        }
        failures += 1;
        if failures == MAX_ATTEMPTS {
            return Err(Fault::Lasting(format!("{reason} (tried {MAX_ATTEMPTS} times)")));
        }
        log::info!("trying the hub again: {reason}");
        pause(wait.clamp(FIRST_WAIT * (1 << (failures - 1)), MAX_WAIT))?;
    }
}

/// Sleeps, unless interrupted.
fn pause(duration: Duration) -> Result<(), Fault> {
    let start = Instant::now();
    while start.elapsed() < duration {
        limits::check().map_err(Fault::stopped)?;
        thread::sleep(Duration::from_millis(25));
    }
    Ok(())
}
