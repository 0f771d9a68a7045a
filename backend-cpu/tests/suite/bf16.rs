//! Kernels that multiply in `bf16`: only on request.

use std::sync::Arc;

use ferrule_backend_cpu::{Cpu, CpuOptions, SimdLevel};
use ferrule_runtime::graph::{Builder, DType, PoolOp, Result, Tensor, Var, Window, interpret};
use ferrule_runtime::{Backend, Call, Options, Precision, Session};

use crate::{Case, check};

fn options(precision: Precision) -> Options {
    let mut options = Options::default();
    options.precision = precision;
    options
}

/// Runs a graph with [`Precision::Bf16`] at every level. Its error, as a share of each output's norm, must be that of a
/// few roundings to `bf16` where the level has that type, and that of `f32` elsewhere.
#[track_caller]
fn check_rounded(name: impl std::fmt::Debug, build: impl for<'g> FnOnce(&'g Case) -> Result<Vec<Var<'g>>>) {
    let (graph, inputs) = Case::build(build);
    let expected = interpret(&graph, &inputs).unwrap();
    for (level, threads) in crate::levels_and_threads() {
        let cpu = Cpu::with_options(CpuOptions { threads: Some(threads), simd: Some(level) }).unwrap();
        let session = Session::new(graph.clone(), [Arc::new(cpu) as _], options(Precision::Bf16)).unwrap();
        let names = graph.inputs().map(|(name, _)| name.to_string());
        let outputs = session.run(names.zip(inputs.iter().cloned())).unwrap();
        let mut worst = 0f32;
        for (position, expected) in expected.iter().enumerate() {
            let got = outputs[position].to_vec::<f32>().unwrap();
            let mut error = 0f32;
            let mut norm = 0f32;
            for (got, want) in got.into_iter().zip(expected.to_vec::<f32>().unwrap()) {
                if want.is_finite() {
                    error = error.hypot(got - want);
                    norm = norm.hypot(want);
                } else {
                    assert!(got == want || got.is_nan() && want.is_nan(), "{name:?} at {level}: {got} is not {want}");
                }
            }
            assert!(error.is_finite(), "{name:?} at {level}: output {position} is not finite");
            worst = worst.max(error / norm);
        }
        let allowed = if level.has_bf16() { 1e-4..1e-2 } else { 0.0..1e-5 };
        assert!(allowed.contains(&worst), "{name:?} at {level}: the error is {worst}");
    }
}

/// A value of `f32` that was rounded to `bf16`.
fn exact(x: Var<'_>) -> Result<Var<'_>> {
    x.cast(DType::BF16)?.cast(DType::F32)
}

fn square(taps: usize, stride: usize) -> [Window; 2] {
    [(); 2].map(|()| Window::new(taps).strided(stride).padded(taps / 2, taps / 2))
}

#[test]
fn exact_operands_keep_the_accuracy_of_f32() {
    for [m, k, n] in [[1, 70, 330], [17, 34, 33], [45, 2100, 81], [300, 18, 49]] {
        check([m, k, n], |case| {
            let x = case.input(DType::BF16, &[2, m, k])?.cast(DType::F32)?;
            let constant = (x.matmul(exact(case.weights(&[k, n])?)?)? + case.input(DType::F32, &[2, m, n])?)?.relu()?;
            let computed = x.matmul(exact(case.input(DType::F32, &[2, n, k])?)?.transpose(1, 2)?)?.gelu()?;
            // One inexact operand is enough to keep a matmul in `f32`.
            let inexact_weights = x.matmul(case.weights(&[k, n])?)?;
            let inexact_rows = (x * 1.1)?.matmul(exact(case.weights(&[k, n])?)?)?;
            Ok(vec![constant, computed, inexact_weights, inexact_rows])
        });
    }
    for layer @ (channels, out_channels, groups, taps) in
        [(3, 20, 1, 7), (22, 35, 1, 3), (12, 10, 2, 3), (19, 19, 19, 5), (24, 24, 6, 3), (32, 32, 1, 3)]
    {
        check(layer, |case| {
            let x = exact(case.input(DType::F32, &[2, channels, 11, 23])?)?;
            let weights = exact(case.weights(&[out_channels, channels / groups, taps, taps])?)?;
            Ok(vec![x.conv(weights, &square(taps, 1), groups)?, x.conv(weights, &square(taps, 2), groups)?.silu()?])
        });
    }
}

#[test]
fn a_bf16_model_keeps_its_subnormal_numbers() -> ferrule_runtime::Result<()> {
    let tiny = 2f32.powi(-100) * 2f32.powi(-30);
    let g = Builder::new();
    let weights = g.constant(Tensor::from_fn(DType::BF16, [64, 64], |_| 1024.0)?);
    g.output("y", g.input("x", DType::BF16, [40, 64])?.matmul(weights)?)?;
    let session = Session::new(g.finish(), [Arc::new(Cpu::new()?) as _], Options::default())?;
    let outputs = session.run([("x", Tensor::from_fn(DType::BF16, [40, 64], |_| tiny)?)])?;
    assert_eq!(outputs[0], Tensor::from_fn(DType::BF16, [40, 64], |_| tiny * 65536.0)?);
    Ok(())
}

#[test]
fn weights_take_half_the_memory_only_where_bf16_is_allowed() -> ferrule_runtime::Result<()> {
    let cpu = Cpu::with_options(CpuOptions { threads: Some(1), simd: Some(SimdLevel::best()) })?;
    // The model's type, the precision, and whether the matmul is then in `bf16`.
    let cases = [
        (DType::F32, Precision::Auto, false),
        (DType::F32, Precision::Bf16, true),
        (DType::F16, Precision::Auto, false),
        (DType::BF16, Precision::Auto, false),
        (DType::BF16, Precision::Bf16, true),
        (DType::BF16, Precision::F32, false),
    ];
    for (dtype, precision, is_rounded) in cases {
        let g = Builder::new();
        let weights = Tensor::from_fn(DType::F32, [512, 256], |i| 1.0 / (i % 100 + 1) as f32)?.cast(dtype)?;
        let x = g.input("x", dtype, [100, 512])?.cast(DType::F32)?;
        g.output("y", x.matmul(g.constant(weights.cast(DType::F32)?))?)?;
        let mut plan = cpu.compile(&g.finish(), &options(precision))?.bind(&Default::default())?;
        let bytes_each = if is_rounded && SimdLevel::best().has_bf16() { 2 } else { 4 };
        assert_eq!(plan.stats().weight_bytes / weights.len(), bytes_each, "{dtype} with {precision:?}");
        let ones = Tensor::from_fn(dtype, [100, 512], |_| 1.0)?;
        assert_eq!(plan.run(Call::new(&[ones.into()]))?[0].to_host()?.shape()[..], [100, 256]);
    }
    Ok(())
}

#[test]
fn residual_blocks_pass_bf16_between_their_layers() {
    for channels in [18, 37, 80] {
        check_rounded(channels, |case| {
            let layer = |x, inputs: usize, outputs: usize, windows: [Window; 2], groups: usize| -> Result<Var<'_>> {
                let taps = windows[0].size;
                let weights = case.weights(&[outputs, inputs / groups, taps, taps])?;
                Var::conv(x, weights, &windows, groups)? + case.weights(&[outputs, 1, 1])
            };
            let stem = layer(case.input(DType::F32, &[2, 3, 31, 45])?, 3, channels, square(5, 1), 1)?.relu()?;
            let x = stem.pool(PoolOp::Max, &square(3, 2))?;
            let wide = layer(x, channels, 50, square(1, 1), 1)?.silu()?;
            let wide = layer(wide, 50, 50, square(3, 1), 50)?.relu()?;
            let x = (layer(wide, 50, channels, square(1, 1), 1)? + x)?;
            Ok(vec![layer(x, channels, 7, square(3, 1), 1)?, (x * x)?])
        });
    }
}

