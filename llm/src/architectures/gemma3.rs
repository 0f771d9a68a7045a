//! Gemma 3. It has a norm before and after each half of a layer, and five layers with a window for each without.

use ferrule_nn::{self as nn, Array};
use serde_json::{Value, json};

use super::{Architecture, Layer, add_one_to_norms, qwen};
use crate::checkpoint::Json;
use crate::checkpoint::names::Names;

const NORMS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

/// The one size whose scores are not scaled by the size of a head has so many layers. GGUF has no key for that scale.
const LAYERS_OF_27B: u64 = 62;

pub(super) const GEMMA3: Architecture = Architecture {
    model_type: "gemma3",
    gguf_name: "gemma3",
    mixer: attention,
    feed_forward,
    scales_embeddings: true,
    activations: &["gelu_pytorch_tanh"],
    defaults,
    convert: |tensors, _| add_one_to_norms(tensors, |_| true),
    names: &[NORMS, qwen::HEAD_NORMS],
    implied_in_gguf,
    ..qwen::QWEN3
};

fn defaults() -> Value {
    json!({
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": true,
    })
}

fn implied_in_gguf(json: &mut Json) {
    json.entry("rope_local_base_freq").or_insert(10_000.into());
    json.insert("sliding_window_pattern".into(), 6.into());
    let [layers, width, heads] =
        ["num_hidden_layers", "hidden_size", "num_attention_heads"].map(|key| json.get(key).and_then(Value::as_u64));
    if let (Some(LAYERS_OF_27B), Some(width), Some(heads @ 1..)) = (layers, width, heads) {
        json.insert("query_pre_attn_scalar".into(), (width / heads).into());
    }
}

fn attention<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    layer.norm((qwen::QWEN3.mixer)(x, layer), "post_attention_layernorm")
}

fn feed_forward<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    let x = layer.norm(x, "pre_feedforward_layernorm");
    layer.norm(nn::gated_mlp(x, layer.at("mlp"), Array::gelu_tanh), "post_feedforward_layernorm")
}
