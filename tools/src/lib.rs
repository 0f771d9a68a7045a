//! The tooling of the `ferrule` program, for any program that is built on `ferrule-api`.
//!
//! | To | Use |
//! | --- | --- |
//! | Run test cases in the ONNX layout | [`check::cases`], [`check::run`] |
//! | Save what `ferrule_api::verify` found as such a case | [`check::write_case`] |
//! | Read the inputs of one data set | [`read_data_set`] |
//! | Draw a graph, coloured by kernel and device | [`dot`] |
//! | Write a run's outputs to a tensor file or an image | [`write_outputs`] |
//!
//! ```
//! use ferrule_api::graph::Builder;
//! use ferrule_api::image::Normalization;
//! use ferrule_api::{DType, Model, Tensor};
//! use ferrule_tools::{dot, write_outputs};
//!
//! let g = Builder::new();
//! g.output("y", g.input("x", DType::F32, [2])?.relu()?)?;
//! let graph = g.finish();
//! assert!(dot(&graph, None).starts_with("digraph"));
//!
//! let session = Model::from_graph(graph)?.session("reference")?;
//! let outputs = session.run([("x", Tensor::vector(vec![-1.0f32, 2.0]))])?;
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("y.npy");
//! write_outputs(&path, &outputs, &Normalization::default())?;
//! # Ok::<(), ferrule_api::Error>(())
//! ```

pub mod check;
mod data_set;
mod drawing;
mod outputs;
pub mod quantize;

pub use data_set::read_data_set;
pub use drawing::dot;
pub use outputs::write_outputs;
