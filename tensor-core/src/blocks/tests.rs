use super::*;
use crate::{DType, Error, Tensor};

/// Three blocks of bytes that follow no pattern. No `f16` among them is infinite or NaN.
fn blocks(format: BlockFormat) -> Tensor {
    let mut bytes: Vec<u8> = (0..3 * format.bytes).map(|i| (i * i * 31 + i * 7 + 11) as u8).collect();
    for block in bytes.chunks_mut(format.bytes) {
        for factor in [format.scale].into_iter().chain(format.offset) {
            let top = factor.byte + factor.float.bytes() - 1;
            block[top] = if factor.float.bytes() == 1 { 120 + block[top] % 16 } else { block[top] & 0xbf };
        }
    }
    Tensor::vector(bytes)
}

#[test]
fn formats_decode_as_ggml_does() {
    // The sum of each weight times its position plus one, by the `gguf` package for Python.
    let expected: [f64; 13] = [
        -69.92381829023361,
        -15288.105552613735,
        -6790.541259765625,
        3162.7545127868652,
        -12275.583099365234,
        124717.82485300303,
        155914.86376786232,
        348319.09558963776,
        1142390.8972549438,
        273212.13210392,
        -941.2378568053246,
        -37424.28805679083,
        -1288.796875,
    ];
    for (format, expected) in BlockFormat::ALL.iter().zip(expected) {
        let weights = format.decode(&blocks(*format)).unwrap().to_vec::<f32>().unwrap();
        let sum: f64 = weights.iter().zip(1..).map(|(&weight, factor)| f64::from(weight) * f64::from(factor)).sum();
        assert!((sum - expected).abs() <= 1e-9 * expected.abs(), "{format}: {sum}");
    }
}

#[test]
fn a_part_of_a_block_is_refused() {
    let error = BlockFormat::Q4_0.decode(&Tensor::vector(vec![0u8; 19])).unwrap_err();
    assert!(matches!(error, Error::NotBlocks { .. }));
}

/// Weights with a bell-shaped distribution, and a variance of 1.
fn bell(len: usize) -> Tensor {
    let mut state = 1u32;
    let mut uniform = move || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        f64::from(state >> 8) / f64::from(1 << 24)
    };
    Tensor::from_fn(DType::F32, [len], |_| (0..12).map(|_| uniform()).sum::<f64>() - 6.0).unwrap()
}

#[test]
fn quantising_loses_what_the_bits_allow() {
    // In the order of `BlockFormat::ALL`.
    let limits = [0.087, 0.079, 0.043, 0.039, 0.0055, 0.30, 0.16, 0.073, 0.037, 0.019, 0.078, 0.079, 0.116];
    let weights = bell(1 << 14);
    for (format, limit) in BlockFormat::ALL.iter().zip(limits) {
        let decoded = format.decode(&format.encode(&weights).unwrap()).unwrap();
        let errors = decoded.scalars().zip(weights.scalars()).map(|(a, b)| (a.to_f64() - b.to_f64()).powi(2));
        let error = (errors.sum::<f64>() / weights.len() as f64).sqrt();
        assert!(error < limit, "{format}: {error}");
    }
}

#[test]
fn zeros_stay_and_infinities_are_refused() {
    let zeros = Tensor::zeros(DType::F32, [256]).unwrap();
    let infinite = Tensor::from_fn(DType::F32, [256], |i| if i == 9 { f64::INFINITY } else { 1.0 }).unwrap();
    for format in BlockFormat::ALL {
        let decoded = format.decode(&format.encode(&zeros).unwrap()).unwrap();
        assert!(decoded.scalars().all(|weight| weight.to_f64() == 0.0), "{format}");
        assert!(matches!(format.encode(&infinite), Err(Error::OutOfRange { .. })), "{format}");
    }
    let large = Tensor::from_fn(DType::F32, [32], |_| 1e9).unwrap();
    assert!(matches!(BlockFormat::Q4_0.encode(&large), Err(Error::OutOfRange { .. })));
}

#[test]
fn panels_are_about_as_small_as_blocks() {
    for &format in BlockFormat::ALL {
        let bytes = PanelLayout::of(WeightFormat::Blocks(format), false, DType::F32).block_bytes();
        let limit = if format == BlockFormat::Q2_K { 1.2 } else { 1.06 };
        assert!(bytes as f64 <= limit * format.bytes as f64, "{format}: {bytes}");
    }
}
