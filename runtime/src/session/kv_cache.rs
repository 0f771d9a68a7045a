//! KV caches, and any other tensor that calls append to.
//!
//! Such a tensor stays on its device in a buffer with spare capacity along one axis. What callers hold is a view of the
//! filled part. A call that appends to the longest view writes behind it, and copies nothing. So no view ever changes,
//! and keeping an earlier one, or cloning a stream, is free. Appending to a shorter view copies it once.

use std::sync::Arc;

use ferrule_graph::tensor_core::Layout;
use ferrule_graph::tensor_core::sync::{Mutex, WorkLock};
use ferrule_graph::{DType, Shape, Tensor};

use crate::{Backend, Data, DeviceTensor, Result};

/// A buffer grows by at least so many bytes, or else by this many positions.
const MIN_GROWTH_BYTES: usize = 256 << 10;
const MAX_MIN_GROWTH: usize = 256;

/// The first positions of a buffer along one axis.
pub(crate) struct CacheView {
    pub(super) storage: Arc<CacheStorage>,
    shape: Shape,
}

/// What views of different lengths share.
pub(super) struct CacheStorage {
    pub(super) buffer: Data,
    pub(super) axis: usize,
    /// Whether only views hold the buffer. A full one is handed to kernels as a plain tensor, and is never written.
    is_writable: bool,
    /// The length of each view.
    lengths: Mutex<Vec<usize>>,
    /// Held while a run or a download uses the buffer.
    pub(super) in_use: WorkLock,
}

impl CacheStorage {
    /// Takes over a buffer of which `len` positions are filled.
    pub(super) fn new(buffer: Data, axis: usize, len: usize) -> Arc<Self> {
        let is_writable = len < buffer.shape()[axis];
        Arc::new(Self { buffer, axis, is_writable, lengths: Mutex::default(), in_use: WorkLock::default() })
    }

    pub(super) fn capacity(&self) -> usize {
        self.buffer.shape()[self.axis]
    }

    /// Whether positions `old_len..new_len` exist, and no view shows them.
    pub(super) fn can_append(&self, old_len: usize, new_len: usize) -> bool {
        self.is_writable && new_len <= self.capacity() && self.lengths.lock().iter().all(|&len| len <= old_len)
    }

    /// The first `len` positions, which must be filled.
    pub(super) fn view(self: &Arc<Self>, len: usize) -> Data {
        let mut shape = self.buffer.shape().clone();
        shape[self.axis] = len;
        self.lengths.lock().push(len);
        Data::Device(Arc::new(CacheView { storage: self.clone(), shape }))
    }
}

impl CacheView {
    /// The same elements as a tensor that any kernel of `backend` can read.
    pub(super) fn dense(&self, backend: &dyn Backend) -> Result<Data> {
        let CacheStorage { buffer, axis, is_writable, in_use, .. } = &*self.storage;
        if !is_writable && self.shape == *buffer.shape() {
            return Ok(buffer.clone());
        }
        let _while_it_is_read = in_use.lock()?;
        backend.copy(buffer, &Layout::dense(buffer.shape()).slice(*axis, 0, self.shape[*axis], 1))
    }
}

impl DeviceTensor for CacheView {
    fn dtype(&self) -> DType {
        self.storage.buffer.dtype()
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn download(&self) -> Result<Tensor> {
        let _while_it_is_read = self.storage.in_use.lock()?;
        let buffer = self.storage.buffer.to_host()?;
        let axis = self.storage.axis;
        Ok(buffer.select(&Layout::dense(buffer.shape()).slice(axis, 0, self.shape[axis], 1))?)
    }

    fn resized(&self, axis: usize, len: usize) -> Result<Option<Data>> {
        let is_shorter_view = axis == self.storage.axis && len <= self.shape[axis];
        Ok(if is_shorter_view { Some(self.storage.view(len)) } else { None })
    }
}

impl Drop for CacheView {
    fn drop(&mut self) {
        let mut lengths = self.storage.lengths.lock();
        if let Some(position) = lengths.iter().rposition(|&len| len == self.shape[self.storage.axis]) {
            lengths.swap_remove(position);
        }
    }
}

/// The capacity for `len` positions of `position_bytes` each. It is up to a half more, so that all moves together cost
/// a few copies of each element.
pub(super) fn capacity_for(len: usize, position_bytes: usize) -> usize {
    let min_growth = (MIN_GROWTH_BYTES / position_bytes.max(1)).clamp(1, MAX_MIN_GROWTH).next_power_of_two();
    (len + 1).next_multiple_of((len.next_power_of_two() / 4).max(min_growth))
}
