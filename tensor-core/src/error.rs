//! Errors of host tensors and tensor files.

use std::path::PathBuf;

use crate::blocks::WeightFormat;
use crate::{BlockFormat, DType, Index, Shape};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A tensor could not be made, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants and their fields")]
pub enum Error {
    #[error("{dtype} {shape} needs {needed} bytes, but {given} were given")]
    Length { dtype: DType, shape: Shape, needed: usize, given: usize },
    #[error("cannot reshape {from} to {to}")]
    Reshape { from: Shape, to: Shape },
    #[error("the tensor holds {actual}, not {wanted}")]
    Type { wanted: DType, actual: DType },
    #[error("the size of {dtype} {shape} overflows the address space")]
    TooLarge { dtype: DType, shape: Shape },
    #[error("out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory { bytes: usize },
    #[error(transparent)]
    Stopped(#[from] crate::limits::Stop),
    #[error("a view of shape {view} reaches outside the {elements} elements of its tensor")]
    OutOfBounds { view: Shape, elements: usize },
    #[error("the view of shape {view} is a slice beyond the ends of an axis, or a broadcast that does not fit")]
    InvalidView { view: Shape },
    #[error("{dtype} {shape} does not end in whole {format} blocks of {} bytes", format.bytes)]
    NotBlocks { format: BlockFormat, dtype: DType, shape: Shape },
    #[error("a weight is not finite, or too large for {format}")]
    OutOfRange { format: BlockFormat },
    #[error("tensors of the shapes {shapes:?} are no weights in {format:?} that can be packed")]
    NotWeights { format: WeightFormat, shapes: Vec<Shape> },
    #[error("there is no axis {axis} in the shape {shape}")]
    Axis { axis: i64, shape: Shape },
    #[error("the shape {shape} has no part {indices:?}")]
    Index { indices: Vec<Index>, shape: Shape },
    #[error("cannot take {wanted} elements along axis {axis} of the shape {shape}")]
    TooFew { wanted: usize, axis: usize, shape: Shape },
    #[error("cannot join {} {} and {} {}", dtypes[0], shapes[0], dtypes[1], shapes[1])]
    Join { dtypes: [DType; 2], shapes: Box<[Shape; 2]> },
    #[error("the bytes are not {count} strings in UTF-8")]
    NotStrings { count: usize },
    #[error("{text:?} is not a number of the type {dtype}")]
    NotANumber { text: String, dtype: DType },
    #[error("there are no tensors to join")]
    NothingToJoin,
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
}
