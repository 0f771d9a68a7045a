//! Reading quantised weights from their [panels](PanelLayout), and expanding them for a GEMM without tensor cores.
//!
//! A thread takes four neighbouring columns, so that each of its loads is one vector of words, and eight threads read a
//! panel's whole row of 128 bytes. Loading and decoding are apart, so that a kernel can have many loads in flight. Both go by
//! *halves* of a unit: 16 neighbours along K, the fewest that share a scale.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::blocks::{Codes, FactorPlace, PanelLayout, UNIT};

use super::Float4;
use crate::access::{Chunk, Divisor, Memory};
use crate::scalar::from_half;
use crate::shader::{Kernel, argument, thread};

/// The columns of a panel.
pub(crate) const PANEL: usize = 32;

/// The weights of a half.
pub(crate) const HALF: usize = UNIT / 2;

/// The words that hold four columns' scales and offsets: for each, up to four of floats and one of multipliers.
pub(super) const FACTOR_WORDS: usize = 10;

/// An `f32` whose lowest bit is worth 1.
const TWO_TO_23: u32 = 0x4b00_0000;

argument! {
    struct Panels {
        /// The same memory, as vectors of four words and as single ones.
        vectors: Memory,
        words: Memory,
        /// The words of a panel.
        panel_words: usize,
    }
    comptime {
        layout: PanelLayout,
    }
}

/// The vectors of words that hold the codes of a half.
pub(super) fn code_vectors(layout: PanelLayout) -> usize {
    let [low, high] = layout.codes.bits();
    low / 2 + high.min(1)
}

fn has_scales(layout: PanelLayout) -> bool {
    !matches!(layout.codes, Codes::Floats(_))
}

/// The table of [`Codes::Levels`], as four words.
fn level_words(layout: PanelLayout) -> Option<[u32; 4]> {
    if let Codes::Levels(levels) = layout.codes { Some(bytemuck::cast(levels)) } else { None }
}

/// Four columns' scales and offsets. A weight is `scale · (code − centre) + offset`.
#[derive(CubeType)]
pub(super) struct Factors {
    pub(super) scales: Float4,
    pub(super) offsets: Float4,
}

#[cube]
impl Panels {
    /// The first word of the block that has half number `half` of a `column`, which counts through all panels.
    fn block_start(&self, column: usize, half: usize) -> usize {
        let block = half / comptime![self.layout.block / HALF];
        column / PANEL * self.panel_words + block * comptime![self.layout.block_bytes() * PANEL / 4]
    }

    /// Loads the codes of a half of four columns into the `slot`-th [`code_vectors`] of `into`.
    pub(super) fn fetch_codes(&self, column: usize, half: usize, into: &mut Array<Chunk>, #[comptime] slot: usize) {
        let low = comptime![self.layout.codes.bits()[0]];
        let high = comptime![self.layout.codes.bits()[1]];
        let first = comptime![slot * code_vectors(self.layout)];
        let unit = half % comptime![self.layout.block / HALF] / 2;
        let start = self.block_start(column, half)
            + comptime![self.layout.units() * PANEL / 4]
            + unit * comptime![(low + high) * PANEL]
            + column % PANEL;
        #[unroll]
        for word in 0..comptime![low / 2] {
            into[comptime![first + word]] =
                self.vectors.load_raw::<Chunk>(start + (half % 2 * comptime![low / 2] + word) * PANEL);
        }
        if comptime![high > 0] {
            into[comptime![first + low / 2]] =
                self.vectors.load_raw::<Chunk>(start + (low + half % 2 * comptime![high - 1]) * PANEL);
        }
    }

    /// Likewise loads their scales and offsets, into [`FACTOR_WORDS`].
    pub(super) fn fetch_factors(&self, column: usize, half: usize, into: &mut Array<u32>, #[comptime] slot: usize) {
        if comptime![has_scales(self.layout)] {
            self.fetch_factor(column, half, comptime![self.layout.scales()], into, comptime![slot * FACTOR_WORDS]);
        }
        if comptime![self.layout.has_offsets] {
            let place = comptime![self.layout.offsets().unwrap()];
            self.fetch_factor(column, half, place, into, comptime![slot * FACTOR_WORDS + FACTOR_WORDS / 2]);
        }
    }

