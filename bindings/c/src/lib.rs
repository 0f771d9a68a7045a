//! ferrule's C interface: a shared and a static library, declared by `include/ferrule.h`.
//!
//! The header is generated from the comments here, and its opening states the rules that all calls share. The one
//! that matters for safety: each pointer that is not a handle is null, or valid for the size that goes with it.
//!
//! ```
//! use std::ptr::null_mut;
//! use ferrule_c::*;
//!
//! let mut device = null_mut();
//! let mut buffer = null_mut();
//! let mut copy = [0.0f32; 2];
//! // SAFETY: each pointer is valid for the size that goes with it.
//! unsafe {
//!     assert_eq!(ferrule_device_create(c"cpu".as_ptr(), 0, &mut device), Status::Ok);
//!     ferrule_buffer_create(device, Type::F32 as i32, [2].as_ptr(), 1, [3.0f32, 4.0].as_ptr().cast(), 8, &mut buffer);
//!     ferrule_device_release(device);
//!     ferrule_buffer_read(buffer, copy.as_mut_ptr().cast(), 8);
//! }
//! assert_eq!(copy, [3.0, 4.0]);
//! assert_eq!(ferrule_buffer_release(buffer), Status::Ok);
//! assert_eq!(ferrule_buffer_release(buffer), Status::Argument);
//! ```

#![allow(unsafe_code, reason = "C hands over raw pointers")]
#![allow(clippy::missing_safety_doc, reason = "all calls have one contract, which is stated once")]

mod buffer;
mod device;
mod function;
mod handle;
mod interrupt;
mod module;
mod pointer;
mod session;
mod status;
mod types;

pub use buffer::*;
pub use device::*;
pub use function::*;
pub use interrupt::*;
pub use module::*;
pub use session::*;
pub use status::{Status, ferrule_message, ferrule_version};
pub use types::Type;
