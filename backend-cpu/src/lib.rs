//! Runs ferrule graphs on the host's processor, with SIMD kernels chosen at run time.
//!
//! AVX-512, AVX2 and NEON have kernels of their own; every other processor gets a portable set. GEMM, convolution,
//! attention and the thread pool are in `ferrule-cpu-kernels`. This crate turns a schedule into launches of those, and
//! compiles the scalar programs that are fused around them.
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
//!
//! # Where things are
//!
//! Each module uses only those in later rows.
//!
//! | Modules | Job |
//! | --- | --- |
//! | `backend`, `executable` | The runtime's traits |
//! | `plan` | A graph with its sizes bound, and one run of it |
//! | `compiled` | What the plans of a graph share |
//! | `ops` | For each operation, from a scheduled kernel to a launch |
//! | `epilogue`, `prologue`, `packed_input` | What is fused around a GEMM or a convolution, and its packed operand |
//! | `map`, `chain` | The two interpreters of scalar programs: over blocks in cache, and over tiles in registers |
//! | `binder`, `frame`, `view` | A kernel's operands, while it is bound and while it runs |
//! | `weights`, `packing` | Constant weights in packed form |
//! | `kv_cache`, `buffer_pool`, `mutable_tensor`, `isolation` | The memory of inputs and outputs |

#![allow(unsafe_code, reason = "kernels work on raw memory, which `MemoryPlan` has checked when binding")]

mod backend;
mod bf16;
mod binder;
mod buffer_pool;
mod chain;
mod compiled;
mod epilogue;
mod executable;
mod frame;
mod host;
mod isolation;
mod map;
mod mutable_tensor;
mod number;
mod ops;
mod packed_input;
mod packing;
mod plan;
mod program;
mod prologue;
mod view;
mod weights;

pub use backend::{Cpu, CpuOptions};
pub use ferrule_cpu_kernels::SimdLevel;
