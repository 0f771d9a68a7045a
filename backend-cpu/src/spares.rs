//! The memory of large outputs, which comes back when the caller drops them.
//!
//! Fresh pages cost a fault each and must be zeroed, which takes several times as long as a kernel that fills them.

use std::sync::{Arc, Weak};

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::limits::{self, Idle};
use ferrule_runtime::tensor_core::sync::Mutex;
use ferrule_runtime::tensor_core::{Bytes, HostBuffer};

use crate::memory::{Address, with_slack};

/// The allocator is as good at reusing anything smaller.
const LEAST_BYTES: usize = 32 << 10;

/// The buffers that an executable's next run may write. They are at most as many as its last run took.
pub(crate) struct Spares {
    shelf: Arc<Shelf>,
    /// The size from which outputs come back.
    least: usize,
}

#[derive(Default)]
struct Shelf(Mutex<Stock>);

impl Idle for Shelf {
    fn free(&self) {
        self.0.lock().buffers.clear();
    }
}

#[derive(Default)]
struct Stock {
    buffers: Vec<HostBuffer>,
    most: usize,
}

/// The memory of one output. It holds rubbish at the start.
pub(crate) struct Lent {
    buffer: HostBuffer,
    len: usize,
    shelf: Weak<Shelf>,
}

impl Spares {
    pub(crate) fn new(reuses: bool) -> Self {
        let shelf = Arc::<Shelf>::default();
        limits::offer_idle(Arc::downgrade(&shelf) as _);
        Self { shelf, least: if reuses { LEAST_BYTES } else { usize::MAX } }
    }

    /// Memory for outputs of these sizes. Spares that suit none of them are freed.
    pub(crate) fn take(&self, sizes: &[usize]) -> Result<Vec<Lent>> {
        let most = sizes.iter().filter(|&&len| len >= self.least).count();
        let mut spares = std::mem::replace(&mut *self.shelf.0.lock(), Stock { buffers: Vec::new(), most }).buffers;
        let spare_for = |&len: &usize| {
            let suits =
                |spare: &HostBuffer| len >= self.least && (len..=len.saturating_add(len / 4)).contains(&spare.len());
            spares.iter().position(suits).map(|position| spares.swap_remove(position))
        };
        let mut suiting =
            if most == 0 { Vec::new() } else { sizes.iter().map(spare_for).collect::<Vec<_>>() }.into_iter();
        drop(spares);
        let lend = |&len: &usize| {
            let spare = suiting.next().flatten();
            if len < self.least {
                return Ok(Lent { buffer: HostBuffer::zeroed(len)?, len, shelf: Weak::new() });
            }
            let buffer = spare.map_or_else(|| with_slack(len, HostBuffer::zeroed), Ok)?;
            Ok(Lent { buffer, len, shelf: Arc::downgrade(&self.shelf) })
        };
        sizes.iter().map(lend).collect()
    }
}

impl Lent {
    pub(crate) fn start(&mut self) -> Address {
        Address(self.buffer.as_mut_ptr())
    }

    pub(crate) fn into_tensor(mut self, dtype: DType, shape: &Shape) -> Result<Tensor> {
        if self.shelf.strong_count() == 0 && self.buffer.len() == self.len {
            return Ok(Tensor::from_buffer(dtype, shape, std::mem::take(&mut self.buffer))?);
        }
        Ok(Tensor::from_bytes(dtype, shape, Bytes::from_owner(self))?)
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(shelf) = self.shelf.upgrade() {
            let mut shelf = shelf.0.lock();
            if shelf.buffers.len() < shelf.most {
                shelf.buffers.push(std::mem::take(&mut self.buffer));
            }
        }
    }
}
