//! Host memory that several devices import, through `VK_EXT_external_memory_host`.
//!
//! It is the one portable way between two physical GPUs. A file descriptor for device memory works only within one of them.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk;

use super::Device;
use crate::error::{Error, Result};

/// Of the memory's start and of its size. No driver asks for more.
pub(super) const SHARED_ALIGNMENT: usize = 64 << 10;

pub(super) const HANDLE_TYPE: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// Only devices read and write it.
pub(crate) struct SharedMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the host never touches the bytes, and only hands their address to drivers.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// At least `len` bytes.
    pub(crate) fn new(len: usize) -> Result<Arc<Self>> {
        let out_of_memory = || Error::OutOfMemory { bytes: len as u64 };
        let layout = Layout::from_size_align(len.max(1), SHARED_ALIGNMENT).map_err(|_| out_of_memory())?.pad_to_align();
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(out_of_memory)?;
        Ok(Arc::new(Self { start, layout }))
    }

    pub(crate) fn len(&self) -> usize {
        self.layout.size()
    }

    /// Makes it memory of `device`, for a buffer with these needs. The result must be freed before this is dropped.
    pub(super) fn import(&self, device: &Device, needs: vk::MemoryRequirements) -> Result<vk::DeviceMemory> {
        let instance = &device.adapter.instance.raw;
        let extension = ash::ext::external_memory_host::Device::new(instance, &device.raw);
        let pointer = self.start.as_ptr().cast();
        let mut properties = vk::MemoryHostPointerPropertiesEXT::default();
        // SAFETY: the device has the extension, and the pointer is aligned as it demands.
        let memory = unsafe {
            (extension.fp().get_memory_host_pointer_properties_ext)(
                device.raw.handle(),
                HANDLE_TYPE,
                pointer,
                &mut properties,
            )
            .result()?;
            instance.get_physical_device_memory_properties(device.adapter.raw)
        };
        let allowed = properties.memory_type_bits & needs.memory_type_bits;
        let suits = |&(index, kind): &(u32, &vk::MemoryType)| {
            allowed & (1 << index) != 0 && kind.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
        };
        let kind = (0..).zip(memory.memory_types_as_slice()).find(suits).filter(|_| needs.size <= self.len() as u64);
        let (index, _) = kind.ok_or_else(|| Error::Driver("it has no coherent memory that it can import".into()))?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HANDLE_TYPE).host_pointer(pointer);
        let info = vk::MemoryAllocateInfo::default().allocation_size(self.len() as u64).memory_type_index(index);
        // SAFETY: the memory has that size and alignment, and its type is one that the driver has named.
        Ok(unsafe { device.raw.allocate_memory(&info.push_next(&mut import), None) }?)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and every buffer that imports it has held an `Arc` of it.
        unsafe { dealloc(self.start.as_ptr(), self.layout) };
    }
}
