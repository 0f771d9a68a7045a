//! Weights in a [block format](BlockFormat).

use ferrule_tensor_core::blocks::{Factor, IntegerField};

use crate::error::ensure;
use crate::{BinaryOp, BlockFormat, DType, Result, Size, Tensor, Var, shape};

impl Var<'_> {
    /// The `F32` weights that the blocks along the last axis hold. Use it on the rows that a lookup has picked.
    #[doc(alias = "dequantize")]
    pub fn decode_blocks(self, format: BlockFormat) -> Result<Self> {
        let blocks = self.in_blocks(format)?;
        let codes = blocks.integers(format.code, format.weights)?;
        let by_groups = [&blocks.shape()[..2], &shape![format.groups(), format.group][..]].concat();
        let mut weights = (codes.reshape(by_groups)? * blocks.factors(format.scale, format)?.unsqueeze(3))?;
        if let Some(offset) = format.offset {
            weights = (weights + blocks.factors(offset, format)?.unsqueeze(3))?;
        }
        weights.reshape([&self.shape()[..self.rank() - 1], &[blocks.size(1)? * format.weights]].concat())
    }

    /// The same bytes as `[rows, blocks, bytes]`.
    pub(super) fn in_blocks(self, format: BlockFormat) -> Result<Self> {
        let len = self.size(-1)?;
        let count = &len / format.bytes as i64;
        let fits = self.dtype() == DType::U8 && self.builder.assume_equal(&count * format.bytes, len);
        ensure!(
            fits,
            "{} {} does not end in whole {format} blocks of {} bytes",
            self.dtype(),
            self.display_shape(),
            format.bytes
        );
        self.reshape(shape![Size::product(&self.shape()[..self.rank() - 1]), count, format.bytes])
    }

    /// The bytes at these positions of each block, as `I32`.
    fn bytes_at(self, positions: impl Iterator<Item = usize>) -> Result<Self> {
        let positions = Tensor::vector(positions.map(|position| position as i32).collect());
        self.gather(2, self.builder.constant(positions))?.cast(DType::I32)
    }

    /// The bits of the first `count` integers of a field in each block, as `I32`.
    fn patterns(self, field: IntegerField, count: usize) -> Result<Self> {
        let [low, high] = (field.bits)(0);
        let half = |half: usize| {
            let all = || (0..count).map(|position| (field.bits)(position)[half]);
            let shifts = self.builder.constant(Tensor::vector(all().map(|bits| i32::from(bits.shift)).collect()));
            let bytes = self.bytes_at(all().map(|bits| bits.byte))?;
            bytes.binary(BinaryOp::ShiftRight, shifts)?.and(i32::from([low, high][half].mask()))
        };
        if high.count == 0 { half(0) } else { (half(1)? * (1 << low.count))? + half(0)? }
    }

    /// Those integers, as `F32`.
    fn integers(self, field: IntegerField, count: usize) -> Result<Self> {
        let table = self.builder.constant(Tensor::vector(field.values().map(f32::from).collect()));
        table.gather(0, self.patterns(field, count)?)
    }

    /// The scale or the offset of each group.
    fn factors(self, factor: Factor, format: BlockFormat) -> Result<Self> {
        let mut bits = self.builder.scalar(DType::I32, 0)?;
        for byte in (factor.byte..factor.byte + factor.float.bytes()).rev() {
            bits = ((bits * 256)? + self.bytes_at([byte].into_iter()))?;
        }
        let floats = (0..1u32 << (8 * factor.float.bytes())).map(|bits| factor.float.value(bits as u16));
        let table = self.builder.constant(Tensor::vector(floats.collect()));
        table.gather(0, bits)? * self.integers(factor.multiplier, format.groups())
    }
}
