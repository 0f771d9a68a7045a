//! The layers of state-space and linear-attention decoders, which pass a recurrent state from call to call.

use ferrule_graph::{DType, Result, Size, Var, Window, shape};

use super::conv_pool::with_channel_bias;
use super::loops::{Iteration, for_loop};
use super::{Operator, many};
use crate::error::ensure;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    many("CausalConvWithState", causal_conv),
    many("LinearAttention", linear_attention),
    many("com.microsoft.CausalConvWithState", causal_conv),
    many("com.microsoft.LinearAttention", linear_attention),
];

fn causal_conv<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    // The rank of the input says the same.
    c.ignore(&["ndim"]);
    c.require_defaults(&[
        ("channels_last", 0),
        ("input_channel_offset", 0),
        ("input_channels", 0),
        ("state_channels_last", -1),
        ("state_length", 0),
        ("state_update_capacity", 0),
        ("state_window", 0),
    ])?;
    let x = c.ranked(0, 3)?;
    let weights = c.ranked(1, 3)?;
    let is_gated = c.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let window = Window::new(c.g.fix_size(&weights.size(2)?)? as usize).dilated(c.count("dilation", Some(1))?);
    let channels = c.g.fix_size(&x.size(1)?)?;
    let history = window.extent() - 1;
    let past = c.optional(3)?.map_or_else(|| c.g.full(x.dtype(), shape![x.size(0)?, channels, history], 0), Ok)?;
    let all = c.g.concat(&[past, x], 2)?;
    let state = all.slice(2, x.size(2)?, history, 1)?;
    if !c.g.assume_unequal(x.size(2)?, 0) {
        return Ok(vec![x, state]);
    }
    let y = with_channel_bias(all.widened()?.conv(weights.widened()?, &[window], channels as usize)?, c.optional(2)?)?;
    Ok(vec![if is_gated { y.silu()? } else { y }.cast(x.dtype())?, state])
}

/// The state is `[batch, heads, key features, value features]`.
fn linear_attention<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    c.ignore(&["chunk_size"]);
    c.require_defaults(&[("state_window", 0)])?;
    let rules =
        [("gated_delta", [true, true]), ("linear", [false, false]), ("gated", [true, false]), ("delta", [false, true])];
    ensure!(c.choice("update_rule", &rules)? == [c.has(4), c.has(5)], "the decay and beta do not fit the update rule");
    let query_heads = c.count("q_num_heads", None)?;
    let key_heads = c.count("kv_num_heads", None)?;
    let heads = match c.int("v_num_heads", 0)? {
        0 => key_heads as i64,
        heads => heads,
    };
    let input = |index: usize, count: Size| c.input(index)?.cast(DType::F32)?.split_heads(count);
    let repeated = |x: Var<'g>| x.repeat_interleave(1, (Size::from(heads) / x.size(1)?).max(1));
    let queries = repeated(input(0, query_heads.into())?)?;
    let keys = repeated(input(1, key_heads.into())?)?;
    let values = input(2, heads.into())?;
    // These two may broadcast, which the loop's body must know beforehand.
    let width = |index: usize| c.g.fix_size(&c.input(index)?.size(-1)?);
    let mut decays = None;
    if c.has(4) {
        width(4)?;
        decays = Some(input(4, heads.into())?.exp()?);
    }
    let rates = if c.has(5) { Some(input(5, width(5)?.into())?) } else { None };

    let dtype = c.input(0)?.dtype();
    let past = c.optional(3)?;
    let state_shape = shape![keys.size(0)?, heads, keys.size(3)?, values.size(3)?];
    let state = past.map_or_else(|| c.g.full(DType::F32, &state_shape, 0), |past| past.cast(DType::F32))?;
    let keeps_states = c.wants(2);
    let body: Iteration<'_> = &|token, states, shared| {
        let rows = shared.iter().map(|x| x.map(|x| x.gather(2, token)?.unsqueeze(2)).transpose());
        let [Some(query), Some(key), Some(value), decay, rate] = rows.collect::<Result<Vec<_>>>()?[..] else {
            unreachable!("listed below")
        };
        let state = decay.map_or(Ok(states[0]), |decay| states[0] * decay.transpose(2, 3))?;
        let update = rate.map_or(Ok(value), |rate| rate * (value - key.matmul(state)))?;
        let state = (state + key.transpose(2, 3)? * update)?;
        let mut results = vec![state, query.grouped_matmul(state)?.squeeze(&[2])?];
        if keeps_states {
            results.push(state);
        }
        Ok(results)
    };
    let results =
        for_loop(c, &keys.size(2)?, vec![state], &[Some(queries), Some(keys), Some(values), decays, rates], body)?;

    let usual = (c.g.fix_size(&keys.size(3)?)? as f64).sqrt().recip();
    let scale = c.optional_float("scale")?.filter(|&scale| scale != 0.0).unwrap_or(usual);
    let y = (results[1].permute(&[1, 2, 0, 3])? * scale)?.merge_heads()?.cast(dtype)?;
    let state_dtype = past.map_or(dtype, Var::dtype);
    let mut outputs = vec![y, results[0].cast(state_dtype)?];
    if let Some(all_states) = results.get(2) {
        outputs.push(all_states.transpose(0, 1)?.cast(state_dtype)?);
    }
    Ok(outputs)
}
