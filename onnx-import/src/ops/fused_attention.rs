//! The attention operators that ONNX Runtime's optimiser and model builder write.

use ferrule_graph::{DType, ReduceOp, Result, Size, Var, shape};

use super::attention::{AttentionInputs, apply_rope, rope_tables, soft_capped, with_heads_split};
use super::quantized::{int8_matmul_sums, rescaled};
use super::sampling::select_index;
use super::sizes::is_at_most;
use super::slicing::{positions, split_into};
use super::{Operator, biased, many, one};
use crate::error::{ensure, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    many("com.microsoft.Attention", attention),
    many("com.microsoft.QAttention", quantized_attention),
    many("com.microsoft.MultiHeadAttention", multi_head_attention),
    many("com.microsoft.GroupQueryAttention", group_query_attention),
    one("com.microsoft.RotaryEmbedding", rotary_embedding),
];

/// Refuses the inputs from `first` on, and the attributes that switch on what is not implemented.
fn refuse_extras(c: &Call<'_, '_>, first: usize, switches: &[&str]) -> Result<()> {
    if let Some(index) = (first..c.values().len()).find(|&index| c.has(index)) {
        return Err(unsupported!("input {index}"));
    }
    for switch in switches {
        if c.flag(switch, false)? {
            return Err(unsupported!("the attribute {switch:?}"));
        }
    }
    Ok(())
}

/// A scale of 0 stands for `1/√head_dim`.
fn scale(c: &Call<'_, '_>, heads: &AttentionInputs<'_>) -> Result<f64> {
    heads.scale(c.optional_float("scale")?.filter(|&scale| scale != 0.0))
}

/// Attention with a padding mask and a bias, after `past` positions in the KV cache.
fn masked_attention<'g>(
    c: &Call<'_, 'g>,
    heads: &mut AttentionInputs<'g>,
    past: Size,
    mask: Option<Var<'g>>,
    bias: Option<Var<'g>>,
) -> Result<Var<'g>> {
    let penalty = c.float("mask_filter_value", -10000.0)?;
    if let Some(mask) = mask {
        heads.mask(unpadded_keys(heads, mask)?, penalty)?;
    }
    if c.flag("unidirectional", false)? {
        // With fewer queries than keys, the queries are the last positions, as in decoding with a KV cache.
        let first = (heads.keys.size(2)? - heads.queries.size(2)?).max(past);
        heads.mask(heads.distances(c.g.size(first)?)?.greater_or_equal(0)?, f64::NEG_INFINITY)?;
    }
    if let Some(bias) = bias {
        heads.add_bias(bias)?;
    }
    heads.attend(scale(c, heads)?)?.merge_heads()
}

/// A mask holds each sequence's end, its end and its start, or a flag for each key or for each query and key.
fn unpadded_keys<'g>(heads: &AttentionInputs<'g>, mask: Var<'g>) -> Result<Var<'g>> {
    let g = mask.builder();
    let batch = heads.queries.size(0)?;
    let keys = heads.key_positions()?;
    let bound = |start: &Size| mask.slice(0, start, &batch, 1)?.cast(DType::I64)?.reshape(shape![batch, 1, 1, 1]);
    match mask.rank() {
        1 if g.assume_equal(mask.size(0)?, &batch) => keys.less(bound(&Size::ZERO)),
        1 if g.assume_equal(mask.size(0)?, &batch * 2) => {
            keys.less(bound(&Size::ZERO))?.and(keys.greater_or_equal(bound(&batch)))
        }
        2 => mask.greater(0)?.unsqueeze(1)?.unsqueeze(1),
        3 => mask.greater(0)?.unsqueeze(1),
        _ => Err(unsupported!("a mask of shape {}", mask.shape())),
    }
}

fn attention<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    refuse_extras(c, 6, &[])?;
    let projected = biased(c.ranked(0, 3)?.widened()?.matmul(c.input(1)?.widened()?)?, c.optional(2)?)?;
    self_attention(c, projected, c.input(0)?.dtype(), [c.optional(3)?, c.optional(4)?, c.optional(5)?])
}

fn quantized_attention<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let sums = int8_matmul_sums([c.ranked(0, 3)?, c.input(1)?], [c.optional(6)?, c.optional(7)?])?;
    let projected = biased(rescaled(sums, c.input(3)?, c.input(4)?)?, Some(c.input(2)?))?;
    self_attention(c, projected, c.input(2)?.dtype(), [c.optional(5)?, c.optional(8)?, None])
}

