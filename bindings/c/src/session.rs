//! A device with the choices about how functions are compiled for it.

use std::ptr::null_mut;
use std::sync::Arc;

use ferrule_api::{Backend, Options, Precision, Tune};

use crate::Device;
use crate::handle::Object;
use crate::pointer::slot;
use crate::status::{Failure, Status, guard};

/// A device, and how functions are compiled for it.
pub struct Session {
    pub(crate) backends: Vec<Arc<dyn Backend>>,
    pub(crate) options: Options,
}

impl Object for Session {
    const KIND: &str = "session";
}

/// What `ferrule_session_create` can be asked for. Join them with `|`.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    /// Work that the device lacks is an error, and does not fall back to the CPU.
    Strict = 1,
    /// Matrix work may use half-precision operands.
    Half = 2,
    /// The first call with new sizes times a few kernels for each step. The results are cached on disk.
    Tune = 4,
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
        let (backends, mut options) = (Device::get(device)?.0.clone(), Options::default());
        if flags & !(Flag::Strict as u32 | Flag::Half as u32 | Flag::Tune as u32) != 0 {
            return Err(Failure::argument(format!("the flags {flags:#x} hold one that is unknown")));
        }
        let has = |flag: Flag| flags & flag as u32 != 0;
        options.strict = has(Flag::Strict);
        options.precision = if has(Flag::Half) { Precision::F16 } else { Precision::F32 };
        options.tune = if has(Flag::Tune) { Tune::Quick } else { Tune::Off };
        *session = Session { backends, options }.into_handle();
        Ok(())
    })
}

/// Releases a session.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_session_release(session: *mut Session) -> Status {
    Session::release(session)
}
