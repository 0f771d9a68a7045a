//! What can go wrong between a name and a result.

use std::path::PathBuf;

use crate::{ErrorKind, graph, runtime, tensor_core};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model, a device or an input could not be used. The message is complete: it includes its causes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model could not be compiled or run.
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    /// An ONNX model or tensor could not be read.
    #[cfg(feature = "onnx")]
    #[error(transparent)]
    Onnx(crate::onnx::Error),
    /// A training could not be built, or a step of it taken.
    #[cfg(feature = "train")]
    #[error(transparent)]
    Train(#[from] crate::train::Error),
    /// No device has the name, or it cannot be opened.
    #[error("device {name:?}: {reason}")]
    Device {
        /// The name as it was given.
        name: String,
        /// Why not.
        reason: String,
    },
    /// A file could not be read or written.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// Why not.
        reason: String,
    },
    /// A model could not be had from the Hugging Face hub.
    #[error("{name}: {reason}")]
    Hub {
        /// The model's `hf:` name.
        name: String,
        /// Why not.
        reason: String,
    },
    /// What was asked does not fit the model.
    #[error("{0}")]
    Input(String),
}

impl Error {
    /// What sort of fault it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Runtime(error) => error.kind(),
            #[cfg(feature = "onnx")]
            Self::Onnx(crate::onnx::Error::Unsupported { .. }) => ErrorKind::Unsupported,
            #[cfg(feature = "onnx")]
            Self::Onnx(crate::onnx::Error::Broken { .. }) => ErrorKind::File,
            #[cfg(feature = "train")]
            Self::Train(crate::train::Error::Runtime(error)) => error.kind(),
            #[cfg(feature = "train")]
            Self::Train(crate::train::Error::Checkpoint { .. }) => ErrorKind::File,
            Self::File { .. } | Self::Hub { .. } => ErrorKind::File,
            Self::Device { .. } => ErrorKind::Device,
            _ => ErrorKind::Invalid,
        }
    }

    /// Whether the request is sound, and ferrule or the chosen device lacks something that it needs.
    pub fn is_unsupported(&self) -> bool {
        self.kind() == ErrorKind::Unsupported
    }

    pub(crate) fn file(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }
}

impl From<graph::Error> for Error {
    fn from(error: graph::Error) -> Self {
        Self::Runtime(error.into())
    }
}

#[cfg(feature = "onnx")]
impl From<crate::onnx::Error> for Error {
    fn from(error: crate::onnx::Error) -> Self {
        if let crate::onnx::Error::Exhausted(cause) = error { cause.into() } else { Self::Onnx(error) }
    }
}

impl From<tensor_core::Error> for Error {
    fn from(error: tensor_core::Error) -> Self {
        match error {
            tensor_core::Error::File { path, reason } => Self::File { path, reason },
            _ => Self::Runtime(error.into()),
        }
    }
}
