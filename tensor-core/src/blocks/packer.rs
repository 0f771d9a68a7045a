//! Packs weights of any format into [panels](PanelLayout).

use half::bf16;

use super::quads::{FieldReader, ONES, QuadBits};
use super::{Bits, BlockFloat, BlockFormat, Codes, Factor, FactorPlace, PanelLayout, UNIT, WeightFormat};
use crate::{DType, Error, Result, Tensor};

const QUADS: usize = UNIT / 4;

/// Writes the panels of some matrices, such as those of a layer's experts. Threads may write different panels at once.
///
/// ```
/// use ferrule_tensor_core::blocks::{Packer, WeightFormat};
/// use ferrule_tensor_core::{BlockFormat, DType, Tensor};
///
/// // 20 outputs of 64 weights, in panels of 16.
/// let blocks = Tensor::zeros(DType::U8, [20, 2, 18])?;
/// let packer = Packer::new(WeightFormat::Blocks(BlockFormat::Q4_0), &[blocks], 1, 16)?;
/// assert_eq!([packer.panels(), packer.panel_bytes()], [2, 16 * 2 * 18]);
/// packer.pack(0, &mut vec![0; packer.panel_bytes()]);
/// # Ok::<(), ferrule_tensor_core::Error>(())
/// ```
pub struct Packer {
    layout: PanelLayout,
    /// The first part.
    codes: Tensor,
    /// Where each quad of a unit or of a block lies in it, and the bytes of so many codes.
    quads: Vec<[QuadBits; 2]>,
    stride: usize,
    /// The bits of a stored quad that must be inverted for its codes to ascend.
    flip: u32,
    /// The scales, and perhaps the offsets.
    factors: Vec<FactorSource>,
    matrices: usize,
    columns: usize,
    k: usize,
    width: usize,
}

enum FactorSource {
    InBlocks(Factor, FieldReader),
    /// One for each group, in the layout's type.
    Floats(Tensor),
}

impl PanelLayout {
    /// The layout of a format, in which any floats that it leaves open are `float`.
    pub fn of(format: WeightFormat, has_zeros: bool, float: DType) -> Self {
        let floats = Self {
            codes: Codes::Floats(float),
            block: UNIT,
            group: UNIT,
            centre: 0,
            float,
            has_multipliers: false,
            has_offsets: false,
        };
        match format {
            WeightFormat::Floats => floats,
            WeightFormat::Planar { bits, block } => Self {
                codes: Codes::Planes { low: bits, high: 0 },
                block: block.max(UNIT),
                group: block,
                centre: if has_zeros { 0 } else { 1 << (bits - 1) },
                has_offsets: has_zeros,
                ..floats
            },
            WeightFormat::Blocks(format) => {
                let (codes, lowest, _) = codes_of(format);
                Self {
                    codes,
                    block: format.weights,
                    group: format.group,
                    centre: lowest.unsigned_abs(),
                    float: if format.scale.float == BlockFloat::F16 { DType::F16 } else { DType::BF16 },
                    has_multipliers: format.groups() > 1,
                    has_offsets: format.offset.is_some(),
                }
            }
        }
    }
}

/// A format's codes, their lowest value, and its pattern of bits if all others count on from that.
fn codes_of(format: BlockFormat) -> (Codes, i8, u8) {
    let values: Vec<i8> = format.code.values().collect();
    let first = (0..values.len()).min_by_key(|&pattern| values[pattern]).unwrap_or(0);
    let code = |pattern: usize| values[pattern].abs_diff(values[first]);
    if (0..values.len()).all(|pattern| usize::from(code(pattern)) == pattern ^ first) {
        let [low, high] = (format.code.bits)(0).map(|bits| usize::from(bits.count));
        (Codes::Planes { low, high }, values[first], first as u8)
    } else {
        (Codes::Levels(std::array::from_fn(code)), values[first], 0)
    }
}

