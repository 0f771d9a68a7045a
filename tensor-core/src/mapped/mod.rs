//! Memory-mapped files, so that loading a model does not hold its weights twice.
//!
//! Another program may write to such a file at any time. So code that reads a mapped tensor calls
//! [`Tensor::check_unchanged`] afterwards, and code that keeps one calls [`Tensor::detached`] instead.

#![allow(unsafe_code, reason = "mapping a file is a call into the operating system")]

mod stamp;
#[cfg(test)]
mod tests;
#[cfg(unix)]
mod truncation;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use memmap2::Mmap;

use self::stamp::Stamp;
use crate::sync::Mutex;
use crate::{DType, Error, HostBuffer, Result, Shape, Tensor};

/// A shorter file is read whole.
const MIN_MAPPED_FILE_BYTES: u64 = 1 << 20;

/// A shorter tensor is copied at once. Those that give sizes, axes and scalars thus never depend on the file.
const MIN_MAPPED_TENSOR_BYTES: usize = 1024;

/// How much of a file is in memory twice while it is copied.
const CHUNK_BYTES: usize = 4 << 20;

/// The number of files that this process has mapped.
static MAPPINGS: AtomicU64 = AtomicU64::new(0);

/// A file mapped read-only, whose tensors take memory only while they are read.
///
/// If the file is changed in place or cut short, its tensors hold other values, and
/// [`check_unchanged`](Self::check_unchanged) fails from then on. Replacing it by a rename, or deleting it, is
/// harmless. On Windows, it cannot be opened for writing while it is mapped.
#[derive(Clone, Debug)]
pub struct MappedFile(Content);

#[derive(Clone, Debug)]
enum Content {
    Read(Bytes),
    Mapped(Arc<Mapping>),
}

#[derive(Debug)]
struct Mapping {
    /// Declared before the map, so that it is dropped first.
    #[cfg(unix)]
    guard: truncation::SigbusGuard,
    map: Mmap,
    /// No other mapping of this process has had this number.
    serial: u64,
    path: PathBuf,
    stamp: Stamp,
    /// The ranges that have been copied to memory, so that all users of a range share one copy.
    copies: Mutex<HashMap<Range<usize>, Weak<HostBuffer>>>,
}

/// Lets [`Bytes`] own a copy.
struct SharedCopy(Arc<HostBuffer>);

