//! Runs ferrule graphs on any GPU with Vulkan 1.2.
//!
//! Kernels are written in cubecl, and compiled to SPIR-V when a graph first needs them. Each plan records its
//! dispatches once, so a warm run only submits them. The Vulkan loader is opened at run time: a program that links
//! this crate starts on any machine, and gets [`Error::NoDriver`] where there is no driver.
//!
//! ```
//! use ferrule_backend_vulkan::Vulkan;
//! use ferrule_runtime::{eval, graph::Tensor};
//!
//! let a = Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
//! let square = eval(&Vulkan::new()?, [&a, &a], |[a, b]| a.matmul(b))?;
//! assert_eq!(square.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! | --- | --- |
//! | List and open devices | [`Vulkan`] |
//! | Turn on validation, or do without a feature | [`DeviceOptions`] |
//! | Write a kernel of your own | [`custom`] |
//!
//! # The source
//!
//! | Module | Job |
//! | --- | --- |
//! | `backend`, `executable`, `weights` | Compile a graph: schedule it, and upload its prepacked weights |
//! | `plan` | Bind sizes: lay out memory, record the dispatches, and reuse them while a KV cache grows |
//! | `checks` | Find out which of its features a device computes rightly |
//! | `probes`, `rates` | Ask the device what it does not report: the layout of its tensor cores, and its speeds |
//! | `lower` | Choose each step's kernel and tile configuration |
//! | `kernels` | GEMM, GEMV, convolution, flash attention, norms, reductions, sort and indexing |
//! | `access`, `scalar` | Strided loads and stores, fused prologues and epilogues, and scalar functions |
//! | `shader` | From a `#[cube]` function to SPIR-V and a pipeline |
//! | `driver` | Safe owners of Vulkan objects |

// Compiling a graph, and binding and running a plan.
mod backend;
mod checks;
mod context;
mod error;
mod executable;
mod half_precision;
mod int8_ranges;
mod options;
mod plan;
mod probes;
mod rates;
mod subnormals;
mod tensor;
mod transfer;
mod weights;

// From a step down to the driver.
mod access;
mod dispatches;
mod driver;
mod kernels;
mod lane;
mod link;
mod lower;
mod scalar;
mod shader;

pub mod custom;

pub use backend::Vulkan;
/// The language of kernels, in the version that [`custom`] needs.
pub use cubecl;
pub use error::Error;
pub use options::{DeviceOptions, Feature};

#[cfg(test)]
mod tests;
