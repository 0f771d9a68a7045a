//! Inputs for a model: generated, or read from a file.

#[cfg(all(feature = "onnx", feature = "image"))]
mod file;

pub use ferrule_measure::inputs::*;
#[cfg(all(feature = "onnx", feature = "image"))]
pub use file::from_file;
