//! A partition as the kernel of a fused node.

use std::ffi::c_void;
use std::ptr;

use ort_sys::{OrtKernelContext, OrtStatusPtr};

use super::status_of;
use crate::ort::{API_VERSION, KernelContext, abi};
use crate::partition::Partition;

#[repr(C)]
pub(super) struct Kernel {
    table: abi::Kernel,
    partition: Partition,
}

impl Kernel {
    pub(super) fn new(partition: Partition) -> Self {
        Self { table: abi::Kernel { version: API_VERSION, create_state, compute, release_state }, partition }
    }
}

/// By now ONNX Runtime has freed its own copy of the weights.
unsafe extern "system" fn create_state(
    this: *mut abi::Kernel,
    _: *mut c_void,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    status_of(|| {
        // SAFETY: `this` is our kernel, and there is room for a pointer.
        let kernel = unsafe {
            *state = ptr::null_mut();
            &*this.cast::<Kernel>()
        };
        return_freed_memory();
        kernel.partition.compile()
    })
}

/// glibc keeps what ONNX Runtime has freed, and packed weights are too large to fit the gaps.
fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

unsafe extern "system" fn compute(this: *mut abi::Kernel, _: *mut c_void, run: *mut OrtKernelContext) -> OrtStatusPtr {
    // SAFETY: `this` is our kernel, and the context is this call's own.
    status_of(|| unsafe { (*this.cast::<Kernel>()).partition.run(KernelContext(&mut *run)) })
}

extern "system" fn release_state(_: *mut abi::Kernel, _: *mut c_void) {}