impl Packer {
    /// A packer for panels of `width` columns. The rows of the `parts` are those of so many `matrices`, one after another.
    ///
    /// # Errors
    /// Unless the parts are as the format says, and [fit panels](WeightFormat::fits_panels).
    pub fn new(format: WeightFormat, parts: &[Tensor], matrices: usize, width: usize) -> Result<Self> {
        let unfit = || Error::NotWeights { format, shapes: parts.iter().map(|part| part.shape().clone()).collect() };
        let Some(&[rows, blocks, ..]) = parts.first().map(|codes| &codes.shape()[..]) else { return Err(unfit()) };
        let k = blocks.saturating_mul(format.block());
        let codes = parts[0].clone();
        let is_per_block = |part: &Tensor| part.dtype().is_float() && *part.shape() == [rows, blocks];
        let has_bytes = |bytes: usize| codes.dtype() == DType::U8 && *codes.shape() == [rows, blocks, bytes];
        let is_sound = match (format, &parts[1..]) {
            (WeightFormat::Blocks(format), []) => has_bytes(format.bytes),
            (WeightFormat::Planar { bits: bits @ (2 | 4 | 8), block }, floats @ ([_] | [_, _])) => {
                has_bytes(block / 8 * bits) && floats.iter().all(is_per_block)
            }
            (WeightFormat::Floats, []) => {
                is_per_block(&codes) && (codes.dtype().is_half() || codes.dtype() == DType::F32)
            }
            _ => false,
        };
        if !is_sound || !format.fits_panels(k) || matrices == 0 || width == 0 || !rows.is_multiple_of(matrices) {
            return Err(unfit());
        }

        let mut packer = Self {
            layout: PanelLayout::of(format, parts.len() > 2, if parts.len() > 1 { DType::F32 } else { codes.dtype() }),
            codes,
            quads: Vec::new(),
            stride: 0,
            flip: 0,
            factors: Vec::new(),
            matrices,
            columns: rows / matrices,
            k,
            width,
        };
        match format {
            WeightFormat::Blocks(format) => packer.read_blocks(format),
            WeightFormat::Planar { bits, .. } => packer.read_planar(bits, &parts[1], parts.get(2))?,
            WeightFormat::Floats => packer.stride = packer.layout.codes.bytes(),
        }
        Ok(packer)
    }

    fn read_blocks(&mut self, format: BlockFormat) {
        self.quads = QuadBits::all(format.code, format.weights);
        self.stride = format.bytes;
        self.flip = ONES * u32::from(codes_of(format).2);
        for factor in [format.scale].into_iter().chain(format.offset) {
            self.factors.push(FactorSource::InBlocks(factor, FieldReader::new(factor.multiplier, format.groups())));
        }
    }

    fn read_planar(&mut self, bits: usize, scales: &Tensor, zeros: Option<&Tensor>) -> Result<()> {
        for quad in 0..QUADS {
            let first = Bits { byte: quad * bits / 2, shift: 0, count: bits as u8 };
            let low = if bits == 8 { QuadBits::Bytes(first) } else { QuadBits::Adjacent(first) };
            self.quads.push([low, QuadBits::Nowhere]);
        }
        self.stride = self.layout.codes.bytes();
        let scales = scales.cast(DType::F32)?;
        let Some(zeros) = zeros else {
            let narrow = scales.cast(DType::F16)?;
            let scales = if narrow.cast(DType::F32)?.bytes() == scales.bytes() { narrow } else { scales };
            self.layout.float = scales.dtype();
            self.factors.push(FactorSource::Floats(scales));
            return Ok(());
        };
        let mut offsets: Vec<f32> = zeros.cast(DType::F32)?.into_vec()?;
        for (offset, scale) in offsets.iter_mut().zip(&*scales.values::<f32>()?) {
            *offset *= -scale;
        }
        self.factors = vec![FactorSource::Floats(scales), FactorSource::Floats(Tensor::vector(offsets))];
        Ok(())
    }

    /// How the panels are laid out.
    pub fn layout(&self) -> PanelLayout {
        self.layout
    }

    /// The number of panels. Each matrix starts a new one.
    pub fn panels(&self) -> usize {
        self.matrices * self.columns.div_ceil(self.width)
    }

    /// The size of each.
    pub fn panel_bytes(&self) -> usize {
        self.width * self.layout.column_bytes(self.k)
    }

