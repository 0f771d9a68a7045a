//! A buffer pool for large outputs, whose memory comes back when the caller drops them.
//!
//! Fresh pages cost a fault each and must be zeroed, which takes several times as long as a kernel that fills them.

use std::sync::{Arc, Weak};

use ferrule_cpu_kernels::arena::with_slack;
use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::limits::{self, Idle};
use ferrule_runtime::tensor_core::sync::Mutex;
use ferrule_runtime::tensor_core::{Bytes, HostBuffer};

/// The allocator is as good at reusing anything smaller.
const MIN_BYTES: usize = 32 << 10;

/// The most idle buffers of a lane.
const MAX_SHARED_BUFFERS: usize = 8;

/// The buffers that an executable's next run may write. They are at most as many as its last run took, unless a lane shares them.
pub(crate) struct BufferPool {
    free_list: Arc<FreeList>,
    /// The size from which outputs are pooled.
    min_bytes: usize,
    is_shared: bool,
}

/// One pool for executables that run one after another. Each then writes to memory that is still in the cache.
#[derive(Clone, Default)]
pub(crate) struct LanePool(Arc<Mutex<Weak<FreeList>>>);

impl LanePool {
    pub(crate) fn pool(&self) -> BufferPool {
        let mut pool = BufferPool { is_shared: true, ..BufferPool::new(true) };
        let mut shared = self.0.lock();
        pool.free_list = shared.upgrade().unwrap_or(pool.free_list);
        *shared = Arc::downgrade(&pool.free_list);
        pool
    }
}

#[derive(Default)]
struct FreeList(Mutex<FreeBuffers>);

impl Idle for FreeList {
    fn free(&self) {
        self.0.lock().buffers.clear();
    }
}

#[derive(Default)]
struct FreeBuffers {
    buffers: Vec<HostBuffer>,
    capacity: usize,
}

/// The memory of one output. Its contents are arbitrary at the start.
pub(crate) struct PooledBuffer {
    buffer: HostBuffer,
    len: usize,
    free_list: Weak<FreeList>,
}

impl BufferPool {
    pub(crate) fn new(reuses: bool) -> Self {
        let free_list = Arc::<FreeList>::default();
        limits::offer_idle(Arc::downgrade(&free_list) as _);
        Self { free_list, min_bytes: if reuses { MIN_BYTES } else { usize::MAX }, is_shared: false }
    }

    /// Memory for outputs of these sizes. Pooled buffers that fit none of them are freed, unless a lane shares them.
    pub(crate) fn take(&self, sizes: &[usize]) -> Result<Vec<PooledBuffer>> {
        let capacity = sizes.iter().filter(|&&len| len >= self.min_bytes).count();
        let emptied =
            FreeBuffers { buffers: Vec::new(), capacity: if self.is_shared { MAX_SHARED_BUFFERS } else { capacity } };
        let mut free = std::mem::replace(&mut *self.free_list.0.lock(), emptied).buffers;
        let mut reused = Vec::with_capacity(sizes.len());
        for &len in sizes {
            let fits = |buffer: &HostBuffer| (len..=len.saturating_add(len / 4)).contains(&buffer.len());
            let position = if len >= self.min_bytes { free.iter().rposition(fits) } else { None };
            reused.push(position.map(|position| free.remove(position)));
        }
        if self.is_shared {
            // The oldest make room for those that come back.
            let kept = free.len().saturating_sub(MAX_SHARED_BUFFERS.saturating_sub(capacity));
            self.free_list.0.lock().buffers.extend(free.split_off(kept));
        }
        // The rest are freed before anything is allocated, to keep the peak down.
        drop(free);
        sizes.iter().zip(reused).map(|(&len, buffer)| self.lend(len, buffer)).collect()
    }

    fn lend(&self, len: usize, reused: Option<HostBuffer>) -> Result<PooledBuffer> {
        if len < self.min_bytes {
            return Ok(PooledBuffer { buffer: HostBuffer::zeroed(len)?, len, free_list: Weak::new() });
        }
        let buffer = match reused {
            Some(buffer) => buffer,
            None => with_slack(len, HostBuffer::zeroed)?,
        };
        Ok(PooledBuffer { buffer, len, free_list: Arc::downgrade(&self.free_list) })
    }
}

impl PooledBuffer {
    pub(crate) fn start(&mut self) -> Address {
        Address(self.buffer.as_mut_ptr())
    }

    pub(crate) fn into_tensor(mut self, dtype: DType, shape: &Shape) -> Result<Tensor> {
        if self.free_list.strong_count() == 0 && self.buffer.len() == self.len {
            return Ok(Tensor::from_buffer(dtype, shape, std::mem::take(&mut self.buffer))?);
        }
        Ok(Tensor::from_bytes(dtype, shape, Bytes::from_owner(self))?)
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if let Some(free_list) = self.free_list.upgrade() {
            let mut free_list = free_list.0.lock();
            if free_list.buffers.len() < free_list.capacity {
                free_list.buffers.push(std::mem::take(&mut self.buffer));
            }
        }
    }
}
