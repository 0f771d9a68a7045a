//! How a call ends: a status, and a message for its thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrule_api::{Error, ErrorKind};

use crate::pointer::c_string;

/// How a call ended. `ferrule_message` names the cause of anything but success.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Success.
    Ok = 0,
    /// A handle, a pointer, a name or a size is wrong, or the inputs do not fit the function.
    Argument = 1,
    /// A model cannot be read, or breaks its format's rules.
    Model = 2,
    /// The request is valid, but ferrule or the device does not support it.
    Unsupported = 3,
    /// The device is absent, or has failed.
    Device = 4,
    /// The host or the device has run out of memory.
    Memory = 5,
    /// A bug in ferrule.
    Bug = 6,
    /// The device is gone. Release what was made on it, and create it again.
    DeviceLost = 7,
    /// The call needs more memory than the session's budget has left.
    OverBudget = 8,
    /// The session's timeout, or an interrupt's deadline, has passed.
    DeadlinePassed = 9,
    /// An interrupt was cancelled.
    Cancelled = 10,
}

pub(crate) struct Failure(pub(crate) Status, pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self(Status::Argument, message.into())
    }

    /// For work that sees no inputs, so that only the model can be at fault.
    pub(crate) fn of_model(error: impl Into<Error>) -> Self {
        match Self::from(error) {
            Self(Status::Argument, message) => Self(Status::Model, message),
            failure => failure,
        }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let status = match error.kind() {
            ErrorKind::File => Status::Model,
            ErrorKind::Unsupported => Status::Unsupported,
            ErrorKind::Device => Status::Device,
            ErrorKind::DeviceLost => Status::DeviceLost,
            ErrorKind::OverBudget => Status::OverBudget,
            ErrorKind::DeadlinePassed => Status::DeadlinePassed,
            ErrorKind::Cancelled => Status::Cancelled,
            ErrorKind::OutOfMemory => Status::Memory,
            _ => Status::Argument,
        };
        Self(status, error.to_string())
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of a call. An error or a panic becomes a status and a message.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    ferrule_api::logging::start();
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure(Status::Bug, format!("a bug in ferrule: {}", text.unwrap_or("it panicked"))))
    });
    let Err(Failure(status, message)) = outcome else { return Status::Ok };
    // This fails only while the thread is exiting, when nobody can read the message.
    let _ = MESSAGE.try_with(|slot| slot.replace(c_string(&message)));
    status
}

/// Why this thread's latest failed call failed. Never NULL; valid until the next call that fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_status_with_its_message() {
        assert_eq!(guard(|| panic!("with\0a zero")), Status::Bug);
        assert_eq!(MESSAGE.take().to_str(), Ok("a bug in ferrule: with\u{fffd}a zero"));
    }
}
