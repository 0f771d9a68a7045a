//! Reading blocks: as weights, and as the parts of the planar form.

use super::{Bits, BlockFormat, BlockPart};
use crate::{DType, Error, HostBuffer, Result, Shape, Tensor, limits};

/// The blocks between two looks for an interrupt.
const BLOCKS_PER_CHECK: usize = 1 << 14;

/// Neighbouring codes that take the same bits of neighbouring bytes, so that a loop over them is vectorised.
struct CodeRun {
    first: usize,
    len: usize,
    bits: Bits,
    /// Where those bits go in a code.
    place: u8,
}

impl BlockFormat {
    /// The weights that `blocks` hold, as `F32`. This is the plain definition of the format.
    ///
    /// # Errors
    /// Unless `blocks` is `U8`, with whole blocks along its last axis.
    pub fn decode(self, blocks: &Tensor) -> Result<Tensor> {
        self.map_blocks(blocks, DType::F32, self.weights, |block, out| {
            for (position, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let (scale, offset) = self.factors(block, position / self.group);
                *out = (scale * f32::from(self.code.read(block, position)) + offset).to_ne_bytes();
            }
        })
    }

    /// One part of the planar form of `blocks`, along their last axis.
    ///
    /// # Errors
    /// As for [`decode`](Self::decode).
    pub fn unpack(self, blocks: &Tensor, part: BlockPart) -> Result<Tensor> {
        if part == BlockPart::Codes {
            return self.unpack_codes(blocks);
        }
        let centre = (1 << (self.planar_bits() - 1)) as f32;
        self.map_blocks(blocks, DType::F32, self.groups(), |block, out| {
            for (group, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let (scale, offset) = self.factors(block, group);
                let scale = if scale == 0.0 && offset != 0.0 { Self::TINY_SCALE } else { scale };
                let value = match part {
                    BlockPart::Zeros if self.offset.is_none() => centre,
                    BlockPart::Zeros if offset == 0.0 => 0.0,
                    BlockPart::Zeros => -offset / scale,
                    _ => scale,
                };
                *out = value.to_ne_bytes();
            }
        })
    }

    /// The scale and the offset of a group.
    fn factors(self, block: &[u8], group: usize) -> (f32, f32) {
        (self.scale.read(block, group), self.offset.map_or(0.0, |offset| offset.read(block, group)))
    }

    fn unpack_codes(self, blocks: &Tensor) -> Result<Tensor> {
        let bits = self.planar_bits();
        let runs = self.code_runs();
        let mut planar = [0; 256];
        for (slot, code) in planar.iter_mut().zip(self.planar_codes()) {
            *slot = code;
        }
        let mut patterns = vec![0u8; self.weights];
        self.map_blocks(blocks, DType::U8, self.weights * bits / 8, |block, out| {
            patterns.fill(0);
            for &CodeRun { first, len, bits, place } in &runs {
                for (pattern, byte) in patterns[first..][..len].iter_mut().zip(&block[bits.byte..]) {
                    *pattern |= ((byte >> bits.shift) & bits.mask()) << place;
                }
            }
            match bits {
                2 => pack::<4>(&patterns, &planar, out),
                4 => pack::<2>(&patterns, &planar, out),
                _ => pack::<1>(&patterns, &planar, out),
            }
        })
    }

    fn code_runs(self) -> Vec<CodeRun> {
        let mut runs: Vec<CodeRun> = Vec::new();
        for half in 0..2 {
            for first in 0..self.weights {
                let both = (self.code.bits)(first);
                let bits = both[half];
                let place = if half == 0 { 0 } else { both[0].count };
                match runs.last_mut() {
                    Some(run) if first > 0 && bits == (Bits { byte: run.bits.byte + run.len, ..run.bits }) => {
                        run.len += 1
                    }
                    _ if bits.count > 0 => runs.push(CodeRun { first, len: 1, bits, place }),
                    _ => {}
                }
            }
        }
        runs
    }

    /// A tensor with `len` elements in the place of each block, whose bytes `fill` writes.
    fn map_blocks(
        self,
        blocks: &Tensor,
        dtype: DType,
        len: usize,
        mut fill: impl FnMut(&[u8], &mut [u8]),
    ) -> Result<Tensor> {
        let mut shape: Shape = blocks.shape().clone();
        match shape.last_mut() {
            Some(last) if blocks.dtype() == DType::U8 && last.is_multiple_of(self.bytes) => {
                *last = *last / self.bytes * len
            }
            _ => return Err(Error::NotBlocks { format: self, dtype: blocks.dtype(), shape }),
        }
        let mut buffer = HostBuffer::zeroed(Tensor::bytes_needed(dtype, &shape)?)?;
        let pairs = blocks.bytes().chunks_exact(self.bytes).zip(buffer.chunks_exact_mut(len * dtype.bytes()));
        for (number, (block, out)) in pairs.enumerate() {
            if number.is_multiple_of(BLOCKS_PER_CHECK) {
                limits::check()?;
            }
            fill(block, out);
        }
        blocks.check_unchanged()?;
        Tensor::from_buffer(dtype, shape, buffer)
    }
}

fn pack<const PER_BYTE: usize>(patterns: &[u8], planar: &[u8; 256], out: &mut [u8]) {
    for (byte, patterns) in out.iter_mut().zip(patterns.as_chunks::<PER_BYTE>().0) {
        for (position, &pattern) in patterns.iter().enumerate() {
            *byte |= planar[usize::from(pattern)] << (position * 8 / PER_BYTE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn the_planar_form_holds_the_same_weights() {
        for &format in BlockFormat::ALL {
            let mut bytes = blocks(format).to_vec::<u8>().unwrap();
            bytes[format.scale.byte..][..format.scale.float.bytes()].fill(0);
            let blocks = Tensor::vector(bytes);
            let codes = format.unpack(&blocks, BlockPart::Codes).unwrap();
            let [scales, zeros] = [BlockPart::Scales, BlockPart::Zeros]
                .map(|part| format.unpack(&blocks, part).unwrap().to_vec::<f32>().unwrap());
            let bits = format.planar_bits();
            for (i, expected) in format.decode(&blocks).unwrap().to_vec::<f32>().unwrap().into_iter().enumerate() {
                let code = (codes.bytes()[i * bits / 8] >> (i * bits % 8)) & (u8::MAX >> (8 - bits));
                let (scale, zero) = (scales[i / format.group], zeros[i / format.group]);
                let tolerance = f32::EPSILON * (expected.abs() + (zero * scale).abs());
                assert!(((f32::from(code) - zero) * scale - expected).abs() <= tolerance, "{format} at {i}");
            }
        }
    }

    #[test]
    fn a_part_of_a_block_is_refused() {
        let error = BlockFormat::Q4_0.decode(&Tensor::vector(vec![0u8; 19])).unwrap_err();
        assert!(matches!(error, Error::NotBlocks { .. }));
    }
}
