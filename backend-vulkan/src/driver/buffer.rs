//! Buffers that kernels reach by their device address, and the pool through which small ones are reused.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ash::vk;
use ferrule_runtime::tensor_core::limits::{self, Charge};
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use gpu_allocator::{AllocationError, MemoryLocation};
use parking_lot::Mutex;

use super::shared_memory::HANDLE_TYPE;
use super::{Device, Event, SharedMemory};
use crate::error::{Error, Result};

/// A multiple of every vector's size and of every device's cache line.
const ALIGNMENT: u64 = 256;

/// The limits of the buffer pool: the size of one buffer, their number, and their total size.
const MAX_POOLED_BUFFER_BYTES: usize = 4 << 20;
const MAX_POOLED_BUFFERS: usize = 256;
const MAX_POOL_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    /// Fast for kernels, and out of the host's reach.
    Device,
    /// Cached host memory that the device can copy to and from.
    Host,
    /// The device's memory, which the host writes to but is slow to read. It needs `mapping` or `unified_memory`.
    Mapped,
}

/// A range of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

/// No real address lies between this and its double, since the top bits of an address are all equal.
const PLACEHOLDER_BASE: u64 = 1 << 62;
const PLACEHOLDER_SPACING: u64 = 1 << 40;

impl Region {
    /// A region without an address yet: a slot while a step is lowered, and later an input or an output until a run
    /// binds it.
    pub(crate) fn placeholder(index: usize, len: usize) -> Self {
        Self { address: PLACEHOLDER_BASE + index as u64 * PLACEHOLDER_SPACING, len }
    }

    /// The index of the placeholder, if it is one.
    pub(crate) fn placeholder_index(self) -> Option<usize> {
        let is_placeholder = (PLACEHOLDER_BASE..2 * PLACEHOLDER_BASE).contains(&self.address);
        is_placeholder.then(|| ((self.address - PLACEHOLDER_BASE) / PLACEHOLDER_SPACING) as usize)
    }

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
    block: RawBuffer,
    len: usize,
    charge: Charge,
    /// The end of the last run that wrote it and was not waited for.
    written_by: Mutex<Option<Event>>,
}

/// A Vulkan buffer with its memory.
#[derive(Default)]
struct RawBuffer {
    raw: vk::Buffer,
    allocation: Allocation,
    /// In place of an allocation.
    import: Option<(vk::DeviceMemory, Arc<SharedMemory>)>,
    address: u64,
    /// Its location and capacity, if it returns to the pool.
    class: Option<(Location, usize)>,
}

/// Idle buffers, the most recently used last. A decoder asks for dozens in every call.
#[derive(Default)]
pub(super) struct BufferPool {
    blocks: VecDeque<RawBuffer>,
    bytes: usize,
}

impl BufferPool {
    fn take(&mut self, position: usize) -> Option<RawBuffer> {
        let block = self.blocks.remove(position)?;
        self.bytes -= block.allocation.size() as usize;
        Some(block)
    }
}

impl Device {
    pub(super) fn clear_buffer_pool(&self) {
        for block in std::mem::take(&mut *self.buffer_pool.lock()).blocks {
            self.free(block);
        }
    }

    fn free(&self, block: RawBuffer) {
        // SAFETY: submissions end before `Fence::run` returns, so the device is not using it.
        unsafe { self.raw.destroy_buffer(block.raw, None) };
        if let Some((memory, _)) = &block.import {
            // SAFETY: only that buffer was bound to it.
            unsafe { self.raw.free_memory(*memory, None) };
        }
        // Freeing fails only for an allocation of another allocator.
        let _ = self.allocator.lock().free(block.allocation);
    }

    fn count(&self, block: &RawBuffer) {
        let size = block.allocation.size();
        self.peak.fetch_max(self.used.fetch_add(size, Relaxed) + size, Relaxed);
    }
}

impl Buffer {
    /// The size of the largest buffer that there can be.
    pub(crate) fn max_len(device: &Device) -> usize {
        let adapter = &device.adapter;
        let bytes = adapter.limits.allocation_bytes.min(adapter.heap_bytes).min(isize::MAX as u64);
        (bytes / ALIGNMENT * ALIGNMENT) as usize
    }

