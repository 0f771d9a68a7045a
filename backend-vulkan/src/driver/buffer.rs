//! Memory that kernels reach by its address.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ash::vk;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use gpu_allocator::{AllocationError, MemoryLocation};

use super::Device;
use crate::error::{Error, Result};

/// A multiple of every vector's size and of every device's cache line.
const ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    /// Fast for kernels, and out of the host's reach.
    Device,
    /// Cached host memory that the device can copy to and from.
    Host,
}

/// A range of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Region {
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { address: self.address + offset as u64, len }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address < other.address + other.len as u64 && other.address < self.address + self.len as u64
    }
}

pub(crate) struct Buffer {
    device: Arc<Device>,
    pub(super) raw: vk::Buffer,
    allocation: Allocation,
    address: u64,
    len: usize,
}

impl Buffer {
    pub(crate) fn new(device: &Arc<Device>, len: usize, location: Location) -> Result<Self> {
        use vk::BufferUsageFlags as Usage;
        let bytes = len as u64;
        if bytes > device.adapter.limits.allocation_bytes.min(device.adapter.heap_bytes) {
            return Err(Error::OutOfMemory { bytes });
        }
        let usage = Usage::STORAGE_BUFFER | Usage::UNIFORM_BUFFER | Usage::SHADER_DEVICE_ADDRESS;
        let info = vk::BufferCreateInfo::default()
            .size(bytes.max(1).next_multiple_of(ALIGNMENT))
            .usage(usage | Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        // SAFETY: the size is not zero, and `drop` destroys the buffer.
        let raw = unsafe { device.raw.create_buffer(&info, None) }.map_err(|code| match code {
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => Error::OutOfMemory { bytes },
            _ => code.into(),
        })?;
        let allocation = Allocation::default();
        let mut buffer = Self { device: device.clone(), raw, allocation, address: 0, len };
        buffer.bind(location)?;
        Ok(buffer)
    }

    fn bind(&mut self, location: Location) -> Result<()> {
        let api = &self.device.raw;
        // SAFETY: the buffer belongs to this device.
        let needs = unsafe { api.get_buffer_memory_requirements(self.raw) };
        let request = AllocationCreateDesc {
            name: "",
            requirements: needs.alignment(needs.alignment.max(ALIGNMENT)),
            location: match location {
                Location::Device => MemoryLocation::GpuOnly,
                Location::Host => MemoryLocation::GpuToCpu,
            },
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        };
        self.allocation = self.device.allocator.lock().allocate(&request).map_err(|e| match e {
            AllocationError::OutOfMemory => Error::OutOfMemory { bytes: needs.size },
            _ => Error::Driver(e.to_string()),
        })?;
        let size = self.allocation.size();
        self.device.peak.fetch_max(self.device.used.fetch_add(size, Relaxed) + size, Relaxed);
        let info = vk::BufferDeviceAddressInfo::default().buffer(self.raw);
        // SAFETY: the allocation meets the buffer's requirements and is freed only with it.
        unsafe {
            api.bind_buffer_memory(self.raw, self.allocation.memory(), self.allocation.offset())?;
            self.address = api.get_buffer_device_address(&info);
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn region(&self) -> Region {
        Region { address: self.address, len: self.len }
    }

    pub(crate) fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    /// The contents of a buffer in [`Location::Host`].
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.allocation.mapped_slice().expect("host buffers are mapped")[..self.len]
    }

    /// The contents of a buffer in [`Location::Host`].
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.allocation.mapped_slice_mut().expect("host buffers are mapped")[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: submissions end before `Fence::run` returns, so the device is not using it.
        unsafe { self.device.raw.destroy_buffer(self.raw, None) };
        self.device.used.fetch_sub(self.allocation.size(), Relaxed);
        // Freeing fails only for an allocation of another allocator.
        let _ = self.device.allocator.lock().free(std::mem::take(&mut self.allocation));
    }
}
