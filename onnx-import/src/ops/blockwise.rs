//! Block-quantised weights: MatMulNBits, bitsandbytes' FP4 and NF4, and quantised embedding tables.

use ferrule_graph::tensor_core::HostBuffer;
use ferrule_graph::{DType, QuantizedWeights, Result, Size, Tensor, Var, shape};

use super::packing::unpack_bits;
use super::quantized::by_blocks;
use super::{Operator, biased, one};
use crate::error::{ensure, unsupported};
use crate::lower::{Call, centered};

pub(super) const OPERATORS: &[Operator] = &[
    one("com.microsoft.MatMulNBits", matmul_n_bits),
    one("com.microsoft.MatMulBnb4", matmul_bnb4),
    one("com.microsoft.GatherBlockQuantized", gather_block_quantized),
];

fn matmul_n_bits<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    if c.flag("weight_prepacked", false)? {
        return Err(unsupported!("a prepacked weight"));
    }
    let inputs = c.count("K", None)?;
    let outputs = c.count("N", None)?;
    let bits = c.count("bits", Some(4))?;
    let block = c.count("block_size", None)?;
    let mut x = c.input(0)?;
    let blocks = inputs.div_ceil(block);
    ensure!(c.g.assume_equal(x.size(-1)?, inputs), "{} does not end in K = {inputs}", c.g.display_shape(&x.shape()));
    let zeros = match c.optional(3)? {
        Some(zeros) if !zeros.dtype().is_float() => {
            Some(unpack_bits(zeros.reshape(shape![outputs, -1])?, bits, &blocks.into())?)
        }
        zeros => zeros,
    };
    let mut codes = c.input(1)?.reshape([outputs, blocks, block * bits / 8])?;
    if let Some(groups) = c.optional(4)? {
        // `g_idx` gives the block of each index along K (GPTQ's act-order). Sorting by it makes the blocks contiguous
        // again.
        let order = order_by_block(&groups.fix_value()?, inputs, block)?;
        x = x.gather(-1, c.g.constant(Tensor::vector(order.clone())))?;
        codes = reordered(codes, bits, &order)?;
    }
    let weights = at_accuracy_level(c, QuantizedWeights::planar(codes, bits, c.input(2)?, zeros)?)?;
    let matmul = |x: Var<'g>| biased(x.matmul_quantized(&weights)?, c.optional(5)?);
    if c.has(5) { x.in_full_precision(matmul) } else { matmul(x) }
}

/// Level 4 is the one that allows an input of 8 bits.
pub(super) fn at_accuracy_level<'g>(c: &Call<'_, 'g>, weights: QuantizedWeights<'g>) -> Result<QuantizedWeights<'g>> {
    Ok(if c.int("accuracy_level", 0)? == 4 { weights.rounding_input() } else { weights })
}

fn order_by_block(groups: &Tensor, inputs: usize, block: usize) -> Result<Vec<i64>> {
    ensure!(groups.len() >= inputs, "g_idx has {} elements for K = {inputs}", groups.len());
    let group = |input: i64| groups.at(input as usize).to_i64();
    let mut order: Vec<i64> = (0..inputs as i64).collect();
    order.sort_by_key(|&input| group(input));
    if order.iter().enumerate().any(|(place, &input)| group(input) != (place / block) as i64) {
        return Err(unsupported!("a g_idx whose blocks are not of block_size"));
    }
    Ok(order)
}

/// `[outputs, blocks, bytes]` with the codes of each output taken in `order`.
fn reordered<'g>(codes: Var<'g>, bits: usize, order: &[i64]) -> Result<Var<'g>> {
    ensure!([2, 4, 8].contains(&bits), "packed weights have 2, 4 or 8 bits, not {bits}");
    ensure!(codes.dtype() == DType::U8, "packed weights must be u8, not {}", codes.dtype());
    let stored = codes.fix_value()?;
    let per_byte = 8 / bits;
    let row_bytes = stored.len() / stored.shape()[0];
    ensure!(order.len() <= row_bytes * per_byte, "the weights {} are too few", stored.shape());
    let mut bytes = HostBuffer::zeroed(stored.len())?;
    for (new, old) in bytes.chunks_mut(row_bytes).zip(stored.bytes().chunks(row_bytes)) {
        for (to, from) in order.iter().map(|&from| from as usize).enumerate() {
            let code = (old[from / per_byte] >> (from % per_byte * bits)) & (u8::MAX >> (8 - bits));
            new[to / per_byte] |= code << (to % per_byte * bits);
        }
    }
    Ok(codes.builder().constant(Tensor::from_buffer(DType::U8, stored.shape(), bytes)?))
}

