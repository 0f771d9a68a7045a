//! Copies to, from and within [our GPU memory](crate::memory).

use std::ffi::c_void;
use std::ptr;

use ort_sys::{OrtMemoryInfoDeviceType, OrtStatusPtr, OrtValue};

use super::status_of;
use crate::memory::{self, Gpu, VENDOR_ID};
use crate::ort::abi::{self, MemoryDevice};
use crate::ort::{API_VERSION, Value, ValueMut, ep_api, slice};

/// It has no state, so all sessions share it.
static TRANSFER: abi::Transfer = abi::Transfer { version: API_VERSION, release, can_copy, copy };

pub(super) unsafe extern "system" fn create(_: *mut abi::Factory, transfer: *mut *mut abi::Transfer) -> OrtStatusPtr {
    // SAFETY: there is room for a pointer, and ONNX Runtime only reads the table.
    unsafe { *transfer = ptr::from_ref(&TRANSFER).cast_mut() };
    OrtStatusPtr::default()
}

extern "system" fn release(_: *mut abi::Transfer) {}

fn is_host(device: &MemoryDevice) -> bool {
    // SAFETY: the device is alive.
    unsafe { (ep_api().device_type)(device) == OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU as i32 }
}

fn our_gpu(device: &MemoryDevice) -> Option<Gpu> {
    // SAFETY: the device is alive.
    unsafe { ((ep_api().vendor_id)(device) == VENDOR_ID).then(|| Gpu((ep_api().device_id)(device))) }
}

unsafe extern "system" fn can_copy(
    _: *const abi::Transfer,
    from: *const MemoryDevice,
    to: *const MemoryDevice,
) -> bool {
    // SAFETY: both are alive.
    let devices = unsafe { [&*from, &*to] };
    devices.iter().any(|device| our_gpu(device).is_some())
        && devices.iter().all(|device| our_gpu(device).is_some() || is_host(device))
}

unsafe extern "system" fn copy(
    _: *mut abi::Transfer,
    sources: *const *const OrtValue,
    targets: *const *mut OrtValue,
    _: *mut c_void,
    count: usize,
) -> OrtStatusPtr {
    status_of(|| {
        // SAFETY: there are `count` pairs of values, on devices that `can_copy` has accepted.
        unsafe {
            for (&source, &target) in slice(sources, count).iter().zip(slice(targets, count)) {
                let from = our_gpu(&*(ep_api().memory_device_of_value)(source));
                let to = our_gpu(&*(ep_api().memory_device_of_value)(target));
                memory::copy(&Value::new(source)?, from, &mut ValueMut::new(target)?, to)?;
            }
        }
        Ok(())
    })
}
