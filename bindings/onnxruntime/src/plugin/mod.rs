//! The functions that ONNX Runtime calls. Each object that it holds is a box that starts with its table of functions.
//!
//! Every pointer in these calls is valid as `onnxruntime_ep_c_api.h` describes.

#![allow(unsafe_code, reason = "these are calls from ONNX Runtime")]

mod allocator;
mod devices;
mod factory;
mod kernel;
mod provider;
mod transfer;

use std::panic::{self, AssertUnwindSafe};

use ort_sys::OrtStatusPtr;

pub use factory::{CreateEpFactories, ReleaseEpFactory};

use crate::error::{Error, Result};
use crate::ort::{api, c_string};

/// Turns a panic of `work` into an error.
fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::failure(format!("internal error: {}", message.unwrap_or("a panic"))))
    })
}

/// The body of a function that returns a status.
fn status_of(work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    let Err(error) = catching(work) else { return OrtStatusPtr::default() };
    // SAFETY: the call copies the message.
    unsafe { (api().CreateStatus)(error.code, c_string(&format!("ferrule: {error}")).as_ptr()) }
}

/// The body of a function that cannot report a failure.
fn without_status<T>(work: impl FnOnce() -> T) -> Option<T> {
    catching(|| Ok(work())).ok()
}

/// Hands an object to ONNX Runtime, which knows it by the table that is its first field.
fn hand_over<Object, Table>(object: Object) -> *mut Table {
    Box::into_raw(Box::new(object)).cast()
}

/// # Safety
/// `object` is null, or comes from [`hand_over`] and is not used again.
unsafe fn release<Object>(object: *mut Object) {
    if !object.is_null() {
        // SAFETY: the caller's promise.
        without_status(|| drop(unsafe { Box::from_raw(object) }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        let count = 3;
        let error = catching::<()>(|| panic!("{count} is too many")).unwrap_err();
        assert_eq!(error.to_string(), "internal error: 3 is too many");
        assert_eq!(without_status::<()>(|| panic!("no")), None);
    }
}
