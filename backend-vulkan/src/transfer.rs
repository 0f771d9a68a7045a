//! Copies outside of a plan: between host and device, as for weights, and within the device.

#![allow(unsafe_code, reason = "submits commands")]

use std::sync::Arc;

use crate::driver::{Buffer, Commands, Device, Fence, Location};
use crate::error::Result;

/// The most host memory that a transfer pins, whatever its size.
const MAX_STAGING_BYTES: usize = 8 << 20;

/// A staging buffer, and the means to copy through it.
pub(crate) struct Transfer {
    device: Arc<Device>,
    staging: Buffer,
    commands: Commands,
    fence: Fence,
}

impl Transfer {
    /// A transfer for uploads of any size.
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self> {
        Self::sized(device, if device.adapter.features.unified_memory { 0 } else { MAX_STAGING_BYTES })
    }

    /// A transfer for about this many bytes, which is cheaper to make.
    pub(crate) fn sized(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        let len = bytes.clamp(1, MAX_STAGING_BYTES).min(Buffer::max_len(device));
        let staging = Buffer::new(device, len, Location::Host)?;
        Ok(Self { device: device.clone(), staging, commands: Commands::new(device)?, fence: Fence::new(device)? })
    }

    pub(crate) fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        if self.device.adapter.features.unified_memory {
            let mut shared = Buffer::new(&self.device, bytes.len(), Location::Mapped)?;
            shared.bytes_mut().copy_from_slice(bytes);
            return Ok(shared);
        }
        let buffer = Buffer::new(&self.device, bytes.len(), Location::Device)?;
        for (i, chunk) in bytes.chunks(self.staging.len()).enumerate() {
            self.staging.bytes_mut()[..chunk.len()].copy_from_slice(chunk);
            self.commands.record(|recorder| {
                recorder.full_barrier();
                recorder.copy((&self.staging, 0), (&buffer, i * self.staging.len()), chunk.len());
            })?;
            // SAFETY: the commands name only two buffers, which are alive.
            unsafe { self.fence.run([&self.commands]) }?;
        }
        Ok(buffer)
    }

    /// Fills `bytes` from the start of `buffer`.
    pub(crate) fn download(&mut self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()> {
        self.fence.after_writes_to(buffer);
        for (i, chunk) in bytes.chunks_mut(self.staging.len()).enumerate() {
            self.commands.record(|recorder| {
                recorder.full_barrier();
                recorder.copy((buffer, i * self.staging.len()), (&self.staging, 0), chunk.len());
                recorder.host_barrier();
            })?;
            // SAFETY: the commands name only two buffers, which are alive, and `&mut self` excludes readers of staging.
            unsafe { self.fence.run([&self.commands]) }?;
            chunk.copy_from_slice(&self.staging.bytes()[..chunk.len()]);
        }
        Ok(())
    }
}

/// A new buffer with the `len` bytes from each of the `starts` in `from`. The runs are `stride` apart there, with zeros between.
pub(crate) fn copy_runs(
    device: &Arc<Device>,
    from: &Buffer,
    starts: &[usize],
    len: usize,
    stride: usize,
) -> Result<Buffer> {
    let to = Buffer::pooled(device, starts.len().saturating_mul(stride), Location::Device)?;
    let mut commands = Commands::new(device)?;
    commands.record(|recorder| {
        recorder.full_barrier();
        if stride > len {
            recorder.clear(&to);
            recorder.full_barrier();
        }
        for (number, &start) in starts.iter().enumerate() {
            recorder.copy((from, start), (&to, number * stride), len);
        }
    })?;
    let mut fence = Fence::new(device)?;
    fence.after_writes_to(from);
    // SAFETY: the commands name only two buffers, which are alive.
    unsafe { fence.run([&commands]) }?;
    Ok(to)
}
