//! Stopping calls from another thread, or at a deadline.

use std::ptr::null_mut;
use std::time::Duration;

use crate::handle::Object;
use crate::pointer::slot;
use crate::status::{Result, Status, guard};

/// A cancel handle, which may have a deadline. Make one for each request: once it has fired, it cannot be reset.
pub struct Interrupt(ferrule_api::Interrupt);

impl Object for Interrupt {
    const KIND: &str = "interrupt";
}

impl Interrupt {
    /// The interrupt behind a handle that may be null.
    pub(crate) fn optional(handle: *const Self) -> Result<Option<ferrule_api::Interrupt>> {
        if handle.is_null() { Ok(None) } else { Ok(Some(Self::get(handle)?.0.clone())) }
    }
}

/// 0 stands for none.
pub(crate) fn timeout(milliseconds: u64) -> Option<Duration> {
    if milliseconds == 0 { None } else { Some(Duration::from_millis(milliseconds)) }
}

/// Makes an interrupt whose deadline is `timeout_ms` from now. With 0 it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_interrupt_create(timeout_ms: u64, interrupt: *mut *mut Interrupt) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let interrupt = unsafe { slot(interrupt, null_mut(), "interrupt") }?;
        *interrupt =
            Interrupt(timeout(timeout_ms).map(ferrule_api::Interrupt::after).unwrap_or_default()).into_handle();
        Ok(())
    })
}

/// Stops the calls that it watches, and does not wait for them. It is not safe in a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_interrupt_cancel(interrupt: *const Interrupt) -> Status {
    guard(|| Interrupt::get(interrupt).map(|interrupt| interrupt.0.cancel()))
}

/// Releases an interrupt, which does not cancel it.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_interrupt_release(interrupt: *mut Interrupt) -> Status {
    Interrupt::release(interrupt)
}
