//! The shaders. Each is a struct of arguments and a `#[cube]` function; `lower` fills in the arguments.

use cubecl::prelude::*;

pub(crate) mod coopmat;
pub(crate) mod decode_attention;
pub(crate) mod depthwise;
pub(crate) mod flash_attention;
pub(crate) mod flash_decoding;
pub(crate) mod flash_tile;
pub(crate) mod gather_scatter;
pub(crate) mod gemm;
pub(crate) mod gemm_args;
pub(crate) mod gemm_tile;
pub(crate) mod gemv;
pub(crate) mod map;
pub(crate) mod naive_gemm;
pub(crate) mod norm;
pub(crate) mod quantized;
pub(crate) mod reduce;
pub(crate) mod reduction_group;
pub(crate) mod sort;
pub(crate) mod split_k;
pub(crate) mod window;
pub(crate) mod winograd;

// Each kernel that uses these says what they stand for before it is generated.
define_scalar!(pub(crate) Item);
define_size!(pub(crate) Width);

type Lanes = Vector<f32, Width>;
