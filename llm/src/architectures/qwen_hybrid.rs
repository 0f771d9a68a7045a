//! Qwen's hybrids, Qwen3-Next and Qwen 3.5. Most of their layers have Gated DeltaNet (Yang et al., 2024) in the place of
//! attention: a matrix for each head, which decays and is corrected towards each token's value.

use ferrule_nn::{self as nn, Array, Scope};
use ferrule_runtime::Result;
use ferrule_runtime::graph::{self, LoopBody, Tensor, Var, shape};
use serde_json::{Value, json};

use super::{Architecture, Layer, add_one_to_norms, qwen, swapped};
use crate::checkpoint::config::Config;
use crate::checkpoint::names::Names;
use crate::checkpoint::{Json, Tensors, mapped, metadata};
use crate::gguf;

const NAMES: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.A", "ssm_a"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
];

pub(super) const QWEN3_NEXT: Architecture = Architecture {
    model_type: "qwen3_next",
    gguf_name: "qwen3next",
    mixer,
    feed_forward: qwen::with_shared_expert,
    defaults: || json!({ "rope_theta": 1e4, "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25 }),
    convert,
    names: &[NAMES, qwen::HEAD_NORMS, qwen::SHARED_EXPERT],
    gguf_keys,
    ..qwen::QWEN3
};

pub(super) const QWEN3_5: Architecture =
    Architecture { model_type: "qwen3_5", gguf_name: "qwen35", to_gguf_order: tile_value_heads, ..QWEN3_NEXT };

pub(super) const QWEN3_5_MOE: Architecture =
    Architecture { model_type: "qwen3_5_moe", gguf_name: "qwen35moe", ..QWEN3_5 };

fn mixer<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    let x = layer.norm(x, "input_layernorm");
    if layer.scope.has("linear_attn.A") {
        let scope = layer.at("linear_attn");
        return scope.layer("GatedDeltaNet", || delta_net(x, &scope, layer.config));
    }
    let attention = layer.config.attention(layer.number).qk_norm(layer.config.epsilon).gated();
    nn::attention(x, layer.at("self_attn"), &attention)
}

fn delta_net<'g>(x: Array<'g>, scope: &Scope<'g>, config: &Config) -> graph::Result<Var<'g>> {
    let g = scope.builder();
    let cache = scope.paged_cache().expect("a language model has a paged cache");
    let [key_heads, heads] = config.linear_heads;
    let key_size = config.linear_key_size;
    let in_heads =
        |x: Array<'g>, heads: usize| x.then(|x| x.reshape(shape![x.size(0)?, x.size(1)?, heads, x.size(2)? / heads]));
    let kernel = scope.get("conv1d.weight");
    let channels = g.fix_size(&kernel.size(0)?)? as usize;
    let taps = g.fix_size(&kernel.size(1)?)? as usize;
    if heads == 0
        || key_size == 0
        || taps == 0
        || !heads.is_multiple_of(key_heads)
        || key_heads.saturating_mul(key_size) >= channels / 2
    {
        return Err(graph::Error::Invalid(format!("{channels} channels are not the heads {key_heads} and {heads}")));
    }
    let tokens = x.size(1)?;

    // A causal convolution, over the last tokens before these too.
    let mixed = cache.recurrent(&format!("{}.conv", scope.path()), &[taps - 1, channels], |earlier| {
        let all = earlier.array().concat(&[nn::linear(x, scope.at("in_proj_qkv"))], 1);
        let term = |tap: usize| all.slice(1, tap, &tokens, 1) * kernel.i((.., tap as i64));
        Ok([
            all.slice(1, &tokens, taps - 1, 1).var()?,
            (1..taps).map(term).fold(term(0), |sum, term| sum + term).silu().var()?,
        ])
    })?;
    let key_width = key_heads * key_size;
    let part = |start: usize, len: usize| mixed.array().slice(2, start, len, 1);
    // A head of keys serves neighbouring heads of values. Only in GGUF's Qwen 3.5 do they take turns.
    let is_tiled = config.has_gguf_order && !scope.has("in_proj_ba.weight");
    let of_unit_length = |start: usize| {
        let scaled =
            in_heads(part(start, key_width), key_heads).rms_norm(-1, 1e-6 / key_size as f64) / (key_size as f64).sqrt();
        let copies = heads / key_heads;
        if is_tiled {
            scaled.concat(&vec![scaled; copies - 1], 2)
        } else {
            scaled.then(|x| x.repeat_interleave(2, copies))
        }
    };
    let values = in_heads(part(2 * key_width, channels - 2 * key_width), heads);
    let [b, a] = if scope.has("in_proj_ba.weight") {
        in_heads(nn::linear(x, scope.at("in_proj_ba")), key_heads).chunk(-1).map(|half| half.flatten(2, 3))
    } else {
        ["in_proj_b", "in_proj_a"].map(|name| nn::linear(x, scope.at(name)))
    };
    let a = a + scope.get("dt_bias");
    let decays = ((a.relu() + (-a.abs()).exp().log1p()) * scope.get("A")).exp();
    let queries = of_unit_length(0) / (key_size as f64).sqrt();
    let inputs = [queries, of_unit_length(key_width), values, b.sigmoid().unsqueeze(-1), decays.unsqueeze(-1)];

    let state_shape = [heads, key_size, (channels - 2 * key_width) / heads];
    let results = cache.recurrent(&format!("{}.state", scope.path()), &state_shape, |state| {
        if tokens == 1 {
            let [state, result] = delta_rule(state.array(), inputs.map(|input| input.squeeze(&[1])));
            return Ok([state.var()?, result.unsqueeze(1).var()?]);
        }
        let body = LoopBody::new(g)?;
        let carried = body.carry(state)?;
        let of_token = |all: Array<'g>| {
            body.builder().array(all.var().and_then(|all| body.capture(all))).gather(1, body.iteration())
        };
        let [next, result] = delta_rule(carried.array(), inputs.map(of_token));
        let places = [body.update(carried, next.var()?)?, body.stack(result.var()?)?];
        let results = body.finish(&tokens)?;
        Ok([results[places[0]], results[places[1]].transpose(0, 1)?])
    })?;
    let gates = in_heads(nn::linear(x, scope.at("in_proj_z")), heads).silu();
    nn::linear((nn::rms_norm(results, scope.at("norm"), config.epsilon) * gates).flatten(2, 3), scope.at("out_proj"))
        .var()
}

