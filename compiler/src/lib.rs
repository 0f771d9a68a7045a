//! The device-independent compiler: from a graph to kernels over buffers.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`passes`] | Rewrite a graph: recognise composites, fold scales into weights, legalise for a backend |
//! | [`partition`] | Give each node to the first backend that supports it |
//! | [`placement`] | Decide where to cut a graph that several devices share |
//! | [`schedule`] | Fuse nodes into kernels, choose layouts, and plan memory |
//! | [`loops`] | Rewrite the body of a loop of known count, so that a device runs all its passes alone |
//! | [`cost`] | Count the FLOPs and bytes of a node or a kernel |
//!
//! A session of `ferrule-runtime` runs the passes and partitions, and a backend schedules.
//!
//! ```
//! use ferrule_compiler::passes::canonicalize;
//! use ferrule_compiler::schedule::{MemoryPlan, Schedule};
//! use ferrule_graph::{Bindings, Builder, DType, Op};
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, [8, 16])?;
//! let w = g.input("w", DType::F32, [16, 16])?;
//! g.output("y", x.matmul(w)?.relu()?.matmul(w)?)?;
//!
//! let graph = canonicalize(&g.finish())?;
//! let schedule = Schedule::new(&graph, true, |node| *node.op() == Op::MatMul)?;
//! assert_eq!(schedule.kernels.len(), 2);
//!
//! // The one intermediate value: 8 × 16 floats.
//! let memory = MemoryPlan::new(&schedule, &Bindings::default(), 64)?;
//! assert_eq!(memory.arena_bytes(), 512);
//! # Ok::<(), ferrule_graph::Error>(())
//! ```

pub mod cost;
pub mod loops;
pub mod partition;
pub mod passes;
pub mod placement;
mod recorder;
pub mod schedule;

pub use ferrule_graph as graph;
pub use recorder::Recorder;
