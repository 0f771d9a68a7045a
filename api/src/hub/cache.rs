//! One repository in the cache that all clients of the hub share.
//!
//! `blobs/ETAG` holds a file's content, `snapshots/COMMIT/FILE` links to it, and `refs/REVISION` names a commit.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrule_tensor_core::{limits, replace_file};
use ring::digest;

use super::client::FileMetadata;
use super::name::{HubName, stays_inside};
use super::{FetchError, sleep};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);
const CHUNK_BYTES: usize = 1 << 20;

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub(super) fn new(root: &Path, name: &HubName) -> Self {
        let folder = format!("models--{}--{}", name.owner, name.repository);
        Self { folder: root.join(&folder), locks: root.join(".locks").join(&folder), revision: name.revision.clone() }
    }

    /// The file as it was when the hub was last asked, unless its content is known to be wrong.
    pub(super) fn cached_path(&self, file: &str) -> Result<Option<PathBuf>, FetchError> {
        let commit = fs::read_to_string(self.reference()).unwrap_or_else(|_| self.revision.clone());
        if !stays_inside(commit.trim()) {
            return Ok(None);
        }
        let path = self.snapshot(commit.trim(), file);
        let Ok(blob) = fs::canonicalize(&path) else { return Ok(None) };
        let etag = blob.file_name().unwrap_or_default().to_string_lossy();
        Ok(self.has_digest(&blob, &etag)?.then_some(path))
    }

    /// Whether the blob is there, with the right size and digest.
    pub(super) fn contains(&self, remote: &FileMetadata) -> Result<bool, FetchError> {
        self.is_intact(&self.blob(&remote.etag), remote)
    }

    /// Waits until no other process downloads this content. Dropping the file releases the lock.
    pub(super) fn lock(&self, remote: &FileMetadata) -> Result<File, FetchError> {
        let path = self.locks.join(format!("{}.lock", remote.etag));
        let file = open_to_append(&path)?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => sleep(LOCK_POLL_INTERVAL)?,
                Err(TryLockError::Error(error)) => return Err(FetchError::file(&path, error)),
            }
        }
    }

    /// The partial download, which later attempts and other processes resume.
    pub(super) fn partial_path(&self, remote: &FileMetadata) -> PathBuf {
        self.blob(&format!("{}.incomplete", remote.etag))
    }

    /// Renames the partial file to its blob if it is intact, and deletes it if not.
    pub(super) fn commit_partial(&self, remote: &FileMetadata) -> Result<(), FetchError> {
        let partial = self.partial_path(remote);
        if !self.is_intact(&partial, remote)? {
            fs::remove_file(&partial).map_err(|error| FetchError::file(&partial, error))?;
            return Err(FetchError::transient("what arrived does not have the size or the checksum that the hub gave"));
        }
        fs::rename(&partial, self.blob(&remote.etag)).map_err(|error| FetchError::file(&partial, error))
    }

    /// Links the blob into the commit's snapshot, updates the revision, and returns the link. Nothing that is up to
    /// date is written again.
    pub(super) fn publish(&self, file: &str, remote: &FileMetadata) -> Result<PathBuf, FetchError> {
        let path = self.snapshot(&remote.commit, file);
        let blob = self.blob(&remote.etag);
        if !same_file::is_same_file(&path, &blob).unwrap_or(false) {
            let _lock = self.lock(remote)?;
            if !same_file::is_same_file(&path, &blob).unwrap_or(false) {
                create_folder_of(&path)?;
                let _may_be_absent = fs::remove_file(&path);
                link(&path, file, &remote.etag).map_err(|error| FetchError::file(&path, error))?;
            }
        }
        let reference = self.reference();
        let known_commit = fs::read_to_string(&reference).unwrap_or_else(|_| self.revision.clone());
        if known_commit != remote.commit {
            create_folder_of(&reference)?;
            replace_file(&reference, |out| Ok(out.write_all(remote.commit.as_bytes())?))
                .map_err(|error| FetchError::Permanent(error.to_string()))?;
        }
        Ok(path)
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.folder.join("blobs").join(name)
    }

    fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    fn is_intact(&self, path: &Path, remote: &FileMetadata) -> Result<bool, FetchError> {
        let Ok(metadata) = fs::metadata(path) else { return Ok(false) };
        Ok(remote.size.is_none_or(|size| size == metadata.len()) && self.has_digest(path, &remote.etag)?)
    }

    /// False if the etag is a SHA-256 digest that does not match the file. A file that passed is not read again until
    /// its size or its modification time changes.
    fn has_digest(&self, path: &Path, etag: &str) -> Result<bool, FetchError> {
        if etag.len() != 2 * digest::SHA256_OUTPUT_LEN || !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(true);
        }
        let metadata = fs::metadata(path).map_err(|error| FetchError::file(path, error))?;
        let stamp = format!("{} {:?}", metadata.len(), metadata.modified().ok());
        let record = self.locks.join(format!("{etag}.verified"));
        if fs::read_to_string(&record).is_ok_and(|known| known == stamp) {
            return Ok(true);
        }
        let is_verified = sha256(path)?.eq_ignore_ascii_case(etag);
        if is_verified {
            let _cache_may_be_read_only = fs::create_dir_all(&self.locks).and_then(|()| fs::write(record, stamp));
        }
        Ok(is_verified)
    }
}

pub(super) fn open_to_append(path: &Path) -> Result<File, FetchError> {
    create_folder_of(path)?;
    File::options().create(true).append(true).open(path).map_err(|error| FetchError::file(path, error))
}

fn create_folder_of(path: &Path) -> Result<(), FetchError> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(|error| FetchError::file(folder, error))
}

/// Links `path`, which is `file` in a snapshot, to a blob. The link is relative, so that the cache can be moved.
fn link(path: &Path, file: &str, etag: &str) -> io::Result<()> {
    let target = format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1));
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(not(unix))]
    return fs::hard_link(path.with_file_name("").join(target), path);
}

fn sha256(path: &Path) -> Result<String, FetchError> {
    let mut file = File::open(path).map_err(|error| FetchError::file(path, error))?;
    let mut context = digest::Context::new(&digest::SHA256);
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        limits::check().map_err(FetchError::stopped)?;
        match file.read(&mut chunk).map_err(|error| FetchError::file(path, error))? {
            0 => return Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => context.update(&chunk[..count]),
        }
    }
}