impl AsRef<[u8]> for SharedCopy {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl MappedFile {
    /// Maps the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        match Content::open(path) {
            Ok(Content::Read(bytes)) => {
                // What is aligned in the file stays so in memory, as it does in a map.
                let aligned = SharedCopy(Arc::new(HostBuffer::copy_of(&bytes)?));
                Ok(Self(Content::Read(Bytes::from_owner(aligned))))
            }
            Ok(mapped) => Ok(Self(mapped)),
            Err(error) => Err(Error::File { path: path.into(), reason: error.to_string() }),
        }
    }

    /// The file's content. Slices of it share the map.
    pub fn bytes(&self) -> Bytes {
        Bytes::from_owner(self.clone())
    }

    /// Like [`Tensor::from_bytes`] for a slice of [`bytes`](Self::bytes), but the tensor knows its file.
    pub fn tensor(&self, dtype: DType, shape: impl Into<Shape>, bytes: Bytes) -> Result<Tensor> {
        let tensor = Tensor::from_bytes(dtype, shape, bytes)?;
        if self.locate(tensor.bytes()).is_none() {
            return Ok(tensor);
        }
        if tensor.bytes().len() < MIN_MAPPED_TENSOR_BYTES {
            return Tensor::from_bytes(dtype, tensor.shape(), tensor.bytes().to_vec());
        }
        Ok(tensor.mapped_from(self.clone()))
    }

    /// Fails if the file has been written to since it was opened, so that what was read from it may be wrong.
    pub fn check_unchanged(&self) -> Result<()> {
        let Content::Mapped(mapping) = &self.0 else { return Ok(()) };
        #[cfg(unix)]
        let has_faulted = mapping.guard.has_faulted();
        #[cfg(not(unix))]
        let has_faulted = false;
        if has_faulted || !mapping.stamp.is_current() {
            let reason = "the file has changed since it was loaded; load it again".into();
            return Err(Error::File { path: mapping.path.clone(), reason });
        }
        Ok(())
    }

    /// The address of the content, which clones share and no other open file has.
    pub(crate) fn id(&self) -> usize {
        self.as_ref().as_ptr().addr()
    }

    /// The number of the mapping and the place in it, which together stand for the bytes of `part`.
    pub(crate) fn place_of(&self, part: &[u8]) -> Option<(u64, Range<usize>)> {
        self.locate(part).map(|(mapping, range)| (mapping.serial, range))
    }

    /// The bytes of `part` in memory that does not depend on the file.
    pub(crate) fn detach(&self, part: &Bytes) -> Result<Bytes> {
        let Some((mapping, range)) = self.locate(part) else { return Ok(part.clone()) };
        let known = mapping.copies.lock().get(&range).and_then(Weak::upgrade);
        if let Some(copy) = known {
            return Ok(Bytes::from_owner(SharedCopy(copy)));
        }
        let mut copy = HostBuffer::zeroed(part.len())?;
        for (to, from) in copy.chunks_mut(CHUNK_BYTES).zip(part.chunks(CHUNK_BYTES)) {
            to.copy_from_slice(from);
            self.evict(from);
        }
        self.check_unchanged()?;
        let copy = Arc::new(copy);
        mapping.copies.lock().insert(range, Arc::downgrade(&copy));
        Ok(Bytes::from_owner(SharedCopy(copy)))
    }

    /// Passes `part` to `visit` in chunks, and evicts each chunk from memory afterwards.
    pub fn scan(&self, part: &[u8], mut visit: impl FnMut(&[u8])) -> Result<()> {
        for chunk in part.chunks(CHUNK_BYTES) {
            visit(chunk);
            self.evict(chunk);
        }
        self.check_unchanged()
    }

    /// Drops the pages of `part` from this process's memory, if it lies in the file.
    pub(crate) fn evict(&self, part: &[u8]) {
        #[cfg(unix)]
        if let Some((mapping, range)) = self.locate(part) {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the range lies in a read-only map of a file, so the next read brings the file's bytes back.
            let _advice_may_be_ignored =
                unsafe { mapping.map.unchecked_advise_range(advice, range.start, range.len()) };
        }
        #[cfg(windows)]
        if self.locate(part).is_some() {
            crate::system::windows::trim_working_set(part);
        }
        #[cfg(not(any(unix, windows)))]
        let _ = part;
    }

    /// Where `part` lies in the map, if it does.
    fn locate(&self, part: &[u8]) -> Option<(&Mapping, Range<usize>)> {
        let Content::Mapped(mapping) = &self.0 else { return None };
        let start = part.as_ptr().addr().checked_sub(mapping.map.as_ptr().addr())?;
        let range = start..start + part.len();
        (!part.is_empty() && range.end <= mapping.map.len()).then_some((mapping, range))
    }
}

impl Content {
    fn open(path: &Path) -> io::Result<Self> {
        // Checked before opening, which would wait for ever on a named pipe.
        let metadata = std::fs::metadata(path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        if metadata.len() < MIN_MAPPED_FILE_BYTES || cfg!(target_family = "wasm") {
            return Ok(Self::Read(std::fs::read(path)?.into()));
        }
        let file = open_to_map(path)?;
        let stamp = Stamp::take(&file, path)?;
        // SAFETY: the map is read-only, and holds only data, for which every bit pattern is valid. If the file is cut
        // short, the guard supplies zeros; Windows refuses to cut a mapped file.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self::Mapped(Arc::new(Mapping {
            #[cfg(unix)]
            guard: truncation::SigbusGuard::new(&map),
            map,
            serial: MAPPINGS.fetch_add(1, Relaxed),
            path: path.into(),
            stamp,
            copies: Mutex::default(),
        })))
    }
}

/// Windows need not update a file's times before its writer closes it, so a [`Stamp`] could miss a write. Writers are
/// therefore kept out, unless one has the file open already.
#[cfg(windows)]
fn open_to_map(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;

    use windows_sys::Win32::Storage::FileSystem::{FILE_SHARE_DELETE, FILE_SHARE_READ};

    File::options().read(true).share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE).open(path).or_else(|_| File::open(path))
}

#[cfg(not(windows))]
fn open_to_map(path: &Path) -> io::Result<File> {
    File::open(path)
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        match &self.0 {
            Content::Read(bytes) => bytes,
            Content::Mapped(mapping) => &mapping.map,
        }
    }
}
