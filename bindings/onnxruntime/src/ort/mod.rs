//! Safe wrappers of ONNX Runtime's C interface, at version 24.

#![allow(unsafe_code, reason = "these are calls into ONNX Runtime")]

pub(crate) mod abi;
mod attribute;
mod graph;
mod logger;
mod pairs;
mod value;

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use ferrule_api::tensor_core::sync::Mutex;
use ort_sys::{OrtApi, OrtApiBase, OrtErrorCode, OrtStatusPtr};

pub(crate) use graph::{ExternalData, Graph, Node, ValueInfo};
pub(crate) use logger::Logger;
pub(crate) use pairs::{OwnedPairs, entries, session_entries};
pub(crate) use value::{KernelContext, Value, ValueMut};

use crate::error::{Error, Result};

/// The version of the interface that we are written for. It is that of release 1.24, and later ones serve it too.
pub(crate) const API_VERSION: u32 = 24;

static API: AtomicPtr<OrtApi> = AtomicPtr::new(ptr::null_mut());
static RELEASE: AtomicU32 = AtomicU32::new(0);
static CONNECTIONS: Mutex<usize> = Mutex::new(0);

/// While one exists, [`api`] is that of the ONNX Runtime which has loaded us.
pub(crate) struct Connection(());

impl Connection {
    /// The error is a status of the ONNX Runtime behind `base`.
    pub(crate) fn open(base: &OrtApiBase) -> Result<Self, OrtStatusPtr> {
        let refuse = |message: String| {
            // SAFETY: every release serves version 1, whose table starts with `CreateStatus`.
            unsafe { ((*(base.GetApi)(1)).CreateStatus)(OrtErrorCode::ORT_FAIL, c_string(&message).as_ptr()) }
        };
        // SAFETY: it returns a static string.
        let version = unsafe { string((base.GetVersionString)()) };
        // SAFETY: it may be asked for any version, and gives null for one that it lacks.
        let api = unsafe { (base.GetApi)(API_VERSION) }.cast_mut();
        if api.is_null() {
            return Err(refuse(format!("ferrule needs ONNX Runtime 1.{API_VERSION} or newer, not {version}")));
        }
        let mut connections = CONNECTIONS.lock();
        if *connections > 0 && API.load(Acquire) != api {
            return Err(refuse("ferrule is registered with another copy of ONNX Runtime in this process".into()));
        }
        let release = version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
        RELEASE.store(release.unwrap_or(u32::MAX), Release);
        API.store(api, Release);
        *connections += 1;
        Ok(Self(()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        *CONNECTIONS.lock() -= 1;
    }
}

pub(crate) fn api() -> &'static OrtApi {
    // SAFETY: the table is static in the library that calls us.
    unsafe { API.load(Acquire).as_ref() }.expect("ONNX Runtime calls `CreateEpFactories` first")
}

pub(crate) fn ep_api() -> &'static abi::EpApi {
    // SAFETY: the table is static, and `EpApi` declares its start.
    unsafe { &*(api().GetEpApi)().cast() }
}

/// The 24 of ONNX Runtime 1.24.
pub(crate) fn release() -> u32 {
    RELEASE.load(Acquire)
}

/// Consumes the status that a call has just returned.
pub(crate) fn check(status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    // SAFETY: the status is ours, and its message is copied before it is released.
    unsafe {
        let message = string((api().GetErrorMessage)(status.0));
        (api().ReleaseStatus)(status.0);
        Err(Error::failure(message))
    }
}

/// A function that writes one property of an object.
type Getter<Object, Property> = unsafe extern "system" fn(*const Object, *mut Property) -> OrtStatusPtr;

fn get<Object, Property: Default>(object: &Object, getter: Getter<Object, Property>) -> Result<Property> {
    let mut property = Property::default();
    // SAFETY: the object is alive, and the getter writes one property.
    check(unsafe { getter(object, &mut property) })?;
    Ok(property)
}

/// A part of an object, which lives as long as that does.
fn get_part<Object, Part>(object: &Object, getter: Getter<Object, *const Part>) -> Result<Option<&Part>> {
    // SAFETY: the part is null, or the object owns it.
    Ok(unsafe { get(object, getter)?.as_ref() })
}

fn get_string<Object>(object: &Object, getter: Getter<Object, *const c_char>) -> Result<String> {
    // SAFETY: the object owns the string.
    Ok(unsafe { string(get(object, getter)?) })
}

/// The number of an enumerator. A newer release may give one that the Rust type lacks.
fn get_code<Object, Enum>(object: &Object, getter: Getter<Object, Enum>) -> Result<i32> {
    const { assert!(size_of::<Enum>() == size_of::<i32>()) };
    let mut code = 0;
    // SAFETY: the object is alive, and the getter writes as many bytes as an `i32` has.
    check(unsafe { getter(object, (&raw mut code).cast()) })?;
    Ok(code)
}

/// A list of an object's parts, with `None` for those that are left out.
fn get_list<Object, Part>(
    object: &Object,
    count: Getter<Object, usize>,
    fill: unsafe extern "system" fn(*const Object, *mut *const Part, usize) -> OrtStatusPtr,
) -> Result<Vec<Option<&Part>>> {
    let mut parts: Vec<Option<&Part>> = vec![None; get(object, count)?];
    if !parts.is_empty() {
        // SAFETY: the list has room for all parts, which the object owns. `Option<&T>` is laid out as a pointer.
        check(unsafe { fill(object, parts.as_mut_ptr().cast(), parts.len()) })?;
    }
    Ok(parts)
}

/// # Safety
/// `text` is null or a C string.
unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// # Safety
/// Unless `len` is 0, `start` points to so many elements, which live for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}
