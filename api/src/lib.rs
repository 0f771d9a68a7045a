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
//! Whatever the `ferrule` program does, a call here does too: see [`inputs`], `check`, [`measure`], [`verify`]
//! and [`Compilation`].
//!
//! | Feature | Brings | Default |
//! | --- | --- | --- |
//! | `cpu` | the device `cpu` | yes |
//! | `vulkan` | the devices `vulkan:N`; without it, no GPU code is built | yes |
//! | `onnx` | `.onnx` files, and test cases in the ONNX layout; modules load without it | yes |
//! | `files` | `.npy`, `.npz` and `.safetensors` in `tensor_core::files` | yes |
//! | `parallel` | splits over devices: `split` and `parallel` | yes |
//! | `train` | gradients and training: `train`; with `parallel`, on several devices | yes |
//! | `mpi` | and over processes; it needs an MPI library and libclang | no |
//! | `image` | pictures as tensors; with `onnx`, inputs from any kind of file | no |
//! | `hub` | `hf:` names | no |

#[cfg(feature = "onnx")]
pub mod check;
mod device;
mod devices;
mod drawing;
#[cfg(feature = "onnx")]
mod error;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "image")]
pub mod image;
pub mod inputs;
pub mod measure;
mod model;
#[cfg(feature = "image")]
mod outputs;
#[cfg(feature = "parallel")]
mod split;
#[cfg(feature = "train")]
pub mod train;
pub mod verify;

#[cfg(feature = "cpu")]
pub use ferrule_backend_cpu as cpu;
#[cfg(feature = "vulkan")]
pub use ferrule_backend_vulkan as vulkan;
#[cfg(feature = "onnx")]
pub use ferrule_onnx_import as onnx;
#[cfg(feature = "parallel")]
pub use ferrule_parallel as parallel;
pub use ferrule_runtime::graph::module::Module;
pub use ferrule_runtime::tune::Tune;
pub use ferrule_runtime::{
    self as runtime, Backend, Budget, Error, ErrorKind, Interrupt, Options, Outputs, Precision, Result, Session,
    Stream, eval, graph,
};
pub use ferrule_tensor_core::{self as tensor_core, DType, Shape, Tensor};

pub use device::Device;
pub use devices::{backends, devices};
pub use drawing::dot;
#[cfg(feature = "onnx")]
pub use error::onnx_error;
pub use model::{Compilation, Model, Summary};
#[cfg(feature = "image")]
pub use outputs::write_outputs;
#[cfg(feature = "parallel")]
pub use split::split;
#[cfg(feature = "mpi")]
pub use split::split_across;

/// What the name of a model on the Hugging Face hub starts with.
pub const HUB_PREFIX: &str = "hf:";
