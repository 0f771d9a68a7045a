//! Runs ferrule graphs on the host's processor, with SIMD kernels chosen at run time.
//!
//! AVX-512, AVX2 and NEON have kernels of their own; every other processor gets a portable set.
//!
//! ```
//! use ferrule_backend_cpu::Cpu;
//! use ferrule_runtime::{eval, graph::Tensor};
//!
//! let a = Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
//! let square = eval(&Cpu::new()?, [&a, &a], |[a, b]| a.matmul(b))?;
//! assert_eq!(square.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
//! # Ok::<(), ferrule_runtime::Error>(())
//! ```

#![allow(unsafe_code, reason = "kernels work on raw memory, which `MemoryPlan` has checked when binding")]

mod backend;
mod chain;
mod conv;
mod copy;
mod cores;
mod epilogue;
mod executable;
mod gemm;
mod growing;
mod isolation;
mod kernels;
mod launch;
mod machine;
mod map;
mod memory;
mod number;
mod plan;
mod pool;
mod prologue;
mod resident;
mod simd;
mod spares;
mod watch;
mod weights;

pub use backend::Cpu;
pub use simd::SimdLevel;
