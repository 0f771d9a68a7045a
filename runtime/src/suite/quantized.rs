//! Integer matmuls, block-quantised weights and the storage types.

use ferrule_graph::tensor_core::blocks::Factor;
use ferrule_graph::{BlockFormat, DType, QuantizedWeights, Result, Size, Tensor, Var, Window};

use super::Run;
use super::case::Case;

/// 8-bit values minus a zero point, as an input or as a constant.
fn differences<'g>(case: &'g Case, shape: &[usize], is_constant: bool) -> Result<Var<'g>> {
    let tensor = Tensor::from_fn(DType::I16, shape, |_| case.random.below(511) as i64 - 255)?;
    if is_constant { Ok(case.g.constant(tensor)) } else { case.feed(tensor) }
}

pub(super) fn quantized(run: &mut Run<'_>) {
    integer_matmuls(run);
    block_quantized_matmuls(run);
    block_formats(run);
    experts(run);
    storage_types(run);
}

fn integer_matmuls(run: &mut Run<'_>) {
    for [m, k, n] in [[1, 2, 1], [7, 33, 70], [50, 1200, 17]] {
        run.case(format!("an integer matmul of {m}×{k}×{n}"), |case| {
            let a = differences(case, &[2, m, k], false)?;
            case.output(a.matmul_integer(differences(case, &[2, n, k], false)?.transpose(1, 2)?))?;
            case.output(a.matmul_integer(differences(case, &[k, n], true)?)?.cast(DType::F32)? * case.weights(&[n]))
        });
    }
    for (channels, out_channels, groups, size) in
        [(3, 20, 1, 7), (32, 65, 1, 3), (18, 8, 1, 1), (64, 6, 2, 3), (62, 4, 2, 3), (9, 9, 9, 3)]
    {
        run.case(
            format!("an integer convolution of {channels} to {out_channels} in {groups} groups by {size}"),
            |case| {
                let windows = [Window::new(size).padded(1, 2), Window::new(size).strided(2).padded(size / 2, 0)];
                let weights = differences(case, &[out_channels, channels / groups, size, size], true)?;
                let sums = differences(case, &[2, channels, 14, 25], false)?.conv_integer(weights, &windows, groups)?;
                case.output((sums.cast(DType::F32)? / 4096.0)?.round()?.clamp(0, 255)?.cast(DType::U8))?;
                case.output(Ok(sums))
            },
        );
    }
}

fn block_quantized_matmuls(run: &mut Run<'_>) {
    let problems = [
        (1, 576, 70, 4, 32),
        (37, 300, 17, 4, 128),
        (3, 64, 130, 8, 16),
        (9, 50, 5, 2, 16),
        (2, 12, 3, 4, 2),
        (1, 9216, 36, 2, 64),
    ];
    for (rows, depth, columns, bits, block) in problems {
        run.case(format!("{rows}×{depth} by {columns} columns of {bits} bits in blocks of {block}"), |case| {
            let x = case.floats(&[1, rows, depth])?;
            let blocks = usize::div_ceil(depth, block);
            let codes = case.random.tensor(DType::U8, &[columns, blocks, block * bits / 8])?;
            let stored = case.g.constant(codes.clone());
            let scales = case.weights(&[columns, blocks])?;
            let zeros = (case.weights(&[columns, blocks])? * 3.0)?;
            let multiply =
                |codes, scales, zeros| x.matmul_quantized(&QuantizedWeights::planar(codes, bits, scales, zeros)?);
            case.output(multiply(stored, scales, None)? + case.weights(&[columns]))?;
            case.output(multiply(stored, scales.cast(DType::F16)?, None))?;
            case.output(multiply(stored, scales, Some(zeros)))?;
            case.output(multiply(case.feed(codes)?, scales, Some(zeros)))
        });
    }
}

