//! What can go wrong in training.

use std::path::PathBuf;

use ferrule_runtime::{graph, tensor_core};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A training step could not be built or taken.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph, the inputs, the device or a file is at fault.
    #[error(transparent)]
    Runtime(#[from] ferrule_runtime::Error),
    /// A batch gave a loss or a gradient that is infinite or NaN. Nothing has changed, and training can go on.
    #[error(
        "the loss is {loss} and the gradient's norm {gradient_norm} after {updates} updates, so the batch was skipped"
    )]
    NotFinite {
        /// The batch's loss.
        loss: f64,
        /// The norm of its gradient.
        gradient_norm: f64,
        /// The number of updates so far.
        updates: usize,
    },
    /// A file is no checkpoint of this training.
    #[error("{}: {reason}", path.display())]
    Checkpoint {
        /// The file.
        path: PathBuf,
        /// What does not fit.
        reason: String,
    },
}

impl From<graph::Error> for Error {
    fn from(error: graph::Error) -> Self {
        Self::Runtime(error.into())
    }
}

impl From<tensor_core::Error> for Error {
    fn from(error: tensor_core::Error) -> Self {
        Self::Runtime(error.into())
    }
}

/// Returns [`graph::Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(ferrule_runtime::graph::Error::Invalid(format!($($message)*)).into());
        }
    };
}

pub(crate) use ensure;