#[test]
fn a_long_k_keeps_its_partial_sums_in_f32() {
    check_rounded("two layers", |case| {
        let hidden = case.input(DType::F32, &[23, 5000])?.matmul(case.weights(&[5000, 70])?)?.relu()?;
        Ok(vec![hidden.matmul(case.weights(&[70, 9])?)?])
    });
}

#[test]
fn nan_and_infinity_stay_in_their_rows() {
    check_rounded("two layers", |case| {
        let special = |i: usize| [f32::NAN, f32::INFINITY].get(i / 40).filter(|_| i % 40 == 39).copied().unwrap_or(0.0);
        let x = (case.input(DType::F32, &[35, 40])? + case.feed(Tensor::from_fn(DType::F32, [35, 40], special)?)?)?;
        let hidden = x.matmul(case.weights(&[40, 130])?)?;
        Ok(vec![hidden, (hidden * hidden)?.matmul(case.weights(&[130, 21])?.abs()?)?])
    });
}

#[test]
fn attention_of_few_and_of_many_queries() {
    for sizes @ [queries, keys, head_size] in [[1, 300, 64], [3, 9, 16], [21, 21, 18], [70, 133, 32], [130, 600, 80]] {
        check_rounded(sizes, |case| {
            let projected = |heads: usize, rows: usize| {
                let weights = (case.weights(&[20, head_size])? * 0.5)?;
                case.input(DType::F32, &[2, heads, rows, 20])?.matmul(weights)
            };
            let cache = |dtype: DType| case.input(dtype, &[2, 2, keys, head_size])?.cast(DType::F32);
            let bias = case.input(DType::F32, &[2, 1, queries, keys])?;
            let attend = |k, v| projected(4, queries)?.attention(k, v, 0.2, Some(bias));
            Ok(vec![
                attend(projected(2, keys)?, projected(2, keys)?)?.matmul(case.weights(&[head_size, 5])?)?,
                attend(projected(2, keys)?, cache(DType::F32)?)?,
                attend(cache(DType::F16)?, cache(DType::F16)?)?,
                attend(cache(DType::BF16)?, cache(DType::BF16)?)?,
            ])
        });
    }
}

#[test]
fn winograd_with_partial_tiles() {
    for layer @ (channels, out_channels, side) in [(32, 9, 7), (48, 70, 13), (64, 150, 30)] {
        check_rounded(layer, |case| {
            let x = case.input(DType::F32, &[2, channels, side, side + 1])?;
            let y = x.conv(case.weights(&[channels, channels, 3, 3])?, &square(3, 1), 1)?;
            let y = (y + case.weights(&[channels, 1, 1])?)?.relu()?;
            Ok(vec![y.conv(case.weights(&[out_channels, channels, 3, 3])?, &square(3, 1), 1)?.silu()?])
        });
    }
}
