//! The input and output transforms of [1-D Winograd](super::one_dim), which andravin/wincnn calls Bᵀ and Aᵀ.

use std::cell::Cell;
use std::ops::Range;

use super::chunking::{Chunking, POINTS, ROOTS};
use super::fallback::{TilePosition, is_clearly_well_scaled};
use super::pipeline::TileBuffer;
use crate::conv::shape::ConvShape;
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::simd::{Simd, SimdKernel, prefetch};

/// Transforms all input chunks of a tile to its points.
pub(super) struct Inputs {
    pub(super) images: *const f32,
    pub(super) conv: ConvShape,
    pub(super) chunking: Chunking,
    pub(super) position: TilePosition,
    /// How many of the tile's outputs exist, or 1 if none does.
    pub(super) outputs: usize,
    /// How many floats further on the next task reads: the prefetch distance.
    pub(super) ahead: usize,
    pub(super) points: *mut f32,
    pub(super) point_stride: usize,
    /// Set to whether it passes the [quick test](is_clearly_well_scaled).
    pub(super) is_well_scaled: Cell<bool>,
}

/// Eight pixels of one line, a dilation apart.
#[derive(Clone, Copy)]
struct InputChunk {
    line: *const f32,
    /// The pixels in the line, or 0 if it is padding.
    width: usize,
    /// The first pixel, which wraps around if it lies before the line.
    first: usize,
    dilation: usize,
    channels: usize,
}

impl InputChunk {
    #[inline(always)]
    fn pixel(self, index: usize) -> (*const f32, bool) {
        let x = self.first.wrapping_add(index * self.dilation);
        (self.line.wrapping_add(x.wrapping_mul(self.channels)), x < self.width)
    }

    /// Adds the squares of a pixel's channels to `sum`.
    #[inline(always)]
    unsafe fn add_squares<S: Simd>(self, index: usize, mut sum: S) -> S {
        let (pixel, is_inside) = self.pixel(index);
        if !is_inside {
            return sum;
        }
        for vector in 0..self.channels.div_ceil(S::LANES) {
            // SAFETY: the caller's line holds the pixel.
            let value = unsafe { S::load_up_to(pixel.add(vector * S::LANES), self.channels - vector * S::LANES) };
            sum = value.mul_add(value, sum);
        }
        sum
    }
}

impl SimdKernel for Inputs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &Self) {
        let Self {
            images, conv: ConvShape { channels, vertical, horizontal, .. }, chunking, position, outputs, ..
        } = *tile;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let mut squares = [S::splat(0.0); 2];
            let mut probes = [S::splat(0.0); 2];
            let mut points = tile.points;
            for tap in 0..vertical.taps {
                let y = (position.y * vertical.stride + tap * vertical.dilation).wrapping_sub(vertical.before);
                let start = (position.image * vertical.input).wrapping_add(y).wrapping_mul(horizontal.input * channels);
                let first = InputChunk {
                    line: images.wrapping_add(start),
                    width: if y < vertical.input { horizontal.input } else { 0 },
                    first: position.x.wrapping_sub(horizontal.before),
                    dilation: horizontal.dilation,
                    channels,
                };
                for chunk in 0..chunking.chunks {
                    let source = InputChunk {
                        first: first.first.wrapping_add(chunk * chunking.taps * horizontal.dilation),
                        ..first
                    };
                    tile.transform(source, points, &mut squares);
                    points = points.add(channels);
                }
                // Every window holds one of these two pixels.
                probes[0] = first.add_squares(chunking.taps.min(outputs) - 1, probes[0]);
                probes[1] = first.add_squares(outputs - 1, probes[1]);
            }
            tile.is_well_scaled.set(is_clearly_well_scaled(squares[0] + squares[1], probes));
        }
    }
}

impl Inputs {
    #[inline(always)]
    unsafe fn transform<S: Simd>(&self, source: InputChunk, points: *mut f32, squares: &mut [S; 2]) {
        let ahead = self.ahead;
        let point_stride = self.point_stride;
        let channels = source.channels;
        let is_inside = source.pixel(0).1 && source.pixel(POINTS - 1).1;
        for channel in (0..channels.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
            let lanes = channels - channel;
            let start = source.pixel(0).0.wrapping_add(channel);
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                let mut d = [S::splat(0.0); POINTS];
                for (i, value) in d.iter_mut().enumerate() {
                    let address = start.wrapping_add(i * source.dilation * channels);
                    if is_inside || source.pixel(i).1 {
                        *value = S::load_up_to(address, lanes);
                    }
                    if channel.is_multiple_of(16) {
                        prefetch(address.wrapping_add(ahead));
                    }
                    squares[i % 2] = value.mul_add(*value, squares[i % 2]);
                }
                for (point, value) in input(d).into_iter().enumerate() {
                    value.store_up_to(points.add(point * point_stride + channel), lanes);
                }
            }
        }
    }
}

