//! What can go wrong while compiling or running.

use ferrule_graph::{Origin, Shape, tensor_core};

use crate::graph;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model could not be compiled or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph, or a node with these inputs, is at fault.
    #[error(transparent)]
    Graph(#[from] graph::Error),
    /// An input is unknown, missing, repeated, or of the wrong type or rank; or no output has a name that was given.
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
    /// The session's [`Interrupt`](crate::Interrupt) stopped the call.
    #[error("the call was interrupted")]
    Interrupted,
    /// The device failed: it is lost, out of memory, or its driver refused something.
    #[error("{device}: {cause}")]
    Device {
        /// The device's [`id`](crate::DeviceInfo::id).
        device: String,
        /// The backend's own error.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

impl Error {
    /// A failure of the device called `device`.
    pub fn device(device: impl Into<String>, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Device { device: device.into(), cause: cause.into() }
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
        match self {
            Self::Graph(error) => matches!(error.cause(), graph::Error::Unsupported(_)),
            _ => matches!(self, Self::Unsupported(_)),
        }
    }
}

impl From<tensor_core::Error> for Error {
    fn from(error: tensor_core::Error) -> Self {
        Self::Graph(error.into())
    }
}
