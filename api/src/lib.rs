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
//! | To | Use |
//! | --- | --- |
//! | Load, inspect and save a model | [`Model`], [`Compilation`] |
//! | List and open devices | [`devices()`], [`backends`] |
//! | Compile a model once, and run it from any thread | [`Session`], [`Options`] |
//! | Keep state, such as a KV cache, on the device between runs | [`Stream`] |
//! | Run many models on one device, each compiled at its first call | [`Device`] |
//! | Limit memory and time | [`Budget`], [`Interrupt`] |
//! | Generate inputs, or read them from files | [`inputs`] |
//! | Time and profile a session | [`measure`] |
//! | Compare a device with the reference interpreter | [`verify`] |
//!
//! Models, devices, sessions and training all fail with the one [`Error`], into which `?` also converts the errors of
//! graphs and tensors. The crate `ferrule-tools` adds ONNX test cases, drawings and output files.
//!
//! | Feature | Brings | Default |
//! | --- | --- | --- |
//! | `cpu` | the device `cpu` | yes |
//! | `vulkan` | the devices `vulkan:N`; without it, no GPU code is built | yes |
//! | `onnx` | reading and writing `.onnx` files; modules load without it | yes |
//! | `files` | `.npy`, `.npz` and `.safetensors` in `tensor_core::files` | yes |
//! | `nn` | layers and weights by name: `nn` | yes |
//! | `parallel` | splits over devices: `split` and `parallel` | yes |
//! | `train` | gradients and training: `train`; with `parallel`, on several devices | yes |
//! | `mpi` | and over processes; it needs an MPI library and libclang | no |
//! | `llm` | language models: `llm` | no |
//! | `schema` | and output that is constrained to a JSON schema | no |
//! | `image` | images as tensors; with `onnx`, inputs from any kind of file | no |
//! | `suite` | `runtime::suite`, which tests a device against the reference interpreter | no |
//! | `logging` | a logger for standard error | no |
//! | `ndarray` | tensors to and from the arrays of `ndarray` | no |
//! | `hub` | `hf:` names | no |

mod device;
mod devices;
#[cfg(feature = "onnx")]
mod error;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "image")]
pub mod image;
pub mod inputs;
#[cfg(feature = "llm")]
pub mod llm;
#[cfg(feature = "logging")]
pub mod logging;
mod model;
#[cfg(feature = "parallel")]
mod split;
#[cfg(feature = "train")]
pub mod train;

#[cfg(feature = "cpu")]
pub use ferrule_backend_cpu as cpu;
#[cfg(feature = "vulkan")]
pub use ferrule_backend_vulkan as vulkan;
pub use ferrule_measure as measure;
#[cfg(feature = "nn")]
pub use ferrule_nn as nn;
#[cfg(feature = "onnx")]
pub use ferrule_onnx_export as onnx_export;
#[cfg(feature = "onnx")]
pub use ferrule_onnx_import as onnx;
#[cfg(feature = "parallel")]
pub use ferrule_parallel as parallel;
pub use ferrule_runtime::graph::module::Module;
pub use ferrule_runtime::tune::Tune;
pub use ferrule_runtime::{
    self as runtime, Backend, Budget, Error, ErrorKind, Interrupt, Options, Outputs, Precision, Result, Session,
    Stream, eval, eval_many, graph, verify,
};
pub use ferrule_tensor_core::{self as tensor_core, DType, Index, Shape, Tensor};

pub use device::Device;
pub use devices::{backends, devices};
#[cfg(feature = "onnx")]
pub use error::onnx_error;
pub use model::{Compilation, Model, Summary};
#[cfg(feature = "parallel")]
pub use split::split;
#[cfg(feature = "mpi")]
pub use split::split_across;

/// What the name of a model on the Hugging Face hub starts with.
pub const HUB_PREFIX: &str = "hf:";
