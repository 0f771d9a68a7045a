//! The one error type of the runtime and of the crates above it.

use std::path::PathBuf;

use ferrule_graph::tensor_core::limits::Stop;
use ferrule_graph::{Origin, Shape, tensor_core};

use crate::graph;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model could not be loaded, compiled, run or trained. [`kind`](Self::kind) sorts errors into a few classes.
///
/// The message is complete: it includes its causes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph, or a node with these inputs, is at fault.
    #[error(transparent)]
    Graph(#[from] graph::Error),
    /// An argument does not fit the model: an input is unknown, missing, repeated, or of the wrong type or rank, for
    /// example.
    #[error("{0}")]
    Input(String),
    /// An input differs in a size that the model declares as fixed.
    #[error("input {name:?} has the shape {given}, but the model declares {declared}")]
    FixedSize {
        /// The input's name.
        name: String,
        /// The shape in the model's signature.
        declared: Box<Shape<graph::Dim>>,
        /// The shape in the call.
        given: Shape,
    },
    /// No backend that may be used runs some of the nodes.
    #[error("{0}")]
    Unsupported(String),
    /// A model's interface or formulas have `F64`, and the session's first device lacks that type.
    #[error("{device} ({name}) has no f64, which {node} needs")]
    NoF64 {
        /// The device's [`id`](crate::DeviceInfo::id).
        device: String,
        /// Its product's name.
        name: String,
        /// A node of that type.
        node: Origin,
    },
    /// A device cannot make a kernel that a graph needs. None of that graph has run.
    #[error("{device}: {cause}")]
    Kernel {
        /// The device's [`id`](crate::DeviceInfo::id).
        device: String,
        /// The backend's own error.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// A device has too little memory left. It can still be used.
    #[error("{device}: out of memory{}", bytes.map_or(String::new(), |bytes| format!(": cannot allocate {bytes} bytes")))]
    OutOfMemory {
        /// The device's [`id`](crate::DeviceInfo::id).
        device: String,
        /// The size of the allocation, unless it was the driver's own.
        bytes: Option<usize>,
    },
    /// A device is gone, with all that was on it. It may be opened again, for new sessions.
    #[error("{device}: the device was lost: it hung, was reset or was removed")]
    DeviceLost {
        /// The device's [`id`](crate::DeviceInfo::id).
        device: String,
    },
    /// A device failed in another way.
    #[error("{device}: {cause}")]
    Device {
        /// The device's [`id`](crate::DeviceInfo::id).
        device: String,
        /// The backend's own error.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// No device has the name, or it cannot be opened.
    #[error("device {name:?}: {reason}")]
    DeviceUnavailable {
        /// The name as it was given.
        name: String,
        /// Why it cannot be used.
        reason: String,
    },
    /// A file could not be read or written, or does not hold what it should.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A model could not be downloaded from the Hugging Face hub.
    #[error("{name}: {reason}")]
    Hub {
        /// The model's `hf:` name.
        name: String,
        /// Why the download failed.
        reason: String,
    },
    /// A training batch gave a loss or a gradient that is infinite or NaN. Nothing has changed, and training can go on.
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
    /// A language model's sequence does not fit its context.
    #[error("the context is full: {needed} tokens do not fit its {context}")]
    ContextFull {
        /// The tokens that the sequence needs.
        needed: usize,
        /// The most that it may have.
        context: usize,
    },
    /// An importer, such as that of ONNX, rejected a model or a change to it.
    #[error("{cause}")]
    Import {
        /// What [`kind`](Self::kind) returns.
        kind: ErrorKind,
        /// The importer's own error, which can be downcast.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

/// The class of an [`Error`], for a caller that treats errors differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// A device is gone, and its sessions with it.
    DeviceLost,
    /// The host or a device has run out of memory.
    OutOfMemory,
    /// The work needs more memory than its [`Budget`](crate::Budget) has left.
    OverBudget,
    /// The session's timeout, or the deadline of an [`Interrupt`](crate::Interrupt), has passed.
    DeadlinePassed,
    /// An [`Interrupt`](crate::Interrupt) was cancelled.
    Cancelled,
}

impl ErrorKind {
    /// Whether memory or time ran out, so that the same request may succeed later.
    pub fn is_limit(self) -> bool {
        matches!(self, Self::OutOfMemory | Self::OverBudget | Self::DeadlinePassed | Self::Cancelled)
    }
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        use tensor_core::Error::{File, OutOfMemory, Stopped};
        match self {
            Self::Graph(error) => match error.cause() {
                graph::Error::Unsupported(_) => ErrorKind::Unsupported,
                graph::Error::Tensor(File { .. }) => ErrorKind::File,
                graph::Error::Tensor(OutOfMemory { .. }) => ErrorKind::OutOfMemory,
                graph::Error::Tensor(Stopped(Stop::OverBudget { .. })) => ErrorKind::OverBudget,
                graph::Error::Tensor(Stopped(Stop::DeadlinePassed)) => ErrorKind::DeadlinePassed,
                graph::Error::Tensor(Stopped(_)) => ErrorKind::Cancelled,
                _ => ErrorKind::Invalid,
            },
            Self::Input(_) | Self::FixedSize { .. } | Self::NotFinite { .. } | Self::ContextFull { .. } => {
                ErrorKind::Invalid
            }
            Self::Unsupported(_) | Self::NoF64 { .. } => ErrorKind::Unsupported,
            Self::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            Self::DeviceLost { .. } => ErrorKind::DeviceLost,
            Self::Device { .. } | Self::Kernel { .. } | Self::DeviceUnavailable { .. } => ErrorKind::Device,
            Self::File { .. } | Self::Hub { .. } => ErrorKind::File,
            Self::Import { kind, .. } => *kind,
        }
    }

    /// A failure of the device called `device`.
    pub fn device(device: impl Into<String>, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Device { device: device.into(), cause: cause.into() }
    }

    /// A failure to read or write the file at `path`.
    pub fn file(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }

    /// The node `origin` met a value that it cannot take, such as an index out of range.
    pub fn invalid(origin: &Origin, message: impl Into<String>) -> Self {
        graph::Error::Invalid(message.into()).at(origin).into()
    }

    /// Blames the node `origin`, if the error is the graph's and names none yet.
    pub fn at(self, origin: &Origin) -> Self {
        if let Self::Graph(error) = self { error.at(origin).into() } else { self }
    }

    /// Whether the model is sound and ferrule, or the chosen device, lacks something that it needs.
    pub fn is_unsupported(&self) -> bool {
        self.kind() == ErrorKind::Unsupported
    }

    pub(crate) fn lacks_memory(&self) -> bool {
        matches!(self.kind(), ErrorKind::OutOfMemory | ErrorKind::OverBudget)
    }
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        Self::Graph(stop.into())
    }
}

impl From<tensor_core::Error> for Error {
    fn from(error: tensor_core::Error) -> Self {
        match error {
            tensor_core::Error::File { path, reason } => Self::File { path, reason },
            _ => Self::Graph(error.into()),
        }
    }
}
