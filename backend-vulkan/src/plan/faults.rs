//! Indices out of range, which kernels report straight into host memory.

use std::sync::Arc;

use ferrule_runtime::graph::{DType, Origin};
use ferrule_runtime::tensor_core::Layout;

use crate::access::View;
use crate::driver::{Buffer, Device, Location};
use crate::error::Result;

const SLOT_BYTES: usize = 8;

/// A kernel that takes indices.
struct Watched {
    origin: Origin,
    dtype: DType,
    size: usize,
}

/// One slot for each such kernel, which holds zero or an index that it refused.
pub(super) struct Faults {
    slots: Buffer,
    watched: Vec<Watched>,
}

impl Faults {
    pub(super) fn new(device: &Arc<Device>, capacity: usize) -> Result<Self> {
        let mut slots = Buffer::recycled(device, capacity * SLOT_BYTES, Location::Host)?;
        slots.bytes_mut().fill(0);
        Ok(Self { slots, watched: Vec::new() })
    }

    /// The slot for indices of type `dtype` into an axis of `size`.
    pub(super) fn watch(&mut self, origin: &Origin, dtype: DType, size: usize) -> View {
        let region = self.slots.region().part(self.watched.len() * SLOT_BYTES, SLOT_BYTES);
        self.watched.push(Watched { origin: origin.clone(), dtype, size });
        View { region, dtype, layout: Layout::dense(&[1]) }
    }

    pub(super) fn watches_any(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Reports the first fault of the last run, and forgets them all.
    pub(super) fn check(&mut self) -> ferrule_runtime::Result<()> {
        let mut slots = self.slots.bytes().chunks(SLOT_BYTES).zip(&self.watched);
        let Some((slot, watched)) = slots.find(|(slot, _)| slot.iter().any(|&byte| byte != 0)) else { return Ok(()) };
        let index: i64 = match watched.dtype {
            DType::I32 => bytemuck::pod_read_unaligned::<i32>(&slot[..4]).into(),
            _ => bytemuck::pod_read_unaligned(slot),
        };
        self.slots.bytes_mut().fill(0);
        let message = format!("index {index} is out of range for a size of {}", watched.size);
        Err(ferrule_runtime::Error::invalid(&watched.origin, message))
    }
}
