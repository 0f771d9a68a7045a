//! What can go wrong between a name and a result.

use std::path::PathBuf;

use crate::{graph, runtime, tensor_core};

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
    Onnx(#[from] crate::onnx::Error),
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

/// What sort of fault an [`Error`] is, for a caller that treats them differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file is missing or broken, or cannot be written.
    File,
    /// Names, types, shapes or values do not fit: the model's own while it compiles, and else those of a call.
    Invalid,
    /// The request is sound, and ferrule or the chosen device lacks something that it needs.
    Unsupported,
    /// A device is absent, or has failed.
    Device,
    /// The host has run out of memory.
    OutOfMemory,
    /// The caller stopped it.
    Interrupted,
}

impl Error {
    /// What sort of fault it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            _ if self.is_unsupported() => ErrorKind::Unsupported,
            Self::File { .. } | Self::Hub { .. } => ErrorKind::File,
            #[cfg(feature = "onnx")]
            Self::Onnx(crate::onnx::Error::Broken { .. }) => ErrorKind::File,
            Self::Device { .. } | Self::Runtime(runtime::Error::Device { .. }) => ErrorKind::Device,
            Self::Runtime(runtime::Error::Interrupted) => ErrorKind::Interrupted,
            Self::Runtime(runtime::Error::Graph(error)) => match error.cause() {
                graph::Error::Tensor(tensor_core::Error::File { .. }) => ErrorKind::File,
                graph::Error::Tensor(tensor_core::Error::OutOfMemory { .. }) => ErrorKind::OutOfMemory,
                _ => ErrorKind::Invalid,
            },
            _ => ErrorKind::Invalid,
        }
    }

    /// Whether the request is sound, and ferrule or the chosen device lacks something that it needs.
    pub fn is_unsupported(&self) -> bool {
        match self {
            Self::Runtime(error) => error.is_unsupported(),
            #[cfg(feature = "onnx")]
            Self::Onnx(error) => matches!(error, crate::onnx::Error::Unsupported { .. }),
            _ => false,
        }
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

impl From<tensor_core::Error> for Error {
    fn from(error: tensor_core::Error) -> Self {
        match error {
            tensor_core::Error::File { path, reason } => Self::File { path, reason },
            _ => Self::Runtime(error.into()),
        }
    }
}
