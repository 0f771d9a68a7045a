//! The facade over ferrule's crates: load a model, pick a device by name, run.
//!
//! ```
//! # #[cfg(all(feature = "onnx", feature = "cpu"))] {
//! use ferrule_api::{DType, Model, Tensor};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../assets/upscaler.onnx");
//! let session = Model::load(path)?.session("auto")?;
//! let outputs = session.run([("image", Tensor::zeros(DType::F32, [1, 3, 20, 30])?)])?;
//! assert_eq!(*outputs["upscaled"].shape(), [1, 3, 60, 90]);
//! # }
//! # Ok::<(), ferrule_api::Error>(())
//! ```
//!
//! A graph that is built in code runs the same way:
//!
//! ```
//! use ferrule_api::graph::{Builder, shape};
//! use ferrule_api::{DType, Options, Session, Tensor, backends};
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, shape![g.symbol("n")])?;
//! g.output("y", (x - 1.0)?.relu()?)?;
//! let session = Session::new(g.finish(), backends("auto", None)?, Options::default())?;
//! assert_eq!(session.run([("x", Tensor::vector(vec![0.5f32, 3.0]))])?["y"].to_vec::<f32>()?, [0.0, 2.0]);
//! # Ok::<(), ferrule_api::Error>(())
//! ```
//!
//! Whatever the `ferrule` program does, a call here does too: see [`inputs`], `check` and [`measure`].
//!
//! | Feature | Brings | Default |
//! | --- | --- | --- |
//! | `cpu` | the device `cpu` | yes |
//! | `vulkan` | the devices `vulkan:N`; without it, no GPU code is built | yes |
//! | `onnx` | `Model`, and test cases in the ONNX layout | yes |
//! | `files` | `.npy`, `.npz` and `.safetensors` in `tensor_core::files` | yes |
//! | `image` | pictures as tensors; with `onnx`, inputs from any kind of file | no |
//! | `hub` | `hf:` names | no |

#[cfg(feature = "onnx")]
pub mod check;
mod devices;
mod error;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "image")]
pub mod image;
pub mod inputs;
pub mod measure;
#[cfg(feature = "onnx")]
mod model;
#[cfg(feature = "image")]
mod outputs;

#[cfg(feature = "cpu")]
pub use ferrule_backend_cpu as cpu;
#[cfg(feature = "vulkan")]
pub use ferrule_backend_vulkan as vulkan;
#[cfg(feature = "onnx")]
pub use ferrule_onnx_import as onnx;
pub use ferrule_runtime::{self as runtime, Backend, Options, Outputs, Precision, Session, Stream, eval, graph};
pub use ferrule_tensor_core::{self as tensor_core, DType, Shape, Tensor};

pub use devices::{backends, devices};
pub use error::{Error, Result};
#[cfg(feature = "onnx")]
pub use model::Model;
#[cfg(feature = "image")]
pub use outputs::write_outputs;

/// What the name of a model on the Hugging Face hub starts with.
pub const HUB_PREFIX: &str = "hf:";
