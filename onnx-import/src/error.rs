//! Errors in reading or editing an ONNX file.

use std::path::{Path, PathBuf};

use ferrule_graph::tensor_core::Error::{OutOfMemory, Stopped};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model or a tensor could not be read. `path` is `None` for one that came from memory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are the file and the rest of the message")]
pub enum Error {
    /// The file is missing, is not ONNX, or breaks the format's rules.
    #[error("{}{reason}", prefix(path))]
    Broken { path: Option<PathBuf>, reason: String },
    /// The file is valid, but needs something that ferrule lacks.
    #[error("{}{reason}", prefix(path))]
    Unsupported { path: Option<PathBuf>, reason: String },
    /// Memory or time ran out while a file was read, which says nothing about the file.
    #[error(transparent)]
    Exhausted(ferrule_graph::Error),
    /// A shape override fits no input.
    #[error("cannot override the shape of {input:?}: {reason}")]
    Override { input: String, reason: String },
    /// An output was asked for that the model's main graph does not compute.
    #[error("the model has no value {name:?}")]
    NoSuchValue { name: String },
    /// An initialiser cannot be exposed or replaced.
    #[error("weight {name:?}: {reason}")]
    Weight { name: String, reason: String },
}

impl Error {
    /// Attributes `cause` to the file at `path`.
    pub(crate) fn in_file(path: Option<&Path>, cause: ferrule_graph::Error) -> Self {
        let path = path.map(Path::to_path_buf);
        let reason = cause.to_string();
        if is_exhaustion(&cause) {
            Self::Exhausted(cause)
        } else if matches!(cause.cause(), ferrule_graph::Error::Unsupported(_)) {
            Self::Unsupported { path, reason }
        } else {
            Self::Broken { path, reason }
        }
    }
}

/// Whether memory or time ran out, or the work was cancelled. Such an error must keep its type.
pub(crate) fn is_exhaustion(error: &ferrule_graph::Error) -> bool {
    matches!(error.cause(), ferrule_graph::Error::Tensor(OutOfMemory { .. } | Stopped(_)))
}

fn prefix(path: &Option<PathBuf>) -> String {
    path.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default()
}

/// A [`ferrule_graph::Error::Invalid`] with a formatted message.
macro_rules! invalid {
    ($($message:tt)*) => { ferrule_graph::Error::Invalid(format!($($message)*)) };
}

/// A [`ferrule_graph::Error::Unsupported`] that says what "is not supported".
macro_rules! unsupported {
    ($($what:tt)*) => { ferrule_graph::Error::Unsupported(format!("{} is not supported", format_args!($($what)*))) };
}

/// Returns [`invalid!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($message)*));
        }
    };
}

pub(crate) use {ensure, invalid, unsupported};