/// Self-attention on the fused QKV projection `projected`. The results are of `dtype`.
fn self_attention<'g>(
    c: &Call<'_, 'g>,
    projected: Var<'g>,
    dtype: DType,
    [mask, cache, bias]: [Option<Var<'g>>; 3],
) -> Result<Vec<Var<'g>>> {
    refuse_extras(c, 9, &["do_rotary", "past_present_share_buffer"])?;
    c.ignore(&["rotary_embedding_dim"]);
    let thirds = vec![projected.size(2)? / 3; 3];
    let widths = c.ints("qkv_hidden_sizes")?.map_or(thirds, |widths| widths.iter().map(Size::from).collect());
    ensure!(widths.len() == 3, "qkv_hidden_sizes must have 3 elements");
    let parts = split_into(projected, 2, &widths)?;
    let part = |index: usize| with_heads_split(c, parts[index], "num_heads");
    let mut heads = AttentionInputs::new(part(0)?, part(1)?, part(2)?);
    let stacked = |heads: &AttentionInputs<'g>| c.g.concat(&[heads.keys.unsqueeze(0)?, heads.values.unsqueeze(0)?], 0);
    let mut present = if c.wants(1) { Some(stacked(&heads)?) } else { None };
    let mut past = Size::ZERO;
    if let Some(cache) = cache {
        // The keys and the values are one cache, which grows as a whole.
        let both = c.g.concat(&[cache, stacked(&heads)?.cast(cache.dtype())?], 3)?;
        present = Some(both);
        past = cache.size(3)?;
        heads.keys = select_index(both, 0, 0)?;
        heads.values = select_index(both, 0, 1)?;
    }
    [masked_attention(c, &mut heads, past, mask, bias)?]
        .into_iter()
        .chain(present)
        .map(|result| result.cast(dtype))
        .collect()
}

fn multi_head_attention<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    refuse_extras(c, 8, &[])?;
    // Packed operands are `[batch, positions, heads, 2 or 3, features]`.
    let unpacked = |x: Var<'g>, index: usize| {
        select_index(x, 3, index)?.reshape([x.size(0)?, x.size(1)?, x.size(2)? * x.size(4)?])
    };
    let queries = c.input(0)?;
    let keys = c.optional(1)?;
    let operands = match keys {
        None => [unpacked(queries, 0)?, unpacked(queries, 1)?, unpacked(queries, 2)?],
        Some(keys) if keys.rank() == 5 => [queries, unpacked(keys, 0)?, unpacked(keys, 1)?],
        Some(keys) => [queries, keys, c.input(2)?],
    };
    // With a bias, F16 and BF16 are widened so that the sums are not rounded.
    let dtype = if c.has(3) { queries.widened()?.dtype() } else { queries.dtype() };
    let operand = |index: usize| {
        let x = operands[index].cast(dtype)?;
        // Keys and values that come with their heads split off have had their bias added.
        let bias = match c.optional(3)? {
            Some(bias) if x.rank() == 3 => Some(bias.slice(0, operands[0].size(2)? * index, x.size(2)?, 1)?),
            _ => None,
        };
        with_heads_split(c, biased(x, bias)?, "num_heads")
    };
    let mut heads = AttentionInputs::new(operand(0)?, operand(1)?, operand(2)?);
    if let Some(cache) = c.optional(6)? {
        heads.keys = heads.keys.cast(cache.dtype())?;
        heads.values = heads.values.cast(cache.dtype())?;
    }
    let past = heads.prepend_kv_cache(c.optional(6)?, c.optional(7)?)?;
    let y = masked_attention(c, &mut heads, past, c.optional(4)?, c.optional(5)?)?;
    let mut results = vec![y, heads.keys, heads.values];
    if c.wants(3) {
        results.push(biased(heads.scores(scale(c, &heads)?)?, heads.bias)?);
    }
    results.into_iter().map(|result| result.cast(queries.dtype())).collect()
}

