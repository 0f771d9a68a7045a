//! Errors in building or interpreting a graph.

use crate::Origin;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A graph could not be built or evaluated.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Types, shapes, axes or values do not fit the operation.
    #[error("{0}")]
    Invalid(String),
    /// The request is valid, but ferrule does not implement it, or it exceeds a [limit](crate::limits).
    #[error("{0}")]
    Unsupported(String),
    /// The graph's structure depends on its inputs, so it can be built only for an [`Example`](crate::Example).
    #[error("the graph's form depends on its inputs, which are not known yet")]
    NeedsExample,
    /// A module was compiled with no variant that holds for a call.
    #[error("the module has no variant for these inputs: {}", reasons.join("; another variant: "))]
    NoVariant {
        /// For each variant, the assumption that the call breaks.
        reasons: Vec<String>,
    },
    /// A tensor could not be made.
    #[error(transparent)]
    Tensor(#[from] ferrule_tensor_core::Error),
    /// An error in a node of the source model.
    #[error("{origin}: {cause}")]
    Node {
        /// The node.
        origin: Origin,
        /// What went wrong there.
        cause: Box<Error>,
    },
}

impl Error {
    /// Attributes the error to the node `origin`, unless it already names one.
    pub fn at(self, origin: &Origin) -> Self {
        let cause = match (self, origin.assertion()) {
            (blamed @ Self::Node { .. }, _) => return blamed,
            (Self::Invalid(_), Some(message)) => Self::Invalid(message.into()),
            (cause, _) => cause,
        };
        Self::Node { origin: origin.clone(), cause: Box::new(cause) }
    }

    /// An error with the same message, and of the same kind where that can be copied.
    pub(crate) fn duplicate(&self) -> Self {
        match self {
            Self::Node { origin, cause } => Self::Node { origin: origin.clone(), cause: Box::new(cause.duplicate()) },
            Self::Unsupported(message) => Self::Unsupported(message.clone()),
            Self::NeedsExample => Self::NeedsExample,
            &Self::Tensor(ferrule_tensor_core::Error::Stopped(stop)) => stop.into(),
            &Self::Tensor(ferrule_tensor_core::Error::OutOfMemory { bytes }) => {
                ferrule_tensor_core::Error::OutOfMemory { bytes }.into()
            }
            other => Self::Invalid(other.to_string()),
        }
    }

    /// The underlying error, without the node that it is attributed to.
    pub fn cause(&self) -> &Self {
        match self {
            Self::Node { cause, .. } => cause.cause(),
            _ => self,
        }
    }
}

impl From<ferrule_tensor_core::limits::Stop> for Error {
    fn from(stop: ferrule_tensor_core::limits::Stop) -> Self {
        Self::Tensor(stop.into())
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)*)));
        }
    };
}

pub(crate) use ensure;
