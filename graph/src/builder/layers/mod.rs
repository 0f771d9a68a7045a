//! The layers of neural networks, lowered to the graph's operations.

mod attention;
mod blocks;
mod borders;
mod einsum;
mod elements;
mod matmul;
mod pooling;
mod quantized;
mod random;
mod resampling;
mod transposed;
mod windows;

pub use blocks::BlockOrder;
pub use borders::Border;
pub use resampling::{Interpolation, Resampling};

#[cfg(test)]
mod tests;
