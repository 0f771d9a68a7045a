//! Pointers from C, checked as far as they can be, and text for C.

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::slice;

use crate::status::{Failure, Result};

fn check<T>(start: *const T, len: usize, name: &str) -> Result<()> {
    let fault = match len.checked_mul(size_of::<T>()) {
        _ if start.is_null() => "is null",
        _ if !start.is_aligned() => "is misaligned",
        Some(bytes) if isize::try_from(bytes).is_ok() => return Ok(()),
        _ => "has an impossible length",
    };
    Err(Failure::argument(format!("`{name}` {fault}")))
}

/// The `len` items of the argument `name`.
///
/// # Safety
/// `start` is null, or may be read for that many during `'a`.
pub(crate) unsafe fn items<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check(start, len, name)?;
    // SAFETY: the caller's promise, and the check.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// The output argument `name`, with space for `len` results.
///
/// # Safety
/// `start` is null, or may be written for that many during `'a`, by nobody else.
pub(crate) unsafe fn slots<'a, T>(start: *mut T, len: usize, name: &str) -> Result<&'a mut [MaybeUninit<T>]> {
    if len == 0 {
        return Ok(&mut []);
    }
    check(start, len, name)?;
    // SAFETY: the caller's promise, and the check.
    Ok(unsafe { slice::from_raw_parts_mut(start.cast(), len) })
}

/// The output argument `name` for one result, set to `initial`.
///
/// # Safety
/// As for [`slots`].
pub(crate) unsafe fn slot<'a, T>(place: *mut T, initial: T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { slots(place, 1, name) }?[0].write(initial))
}

/// The string argument `name`.
///
/// # Safety
/// `start` is null, or may be read up to a zero byte during `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    check(start, 1, name)?;
    // SAFETY: the caller's promise, and the check.
    unsafe { CStr::from_ptr(start) }.to_str().map_err(|_| Failure::argument(format!("`{name}` is not UTF-8")))
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// The item at `index`. `plural` names the items in the error.
pub(crate) fn nth<'a, T>(items: &'a [T], index: usize, plural: &str) -> Result<&'a T> {
    let out_of_range =
        || Failure::argument(format!("the index is {index}, but the number of {plural} is {}", items.len()));
    items.get(index).ok_or_else(out_of_range)
}
