//! Memory for received tensors. It is used again, since the first touch of fresh pages takes longer than a copy between ranks.

use std::sync::Arc;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::{Bytes, HostBuffer};
use parking_lot::Mutex;

const MIN_POOLED_BYTES: usize = 64 << 10;
const MAX_IDLE_BYTES: usize = 256 << 20;

#[derive(Clone, Default)]
pub(super) struct BufferPool(Arc<Mutex<Vec<HostBuffer>>>);

/// Bytes of arbitrary values, which go back to their pool.
pub(super) struct PooledBuffer {
    /// `None` only while it is dropped.
    bytes: Option<HostBuffer>,
    pool: BufferPool,
}

impl BufferPool {
    pub(super) fn take(&self, len: usize) -> Result<PooledBuffer> {
        let mut idle = self.0.lock();
        let reused = idle.iter().rposition(|buffer| buffer.len() == len).map(|position| idle.remove(position));
        drop(idle);
        Ok(PooledBuffer { bytes: Some(reused.map_or_else(|| HostBuffer::zeroed(len), Ok)?), pool: self.clone() })
    }
}

impl PooledBuffer {
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes.as_deref_mut().unwrap_or_default()
    }

    pub(super) fn into_tensor(self, dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
        Ok(Tensor::from_bytes(dtype, shape, Bytes::from_owner(self))?)
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_deref().unwrap_or_default()
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let mut idle = self.pool.0.lock();
        idle.extend(self.bytes.take().filter(|bytes| bytes.len() >= MIN_POOLED_BYTES));
        while idle.iter().map(|buffer| buffer.len()).sum::<usize>() > MAX_IDLE_BYTES {
            idle.remove(0);
        }
    }
}
