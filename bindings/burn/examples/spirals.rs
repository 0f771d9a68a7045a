//! Trains a small network to tell three spirals apart, with burn-nn and burn-optim.
//!
//! ```sh
//! cargo run --release --package ferrule-burn --example spirals -- [auto|cpu|vulkan|vulkan:N]
//! ```

use std::f32::consts::TAU;

use burn::module::{AutodiffModule, Module};
use burn::tensor::activation::gelu;
use burn::tensor::backend::Backend;
use burn::tensor::{Distribution, Int, Tensor};
use burn_autodiff::Autodiff;
use burn_core as burn;
use burn_nn::loss::CrossEntropyLossConfig;
use burn_nn::{Linear, LinearConfig};
use burn_optim::{AdamConfig, GradientsParams, Optimizer};
use ferrule_burn::{Ferrule, FerruleDevice};

/// The one line that names ferrule.
type Training = Autodiff<Ferrule>;

const SPIRALS: usize = 3;
const STEPS: usize = 600;

#[derive(Module, Debug)]
struct Classifier<B: Backend> {
    hidden: Vec<Linear<B>>,
    head: Linear<B>,
}

impl<B: Backend> Classifier<B> {
    fn new(device: &B::Device) -> Self {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self { hidden: vec![linear(2, 64), linear(64, 64)], head: linear(64, SPIRALS) }
    }

    fn forward(&self, points: Tensor<B, 2>) -> Tensor<B, 2> {
        self.head.forward(self.hidden.iter().fold(points, |x, layer| gelu(layer.forward(x))))
    }
}

/// Noisy points, and the spiral that each lies on.
fn batch<B: Backend>(size: usize, device: &B::Device) -> (Tensor<B, 2>, Tensor<B, 1, Int>) {
    let labels = Tensor::<B, 1, Int>::random([size], Distribution::Uniform(0.0, SPIRALS as f64), device);
    let radius = Tensor::<B, 1>::random([size], Distribution::Uniform(0.1, 1.0), device);
    let noise = Tensor::random([size], Distribution::Normal(0.0, 0.2), device);
    let angle = (labels.clone().float() / SPIRALS as f32 + radius.clone()) * TAU + noise;
    (Tensor::stack(vec![angle.clone().cos() * radius.clone(), angle.sin() * radius], 1), labels)
}

fn main() -> anyhow::Result<()> {
    let device: FerruleDevice = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    Training::seed(&device, 1);
    let mut model = Classifier::<Training>::new(&device);
    let mut optimizer = AdamConfig::new().init();
    let criterion = CrossEntropyLossConfig::new().init(&device);
    for step in 1..=STEPS {
        let (points, labels) = batch(256, &device);
        let loss = criterion.forward(model.forward(points), labels);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(0.02 * (1.0 - step as f64 / STEPS as f64), model, gradients);
        let loss = loss.into_scalar();
        if step % 100 == 0 {
            println!("step {step}: loss {loss:.4}, {} graphs compiled", ferrule_burn::statistics().compilations);
        }
    }
    let (points, labels) = batch(4096, &device);
    let is_correct = model.valid().forward(points).argmax(1).squeeze_dim(1).equal(labels);
    println!(
        "{:.1}% of new points are classified correctly on {device}",
        100.0 * is_correct.float().mean().into_scalar()
    );
    Ok(())
}