/// Each point's row holds the coefficients of the polynomial whose roots are the other finite points.
#[inline(always)]
fn input<S: Simd>(d: [S; POINTS]) -> [S; POINTS] {
    let v = d[0];
    let mut points = d;
    // For these roots, the polynomial with all of them is x⁷ − 21/4·x⁵ + 21/4·x³ − x.
    points[0] = (d[2] - d[4]).mul_add(v.of(5.25), d[6] - d[0]);
    points[7] = (d[3] - d[5]).mul_add(v.of(5.25), d[7] - d[1]);
    for (i, root) in ROOTS.into_iter().enumerate() {
        let b = ROOTS[(i + 1) % 3];
        let c = ROOTS[(i + 2) % 3];
        let sum = v.of(-(b * b + c * c));
        let product = v.of(b * b * c * c);
        let even = d[2].mul_add(product, d[4].mul_add(sum, d[6]));
        let odd = d[1].mul_add(product, d[3].mul_add(sum, d[5]));
        points[2 * i + 1] = odd.mul_add(v.of(root), even);
        points[2 * i + 2] = odd.mul_add(v.of(-root), even);
    }
    points
}

/// Transforms the sums of a tile group to its pixels.
pub(super) struct Outputs {
    pub(super) points: *const f32,
    pub(super) buffer: TileBuffer,
    pub(super) out_channels: usize,
    pub(super) dilation: usize,
    /// The outputs of a whole tile.
    pub(super) outputs: usize,
    /// The group's rows in the target's block.
    pub(super) rows: Range<usize>,
    pub(super) target: *const OutputBlock,
    /// For each of its tiles, whether the fallback has left its pixels in the place of the first sums.
    pub(super) needs_direct: *const bool,
}

impl SimdKernel for Outputs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(
        &Self { points, buffer, out_channels, dilation, outputs, ref rows, target, needs_direct }: &Self,
    ) {
        // SAFETY: the caller upholds this function's contract.
        let target = unsafe { &*target };
        let rows = rows.clone();
        let is_staged = target.is_staged;
        let plane = target.plane;
        for tile in 0..dilation.min(rows.len()) {
            // SAFETY: the caller upholds this function's contract.
            if unsafe { needs_direct.add(tile).read() } {
                for (point, row) in (rows.start + tile..rows.end).step_by(dilation).enumerate() {
                    for column in (0..out_channels).step_by(S::LANES) {
                        // SAFETY: by the caller's contract; the sums are padded to whole vectors.
                        unsafe {
                            let value =
                                S::load(points.add(point * buffer.point_stride + tile * buffer.tile_stride + column));
                            target.store([[value]], TileOrigin { row, column, last_lanes: out_channels - column });
                        }
                    }
                }
                continue;
            }
            for column in (0..out_channels.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                // SAFETY: by the caller's contract; the sums are padded to whole vectors.
                unsafe {
                    let mut m = [S::splat(0.0); POINTS];
                    for (point, value) in m.iter_mut().enumerate() {
                        *value = S::load(points.add(point * buffer.point_stride + tile * buffer.tile_stride + column));
                    }
                    // The roots' powers, times the sum of their two points for even ones and the difference for odd.
                    let b = m[0].of(ROOTS[1]);
                    let c = m[0].of(ROOTS[2]);
                    let mut now = [m[1] + m[2], m[3] + m[4], m[5] + m[6]];
                    let mut next = [m[1] - m[2], (m[3] - m[4]) * b, (m[5] - m[6]) * c];
                    let mut end = m[0];
                    let mut origin = TileOrigin { row: rows.start + tile, column, last_lanes: out_channels - column };
                    for output in 0..outputs {
                        let pixel = [[(now[0] + now[1]) + (now[2] + end)]];
                        if is_staged {
                            origin.store(&pixel, plane)
                        } else {
                            target.store(pixel, origin)
                        }
                        (now, next) = (next, [now[0], now[1] * (b * b), now[2] * (c * c)]);
                        end = if output + 2 == outputs { m[7] } else { b.of(0.0) };
                        origin.row += dilation;
                        if origin.row >= rows.end {
                            break;
                        }
                    }
                }
            }
        }
    }
}
