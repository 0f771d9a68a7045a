//! The compute shaders. Each is a struct of arguments and a `#[cube]` function, and `lower` fills in the arguments.
//!
//! These words recur:
//!
//! - A *step* is one iteration of a kernel's main loop, along K in a GEMM and along the keys in attention.
//! - A *vector* is four elements, and a *chunk* is eight half-precision floats: one 16-byte load.
//! - A *pitch* is the distance between rows in shared memory. Most are odd, to avoid bank conflicts.
//! - cubecl calls a thread a *unit*, a subgroup (a warp) a *plane*, and a workgroup a *cube*.
//!
//! Paths that begin with `ggml/` are in the repository ggml-org/llama.cpp.

use cubecl::prelude::*;

pub(crate) mod coopmat;
pub(crate) mod decode_attention;
pub(crate) mod depthwise;
pub(crate) mod depthwise_rows;
pub(crate) mod flash_attention;
pub(crate) mod flash_decoding;
pub(crate) mod flash_tile;
pub(crate) mod gather_scatter;
pub(crate) mod gemm;
pub(crate) mod gemm_args;
pub(crate) mod gemm_tile;
pub(crate) mod gemv;
pub(crate) mod group_norm;
pub(crate) mod map;
pub(crate) mod naive_gemm;
pub(crate) mod norm;
pub(crate) mod panels;
pub(crate) mod quantized_gemv;
pub(crate) mod recurrent;
pub(crate) mod reduce;
pub(crate) mod reduction_group;
pub(crate) mod sort;
pub(crate) mod split_k;
pub(crate) mod split_softmax;
pub(crate) mod suppression;
pub(crate) mod window;
pub(crate) mod winograd;

// The element type and the vector width. A kernel registers both before its code is generated.
define_scalar!(pub(crate) Item);
define_size!(pub(crate) Width);

/// `f32` in the kernel's vector width.
type Lanes = Vector<f32, Width>;

/// Four `f32`.
type Float4 = Vector<f32, Const<4>>;
