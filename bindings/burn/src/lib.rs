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
//! `ops` implements Burn's traits as tables, whose rows call the graph's builder or `lower`. `lazy` records those
//! calls, and compiles and runs them when a tensor is read.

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
