//! The block formats of GGUF. Their layouts are defined by `ggml/src/ggml-common.h` and `ggml-quants.c` in
//! ggml-org/llama.cpp.

use super::{Bits, BlockFloat, BlockFormat, Descriptor, Factor, IntegerField};

impl BlockFormat {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
    ];

    /// 4-bit codes around zero.
    pub const Q4_0: Self = Self(&Descriptor {
        name: "Q4_0",
        weights: 32,
        bytes: 18,
        group: 32,
        code: IntegerField { bits: |i| [planes(2, 16, 4, i), NONE], value: |code| code as i8 - 8 },
        scale: f16_at(0, ONE),
        offset: None,
    });

    /// 4-bit codes and an offset.
    pub const Q4_1: Self = Self(&Descriptor {
        name: "Q4_1",
        weights: 32,
        bytes: 20,
        group: 32,
        code: IntegerField { bits: |i| [planes(4, 16, 4, i), NONE], value: plain },
        scale: f16_at(0, ONE),
        offset: Some(f16_at(2, ONE)),
    });

    /// 5-bit codes around zero.
    pub const Q5_0: Self = Self(&Descriptor {
        name: "Q5_0",
        weights: 32,
        bytes: 22,
        group: 32,
        code: IntegerField { bits: |i| [planes(6, 16, 4, i), planes(2, 1, 1, i)], value: |code| code as i8 - 16 },
        scale: f16_at(0, ONE),
        offset: None,
    });

    /// 5-bit codes and an offset.
    pub const Q5_1: Self = Self(&Descriptor {
        name: "Q5_1",
        weights: 32,
        bytes: 24,
        group: 32,
        code: IntegerField { bits: |i| [planes(8, 16, 4, i), planes(4, 1, 1, i)], value: plain },
        scale: f16_at(0, ONE),
        offset: Some(f16_at(2, ONE)),
    });

    /// 8-bit codes.
    pub const Q8_0: Self = Self(&Descriptor {
        name: "Q8_0",
        weights: 32,
        bytes: 34,
        group: 32,
        code: IntegerField { bits: |i| [planes(2, 1, 8, i), NONE], value: plain },
        scale: f16_at(0, ONE),
        offset: None,
    });

    /// 2-bit codes, with 4-bit scales and offsets.
    pub const Q2_K: Self = Self(&Descriptor {
        name: "Q2_K",
        weights: 256,
        bytes: 84,
        group: 16,
        code: IntegerField { bits: |i| [planes(16, 32, 2, i), NONE], value: plain },
        scale: f16_at(
            80,
            IntegerField { bits: |group| [Bits { byte: group, shift: 0, count: 4 }, NONE], value: plain },
        ),
        offset: Some(f16_at(
            82,
            IntegerField { bits: |group| [Bits { byte: group, shift: 4, count: 4 }, NONE], value: negated },
        )),
    });

    /// 3-bit codes around zero, with 6-bit scales.
    pub const Q3_K: Self = Self(&Descriptor {
        name: "Q3_K",
        weights: 256,
        bytes: 110,
        group: 16,
        code: IntegerField { bits: |i| [planes(32, 32, 2, i), planes(0, 32, 1, i)], value: |code| code as i8 - 4 },
        scale: f16_at(
            108,
            IntegerField { bits: |group| [planes(96, 8, 4, group), planes(104, 4, 2, group)], value: less_32 },
        ),
        offset: None,
    });

    /// 4-bit codes, with 6-bit scales and offsets.
    pub const Q4_K: Self = Self(&Descriptor {
        name: "Q4_K",
        weights: 256,
        bytes: 144,
        group: 32,
        code: IntegerField { bits: |i| [planes(16, 32, 4, i), NONE], value: plain },
        scale: f16_at(0, IntegerField { bits: |group| six_bits(0, group), value: plain }),
        offset: Some(f16_at(2, IntegerField { bits: |group| six_bits(1, group), value: negated })),
    });

    /// 5-bit codes, with 6-bit scales and offsets.
    pub const Q5_K: Self = Self(&Descriptor {
        name: "Q5_K",
        weights: 256,
        bytes: 176,
        group: 32,
        code: IntegerField { bits: |i| [planes(48, 32, 4, i), planes(16, 32, 1, i)], value: plain },
        scale: f16_at(0, IntegerField { bits: |group| six_bits(0, group), value: plain }),
        offset: Some(f16_at(2, IntegerField { bits: |group| six_bits(1, group), value: negated })),
    });

    /// 6-bit codes around zero, with 8-bit scales.
    pub const Q6_K: Self = Self(&Descriptor {
        name: "Q6_K",
        weights: 256,
        bytes: 210,
        group: 16,
        code: IntegerField { bits: |i| [planes(0, 64, 4, i), planes(128, 32, 2, i)], value: less_32 },
        scale: f16_at(208, IntegerField { bits: |group| [planes(192, 1, 8, group), NONE], value: plain }),
        offset: None,
    });

    /// 4-bit codes for levels that are not evenly spaced.
    pub const IQ4_NL: Self = Self(&Descriptor {
        name: "IQ4_NL",
        weights: 32,
        bytes: 18,
        group: 32,
        code: IntegerField { bits: |i| [planes(2, 16, 4, i), NONE], value: |code| IQ4_LEVELS[usize::from(code)] },
        scale: f16_at(0, ONE),
        offset: None,
    });

    /// The levels of [`IQ4_NL`](Self::IQ4_NL), with 6-bit scales.
    pub const IQ4_XS: Self = Self(&Descriptor {
        name: "IQ4_XS",
        weights: 256,
        bytes: 136,
        group: 32,
        code: IntegerField { bits: |i| [planes(8, 16, 4, i), NONE], value: |code| IQ4_LEVELS[usize::from(code)] },
        scale: f16_at(
            0,
            IntegerField { bits: |group| [planes(4, 1, 4, group), planes(2, 1, 2, group)], value: less_32 },
        ),
        offset: None,
    });

    /// 4-bit floats (E2M1) with a power of two as their scale, as in OCP's microscaling formats.
    pub const MXFP4: Self = Self(&Descriptor {
        name: "MXFP4",
        weights: 32,
        bytes: 17,
        group: 32,
        code: IntegerField { bits: |i| [planes(1, 16, 4, i), NONE], value: doubled_e2m1 },
        scale: Factor { byte: 0, float: BlockFloat::HalvedE8M0, multiplier: ONE },
        offset: None,
    });
}

