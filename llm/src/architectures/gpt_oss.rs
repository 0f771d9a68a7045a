//! gpt-oss: a mixture of experts with a clamped SwiGLU, attention sinks, and a window in every other layer.

use ferrule_nn::Array;
use ferrule_runtime::graph::{BlockFormat, DType, Tensor};
use ferrule_runtime::tensor_core::{HostBuffer, Layout};
use ferrule_runtime::{Error, Result};
use serde_json::{Value, json};

use super::{Architecture, Layer, qwen};
use crate::checkpoint::config::Config;
use crate::checkpoint::{Json, Tensors, metadata};
use crate::gguf::StoredTensor;

const LIMIT: f64 = 7.0;

pub(super) const GPT_OSS: Architecture = Architecture {
    model_type: "gpt_oss",
    gguf_name: "gpt-oss",
    feed_forward,
    defaults: || json!({ "rope_theta": 15e4, "rms_norm_eps": 1e-5, "head_dim": 64, "sliding_window_pattern": 2 }),
    convert,
    names: &[&[("post_attention_layernorm", "post_attention_norm"), ("self_attn.sinks", "attn_sinks.weight")]],
    implied_in_gguf,
    gguf_keys: |json, _| {
        let hidden = json.get("intermediate_size").and_then(Value::as_u64).unwrap_or(0);
        vec![("expert_feed_forward_length", metadata::integer(hidden as usize))]
    },
    ..qwen::QWEN2
};

fn feed_forward<'g>(x: Array<'g>, layer: &Layer<'_, 'g>) -> Array<'g> {
    layer.experts(layer.norm(x, "post_attention_layernorm"), |gate, up| {
        let gate = gate.minimum(LIMIT);
        gate * (gate * 1.702).sigmoid() * (up.clamp(-LIMIT, LIMIT) + 1.0)
    })
}

fn implied_in_gguf(json: &mut Json) {
    json.insert("sliding_window_pattern".into(), 2.into());
    json.remove("rope_local_base_freq");
    json.insert("rope_parameters".into(), json!({ "truncate": false }));
}

/// The hub has the experts' matrices transposed or in MXFP4, with the rows of the gate and of `up_proj` in turns.
fn convert(tensors: &mut Tensors, _: &Config) -> Result<()> {
    let stored = std::mem::take(tensors);
    for (name, tensor) in &stored {
        let Some((layer, part)) = name.split_once(".experts.") else {
            tensors.insert(name.replace(".router.", ".gate."), tensor.clone());
            continue;
        };
        let (projection, kind) = part.rsplit_once(['.', '_']).unwrap_or((part, ""));
        let data = &tensor.data;
        let (whole, ending) = match (kind, data.shape().rank()) {
            ("bias", 2) => (tensor.clone(), "bias"),
            ("weight", 3) => (data.select(&Layout::dense(data.shape()).permute(&[0, 2, 1]))?.into(), "weight"),
            ("blocks", 4) => (mxfp4(data, stored.get(&name.replace("_blocks", "_scales")))?, "weight"),
            ("scales", _) => continue,
            _ => return Err(Error::Unsupported(format!("the tensor {name:?} has no place in gpt-oss"))),
        };
        let parts: &[&str] = if projection == "gate_up_proj" { &["gate_proj", "up_proj"] } else { &[projection] };
        for (first, part) in parts.iter().enumerate() {
            let shape = whole.data.shape();
            let rows = Layout::dense(shape).slice(1, first, shape[1] / parts.len(), parts.len() as isize);
            let own = StoredTensor { data: whole.data.select(&rows)?, format: whole.format };
            tensors.insert(format!("{layer}.experts.{part}.{ending}"), own);
        }
    }
    Ok(())
}

/// Joins codes of `[experts, outputs, blocks, 16]`, two neighbours in each byte, with their scales.
fn mxfp4(codes: &Tensor, scales: Option<&StoredTensor>) -> Result<StoredTensor> {
    let format = BlockFormat::MXFP4;
    let shape = codes.shape();
    let fits = |scales: &&StoredTensor| scales.data.bytes().len() * 16 == codes.bytes().len() && shape[3] == 16;
    let scales =
        scales.filter(fits).ok_or_else(|| Error::Input(format!("MXFP4 codes of {shape} lack their scales")))?;
    let mut blocks = HostBuffer::zeroed(scales.data.bytes().len() * format.bytes)?;
    let sources = codes.bytes().as_chunks::<16>().0.iter().zip(scales.data.bytes());
    for (block, (codes, &scale)) in blocks.chunks_exact_mut(format.bytes).zip(sources) {
        let code = |index: usize| (codes[index / 2] >> (index % 2 * 4)) & 15;
        block[0] = scale;
        for (index, byte) in block[1..].iter_mut().enumerate() {
            *byte = code(index) | code(index + 16) << 4;
        }
    }
    codes.evict();
    let data = Tensor::from_buffer(DType::U8, [shape[0], shape[1], shape[2] * format.bytes], blocks)?;
    Ok(StoredTensor { data, format: Some(format) })
}
