//! Between GGUF's metadata and the settings of a `config.json`.

use std::collections::BTreeMap;

use ferrule_runtime::graph::Tensor;
use serde_json::{Value as JsonValue, json};

use super::Json;
use super::config::Config;
use super::rope::RopeParameters;
use crate::architectures::Architecture;
use crate::gguf::{Gguf, Value};

/// The tensor with what each pair's frequency is divided by.
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Keys, after the architecture's name, with the settings that they stand for.
const INTEGERS: &[(&str, &str)] = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.sliding_window", "sliding_window"),
    ("expert_count", "num_experts"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];
const FLOATS: &[(&str, &str)] = &[
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("rope.freq_base", "rope_theta"),
];
/// Likewise for RoPE's scaling.
const SCALING: &[(&str, &str)] = &[
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

/// The configuration of a GGUF file.
pub(crate) fn config(architecture: &Architecture, gguf: &Gguf) -> Result<Config, String> {
    let full = |key: &str| format!("{}.{key}", architecture.gguf_name);
    let number = |key: &str| {
        let numbers = gguf.numbers(&full(key)).filter(|numbers| numbers.len() == 1)?;
        Some(if numbers.dtype().is_float() { json!(numbers.at(0).to_f64()) } else { json!(numbers.at(0).to_i64()) })
    };
    let settings = |keys: &[(&str, &str)]| -> Json {
        keys.iter().filter_map(|&(key, setting)| Some((setting.to_owned(), number(key)?))).collect()
    };
    let mut json = settings(&[INTEGERS, FLOATS].concat());
    let integer = |key: &str| gguf.integer(&full(key));
    let required = |key: &str| integer(key).ok_or_else(|| format!("it lacks the number {:?}", full(key)));
    // The last layers may be for guessing further tokens, which the model does not need.
    let layers = required("block_count")?.saturating_sub(integer("nextn_predict_layers").unwrap_or(0));
    json.insert("num_hidden_layers".into(), layers.into());
    json.entry("rope_theta").or_insert(10_000.into());
    let usual_head_size = required("embedding_length")? / required("attention.head_count")?.max(1);
    let head_size = integer("attention.key_length").unwrap_or(usual_head_size);
    if let Some(features) = integer("rope.dimension_count") {
        json.insert("partial_rotary_factor".into(), json!(features as f64 / head_size as f64));
    }
    if let Some(base) = number("rope.freq_base_swa") {
        json.insert("rope_local_base_freq".into(), base);
    }
    let mut scaling = settings(SCALING);
    let is_scaled = scaling.get("factor").and_then(JsonValue::as_f64).is_some_and(|factor| factor != 0.0);
    if is_scaled {
        scaling.insert("rope_type".into(), gguf.text(&full("rope.scaling.type")).unwrap_or("linear").into());
    } else {
        scaling.clear();
    }
    if let Some(divisors) = gguf.tensors.get(ROPE_DIVISORS) {
        if divisors.data.len() > head_size {
            return Err(format!("{ROPE_DIVISORS} is longer than a head"));
        }
        let divisors = divisors.decode().and_then(|divisors| Ok(divisors.into_vec::<f32>()?));
        scaling.insert("divisors".into(), json!(divisors.map_err(|error| error.to_string())?));
    }
    json.insert("rope_scaling".into(), scaling.into());
    (architecture.implied_in_gguf)(&mut json);

    let mut config = Config::new(&json, &[])?;
    config.has_gguf_order = true;
    for rope in config.layers.iter_mut().flat_map(|layer| &mut layer.rope) {
        rope.is_interleaved = architecture.gguf_interleaves_rope;
    }
    Ok(config)
}

pub(crate) fn integer(value: usize) -> Value {
    Value::Numbers(Tensor::scalar(value as u32))
}

fn float(value: f32) -> Value {
    Value::Numbers(Tensor::scalar(value))
}

/// The metadata for a checkpoint from the hub, with [`ROPE_DIVISORS`] if it needs those.
pub(crate) fn of_settings(architecture: &Architecture, json: &Json, config: &Config) -> Result<Gguf, String> {
    let mut own: BTreeMap<&str, Value> = BTreeMap::new();
    for &(key, setting) in INTEGERS {
        own.extend(json.get(setting).and_then(JsonValue::as_u64).map(|value| (key, integer(value as usize))));
    }
    for &(key, setting) in FLOATS {
        own.extend(json.get(setting).and_then(JsonValue::as_f64).map(|value| (key, float(value as f32))));
    }
    if config.layers.iter().all(|layer| layer.window.is_none()) {
        own.remove("attention.sliding_window");
    }
    let rope = RopeParameters::of(json, false)?;
    own.insert("context_length", integer(config.context));
    own.insert("attention.key_length", integer(config.head_size));
    own.insert("attention.value_length", integer(config.head_size));
    own.insert("rope.dimension_count", integer(rope.features(config.head_size)));
    own.insert("rope.freq_base", float(rope.rope_theta));
    if json.contains_key("rope_local_base_freq") {
        own.insert("rope.freq_base_swa", float(RopeParameters::of(json, true)?.rope_theta));
    }
    let mut gguf = Gguf::default();
    match rope.rope_type.as_deref() {
        Some(kind @ ("linear" | "yarn")) => {
            own.insert("rope.scaling.type", Value::Text(kind.into()));
            own.extend(rope.factor.map(|factor| ("rope.scaling.factor", float(factor))));
            own.extend(
                rope.original_max_position_embeddings.map(|len| ("rope.scaling.original_context_length", integer(len))),
            );
            own.extend(rope.beta_fast.map(|turns| ("rope.scaling.yarn_beta_fast", float(turns))));
            own.extend(rope.beta_slow.map(|turns| ("rope.scaling.yarn_beta_slow", float(turns))));
        }
        Some("llama3") => {
            let factors = rope.rope(config.head_size, config.context)?.frequency_factors;
            let divisors = Tensor::vector(factors.iter().map(|factor| factor.recip() as f32).collect());
            gguf.tensors.insert(ROPE_DIVISORS.into(), divisors.into());
        }
        _ => {}
    }
    own.extend((architecture.gguf_keys)(json, config));
    gguf.metadata = own.into_iter().map(|(key, value)| (format!("{}.{key}", architecture.gguf_name), value)).collect();
    gguf.metadata.insert("general.architecture".into(), Value::Text(architecture.gguf_name.into()));
    check_round_trip(architecture, &gguf, config)?;
    Ok(gguf)
}

/// GGUF leaves much to the architecture's name. A model that differs from that would come back as another.
fn check_round_trip(architecture: &Architecture, gguf: &Gguf, wanted: &Config) -> Result<(), String> {
    let mut stored = config(architecture, gguf)?;
    for rope in stored.layers.iter_mut().flat_map(|layer| &mut layer.rope) {
        rope.is_interleaved = false;
    }
    let differences = [
        (stored.layers != wanted.layers, "windows or RoPE"),
        (stored.attention_scale != wanted.attention_scale, "scale of attention"),
        (stored.routing != wanted.routing, "weighing of experts"),
    ];
    match differences.iter().find(|(differs, _)| *differs) {
        Some((_, what)) => Err(format!("GGUF's {} cannot hold this model's {what}", architecture.gguf_name)),
        None => Ok(()),
    }
}
