//! Winograd's F(2×2, 3×3) for the GEMMs of pairs, int16 and `bf16`. Its points are 0, ±1 and infinity (the first example
//! in andravin/wincnn), and it has 16 multiplications in place of 36. Each output depends only on its own window.
//!
//! For integers it is exact. The filter transform is doubled along each axis, so that it has no fractions. Transformed
//! inputs and filters then fit `i16`, and four times a result fits `i32`. For `bf16` they are rounded, which adds about
//! as much error as the rounding of the layer's operands.

use std::array::from_fn;

use ferrule_tensor_core::{DType, Layout, bf16};

use super::transforms::{InputTile, OutputTile};
use crate::engine::Engine;
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::gemm::{Gemm, GemmType};
use crate::memory::Address;
use crate::simd::{MAX_LANES, Simd, SimdKernel, SimdLevel};

pub(in crate::conv) const SIDE: usize = 2;
const POINTS: usize = 16;

/// Whether it is faster than the level's direct convolution, and exact for integers in −255..=255.
pub(in crate::conv) fn is_supported(dtype: DType, channels: usize, level: SimdLevel) -> bool {
    let is_exact = channels <= i32::MAX as usize / (4 * 9 * 255 * 255);
    let is_faster = match dtype {
        DType::U8 => !level.has_dot_products(),
        DType::BF16 => level != SimdLevel::Amx,
        _ => dtype == DType::I16,
    };
    is_exact && is_faster && channels >= 32 && channels.is_multiple_of(MAX_LANES)
}

/// The type of the GEMMs for operands of `dtype`.
pub(super) fn gemm_type(dtype: DType) -> GemmType {
    if dtype == DType::BF16 { GemmType::Bf16 } else { GemmType::Int16 }
}

/// For each point, a packed matrix of input channels by output channels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TransformedWeights {
    /// `[out_channels, channels, 3, 3]`, of `I8` or `I16`, or of `f32` for `BF16`.
    weights: Layout,
    dtype: DType,
    level: SimdLevel,
}

impl TransformedWeights {
    pub(in crate::conv) fn new(weights: &Layout, dtype: DType, level: SimdLevel) -> Self {
        Self { weights: weights.clone(), dtype, level }
    }

    fn gemm(&self) -> Gemm {
        let shape = self.weights.shape();
        Gemm::for_packing(self.level, gemm_type(self.dtype), shape[1] / 2, shape[0])
    }

    pub(crate) fn floats(&self) -> usize {
        POINTS.saturating_mul(self.gemm().matrix_floats())
    }

    /// # Safety
    /// `from` is the first weight, and `to` is valid for [`floats`](Self::floats).
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let gemm = self.gemm();
        let strides = self.weights.strides();
        let pairs = self.weights.shape()[1] / 2;
        // A row of the panel at a time, in loops that the compiler vectorises.
        type Row = [f32; 2 * 4 * MAX_LANES];
        let transform = |[a, b, c]: [&Row; 3]| -> [Row; 4] {
            [
                from_fn(|i| 2.0 * a[i]),
                from_fn(|i| a[i] + c[i] + b[i]),
                from_fn(|i| a[i] + c[i] - b[i]),
                from_fn(|i| 2.0 * c[i]),
            ]
        };
        let matrix = gemm.matrix_floats();
        engine.split(gemm.panels() * pairs, POINTS * gemm.width(), |rows, _| {
            for (panel, pair) in rows.map(|row| (gemm.columns_of(row / pairs), row % pairs)) {
                let width = panel.len().next_multiple_of(self.level.lanes());
                let mut taps: [Row; 9] = [[0.0; _]; 9];
                for lane in 0..2 * panel.len() {
                    let start =
                        (panel.start + lane / 2) as isize * strides[0] + (2 * pair + lane % 2) as isize * strides[1];
                    for (tap, row) in (0..).zip(&mut taps) {
                        let offset = start + tap / 3 * strides[2] + tap % 3 * strides[3];
                        // SAFETY: it is an element of the caller's weights.
                        row[lane] = unsafe {
                            match self.dtype {
                                DType::I8 => from.at::<i8>(0).offset(offset).read().into(),
                                DType::I16 => from.at::<i16>(0).offset(offset).read_unaligned().into(),
                                _ => 0.25 * from.at::<f32>(0).offset(offset).read_unaligned(),
                            }
                        };
                    }
                }
                let columns = [0, 1, 2].map(|x| transform([0, 3, 6].map(|y| &taps[y + x])));
                for y in 0..4 {
                    for (x, row) in transform(columns.each_ref().map(|column| &column[y])).iter().enumerate() {
                        let word = (y * 4 + x) * matrix + panel.start * pairs + pair * width;
                        let row = if self.dtype == DType::BF16 {
                            row.map(|weight| bf16::from_f32(weight).to_bits())
                        } else {
                            row.map(|weight| weight as i16 as u16)
                        };
                        // SAFETY: it is this task's row of one of the caller's matrices.
                        unsafe { to.at::<u16>(2 * word).copy_from_nonoverlapping(row.as_ptr(), 2 * width) };
                    }
                }
            }
        });
    }
}

