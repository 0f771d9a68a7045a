//! Qwen 2 and 3, and their mixtures of experts. Qwen 3 normalises each head's queries and keys.

use ferrule_nn::{self as nn, Array};
use serde_json::{Value, json};

use super::{Architecture, Layer, llama};
use crate::checkpoint::names::Names;

pub(super) const HEAD_NORMS: Names = &[("self_attn.q_norm", "attn_q_norm"), ("self_attn.k_norm", "attn_k_norm")];

pub(super) const SHARED_EXPERT: Names = &[
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

pub(super) const QWEN2: Architecture = Architecture {
    model_type: "qwen2",
    gguf_name: "qwen2",
    defaults,
    gguf_interleaves_rope: false,
    to_gguf_order: |_, tensor, _| Ok(tensor),
    ..llama::LLAMA
};

pub(super) const QWEN2_MOE: Architecture = Architecture {
    model_type: "qwen2_moe",
    gguf_name: "qwen2moe",
    feed_forward: with_shared_expert,
    names: &[SHARED_EXPERT],
    implied_in_gguf: |json| drop(json.insert("norm_topk_prob".into(), false.into())),
    ..QWEN2
};

pub(super) const QWEN3: Architecture =
    Architecture { model_type: "qwen3", gguf_name: "qwen3", mixer: attention, names: &[HEAD_NORMS], ..QWEN2 };

pub(super) const QWEN3_MOE: Architecture = Architecture { model_type: "qwen3_moe", gguf_name: "qwen3moe", ..QWEN3 };

fn defaults() -> Value {
    json!({ "rope_theta": 1e4, "rms_norm_eps": 1e-6, "use_sliding_window": false, "norm_topk_prob": false })
}

fn attention<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    let attention = layer.config.attention(layer.number).qk_norm(layer.config.epsilon);
    nn::attention(layer.norm(x, "input_layernorm"), layer.at("self_attn"), &attention)
}

/// Beside the chosen experts, one may serve every token, as far as its own gate lets it.
pub(super) fn with_shared_expert<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    let chosen = llama::feed_forward(x, layer);
    if !layer.scope.has("mlp.shared_expert_gate.weight") {
        return chosen;
    }
    let x = layer.norm(x, "post_attention_layernorm");
    let shared = nn::gated_mlp(x, layer.at("mlp.shared_expert"), Array::silu);
    chosen + shared * nn::linear(x, layer.at("mlp.shared_expert_gate")).sigmoid()
}