/// The magnitudes of bitsandbytes' 4-bit float, in twelfths. The highest bit is the sign.
const FP4: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// The values of QLoRA's NormalFloat: quantiles of the normal distribution, scaled to ±1.
const NF4: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

/// The codes are not evenly spaced, so the weights are expanded at import. The first of a pair is in the high bits.
fn matmul_bnb4<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    c.ignore(&["training_mode"]);
    let shape = [c.count("N", None)?, c.count("K", None)?];
    let block = c.count("block_size", None)?;
    let table = match c.required_int("quant_type")? {
        0 => std::array::from_fn(|code| FP4[code % 8] / if code < 8 { 12.0 } else { -12.0 }),
        1 => NF4,
        other => return Err(unsupported!("the quant_type {other}")),
    };
    let x = c.input(0)?;
    let codes = c.input(1)?.fix_value()?;
    let len = shape[0] * shape[1];
    let scales = c.input(2)?.fix_value()?.cast(DType::F32)?;
    let scales = scales.values::<f32>()?;
    let fits = codes.dtype() == DType::U8 && codes.len() == len.div_ceil(2) && scales.len() == len.div_ceil(block);
    ensure!(fits, "{} bytes and {} scales are not {shape:?} weights in blocks of {block}", codes.len(), scales.len());
    let nibbles = codes.bytes().iter().flat_map(|byte| [byte >> 4, byte & 15]);
    let mut values = HostBuffer::zeroed(Tensor::bytes_needed(DType::F32, &shape.into())?)?;
    for (i, (value, code)) in values.as_chunks_mut().0.iter_mut().zip(nibbles).enumerate() {
        *value = (table[usize::from(code)] * scales[i / block]).to_le_bytes();
    }
    let weights = c.g.constant(Tensor::from_buffer(DType::F32, shape, values)?).cast(x.dtype())?;
    x.matmul(if c.flag("transB", true)? { weights.transpose(0, 1)? } else { weights })
}

/// Only the gathered rows are expanded. Bytes hold `bits` to a code along the last axis; 4-bit types hold one each.
fn gather_block_quantized<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let data = c.input(0)?;
    let indices = c.input(1)?;
    let scales = c.input(2)?;
    let bits = c.count("bits", Some(4))?;
    let block = c.count("block_size", Some(128))?;
    let gathered = data.axis(c.int("gather_axis", 0)?)?;
    let quantized = data.axis(c.int("quantize_axis", 1)?)?;
    if quantized <= gathered {
        return Err(unsupported!("quantising along or before the gathered axis"));
    }
    let is_packed = data.dtype() == DType::U8;
    let axis = quantized as i64 - data.rank() as i64;
    let rows = |table: Var<'g>, len: Size| {
        let rows = table.gather(gathered as i64, indices)?;
        if is_packed { unpack_bits(rows, bits, &len) } else { Ok(rows) }
    };
    let codes = rows(data, data.size(-1)? * 8 / bits)?;
    let spread = |parameter: Var<'g>| by_blocks(parameter, axis, block as i64, &codes.size(axis)?);
    let zero = if c.has(3) {
        spread(rows(c.input(3)?, scales.size(-1)?)?)?
    } else {
        c.g.scalar(DType::I32, if is_packed { 1 << (bits - 1) } else { 0 })?
    };
    centered(codes, Some(zero), scales.dtype())? * spread(scales.gather(gathered as i64, indices)?)
}
