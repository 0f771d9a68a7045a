//! Rotary position embeddings (RoPE; Su et al., 2021).

use ferrule_graph::{Array, DType, Result, Tensor, Var};

use crate::ensure;
use crate::scope::fixed_size;

/// How the pairs of a head's features turn with their position.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Pair `i` of `n` turns by `base^(−i/n)` for each position.
    pub base: f64,
    /// The number of leading features that turn, if not all do.
    pub features: Option<usize>,
    /// Whether a pair is two neighbours, rather than one feature from each half.
    pub is_interleaved: bool,
    /// A factor for each pair's frequency, by which models stretch their context. It is empty if there is none.
    pub frequency_factors: Vec<f64>,
    /// A factor of the turned features.
    pub magnitude: f64,
}

impl Rope {
    /// The embedding of a Llama with this `rope_theta`.
    pub fn new(base: f64) -> Self {
        Self { base, features: None, is_interleaved: false, frequency_factors: Vec::new(), magnitude: 1.0 }
    }

    /// Turns `[batch, heads, positions, features]`. `positions` is a vector, or has a row for each of the batch.
    pub fn apply<'g>(&self, x: impl Into<Array<'g>>, positions: impl Into<Array<'g>>) -> Array<'g> {
        x.into().then(|x| self.turn(x, positions.into().var()?))
    }

    fn turn<'g>(&self, x: Var<'g>, positions: Var<'g>) -> Result<Var<'g>> {
        let features = self.features.map_or_else(|| fixed_size(x, -1), Ok)?;
        let pairs = features / 2;
        let factors = &self.frequency_factors;
        ensure!(features % 2 == 0, "{features} features are no pairs");
        ensure!(factors.is_empty() || factors.len() == pairs, "{} factors do not fit {pairs} pairs", factors.len());
        let frequency = |pair: usize| self.base.powf(-(pair as f64) / pairs as f64) * factors.get(pair).unwrap_or(&1.0);
        let dtype = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let frequencies = x.builder().constant(Tensor::from_fn(dtype, [pairs], frequency)?);
        let by_head = if positions.rank() == 2 { positions.unsqueeze(1)? } else { positions };
        let angles = (by_head.cast(dtype)?.unsqueeze(-1)? * frequencies)?;
        let scaled = |wave: Var<'g>| if self.magnitude == 1.0 { Ok(wave) } else { wave * self.magnitude };
        x.rotary(scaled(angles.cos()?)?, scaled(angles.sin()?)?, self.is_interleaved)
    }
}
