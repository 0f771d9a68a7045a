//! Block formats: weights that are quantised in blocks of a fixed number of bytes, as in GGUF files.
//!
//! A format is only a description of its bit fields. A weight is `scale · code + offset`, where a *group* of neighbours
//! in a block shares the scale and the offset. The decoder, the quantiser and a graph's operations on blocks follow from
//! that. So does the packing into [panels](PanelLayout), which is all that kernels read: a new format is one more entry
//! in `formats.rs`.
//!
//! ```
//! use ferrule_tensor_core::{BlockFormat, Tensor, f16};
//!
//! // The scale 0.5, and 32 codes.
//! let bytes: Vec<u8> = f16::from_f32(0.5).to_le_bytes().into_iter().chain(0..32).collect();
//! let weights = BlockFormat::Q8_0.decode(&Tensor::vector(bytes))?;
//! assert_eq!(weights.to_vec::<f32>()?[..4], [0.0, 0.5, 1.0, 1.5]);
//! # Ok::<(), ferrule_tensor_core::Error>(())
//! ```

mod decode;
mod encode;
mod formats;
mod packer;
mod panels;
mod quads;
#[cfg(test)]
mod tests;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use half::f16;

pub use packer::Packer;
pub use panels::{Codes, FactorPlace, PanelLayout, UNIT};

/// A format. It dereferences to its [`Descriptor`].
#[derive(Clone, Copy)]
pub struct BlockFormat(&'static Descriptor);

/// Where a block keeps what.
#[non_exhaustive]
pub struct Descriptor {
    /// The name that GGUF's tools use, such as `Q4_K`.
    pub name: &'static str,
    /// The weights in a block.
    pub weights: usize,
    /// The bytes of a block.
    pub bytes: usize,
    /// The weights in a group.
    pub group: usize,
    /// One for each weight.
    pub code: IntegerField,
    /// One for each group.
    pub scale: Factor,
    /// One for each group, if the format has any. Its codes are then not negative.
    pub offset: Option<Factor>,
}

/// A list of small integers in a block.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct IntegerField {
    /// Where the low and the high bits of the one at a position lie. Together they are at most 8.
    pub bits: fn(usize) -> [Bits; 2],
    /// The integer that those bits stand for.
    pub value: fn(u8) -> i8,
}

/// Some neighbouring bits of one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// The position of the byte in its block.
    pub byte: usize,
    /// The position of the lowest bit.
    pub shift: u8,
    /// Their number, which may be zero.
    pub count: u8,
}

/// A number for each group: the block's own float, times an integer of the group's.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Factor {
    /// The position of the float's first byte.
    pub byte: usize,
    /// Its type.
    pub float: BlockFloat,
    /// The integers.
    pub multiplier: IntegerField,
}

/// The type of a block's own float.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockFloat {
    /// Little-endian `f16`.
    F16,
    /// A byte `e` that stands for `2^(e − 128)`: half of an E8M0 scale, since the codes are doubled to be integers.
    HalvedE8M0,
}

/// How the weights of a quantised matmul are given: as one or more tensors, its *parts*, with a row for each output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// `U8` blocks, as `[n, blocks, bytes]`.
    Blocks(BlockFormat),
    /// As in ONNX Runtime's `MatMulNBits`, where a weight is `(code − zero point) · scale`. The parts are the `U8` codes
    /// `[n, blocks, block·bits/8]` with the first in the lowest bits, the scales `[n, blocks]`, and perhaps the zero
    /// points likewise. Without those, each is `2^(bits − 1)`.
    Planar {
        /// The width of a code: 2, 4 or 8.
        bits: usize,
        /// The number of weights that share a scale.
        block: usize,
    },
    /// Plain floats, as `[n, k]`. It is for experts that are not quantised.
    Floats,
}

impl WeightFormat {
    /// The weights that one index along the second axis of a part stands for.
    pub fn block(self) -> usize {
        match self {
            Self::Blocks(format) => format.weights,
            Self::Planar { block, .. } => block,
            Self::Floats => 1,
        }
    }

    /// Whether rows of `k` weights can be packed into [panels](PanelLayout).
    pub fn fits_panels(self, k: usize) -> bool {
        let block = self.block();
        k > 0 && k.is_multiple_of(UNIT) && (self == Self::Floats || block == UNIT / 2 || block.is_multiple_of(UNIT))
    }
}

impl BlockFormat {
    /// The format of this name, in capitals.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.name == name)
    }
}

impl Descriptor {
    /// The groups in a block.
    pub fn groups(&self) -> usize {
        self.weights / self.group
    }
}

impl IntegerField {
    /// The integer for each pattern of bits.
    pub fn values(&self) -> impl Iterator<Item = i8> + use<> {
        let [low, high] = (self.bits)(0);
        (0..=((1u16 << (low.count + high.count)) - 1) as u8).map(self.value)
    }
}

impl Bits {
    /// A byte with its lowest [`count`](Self::count) bits set.
    pub fn mask(self) -> u8 {
        ((1u16 << self.count) - 1) as u8
    }

    /// The pattern whose low and high bits lie at `both`.
    fn read(both: [Self; 2], block: &[u8]) -> u8 {
        let [low, high] = both.map(|bits| (block[bits.byte] >> bits.shift) & bits.mask());
        (u16::from(high) << both[0].count) as u8 | low
    }

    /// Puts a pattern into bits that are clear.
    fn write([low, high]: [Self; 2], pattern: u8, block: &mut [u8]) {
        block[low.byte] |= (pattern & low.mask()) << low.shift;
        block[high.byte] |= ((u16::from(pattern) >> low.count) as u8 & high.mask()) << high.shift;
    }
}

impl Factor {
    /// The bits of the block's own float.
    fn float_bits(&self, block: &[u8]) -> u16 {
        match self.float {
            BlockFloat::F16 => u16::from_le_bytes([block[self.byte], block[self.byte + 1]]),
            BlockFloat::HalvedE8M0 => block[self.byte].into(),
        }
    }
}

impl BlockFloat {
    /// Its size.
    pub fn bytes(self) -> usize {
        if self == Self::F16 { 2 } else { 1 }
    }

    /// The number that these bits stand for.
    pub fn value(self, bits: u16) -> f32 {
        match self {
            Self::F16 => f16::from_bits(bits).to_f32(),
            Self::HalvedE8M0 => f64::from_bits((u64::from(bits as u8) + 1023 - 128) << 52) as f32,
        }
    }
}

impl Deref for BlockFormat {
    type Target = Descriptor;

    fn deref(&self) -> &Descriptor {
        self.0
    }
}

impl PartialEq for BlockFormat {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for BlockFormat {}

impl Hash for BlockFormat {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.name.hash(hasher);
    }
}

impl fmt::Debug for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
