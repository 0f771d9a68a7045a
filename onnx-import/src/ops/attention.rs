//! Attention and rotary position embeddings (RoPE) of the default domain, and what all attention operators share: the
//! KV cache, and causal, sliding-window and padding masks.

use ferrule_graph::{DType, ReduceOp, Result, Size, Var};

use super::{Operator, biased, many, one};
use crate::error::{ensure, invalid, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    many("Attention", attention),
    one("ai.onnx.preview.FlexAttention", flex_attention),
    one("RotaryEmbedding", rotary_embedding),
];

/// Queries, keys and values as `[batch, heads, positions, features]`, and what is added to their scores.
pub(super) struct AttentionInputs<'g> {
    pub(super) queries: Var<'g>,
    pub(super) keys: Var<'g>,
    pub(super) values: Var<'g>,
    /// In at least `F32`, as the scores are.
    pub(super) bias: Option<Var<'g>>,
}

impl<'g> AttentionInputs<'g> {
    pub(super) fn new(queries: Var<'g>, keys: Var<'g>, values: Var<'g>) -> Self {
        Self { queries, keys, values, bias: None }
    }

    /// Concatenates the KV cache (the past keys and values) before the new ones, and returns its length.
    pub(super) fn prepend_kv_cache(&mut self, keys: Option<Var<'g>>, values: Option<Var<'g>>) -> Result<Size> {
        ensure!(keys.is_some() == values.is_some(), "past keys and past values must be given together");
        let (Some(keys), Some(values)) = (keys, values) else { return Ok(Size::ZERO) };
        let g = keys.builder();
        self.keys = g.concat(&[keys, self.keys], 2)?;
        self.values = g.concat(&[values, self.values], 2)?;
        keys.size(2)
    }

    /// The type of the scores.
    pub(super) fn score_type(&self) -> Result<DType> {
        Ok(self.queries.widened()?.dtype())
    }

    pub(super) fn add_bias(&mut self, bias: Var<'g>) -> Result<()> {
        self.bias = Some(biased(bias.cast(self.score_type()?)?, self.bias)?);
        Ok(())
    }

    /// Adds `penalty` to the scores that are not `allowed`.
    pub(super) fn mask(&mut self, allowed: Var<'g>, penalty: f64) -> Result<()> {
        self.add_bias(allowed.select(allowed.builder().scalar(self.score_type()?, 0)?, penalty)?)
    }

    pub(super) fn key_positions(&self) -> Result<Var<'g>> {
        self.keys.builder().iota(self.keys.size(2)?)
    }

    /// How far each key lies behind each query, the first of which has the position `first`.
    pub(super) fn distances(&self, first: Var<'g>) -> Result<Var<'g>> {
        (first.builder().iota(self.queries.size(2)?)?.unsqueeze(1)? + first)? - self.key_positions()
    }

    /// The scale that is `given`, or else `1/√head_dim`.
    pub(super) fn scale(&self, given: Option<f64>) -> Result<f64> {
        match given {
            Some(scale) => Ok(scale),
            None => Ok((self.queries.builder().fix_size(&self.queries.size(3)?)? as f64).sqrt().recip()),
        }
    }

    pub(super) fn scores(&self, scale: f64) -> Result<Var<'g>> {
        self.queries.widened()?.grouped_matmul(self.keys.widened()?.transpose(2, 3)?)? * scale
    }

    /// The sum of the values weighted by the attention `weights`, in the queries' type.
    pub(super) fn weighted_values(&self, weights: Var<'g>) -> Result<Var<'g>> {
        weights.grouped_matmul(self.values.cast(weights.dtype())?)?.cast(self.queries.dtype())
    }

    pub(super) fn attend(&self, scale: f64) -> Result<Var<'g>> {
        self.weighted_values(biased(self.scores(scale)?, self.bias)?.softmax(-1)?)
    }
}

/// `cap · tanh(scores / cap)`, or the scores themselves for a cap of 0.
pub(super) fn soft_capped(scores: Var<'_>, cap: f64) -> Result<Var<'_>> {
    if cap > 0.0 { (scores / cap)?.tanh()? * cap } else { Ok(scores) }
}

/// An input with its heads split off, unless they already are.
pub(super) fn with_heads_split<'g>(c: &Call<'_, 'g>, x: Var<'g>, count: &str) -> Result<Var<'g>> {
    c.ignore(&[count]);
    if x.rank() == 4 { Ok(x) } else { x.split_heads(c.count(count, None)?) }
}

