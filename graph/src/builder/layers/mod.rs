//! The layers of neural networks, lowered to the graph's operations.

mod attention;
mod blocks;
mod conv;
mod conv_transpose;
mod deformable;
mod einsum;
mod fourier;
mod functions;
mod gather_scatter;
mod linear_algebra;
mod matmul;
mod padding;
mod pixel_shuffle;
mod pooling;
mod quantized;
mod quantized_weights;
mod random;
mod resampling;
mod selection;

pub use attention::AttentionMask;
pub use fourier::Fourier;
pub use padding::PadMode;
pub use pixel_shuffle::BlockOrder;
pub use quantized_weights::QuantizedWeights;
pub use resampling::{Interpolation, Resampling, Taps};

#[cfg(test)]
mod tests;
