//! DequantizePacked: the [block formats](BlockFormat) of GGUF files, decoded at import. Those with large codebooks are
//! refused.

use ferrule_graph::tensor_core::f16;
use ferrule_graph::{BlockFormat, DType, Result, Shape, Size, Tensor, Var, limits};

use super::{Operator, one};
use crate::error::{ensure, invalid, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[one("DequantizePacked", dequantize_packed)];

enum Format {
    Weights(BlockFormat),
    /// A format that ggml has for activations alone: a scale, 8-bit codes from the fifth byte on, and their sums.
    Activations {
        elements: usize,
        bytes: usize,
        scale: fn(&[u8]) -> f32,
    },
}

impl Format {
    fn named(name: &str) -> Option<Self> {
        Some(match name.strip_prefix("gguf:")? {
            "q8_1" => Self::Activations { elements: 32, bytes: 36, scale: |b| f16::from_le_bytes([b[0], b[1]]).into() },
            "q8_k" => {
                Self::Activations { elements: 256, bytes: 292, scale: |b| f32::from_le_bytes([b[0], b[1], b[2], b[3]]) }
            }
            name => Self::Weights(BlockFormat::named(&name.to_uppercase())?),
        })
    }

    /// The elements and the bytes of a block.
    fn block(&self) -> (usize, usize) {
        match *self {
            Self::Weights(format) => (format.weights, format.bytes),
            Self::Activations { elements, bytes, .. } => (elements, bytes),
        }
    }

    fn decode(&self, packed: &Tensor, shape: Shape) -> Result<Tensor> {
        Ok(match *self {
            Self::Weights(format) => format.decode(&packed.reshape([packed.len()])?)?.reshape(shape)?,
            Self::Activations { elements, bytes, scale } => Tensor::from_fn(DType::F32, shape, |i| {
                let block = &packed.bytes()[i / elements * bytes..];
                scale(block) * f32::from(block[4 + i % elements] as i8)
            })?,
        })
    }
}

fn dequantize_packed<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let name = c.optional_text("format")?.unwrap_or_default();
    let format = Format::named(name).ok_or_else(|| unsupported!("the format {name:?}"))?;
    let (elements, bytes) = format.block();
    let sizes = c.ints("shape")?.unwrap_or_default().iter();
    let shape: Shape =
        sizes.map(|&n| usize::try_from(n).map_err(|_| invalid!("a size is {n}"))).collect::<Result<_>>()?;
    limits::check_shape(&shape.iter().map(Size::from).collect())?;
    let packed = c.ranked(0, 1)?.fix_value()?;
    let fits = packed.dtype() == DType::U8
        && shape.last().is_some_and(|last| last % elements == 0)
        && (shape.elements() / elements).checked_mul(bytes) == Some(packed.len());
    ensure!(fits, "{} {} is not {shape} in blocks of {name}", packed.dtype(), packed.shape());
    Ok(c.g.constant(format.decode(&packed, shape)?.cast(c.dtype("output_dtype")?.unwrap_or(DType::F32))?))
}
