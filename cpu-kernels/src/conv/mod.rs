//! 2-D convolution and pooling of channels-last (NHWC) images. A 1-D signal is an image of height 1.
//!
//! [`ConvAlgorithm::select`] picks a kernel, [`ConvPacking`] packs the weights for it, and [`ConvPlan`] runs it. An
//! epilogue sees the results as a matrix of all pixels by the output channels.
//!
//! In these modules a *line* is a row of pixels, since *row* means a row of a GEMM, and a *tap* is one position of a
//! window.

mod algorithm;
mod depthwise;
mod direct;
mod grouped;
mod packing;
mod plan;
mod shape;
mod winograd;

pub use self::algorithm::{ConvAlgorithm, ConvLayer};
pub use self::depthwise::{PoolKind, PoolPlan};
pub use self::packing::ConvPacking;
pub use self::plan::ConvPlan;
pub use self::shape::{ConvAxis, ConvShape};