const NONE: Bits = Bits { byte: 0, shift: 0, count: 0 };

/// For a block that is one group.
const ONE: IntegerField = IntegerField { bits: |_| [NONE; 2], value: |_| 1 };

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

const fn f16_at(byte: usize, multiplier: IntegerField) -> Factor {
    Factor { byte, float: BlockFloat::F16, multiplier }
}

/// Field number `position` of `count` bits, in rows of `width` bytes from `start` on. Fields fill the lowest bits of a
/// whole row, then its next bits, and so on, and then the next row.
fn planes(start: usize, width: usize, count: u8, position: usize) -> Bits {
    let per_byte = 8 / usize::from(count);
    let plane = position / width;
    Bits { byte: start + plane / per_byte * width + position % width, shift: (plane % per_byte) as u8 * count, count }
}

/// A group's scale (`list` 0) or offset (`list` 1), among the twelve bytes from 4 on. The first four of each list have
/// a byte to themselves, whose two spare bits complete one of the last four.
fn six_bits(list: usize, group: usize) -> [Bits; 2] {
    let own = 4 + 4 * list + group % 4;
    if group < 4 {
        [Bits { byte: own, shift: 0, count: 4 }, Bits { byte: own, shift: 4, count: 2 }]
    } else {
        [Bits { byte: 8 + group, shift: 4 * list as u8, count: 4 }, Bits { byte: own, shift: 6, count: 2 }]
    }
}

fn plain(bits: u8) -> i8 {
    bits as i8
}

fn negated(bits: u8) -> i8 {
    -(bits as i8)
}

fn less_32(bits: u8) -> i8 {
    bits as i8 - 32
}

fn doubled_e2m1(bits: u8) -> i8 {
    let magnitude = [0, 1, 2, 3, 4, 6, 8, 12][usize::from(bits & 7)];
    if bits & 8 == 0 { magnitude } else { -magnitude }
}