/// Transforms a tile's 4×4 inputs, which are `u8`, or else `i16` or `bf16`. It adds them as floats, which is exact for
/// integers.
pub(super) struct Inputs<const BYTES: usize, const BF16: bool>;

impl<const BYTES: usize, const BF16: bool> SimdKernel for Inputs<BYTES, BF16> {
    type Args = InputTile;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &InputTile) {
        #[inline(always)]
        fn transform<S: Simd>([a, b, c, d]: [S; 4]) -> [S; 4] {
            [a - c, b + c, c - b, d - b]
        }
        let InputTile { origin, line_stride, channels, points, point_stride, .. } = *tile;
        let is_inside = [&tile.rows, &tile.columns].iter().all(|inside| inside.start == 0 && inside.end >= 4);
        for channel in (0..channels / S::LANES).map(|vector| vector * S::LANES) {
            // SAFETY: by the caller's contract; the channels are whole vectors.
            unsafe {
                let mut partial = [[S::splat(0.0); 4]; 4];
                for x in 0..4 {
                    let mut column = [S::splat(0.0); 4];
                    for (y, value) in column.iter_mut().enumerate() {
                        if is_inside || (tile.rows.contains(&y) && tile.columns.contains(&x)) {
                            let from =
                                origin.cast::<u8>().wrapping_add((y * line_stride + x * channels + channel) * BYTES);
                            *value = match (BYTES, BF16) {
                                (_, true) => S::load_bf16_up_to(from, S::LANES),
                                (1, _) => S::load_u8(from),
                                _ => S::load_i16(from),
                            };
                        }
                    }
                    for (row, value) in partial.iter_mut().zip(transform(column)) {
                        row[x] = value;
                    }
                }
                for (y, &row) in partial.iter().enumerate() {
                    for (x, value) in transform(row).iter().enumerate() {
                        let to = points.add((y * 4 + x) * point_stride + channel / 2).cast();
                        if BF16 { value.store_rounded(*value, to, S::LANES) } else { value.store_i16(to) }
                    }
                }
            }
        }
    }
}

/// Transforms a tile's 16 sums, which are `f32` or else `i32`, to its pixels.
pub(super) struct Outputs<const FLOAT: bool>;

impl<const FLOAT: bool> SimdKernel for Outputs<FLOAT> {
    type Args = OutputTile;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &OutputTile) {
        #[inline(always)]
        fn transform<S: Simd, const FLOAT: bool>([a, b, c, d]: [S; 4]) -> [S; SIDE] {
            if FLOAT { [a + b + c, b - c + d] } else { [a.add_i32(b).add_i32(c), b.sub_i32(c).add_i32(d)] }
        }
        for out_channel in (0..tile.out_channels.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
            // SAFETY: by the caller's contract; the sums are padded to whole vectors.
            unsafe {
                let mut partial = [[S::splat(0.0); 4]; SIDE];
                #[allow(clippy::needless_range_loop, reason = "it writes a column of both lines")]
                for x in 0..4 {
                    let mut column = [S::splat(0.0); 4];
                    for (y, value) in column.iter_mut().enumerate() {
                        *value = S::load(tile.points.add((y * 4 + x) * tile.point_stride + out_channel));
                    }
                    [partial[0][x], partial[1][x]] = transform::<S, FLOAT>(column);
                }
                for (&line, target) in partial.iter().zip(&tile.targets).take(tile.lines) {
                    let [left, right] = transform::<S, FLOAT>(line);
                    let last_lanes = tile.out_channels - out_channel;
                    let origin = TileOrigin { row: tile.pixels.start, column: out_channel, last_lanes };
                    if tile.pixels.len() == SIDE {
                        Self::store([[left], [right]], origin, target);
                    } else {
                        Self::store([[left]], origin, target);
                    }
                }
            }
        }
    }
}

impl<const FLOAT: bool> Outputs<FLOAT> {
    #[inline(always)]
    unsafe fn store<S: Simd, const PIXELS: usize>(
        mut pixels: [[S; 1]; PIXELS],
        origin: TileOrigin,
        target: &OutputBlock,
    ) {
        // SAFETY: the caller's target holds the pixels.
        unsafe {
            if FLOAT {
                return target.store(pixels, origin);
            }
            for [value] in &mut pixels {
                *value = value.shift_right_signed(2);
            }
            origin.store(&pixels, target.plane);
        }
    }
}
