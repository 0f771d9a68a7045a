//! The safe interface: each type checks its operands, and then plans and runs a kernel of the low-level modules.

mod attention;
mod checks;
mod conv;
mod epilogue;
mod int8;
mod matrix;
mod quantized;
mod runner;
mod view;

pub use attention::{Attention, AttentionOptions};
pub use conv::{Conv2d, Conv2dOptions};
pub use epilogue::{Activation, CustomEpilogue, Epilogue};
pub use int8::Int8Matrix;
pub use matrix::PackedMatrix;
pub use quantized::QuantizedMatrix;
pub use view::TensorView;
