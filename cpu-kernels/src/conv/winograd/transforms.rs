//! The input, filter and output transforms of F(4, 3), which andravin/wincnn calls Bᵀ, G and Aᵀ. Each is applied down
//! the columns and then along the rows of a tile.
//!
//! They evaluate and interpolate polynomials at 0, ±A, ±B and infinity. Points near 1 whose product is near 1
//! keep the matrices well conditioned: these two, which are exact in binary, give much smaller errors than the
//! usual ±1 and ±2.

use std::cell::Cell;
use std::ops::Range;

use super::fallback::is_clearly_well_scaled;
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::simd::{Simd, SimdKernel, prefetch};

/// The output pixels along one side of a tile.
pub(in crate::conv) const SIDE: usize = 4;
pub(super) const POINTS: usize = 36;

const A: f32 = 0.625;
const B: f32 = 1.5;

#[inline(always)]
fn input<S: Simd>(d: [S; 6]) -> [S; 6] {
    let v = d[0];
    let product = v.of(A * A * B * B);
    let sum = v.of(-(A * A + B * B));
    let even_a = d[2].mul_add(v.of(-B * B), d[4]);
    let odd_a = d[1].mul_add(v.of(-B * B), d[3]);
    let even_b = d[2].mul_add(v.of(-A * A), d[4]);
    let odd_b = d[1].mul_add(v.of(-A * A), d[3]);
    [
        d[0].mul_add(product, d[2].mul_add(sum, d[4])),
        odd_a.mul_add(v.of(A), even_a),
        odd_a.mul_add(v.of(-A), even_a),
        odd_b.mul_add(v.of(B), even_b),
        odd_b.mul_add(v.of(-B), even_b),
        d[1].mul_add(product, d[3].mul_add(sum, d[5])),
    ]
}

#[inline(always)]
pub(super) fn filter<S: Simd>(g: [S; 3]) -> [S; 6] {
    let v = g[0];
    let scale_a = v.of(0.5 / (A * A * (A * A - B * B)));
    let scale_b = v.of(0.5 / (B * B * (B * B - A * A)));
    let even_a = g[2].mul_add(v.of(A * A), g[0]);
    let even_b = g[2].mul_add(v.of(B * B), g[0]);
    [
        g[0] * v.of(1.0 / (A * A * B * B)),
        g[1].mul_add(v.of(A), even_a) * scale_a,
        g[1].mul_add(v.of(-A), even_a) * scale_a,
        g[1].mul_add(v.of(B), even_b) * scale_b,
        g[1].mul_add(v.of(-B), even_b) * scale_b,
        g[2],
    ]
}

#[inline(always)]
fn output<S: Simd>(m: [S; 6]) -> [S; SIDE] {
    let v = m[0];
    let even_a = m[1] + m[2];
    let odd_a = m[1] - m[2];
    let even_b = m[3] + m[4];
    let odd_b = m[3] - m[4];
    [
        m[0] + even_a + even_b,
        odd_a.mul_add(v.of(A), odd_b * v.of(B)),
        even_a.mul_add(v.of(A * A), even_b * v.of(B * B)),
        odd_a.mul_add(v.of(A * A * A), odd_b.mul_add(v.of(B * B * B), m[5])),
    ]
}

/// Transforms all channels of a tile's 6×6 inputs to their 36 points.
pub(super) struct InputTile {
    /// The first input, which may lie in the padding.
    pub(super) origin: *const f32,
    pub(super) line_stride: usize,
    pub(super) channels: usize,
    /// The rows and the columns of the tile that lie in the image.
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    pub(super) points: *mut f32,
    pub(super) point_stride: usize,
    /// Whether the tile has its last row of outputs, and its last column.
    pub(super) is_whole: [bool; 2],
    /// Cleared unless it passes the [quick test](is_clearly_well_scaled).
    pub(super) is_well_scaled: Cell<bool>,
}

impl SimdKernel for InputTile {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &Self) {
        let is_inside = [&tile.rows, &tile.columns].iter().all(|inside| inside.start == 0 && inside.end >= 6);
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let mut squares = Squares { middle: [S::splat(0.0); 4], others: [S::splat(0.0); 2] };
            for channel in (0..tile.channels.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                if is_inside && channel + S::LANES <= tile.channels {
                    tile.vector::<S, true>(channel, &mut squares);
                } else {
                    tile.vector::<S, false>(channel, &mut squares);
                }
            }
            let Squares { middle: [a, b, c, d], others } = squares;
            let probes = match tile.is_whole {
                [true, true] => [a, b, c, d],
                [true, false] => [a, a, c, c],
                [false, true] => [a, b, a, b],
                [false, false] => [a; 4],
            };
            tile.is_well_scaled.set(is_clearly_well_scaled((a + b) + (c + d) + (others[0] + others[1]), probes));
        }
    }
}

