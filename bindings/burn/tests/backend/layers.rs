//! Networks of burn-nn under `Autodiff` and burn-optim.

use burn::module::{AutodiffModule, Module};
use burn_autodiff::Autodiff;
use burn_core as burn;
use burn_nn::conv::{Conv2d, Conv2dConfig};
use burn_nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn_nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn_optim::{AdamConfig, GradientsParams, Optimizer};
use burn_tensor::activation::relu;
use burn_tensor::backend::Backend;
use burn_tensor::module::{adaptive_avg_pool2d, avg_pool2d, conv2d, deform_conv2d, interpolate, max_pool2d};
use burn_tensor::ops::{ConvOptions, DeformConvOptions, InterpolateMode, InterpolateOptions};
use burn_tensor::{Tensor, TensorData};
use ferrule_burn::{Ferrule, FerruleDevice, statistics};

use crate::{CPU, assert_close, noise, values};

type Training = Autodiff<Ferrule>;

#[derive(Module, Debug)]
struct Network<B: Backend> {
    conv: Conv2d<B>,
    norm: BatchNorm<B>,
    head: Linear<B>,
}

impl<B: Backend> Network<B> {
    fn forward(&self, x: Tensor<B, 4>) -> Tensor<B, 2> {
        let x = relu(self.norm.forward(self.conv.forward(x)));
        self.head.forward(max_pool2d(x, [2; 2], [2; 2], [0; 2], [1; 2], false).flatten(1, 3))
    }
}

/// Overfits one batch, and then checks that packed weights give the same results as unpacked ones.
fn train(device: &FerruleDevice) {
    let mut network = Network::<Training> {
        conv: Conv2dConfig::new([2, 8], [3, 3]).init(device),
        norm: BatchNormConfig::new(8).init(device),
        head: LinearConfig::new(32, 3).init(device),
    };
    let x = noise([6, 2, 6, 6]).to_device(device);
    let y = noise([6, 3]).to_device(device);
    let mut optimizer = AdamConfig::new().init();
    let mut history = Vec::new();
    for _ in 0..60 {
        let loss = (network.forward(Tensor::from_inner(x.clone())) - Tensor::from_inner(y.clone())).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &network);
        network = optimizer.step(0.01, network, gradients);
        history.push((loss.into_scalar(), statistics().compilations));
    }
    assert!(history[59].0 < history[0].0 / 10.0, "{history:?}");
    assert_eq!(history[59].1, history[3].1, "{history:?}");

    let network = network.valid();
    let results: Vec<_> = (0..4).map(|_| values(network.forward(x.clone()))).collect();
    assert!(statistics().packed_runs > 0);
    assert_close(&results[3], &results[0]);
}

#[test]
fn a_convolutional_network_learns() {
    train(CPU);
}

#[cfg(feature = "vulkan")]
#[test]
fn a_convolutional_network_learns_on_vulkan() {
    train(&"vulkan".parse().unwrap());
}

#[test]
fn an_encoder_ignores_what_is_masked() {
    let encoder = TransformerEncoderConfig::new(16, 32, 2, 2).init::<Ferrule>(CPU);
    let x = noise([1, 5, 16]);
    let short = values(encoder.forward(TransformerEncoderInput::new(x.clone().narrow(1, 0, 3))));
    for _ in 0..4 {
        let mask = Tensor::from_data(TensorData::from([[false, false, false, true, true]]), CPU);
        let long = encoder.forward(TransformerEncoderInput::new(x.clone()).mask_pad(mask));
        assert_close(&values(long.narrow(1, 0, 3)), &short);
    }
    assert!(statistics().packed_runs > 0);
}

/// For a linear `f`, the gradient of `f(x) · y` with respect to `x` has a dot product with `x` of `f(x) · y`.
#[test]
fn gradients_are_adjoint_to_their_layers() {
    type Image = Tensor<Training, 4>;
    fn resized(x: Image, mode: InterpolateMode) -> Image {
        interpolate(x, [5, 11], InterpolateOptions::new(mode).with_align_corners(false))
    }
    fn convolved(x: Image, weights: Image, groups: usize) -> Image {
        conv2d(x, weights, None, ConvOptions::new([2, 1], [1, 3], [1, 2], groups))
    }
    let layers: [fn(Image) -> Image; 8] = [
        |x| resized(x, InterpolateMode::Bilinear),
        |x| resized(x, InterpolateMode::Bicubic),
        |x| resized(x, InterpolateMode::Lanczos3),
        |x| adaptive_avg_pool2d(x, [3, 4]),
        |x| avg_pool2d(x, [3; 2], [2; 2], [1; 2], false, true),
        |x| convolved(x, Tensor::from_inner(noise([6, 2, 3, 2])), 2),
        |x| convolved(Tensor::from_inner(noise([3, 8, 9, 12])), x, 2),
        // The weights depend on the input, but their gradient is detached.
        |x| convolved(x.clone(), x.detach(), 1),
    ];
    for layer in layers {
        let x = Image::from_inner(noise([2, 4, 8, 7])).require_grad();
        let result = layer(x.clone());
        let total = (Image::from_inner(noise(result.dims())) * result).sum();
        let gradient = x.grad(&total.backward()).unwrap();
        assert_close(&values((gradient * x.inner()).sum()), &values(total.inner()));
    }
}

/// Offsets usually start at zero, where interpolation has a kink.
#[test]
fn offsets_of_zero_have_the_gradient_of_small_ones() {
    let x = noise([1, 2, 4, 4]);
    let weights = noise([3, 2, 2, 2]);
    let gradient = |value: f32| {
        let offsets = Tensor::<Training, 4>::full([1, 8, 3, 3], value, CPU).require_grad();
        let x = Tensor::from_inner(x.clone());
        let weights = Tensor::from_inner(weights.clone());
        let options = DeformConvOptions::new([1; 2], [0; 2], [1; 2], 1, 1);
        let total = deform_conv2d(x, offsets.clone(), weights, None, None, options).sum();
        values(offsets.grad(&total.backward()).unwrap())
    };
    assert!(gradient(0.0).iter().any(|slope| slope.abs() > 0.01));
    assert_close(&gradient(0.0), &gradient(1e-6));
}
