//! Compiled kernels and tuning results, kept on disk from one process to the next.
//!
//! Each entry is a file that appears by a rename and carries its key and a checksum, so processes share a cache
//! without locks. A cache only ever saves time: whatever goes wrong with one is a miss, never an error.
//!
//! ```
//! use ferrule_runtime::cache::{Cache, Kind};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let cache = Cache::at(folder.path());
//! assert_eq!(cache.get(Kind::Tuning, b"device, driver and problem"), None);
//! cache.put(Kind::Tuning, b"device, driver and problem", b"64x64");
//! assert_eq!(cache.get(Kind::Tuning, b"device, driver and problem").unwrap(), b"64x64");
//! ```

mod entry;
mod files;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt, io};

use etcetera::BaseStrategy;
use ferrule_tensor_core::sync::Mutex;

const DEFAULT_LIMIT: u64 = 512 << 20;

/// What an entry holds. Each kind has its own keys and its own subfolder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A kernel, compiled to the form that a driver takes.
    Kernel,
    /// What a driver has made of kernels.
    Pipelines,
    /// The candidate that won for a problem.
    Tuning,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Kernel, Self::Pipelines, Self::Tuning];

    fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernels",
            Self::Pipelines => "pipelines",
            Self::Tuning => "tuning",
        }
    }
}

/// The name of its subfolder.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How much a cache holds of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The kind.
    pub kind: Kind,
    /// The number of entries.
    pub entries: usize,
    /// The size of their files.
    pub bytes: u64,
}

/// A folder of entries with a bounded size. The default is [`from_env`](Self::from_env).
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Option<Arc<Path>>,
    limit: u64,
    /// The bytes that may be added before the folder is listed again.
    headroom: Arc<Mutex<u64>>,
}

/// Two caches are equal if they have the same folder and the same limit.
impl PartialEq for Cache {
    fn eq(&self, other: &Self) -> bool {
        self.folder == other.folder && self.limit == other.limit
    }
}

impl Eq for Cache {}

impl Default for Cache {
    fn default() -> Self {
        Self::from_env()
    }
}

impl Cache {
    /// The cache in `FERRULE_CACHE_DIR`, or else in `ferrule` under the user's cache folder, of at most
    /// `FERRULE_CACHE_MB` mebibytes (512). For a user without such a folder it keeps nothing.
    pub fn from_env() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let usual = || Some(etcetera::base_strategy::choose_native_strategy().ok()?.cache_dir().join("ferrule"));
        let cache = variable("FERRULE_CACHE_DIR").map(PathBuf::from).or_else(usual).map_or(Self::disabled(), Self::at);
        let Some(limit) = variable("FERRULE_CACHE_MB") else { return cache };
        let Some(mebibytes) = limit.to_str().and_then(|limit| limit.parse::<u64>().ok()) else {
            log::warn!("FERRULE_CACHE_MB is ignored: {limit:?} is not a whole number");
            return cache;
        };
        cache.with_limit(mebibytes.saturating_mul(1 << 20))
    }

    /// The cache in `folder`, which is made when the first entry is written.
    pub fn at(folder: impl AsRef<Path>) -> Self {
        Self { folder: Some(folder.as_ref().into()), ..Self::disabled() }
    }

    /// A cache that keeps nothing.
    pub fn disabled() -> Self {
        Self { folder: None, limit: DEFAULT_LIMIT, headroom: Arc::default() }
    }

    /// The same folder with another bound. Beyond it, the entries that were used longest ago go.
    pub fn with_limit(self, bytes: u64) -> Self {
        Self { limit: bytes, headroom: Arc::default(), ..self }
    }

    /// Where the entries are.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The bound on its size, in bytes. Each other process that writes meanwhile may add an eighth to it.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// What this version of ferrule has put under `key`, if it is still there and whole.
    pub fn get(&self, kind: Kind, key: &[u8]) -> Option<Vec<u8>> {
        let key = entry::full_key(key);
        let path = files::path(self.folder()?, kind, &key);
        let value = entry::value(files::read(&path, self.limit.max(DEFAULT_LIMIT)).ok()?, &key);
        if value.is_none() {
            log::info!("{} is damaged, and will be rebuilt", path.display());
        }
        value
    }

    /// Keeps `value`, if the folder can be written and is large enough. The key must name all that the value depends
    /// on, such as the device, the driver and the problem; ferrule's version is added here.
    pub fn put(&self, kind: Kind, key: &[u8], value: &[u8]) {
        let Some(folder) = self.folder() else { return };
        let key = entry::full_key(key);
        let path = files::path(folder, kind, &key);
        let content = entry::content(&key, value);
        if content.len() as u64 > self.limit {
            return;
        }
        match files::write(&path, &content) {
            Ok(()) => self.account_for(content.len() as u64, folder),
            Err(error) => log::info!("{} is not kept: {error}", path.display()),
        }
    }

    /// What it holds of each kind, from any version of ferrule.
    pub fn usage(&self) -> Vec<Usage> {
        let usage = |kind| {
            let files = self.folder().into_iter().flat_map(|folder| files::list(folder, kind));
            let sizes: Vec<u64> = files.filter(|file| !file.is_draft).map(|file| file.bytes).collect();
            Usage { kind, entries: sizes.len(), bytes: sizes.iter().sum() }
        };
        Kind::ALL.map(usage).into()
    }

    /// Removes every entry. Files that ferrule did not write stay.
    pub fn clear(&self) -> io::Result<()> {
        self.folder().into_iter().flat_map(files::list_all).try_for_each(|file| file.remove())
    }

    fn account_for(&self, written: u64, folder: &Path) {
        let mut headroom = self.headroom.lock();
        let slack = self.limit / 8;
        *headroom = headroom.checked_sub(written).unwrap_or_else(|| {
            let held = files::trim(folder, self.limit, (self.limit - slack).max(written));
            self.limit.saturating_sub(held).min(slack)
        });
    }
}

#[cfg(test)]
mod tests;
