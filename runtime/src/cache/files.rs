//! The files of a cache: `KIND/HASH.entry`, and `KIND/HASH.WRITER.draft` while one is written.
//!
//! A file's time of modification is that of its last use.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::xxh3_128;

use super::Kind;

/// A draft of this age was left by a process that died.
const ABANDONED: Duration = Duration::from_secs(3600);

pub(super) fn path(folder: &Path, kind: Kind, key: &[u8]) -> PathBuf {
    folder.join(kind.name()).join(format!("{:032x}.entry", xxh3_128(key)))
}

/// The content of a regular file of at most `limit` bytes, which counts as used now.
pub(super) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Checked before opening, which would wait for ever on a named pipe.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len() > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut file = File::options().read(true).write(true).open(path).or_else(|_| File::open(path))?;
    let mut content = Vec::new();
    file.read_to_end(&mut content)?;
    let _may_be_read_only = file.set_modified(SystemTime::now());
    Ok(content)
}

/// Replaces a file in one step. It is not synchronised to the disk: what a crash tears fails its checksum.
pub(super) fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(format!("{}-{}.draft", std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed)));
    // The time is set because the file system's own clock is coarser than the one that `read` uses.
    let fill = |mut file: File| file.write_all(content).map(|()| drop(file.set_modified(SystemTime::now())));
    fill(File::create_new(&draft)?).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        let _the_first_error_counts = fs::remove_file(&draft);
    })
}

/// A file that ferrule wrote.
pub(super) struct Listed {
    path: PathBuf,
    used: SystemTime,
    pub(super) bytes: u64,
    pub(super) is_draft: bool,
}

impl Listed {
    fn new(file: fs::DirEntry) -> Option<Self> {
        let name = file.file_name().into_string().ok()?;
        let (hash, ending) = name.split_once('.')?;
        let is_draft = ending.ends_with(".draft");
        let is_ours =
            hash.len() == 32 && hash.bytes().all(|c| c.is_ascii_hexdigit()) && (is_draft || ending == "entry");
        let metadata = file.metadata().ok().filter(|metadata| is_ours && metadata.is_file())?;
        Some(Self { path: file.path(), used: metadata.modified().ok()?, bytes: metadata.len(), is_draft })
    }

    /// It is no error if another process was quicker.
    pub(super) fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(io::Error::new(error.kind(), format!("{}: {error}", self.path.display())))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn list(folder: &Path, kind: Kind) -> impl Iterator<Item = Listed> + use<> {
    fs::read_dir(folder.join(kind.name())).into_iter().flatten().flatten().filter_map(Listed::new)
}

pub(super) fn list_all(folder: &Path) -> impl Iterator<Item = Listed> {
    Kind::ALL.into_iter().flat_map(|kind| list(folder, kind))
}

/// If the entries exceed `limit`, removes the least recently used down to `target`. Gives the bytes that are left.
pub(super) fn trim(folder: &Path, limit: u64, target: u64) -> u64 {
    let (drafts, mut entries): (Vec<_>, Vec<_>) = list_all(folder).partition(|file| file.is_draft);
    for draft in drafts.iter().filter(|draft| draft.used.elapsed().is_ok_and(|age| age > ABANDONED)) {
        let _tried_again_next_time = draft.remove();
    }
    let mut held: u64 = entries.iter().map(|entry| entry.bytes).sum();
    if held > limit {
        entries.sort_by_key(|entry| entry.used);
        for entry in entries {
            if held > target && entry.remove().is_ok() {
                held -= entry.bytes;
            }
        }
    }
    held
}
