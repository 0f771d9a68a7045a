//! From weights to blocks: one quantiser for every format, which needs only its description.
//!
//! Each group gets the scale and the offset with the least squared error among some candidates, each of which is refined by
//! least squares. Then the block's floats and the groups' multipliers are rounded, and each weight takes its nearest level.

use half::f16;

use super::{Bits, BlockFloat, BlockFormat, Factor, IntegerField};
use crate::{DType, Error, HostBuffer, Result, Tensor, limits};

/// A candidate stretches a group's range over the levels' by so many steps more.
const STRETCHES: [f32; 9] = [0.0, -1.0, -0.6, -0.3, 0.3, 0.6, 1.0, 1.5, 2.0];

/// The integers that a field can hold.
struct Levels {
    lowest: f32,
    highest: f32,
    /// For each half of a step from the lowest up, the nearest level and its pattern of bits.
    nearest: Vec<(f32, u8)>,
}

impl Levels {
    fn of(field: IntegerField) -> Self {
        let all: Vec<(f32, u8)> = field.values().map(f32::from).zip(0..=u8::MAX).collect();
        let lowest = all.iter().fold(f32::INFINITY, |lowest, level| lowest.min(level.0));
        let highest = all.iter().fold(lowest, |highest, level| highest.max(level.0));
        let nearest_to = |half: usize| {
            let distance = |level: &(f32, u8)| (level.0 - (lowest + 0.5 * half as f32 + 0.25)).abs();
            all.iter().copied().min_by(|a, b| distance(a).total_cmp(&distance(b))).expect("a field has a level")
        };
        Self { lowest, highest, nearest: (0..=2 * (highest - lowest) as usize).map(nearest_to).collect() }
    }

    #[inline]
    fn nearest(&self, value: f32) -> (f32, u8) {
        self.nearest[((2.0 * (value - self.lowest)) as usize).min(self.nearest.len() - 1)]
    }

    /// The level that is furthest from zero.
    fn extreme(&self) -> f32 {
        if -self.lowest > self.highest { self.lowest } else { self.highest }
    }
}

/// A weight is `scale · level + offset`.
#[derive(Clone, Copy, Default)]
struct Fit {
    scale: f32,
    offset: f32,
}

struct Encoder {
    format: BlockFormat,
    codes: Levels,
    code_bits: Vec<[Bits; 2]>,
    scales: Levels,
    offsets: Option<Levels>,
}

fn reciprocal(x: f32) -> f32 {
    if x.abs() > 1e-30 { x.recip() } else { 0.0 }
}

/// The value that is furthest from zero.
fn extreme(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, |extreme, value| if value.abs() > extreme.abs() { value } else { extreme })
}

impl BlockFormat {
    /// Quantises floats along their last axis. [`decode`](Self::decode) gives them back, as nearly as the format can.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let weights = Tensor::from_fn(DType::F32, [32], |i| (i % 16) as f64 - 8.0)?;
    /// assert_eq!(BlockFormat::Q4_0.decode(&BlockFormat::Q4_0.encode(&weights)?)?, weights);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless the last axis is whole blocks, and each weight is finite and within the format's range.
    pub fn encode(self, weights: &Tensor) -> Result<Tensor> {
        let mut shape = weights.shape().clone();
        match shape.last_mut() {
            Some(last) if last.is_multiple_of(self.weights) => *last = *last / self.weights * self.bytes,
            _ => return Err(Error::NotBlocks { format: self, dtype: weights.dtype(), shape }),
        }
        let encoder = Encoder {
            format: self,
            codes: Levels::of(self.code),
            code_bits: (0..self.weights).map(self.code.bits).collect(),
            scales: Levels::of(self.scale.multiplier),
            offsets: self.offset.map(|offset| Levels::of(offset.multiplier)),
        };
        let weights = weights.cast(DType::F32)?;
        let mut buffer = HostBuffer::zeroed(shape.elements())?;
        for (weights, block) in weights.values()?.chunks_exact(self.weights).zip(buffer.chunks_exact_mut(self.bytes)) {
            limits::check()?;
            if !weights.iter().all(|weight: &f32| weight.is_finite()) || !encoder.encode(weights, block) {
                return Err(Error::OutOfRange { format: self });
            }
        }
        Tensor::from_buffer(DType::U8, shape, buffer)
    }
}

