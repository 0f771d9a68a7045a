//! The architectures. Each is a description: how its checkpoints name things, and the two halves of its layers.

mod gemma3;
mod gpt_oss;
mod llama;
mod qwen;
mod qwen_hybrid;

use ferrule_nn::{self as nn, Array, Scope};
use ferrule_runtime::graph::{self, Tensor};
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::{Error, Result};
use serde_json::Value;

use crate::checkpoint::config::Config;
use crate::checkpoint::names::Names;
use crate::checkpoint::{Json, Tensors, mapped};
use crate::gguf;

/// Of those that share a name in GGUF, the first stands for all.
const ALL: &[&Architecture] = &[
    &llama::LLAMA,
    &llama::MISTRAL,
    &llama::MIXTRAL,
    &llama::SMOLLM3,
    &qwen::QWEN2,
    &qwen::QWEN2_MOE,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen_hybrid::QWEN3_NEXT,
    &qwen_hybrid::QWEN3_5,
    &qwen_hybrid::QWEN3_5_MOE,
    &gemma3::GEMMA3,
    &gpt_oss::GPT_OSS,
];

/// What a half of a layer adds to the residual stream, which is `[batch, tokens, width]`.
type Sublayer = for<'g> fn(Array<'g>, &Layer<'_, 'g>) -> Array<'g>;

pub(crate) struct Architecture {
    /// Its name in a `config.json`, which may also have `_text` appended, and in GGUF.
    pub(crate) model_type: &'static str,
    pub(crate) gguf_name: &'static str,
    /// The half that mixes positions, and the half that takes each alone.
    pub(crate) mixer: Sublayer,
    pub(crate) feed_forward: Sublayer,
    /// Whether embeddings are multiplied by the root of their width.
    pub(crate) scales_embeddings: bool,
    /// The names that a configuration may give its activation.
    pub(crate) activations: &'static [&'static str],
    /// The settings that a `config.json` may leave out.
    pub(crate) defaults: fn() -> Value,
    /// Brings the tensors of a checkpoint from the hub into [the common form](crate::checkpoint).
    pub(crate) convert: fn(&mut Tensors, &Config) -> Result<()>,

    /// The names of its own tensors.
    pub(crate) names: &'static [Names],
    /// Adds the settings that llama.cpp takes for granted.
    pub(crate) implied_in_gguf: fn(&mut Json),
    /// The further keys that llama.cpp needs.
    pub(crate) gguf_keys: fn(&Json, &Config) -> Vec<(&'static str, gguf::Value)>,
    /// Whether a pair of RoPE is two neighbours in GGUF.
    pub(crate) gguf_interleaves_rope: bool,
    /// Reorders a tensor of floats from the hub, as llama.cpp expects it.
    pub(crate) to_gguf_order: fn(&str, Tensor, &Config) -> Result<Tensor>,
}

pub(crate) struct Layer<'a, 'g> {
    pub(crate) number: usize,
    pub(crate) scope: Scope<'g>,
    pub(crate) config: &'a Config,
}

impl Architecture {
    pub(crate) fn of_hub(model_type: &str) -> Result<&'static Self> {
        Self::find(model_type.strip_suffix("_text").unwrap_or(model_type), |own| own.model_type)
    }

    pub(crate) fn of_gguf(name: &str) -> Result<&'static Self> {
        Self::find(name, |own| own.gguf_name)
    }

    fn find(name: &str, name_of: fn(&Self) -> &'static str) -> Result<&'static Self> {
        ALL.iter().copied().find(|own| name_of(own) == name).ok_or_else(|| {
            let mut known: Vec<&str> = ALL.iter().map(|own| name_of(own)).collect();
            known.dedup();
            Error::Unsupported(format!("the architecture {name:?} is not supported, only {}", known.join(", ")))
        })
    }
}

impl<'g> Layer<'_, 'g> {
    fn at(&self, name: &str) -> Scope<'g> {
        self.scope.at(name)
    }

    fn norm(&self, x: Array<'g>, name: &str) -> Array<'g> {
        nn::rms_norm(x, self.at(name), self.config.epsilon)
    }

    fn experts(&self, x: Array<'g>, combine: impl FnOnce(Array<'g>, Array<'g>) -> Array<'g>) -> Array<'g> {
        match self.config.routing {
            Some(routing) => nn::mixture_of_experts(x, self.at("mlp"), routing, combine),
            None => x.then(|_| Err(graph::Error::Invalid("the model does not say how many experts it uses".into()))),
        }
    }
}

/// For norms whose stored weight is an offset from 1: adds that 1 to each that is `wanted`.
fn add_one_to_norms(tensors: &mut Tensors, wanted: impl Fn(&str) -> bool) -> Result<()> {
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with("norm.weight") && wanted(name)) {
        *tensor = mapped(tensor, |weight| 1.0 + weight)?;
    }
    Ok(())
}

/// `tensor`, seen as `[before, first, second, after]`, with `first` and `second` swapped. It keeps its shape.
fn swapped(tensor: &Tensor, [before, first, second]: [usize; 3]) -> Result<Tensor> {
    let after = tensor.len() / (before * first * second).max(1);
    let view = tensor.reshape([before, first, second, after])?;
    Ok(view.select(&Layout::dense(view.shape()).permute(&[0, 2, 1, 3]))?.reshape(tensor.shape())?)
}
