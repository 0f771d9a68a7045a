//! Layers that are one matrix, their low-rank adapters (LoRA), and gated MLPs.

use ferrule_graph::{Array, QuantizedWeights, Result, Var};

use crate::scope::fixed_size;
use crate::{Init, Scope, ensure};

/// Low-rank adaptation (LoRA; Hu et al., 2021), with the names and initialisers of PEFT. See [`Scope::with_lora`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The rank of each adapter.
    pub rank: usize,
    /// An adapter's result is scaled by `alpha / rank`.
    pub alpha: f64,
    /// The linear layers that get one: those whose paths end in one of these names.
    pub targets: Vec<String>,
    /// The rate of dropout on an adapter's input.
    pub dropout: f64,
    /// The seed of new adapters.
    pub seed: u64,
}

impl Lora {
    /// Adapters without dropout.
    pub fn new(rank: usize, alpha: f64, targets: &[&str]) -> Self {
        Self { rank, alpha, targets: targets.iter().map(|&name| name.into()).collect(), dropout: 0.0, seed: 0 }
    }

    fn targets(&self, path: &str) -> bool {
        let ends_it =
            |name: &String| path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        self.targets.iter().any(ends_it)
    }

    fn adapter<'g>(&self, x: Var<'g>, scope: &Scope<'g>, outputs: usize) -> Result<Var<'g>> {
        ensure!(self.rank > 0, "an adapter cannot have the rank 0");
        let inputs = fixed_size(x, -1)?;
        let rank = Some(self.rank);
        let down =
            scope.adapter("lora_A", self.seed).find("weight", &[rank, Some(inputs)], Init::for_fan_in(inputs))?;
        let up = scope.adapter("lora_B", self.seed).find("weight", &[Some(outputs), rank], Init::Constant(0.0))?;
        let narrow = affine(scope.context().dropout(x, self.dropout)?, down, None)?;
        affine((narrow * (self.alpha / self.rank as f64))?, up, None)
    }
}

/// `x · weightᵀ + bias`.
pub(crate) fn affine<'g>(x: Var<'g>, weight: Var<'g>, bias: Option<Var<'g>>) -> Result<Var<'g>> {
    let product = x.matmul(weight.transpose(0, 1)?)?;
    bias.map_or(Ok(product), |bias| product + bias)
}

/// `x · weightᵀ + bias` along the last axis. An embedding's scope gives the head that is tied to it.
#[doc(alias = "dense")]
pub fn linear<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>) -> Array<'g> {
    linear_with(x.into(), &scope, true)
}

pub(crate) fn linear_with<'g>(x: Array<'g>, scope: &Scope<'g>, has_bias_by_default: bool) -> Array<'g> {
    scope.layer("Linear", || {
        let x = x.var()?;
        let inputs = fixed_size(x, -1)?;
        let init = Init::for_fan_in(inputs);
        let has_bias = scope.wants_bias("bias", "weight", has_bias_by_default);
        let mut result = match scope.blocks("weight") {
            Some((blocks, format)) => {
                x.matmul_quantized(&QuantizedWeights::blocks(blocks, format)?.rounding_input())?
            }
            None => affine(x, scope.find("weight", &[scope.features, Some(inputs)], init)?, None)?,
        };
        let outputs = fixed_size(result, -1)?;
        ensure!(scope.features.is_none_or(|features| features == outputs), "the weight cannot have {outputs} rows");
        if has_bias {
            result = (result + scope.find("bias", &[Some(outputs)], init)?)?;
        }
        match &scope.lora {
            Some(lora) if lora.targets(scope.path()) => result + lora.adapter(x, scope, outputs),
            _ => Ok(result),
        }
    })
}

/// The row of the weight for each of the integers `ids`, along a new last axis.
pub fn embedding<'g>(ids: impl Into<Array<'g>>, scope: Scope<'g>) -> Array<'g> {
    scope.layer("Embedding", || {
        let ids = ids.into().var()?;
        if let Some((blocks, format)) = scope.blocks("weight") {
            return blocks.gather(0, ids)?.decode_blocks(format);
        }
        let table = scope.find("weight", &[scope.rows, scope.features], Init::Normal(1.0))?;
        table.gather(0, ids)
    })
}

/// `down_proj(activation(gate_proj(x)) · up_proj(x))`. With [`Array::silu`] it is SwiGLU, and with [`Array::gelu`] GeGLU.
/// New layers have no bias.
#[doc(alias("swiglu", "geglu"))]
pub fn gated_mlp<'g>(
    x: impl Into<Array<'g>>,
    scope: Scope<'g>,
    activation: impl FnOnce(Array<'g>) -> Array<'g>,
) -> Array<'g> {
    let x = x.into();
    scope.layer("GatedMlp", || {
        let inner = |name: &str| linear_with(x, &scope.at(name).maybe_features(scope.features), false);
        let gated = activation(inner("gate_proj")) * inner("up_proj");
        linear_with(gated, &scope.at("down_proj").features(fixed_size(x.var()?, -1)?), false).var()
    })
}
