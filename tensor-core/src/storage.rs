//! The memory behind tensors: aligned allocations and mapped files.

#![allow(unsafe_code, reason = "mapping a file is a call into the operating system")]

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::Mmap;

use crate::limits::{self, Charge};
use crate::{DType, Error, Result, Shape, Tensor};

/// A cache line, and the widest SIMD vector.
const ALIGNMENT: usize = 64;

/// Writable host memory that starts on a cache line. [`Tensor::from_buffer`] freezes it without a copy.
#[derive(Debug, Default)]
pub struct HostBuffer {
    bytes: Vec<u8>,
    start: usize,
    len: usize,
    pub(crate) charge: Charge,
}

impl HostBuffer {
    /// `len` zero bytes. Running out of memory, or over the thread's [budget](limits::Budget), is an error.
    pub fn zeroed(len: usize) -> Result<Self> {
        let allocate = || bytemuck::allocation::try_zeroed_vec::<u8>(len.saturating_add(ALIGNMENT)).ok();
        let (bytes, charge) = limits::allocate(len, allocate)?;
        let start = bytes.as_ptr().align_offset(ALIGNMENT);
        Ok(Self { bytes, start, len, charge })
    }

    /// A copy of `bytes`, which is allocated likewise.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut copy = Self::zeroed(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(copy)
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..][..self.len]
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..][..self.len]
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// The bytes no longer count against a budget.
impl From<HostBuffer> for Bytes {
    fn from(HostBuffer { bytes, start, len, .. }: HostBuffer) -> Self {
        Self::from(bytes).slice(start..start + len)
    }
}

/// A file mapped read-only, whose tensors take memory only once they are read.
///
/// The file must not be changed in place or cut short while it, or a tensor from it, lives. Replacing it by
/// a rename, or deleting it, is harmless.
#[derive(Clone, Debug)]
pub struct MappedFile(Arc<Mmap>);

impl MappedFile {
    /// Maps the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let map = || {
            // Checked before opening, which would wait for ever on a named pipe.
            if !std::fs::metadata(path)?.is_file() {
                return Err(std::io::Error::other("not a regular file"));
            }
            let file = File::open(path)?;
            // SAFETY: the map is read-only, and the type's contract forbids changing the file under it.
            unsafe { Mmap::map(&file) }
        };
        map().map(|map| Self(Arc::new(map))).map_err(|e| Error::File { path: path.into(), reason: e.to_string() })
    }

    /// The file's content. Slices of it share the map.
    pub fn bytes(&self) -> Bytes {
        Bytes::from_owner(self.clone())
    }

    /// Like [`Tensor::from_bytes`] for a slice of [`bytes`](Self::bytes), but [`Tensor::evict`] can give its pages back.
    pub fn tensor(&self, dtype: DType, shape: impl Into<Shape>, bytes: Bytes) -> Result<Tensor> {
        Ok(Tensor::from_bytes(dtype, shape, bytes)?.mapped_from(self.clone()))
    }

    /// Drops the pages of `part` from this process's memory, if it lies in the file.
    pub(crate) fn evict(&self, part: &[u8]) {
        let start = part.as_ptr().addr().wrapping_sub(self.0.as_ptr().addr());
        if part.is_empty() || start > self.0.len() || part.len() > self.0.len() - start {
            return;
        }
        #[cfg(unix)]
        // SAFETY: the range lies in a read-only map of a file, so the next read brings back the same bytes.
        let _advice_may_be_ignored =
            unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, part.len()) };
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