/// The next state and the result, for one token. The state is `[batch, heads, key features, value features]`.
fn delta_rule<'g>(state: Array<'g>, inputs: [Array<'g>; 5]) -> [Array<'g>; 2] {
    let [query, key, _, rate, decay] = inputs.map(|input| input.unsqueeze(-1));
    let error = inputs[2].unsqueeze(-2) - (state * key).sum(&[-2]).unsqueeze(-2) * decay;
    let next = state * decay + key * (error * rate);
    [next, (next * query).sum(&[-2])]
}

fn convert(tensors: &mut Tensors, config: &Config) -> Result<()> {
    add_one_to_norms(tensors, |name| !name.contains("linear_attn"))?;
    for (name, tensor) in std::mem::take(tensors) {
        let data = &tensor.data;
        if let Some(start) = name.strip_suffix("A_log") {
            tensors.insert(format!("{start}A"), mapped(&tensor, |log| -log.exp())?);
        } else if let (true, &[channels, 1, taps]) = (name.ends_with("conv1d.weight"), &data.shape()[..]) {
            tensors.insert(name, data.reshape([channels, taps])?.into());
        } else if let (Some(start), &[rows, width]) = (name.strip_suffix("qkvz.weight"), &data.shape()[..]) {
            // Each head of keys has its query, its key, its values and their gates side by side.
            let heads = config.linear_heads[0].max(1);
            let by_heads = data.reshape([heads, rows / heads, width])?;
            let key = config.linear_key_size as i64;
            let gates = (rows / heads) as i64 / 2 + key;
            let part = |range: std::ops::Range<i64>| {
                let own = by_heads.slice(1, range)?;
                own.reshape([own.len() / width.max(1), width])
            };
            let qkv = Tensor::concat(&[part(0..key)?, part(key..2 * key)?, part(2 * key..gates)?], 0)?;
            tensors.insert(format!("{start}qkv.weight"), qkv.into());
            tensors.insert(format!("{start}z.weight"), part(gates..(rows / heads) as i64)?.into());
        } else {
            tensors.insert(name, tensor);
        }
    }
    Ok(())
}

/// Orders the heads of values so that those of keys take turns.
fn tile_value_heads(name: &str, tensor: Tensor, config: &Config) -> Result<Tensor> {
    let [key_heads, heads] = config.linear_heads;
    let tiled = |tensor: &Tensor, before: usize| swapped(tensor, [before, key_heads, heads / key_heads.max(1)]);
    match name.split_once("linear_attn.").map(|(_, own)| own.trim_end_matches(".weight")) {
        Some("in_proj_qkv" | "conv1d") => {
            let values = (2 * key_heads * config.linear_key_size) as i64;
            Ok(Tensor::concat(&[tensor.slice(0, ..values)?, tiled(&tensor.slice(0, values..)?, 1)?], 0)?)
        }
        Some("in_proj_z" | "in_proj_a" | "in_proj_b" | "A" | "dt_bias") => tiled(&tensor, 1),
        Some("out_proj") => tiled(&tensor, config.width),
        _ => Ok(tensor),
    }
}

fn gguf_keys(json: &Json, config: &Config) -> Vec<(&'static str, gguf::Value)> {
    let number = |key: &str| json.get(key).and_then(Value::as_u64).map(|number| number as usize);
    let types = json.get("layer_types").and_then(Value::as_array);
    let first_with_attention = types.and_then(|types| types.iter().position(|kind| kind == "full_attention"));
    let interval = first_with_attention.map(|layer| layer + 1).or(number("full_attention_interval")).unwrap_or(4);
    // Text has the same position along all axes of the multimodal RoPE, so its sections do not matter.
    let sections = Tensor::vector(vec![11, 11, 10, 0]);
    vec![
        ("full_attention_interval", metadata::integer(interval)),
        ("ssm.inner_size", metadata::integer(config.linear_heads[1] * number("linear_value_head_dim").unwrap_or(0))),
        ("rope.dimension_sections", gguf::Value::Numbers(sections)),
    ]
}
