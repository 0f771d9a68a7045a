//! DequantizePacked: the block formats of GGUF files, decoded at import. Those with large codebooks are refused.

use ferrule_graph::tensor_core::f16;
use ferrule_graph::{DType, Result, Shape, Size, Tensor, Var, limits};

use super::{Operator, one};
use crate::error::{ensure, invalid, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[one("DequantizePacked", dequantize_packed)];

/// A name, the elements and the bytes of a block, and element `i` of a block.
type BlockFormat = (&'static str, usize, usize, fn(&[u8], usize) -> f32);

const FORMATS: &[BlockFormat] = &[
    ("gguf:q4_0", 32, 18, |b, i| read_f16(b, 0) * (field(&b[2..], 4, 16, i) - 8.0)),
    ("gguf:q4_1", 32, 20, |b, i| read_f16(b, 0) * field(&b[4..], 4, 16, i) + read_f16(b, 2)),
    ("gguf:q5_0", 32, 22, |b, i| read_f16(b, 0) * (five_bits(&b[2..], i) - 16.0)),
    ("gguf:q5_1", 32, 24, |b, i| read_f16(b, 0) * five_bits(&b[4..], i) + read_f16(b, 2)),
    ("gguf:q8_0", 32, 34, |b, i| read_f16(b, 0) * signed(b[2 + i])),
    ("gguf:q8_1", 32, 36, |b, i| read_f16(b, 0) * signed(b[4 + i])),
    ("gguf:iq4_nl", 32, 18, |b, i| read_f16(b, 0) * signed(IQ4_NL_VALUES[field(&b[2..], 4, 16, i) as usize] as u8)),
    ("gguf:mxfp4", 32, 17, |b, i| mxfp4(b[0], field(&b[1..], 4, 16, i) as usize)),
    ("gguf:q2_k", 256, 84, |b, i| {
        let scale = f32::from(b[i / 16] & 15);
        let min = f32::from(b[i / 16] >> 4);
        read_f16(b, 80) * scale * field(&b[16..], 2, 32, i) - read_f16(b, 82) * min
    }),
    ("gguf:q3_k", 256, 110, |b, i| {
        let scale = field(&b[96..], 4, 8, i / 16) + 16.0 * field(&b[104..], 2, 4, i / 16) - 32.0;
        read_f16(b, 108) * scale * (field(&b[32..], 2, 32, i) + 4.0 * field(b, 1, 32, i) - 4.0)
    }),
    ("gguf:q4_k", 256, 144, |b, i| with_six_bit_scales(b, i, field(&b[16..], 4, 32, i))),
    ("gguf:q5_k", 256, 176, |b, i| {
        with_six_bit_scales(b, i, field(&b[48..], 4, 32, i) + 16.0 * field(&b[16..], 1, 32, i))
    }),
    ("gguf:q6_k", 256, 210, |b, i| {
        read_f16(b, 208) * signed(b[192 + i / 16]) * (field(b, 4, 64, i) + 16.0 * field(&b[128..], 2, 32, i) - 32.0)
    }),
    ("gguf:q8_k", 256, 292, |b, i| f32::from_le_bytes([b[0], b[1], b[2], b[3]]) * signed(b[4 + i])),
];

const IQ4_NL_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

fn read_f16(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).into()
}

fn signed(byte: u8) -> f32 {
    (byte as i8).into()
}

/// Field `i` where each `run` of bytes holds a run of fields in its lowest `bits`, the next run above them, and so on.
fn field(bytes: &[u8], bits: usize, run: usize, i: usize) -> f32 {
    let layers = 8 / bits;
    let layer = i / run;
    (bytes[layer / layers * run + i % run] >> (layer % layers * bits) & ((1 << bits) - 1)).into()
}

fn five_bits(bytes: &[u8], i: usize) -> f32 {
    field(&bytes[4..], 4, 16, i) + 16.0 * field(bytes, 1, 1, i)
}

fn mxfp4(exponent: u8, code: usize) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * 2f64.powi(i32::from(exponent) - 127);
    (if code < 8 { magnitude } else { 0.0 - magnitude }) as f32
}

/// Each 32 elements have a scale and a minimum of six bits, spread over twelve bytes.
fn with_six_bit_scales(block: &[u8], i: usize, code: f32) -> f32 {
    let packed = &block[4..16];
    let group = i / 32;
    let six_bits = |which: usize| match group {
        0..4 => packed[4 * which + group] & 63,
        _ => packed[group + 4] >> (4 * which) & 15 | (packed[4 * which + group - 4] >> 6) << 4,
    };
    read_f16(block, 0) * f32::from(six_bits(0)) * code - read_f16(block, 2) * f32::from(six_bits(1))
}

fn dequantize_packed<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let name = c.optional_text("format")?.unwrap_or_default();
    let format = FORMATS.iter().find(|format| format.0 == name);
    let &(_, elements, bytes, decode) = format.ok_or_else(|| unsupported!("the format {name:?}"))?;
    let sizes = c.ints("shape")?.unwrap_or_default().iter();
    let shape: Shape =
        sizes.map(|&n| usize::try_from(n).map_err(|_| invalid!("a size is {n}"))).collect::<Result<_>>()?;
    limits::check_shape(&shape.iter().map(Size::from).collect())?;
    let packed = c.ranked(0, 1)?.fix_value()?;
    let fits = packed.dtype() == DType::U8
        && shape.last().is_some_and(|last| last % elements == 0)
        && (shape.elements() / elements).checked_mul(bytes) == Some(packed.len());
    ensure!(fits, "{} {} is not {shape} in blocks of {name}", packed.dtype(), packed.shape());
    let element = |i: usize| decode(&packed.bytes()[i / elements * bytes..][..bytes], i % elements);
    Ok(c.g.constant(Tensor::from_fn(c.dtype("output_dtype")?.unwrap_or(DType::F32), shape, element)?))
}
