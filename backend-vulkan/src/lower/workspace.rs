//! Memory that lives only from one launch of a task to the next.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use crate::access::{View, check_size};
use crate::driver::{Buffer, Device, Location};
use crate::error::Result;

/// So many of the latest buffers are not handed out again. One task needs at most this many at once, and independent
/// tasks that follow each other can then run side by side.
const RESERVED: usize = 3;

pub(crate) struct Workspace {
    device: Arc<Device>,
    /// The least recently used comes first.
    buffers: VecDeque<Buffer>,
}

impl Workspace {
    pub(crate) fn new(device: Arc<Device>) -> Self {
        Self { device, buffers: VecDeque::new() }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.buffers.iter().map(Buffer::len).sum()
    }

    /// A dense tensor with arbitrary contents.
    pub(super) fn take(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let elements = shape.iter().product();
        check_size(elements)?;
        let bytes = dtype.bytes() * elements;
        let free = self.buffers.len().saturating_sub(RESERVED);
        let reused = self.buffers.iter().take(free).position(|buffer| buffer.len() >= bytes);
        let buffer = match reused.and_then(|place| self.buffers.remove(place)) {
            Some(buffer) => buffer,
            None => Buffer::recycled(&self.device, bytes, Location::Device)?,
        };
        let view = View { region: buffer.region(), dtype, layout: Layout::dense(shape) };
        self.buffers.push_back(buffer);
        Ok(view)
    }
}
