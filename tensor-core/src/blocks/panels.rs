//! The one form in which kernels read quantised weights.

use crate::DType;

/// The neighbours along K whose codes are stored together.
pub const UNIT: usize = 32;

/// How quantised weights lie in *panels*. A panel holds some outputs, its columns, side by side, so that each lane of a
/// vector or each thread of a GPU takes one. It takes about as many bytes as the weights have in their own format.
///
/// A weight is `scale · (code − centre) + offset`. A panel is a run of blocks, each of which has the floats and the
/// multipliers of its scales and offsets, and then the codes of its [units](UNIT). The positions given here are those in a
/// panel of one column. With `width` columns, the element of `n` bytes at position `p` lies at `p · width + n · column`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PanelLayout {
    /// What a unit holds.
    pub codes: Codes,
    /// The weights of a block: a multiple of a unit.
    pub block: usize,
    /// The weights that share a scale: half a unit, a unit, or the whole block.
    pub group: usize,
    /// The code that stands for zero, if there are no offsets, and else 0.
    pub centre: u8,
    /// `F16`, `BF16` or `F32`.
    pub float: DType,
    /// Whether a scale or an offset is the block's one float times an `i8` of the group's. Otherwise each group has a float.
    pub has_multipliers: bool,
    /// Whether there are offsets.
    pub has_offsets: bool,
}

/// What a unit holds, in 32-bit words. A *quad* is four neighbours along K, one in each byte of a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// A plane of the codes' `low` bits, and then one of their `high` bits. A plane of `b` bits is `b` words, each of which
    /// interleaves `8 / b` quads, with the first in the lowest bits of its bytes.
    Planes {
        /// 2, 4 or 8.
        low: usize,
        /// 0, 1 or 2.
        high: usize,
    },
    /// One plane of 4 bits, which are indices into these codes.
    Levels([u8; 16]),
    /// The weights themselves in order, as `F16`, `BF16` or `F32`. They have no scales.
    Floats(DType),
}

/// Where the scales or the offsets of a block are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FactorPlace {
    /// The position of the first float.
    pub floats: usize,
    /// That of the first multiplier.
    pub multipliers: usize,
}

impl Codes {
    /// The bits of each code in the first plane and in the second.
    pub fn bits(self) -> [usize; 2] {
        match self {
            Self::Planes { low, high } => [low, high],
            Self::Levels(_) => [4, 0],
            Self::Floats(dtype) => [dtype.bits(), 0],
        }
    }

    /// The bytes of a unit.
    pub fn bytes(self) -> usize {
        self.bits().iter().sum::<usize>() * UNIT / 8
    }
}

impl PanelLayout {
    /// The groups in a block.
    pub fn groups(&self) -> usize {
        self.block / self.group
    }

    /// Where the scales are.
    pub fn scales(&self) -> FactorPlace {
        FactorPlace { floats: 0, multipliers: self.factors() * self.float_bytes() }
    }

    /// Where the offsets are, if there are any.
    pub fn offsets(&self) -> Option<FactorPlace> {
        let multipliers = self.scales().multipliers + self.multiplier_bytes();
        if self.has_offsets { Some(FactorPlace { floats: self.float_bytes(), multipliers }) } else { None }
    }

    /// The position of the first unit in its block.
    pub fn units(&self) -> usize {
        self.factors() * (self.float_bytes() + self.multiplier_bytes())
    }

    /// The bytes of a block.
    pub fn block_bytes(&self) -> usize {
        self.units() + self.block / UNIT * self.codes.bytes()
    }

    /// The bytes of a column of `k` weights.
    pub fn column_bytes(&self, k: usize) -> usize {
        k / self.block * self.block_bytes()
    }

    /// How many of scales and offsets there are.
    fn factors(&self) -> usize {
        if matches!(self.codes, Codes::Floats(_)) { 0 } else { 1 + usize::from(self.has_offsets) }
    }

    fn float_bytes(&self) -> usize {
        self.float.bytes() * if self.has_multipliers { 1 } else { self.groups() }
    }

    fn multiplier_bytes(&self) -> usize {
        if self.has_multipliers { self.groups() } else { 0 }
    }
}
