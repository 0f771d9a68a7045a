//! ferrule as a plugin execution provider for ONNX Runtime 1.24 and newer.
//!
//! ONNX Runtime loads this library and calls [`CreateEpFactories`]. A program needs only the library's path, and the
//! name by which to pick the provider's devices:
//!
//! ```
//! assert_eq!(ferrule_onnxruntime::NAME, c"FerruleExecutionProvider");
//! ```
//!
//! | Module | Job |
//! | --- | --- |
//! | `ort` | Safe wrappers of what we call in ONNX Runtime |
//! | `plugin` | What ONNX Runtime calls in us. No panic leaves it. |
//! | `options` | The provider's options |
//! | `capability`, `grouping` | Which nodes ferrule claims, and in which partitions |
//! | `translate`, `weights` | A partition as a model for the importer, with weights that outlive ONNX Runtime's |
//! | `partition` | A compiled partition, and its runs |
//! | `memory` | Values that stay on a GPU |

mod capability;
mod error;
mod grouping;
mod memory;
mod options;
mod ort;
mod partition;
mod plugin;
mod translate;
mod weights;

use std::ffi::CStr;

pub use plugin::{CreateEpFactories, ReleaseEpFactory};

/// The provider's name in ONNX Runtime.
pub const NAME: &CStr = c"FerruleExecutionProvider";
