//! GEMM and GEMV, with every kind of weights and of epilogue.

use ferrule_cpu_kernels::gemm::HalfFormat;
use ferrule_cpu_kernels::{
    Activation, BlockFormat, Epilogue, Int8Matrix, Layout, PackedMatrix, QuantizedMatrix, Result, Tensor, TensorView,
    WeightFormat,
};

use crate::{assert_close, engines, noise};

/// M, K and N: GEMVs, partial tiles, several K blocks, several tasks, and empty matrices.
const SIZES: [[usize; 3]; 9] = [
    [1, 70, 330],
    [3, 33, 200],
    [7, 1, 1],
    [13, 1100, 67],
    [110, 40, 129],
    [5, 0, 9],
    [1, 0, 200],
    [0, 4, 4],
    [4, 4, 0],
];

fn naive([m, k, n]: [usize; 3], a: impl Fn(usize, usize) -> f32, b: impl Fn(usize, usize) -> f32) -> Vec<f64> {
    (0..m * n).map(|at| (0..k).map(|step| f64::from(a(at / n, step)) * f64::from(b(step, at % n))).sum()).collect()
}

#[test]
fn f32_at_many_sizes() -> Result<()> {
    for size @ [m, k, n] in SIZES {
        let a = noise(1, m * k);
        let b = noise(2, k * n);
        let expected = naive(size, |i, j| a[i * k + j], |i, j| b[i * n + j]);
        for engine in engines() {
            let packed = PackedMatrix::new(&engine, &TensorView::new(&b, &[k, n])?)?;
            let mut output = vec![f32::NAN; m * n];
            packed.multiply(&TensorView::new(&a, &[m, k])?, &mut output, &Epilogue::default())?;
            assert_close(&output, &expected, 1e-4, (size, engine.level()));
        }
    }
    Ok(())
}

#[test]
fn strided_operands() -> Result<()> {
    let size @ [m, k, n] = [9, 21, 70];
    let a = noise(3, m * 30);
    let b = noise(4, n * k);
    // Some columns of A's rows, from the last row to the first, and the transpose of B.
    let a_view = TensorView::strided(&a, &Layout::dense(&[m, 30]).slice(1, 4, k, 1).slice(0, m - 1, m, -1))?;
    let b_view = TensorView::strided(&b, &Layout::dense(&[n, k]).permute(&[1, 0]))?;
    let expected = naive(size, |i, j| a[(m - 1 - i) * 30 + 4 + j], |i, j| b[j * k + i]);
    for engine in engines() {
        let mut output = vec![f32::NAN; m * n];
        PackedMatrix::new(&engine, &b_view)?.multiply(&a_view, &mut output, &Epilogue::default())?;
        assert_close(&output, &expected, 1e-5, engine.level());
    }
    Ok(())
}

#[test]
fn weights_are_stored_in_16_bits_only_without_loss() -> Result<()> {
    let k = 50;
    let n = 150;
    for (steps, format) in [(64.0, Some(HalfFormat::Bf16)), (1024.0, Some(HalfFormat::F16)), (1e6, None)] {
        let b: Vec<f32> = noise(5, k * n).into_iter().map(|x| (x * steps).round() / steps).collect();
        for engine in engines() {
            let packed = PackedMatrix::compact(&engine, &TensorView::new(&b, &[k, n])?)?;
            let is_slow = format == Some(HalfFormat::F16) && !engine.level().converts_f16();
            assert_eq!(packed.half_format(), if is_slow { None } else { format });
            for m in [1, 10] {
                let a = noise(6, m * k);
                let mut output = vec![f32::NAN; m * n];
                packed.multiply(&TensorView::new(&a, &[m, k])?, &mut output, &Epilogue::default())?;
                let expected = naive([m, k, n], |i, j| a[i * k + j], |i, j| b[i * n + j]);
                assert_close(&output, &expected, 1e-5, (format, m, engine.level()));
            }
        }
    }
    Ok(())
}

/// On Arm, a GEMV multiplies such an input as `f16`.
#[test]
fn an_input_that_f16_holds_gives_the_bits_of_f32_arithmetic() -> Result<()> {
    let k = 51;
    let n = 150;
    let halves = |seed: u64, len: usize, unit: f32| -> Vec<f32> {
        noise(seed, len).into_iter().map(|x| (x * 1000.0).round() * unit).collect()
    };
    let b = halves(7, k * n, 0.125);
    // The first unit makes every number subnormal as an `f16`, and the last makes sums that overflow it.
    for (m, unit) in [(1, 2f32.powi(-24)), (2, 0.25), (3, 64.0)] {
        let a = halves(8, m * k, unit);
        for engine in engines() {
            let weights = TensorView::new(&b, &[k, n])?;
            let mut outputs = [vec![f32::NAN; m * n], vec![f32::NAN; m * n]];
            let matrices = [PackedMatrix::compact(&engine, &weights)?, PackedMatrix::new(&engine, &weights)?];
            for (matrix, output) in matrices.iter().zip(&mut outputs) {
                matrix.multiply(&TensorView::new(&a, &[m, k])?, output, &Epilogue::default())?;
            }
            assert_eq!(matrices[0].half_format() == Some(HalfFormat::F16), engine.level().converts_f16());
            assert_eq!(outputs[0], outputs[1], "{m} rows at {}", engine.level());
        }
    }
    Ok(())
}

