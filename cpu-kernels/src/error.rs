//! What can go wrong in this crate's safe interface.

use ferrule_tensor_core::limits::Stop;

use crate::simd::SimdLevel;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An engine could not start, or a kernel could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The number of threads is 0 or too large.
    #[error("needs 1 to {max} threads, not {threads}")]
    ThreadCount {
        /// The number that was asked for.
        threads: usize,
        /// The largest number allowed.
        max: usize,
    },
    /// The system refused to start a worker.
    #[error("cannot start a thread: {0}")]
    Spawn(std::io::Error),
    /// The processor lacks the instructions of a SIMD level.
    #[error("cannot use {level}: this processor has {}", SimdLevel::available_names())]
    LevelUnavailable {
        /// The level that was asked for.
        level: SimdLevel,
    },
    /// Memory ran out, or a [budget or an interrupt](ferrule_tensor_core::limits) stopped the work.
    #[error(transparent)]
    Resource(#[from] ferrule_tensor_core::Error),
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        Self::Resource(stop.into())
    }
}
