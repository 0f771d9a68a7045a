//! Portable SIMD with run-time dispatch: each kernel is written once, and compiled for every instruction set.
//!
//! A kernel is a [`SimdKernel`] whose body is inlined into [`Simd::enter`], the one function that is compiled with
//! an instruction set's target features. So all that it calls must be `#[inline(always)]`, closures too.
//! [`SimdLevel::dispatch`] gives a pointer to the copy for one level.
//!
//! ```
//! use ferrule_cpu_kernels::simd::{Simd, SimdKernel, SimdLevel};
//!
//! /// Squares a row in place.
//! struct Square(*mut [f32]);
//!
//! impl SimdKernel for Square {
//!     type Args = Self;
//!
//!     #[inline(always)]
//!     unsafe fn run<S: Simd>(&Square(row): &Square) {
//!         for at in (0..row.len()).step_by(S::LANES) {
//!             // SAFETY: the caller lends the row, and only lanes inside it are touched.
//!             unsafe {
//!                 let address = row.cast::<f32>().add(at);
//!                 let x = S::load_up_to(address, row.len() - at);
//!                 (x * x).store_up_to(address, row.len() - at);
//!             }
//!         }
//!     }
//! }
//!
//! let mut row = [1.0, 2.0, 3.0];
//! // SAFETY: the processor has its best level, and nothing else uses the row.
//! unsafe { SimdLevel::best().dispatch::<Square>()(&Square(&raw mut row)) };
//! assert_eq!(row, [1.0, 4.0, 9.0]);
//! ```

mod group;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128"))]
#[macro_use]
mod intrinsics;
mod level;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
mod vector;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
pub(crate) mod wasm;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

pub use group::{GROUP, Group, Lanes};
pub use level::SimdLevel;
pub(crate) use level::with_simd;
pub use vector::{KernelFn, MAX_LANES, Simd, SimdKernel, prefetch};
