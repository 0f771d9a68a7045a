//! `ferrule._native`, the compiled half of the Python package. It moves arrays and releases the GIL; what users
//! import is in `python/ferrule`, with this module's stubs.
//!
#![doc = include_str!("../README.md")]

mod arrays;
mod buffer;
mod dlpack;
mod errors;
mod feeds;
mod fork;
mod gpu;
mod interrupt;
mod language_model;
mod outputs;
mod reports;
mod session;
mod settings;
mod source;
mod spare;
mod stream;
mod targets;
mod types;
mod value;

// Linked only for the functions that it exports to ONNX Runtime.
use ferrule_onnxruntime as _;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        buffer::Buffer,
        gpu::Gpu,
        interrupt::Interrupt,
        language_model::{Generation, LanguageModel},
        reports::devices,
        session::{Session, free_idle_memory, read_metadata},
        stream::Stream,
        types::{describe, element_type},
        value::Value,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        ferrule_api::logging::start();
        Ok(())
    }
}
