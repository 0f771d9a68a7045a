//! Winograd convolution: the minimal filtering algorithms F(m, r), as derived in the README of andravin/wincnn.
//!
//! The output is cut into tiles. The inputs of each tile, and each filter, are transformed to a few interpolation
//! *points*. At each point the layer is a plain GEMM of tiles by output channels, and a last transform turns a tile's
//! GEMM results into its pixels. A task takes a few tiles through all three stages, so that nothing between them leaves
//! the cache.
//!
//! | Form | Driver | Transforms | Weights |
//! | --- | --- | --- | --- |
//! | F(4×4, 3×3), `f32` | [`two_dim`] | [`transforms`] | [`weights`] |
//! | F(2×2, 3×3), integers and `bf16` | [`two_dim`] | [`pairs`] | [`pairs`] |
//! | F(6, 3), F(5, 4), F(4, 5), `f32` | [`one_dim`] | [`transforms_1d`] | [`weights_1d`] |
//!
//! The drivers share their buffers, tasks and GEMMs in [`pipeline`], and the direct [`fallback`] for ill-scaled tiles.

pub(super) mod chunking;
mod fallback;
pub(super) mod one_dim;
pub(super) mod pairs;
mod pipeline;
pub(super) mod transforms;
mod transforms_1d;
pub(super) mod two_dim;
pub(super) mod weights;
pub(super) mod weights_1d;
