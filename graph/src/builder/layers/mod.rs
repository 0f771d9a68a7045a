//! The layers of neural networks, lowered to the graph's operations.

mod matmul;
mod windows;