/// Rows of random blocks, whose floats are small.
fn random_blocks(case: &Case, format: BlockFormat, rows: usize, k: usize) -> Result<Tensor> {
    let mut bytes = case.random.tensor(DType::U8, &[rows, k / format.weights * format.bytes])?.to_vec::<u8>()?;
    for block in bytes.chunks_mut(format.bytes) {
        for Factor { byte, float, .. } in [format.scale].into_iter().chain(format.offset) {
            block[byte + float.bytes() - 1] = if float.bytes() == 1 { 120 } else { 0x08 };
        }
    }
    Ok(Tensor::new([rows, bytes.len() / rows], bytes)?)
}

/// An input that rounding to 8 bits does not change.
fn on_a_grid<'g>(case: &'g Case, shape: &[usize]) -> Result<Var<'g>> {
    let code = |i: usize| if i % 16 == 5 { -127.0 } else { case.random.below(255) as f64 - 127.0 };
    case.feed(Tensor::from_fn(DType::F32, shape, |i| code(i) / f64::from(64 << (i / 32 % 3)))?)
}

/// Constant blocks are packed as weights, and the others are decoded by the graph.
fn block_formats(run: &mut Run<'_>) {
    for (number, &format) in BlockFormat::ALL.iter().enumerate() {
        run.case(format!("weights in {format}"), |case| {
            let blocks = random_blocks(case, format, 70, 768)?;
            let weights = QuantizedWeights::blocks(case.g.constant(blocks.clone()), format)?;
            let x = case.floats(&[[1, 3, 11][number % 3], 768])?;
            case.output(x.matmul_quantized(&weights))?;
            // A kernel may also round the weights to half precision, and so these results are judged as such.
            let rounding = weights.rounding_input();
            for rows in [1, [7, 2, 19, 70][number % 4]] {
                case.output(on_a_grid(case, &[rows, 768])?.matmul_quantized(&rounding)?.cast(DType::F16))?;
            }
            if [BlockFormat::Q4_K, BlockFormat::MXFP4].contains(&format) {
                let given = case.feed(blocks)?;
                case.output(x.matmul_quantized(&QuantizedWeights::blocks(given, format)?))?;
                case.output(given.decode_blocks(format))?;
            }
            Ok(())
        });
    }
}

fn experts(run: &mut Run<'_>) {
    const EXPERTS: usize = 5;
    for tokens in [1, 13] {
        run.case(format!("experts for {tokens} tokens"), |case| {
            let choices = case.feed(Tensor::from_fn(DType::I64, [tokens, 2], |i| (i * i % 4 + i % 2) as i64)?)?;
            let blocks = case.g.constant(random_blocks(case, BlockFormat::Q4_K, EXPERTS * 38, 256)?);
            let quantized = QuantizedWeights::blocks(blocks, BlockFormat::Q4_K)?;
            let x = on_a_grid(case, &[tokens, 1, 256])?;
            case.output(x.matmul_experts(&quantized, EXPERTS, choices)? + case.weights(&[38]))?;
            case.output(x.matmul_experts(&quantized.rounding_input(), EXPERTS, choices)?.relu())?;
            for dtype in [DType::F32, DType::F16, DType::BF16] {
                let floats = QuantizedWeights::floats(case.weights(&[EXPERTS * 20, 72])?.cast(dtype)?)?;
                case.output(case.floats(&[tokens, 2, 72])?.matmul_experts(&floats, EXPERTS, choices))?;
            }
            Ok(())
        });
    }
}

fn storage_types(run: &mut Run<'_>) {
    for &dtype in DType::STORAGE {
        run.case(format!("casts and moves of {dtype}"), |case| {
            case.judge_each_element(0.0);
            let stored = case.feed(Tensor::from_codes(dtype, &Tensor::vector((1..=u8::MAX).collect()))?)?;
            case.output(stored.cast(DType::F32))?;
            case.output(case.g.concat(&[stored.flip(0)?, stored], 0)?.pad(&[(Size::ONE, Size::ZERO)], 1))?;

            let edges = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 464.0, 465.0, -61_440.0, 0.25, 0.75, 2.5];
            let spread = (0..300).map(|i| (-1.11f32).powi(i - 150));
            case.output(case.feed(Tensor::vector(spread.chain(edges).collect()))?.cast(dtype))?;
            case.output(case.input(DType::I8, &[40])?.cast(dtype))
        });
    }
}