    /// Fails if no buffer can be so large.
    pub(crate) fn check_len(device: &Device, len: usize) -> Result<()> {
        if len <= Self::max_len(device) { Ok(()) } else { Err(Error::OutOfMemory { bytes: len as u64 }) }
    }

    /// Fails if all of the device's memory is less than this.
    pub(crate) fn check_total(device: &Device, len: usize) -> Result<()> {
        let bytes = len as u64;
        if bytes <= device.adapter.heap_bytes { Ok(()) } else { Err(Error::OutOfMemory { bytes }) }
    }

    pub(crate) fn new(device: &Arc<Device>, len: usize, location: Location) -> Result<Self> {
        Self::check_len(device, len)?;
        let charge = Charge::new(len)?;
        let mut buffer = Self::allocate(device, len, location).or_else(|_| {
            limits::free_idle();
            device.clear_buffer_pool();
            match Self::allocate(device, len, location) {
                // Mapped memory comes from the host's heap once the local one is full, and here that is as fast.
                Err(Error::OutOfMemory { .. }) if device.adapter.features.unified_memory => {
                    Self::allocate(device, len, if location == Location::Device { Location::Mapped } else { location })
                }
                outcome => outcome,
            }
        })?;
        buffer.charge = charge;
        Ok(buffer)
    }

    /// A buffer for short use. A small one comes from the pool, with its capacity rounded up so that it can be reused.
    pub(crate) fn pooled(device: &Arc<Device>, len: usize, location: Location) -> Result<Self> {
        if len > MAX_POOLED_BUFFER_BYTES.min(Self::max_len(device) / 2) {
            return Self::new(device, len, location);
        }
        let min_granularity = if len > 4 << 10 { 32 << 10 } else { 4 << 10 };
        let capacity = len.max(1).next_multiple_of((len.next_power_of_two() / 8).max(min_granularity));
        Self::from_pool(device, len, capacity, location)
    }

    /// A buffer of a size that is asked for again and again. Even a large one comes from the pool.
    pub(crate) fn recycled(device: &Arc<Device>, len: usize, location: Location) -> Result<Self> {
        if (MAX_POOLED_BUFFER_BYTES + 1..=MAX_POOL_BYTES / 4).contains(&len) {
            Self::from_pool(device, len, len, location)
        } else {
            Self::pooled(device, len, location)
        }
    }

    fn from_pool(device: &Arc<Device>, len: usize, capacity: usize, location: Location) -> Result<Self> {
        let charge = Charge::new(capacity)?;
        let class = Some((location, capacity));
        let mut pool = device.buffer_pool.lock();
        let reused = pool.blocks.iter().rposition(|block| block.class == class).and_then(|at| pool.take(at));
        drop(pool);
        let mut buffer = match reused {
            Some(block) => {
                device.count(&block);
                Self::of(device, block, len, charge)
            }
            None => {
                drop(charge);
                Self::new(device, capacity, location)?
            }
        };
        buffer.len = len;
        buffer.block.class = class;
        Ok(buffer)
    }