/// `x · Φ(x)`, with the normal density integrated by Simpson's rule.
fn gelu(x: f64) -> f64 {
    let density = |t: f64| (-t * t / 2.0).exp() / std::f64::consts::TAU.sqrt();
    let step = x / 100.0;
    let piece = |t: f64| step / 6.0 * (density(t) + 4.0 * density(t + step / 2.0) + density(t + step));
    x * (0.5 + (0..100).map(|i| piece(f64::from(i) * step)).sum::<f64>())
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Relu => x.max(0.0),
        Activation::Clamp(low, high) => x.clamp(low.into(), high.into()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
        Activation::Gelu => gelu(x),
        other => unreachable!("{other:?} has no reference"),
    }
}

#[test]
fn every_part_of_an_epilogue() -> Result<()> {
    use Activation::{Clamp, Gelu, Identity, Relu, Sigmoid, Silu, Tanh};
    // It tells each position from the others, and would show if a result came twice or never.
    let mark = |row: usize, column: usize| (row * 7 + column) as f32 / 64.0;
    let custom = |row: usize, first: usize, results: &mut [f32]| {
        for (column, result) in (first..).zip(results) {
            *result += mark(row, column);
        }
    };
    for size @ [m, k, n] in [[2, 9, 203], [37, 9, 150]] {
        let a = noise(7, m * k);
        let b = noise(8, k * n);
        let bias = noise(9, n);
        let residual = noise(10, m * n);
        let sums = naive(size, |i, j| a[i * k + j], |i, j| b[i * n + j]);
        for activation in [Identity, Relu, Clamp(-0.5, 0.25), Sigmoid, Silu, Tanh, Gelu] {
            let finish = |at: usize| {
                let x = sums[at] * 0.5 + f64::from(bias[at % n]) + f64::from(residual[at]);
                activate(activation, x) + f64::from(mark(at / n, at % n))
            };
            let expected: Vec<f64> = (0..m * n).map(finish).collect();
            let epilogue = Epilogue {
                scale: Some(0.5),
                bias: Some(&bias),
                residual: Some(&residual),
                activation,
                custom: Some(&custom),
            };
            for engine in engines() {
                let packed = PackedMatrix::new(&engine, &TensorView::new(&b, &[k, n])?)?;
                let mut output = vec![f32::NAN; m * n];
                packed.multiply(&TensorView::new(&a, &[m, k])?, &mut output, &epilogue)?;
                assert_close(&output, &expected, 1e-5, (size, activation, engine.level()));
            }
        }
    }
    Ok(())
}

#[test]
fn int8_is_exact() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(11);
    for size @ [m, k, n] in SIZES {
        for range in [-64..=64, -127..=127, -128..=127] {
            let a: Vec<u8> = (0..m * k).map(|_| random.u8(..)).collect();
            let b: Vec<i8> = (0..k * n).map(|_| random.i8(range.clone())).collect();
            let expected = naive(size, |i, j| a[i * k + j].into(), |i, j| b[i * n + j].into());
            for engine in engines() {
                let mut output = vec![i32::MIN; m * n];
                Int8Matrix::new(&engine, &b, [k, n])?.multiply(&a, m, &mut output)?;
                let output: Vec<f64> = output.into_iter().map(f64::from).collect();
                assert!(output == expected, "{size:?} in {range:?} at {}", engine.level());
            }
        }
    }
    Ok(())
}

#[test]
fn quantized_weights() -> Result<()> {
    for (&format, [m, n]) in BlockFormat::ALL.iter().zip([[1, 100], [3, 7], [15, 70]].into_iter().cycle()) {
        let k = 768;
        let blocks = format.encode(&Tensor::new([n, k], noise(14, n * k))?)?;
        let weights = format.decode(&blocks)?.to_vec::<f32>()?;
        let parts = [blocks.reshape([n, k / format.weights, format.bytes])?];
        // Rounding to 8 bits does not change these.
        let mut a: Vec<f32> = noise(13, m * k).into_iter().map(|x| (x * 127.0).round() / 128.0).collect();
        a.iter_mut().step_by(16).for_each(|x| *x = 127.0 / 128.0);
        let expected = naive([m, k, n], |i, j| a[i * k + j], |i, j| weights[j * k + i]);
        for engine in engines() {
            let exact = || QuantizedMatrix::new(&engine, WeightFormat::Blocks(format), &parts);
            for packed in [exact()?, exact()?.rounding_input()] {
                let mut output = vec![f32::NAN; m * n];
                packed.multiply(&TensorView::new(&a, &[m, k])?, &mut output, &Epilogue::default())?;
                assert_close(&output, &expected, 1e-4, (format, m, n, engine.level()));
            }
        }
    }
    Ok(())
}

#[test]
fn a_rounded_row_has_the_same_result_alone_and_among_others() -> Result<()> {
    let [m, k, n] = [7, 1024, 50];
    let a = noise(3, m * k);
    for format in [BlockFormat::Q4_0, BlockFormat::Q6_K] {
        let blocks = format.encode(&Tensor::new([n, k / format.weights, format.weights], noise(4, n * k))?)?;
        for engine in engines() {
            let packed = QuantizedMatrix::new(&engine, WeightFormat::Blocks(format), std::slice::from_ref(&blocks))?;
            let packed = packed.rounding_input();
            let mut together = vec![0.0; m * n];
            packed.multiply(&TensorView::new(&a, &[m, k])?, &mut together, &Epilogue::default())?;
            for (row, expected) in a.chunks(k).zip(together.chunks(n)) {
                let mut alone = vec![0.0; n];
                packed.multiply(&TensorView::new(row, &[1, k])?, &mut alone, &Epilogue::default())?;
                assert_eq!(alone, expected, "{format} at {}", engine.level());
            }
        }
    }
    Ok(())
}
