//! Reading codes four at a time. A *quad* is four neighbouring codes, one in each byte of a `u32`.

use super::{Bits, IntegerField};

/// A one in each byte.
pub(super) const ONES: u32 = 0x0101_0101;

/// Where some of the bits of a quad's codes lie.
#[derive(Clone, Copy)]
pub(super) enum QuadBits {
    /// At the same place in four neighbouring bytes.
    Bytes(Bits),
    /// Side by side, with the first code lowest.
    Adjacent(Bits),
    Nowhere,
}

impl QuadBits {
    /// The low and the high bits of each quad of a field with so many codes.
    pub(super) fn all(field: IntegerField, codes: usize) -> Vec<[Self; 2]> {
        let of = |first: usize, half: usize| {
            let bits = (field.bits)(first)[half];
            match (field.bits)(first + 1)[half] {
                _ if bits.count == 0 => Self::Nowhere,
                next if next.byte == bits.byte => Self::Adjacent(bits),
                _ => Self::Bytes(bits),
            }
        };
        (0..codes).step_by(4).map(|first| [of(first, 0), of(first, 1)]).collect()
    }

    /// The same bits, so many `bytes` later.
    pub(super) fn after(self, bytes: usize) -> Self {
        match self {
            Self::Bytes(bits) => Self::Bytes(Bits { byte: bits.byte + bytes, ..bits }),
            Self::Adjacent(bits) => Self::Adjacent(Bits { byte: bits.byte + bytes, ..bits }),
            Self::Nowhere => Self::Nowhere,
        }
    }

    #[inline]
    pub(super) fn read(self, block: &[u8]) -> u32 {
        match self {
            Self::Bytes(bits) => {
                let bytes = block[bits.byte..].first_chunk().expect("a quad lies in its block");
                (u32::from_le_bytes(*bytes) >> bits.shift) & (ONES * u32::from(bits.mask()))
            }
            Self::Adjacent(bits) => {
                let second = if bits.count > 2 { block[bits.byte + 1] } else { 0 };
                let field = u32::from(u16::from_le_bytes([block[bits.byte], second])) >> bits.shift;
                let code = |place: u8| ((field >> (place * bits.count)) & u32::from(bits.mask())) << (8 * place);
                code(0) | code(1) | code(2) | code(3)
            }
            Self::Nowhere => 0,
        }
    }
}

/// A field's integers in a block, without the calls that its description takes.
pub(super) struct FieldReader {
    bits: Vec<[Bits; 2]>,
    values: Vec<i8>,
}

impl FieldReader {
    pub(super) fn new(field: IntegerField, count: usize) -> Self {
        Self { bits: (0..count).map(field.bits).collect(), values: field.values().collect() }
    }

    #[inline]
    pub(super) fn read(&self, block: &[u8], position: usize) -> i8 {
        self.values[usize::from(Bits::read(self.bits[position], block))]
    }
}
