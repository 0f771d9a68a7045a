//! What Burn's own tests do not cover: when work is compiled and run, errors, and whole networks.

mod errors;
mod layers;
mod loops;

use burn_tensor::{Distribution, Tensor};
use ferrule_burn::{Ferrule, FerruleDevice};

const CPU: &FerruleDevice = &FerruleDevice::Cpu;

type Matrix = Tensor<Ferrule, 2>;

fn noise<const D: usize>(shape: [usize; D]) -> Tensor<Ferrule, D> {
    Tensor::random(shape, Distribution::Uniform(-1.0, 1.0), CPU)
}

fn values<const D: usize>(x: Tensor<Ferrule, D>) -> Vec<f32> {
    x.into_data().to_vec().unwrap()
}

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32]) {
    assert_eq!(got.len(), wanted.len());
    for (i, (a, b)) in got.iter().zip(wanted).enumerate() {
        assert!((a - b).abs() <= 1e-4 * b.abs().max(1.0), "element {i} is {a}, not {b}");
    }
}
