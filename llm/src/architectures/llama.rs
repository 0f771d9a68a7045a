//! Llama and its kin: Mistral, Mixtral and SmolLM. The other architectures say how they differ from it.

use ferrule_nn::{self as nn, Array};
use ferrule_runtime::Result;
use ferrule_runtime::graph::Tensor;
use serde_json::json;

use super::{Architecture, Layer, swapped};
use crate::checkpoint::Tensors;
use crate::checkpoint::config::Config;

pub(super) const LLAMA: Architecture = Architecture {
    model_type: "llama",
    gguf_name: "llama",
    mixer: attention,
    feed_forward,
    scales_embeddings: false,
    activations: &["silu", "swish"],
    defaults: || json!({ "rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048 }),
    convert: |_, _| Ok(()),
    names: &[],
    implied_in_gguf: |_| {},
    gguf_keys: |_, _| Vec::new(),
    gguf_interleaves_rope: true,
    to_gguf_order: interleave_pairs,
};

pub(super) const MISTRAL: Architecture = Architecture { model_type: "mistral", ..LLAMA };

pub(super) const MIXTRAL: Architecture = Architecture { model_type: "mixtral", convert: rename_experts, ..LLAMA };

pub(super) const SMOLLM3: Architecture = Architecture {
    model_type: "smollm3",
    gguf_name: "smollm3",
    defaults: || json!({ "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true }),
    implied_in_gguf: |json| drop(json.insert("no_rope_layer_interval".into(), 4.into())),
    ..LLAMA
};

pub(super) fn attention<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    nn::attention(layer.norm(x, "input_layernorm"), layer.at("self_attn"), &layer.config.attention(layer.number))
}

/// An MLP, or a mixture of them.
pub(super) fn feed_forward<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    let x = layer.norm(x, "post_attention_layernorm");
    if layer.scope.has("mlp.gate.weight") {
        layer.experts(x, |gate, up| gate.silu() * up)
    } else {
        nn::gated_mlp(x, layer.at("mlp"), Array::silu)
    }
}

fn rename_experts(tensors: &mut Tensors, _: &Config) -> Result<()> {
    let parts = [("block_sparse_moe", "mlp"), (".w1.", ".gate_proj."), (".w2.", ".down_proj."), (".w3.", ".up_proj.")];
    for (name, tensor) in std::mem::take(tensors) {
        tensors.insert(parts.iter().fold(name, |name, (old, new)| name.replace(old, new)), tensor);
    }
    Ok(())
}

/// Moves the two features of each pair of RoPE next to each other.
fn interleave_pairs(name: &str, tensor: Tensor, config: &Config) -> Result<Tensor> {
    if !name.contains(".q_proj.") && !name.contains(".k_proj.") {
        return Ok(tensor);
    }
    let heads = tensor.shape().first().map_or(0, |rows| rows / config.head_size);
    swapped(&tensor, [heads, 2, config.head_size / 2])
}