/// The sums of the squares of a tile's inputs.
struct Squares<S> {
    /// Those of the four pixels in its middle, of which every window holds one.
    middle: [S; 4],
    others: [S; 2],
}

impl InputTile {
    #[inline(always)]
    unsafe fn vector<S: Simd, const WHOLE: bool>(&self, channel: usize, squares: &mut Squares<S>) {
        let Self { origin, line_stride, channels, points, point_stride, .. } = *self;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let mut partial = [[S::splat(0.0); 6]; 6];
            for x in 0..6 {
                let mut column = [S::splat(0.0); 6];
                for (y, value) in column.iter_mut().enumerate() {
                    let address = origin.wrapping_add(y * line_stride + x * channels + channel);
                    if WHOLE {
                        *value = S::load(address);
                        if x >= 6 - SIDE {
                            prefetch(address.wrapping_add(2 * SIDE * channels));
                        }
                    } else if self.rows.contains(&y) && self.columns.contains(&x) {
                        *value = S::load_up_to(address, channels - channel);
                    }
                }
                let [a, b, c, d, e, f] = column;
                let [first, second] = &mut squares.others;
                *first = a.mul_add(a, b.mul_add(b, *first));
                *second = e.mul_add(e, f.mul_add(f, *second));
                let [upper_left, upper_right, lower_left, lower_right] = &mut squares.middle;
                let (upper, lower) = match x {
                    2 => (upper_left, lower_left),
                    3 => (upper_right, lower_right),
                    _ => (first, second),
                };
                *upper = c.mul_add(c, *upper);
                *lower = d.mul_add(d, *lower);
                for (row, value) in partial.iter_mut().zip(input(column)) {
                    row[x] = value;
                }
            }
            for (y, &row) in partial.iter().enumerate() {
                for (x, value) in input(row).iter().enumerate() {
                    value.store(points.add((y * 6 + x) * point_stride + channel));
                }
            }
        }
    }
}

/// Transforms a tile's 36 sums, for the output channels of one span of panels, to its pixels.
pub(super) struct OutputTile {
    pub(super) points: *const f32,
    pub(super) point_stride: usize,
    pub(super) out_channels: usize,
    /// The block of each of the tile's lines, and how many of those exist.
    pub(super) targets: [OutputBlock; SIDE],
    pub(super) lines: usize,
    /// The rows that the tile's pixels have in each block.
    pub(super) pixels: Range<usize>,
}

/// Stores the pixels that the [fallback](super::fallback) has left in the place of a tile's sums.
pub(super) struct DirectTile;

impl SimdKernel for DirectTile {
    type Args = OutputTile;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &OutputTile) {
        for (line, target) in tile.targets.iter().enumerate().take(tile.lines) {
            for (pixel, row) in tile.pixels.clone().enumerate() {
                for column in (0..tile.out_channels).step_by(S::LANES) {
                    // SAFETY: by the caller's contract; the sums are padded to whole vectors.
                    unsafe {
                        let value = S::load(tile.points.add((line * SIDE + pixel) * tile.point_stride + column));
                        target.store([[value]], TileOrigin { row, column, last_lanes: tile.out_channels - column });
                    }
                }
            }
        }
    }
}

impl SimdKernel for OutputTile {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &Self) {
        for out_channel in (0..tile.out_channels.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
            // SAFETY: by the caller's contract; the sums are padded to whole vectors.
            unsafe {
                let mut partial = [[S::splat(0.0); 6]; SIDE];
                for x in 0..6 {
                    let mut column = [S::splat(0.0); 6];
                    for (y, value) in column.iter_mut().enumerate() {
                        *value = S::load(tile.points.add((y * 6 + x) * tile.point_stride + out_channel));
                    }
                    for (row, value) in partial.iter_mut().zip(output(column)) {
                        row[x] = value;
                    }
                }
                let origin = TileOrigin {
                    row: tile.pixels.start,
                    column: out_channel,
                    last_lanes: tile.out_channels - out_channel,
                };
                for (&row, target) in partial.iter().zip(&tile.targets).take(tile.lines) {
                    let [a, b, c, d] = output(row);
                    if tile.pixels.len() == SIDE {
                        target.store([[a], [b], [c], [d]], origin);
                    } else {
                        for (row, value) in tile.pixels.clone().zip([a, b, c]) {
                            target.store([[value]], TileOrigin { row, ..origin });
                        }
                    }
                }
            }
        }
    }
}