    fn fetch_factor(
        &self,
        column: usize,
        half: usize,
        #[comptime] place: FactorPlace,
        into: &mut Array<u32>,
        #[comptime] first: usize,
    ) {
        let bytes = comptime![self.layout.float.bytes()];
        let start = self.block_start(column, half);
        let group = half % comptime![self.layout.block / HALF] / comptime![self.layout.group / HALF];
        let float_words = comptime![if self.layout.has_multipliers { 0 } else { bytes * PANEL / 4 }];
        let floats = start + comptime![place.floats * PANEL / 4] + group * float_words + column % PANEL / 4 * bytes;
        #[unroll]
        for word in 0..bytes {
            into[comptime![first + word]] = self.words.load_raw::<u32>(floats + word);
        }
        if comptime![self.layout.has_multipliers] {
            let at = start + (group + comptime![place.multipliers]) * comptime![PANEL / 4] + column % PANEL / 4;
            into[comptime![first + 4]] = self.words.load_raw::<u32>(at);
        }
    }

    /// Decodes what [`fetch_factors`](Self::fetch_factors) has loaded.
    pub(super) fn factors(&self, from: &Array<u32>, #[comptime] slot: usize) -> Factors {
        let mut scales = Float4::new(1.0);
        let mut offsets = Float4::new(0.0);
        if comptime![has_scales(self.layout)] {
            scales = self.factor(from, comptime![slot * FACTOR_WORDS]);
        }
        if comptime![self.layout.has_offsets] {
            offsets = self.factor(from, comptime![slot * FACTOR_WORDS + FACTOR_WORDS / 2]);
        }
        Factors { scales, offsets }
    }

    fn factor(&self, from: &Array<u32>, #[comptime] first: usize) -> Float4 {
        let mut factors = Float4::new(0.0);
        #[unroll]
        for lane in 0..4usize {
            let mut factor = if comptime![self.layout.float == DType::F32] {
                f32::reinterpret(from[comptime![first + lane]])
            } else {
                from_half(
                    from[comptime![first + lane / 2]] >> comptime![(lane % 2 * 16) as u32],
                    comptime![self.layout.float],
                )
            };
            if comptime![self.layout.has_multipliers] {
                let biased = (from[comptime![first + 4]] ^ 0x8080_8080u32) >> comptime![8 * lane as u32];
                factor *= byte_less(biased, 128u32);
            }
            factors.insert(lane, factor);
        }
        factors
    }

    /// One of the four quads of a `half` whose codes are in `from`, for each of the four columns.
    pub(super) fn quad(
        &self,
        from: &Array<Chunk>,
        #[comptime] slot: usize,
        half: usize,
        #[comptime] quad: usize,
    ) -> Chunk {
        let low = comptime![self.layout.codes.bits()[0]];
        let high = comptime![self.layout.codes.bits()[1]];
        let first = comptime![slot * code_vectors(self.layout)];
        let word = from[comptime![first + quad * low / 8]] >> Chunk::new(comptime![(quad * low % 8) as u32]);
        let mut codes = word & Chunk::new(comptime![0x0101_0101u32 * ((1u32 << low) - 1)]);
        if comptime![high > 0] {
            let shift = (half as u32 % 2u32) * comptime![4 * (2 - high) as u32] + comptime![(quad * high) as u32];
            let mask = comptime![0x0101_0101u32 * ((1u32 << high) - 1)];
            let bits = (from[comptime![first + low / 2]] >> Chunk::new(shift)) & Chunk::new(mask);
            codes |= bits << Chunk::new(comptime![low as u32]);
        }
        if comptime![level_words(self.layout).is_some()] {
            #[unroll]
            for lane in 0..4usize {
                let levels = look_up(codes.extract(lane), comptime![level_words(self.layout).unwrap()]);
                codes.insert(lane, levels);
            }
        }
        codes
    }

