//! Attention as exporters spell it out, at sizes on both sides of usual blocks.

use ferrule_graph::{AttentionMask, DType, Result, Size, Tensor, Var, shape};

use super::Run;
use super::case::Case;

pub(super) fn attention(run: &mut Run<'_>) {
    // Heads, those of the keys, queries, keys, and the features of a key and of a value.
    let sizes = [
        [1, 1, 1, 1, 4, 4],
        [2, 2, 5, 0, 8, 8],
        [3, 3, 21, 21, 16, 16],
        [2, 1, 70, 133, 32, 20],
        [9, 3, 1, 300, 64, 64],
        [1, 1, 3, 1100, 12, 128],
        [7, 1, 1, 900, 128, 128],
        [4, 2, 7, 9, 5, 3],
    ];
    for [heads, shared, queries, keys, head_size, width] in sizes {
        run.case(format!("{heads}×{queries}×{head_size} over {shared}×{keys}×{width}"), |case| {
            let q = case.floats(&[2, heads, queries, head_size])?;
            let k = case.floats(&[2, shared, keys, head_size])?;
            let v = case.floats(&[2, shared, keys, width])?;
            let bias = case.floats(&[2, 1, queries, keys])?;
            case.output(q.attention(k, v, 0.4, Some(bias))?.merge_heads())
        });
    }
    for safe_softmax in [false, true] {
        run.case(format!("rows that are masked whole, safe_softmax: {safe_softmax}"), |case| {
            masked(case, safe_softmax)
        });
    }
    for [queries, keys] in [[1, 700], [3, 301], [130, 300]] {
        for (lowest, dtype) in [(f64::NEG_INFINITY, DType::F32), (f32::MIN.into(), DType::F16)] {
            let name = format!("a window over {queries}×{keys} of {dtype}, masked by {lowest:e}");
            run.case(name, |case| windowed(case, [queries, keys], lowest, dtype));
        }
    }
    for (queries, keys, dtype) in
        [(1, 700, DType::F16), (1, 40, DType::F32), (21, 300, DType::F16), (9, 30, DType::F32)]
    {
        run.case(format!("a paged cache of {dtype}, for {queries}×{keys}"), |case| paged(case, queries, keys, dtype));
    }
    run.case("scores far apart", |case| {
        let x = || case.floats(&[1, 2, 90, 8]);
        let steps = (case.g.iota(90)? - 40)?.abs()?.cast(DType::F32)?;
        case.output(x()?.attention(x()?, x()?, 1.0, Some((steps * -4.0)?)))
    });
    run.case("half precision", |case| {
        let x = || case.input(DType::F16, &[1, 2, 19, 16]);
        case.output(x()?.attention(x()?, x()?, 0.25, None))
    });
    run.case("an encoder layer", encoder);
    for interleaved in [false, true] {
        run.case(format!("a decoder layer, interleaved: {interleaved}"), |case| decoder(case, interleaved));
    }
}

/// Three sequences of different lengths, whose keys lie anywhere in a pool. One result has a window and sinks.
fn paged(case: &Case, queries: usize, keys: usize, dtype: DType) -> Result<()> {
    let slots = case.feed(Tensor::from_fn(DType::I32, [3, keys], |_| case.random.below(500) as i64)?)?;
    let rows = || case.input(dtype, &[2, 500, 16])?.gather(1, slots)?.transpose(0, 1)?.cast(DType::F32);
    let q = case.floats(&[3, 4, queries, 16])?;
    let end = |i: usize| (keys - queries - i / queries * keys / 4 + i % queries + 1) as i64;
    let mut mask = AttentionMask::default();
    mask.is_causal = true;
    mask.key_ends = Some(case.feed(Tensor::from_fn(DType::I32, [3, queries], end)?)?);
    case.output(q.masked_attention(rows()?, rows()?, 0.4, &mask))?;
    mask.window = Some(7);
    mask.sinks = Some(case.weights(&[4])?);
    case.output(q.masked_attention(rows()?, rows()?, 0.4, &mask))
}

fn masked(case: &Case, safe_softmax: bool) -> Result<()> {
    case.try_each_candidate();
    let q = case.floats(&[3, 11, 8])?;
    let k = case.floats(&[3, 8, 150])?;
    let v = case.floats(&[3, 150, 8])?;
    // The first row sees no key, and others see none in their first blocks.
    let is_seen = (case.g.iota(150)? + case.g.iota(11)?.unsqueeze(1)? * 14)?.greater(149)?;
    let weights = is_seen.select(q.matmul(k)?, f64::NEG_INFINITY)?.softmax(-1)?;
    let zero = case.g.scalar(DType::F32, 0)?;
    case.output(if safe_softmax { weights.is_nan()?.select(zero, weights)? } else { weights }.matmul(v)?.tanh())
}

fn projection<'g>(case: &'g Case, x: Var<'g>, features: usize) -> Result<Var<'g>> {
    x.matmul((case.weights(&[48, features])? * 0.3)?)? + case.weights(&[features])
}

fn encoder(case: &Case) -> Result<()> {
    let x = case.floats(&[2, 21, 48])?;
    let heads = || projection(case, x, 48)?.split_heads(3);
    let scores = ((heads()?.matmul(heads()?.transpose(2, 3)?)? / 4.0)? + case.floats(&[2, 1, 1, 21]))?;
    let mixed = scores.softmax(-1)?.matmul(heads()?)?.merge_heads()?;
    case.output((projection(case, mixed, 48)? + x)?.layer_norm(-1, 1e-5))
}

/// With RoPE, a KV cache, and keys and values that are repeated for their heads.
fn decoder(case: &Case, interleaved: bool) -> Result<()> {
    let new = case.varying("new", [5, 1]);
    let past = case.varying("past", [0, 77]);
    let x = case.drawn(DType::F32, &shape![1, new, 48])?;
    let table = || case.drawn(DType::F32, &shape![new, 4]);
    let cos = table()?;
    let sin = table()?;
    let heads = |count: usize| projection(case, x, 8 * count)?.split_heads(count);
    let cached = |latest| -> Result<Var<'_>> {
        let all = case.g.concat(&[case.drawn(DType::F32, &shape![1, 2, past, 8])?, latest], 2)?;
        case.output(Ok(all))?;
        let len: Size = all.size(2)?;
        all.unsqueeze(2)?.broadcast_to(shape![1, 2, 3, len, 8])?.reshape(shape![1, 6, len, 8])
    };
    let queries = heads(6)?.rotary(cos, sin, interleaved)?;
    let keys = cached(heads(2)?.rotary(cos, sin, interleaved)?)?;
    let values = cached(heads(2)?)?;
    case.output(queries.attention(keys, values, 0.2, None)?.merge_heads())
}

/// Causal attention in a sliding window, for which a kernel may skip keys. All keys of the second sequence are padding.
fn windowed(case: &Case, [queries, keys]: [usize; 2], lowest: f64, dtype: DType) -> Result<()> {
    let g = &case.g;
    let ends = case.feed(Tensor::new([2, 1, 1, 1], vec![keys as i64 - 9, 0])?)?;
    let positions = g.iota(keys)?;
    let distances = ((g.iota(queries)?.unsqueeze(1)? + (keys - queries) as i64)? - positions)?;
    let is_visible = distances.greater_or_equal(0)?.and(distances.less(70))?.and(positions.less(ends))?;
    let mask = is_visible.select(g.scalar(DType::F32, 0)?, lowest)?;
    let cache = || case.input(dtype, &[2, 1, keys, 40]);
    case.output(case.floats(&[2, 3, queries, 40])?.attention(cache()?, cache()?, 0.2, Some(mask)))
}
