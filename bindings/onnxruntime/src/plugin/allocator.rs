//! The allocator of [our GPU memory](crate::memory).

use std::ffi::c_void;
use std::ptr;

use ort_sys::{OrtAllocator, OrtKeyValuePairs, OrtMemoryInfo, OrtStatusPtr};

use super::{hand_over, release, status_of, without_status};
use crate::memory;
use crate::ort::{API_VERSION, abi};

#[repr(C)]
struct Allocator {
    table: OrtAllocator,
    /// The factory owns it.
    memory: *const OrtMemoryInfo,
}

pub(super) unsafe extern "system" fn create(
    _: *mut abi::Factory,
    memory: *const OrtMemoryInfo,
    _: *const OrtKeyValuePairs,
    allocator: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    status_of(|| {
        // SAFETY: every function of the table is optional, and so may be zero.
        let empty = unsafe { OrtAllocator::default() };
        let table =
            OrtAllocator { version: API_VERSION, Alloc: Some(allocate), Free: Some(free), Info: Some(info), ..empty };
        // Null stands for host memory and for ONNX Runtime's own allocator.
        let own = if memory.is_null() { ptr::null_mut() } else { hand_over(Allocator { table, memory }) };
        // SAFETY: there is room for a pointer.
        unsafe { *allocator = own };
        Ok(())
    })
}

pub(super) unsafe extern "system" fn destroy(_: *mut abi::Factory, allocator: *mut OrtAllocator) {
    // SAFETY: it comes from `create`.
    unsafe { release(allocator.cast::<Allocator>()) };
}

extern "system" fn allocate(_: *mut OrtAllocator, len: usize) -> *mut c_void {
    without_status(|| memory::allocate(len).cast()).unwrap_or(ptr::null_mut())
}

unsafe extern "system" fn free(_: *mut OrtAllocator, start: *mut c_void) {
    // SAFETY: it is null or comes from `allocate`, and is not used again.
    without_status(|| unsafe { memory::free(start.cast()) });
}

unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: it comes from `create`.
    unsafe { (*this.cast::<Allocator>()).memory }
}
