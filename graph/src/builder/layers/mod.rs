//! The layers of neural networks, lowered to the graph's operations.

mod blocks;
mod borders;
mod elements;
mod matmul;
mod pooling;
mod transposed;
mod windows;

pub use blocks::BlockOrder;
pub use borders::Border;