    /// The 16 weights of a half, in order, for each of the four columns.
    pub(super) fn weights(
        &self,
        from: &Array<Chunk>,
        #[comptime] slot: usize,
        half: usize,
        factors: &Factors,
    ) -> Sequence<Float4> {
        let mut weights = Sequence::<Float4>::new();
        if comptime![has_scales(self.layout)] {
            #[unroll]
            for quad in 0..4usize {
                let codes = self.quad(from, slot, half, quad);
                #[unroll]
                for byte in 0..4u32 {
                    let mut values = Float4::new(0.0);
                    #[unroll]
                    for lane in 0..4usize {
                        values.insert(
                            lane,
                            byte_less(codes.extract(lane) >> (8 * byte), comptime![u32::from(self.layout.centre)]),
                        );
                    }
                    weights.push(fma(values, factors.scales, factors.offsets));
                }
            }
        } else {
            let per_word = comptime![4 / self.layout.float.bytes()];
            #[unroll]
            for k in 0..HALF {
                let words = from[comptime![slot * code_vectors(self.layout) + k / per_word]];
                let mut values = Float4::reinterpret(words);
                if comptime![per_word == 2] {
                    #[unroll]
                    for lane in 0..4usize {
                        let bits = words.extract(lane) >> comptime![(k % 2 * 16) as u32];
                        values.insert(lane, from_half(bits, comptime![self.layout.float]));
                    }
                }
                weights.push(values);
            }
        }
        weights
    }
}

/// The lowest byte of `word`, less `centre`. A conversion instruction would run at an eighth of the rate of these two.
#[cube]
fn byte_less(word: u32, #[comptime] centre: u32) -> f32 {
    f32::reinterpret((word & 0xffu32) | TWO_TO_23) - comptime![f32::from_bits(TWO_TO_23 + centre)]
}

/// Replaces each byte of `indices` by that byte of `table`.
#[cube]
fn look_up(indices: u32, #[comptime] table: [u32; 4]) -> u32 {
    let mut levels = 0u32;
    #[unroll]
    for byte in 0..4u32 {
        let index = indices >> (8 * byte);
        let is_odd = (index & 4u32) != 0u32;
        let lower = select(is_odd, comptime![table[1]].runtime(), comptime![table[0]].runtime());
        let upper = select(is_odd, comptime![table[3]].runtime(), comptime![table[2]].runtime());
        let word = select((index & 8u32) != 0u32, upper, lower);
        levels |= ((word >> ((index & 3u32) * 8u32)) & 0xffu32) << (8 * byte);
    }
    levels
}

argument! {
    /// Writes the weights as a dense matrix of K rows, each padded to whole panels.
    struct Dequantize {
        panels: Panels,
        /// The vectors of four in a row, and the halves in a column.
        row_vectors: Divisor,
        halves: usize,
        matrix: Memory,
    }
}

impl Kernel for Dequantize {
    const NAME: &'static str = "dequantize";

    fn expand(scope: &Scope, this: &DequantizeExpand) {
        dequantize::expand(scope, this);
    }
}

#[cube]
fn dequantize(this: &Dequantize) {
    let (half, vector) = this.row_vectors.divide(thread());
    if half < this.halves {
        let mut codes = Array::<Chunk>::new(comptime![code_vectors(this.panels.layout)]);
        let mut factors = Array::<u32>::new(FACTOR_WORDS);
        this.panels.fetch_codes(4 * vector, half, &mut codes, 0usize);
        this.panels.fetch_factors(4 * vector, half, &mut factors, 0usize);
        let weights = this.panels.weights(&codes, 0usize, half, &this.panels.factors(&factors, 0usize));
        #[unroll]
        for k in 0..HALF {
            this.matrix.write::<Float4>(4 * ((half * HALF + k) * this.row_vectors.value + vector), weights[k]);
        }
    }
}