/// Grouped-query attention (GQA) with a KV cache, for both prefill and decode.
///
/// Each sequence's keys lie at the front of the cache, and `seqlens_k` has the index of the last. The cache grows to
/// the total length, unless it is a preallocated buffer with enough capacity. Without new keys, it is only read.
fn group_query_attention<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    refuse_extras(c, 16, &["sliding_window_cache"])?;
    c.choice("k_quant_type", &[("NONE", ())])?;
    c.choice("v_quant_type", &[("NONE", ())])?;
    c.ignore(&["kv_cache_bit_width"]);
    let mut heads = gqa_inputs(c)?;
    let epsilon = c.float("qk_norm_epsilon", 1e-6)? as f32;
    for (x, gain, name) in [(&mut heads.queries, 14, "q_norm_epsilon"), (&mut heads.keys, 15, "k_norm_epsilon")] {
        let gain = c.optional(gain)?;
        let epsilon = c.float(name, epsilon)?;
        if let Some(gain) = gain {
            *x = x.in_full_precision(|x| x.rms_norm(-1, epsilon)? * gain.widened())?;
        }
    }
    let new = heads.queries.size(2)?;
    let last = c.input(5)?.cast(DType::I64)?.reshape([-1, 1, 1, 1])?;
    // In prefill, the prompt is padded at its end, so its queries start at position 0 however long it is.
    let first = (last - (&new - 1))?.relu()?;
    let total = c.size(6)?;
    let has_new_keys = is_at_most(c.g, 1, heads.keys.size(2)?);
    let interleaved = c.flag("rotary_interleaved", false)?;
    if c.flag("do_rotary", false)? {
        let position_ids = rope_positions(c, first, &new, &total)?;
        let rotate = |x| apply_rope(x, rope_tables(c, 7)?, Some(position_ids), interleaved);
        heads.queries = rotate(heads.queries)?;
        if has_new_keys {
            heads.keys = rotate(heads.keys)?;
        }
    }
    ensure!(c.has(3) == c.has(4), "past keys and past values must be given together");
    match c.optional(3)?.zip(c.optional(4)?) {
        Some((keys, values)) if has_new_keys => {
            heads.keys = update_kv_cache(keys, heads.keys, first, &total)?;
            heads.values = update_kv_cache(values, heads.values, first, &total)?;
        }
        Some(past) => (heads.keys, heads.values) = past,
        None => {}
    }
    let present = [heads.keys, heads.values];
    if !c.g.assume_equal(heads.keys.size(2)?, &total) {
        heads.keys = heads.keys.slice(2, 0, &total, 1)?;
        heads.values = heads.values.slice(2, 0, &total, 1)?;
    }

    let distances = heads.distances(first)?;
    let window = c.int("local_window_size", -1)?;
    let is_visible = distances.greater_or_equal(0)?.or(!c.flag("causal", true)?)?;
    let is_visible = is_visible.and(distances.less(if window > 0 { window } else { i64::MAX }))?;
    let last_key = if has_new_keys { last.maximum(first + (new - 1))? } else { last };
    heads.mask(is_visible.and(heads.key_positions()?.less_or_equal(last_key))?, f64::NEG_INFINITY)?;
    if let Some(bias) = c.optional(10)? {
        heads.add_bias(bias)?;
    }

    let logits = biased(soft_capped(heads.scores(scale(c, &heads)?)?, c.float("softcap", 0.0)?)?, heads.bias)?;
    let weights = match sink(c, heads.score_type()?)? {
        Some(sink) => softmax_with_sink(logits, sink)?,
        None => logits.softmax(-1)?,
    };
    let mut results = vec![heads.weighted_values(weights)?.merge_heads()?, present[0], present[1]];
    match c.int("qk_output", 0)? {
        0 => {}
        1 => results.push(heads.scores(scale(c, &heads)?)?.cast(heads.queries.dtype())?),
        2 => results.push(weights.cast(heads.queries.dtype())?),
        other => return Err(unsupported!("the qk_output {other}")),
    }
    Ok(results)
}

/// The RoPE position of each of the `new` tokens. In prefill, only the first element of `position_ids` counts.
fn rope_positions<'g>(c: &Call<'_, 'g>, first: Var<'g>, new: &Size, total: &Size) -> Result<Var<'g>> {
    let Some(given) = c.optional(9)? else { return first.reshape([-1, 1])? + c.g.iota(new) };
    let given = given.cast(DType::I64)?;
    let counted = (given.reshape([-1])?.slice(0, 0, 1, 1)? + c.g.iota(new))?.unsqueeze(0)?;
    if c.g.assume_equal(given.size(-1)?, new) {
        c.g.size(new)?.equal(total.clone())?.select(counted, given)
    } else {
        Ok(counted)
    }
}

