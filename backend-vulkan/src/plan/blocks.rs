//! The memory of a plan's arena.
//!
//! A driver limits the size of one allocation, often to 2 or 4 GiB. So the arena's offsets are divided into *blocks* of that
//! size, each with a buffer of its own. Nothing lies in two blocks, and most arenas have only one.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::{Buffer, Location, Region};
use crate::error::Result;
use crate::executable::CompiledGraph;

pub(super) struct Arena {
    block_bytes: usize,
    buffers: Vec<Arc<Buffer>>,
}

impl Arena {
    /// An arena whose blocks have at least these `lens`. The plans of a lane share the first.
    pub(super) fn new(compiled: &CompiledGraph, lens: &[usize]) -> Result<Self> {
        let device = &compiled.context.device;
        Buffer::check_total(device, lens.iter().copied().fold(0, usize::saturating_add))?;
        let mut buffers = vec![compiled.lane.arena(device, lens[0])?];
        for &len in &lens[1..] {
            buffers.push(Arc::new(Buffer::new(device, len, Location::Device)?));
        }
        Ok(Self { block_bytes: Buffer::max_len(device), buffers })
    }

    pub(super) fn holds(&self, lens: &[usize]) -> bool {
        lens.len() <= self.buffers.len() && lens.iter().zip(&self.buffers).all(|(&len, buffer)| len <= buffer.len())
    }

    pub(super) fn is_outgrown(&self, compiled: &CompiledGraph) -> bool {
        compiled.lane.has_outgrown(&self.buffers[0])
    }

    /// The memory that it takes.
    pub(super) fn capacity(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.capacity()).sum()
    }

    pub(super) fn region(&self, range: Range<usize>) -> Region {
        if range.is_empty() {
            return self.buffers[0].region().part(0, 0);
        }
        self.buffers[range.start / self.block_bytes].region().part(range.start % self.block_bytes, range.len())
    }
}

/// Lengthens the `lens` of the blocks so that they hold `range`, which starts a block if it is larger than one.
pub(super) fn cover(lens: &mut Vec<usize>, range: &Range<usize>, block_bytes: usize) {
    if range.is_empty() {
        return;
    }
    let block = range.start / block_bytes;
    lens.resize(lens.len().max(block + 1), 0);
    lens[block] = lens[block].max(range.end - block * block_bytes);
}
