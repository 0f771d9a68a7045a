//! `ferrule._native`, the compiled half of the Python package. It moves arrays and releases the GIL; what users
//! import is in `python/ferrule`, with this module's stubs.
//!
#![doc = include_str!("../README.md")]

mod arrays;
mod errors;
mod interrupt;
mod language_model;
mod reports;
mod session;
mod settings;
mod types;
mod value;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        interrupt::Interrupt,
        language_model::{Generation, LanguageModel},
        reports::devices,
        session::Session,
        value::Value,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