fn gqa_inputs<'g>(c: &Call<'_, 'g>) -> Result<AttentionInputs<'g>> {
    let q_heads = c.count("num_heads", None)?;
    let kv_heads = c.count("kv_num_heads", None)?;
    if c.has(1) {
        return Ok(AttentionInputs::new(
            c.input(0)?.split_heads(q_heads)?,
            c.input(1)?.split_heads(kv_heads)?,
            c.input(2)?.split_heads(kv_heads)?,
        ));
    }
    let parts = split_into(c.input(0)?.split_heads(q_heads + 2 * kv_heads)?, 1, &shape![q_heads, kv_heads, kv_heads])?;
    Ok(AttentionInputs::new(parts[0], parts[1], parts[2]))
}

/// The KV cache `past`, grown to `total` positions, with `new_rows` written from position `first` of each sequence and
/// zeros after them.
fn update_kv_cache<'g>(past: Var<'g>, new_rows: Var<'g>, first: Var<'g>, total: &Size) -> Result<Var<'g>> {
    let g = past.builder();
    let held = past.size(2)?;
    let start = total - new_rows.size(2)?;
    // Unless the batch was padded, every sequence's new rows are its last. The cache is then updated in place.
    let is_ragged = || (!first.equal(start.clone())?)?.reshape([-1])?.reduce(ReduceOp::Max, &[0])?.to_size();
    if g.speculates() && g.assume_equal(is_ragged()?, 0) {
        if g.assume_equal(&start, &held) {
            return g.concat(&[past, new_rows], 2);
        }
        if g.assume_at_most(total, &held) && g.assume_at_most(0, &start) {
            let mut unused = past.shape();
            unused[2] = &held - total;
            return g.concat(&[past.slice(2, 0, start, 1)?, new_rows, g.full(past.dtype(), unused, 0)?], 2);
        }
    }
    let cache = if g.assume_equal(total, &held + new_rows.size(2)?) {
        g.concat(&[past, new_rows], 2)?
    } else {
        let growth = |axis| (Size::ZERO, if axis == 2 { (total - &held).max(0) } else { Size::ZERO });
        past.pad(&[0, 1, 2, 3].map(growth), 0)?
    };
    let slots = positions(cache, 2)?;
    let count = new_rows.size(2)?;
    let index = (slots - first)?;
    let rows = index.clamp(0, &count - 1)?.broadcast_to([&cache.shape()[..3], &[Size::ONE]].concat())?;
    index.less(0)?.select(cache, index.less(count)?.select(new_rows.gather_nd(rows, 2)?, 0))
}

/// An attention sink is one more score for each head, whose share of the softmax goes to no value.
fn sink<'g>(c: &Call<'_, 'g>, dtype: DType) -> Result<Option<Var<'g>>> {
    let is_smooth = c.int("smooth_softmax", -1)? == 1;
    match c.optional(11)? {
        Some(sinks) => sinks.cast(dtype)?.reshape([-1, 1, 1]).map(Some),
        None if is_smooth => c.g.scalar(dtype, 0).map(Some),
        None => Ok(None),
    }
}

fn softmax_with_sink<'g>(logits: Var<'g>, sink: Var<'g>) -> Result<Var<'g>> {
    let column = sink.broadcast_to([&logits.shape()[..3], &[Size::ONE]].concat())?;
    logits.builder().concat(&[logits, column], 3)?.softmax(-1)?.slice(3, 0, logits.size(3)?, 1)
}

fn rotary_embedding<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    refuse_extras(c, 4, &["is_packed_batching"])?;
    if c.float("scale", 1.0)? != 1.0 {
        return Err(unsupported!("a scale other than 1"));
    }
    let x = c.input(0)?;
    let tables = rope_tables(c, 2)?;
    let count = c.int("num_heads", 0)?;
    let heads = match x.rank() {
        4 => x,
        _ if count > 0 => x.split_heads(count)?,
        _ => x.split_heads(x.size(-1)? / (tables[0].size(-1)? * 2))?,
    };
    // A single position is that of the first token.
    let position_ids = if c.input(1)?.rank() == 2 { c.input(1)? } else { (c.scalar(1)? + c.g.iota(heads.size(2)?))? };
    let y = apply_rope(heads, tables, Some(position_ids), c.flag("interleaved", false)?)?;
    if x.rank() == 3 { y.merge_heads() } else { Ok(y) }
}
