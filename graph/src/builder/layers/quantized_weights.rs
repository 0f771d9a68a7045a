//! Matmuls with weights that stay in a compact format, and with one of several experts' weights for each row.

use ferrule_tensor_core::blocks::UNIT;

use crate::error::ensure;
use crate::{BlockFormat, DType, Op, Result, Size, Type, Var, WeightFormat, shape};

/// A matrix with a row for each output, in one of the [formats](WeightFormat) of [`Var::matmul_quantized`].
///
/// Constant weights are rearranged for a device as it packs them, and are never expanded to floats.
#[derive(Clone, Debug)]
pub struct QuantizedWeights<'g> {
    format: WeightFormat,
    parts: Vec<Var<'g>>,
    may_round: bool,
}

impl<'g> QuantizedWeights<'g> {
    /// `U8`, with a row of whole blocks for each output.
    #[doc(alias = "gguf")]
    pub fn blocks(blocks: Var<'g>, format: BlockFormat) -> Result<Self> {
        ensure!(blocks.rank() == 2, "{format} weights must be a matrix, not {}", blocks.display_shape());
        Ok(Self::new(WeightFormat::Blocks(format), vec![stored(blocks)?.in_blocks(format)?]))
    }

    /// The parts of [`WeightFormat::Planar`]. The scales and zero points may have any shape of the right size.
    #[doc(alias = "MatMulNBits")]
    pub fn planar(codes: Var<'g>, bits: usize, scales: Var<'g>, zeros: Option<Var<'g>>) -> Result<Self> {
        ensure!([2, 4, 8].contains(&bits), "packed weights have 2, 4 or 8 bits, not {bits}");
        ensure!(
            codes.dtype() == DType::U8 && codes.rank() == 3,
            "packed weights must be u8 [outputs, blocks, bytes], not {} {}",
            codes.dtype(),
            codes.display_shape()
        );
        scales.check_is_float("a scale")?;
        let block = codes.builder.fix_size(&codes.size(2)?)? as usize * (8 / bits);
        let mut parts = vec![stored(codes)?];
        for floats in [scales].into_iter().chain(zeros) {
            parts.push(stored(floats)?.cast(scales.dtype())?.reshape(&codes.shape()[..2])?);
        }
        Ok(Self::new(WeightFormat::Planar { bits, block }, parts))
    }

    /// Floats of `[outputs, k]`, for [`Var::matmul_experts`].
    pub fn floats(weights: Var<'g>) -> Result<Self> {
        weights.check_is_float("an expert")?;
        ensure!(weights.rank() == 2, "weights must be a matrix, not {}", weights.display_shape());
        let k = weights.builder.fix_size(&weights.size(1)?)? as usize;
        let padded = weights.zero_padded(1, (k.next_multiple_of(UNIT) - k).into())?;
        Ok(Self::new(WeightFormat::Floats, vec![stored(padded)?]))
    }

    /// Lets kernels round the input to 8 bits, as the runtimes of GGUF and of `MatMulNBits` with `accuracy_level=4` do. A
    /// session that asks for `f32` precision still forbids it.
    pub fn rounding_input(self) -> Self {
        Self { may_round: true, ..self }
    }

    fn new(format: WeightFormat, parts: Vec<Var<'g>>) -> Self {
        Self { format, parts, may_round: false }
    }

    fn multiply(&self, x: Var<'g>, experts: Option<(usize, Var<'g>)>) -> Result<Var<'g>> {
        let g = x.builder;
        x.check_is_float("a quantised matmul")?;
        let k = self.parts[0].size(1)? * self.format.block();
        let max_padding = match self.format {
            WeightFormat::Blocks(_) => 0,
            WeightFormat::Planar { block, .. } => block.saturating_sub(1),
            WeightFormat::Floats => UNIT - 1,
        };
        let padding = &k - x.size(-1)?;
        let fits = g.assume_at_most(0, &padding) && g.assume_at_most(&padding, max_padding);
        ensure!(fits, "cannot multiply {} by rows of {} weights", x.display_shape(), g.display_size(&k));

        let mut inputs = [&[x.zero_padded(-1, padding)?], &self.parts[..]].concat();
        let mut outputs = self.parts[0].size(0)?;
        if let Some((count, choices)) = experts {
            let is_even = count > 0 && g.assume_equal(&outputs / count * count, &outputs);
            ensure!(is_even, "{} rows of weights are not those of {count} experts", g.display_size(&outputs));
            outputs = outputs / count;
            // The look-up refuses an expert that does not exist.
            inputs.push(g.iota(count)?.cast(DType::I32)?.gather(0, choices)?);
        }
        let op = Op::QuantizedMatMul {
            format: self.format,
            experts: experts.map(|(count, _)| count),
            may_round: self.may_round,
        };
        g.push(op, &inputs, Type::new(x.dtype(), [&x.shape()[..x.rank() - 1], &[outputs]].concat()))
    }
}

/// A view of a constant as a constant of its own, which a backend can pack.
fn stored(weights: Var<'_>) -> Result<Var<'_>> {
    Ok(if weights.is_constant() { weights.builder.constant(weights.fix_value()?) } else { weights })
}

impl<'g> Var<'g> {
    /// Multiplies by the transpose of quantised weights. A last planar block may reach beyond this tensor's last axis.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// // One output, with the scale 1 and the codes 0 to 31.
    /// let blocks = g.constant(Tensor::new([1, 34], [0x00, 0x3c].into_iter().chain(0..32u8).collect())?);
    /// let y = g.full(DType::F32, [32], 1)?.matmul_quantized(&QuantizedWeights::blocks(blocks, BlockFormat::Q8_0)?)?;
    /// assert_eq!(y.fix_value()?.to_vec::<f32>()?, [496.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "qmatmul")]
    pub fn matmul_quantized(self, weights: &QuantizedWeights<'g>) -> Result<Self> {
        weights.multiply(self, None)
    }

    /// For a mixture of experts (MoE): multiplies each row by the transpose of the matrix that `choices` names for it.
    /// `weights` has the rows of `count` matrices, one after another. Only the chosen ones are read.
    ///
    /// The leading axes of this tensor broadcast to the shape of `choices`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// // Three experts with one output each.
    /// let weights = QuantizedWeights::floats(g.constant(Tensor::new([3, 2], vec![1.0f32, 0.0, 0.0, 1.0, 1.0, 1.0])?))?;
    /// let x = g.constant(Tensor::vector(vec![3.0f32, 4.0]));
    /// let y = x.matmul_experts(&weights, 3, g.constant(Tensor::vector(vec![2, 0])))?;
    /// assert_eq!(y.fix_value()?.to_vec::<f32>()?, [7.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("moe", "mul_mat_id", "grouped_gemm"))]
    pub fn matmul_experts(self, weights: &QuantizedWeights<'g>, count: usize, choices: Self) -> Result<Self> {
        let shape: Vec<Size> = [&choices.shape()[..], &shape![self.size(-1)?]].concat();
        weights.multiply(self.broadcast_to(shape)?, Some((count, choices)))
    }
}
