//! Attention in prefill and in decoding, on the filled part of a larger KV cache.

use ferrule_cpu_kernels::{Attention, AttentionOptions, Layout, Result, TensorView};

use crate::{assert_close, engines, noise};

const BATCH: usize = 2;
const HEAD_SIZE: usize = 20;
const VALUE_SIZE: usize = 70;
const CAPACITY: usize = 160;

/// The output for one query, whose visible keys and values are the rows of the slices.
fn naive(query: &[f32], keys: &[f32], values: &[f32], scale: f64) -> Vec<f64> {
    let score = |key: &[f32]| key.iter().zip(query).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() * scale;
    let weights: Vec<f64> = keys.chunks(HEAD_SIZE).map(|key| score(key).exp()).collect();
    let total: f64 = weights.iter().sum();
    let mut output = vec![0.0; VALUE_SIZE];
    for (weight, value) in weights.iter().zip(values.chunks(VALUE_SIZE)) {
        for (sum, &element) in output.iter_mut().zip(value) {
            *sum += weight / total * f64::from(element);
        }
    }
    output
}

fn check(heads: usize, kv_heads: usize, query_count: usize, key_count: usize, options: AttentionOptions) -> Result<()> {
    let queries = noise(1, BATCH * heads * query_count * HEAD_SIZE);
    let keys = noise(2, BATCH * kv_heads * CAPACITY * HEAD_SIZE);
    let values = noise(3, BATCH * kv_heads * CAPACITY * VALUE_SIZE);
    let scale = options.scale.map_or(1.0 / (HEAD_SIZE as f64).sqrt(), f64::from);
    let mut expected = Vec::new();
    for (row, query) in queries.chunks(HEAD_SIZE).enumerate() {
        let first = row / query_count / (heads / kv_heads) * CAPACITY;
        let visible = if options.causal { key_count - query_count + row % query_count + 1 } else { key_count };
        let keys = &keys[first * HEAD_SIZE..][..visible * HEAD_SIZE];
        expected.extend(naive(query, keys, &values[first * VALUE_SIZE..], scale));
    }

    let filled = |size: usize| Layout::dense(&[BATCH, kv_heads, CAPACITY, size]).slice(2, 0, key_count, 1);
    let queries = TensorView::new(&queries, &[BATCH, heads, query_count, HEAD_SIZE])?;
    let keys = TensorView::strided(&keys, &filled(HEAD_SIZE))?;
    let values = TensorView::strided(&values, &filled(VALUE_SIZE))?;
    for engine in engines() {
        let mut output = vec![f32::NAN; expected.len()];
        Attention::new(&engine, options).run(&queries, &keys, &values, &mut output)?;
        assert_close(&output, &expected, 1e-5, (heads, kv_heads, query_count, key_count, options, engine.level()));
    }
    Ok(())
}

const CAUSAL: AttentionOptions = AttentionOptions { scale: None, causal: true };
const UNMASKED: AttentionOptions = AttentionOptions { scale: Some(0.7), causal: false };

#[test]
fn prefill() -> Result<()> {
    check(2, 2, 53, 53, CAUSAL)?;
    check(4, 2, 30, 150, CAUSAL)?;
    check(3, 1, 9, 5, UNMASKED)
}

#[test]
fn decode() -> Result<()> {
    check(4, 2, 1, 37, CAUSAL)?;
    check(2, 1, 2, 150, CAUSAL)?;
    check(1, 1, 1, 1, UNMASKED)
}

#[test]
fn empty_sequences() -> Result<()> {
    check(2, 1, 0, 7, CAUSAL)?;
    check(2, 1, 1, 0, UNMASKED)?;
    check(2, 1, 9, 0, UNMASKED)
}
