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
    /// A slice has the wrong length.
    #[error("{operand} must have {expected} elements, not {actual}")]
    Length {
        /// Which slice it is.
        operand: &'static str,
        /// The length that its shape asks for.
        expected: usize,
        /// Its length.
        actual: usize,
    },
    /// A view has the wrong rank, or sizes that do not match the other operands.
    #[error("{operand} must have {expected}, not the shape {actual:?}")]
    Shape {
        /// Which view it is.
        operand: &'static str,
        /// What the kernel needs, in words.
        expected: String,
        /// Its shape.
        actual: Vec<usize>,
    },
    /// A view has strides that the kernel cannot read.
    #[error("the kernel cannot read {operand} with these strides: copy it to a row-major slice first")]
    NotContiguous {
        /// Which view it is.
        operand: &'static str,
    },
    /// A layout reaches outside its slice.
    #[error("a view of shape {shape:?} reaches outside the {len} elements of its slice")]
    OutOfBounds {
        /// The view's shape.
        shape: Vec<usize>,
        /// The slice's length.
        len: usize,
    },
    /// A shape has more elements than any memory could hold.
    #[error("the shape {shape:?} is too large")]
    TooLarge {
        /// The shape.
        shape: Vec<usize>,
    },
    /// A setting is out of range.
    #[error("{name} must be {expected}, not {value}")]
    Parameter {
        /// Which setting it is.
        name: &'static str,
        /// Its value.
        value: usize,
        /// What is allowed, in words.
        expected: String,
    },
    /// Memory ran out, or a [budget or an interrupt](ferrule_tensor_core::limits) stopped the work, or a tensor is unfit.
    #[error(transparent)]
    Tensor(#[from] ferrule_tensor_core::Error),
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        Self::Tensor(stop.into())
    }
}
