//! The Llama architecture, for inference and training alike.

use ferrule_api::nn::{self, Array, Attention, Rope, Scope};

/// From `config.json`. All other sizes are those of the weights.
#[derive(serde::Deserialize)]
pub(crate) struct Config {
    num_hidden_layers: usize,
    num_attention_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f64,
    #[serde(default)]
    tie_word_embeddings: bool,
}

/// The logits of the next token at each position of `tokens`, which are `[batch, positions]`.
pub(crate) fn llama<'g>(tokens: Array<'g>, weights: &Scope<'g>, config: &Config) -> Array<'g> {
    let model = weights.at("model");
    let attention = Attention::new(config.num_attention_heads).causal().rope(Rope::new(config.rope_theta));
    let norm = |x, scope| nn::rms_norm(x, scope, config.rms_norm_eps);

    let mut x = nn::embedding(tokens, model.at("embed_tokens"));
    for layer in model.at("layers").each(config.num_hidden_layers) {
        x += nn::attention(norm(x, layer.at("input_layernorm")), layer.at("self_attn"), &attention);
        x += nn::gated_mlp(norm(x, layer.at("post_attention_layernorm")), layer.at("mlp"), Array::silu);
    }
    let head = if config.tie_word_embeddings { model.at("embed_tokens") } else { weights.at("lm_head") };
    nn::linear(norm(x, model.at("norm")), head)
}