    fn allocate(device: &Arc<Device>, len: usize, location: Location) -> Result<Self> {
        use vk::BufferUsageFlags as Usage;
        let bytes = len as u64;
        if location != Location::Host
            && device.adapter.memory_limit.is_some_and(|limit| device.usage().0 + bytes > limit)
        {
            return Err(Error::OutOfMemory { bytes });
        }
        let usage = Usage::STORAGE_BUFFER | Usage::UNIFORM_BUFFER | Usage::SHADER_DEVICE_ADDRESS;
        let info = vk::BufferCreateInfo::default()
            .size(bytes.max(1).next_multiple_of(ALIGNMENT))
            .usage(usage | Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        // SAFETY: the size is not zero, and `drop` destroys the buffer.
        let raw = unsafe { device.raw.create_buffer(&info, None) }?;
        let mut buffer = Self::of(device, RawBuffer { raw, ..RawBuffer::default() }, len, Charge::default());
        buffer.bind(location)?;
        Ok(buffer)
    }

    /// A buffer that lies in `memory`, and serves only for copies. It needs the feature `host_import`.
    pub(crate) fn importing(device: &Arc<Device>, memory: &Arc<SharedMemory>) -> Result<Self> {
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HANDLE_TYPE);
        let info = vk::BufferCreateInfo::default().size(memory.len() as u64).usage(usage).push_next(&mut external);
        // SAFETY: the size is not zero, and `drop` destroys the buffer.
        let raw = unsafe { device.raw.create_buffer(&info, None) }?;
        let mut buffer = Self::of(device, RawBuffer { raw, ..RawBuffer::default() }, memory.len(), Charge::default());
        // SAFETY: the buffer belongs to this device.
        let imported = memory.import(device, unsafe { device.raw.get_buffer_memory_requirements(raw) })?;
        buffer.block.import = Some((imported, memory.clone()));
        // SAFETY: the memory meets the buffer's requirements and is freed only with it.
        unsafe { device.raw.bind_buffer_memory(raw, imported, 0) }?;
        Ok(buffer)
    }

    fn of(device: &Arc<Device>, block: RawBuffer, len: usize, charge: Charge) -> Self {
        Self { device: device.clone(), block, len, charge, written_by: Mutex::default() }
    }

    fn bind(&mut self, location: Location) -> Result<()> {
        let api = &self.device.raw;
        let block = &mut self.block;
        // SAFETY: the buffer belongs to this device.
        let needs = unsafe { api.get_buffer_memory_requirements(block.raw) };
        let request = AllocationCreateDesc {
            name: "",
            requirements: needs.alignment(needs.alignment.max(ALIGNMENT)),
            location: match location {
                Location::Device => MemoryLocation::GpuOnly,
                Location::Mapped => MemoryLocation::CpuToGpu,
                Location::Host => MemoryLocation::GpuToCpu,
            },
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        };
        block.allocation = self.device.allocator.lock().allocate(&request).map_err(|e| match e {
            // The allocator calls it internal if the host's memory, or the number of allocations, runs out.
            AllocationError::OutOfMemory | AllocationError::FailedToMap(_) | AllocationError::Internal(_) => {
                Error::OutOfMemory { bytes: needs.size }
            }
            _ => Error::Driver(e.to_string()),
        })?;
        self.device.count(block);
        let info = vk::BufferDeviceAddressInfo::default().buffer(block.raw);
        // SAFETY: the allocation meets the buffer's requirements and is freed only with it.
        unsafe {
            api.bind_buffer_memory(block.raw, block.allocation.memory(), block.allocation.offset())?;
            block.address = api.get_buffer_device_address(&info);
        }
        Ok(())
    }

    pub(super) fn raw(&self) -> vk::Buffer {
        self.block.raw
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The memory that it takes.
    pub(crate) fn capacity(&self) -> usize {
        self.block.allocation.size() as usize
    }

    pub(crate) fn region(&self) -> Region {
        Region { address: self.block.address, len: self.len }
    }

    pub(super) fn written_by(&self) -> Option<Event> {
        *self.written_by.lock()
    }

    pub(crate) fn set_written_by(&self, event: Event) {
        *self.written_by.lock() = Some(event);
    }

    pub(crate) fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    /// The contents of a buffer in [`Location::Host`].
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.block.allocation.mapped_slice().expect("host buffers are mapped")[..self.len]
    }

    /// The contents of a buffer that is not in [`Location::Device`].
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.block.allocation.mapped_slice_mut().expect("host buffers are mapped")[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let device = &self.device;
        let block = std::mem::take(&mut self.block);
        device.used.fetch_sub(block.allocation.size(), Relaxed);
        if block.class.is_none() {
            return device.free(block);
        }
        let mut pool = device.buffer_pool.lock();
        pool.bytes += block.allocation.size() as usize;
        pool.blocks.push_back(block);
        while pool.blocks.len() > MAX_POOLED_BUFFERS || pool.bytes > MAX_POOL_BYTES {
            if let Some(oldest) = pool.take(0) {
                device.free(oldest);
            }
        }
    }
}
