//! The packed form of a convolution's weights, for each algorithm.

use ferrule_tensor_core::{DType, Layout};

use super::algorithm::ConvAlgorithm;
use super::grouped::RotatedWeights;
use super::winograd::{pairs, weights, weights_1d};
use crate::engine::Engine;
use crate::gemm::{GemmType, PanelPacking};
use crate::memory::Address;
use crate::simd::SimdLevel;

/// How to pack a convolution's weights. Equal packings of the same data give the same result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvPacking(Form);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Form {
    Panels(PanelPacking),
    Rotated(RotatedWeights),
    Winograd(weights::TransformedWeights),
    PairWinograd(pairs::TransformedWeights),
    Winograd1d(weights_1d::TransformedWeights),
}

impl ConvPacking {
    /// The packing for `algorithm` of weights of `dtype`, whose axes are output channels, input channels of a group,
    /// height and width. For `BF16` the weights are given as `f32`.
    pub fn new(algorithm: ConvAlgorithm, layout: &Layout, dtype: DType, groups: usize, level: SimdLevel) -> Self {
        let gemm_type = GemmType::of(dtype);
        Self(match algorithm {
            ConvAlgorithm::Winograd if dtype == DType::F32 => {
                Form::Winograd(weights::TransformedWeights::new(layout, level))
            }
            ConvAlgorithm::Winograd => Form::PairWinograd(pairs::TransformedWeights::new(layout, dtype, level)),
            ConvAlgorithm::Winograd1d => Form::Winograd1d(weights_1d::TransformedWeights::new(layout, level)),
            ConvAlgorithm::Depthwise => Form::Rotated(RotatedWeights::new(layout, level)),
            ConvAlgorithm::Direct => {
                // One matrix for each group, whose K runs over the taps and then the input channels.
                let per_group = layout.shape()[0] / groups;
                let stride = layout.strides()[0];
                let mut axes = vec![(groups, stride * per_group as isize)];
                axes.extend(layout.permute(&[2, 3, 1]).axes());
                axes.push((per_group, stride));
                Form::Panels(PanelPacking::new(&Layout::new(axes, layout.offset()), 1, gemm_type, level).of_f32())
            }
        })
    }

    /// The size of the packed form, in 32-bit words.
    pub fn floats(&self) -> usize {
        match &self.0 {
            Form::Panels(form) => form.floats(),
            Form::Rotated(form) => form.floats(),
            Form::Winograd(form) => form.floats(),
            Form::PairWinograd(form) => form.floats(),
            Form::Winograd1d(form) => form.floats(),
        }
    }

    /// Packs the weights.
    ///
    /// # Safety
    /// The engine has the packing's level. `from` is the first weight, and `to` is aligned and valid for
    /// [`floats`](Self::floats) words.
    pub unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match &self.0 {
                Form::Panels(form) => form.pack(engine, from, to),
                Form::Rotated(form) => form.pack(engine, from, to),
                Form::Winograd(form) => form.pack(engine, from, to),
                Form::PairWinograd(form) => form.pack(engine, from, to),
                Form::Winograd1d(form) => form.pack(engine, from, to),
            }
        }
    }
}
