//! The backend trait, and what runs graphs on it: sessions, partitioning, fusion, memory plans and profiles.
//!
//! A [`Session`] compiles a model for an ordered list of [`Backend`]s, each node for the first that runs it, and
//! then serves any number of calls from any thread. A [`Budget`] and an [`Interrupt`] limit their memory and time.
//! [`eval`] gives one result at once. A backend's author
//! implements three small traits, gets fusion and layouts from [`schedule`], and tests the result with `suite`
//! (feature `suite`). [`verify`] finds where a device goes wrong.
//!
//! ```
//! use std::sync::Arc;
//! use ferrule_runtime::graph::{Builder, DType, Tensor, shape};
//! use ferrule_runtime::{Options, Reference, Session};
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, shape![g.symbol("n")])?;
//! g.output("energy", (x * x)?.sum(&[0])?)?;
//!
//! let session = Session::new(g.finish(), [Arc::new(Reference) as _], Options::default())?;
//! let outputs = session.run([("x", Tensor::vector(vec![3.0f32, 4.0]))])?;
//! assert_eq!(outputs["energy"], Tensor::scalar(25.0f32));
//! # Ok::<(), ferrule_runtime::Error>(())
//! ```

mod backend;
pub mod cache;
mod communication;
mod data;
mod device;
pub mod dump;
mod error;
mod eval;
mod options;
mod profile;
mod reference;
mod session;
#[cfg(any(test, feature = "suite"))]
pub mod suite;
pub mod tune;
pub mod verify;
mod weights;

pub use ferrule_compiler as compiler;
pub use ferrule_compiler::schedule::{self, KernelInfo};
pub use ferrule_graph as graph;
pub use ferrule_graph::tensor_core;
pub use ferrule_graph::tensor_core::limits::{Budget, Interrupt};

pub use backend::{Backend, Call, DeviceLink, Executable, Passes, Plan, PlanStats};
pub use communication::Communication;
pub use data::{Data, DeviceTensor};
pub use device::{DeviceInfo, DeviceKind, Memory};
pub use error::{Error, ErrorKind, Result};
pub use eval::{Backends, eval, eval_many};
pub use options::{Options, Precision};
pub use profile::{Event, EventKind, PartitionProfile, Profile};
pub use reference::Reference;
pub use session::{BackendList, Outputs, Partition, Report, Session, State, Stream, Submission};
pub use weights::{WeightId, WeightStore};
