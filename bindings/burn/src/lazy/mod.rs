//! Lazy execution: operations are recorded, and run as one compiled graph when a result is needed.
//!
//! 1. An `OpRecorder` turns one of Burn's calls into a pending `LazyNode`, and appends it to the thread's `Tape`.
//! 2. A read, a sync or a full tape flushes the tape. Its pending nodes become a `Trace`.
//! 3. The device's `Engine` looks up the `CachedGraph` for the trace's key, compiles it if needed, and runs it.

mod arguments;
mod cached_graph;
mod engine;
mod fingerprint;
mod recorder;
mod statistics;
mod tape;
mod tensor;
mod trace;
mod weights;

pub(crate) use arguments::{Argument, Recorded};
pub(crate) use engine::Engine;
pub(crate) use recorder::OpRecorder;
pub use statistics::{Statistics, statistics};
pub(crate) use tape::sync;
pub use tensor::FerruleTensor;
