//! Which kernel suits a convolution.

use ferrule_tensor_core::DType;

use super::grouped::fits_vectors;
use super::winograd::{chunking, one_dim, pairs, transforms};
use crate::simd::SimdLevel;

/// Beyond this size, the transformed weights of 1-D Winograd cost more in memory than they save in time.
const MAX_WINOGRAD_1D_BYTES: usize = 4 << 20;

/// A convolution kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvAlgorithm {
    /// Indirect GEMM, which takes any layer.
    Direct,
    /// For groups of as many output as input channels, of which a vector holds a whole number.
    Depthwise,
    /// F(4×4, 3×3) for `f32` and F(2×2, 3×3) for integers and `bf16`: 3×3 windows without stride, dilation or groups.
    Winograd,
    /// Winograd along the width only: `f32` windows of three or more taps, without groups or a horizontal stride.
    Winograd1d,
}

/// What is known of a convolution before the size of its input is. Pairs hold the vertical value first.
#[derive(Clone, Copy, Debug)]
pub struct ConvLayer {
    /// The type of the input: `F32`, `I16`, `U8`, or `BF16` at a level that [has that](SimdLevel::has_bf16). Several
    /// groups of `BF16` have an even number of channels each, unless the layer is depthwise.
    pub dtype: DType,
    /// The shape of the weights: output channels, input channels of a group, height and width.
    pub weights: [usize; 4],
    /// The number of groups.
    pub groups: usize,
    /// The strides.
    pub strides: [usize; 2],
    /// The dilations.
    pub dilations: [usize; 2],
    /// The size of the output, or an estimate of it.
    pub output_estimate: [usize; 2],
    /// The width of the output, if it is certain.
    pub output_width: Option<usize>,
    /// Whether Winograd's algorithm may be used. Its rounding errors are larger than those of a direct sum.
    pub allows_winograd: bool,
}

impl ConvAlgorithm {
    /// The fastest kernel for a layer.
    pub fn select(layer: &ConvLayer, level: SimdLevel) -> Self {
        let may_transform = layer.allows_winograd && layer.groups == 1;
        let is_float = layer.dtype.is_float();
        if may_transform && suits_winograd(layer, level) {
            Self::Winograd
        } else if may_transform && suits_winograd_1d(layer) {
            Self::Winograd1d
        } else if layer.groups > 1 && is_float && fits_vectors(layer.weights[0] / layer.groups, layer.weights[1], level)
        {
            Self::Depthwise
        } else {
            Self::Direct
        }
    }

    /// Whether a layer of `F32` has a kernel in `BF16` at this level, and is faster with that.
    pub fn gains_from_bf16(layer: &ConvLayer, level: SimdLevel) -> bool {
        match Self::select(layer, level) {
            _ if !level.has_bf16() => false,
            Self::Depthwise => true,
            Self::Direct => layer.groups == 1 || layer.weights[1].is_multiple_of(2),
            // Vectors of `bf16` alone only halve the multiplications, where Winograd's algorithm quarters them.
            Self::Winograd => level == SimdLevel::Amx || pairs::is_supported(DType::BF16, layer.weights[1], level),
            Self::Winograd1d => true,
        }
    }
}

/// The transforms must be cheap beside the GEMMs, and there must be enough tiles to pay for reading weights that are
/// four times as large.
fn suits_winograd(layer: &ConvLayer, level: SimdLevel) -> bool {
    let [out_channels, channels, height, width] = layer.weights;
    let is_plain_3x3 = [height, width] == [3, 3] && layer.strides == [1, 1] && layer.dilations == [1, 1];
    let [lines, pixels] = layer.output_estimate;
    let side = if layer.dtype == DType::BF16 { pairs::SIDE } else { transforms::SIDE };
    let tiles = (lines / side).saturating_mul(pixels / side);
    let has_kernel = layer.dtype == DType::F32 || pairs::is_supported(layer.dtype, channels, level);
    is_plain_3x3 && has_kernel && channels >= 16 && out_channels >= 8 && tiles >= 9
}

fn suits_winograd_1d(layer: &ConvLayer) -> bool {
    let [out_channels, channels, height, width] = layer.weights;
    let dilation = layer.dilations[1];
    if layer.dtype != DType::F32 || channels < 16 || width < 3 || layer.strides[1] != 1 || dilation > one_dim::MAX_TILES
    {
        return false;
    }
    let chunking = chunking::Chunking::of(width);
    let factors = [chunking::POINTS, height, chunking.chunks, channels, out_channels];
    let bytes = factors.into_iter().fold(size_of::<f32>(), usize::saturating_mul);
    let is_long = layer.output_width.is_none_or(|pixels| pixels >= 2 * chunking.outputs * dilation);
    is_long && bytes <= MAX_WINOGRAD_1D_BYTES
}
