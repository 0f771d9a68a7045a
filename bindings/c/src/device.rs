//! Listing and opening devices.

use std::ffi::c_char;
use std::num::NonZeroUsize;
use std::ptr::null_mut;
use std::sync::Arc;

use ferrule_api::Backend;
use ferrule_api::runtime::{self, DeviceKind, Memory};

use crate::handle::Object;
use crate::pointer::{slot, slots, text};
use crate::status::{Status, guard};

/// An open device, with the CPU as the fallback for what it cannot run.
pub struct Device(pub(crate) Vec<Arc<dyn Backend>>);

impl Object for Device {
    const KIND: &str = "device";
}

/// Describes a device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceInfo {
    /// What `ferrule_device_create` takes, such as "cpu" or "vulkan:0".
    pub id: [c_char; 32],
    /// The hardware's name, truncated to fit.
    pub name: [c_char; 128],
    /// Its memory in bytes, or 0 if that is not known.
    pub total_memory: u64,
    /// The bytes that could still be allocated, or 0 if that is not known.
    pub free_memory: u64,
    /// Whether it is a real GPU: neither the CPU nor a software driver.
    pub is_gpu: bool,
    /// Whether it runs 16-bit floats.
    pub has_f16: bool,
    /// Whether it runs 64-bit floats.
    pub has_f64: bool,
}

impl DeviceInfo {
    fn new(device: &runtime::DeviceInfo, memory: Memory) -> Self {
        Self {
            id: to_c_array(&device.id),
            name: to_c_array(&device.name),
            total_memory: memory.total.unwrap_or(0),
            free_memory: memory.free.unwrap_or(0),
            is_gpu: matches!(device.kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu),
            has_f16: device.f16,
            has_f64: device.f64,
        }
    }
}

fn to_c_array<const N: usize>(text: &str) -> [c_char; N] {
    let fitting = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|i| fitting.get(i).map_or(0, |&byte| byte as c_char))
}

/// Describes up to `capacity` devices, the CPU first, and sets `count` to the number of all devices.
/// A missing Vulkan driver is no error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_devices(infos: *mut DeviceInfo, capacity: usize, count: *mut usize) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let count = unsafe { slot(count, 0, "count") }?;
        // SAFETY: the header's rule for pointers.
        let infos = unsafe { slots(infos, capacity, "infos") }?;
        let devices: Vec<_> = ferrule_api::devices().into_iter().flatten().collect();
        for (info, (device, memory)) in infos.iter_mut().zip(&devices) {
            info.write(DeviceInfo::new(device, *memory));
        }
        *count = devices.len();
        Ok(())
    })
}

/// Opens "auto" (the best real GPU, else the CPU), "cpu", "vulkan", "vulkan:N" or "reference". The CPU gets `threads`
/// threads; 0 means one for each physical core.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_device_create(
    name: *const c_char,
    threads: usize,
    device: *mut *mut Device,
) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let device = unsafe { slot(device, null_mut(), "device") }?;
        // SAFETY: the header's rule for pointers.
        let name = unsafe { text(name, "name") }?;
        *device = Device(ferrule_api::backends(name, NonZeroUsize::new(threads))?).into_handle();
        Ok(())
    })
}

/// Describes an open device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_device_describe(device: *const Device, info: *mut DeviceInfo) -> Status {
    guard(|| {
        let backend = &Device::get(device)?.0[0];
        // SAFETY: the header's rule for pointers.
        unsafe { slot(info, DeviceInfo::new(&backend.device(), backend.memory()), "info") }?;
        Ok(())
    })
}

/// Releases a device.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_device_release(device: *mut Device) -> Status {
    Device::release(device)
}
