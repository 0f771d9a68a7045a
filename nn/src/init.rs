//! The values that new weights start from.

use std::f64::consts::TAU;

use ferrule_graph::{DType, Result, Shape, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// How a new weight is filled.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// With this value.
    Constant(f64),
    /// Uniformly between minus and plus this bound.
    Uniform(f64),
    /// Normally around 0, with this standard deviation.
    Normal(f64),
}

impl Init {
    /// PyTorch's choice for a layer each of whose outputs reads so many inputs.
    pub fn for_fan_in(fan_in: usize) -> Self {
        Self::Uniform((fan_in.max(1) as f64).sqrt().recip())
    }

    /// The numbers depend on the seed and the name alone, so adding a layer to a model changes no other.
    pub(crate) fn draw(self, shape: Shape, seed: u64, name: &str) -> Result<Tensor> {
        let mut random = fastrand::Rng::with_seed(xxh3_64_with_seed(name.as_bytes(), seed));
        Ok(Tensor::from_fn(DType::F32, shape, |_| match self {
            Self::Constant(value) => value,
            Self::Uniform(bound) => (2.0 * random.f64() - 1.0) * bound,
            // The Box-Muller transform.
            Self::Normal(deviation) => {
                deviation * (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos()
            }
        })?)
    }
}
