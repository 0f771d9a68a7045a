//! Weights in a [block format](BlockFormat).

use ferrule_tensor_core::blocks::{BlockPart, Factor, IntegerField};

use crate::error::ensure;
use crate::{BinaryOp, BlockFormat, DType, Op, Result, Size, Tensor, Type, Var, shape};

/// The type of an [`Op::Unpack`] of so many rows of blocks.
pub(crate) fn unpacked_type(format: BlockFormat, part: BlockPart, rows: &Size, blocks: &Size) -> Type {
    let groups = blocks * format.groups();
    match part {
        BlockPart::Codes => Type::new(DType::U8, shape![rows, groups, format.group * format.planar_bits() / 8]),
        BlockPart::Scales | BlockPart::Zeros => Type::new(DType::F32, shape![rows, groups]),
    }
}

impl Var<'_> {
    /// Multiplies by the transpose of weights in a block format: `U8`, with a row of whole blocks for each output.
    /// Constant weights are rearranged for a device as it packs them, and are never expanded to floats.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// // One output, with the scale 1 and the codes 0 to 31.
    /// let weights = g.constant(Tensor::new([1, 34], [0x00, 0x3c].into_iter().chain(0..32u8).collect())?);
    /// let y = g.full(DType::F32, [32], 1)?.matmul_blocks(weights, BlockFormat::Q8_0)?;
    /// assert_eq!(y.fix_value()?.to_vec::<f32>()?, [496.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("gguf", "qmatmul"))]
    pub fn matmul_blocks(self, weights: Self, format: BlockFormat) -> Result<Self> {
        let g = self.builder;
        self.check_is_float("a quantised matmul")?;
        ensure!(weights.rank() == 2, "{format} weights must be a matrix, not {}", weights.display_shape());
        let blocks = weights.in_blocks(format)?;
        let [outputs, count] = [blocks.size(0)?, blocks.size(1)?];
        let k = &count * format.weights;
        let fits = g.assume_equal(self.size(-1)?, &k);
        ensure!(fits, "cannot multiply {} by rows of {} {format} weights", self.display_shape(), g.display_size(&k));
        let unpack =
            |part| g.push(Op::Unpack { format, part }, &[blocks], unpacked_type(format, part, &outputs, &count));
        let codes = unpack(BlockPart::Codes)?;
        let scales = unpack(BlockPart::Scales)?;
        let zeros = if format.offset.is_some() { Some(unpack(BlockPart::Zeros)?) } else { None };
        self.in_full_precision(|x| x.matmul_quantized(codes, format.planar_bits(), scales, zeros))
    }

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
    fn in_blocks(self, format: BlockFormat) -> Result<Self> {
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

    /// The decomposition of [`Op::Unpack`], apart from its shape.
    pub(crate) fn unpack_by_primitives(self, format: BlockFormat, part: BlockPart) -> Result<Self> {
        let g = self.builder;
        let bits = format.planar_bits();
        if part == BlockPart::Codes {
            let table: Vec<i32> = format.planar_codes().into_iter().map(i32::from).collect();
            let codes = g.constant(Tensor::vector(table)).gather(0, self.patterns(format.code, format.weights)?)?;
            let places = g.constant(Tensor::vector((0..8).step_by(bits).map(|shift| 1i32 << shift).collect()));
            let by_bytes = [&self.shape()[..2], &shape![format.weights * bits / 8, 8 / bits][..]].concat();
            return (codes.reshape(by_bytes)? * places)?.sum(&[3])?.cast(DType::U8);
        }
        let scales = self.factors(format.scale, format)?;
        let Some(offset) = format.offset else {
            return if part == BlockPart::Scales {
                Ok(scales)
            } else {
                g.full(DType::F32, scales.shape(), 1 << (bits - 1))
            };
        };
        let offsets = self.factors(offset, format)?;
        let has_offset = (!offsets.equal(0)?)?;
        let tiny = g.scalar(DType::F32, BlockFormat::TINY_SCALE)?;
        let scales = scales.equal(0)?.and(has_offset)?.select(tiny, scales)?;
        if part == BlockPart::Scales { Ok(scales) } else { has_offset.select(((-offsets)? / scales)?, 0) }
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
