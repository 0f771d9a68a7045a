//! From blocks to weights.

use super::quads::{FieldReader, QuadBits};
use super::{BlockFormat, Factor};
use crate::{DType, Error, HostBuffer, Result, Shape, Tensor, limits};

/// The blocks between two looks for an interrupt.
const BLOCKS_PER_CHECK: usize = 1 << 14;

impl BlockFormat {
    /// The weights that `blocks` hold, as `F32`.
    ///
    /// # Errors
    /// Unless `blocks` is `U8`, with whole blocks along its last axis.
    pub fn decode(self, blocks: &Tensor) -> Result<Tensor> {
        let mut shape: Shape = blocks.shape().clone();
        match shape.last_mut() {
            Some(last) if blocks.dtype() == DType::U8 && last.is_multiple_of(self.bytes) => {
                *last = *last / self.bytes * self.weights
            }
            _ => return Err(Error::NotBlocks { format: self, dtype: blocks.dtype(), shape }),
        }
        let quads = QuadBits::all(self.code, self.weights);
        let low_bits = (self.code.bits)(0)[0].count;
        let mut levels = [0.0; 256];
        for (level, value) in levels.iter_mut().zip(self.code.values()) {
            *level = f32::from(value);
        }
        let reader = |factor: Factor| {
            let multipliers = FieldReader::new(factor.multiplier, self.groups());
            move |block: &[u8], group: usize| {
                factor.float.value(factor.float_bits(block)) * f32::from(multipliers.read(block, group))
            }
        };
        let scale_of = reader(self.scale);
        let offset_of = self.offset.map(reader);

        let mut buffer = HostBuffer::zeroed(Tensor::bytes_needed(DType::F32, &shape)?)?;
        let results = buffer.as_chunks_mut::<16>().0.chunks_exact_mut(quads.len());
        for (number, (block, result)) in blocks.bytes().chunks_exact(self.bytes).zip(results).enumerate() {
            if number.is_multiple_of(BLOCKS_PER_CHECK) {
                limits::check()?;
            }
            let groups = quads.chunks_exact(self.group / 4).zip(result.chunks_exact_mut(self.group / 4));
            for (group, (quads, result)) in groups.enumerate() {
                let scale = scale_of(block, group);
                let offset = offset_of.as_ref().map_or(0.0, |offset_of| offset_of(block, group));
                for ([low, high], result) in quads.iter().zip(result) {
                    let patterns = (low.read(block) | high.read(block) << low_bits).to_le_bytes();
                    *result = bytemuck::cast(patterns.map(|pattern| scale * levels[usize::from(pattern)] + offset));
                }
            }
        }
        blocks.check_unchanged()?;
        Tensor::from_buffer(DType::F32, shape, buffer)
    }
}
