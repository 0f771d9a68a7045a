#![doc = include_str!("../README.md")]
//!
//! # The low-level interface
//!
//! A kernel is *planned* once for its sizes, and reserves scratch memory in a [`Workspace`](context::Workspace). Its
//! `unsafe` method `run` then takes a [`Context`](context::Context), raw addresses and an
//! [epilogue](epilogue::RawEpilogue). The safe types above are thin wrappers that show each step.
//!
//! | Modules | Job |
//! | --- | --- |
//! | [`gemm`], [`conv`], [`attention`] | The plans of the heavy kernels, and the packing of their weights |
//! | [`softmax`], [`norm`], [`group_norm`], [`rows`], [`copy`] | Norms and other kernels on rows, and strided copies |
//! | [`epilogue`] | Work that is fused before and after a kernel |
//! | [`context`], [`interrupt`] | Parallel loops and scratch memory for one run, and stopping it early |
//! | [`memory`], [`arena`] | Raw addresses, strided matrices and large buffers |
//! | [`simd`] | Vectors, their transcendental functions, and run-time dispatch |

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
pub mod group_norm;
pub mod interrupt;
pub mod memory;
pub mod norm;
mod pool;
pub mod rows;
mod safe;
pub mod simd;
pub mod softmax;
mod subnormals;

pub use affinity::{CoreSet, usable_cores};
pub use engine::{Engine, EngineOptions, ThreadSetup};
pub use error::{Error, Result};
pub use ferrule_tensor_core::blocks::WeightFormat;
pub use ferrule_tensor_core::{BlockFormat, DType, Layout, Tensor};
pub use safe::{
    Activation, Attention, AttentionOptions, Conv2d, Conv2dOptions, CustomEpilogue, Epilogue, Int8Matrix, PackedMatrix,
    QuantizedMatrix, TensorView,
};
pub use simd::SimdLevel;
