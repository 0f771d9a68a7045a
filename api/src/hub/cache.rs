//! One repository in the cache that all clients of the hub share.
//!
//! `blobs/ETAG` holds a file's content, `snapshots/COMMIT/FILE` links to it, and `refs/REVISION` names a commit.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrule_tensor_core::{limits, replace_file};
use ring::digest;

use super::client::Listing;
use super::name::{Name, stays_inside};
use super::{Fault, pause};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);
const CHUNK_BYTES: usize = 1 << 20;

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub(super) fn new(root: &Path, name: &Name) -> Self {
        let folder = format!("models--{}--{}", name.owner, name.repository);
        Self { folder: root.join(&folder), locks: root.join(".locks").join(&folder), revision: name.revision.clone() }
    }

    /// The file as it was when the hub was last asked, unless its content is known to be wrong.
    pub(super) fn last_known(&self, file: &str) -> Result<Option<PathBuf>, Fault> {
        let commit = fs::read_to_string(self.reference()).unwrap_or_else(|_| self.revision.clone());
        if !stays_inside(commit.trim()) {
            return Ok(None);
        }
        let path = self.snapshot(commit.trim(), file);
        let Ok(blob) = fs::canonicalize(&path) else { return Ok(None) };
        let etag = blob.file_name().unwrap_or_default().to_string_lossy();
        Ok(self.has_digest(&blob, &etag)?.then_some(path))
    }

    /// Whether the content is there, whole and right.
    pub(super) fn holds(&self, listing: &Listing) -> Result<bool, Fault> {
        self.is_content(&self.blob(&listing.etag), listing)
    }

    /// Waits until no other process downloads this content. The lock ends with the file.
    pub(super) fn lock(&self, listing: &Listing) -> Result<File, Fault> {
        let path = self.locks.join(format!("{}.lock", listing.etag));
        let file = open_to_append(&path)?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => pause(LOCK_POLL_INTERVAL)?,
                Err(TryLockError::Error(error)) => return Err(Fault::file(&path, error)),
            }
        }
    }

    /// Where the content grows, across attempts and processes.
    pub(super) fn draft(&self, listing: &Listing) -> PathBuf {
        self.blob(&format!("{}.incomplete", listing.etag))
    }

    /// Makes the draft the content if it is right, and deletes it if not.
    pub(super) fn accept_draft(&self, listing: &Listing) -> Result<(), Fault> {
        let draft = self.draft(listing);
        if !self.is_content(&draft, listing)? {
            fs::remove_file(&draft).map_err(|error| Fault::file(&draft, error))?;
            return Err(Fault::passing("what arrived does not have the size or the checksum that the hub gave"));
        }
        fs::rename(&draft, self.blob(&listing.etag)).map_err(|error| Fault::file(&draft, error))
    }

    /// Gives the content its name in the revision, and returns that path. What is right already is not written.
    pub(super) fn publish(&self, file: &str, listing: &Listing) -> Result<PathBuf, Fault> {
        let path = self.snapshot(&listing.commit, file);
        let blob = self.blob(&listing.etag);
        if !same_file::is_same_file(&path, &blob).unwrap_or(false) {
            let _lock = self.lock(listing)?;
            if !same_file::is_same_file(&path, &blob).unwrap_or(false) {
                create_folder_of(&path)?;
                let _may_be_absent = fs::remove_file(&path);
                link(&path, file, &listing.etag).map_err(|error| Fault::file(&path, error))?;
            }
        }
        let reference = self.reference();
        let known_commit = fs::read_to_string(&reference).unwrap_or_else(|_| self.revision.clone());
        if known_commit != listing.commit {
            create_folder_of(&reference)?;
            replace_file(&reference, |out| Ok(out.write_all(listing.commit.as_bytes())?))
                .map_err(|error| Fault::Lasting(error.to_string()))?;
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

    fn is_content(&self, path: &Path, listing: &Listing) -> Result<bool, Fault> {
        let Ok(metadata) = fs::metadata(path) else { return Ok(false) };
        Ok(listing.size.is_none_or(|size| size == metadata.len()) && self.has_digest(path, &listing.etag)?)
    }

    /// False if the etag is a SHA-256 digest and the file has another. A file that passed is not read again until its
    /// size or its time changes.
    fn has_digest(&self, path: &Path, etag: &str) -> Result<bool, Fault> {
        if etag.len() != 2 * digest::SHA256_OUTPUT_LEN || !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(true);
        }
        let metadata = fs::metadata(path).map_err(|error| Fault::file(path, error))?;
        let stamp = format!("{} {:?}", metadata.len(), metadata.modified().ok());
        let record = self.locks.join(format!("{etag}.verified"));
        if fs::read_to_string(&record).is_ok_and(|known| known == stamp) {
            return Ok(true);
        }
        let is_right = sha256(path)?.eq_ignore_ascii_case(etag);
        if is_right {
            let _cache_may_be_read_only = fs::create_dir_all(&self.locks).and_then(|()| fs::write(record, stamp));
        }
        Ok(is_right)
    }
}

pub(super) fn open_to_append(path: &Path) -> Result<File, Fault> {
    create_folder_of(path)?;
    File::options().create(true).append(true).open(path).map_err(|error| Fault::file(path, error))
}

fn create_folder_of(path: &Path) -> Result<(), Fault> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(|error| Fault::file(folder, error))
}

/// Links `path`, which is `file` in a snapshot, to a blob. The link is relative, so that the cache can be moved.
fn link(path: &Path, file: &str, etag: &str) -> io::Result<()> {
    let target = format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1));
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(not(unix))]
    return fs::hard_link(path.with_file_name("").join(target), path);
}

fn sha256(path: &Path) -> Result<String, Fault> {
    let mut file = File::open(path).map_err(|error| Fault::file(path, error))?;
    let mut context = digest::Context::new(&digest::SHA256);
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        limits::check().map_err(Fault::stopped)?;
        match file.read(&mut chunk).map_err(|error| Fault::file(path, error))? {
            0 => return Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => context.update(&chunk[..count]),
        }
    }
}
