//! The library's entry points, and the factory that lists devices and makes a provider for each session.

use std::ffi::{CStr, c_char, c_void};

use ferrule_api::tensor_core::sync::Mutex;
use ort_sys::{
    OrtApiBase, OrtEpDevice, OrtHardwareDevice, OrtKeyValuePairs, OrtLogger, OrtSessionOptions, OrtStatusPtr,
};

use super::devices::{self, Descriptions};
use super::provider::Provider;
use super::{allocator, hand_over, release, status_of, transfer};
use crate::error::Error;
use crate::memory::VENDOR_ID;
use crate::options::ProviderOptions;
use crate::ort::{self, API_VERSION, Connection, Logger, abi, slice};

#[repr(C)]
struct Factory {
    table: abi::Factory,
    offers_gpus: bool,
    descriptions: Mutex<Descriptions>,
    /// Declared last, because dropping the descriptions calls ONNX Runtime.
    _connection: Connection,
}

const TABLE: abi::Factory = abi::Factory {
    version: API_VERSION,
    name,
    vendor,
    supported_devices,
    create_provider,
    release_provider,
    vendor_id,
    provider_version,
    _validate_compiled_model: None,
    create_allocator: allocator::create,
    release_allocator: allocator::destroy,
    create_transfer: transfer::create,
    is_stream_aware,
    _streams_imports_and_custom_operators: [None; 5],
};

/// Makes the library's one factory. ONNX Runtime calls this when the library is registered. Under a name that ends with
/// `.cpu` it lists no GPU, and loads no driver until a session asks for one.
///
/// # Safety
/// The name is a C string, `base` is ONNX Runtime's, `factories` has room for `capacity` pointers, and `count` for a number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    registered_name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut c_void,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    let connection = match Connection::open(unsafe { &*base }) {
        Ok(connection) => connection,
        Err(status) => return status,
    };
    status_of(|| {
        ferrule_api::logging::start();
        if capacity == 0 {
            return Err(Error::invalid("there is no room for a factory"));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let offers_gpus = !CStr::from_ptr(registered_name).to_bytes().ends_with(b".cpu");
            *factories = hand_over(Factory {
                table: TABLE,
                offers_gpus,
                descriptions: Mutex::default(),
                _connection: connection,
            });
            *count = 1;
        }
        Ok(())
    })
}

/// Frees a factory. ONNX Runtime calls this when the library is unregistered.
///
/// # Safety
/// `factory` comes from [`CreateEpFactories`], and neither it nor what it has made is used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ReleaseEpFactory(factory: *mut c_void) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    unsafe { release(factory.cast::<Factory>()) };
    OrtStatusPtr::default()
}

extern "system" fn name(_: *const abi::Factory) -> *const c_char {
    crate::NAME.as_ptr()
}

extern "system" fn vendor(_: *const abi::Factory) -> *const c_char {
    c"ferrule".as_ptr()
}

extern "system" fn vendor_id(_: *const abi::Factory) -> u32 {
    VENDOR_ID
}

extern "system" fn provider_version(_: *const abi::Factory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

extern "system" fn is_stream_aware(_: *const abi::Factory) -> bool {
    false
}

unsafe extern "system" fn supported_devices(
    this: *mut abi::Factory,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    devices: *mut *mut OrtEpDevice,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    status_of(|| {
        // SAFETY: `this` is our factory, the hardware outlives it, and `devices` has room for `capacity` pointers.
        unsafe {
            let factory = &*this.cast::<Factory>();
            let mut descriptions = factory.descriptions.lock();
            *count = 0;
            for info in devices::available(factory.offers_gpus)?.iter().take(capacity) {
                *devices.add(*count) = descriptions.describe(this, info, slice(hardware, hardware_count))?;
                *count += 1;
            }
        }
        Ok(())
    })
}

unsafe extern "system" fn create_provider(
    _: *mut abi::Factory,
    _: *const *const OrtHardwareDevice,
    metadata: *const *const OrtKeyValuePairs,
    count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut *mut abi::Provider,
) -> OrtStatusPtr {
    status_of(|| {
        // SAFETY: each selected device has metadata, and the session's logger outlives its providers.
        unsafe {
            let metadata: Vec<_> = slice(metadata, count).iter().map(|&pairs| ort::entries(&*pairs)).collect();
            let selection = devices::Selection::new(&metadata)?;
            let options = ProviderOptions::parse(&ort::session_entries(&*options)?, &selection.names)?;
            *provider = hand_over(Provider::new(options, selection.memory, Logger::new(logger))?);
        }
        Ok(())
    })
}

unsafe extern "system" fn release_provider(_: *mut abi::Factory, provider: *mut abi::Provider) {
    // SAFETY: it comes from `create_provider`.
    unsafe { release(provider.cast::<Provider>()) };
}
