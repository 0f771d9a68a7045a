//! The tables of functions that a plugin and ONNX Runtime give each other, which `ort-sys` lacks. Their layout is that
//! of `onnxruntime_ep_c_api.h` in release 1.24. Later releases only append, and read no more than our version has.

use std::ffi::{c_char, c_void};

use ort_sys::{
    OrtAllocator, OrtEpDevice, OrtGraph, OrtHardwareDevice, OrtHardwareDeviceType, OrtKernelContext, OrtKeyValuePairs,
    OrtLogger, OrtMemoryInfo, OrtNode, OrtRunOptions, OrtSessionOptions, OrtStatusPtr, OrtValue,
};

/// An entry that we neither call nor offer.
type Unused = Option<unsafe extern "system" fn()>;

/// `OrtEpGraphSupportInfo`.
#[repr(C)]
pub(crate) struct SupportInfo([u8; 0]);

/// `OrtMemoryDevice`.
#[repr(C)]
pub(crate) struct MemoryDevice([u8; 0]);

/// `OrtNodeFusionOptions`.
#[repr(C)]
pub(crate) struct FusionOptions {
    pub(crate) version: u32,
    pub(crate) drop_constant_initializers: bool,
}

/// The start of `OrtEpApi`.
#[repr(C)]
pub(crate) struct EpApi {
    pub(crate) create_ep_device: unsafe extern "system" fn(
        factory: *mut Factory,
        hardware: *const OrtHardwareDevice,
        metadata: *const OrtKeyValuePairs,
        options: *const OrtKeyValuePairs,
        device: *mut *mut OrtEpDevice,
    ) -> OrtStatusPtr,
    _release_ep_device: Unused,
    pub(crate) add_nodes_to_fuse:
        unsafe extern "system" fn(*mut SupportInfo, *const *const OrtNode, usize, *const FusionOptions) -> OrtStatusPtr,
    _add_single_node_and_node_name: [Unused; 2],
    pub(crate) add_allocator_info: unsafe extern "system" fn(*mut OrtEpDevice, *const OrtMemoryInfo) -> OrtStatusPtr,
    _memory_device_of_info: Unused,
    pub(crate) memory_device_of_value: unsafe extern "system" fn(*const OrtValue) -> *const MemoryDevice,
    _memory_devices_are_equal: Unused,
    pub(crate) device_type: unsafe extern "system" fn(*const MemoryDevice) -> i32,
    _memory_type: Unused,
    pub(crate) vendor_id: unsafe extern "system" fn(*const MemoryDevice) -> u32,
    pub(crate) device_id: unsafe extern "system" fn(*const MemoryDevice) -> u32,
    _streams: [Unused; 3],
    pub(crate) create_hardware_device: unsafe extern "system" fn(
        kind: OrtHardwareDeviceType,
        vendor_id: u32,
        device_id: u32,
        vendor_name: *const c_char,
        metadata: *const OrtKeyValuePairs,
        device: *mut *mut OrtHardwareDevice,
    ) -> OrtStatusPtr,
    pub(crate) release_hardware_device: unsafe extern "system" fn(*mut OrtHardwareDevice),
}

/// `OrtEpFactory`.
#[repr(C)]
pub(crate) struct Factory {
    pub(crate) version: u32,
    pub(crate) name: extern "system" fn(*const Self) -> *const c_char,
    pub(crate) vendor: extern "system" fn(*const Self) -> *const c_char,
    pub(crate) supported_devices: unsafe extern "system" fn(
        this: *mut Self,
        hardware: *const *const OrtHardwareDevice,
        hardware_count: usize,
        devices: *mut *mut OrtEpDevice,
        capacity: usize,
        count: *mut usize,
    ) -> OrtStatusPtr,
    pub(crate) create_provider: unsafe extern "system" fn(
        this: *mut Self,
        hardware: *const *const OrtHardwareDevice,
        metadata: *const *const OrtKeyValuePairs,
        count: usize,
        options: *const OrtSessionOptions,
        logger: *const OrtLogger,
        provider: *mut *mut Provider,
    ) -> OrtStatusPtr,
    pub(crate) release_provider: unsafe extern "system" fn(*mut Self, *mut Provider),
    pub(crate) vendor_id: extern "system" fn(*const Self) -> u32,
    pub(crate) provider_version: extern "system" fn(*const Self) -> *const c_char,
    pub(crate) _validate_compiled_model: Unused,
    pub(crate) create_allocator: unsafe extern "system" fn(
        this: *mut Self,
        memory: *const OrtMemoryInfo,
        options: *const OrtKeyValuePairs,
        allocator: *mut *mut OrtAllocator,
    ) -> OrtStatusPtr,
    pub(crate) release_allocator: unsafe extern "system" fn(*mut Self, *mut OrtAllocator),
    pub(crate) create_transfer: unsafe extern "system" fn(*mut Self, *mut *mut Transfer) -> OrtStatusPtr,
    pub(crate) is_stream_aware: extern "system" fn(*const Self) -> bool,
    pub(crate) _streams_imports_and_custom_operators: [Unused; 5],
}

/// `OrtEp`.
#[repr(C)]
pub(crate) struct Provider {
    pub(crate) version: u32,
    pub(crate) name: extern "system" fn(*const Self) -> *const c_char,
    pub(crate) capability: unsafe extern "system" fn(*mut Self, *const OrtGraph, *mut SupportInfo) -> OrtStatusPtr,
    pub(crate) compile: unsafe extern "system" fn(
        this: *mut Self,
        graphs: *const *const OrtGraph,
        fused_nodes: *const *const OrtNode,
        count: usize,
        kernels: *mut *mut Kernel,
        context_nodes: *mut *mut OrtNode,
    ) -> OrtStatusPtr,
    pub(crate) release_kernels: unsafe extern "system" fn(*mut Self, *mut *mut Kernel, usize),
    pub(crate) _layouts_and_dynamic_options: [Unused; 3],
    pub(crate) on_run_start: unsafe extern "system" fn(*mut Self, *const OrtRunOptions) -> OrtStatusPtr,
    pub(crate) on_run_end: extern "system" fn(*mut Self, *const OrtRunOptions, bool) -> OrtStatusPtr,
    pub(crate) _from_allocators_to_concurrency: [Unused; 5],
}

/// `OrtNodeComputeInfo`.
#[repr(C)]
pub(crate) struct Kernel {
    pub(crate) version: u32,
    pub(crate) create_state: unsafe extern "system" fn(*mut Self, *mut c_void, *mut *mut c_void) -> OrtStatusPtr,
    pub(crate) compute: unsafe extern "system" fn(*mut Self, *mut c_void, *mut OrtKernelContext) -> OrtStatusPtr,
    pub(crate) release_state: extern "system" fn(*mut Self, *mut c_void),
}

/// `OrtDataTransferImpl`.
#[repr(C)]
pub(crate) struct Transfer {
    pub(crate) version: u32,
    pub(crate) release: extern "system" fn(*mut Self),
    pub(crate) can_copy: unsafe extern "system" fn(*const Self, *const MemoryDevice, *const MemoryDevice) -> bool,
    pub(crate) copy: unsafe extern "system" fn(
        this: *mut Self,
        sources: *const *const OrtValue,
        targets: *const *mut OrtValue,
        streams: *mut c_void,
        count: usize,
    ) -> OrtStatusPtr,
}
