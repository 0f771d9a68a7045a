//! Recording operations, and running them when a result is wanted.
//!
//! ```text
//! Call ──finish──▶ pending Node, on the thread's Tape ──read, sync or cut──▶ Trace ──by its key──▶ Program
//! ```

mod arguments;
mod engine;
mod fingerprint;
mod program;
mod recorder;
mod statistics;
mod tape;
mod tensor;
mod trace;
mod weights;

pub(crate) use arguments::{Argument, Recorded};
pub(crate) use engine::Engine;
pub(crate) use recorder::Call;
pub use statistics::{Statistics, statistics};
pub(crate) use tape::sync;
pub use tensor::FerruleTensor;
