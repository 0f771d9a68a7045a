//! Element types, shapes, strided layouts and host tensors: the vocabulary that ferrule's crates share.
//!
//! A [`Tensor`] is an immutable, dense, row-major array that is cheap to clone. A [`Layout`] describes
//! any strided view of one. With the feature `files`, tensors are read from and written to NumPy and
//! safetensors files. With the feature `ndarray`, they convert to and from that crate's arrays.
//!
//! ```
//! use ferrule_tensor_core::{Layout, Tensor};
//!
//! let matrix = Tensor::new([2, 3], vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let transposed = matrix.select(&Layout::dense(matrix.shape()).permute(&[1, 0]))?;
//! assert_eq!(transposed.to_vec::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
//! # Ok::<(), ferrule_tensor_core::Error>(())
//! ```

pub mod blocks;
mod codes;
mod dtype;
mod error;
#[cfg(feature = "files")]
pub mod files;
mod index;
mod layout;
pub mod limits;
mod mapped;
mod ranges;
mod replace;
#[cfg(feature = "safetensors")]
pub mod safetensors_header;
mod scalar;
mod shape;
mod storage;
pub mod sync;
pub mod system;
mod tensor;

pub use bytes::Bytes;
pub use half::{bf16, f16};

pub use blocks::BlockFormat;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use index::{Index, Indices};
pub use layout::Layout;
pub use mapped::MappedFile;
pub use ranges::split_range;
pub use replace::replace_file;
pub use scalar::Scalar;
pub use shape::Shape;
pub use storage::HostBuffer;
pub use tensor::Tensor;
