//! Random tensors. They are generated on the host, so a seed gives the same ones on every device.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use burn_backend::Distribution;
use fastrand::Rng;
use ferrule_api::{DType, Tensor};
use parking_lot::Mutex;

use crate::convert::or_panic;

static GENERATOR: LazyLock<Mutex<Rng>> = LazyLock::new(Mutex::default);

/// The exclusive upper bound of Burn's default distribution of integers.
const INTEGER_END: f64 = 255.0;

pub(crate) fn seed(seed: u64) {
    GENERATOR.lock().seed(seed);
}

pub(crate) fn generate(distribution: Distribution, dtype: DType, shape: &[usize]) -> Tensor {
    let mut rng = GENERATOR.lock().fork();
    // Uniform in `[0, 1)`, with 53 random bits.
    let mut unit = move || (rng.u64(..) >> 11) as i64 as f64 / (1u64 << 53) as f64;
    match distribution {
        Distribution::Default => {
            generate(Distribution::Uniform(0.0, if dtype.is_float() { 1.0 } else { INTEGER_END }), dtype, shape)
        }
        Distribution::Bernoulli(probability) => {
            assert!((0.0..=1.0).contains(&probability), "random: {probability} is no probability");
            filled(dtype, shape, || f64::from(unit() < probability))
        }
        Distribution::Uniform(low, high) => {
            assert!(low < high, "random: the range {low}..{high} is empty");
            // Rounding must not reach the end of the range.
            let last = if dtype == DType::F32 { f64::from((high as f32).next_down()) } else { high.next_down() };
            filled(dtype, shape, || (low + (high - low) * unit()).min(last))
        }
        Distribution::Normal(mean, std_dev) => {
            // The Box-Muller transform.
            filled(dtype, shape, || mean + std_dev * (-2.0 * (1.0 - unit()).ln()).sqrt() * (TAU * unit()).cos())
        }
    }
}

fn filled(dtype: DType, shape: &[usize], mut next: impl FnMut() -> f64) -> Tensor {
    let bytes = or_panic("random", Tensor::bytes_needed(dtype, &shape.into()));
    let tensor = match dtype {
        DType::F32 => Tensor::new(shape, (0..bytes / size_of::<f32>()).map(|_| next() as f32).collect()),
        _ if dtype.is_float() => Tensor::from_fn(dtype, shape, |_| next()),
        _ => Tensor::from_fn(dtype, shape, |_| next().floor()),
    };
    or_panic("random", tensor)
}
