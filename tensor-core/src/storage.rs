//! Aligned host memory.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;

use crate::Result;
use crate::limits::{self, Charge};

/// A cache line, and the widest SIMD vector.
const ALIGNMENT: usize = 64;

/// Writable host memory that is aligned to a cache line. [`Tensor::from_buffer`](crate::Tensor::from_buffer) makes it a
/// tensor without a copy.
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

    /// A copy of `bytes`. It can fail as [`zeroed`](Self::zeroed) does.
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