    /// Writes panel number `panel`. Columns past the end of a matrix are zero.
    ///
    /// # Panics
    /// Unless there is such a panel, and `out` has its size.
    pub fn pack(&self, panel: usize, out: &mut [u8]) {
        assert!(panel < self.panels() && out.len() == self.panel_bytes(), "the panel does not fit");
        let panels = self.columns.div_ceil(self.width);
        let first_column = panel % panels * self.width;
        let columns = self.width.min(self.columns - first_column);
        if columns < self.width {
            out.fill(0);
        }
        let blocks = self.k / self.layout.block;
        let codes = self.codes.bytes();
        let source_bytes = codes.len() / (self.matrices * self.columns * blocks);
        let first_row = panel / panels * self.columns + first_column;
        let places: Vec<FactorPlace> = [self.layout.scales()].into_iter().chain(self.layout.offsets()).collect();
        let groups = self.layout.groups();
        let first_unit = self.layout.units();
        let mut numbers = vec![0; columns];
        let mut sources: Vec<&[u8]> = vec![&[]; columns];
        // Each step goes through all columns, so that what depends on the format is decided once for those.
        for (block, bytes) in out.chunks_exact_mut(self.width * self.layout.block_bytes()).enumerate() {
            for (column, (number, source)) in numbers.iter_mut().zip(&mut sources).enumerate() {
                *number = (first_row + column) * blocks + block;
                *source = &codes[*number * source_bytes..][..source_bytes];
            }
            let mut target = Block { bytes, width: self.width };
            for (factor, &place) in self.factors.iter().zip(&places) {
                self.pack_factor(factor, place, groups, &numbers, &sources, &mut target);
            }
            match self.layout.codes {
                Codes::Floats(_) => target.put_all::<4>(0, source_bytes, |column| sources[column], columns),
                _ => self.pack_codes(first_unit, &sources, &mut target),
            }
        }
    }

    /// The `sources` are a block of each column, and have these `numbers` among the blocks of all rows.
    fn pack_factor(
        &self,
        factor: &FactorSource,
        place: FactorPlace,
        groups: usize,
        numbers: &[usize],
        sources: &[&[u8]],
        target: &mut Block<'_>,
    ) {
        match factor {
            FactorSource::InBlocks(factor, multipliers) => {
                for (slot, source) in target.row(place.floats).iter_mut().zip(sources) {
                    let bits = match (factor.float, factor.float_bits(source)) {
                        (BlockFloat::F16, bits) => bits,
                        (float, bits) => bf16::from_f32(float.value(bits)).to_bits(),
                    };
                    *slot = bits.to_le_bytes();
                }
                for group in 0..if self.layout.has_multipliers { groups } else { 0 } {
                    for (slot, source) in target.row(place.multipliers + group).iter_mut().zip(sources) {
                        *slot = multipliers.read(source, group).to_le_bytes();
                    }
                }
            }
            FactorSource::Floats(floats) => {
                let bytes = floats.bytes();
                let len = groups * floats.dtype().bytes();
                let own = |column: usize| &bytes[numbers[column] * len..][..len];
                if floats.dtype() == DType::F32 {
                    target.put_all::<4>(place.floats, len, own, numbers.len());
                } else {
                    target.put_all::<2>(place.floats, len, own, numbers.len());
                }
            }
        }
    }

    fn pack_codes(&self, mut position: usize, sources: &[&[u8]], target: &mut Block<'_>) {
        let planes = self.layout.codes.bits();
        for start in (0..sources[0].len()).step_by(self.stride) {
            for unit in self.quads.as_chunks::<QUADS>().0 {
                for (plane, bits) in planes.into_iter().enumerate().filter(|&(_, bits)| bits > 0) {
                    let flip = if plane == 0 { self.flip } else { 0 };
                    for (quad, places) in unit.iter().enumerate() {
                        let shift = quad * bits % 8;
                        let kept = if shift == 0 { 0 } else { u32::MAX };
                        let place = places[plane].after(start);
                        for (slot, source) in target.row(position + quad * bits / 8 * 4).iter_mut().zip(sources) {
                            let word = u32::from_le_bytes(*slot) & kept | (place.read(source) ^ flip) << shift;
                            *slot = word.to_le_bytes();
                        }
                    }
                    position += 4 * bits;
                }
            }
        }
    }
}

/// One block of a panel.
struct Block<'a> {
    bytes: &'a mut [u8],
    width: usize,
}

impl Block<'_> {
    /// Each column's element at a position.
    fn row<const BYTES: usize>(&mut self, position: usize) -> &mut [[u8; BYTES]] {
        self.bytes[position * self.width..][..BYTES * self.width].as_chunks_mut().0
    }

    /// Gives each of so many `columns` the elements in its `len` bytes.
    fn put_all<'s, const BYTES: usize>(
        &mut self,
        position: usize,
        len: usize,
        bytes_of: impl Fn(usize) -> &'s [u8],
        columns: usize,
    ) {
        let rows = self.bytes[position * self.width..][..len * self.width].as_chunks_mut::<BYTES>().0;
        for column in 0..columns {
            for (index, element) in bytes_of(column).as_chunks().0.iter().enumerate() {
                rows[index * self.width + column] = *element;
            }
        }
    }
}
