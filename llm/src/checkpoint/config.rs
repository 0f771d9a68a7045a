//! What an architecture needs to know beside its weights' shapes.

use ferrule_nn::{Attention, Rope, Routing};
use serde::Deserialize;

use super::Json;
use super::rope::RopeParameters;

/// Far more than any model has. A damaged file must not size an allocation.
const MAX_COUNT: usize = 1 << 12;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub(crate) layers: Vec<LayerConfig>,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) head_size: usize,
    pub(crate) context: usize,
    pub(crate) epsilon: f64,
    pub(crate) attention_scale: f64,
    pub(crate) attention_cap: Option<f64>,
    pub(crate) logit_cap: Option<f64>,
    pub(crate) routing: Option<Routing>,
    /// The heads of keys and of values in Gated DeltaNet, and the size of a key.
    pub(crate) linear_heads: [usize; 2],
    pub(crate) linear_key_size: usize,
    /// Whether heads and their features lie as llama.cpp's converter reorders them.
    pub(crate) has_gguf_order: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerConfig {
    pub(crate) window: Option<usize>,
    pub(crate) rope: Option<Rope>,
}

/// The settings as transformers names them. Floats are `f32`, as GGUF stores them.
#[derive(Deserialize)]
struct Fields {
    num_hidden_layers: usize,
    hidden_size: usize,
    num_attention_heads: usize,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    hidden_activation: Option<String>,
    query_pre_attn_scalar: Option<f32>,
    attn_logit_softcapping: Option<f32>,
    final_logit_softcapping: Option<f32>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    /// Which layers have the window: by name, all but every n-th, or those from some number on.
    layer_types: Option<Vec<String>>,
    sliding_window_pattern: Option<usize>,
    max_window_layers: Option<usize>,
    /// Which layers have RoPE: by a flag, or all but every n-th.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<usize>,
    num_experts_per_tok: Option<usize>,
    norm_topk_prob: Option<bool>,
    linear_num_key_heads: Option<usize>,
    linear_num_value_heads: Option<usize>,
    linear_key_head_dim: Option<usize>,
}

impl Fields {
    fn window(&self, layer: usize) -> Option<usize> {
        let is_local = match (&self.layer_types, self.sliding_window_pattern) {
            (Some(types), _) => types.get(layer).is_some_and(|kind| kind == "sliding_attention"),
            (None, Some(period)) => !(layer + 1).is_multiple_of(period),
            (None, None) => layer >= self.max_window_layers.unwrap_or(0),
        };
        self.sliding_window.filter(|&window| window > 0 && is_local && self.use_sliding_window != Some(false))
    }

    fn has_rope(&self, layer: usize) -> bool {
        match &self.no_rope_layers {
            Some(flags) => flags.get(layer) != Some(&0),
            None => self.no_rope_layer_interval.is_none_or(|period| !(layer + 1).is_multiple_of(period)),
        }
    }
}

impl Config {
    /// `activations` are the names of the one that the architecture has.
    pub(crate) fn new(json: &Json, activations: &[&str]) -> Result<Self, String> {
        let fields = Fields::deserialize(json).map_err(|error| format!("its configuration is unfit: {error}"))?;
        let heads = fields.num_attention_heads;
        let head_size = fields.head_dim.unwrap_or(fields.hidden_size / heads.max(1));
        for (name, count) in [("layers", fields.num_hidden_layers), ("heads", heads), ("features of a head", head_size)]
        {
            if !(1..=MAX_COUNT).contains(&count) {
                return Err(format!("it cannot have {count} {name}"));
            }
        }
        let context = fields.max_position_embeddings;
        if !(1..1 << 31).contains(&context) || fields.sliding_window.is_some_and(|window| window >= 1 << 31) {
            return Err(format!("it cannot have a context of {context} tokens, or so long a window"));
        }
        let activation = fields.hidden_activation.as_ref().or(fields.hidden_act.as_ref());
        if let Some(name) = activation.filter(|name| !activations.contains(&name.as_str())) {
            return Err(format!("the activation {name:?} is not supported in this architecture"));
        }
        let [global, local] =
            [false, true].map(|is_local| RopeParameters::of(json, is_local)?.rope(head_size, context));
        let ropes = [global?, local?];
        let layer = |number: usize| {
            let window = fields.window(number);
            let rope = if fields.has_rope(number) { Some(ropes[usize::from(window.is_some())].clone()) } else { None };
            LayerConfig { window, rope }
        };
        let cap = |cap: Option<f32>| cap.filter(|&cap| cap > 0.0).map(f64::from);
        let routing = |chosen: usize| Routing { chosen, normalizes: fields.norm_topk_prob.unwrap_or(true) };
        Ok(Self {
            layers: (0..fields.num_hidden_layers).map(layer).collect(),
            width: fields.hidden_size,
            heads,
            head_size,
            context: ropes_context(json).unwrap_or(0).max(context),
            epsilon: fields.rms_norm_eps.into(),
            attention_scale: fields.query_pre_attn_scalar.map_or(head_size as f64, f64::from).sqrt().recip(),
            attention_cap: cap(fields.attn_logit_softcapping),
            logit_cap: cap(fields.final_logit_softcapping),
            routing: fields.num_experts_per_tok.filter(|&chosen| chosen > 0).map(routing),
            linear_heads: [fields.linear_num_key_heads, fields.linear_num_value_heads].map(Option::unwrap_or_default),
            linear_key_size: fields.linear_key_head_dim.unwrap_or_default(),
            has_gguf_order: false,
        })
    }

    /// The causal attention of a layer.
    pub(crate) fn attention<'g>(&self, layer: usize) -> Attention<'g> {
        let LayerConfig { window, rope } = self.layers[layer].clone();
        let mut attention = Attention::new(self.heads).head_size(self.head_size).scale(self.attention_scale).causal();
        if let Some(window) = window {
            attention = attention.window(window);
        }
        if let Some(cap) = self.attention_cap {
            attention = attention.soft_cap(cap);
        }
        match rope {
            Some(rope) => attention.rope(rope),
            None => attention,
        }
    }
}

/// The context that RoPE has been stretched to by YaRN, which a configuration may leave out of its own.
fn ropes_context(json: &Json) -> Option<usize> {
    RopeParameters::of(json, false).ok()?.stretched_context().filter(|&context| context < 1 << 31)
}
