//! A device with the choices about how functions are compiled for it.

use std::ptr::null_mut;
use std::sync::Arc;

use ferrule_api::{Backend, Budget, Options, Precision, Tune};

use crate::handle::Object;
use crate::interrupt::timeout;
use crate::pointer::slot;
use crate::status::{Failure, Status, guard};
use crate::{Device, Interrupt};

/// A device, and how functions are compiled for it.
pub struct Session {
    pub(crate) backends: Vec<Arc<dyn Backend>>,
    pub(crate) options: Options,
}

impl Object for Session {
    const KIND: &str = "session";
}

/// The flags of `ferrule_session_create`. Combine them with `|`.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flag {
    /// An operator that the device cannot run is an error, and does not fall back to the CPU.
    Strict = 1,
    /// Matmuls and convolutions may use f16 operands.
    Half = 2,
    /// Autotuning: the first call with new sizes times a few candidates for each kernel. Results are cached on disk.
    Tune = 4,
    /// Matmuls, convolutions and attention may use bf16 operands. It cannot be combined with the flag for f16.
    Bf16 = 8,
}

/// Makes a session on a device. `flags` is 0 or some `FerruleFlag`s.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_session_create(
    device: *const Device,
    flags: u32,
    session: *mut *mut Session,
) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let session = unsafe { slot(session, null_mut(), "session") }?;
        let backends = Device::get(device)?.0.clone();
        let mut options = Options::default();
        if flags & !(Flag::Strict as u32 | Flag::Half as u32 | Flag::Tune as u32 | Flag::Bf16 as u32) != 0 {
            return Err(Failure::argument(format!("the flags {flags:#x} include an unknown one")));
        }
        let has = |flag: Flag| flags & flag as u32 != 0;
        options.strict = has(Flag::Strict);
        options.precision = match (has(Flag::Half), has(Flag::Bf16)) {
            (false, false) => Precision::F32,
            (true, false) => Precision::F16,
            (false, true) => Precision::Bf16,
            (true, true) => return Err(Failure::argument(format!("the flags {flags:#x} ask for both f16 and bf16"))),
        };
        options.tune = if has(Flag::Tune) { Tune::Quick } else { Tune::Off };
        *session = Session { backends, options }.into_handle();
        Ok(())
    })
}

/// Makes a session like `session`, with these limits instead of its own. 0 or NULL means none.
///
/// All functions that are found with it share `budget_bytes` of host and device memory, for their weights, their calls
/// and the outputs that are not released yet. Finding one, and each call, may take `timeout_ms`. `interrupt` stops them all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_session_with_limits(
    session: *const Session,
    budget_bytes: usize,
    timeout_ms: u64,
    interrupt: *const Interrupt,
    limited: *mut *mut Session,
) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let limited = unsafe { slot(limited, null_mut(), "limited") }?;
        let session = Session::get(session)?;
        let mut options = session.options.clone();
        options.budget = if budget_bytes == 0 { None } else { Some(Budget::new(budget_bytes)) };
        options.timeout = timeout(timeout_ms);
        options.interrupt = Interrupt::optional(interrupt)?;
        *limited = Session { backends: session.backends.clone(), options }.into_handle();
        Ok(())
    })
}

/// Releases a session.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_session_release(session: *mut Session) -> Status {
    Session::release(session)
}
