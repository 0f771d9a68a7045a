//! The layers of neural networks, lowered to the graph's operations.

mod attention;
mod blocks;
mod borders;
mod deformable;
mod einsum;
mod elements;
mod fourier;
mod functions;
mod matmul;
mod pooling;
mod quantized;
mod random;
mod resampling;
mod transposed;
mod windows;

pub use blocks::BlockOrder;
pub use borders::PadMode;
pub use fourier::Fourier;
pub use resampling::{Interpolation, Resampling};

#[cfg(test)]
mod tests;
