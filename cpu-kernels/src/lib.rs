//! SIMD kernels for neural networks, with their thread pool.

#![allow(unsafe_code, reason = "kernels work on raw memory and use SIMD intrinsics")]

mod affinity;
pub mod arena;
pub mod attention;
pub mod context;
pub mod conv;
pub mod copy;
mod engine;
pub mod epilogue;
mod error;
pub mod gemm;
pub mod interrupt;
pub mod memory;
pub mod norm;
mod pool;
pub mod rows;
pub mod simd;
pub mod softmax;
mod subnormals;

pub use affinity::{CoreSet, usable_cores};
pub use engine::{Engine, EngineOptions, ThreadSetup};
pub use error::{Error, Result};
pub use simd::SimdLevel;
