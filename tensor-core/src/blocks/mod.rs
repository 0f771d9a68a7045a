//! Block formats: weights that are quantised in blocks of a fixed number of bytes, as in GGUF files.
//!
//! A format is only a description of its bit fields. A weight is `scale · code + offset`, where a *group* of neighbours
//! in a block shares the scale and the offset. The decoder, and a graph's operations on blocks, follow from that.
//!
//! Kernels take every format in one planar form, whose [parts](BlockPart) are codes of 2, 4 or 8 bits, scales and zero
//! points. So a new format is one more entry in `formats.rs`.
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

mod formats;
mod unpack;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use half::f16;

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

/// A part of the planar form, in which a weight is `(code − zero point) · scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockPart {
    /// `U8`: for each group its codes of [`planar_bits`](Descriptor::planar_bits), the first in the lowest bits.
    Codes,
    /// `F32`, one for each group.
    Scales,
    /// `F32`, one for each group. Without offsets they are all `2^(bits − 1)`.
    Zeros,
}

impl BlockFormat {
    /// The planar form's scale for a group whose own is 0 and whose offset is not. It is so small that the codes vanish
    /// beside the zero point.
    pub const TINY_SCALE: f32 = 1.0 / (1u64 << 60) as f32;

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

    /// The width of a code in the planar form: the least of 2, 4 and 8 bits that holds every one.
    pub fn planar_bits(&self) -> usize {
        let fits = |&bits: &usize| self.code.values().all(|value| self.shifted(value, bits) >> bits == 0);
        [2, 4].into_iter().find(fits).unwrap_or(8)
    }

    /// For each pattern of a code's bits, its code in the planar form.
    pub fn planar_codes(&self) -> Vec<u8> {
        let bits = self.planar_bits();
        self.code.values().map(|value| self.shifted(value, bits) as u8).collect()
    }

    fn shifted(&self, value: i8, bits: usize) -> i32 {
        i32::from(value) + if self.offset.is_some() { 0 } else { 1 << (bits - 1) }
    }
}

impl IntegerField {
    /// The integer for each pattern of bits.
    pub fn values(&self) -> impl Iterator<Item = i8> + use<> {
        let [low, high] = (self.bits)(0);
        (0..=((1u16 << (low.count + high.count)) - 1) as u8).map(self.value)
    }

    fn read(&self, block: &[u8], position: usize) -> i8 {
        let [low, high] = (self.bits)(position);
        (self.value)((u16::from(high.read(block)) << low.count) as u8 | low.read(block))
    }
}

impl Bits {
    /// A byte with its lowest [`count`](Self::count) bits set.
    pub fn mask(self) -> u8 {
        ((1u16 << self.count) - 1) as u8
    }

    fn read(self, block: &[u8]) -> u8 {
        (block[self.byte] >> self.shift) & self.mask()
    }
}

impl Factor {
    fn read(&self, block: &[u8], group: usize) -> f32 {
        let bytes = block[self.byte..][..self.float.bytes()].iter().rev();
        let float = self.float.value(bytes.fold(0, |bits, &byte| bits << 8 | u16::from(byte)));
        float * f32::from(self.multiplier.read(block, group))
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
