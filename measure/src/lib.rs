//! Measures how long a session takes, from inputs in host memory to outputs in host memory, and where the time goes.
//!
//! | To get | Use |
//! | --- | --- |
//! | Seeded inputs that a model accepts | [`inputs::random`] |
//! | Latency statistics | [`time`]; [`time_steps`] for decoding with a KV cache |
//! | The time of each kernel, and a diagnosis of the bottleneck | [`breakdown()`] |
//! | A trace for Chrome or Perfetto | [`chrome_trace`] |
//! | The memory of the process | [`resident_memory`], [`peak_memory`] |
//!
//! ```
//! use std::num::NonZeroUsize;
//! use std::sync::Arc;
//! use ferrule_measure::{breakdown, inputs, time};
//! use ferrule_runtime::graph::{Builder, DType, shape};
//! use ferrule_runtime::{Options, Reference, Session};
//!
//! let g = Builder::new();
//! g.output("y", g.input("x", DType::F32, shape![g.symbol("batch"), 64])?.softmax(-1)?)?;
//! let graph = g.finish();
//! let inputs = inputs::random(&graph, &[("x".into(), [8, 64].into())], Vec::new())?;
//! let session = Session::new(graph, [Arc::new(Reference) as _], Options::default())?;
//!
//! let timing = time(&session, &inputs, 1, NonZeroUsize::new(5).unwrap())?;
//! assert!(timing.min <= timing.median && timing.median <= timing.max);
//! for finding in breakdown(&session, &inputs)?.diagnosis {
//!     println!("{finding}");
//! }
//! # Ok::<(), ferrule_runtime::Error>(())
//! ```

mod breakdown;
mod diagnosis;
pub mod inputs;
mod memory;
mod timing;
mod trace;

pub use breakdown::{Breakdown, KernelTime, breakdown, breakdown_of_steps};
pub use memory::{peak_memory, resident_memory};
pub use timing::{DeviceMemory, Timing, time, time_steps};
pub use trace::chrome_trace;
