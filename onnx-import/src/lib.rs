//! Reads ONNX models into ferrule graphs.
//!
//! A [`Model`] maps its file and checks it. As a [`Source`](ferrule_graph::Source) it then lowers the operators to
//! the few of [`ferrule_graph`], with symbolic sizes, so that one graph serves every batch and length. Weights stay
//! in the file.
//!
//! ```
//! use ferrule_graph::{DType, Source, Tensor, interpret};
//! use ferrule_onnx_import::Model;
//!
//! let model = Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../assets/upscaler.onnx"))?;
//! assert!(model.summary().unsupported.is_empty());
//! let graph = model.graph(None)?;
//! let outputs = interpret(&graph, &[Tensor::zeros(DType::F32, [1, 3, 4, 4])?])?;
//! assert!(outputs[0].shape()[2] > 4);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod custom;
mod definition;
mod error;
mod file;
mod lower;
mod model;
mod ops;
mod quantize;
mod summary;
mod weights;

pub use custom::Node;
pub use definition::{AttributeValue, GraphDefinition, NodeDefinition};
pub use error::{Error, Result};
pub use file::{ExternalData, decode_tensor, element_type, encode_tensor, external_files, read_tensor, read_value};
pub use lower::copy_example;
pub use model::Model;
pub use ops::has_operator;
pub use quantize::{Deviation, Quantization};

#[cfg(test)]
mod tests;