impl Encoder {
    /// Fills a block that is clear, and says whether its floats are finite.
    fn encode(&self, weights: &[f32], block: &mut [u8]) -> bool {
        let format = self.format;
        let groups = || weights.chunks_exact(format.group);
        let fits: Vec<Fit> = groups().map(|group| self.best_fit(group)).collect();
        let mut scales: Vec<f32> = fits.iter().map(|fit| fit.scale).collect();
        let mut offsets: Vec<f32> = fits.iter().map(|fit| fit.offset).collect();
        store_factor(format.scale, &self.scales, &mut scales, block);
        if let Some((factor, levels)) = format.offset.zip(self.offsets.as_ref()) {
            store_factor(factor, levels, &mut offsets, block);
        }
        for (number, (group, bits)) in groups().zip(self.code_bits.chunks_exact(format.group)).enumerate() {
            let inverse = reciprocal(scales[number]);
            for (weight, &bits) in group.iter().zip(bits) {
                Bits::write(bits, self.codes.nearest((weight - offsets[number]) * inverse).1, block);
            }
        }
        scales.iter().chain(&offsets).all(|factor| factor.is_finite())
    }

    fn best_fit(&self, group: &[f32]) -> Fit {
        let peak = extreme(group.iter().copied());
        let steps = self.codes.highest - self.codes.lowest;
        let mut best = (f32::INFINITY, Fit::default());
        let mut consider = |fit: Fit| {
            let error = self.error(group, fit);
            if error < best.0 {
                best = (error, fit);
            }
        };
        if self.format.scale.float == BlockFloat::HalvedE8M0 {
            let power = (peak.abs() / self.codes.highest).log2().ceil().exp2();
            consider(Fit { scale: power, offset: 0.0 });
            consider(Fit { scale: power / 2.0, offset: 0.0 });
            return best.1;
        }
        let least = group.iter().copied().fold(self.max_offset(), f32::min);
        let greatest = group.iter().copied().fold(least, f32::max);
        for stretch in STRETCHES {
            let factor = 1.0 + stretch / self.patterns() as f32;
            let start = match self.offsets {
                Some(_) => Fit { scale: (greatest - least) / (steps * factor), offset: least },
                None => Fit { scale: peak / (self.codes.extreme() * factor), offset: 0.0 },
            };
            if stretch == 0.0 {
                consider(start);
            }
            consider(self.refined(group, start));
        }
        best.1
    }

    fn patterns(&self) -> usize {
        let [low, high] = self.code_bits[0];
        1 << (low.count + high.count)
    }

    /// Offsets that share a float of their block must all have one sign.
    fn max_offset(&self) -> f32 {
        if self.format.groups() > 1 { 0.0 } else { f32::INFINITY }
    }

    /// Each weight with its nearest level.
    fn levels(&self, group: &[f32], fit: Fit) -> impl Iterator<Item = (f32, f32)> {
        let inverse = reciprocal(fit.scale);
        group.iter().map(move |&weight| (weight, self.codes.nearest((weight - fit.offset) * inverse).0))
    }

    fn error(&self, group: &[f32], fit: Fit) -> f32 {
        self.levels(group, fit).map(|(weight, level)| (fit.scale * level + fit.offset - weight).powi(2)).sum()
    }

    /// The least-squares line through the weights, over the levels that `fit` gives them.
    fn refined(&self, group: &[f32], fit: Fit) -> Fit {
        let mut levels = 0.0;
        let mut weights = 0.0;
        let mut squares = 0.0;
        let mut products = 0.0;
        for (weight, level) in self.levels(group, fit) {
            levels += level;
            weights += weight;
            squares += level * level;
            products += level * weight;
        }
        let count = group.len() as f32;
        let scale = (count * products - levels * weights) * reciprocal(count * squares - levels * levels);
        let offset = (weights - scale * levels) / count;
        if self.offsets.is_some() && offset <= self.max_offset() {
            Fit { scale, offset }
        } else {
            Fit { scale: products * reciprocal(squares), offset: 0.0 }
        }
    }
}

/// Stores a number for each group as the block's float and the groups' multipliers, and rounds `values` to those.
fn store_factor(factor: Factor, levels: &Levels, values: &mut [f32], block: &mut [u8]) {
    let wanted = extreme(values.iter().copied()) / levels.extreme();
    let bits = match factor.float {
        BlockFloat::F16 => f16::from_f32(wanted).to_bits(),
        BlockFloat::HalvedE8M0 => (wanted.log2().round() + 128.0).clamp(0.0, 254.0) as u16,
    };
    let len = factor.float.bytes();
    block[factor.byte..][..len].copy_from_slice(&bits.to_le_bytes()[..len]);
    let float = factor.float.value(bits);
    for (group, value) in values.iter_mut().enumerate() {
        let (multiplier, pattern) = levels.nearest(*value * reciprocal(float));
        Bits::write((factor.multiplier.bits)(group), pattern, block);
        *value = float * multiplier;
    }
}
