//! The networks that are timed, with the same weights on every backend.

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::activation::relu;
use burn::tensor::backend::Backend;
use burn::tensor::{Tensor, TensorData};
use burn_core as burn;
use burn_nn::conv::{Conv2d, Conv2dConfig};
use burn_nn::pool::{AdaptiveAvgPool2dConfig, MaxPool2dConfig};
use burn_nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn_nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};

pub(crate) trait Network<B: Backend>: Module<B> {
    fn new(device: &B::Device) -> Self;
    fn forward(&self, input: TensorData, device: &B::Device) -> Tensor<B, 2>;

    fn seeded(device: &B::Device) -> Self {
        Self::new(device).map(&mut Seeded(fastrand::Rng::with_seed(1)))
    }
}

struct Seeded(fastrand::Rng);

impl<B: Backend> ModuleMapper<B> for Seeded {
    fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        parameter.map(|old| {
            let dims = old.dims();
            let count = old.shape().num_elements();
            let fan_in = if D == 2 { dims[0] } else { count / dims[0] };
            // A vector may be a variance, so it is positive.
            let middle = if D == 1 { 0.75 } else { 0.0 };
            let width = if D == 1 { 0.5 } else { (12.0 / fan_in as f32).sqrt() };
            let values: Vec<_> = (0..count).map(|_| middle + width * (self.0.f32() - 0.5)).collect();
            Tensor::from_data(TensorData::new(values, dims), &old.device()).set_require_grad(old.is_require_grad())
        })
    }
}

#[derive(Module, Debug)]
struct ConvNorm<B: Backend> {
    conv: Conv2d<B>,
    norm: BatchNorm<B>,
}

impl<B: Backend> ConvNorm<B> {
    fn new(channels: [usize; 2], size: usize, stride: usize, device: &B::Device) -> Self {
        let padding = PaddingConfig2d::Explicit(size / 2, size / 2, size / 2, size / 2);
        let conv = Conv2dConfig::new(channels, [size; 2]).with_stride([stride; 2]).with_padding(padding);
        Self { conv: conv.with_bias(false).init(device), norm: BatchNormConfig::new(channels[1]).init(device) }
    }

    fn forward(&self, x: Tensor<B, 4>) -> Tensor<B, 4> {
        self.norm.forward(self.conv.forward(x))
    }
}

#[derive(Module, Debug)]
struct BasicBlock<B: Backend> {
    first: ConvNorm<B>,
    second: ConvNorm<B>,
    shortcut: Option<ConvNorm<B>>,
}

#[derive(Module, Debug)]
pub(crate) struct ResNet18<B: Backend> {
    stem: ConvNorm<B>,
    blocks: Vec<BasicBlock<B>>,
    head: Linear<B>,
}

impl<B: Backend> Network<B> for ResNet18<B> {
    fn new(device: &B::Device) -> Self {
        let block = |&[from, to]: &[usize; 2]| BasicBlock {
            first: ConvNorm::new([from, to], 3, to / from, device),
            second: ConvNorm::new([to, to], 3, 1, device),
            shortcut: (from != to).then(|| ConvNorm::new([from, to], 1, 2, device)),
        };
        Self {
            stem: ConvNorm::new([3, 64], 7, 2, device),
            blocks: [64, 64, 64, 128, 128, 256, 256, 512, 512].array_windows().map(block).collect(),
            head: LinearConfig::new(512, 1000).init(device),
        }
    }

    fn forward(&self, input: TensorData, device: &B::Device) -> Tensor<B, 2> {
        let pool =
            MaxPool2dConfig::new([3, 3]).with_strides([2, 2]).with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1));
        let mut x = pool.init().forward(relu(self.stem.forward(Tensor::from_data(input, device))));
        for BasicBlock { first, second, shortcut } in &self.blocks {
            let residual = match shortcut {
                Some(layer) => layer.forward(x.clone()),
                None => x.clone(),
            };
            x = relu(second.forward(relu(first.forward(x))) + residual);
        }
        self.head.forward(AdaptiveAvgPool2dConfig::new([1, 1]).init().forward(x).flatten(1, 3))
    }
}

/// An encoder of MiniLM's size.
#[derive(Module, Debug)]
pub(crate) struct Encoder<B: Backend> {
    layers: TransformerEncoder<B>,
}

impl<B: Backend> Network<B> for Encoder<B> {
    fn new(device: &B::Device) -> Self {
        Self { layers: TransformerEncoderConfig::new(384, 1536, 12, 6).with_dropout(0.0).init(device) }
    }

    fn forward(&self, input: TensorData, device: &B::Device) -> Tensor<B, 2> {
        self.layers.forward(TransformerEncoderInput::new(Tensor::from_data(input, device))).flatten(0, 1)
    }
}