fn attention<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let input = |index, count| with_heads_split(c, c.input(index)?, count);
    let mut heads =
        AttentionInputs::new(input(0, "q_num_heads")?, input(1, "kv_num_heads")?, input(2, "kv_num_heads")?);
    let past = heads.prepend_kv_cache(c.optional(4)?, c.optional(5)?)?;
    apply_masks(c, &mut heads, past)?;

    let dtype = heads.queries.dtype();
    let scale = heads.scale(c.optional_float("scale")?)?;
    let scores = heads.scores(scale)?;
    let capped = soft_capped(scores, c.float("softcap", 0.0)?)?;
    let logits = biased(capped, heads.bias)?;
    // The inputs' own type, if it is named, is no reason to round the scores.
    let precision = c.dtype("softmax_precision")?.filter(|&named| named != dtype).unwrap_or(logits.dtype());
    let weights = logits.cast(precision)?.softmax(-1)?.cast(logits.dtype())?;
    // A query whose keys are all masked gives zeros, where the softmax gives NaN.
    let zeroed = |x: Var<'g>| match heads.bias {
        Some(bias) if [3, 6].iter().any(|&input| c.has(input)) || c.int("left_window_size", -1)? >= 0 => {
            (!bias.reduce(ReduceOp::Max, &[-1])?.equal(f64::NEG_INFINITY)?)?.select(x, 0)
        }
        _ => Ok(x),
    };
    let y = zeroed(heads.weighted_values(weights)?)?;
    let mode = c.int("qk_matmul_output_mode", 0)?;
    let stage = [scores, capped, logits, zeroed(weights)?].get(mode as usize).copied();
    let stage = stage.ok_or_else(|| unsupported!("the qk_matmul_output_mode {mode}"))?.cast(dtype)?;
    Ok(vec![if c.input(0)?.rank() == 3 { y.merge_heads()? } else { y }, heads.keys, heads.values, stage])
}

fn apply_masks<'g>(c: &Call<'_, 'g>, heads: &mut AttentionInputs<'g>, past: Size) -> Result<()> {
    const MASKED: f64 = f64::NEG_INFINITY;
    if let Some(mask) = c.optional(3)? {
        let mut padding = vec![(Size::ZERO, Size::ZERO); mask.rank()];
        if !c.g.assume_equal(mask.size(-1)?, heads.keys.size(2)?) {
            padding[mask.axis(-1)?].1 = heads.keys.size(2)? - mask.size(-1)?;
        }
        match mask.dtype() {
            DType::Bool => heads.mask(mask.pad(&padding, false)?, MASKED)?,
            _ => heads.add_bias(mask.cast(heads.score_type()?)?.pad(&padding, MASKED)?)?,
        }
    }
    let mut first = c.g.size(past)?;
    if let Some(lens) = c.optional(6)? {
        let lens = lens.reshape([-1, 1, 1, 1])?;
        heads.mask(heads.key_positions()?.less(lens)?, MASKED)?;
        first = (lens - heads.queries.size(2)?)?;
    }
    let behind = c.int("left_window_size", -1)?;
    let ahead = c.int("right_window_size", -1)?;
    let ahead = if c.flag("is_causal", false)? { 0 } else { ahead };
    if ahead >= 0 {
        heads.mask(heads.distances(first)?.greater_or_equal(-ahead)?, MASKED)?;
    }
    if behind >= 0 {
        heads.mask(heads.distances(first)?.less_or_equal(behind)?, MASKED)?;
    }
    Ok(())
}

fn flex_attention<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let queries = c.ranked(0, 4)?;
    let dtype = c.dtype("softmax_precision")?.unwrap_or(queries.widened()?.dtype());
    let heads = AttentionInputs::new(queries.cast(dtype)?, c.ranked(1, 4)?.cast(dtype)?, c.ranked(2, 4)?.cast(dtype)?);
    let modified = |name: &str, x: Var<'g>| match c.optional_graph(name)? {
        Some(body) => c.run(body, vec![x.into()])?.first().ok_or_else(|| invalid!("{name} has no output"))?.var(c.g),
        None => Ok(x),
    };
    let scores = modified("score_mod", heads.scores(heads.scale(c.optional_float("scale")?)?)?.cast(dtype)?)?;
    modified("prob_mod", scores.softmax(-1)?)?.grouped_matmul(heads.values)?.cast(queries.dtype())
}

/// Applies RoPE to `[batch, heads, positions, features]`. `tables` are the cosines and the sines. They have a row for
/// each position id, or without `positions`, for each position of each batch entry.
pub(super) fn apply_rope<'g>(
    x: Var<'g>,
    tables: [Var<'g>; 2],
    positions: Option<Var<'g>>,
    interleaved: bool,
) -> Result<Var<'g>> {
    let rows = |table: Var<'g>| positions.map_or(Ok(table), |ids| table.gather(0, ids))?.unsqueeze(-3);
    x.rotary(rows(tables[0])?, rows(tables[1])?, interleaved)
}

/// The tables of cosines and sines from input `first` on, cut to the features that rotate.
pub(super) fn rope_tables<'g>(c: &Call<'_, 'g>, first: usize) -> Result<[Var<'g>; 2]> {
    let features = c.int("rotary_embedding_dim", 0)?;
    let table = |index| if features > 0 { c.input(index)?.slice(-1, 0, features / 2, 1) } else { c.input(index) };
    Ok([table(first)?, table(first + 1)?])
}

fn rotary_embedding<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let y = apply_rope(
        with_heads_split(c, x, "num_heads")?,
        rope_tables(c, 1)?,
        c.optional(3)?,
        c.flag("interleaved", false)?,
    )?;
    if x.rank() == 3 { y.merge_heads() } else { Ok(y) }
}
