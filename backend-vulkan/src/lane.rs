//! Lanes: series of plans that run one after another on one queue.

use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use crate::driver::{Buffer, Device, Location};
use crate::error::Result;

/// A smaller arena comes from the buffer pool, and has some spare capacity.
const MIN_UNPOOLED_ARENA_BYTES: usize = 256 << 10;

/// The default is that of plans which each have an arena of their own.
#[derive(Clone, Default)]
pub(crate) struct Lane {
    pub(crate) queue: usize,
    /// The largest arena of its plans, which later ones share if it is large enough. A run holds the lock while it submits, so
    /// that no other comes between its submissions.
    arena: Option<Arc<Mutex<Weak<Buffer>>>>,
}

impl Lane {
    pub(crate) fn new(device: &Device, number: usize) -> Self {
        Self { queue: device.queue_of_lane(number), arena: Some(Arc::default()) }
    }

    /// Memory for the intermediate values of a plan, of at least so many bytes.
    pub(crate) fn arena(&self, device: &Arc<Device>, bytes: usize) -> Result<Arc<Buffer>> {
        let mut shared = self.lock();
        if let Some(arena) = shared.as_ref().and_then(|arena| arena.upgrade()).filter(|arena| arena.len() >= bytes) {
            return Ok(arena);
        }
        let allocate = if bytes < MIN_UNPOOLED_ARENA_BYTES { Buffer::pooled } else { Buffer::new };
        let arena = Arc::new(allocate(device, bytes, Location::Device)?);
        if let Some(shared) = &mut shared {
            **shared = Arc::downgrade(&arena);
        }
        Ok(arena)
    }

    /// Whether its plans share memory. They are those of a [`BackendList`](ferrule_runtime::BackendList), so a run overwrites no
    /// state but the slots of a cache.
    pub(crate) fn is_shared(&self) -> bool {
        self.arena.is_some()
    }

    /// Whether a larger arena has taken the place of this one.
    pub(crate) fn has_outgrown(&self, arena: &Arc<Buffer>) -> bool {
        self.lock().is_some_and(|largest| largest.strong_count() > 0 && largest.as_ptr() != Arc::as_ptr(arena))
    }

    /// Keeps the lane's other plans from submitting.
    pub(crate) fn lock(&self) -> Option<MutexGuard<'_, Weak<Buffer>>> {
        self.arena.as_ref().map(|arena| arena.lock())
    }
}
