//! ferrule as a backend for [Burn](https://burn.dev) 0.21: [`Ferrule`] goes wherever a Burn program names its backend.
//!
//! ```
//! use burn_tensor::Tensor;
//! use ferrule_burn::{Ferrule, FerruleDevice};
//!
//! let x = Tensor::<Ferrule, 2>::from_floats([[1.0, 2.0], [3.0, 4.0]], &FerruleDevice::Cpu);
//! let y = x.clone().matmul(x) + 1.0;
//! assert_eq!(y.into_data().to_vec::<f32>().unwrap(), [8.0, 11.0, 16.0, 23.0]);
//! ```
//!
//! Execution is lazy: operations are recorded, and are compiled and run together when a tensor is read.
//!
//! | Module | Job |
//! | --- | --- |
//! | `backend`, `device` | Implement Burn's `Backend` and `Device` |
//! | `ops` | Implements Burn's operation traits, with one row of a table for each operation |
//! | `lower` | Lowers the operations that need more than one call of the graph builder |
//! | `lazy` | Records operations, and compiles, caches and runs their graphs |
//! | `convert`, `random` | Convert types and host tensors, and generate random tensors |

mod backend;
mod convert;
mod device;
mod lazy;
mod lower;
mod ops;
mod random;

pub use backend::Ferrule;
pub use device::FerruleDevice;
pub use ferrule_api::{Error, Options, Precision, Result, Tune};
pub use lazy::{FerruleTensor, Statistics, statistics};
pub use ops::NoQuantizedTensor;
