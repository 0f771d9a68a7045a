//! The transforms of inputs and of products along a line.

use std::cell::Cell;
use std::ops::Range;

use super::{Cut, POINTS, ROOTS};
use crate::conv::Geometry;
use crate::conv::winograd::Stage;
use crate::conv::winograd::uneven::{Place, is_plainly_even};
use crate::epilogue::{Corner, Target};
use crate::simd::{Routine, Simd, prefetch};

/// Takes all sources of a tile to its points.
pub(super) struct Inputs {
    pub(super) pictures: *const f32,
    pub(super) geometry: Geometry,
    pub(super) cut: Cut,
    pub(super) place: Place,
    /// Those of the tile's outputs that exist, or 1 if none does.
    pub(super) outputs: usize,
    /// How many floats further on the next task reads.
    pub(super) ahead: usize,
    pub(super) points: *mut f32,
    pub(super) point_stride: usize,
    /// Set to whether it passes the [quick test](is_plainly_even).
    pub(super) is_even: Cell<bool>,
}

/// Eight pixels of one line, a dilation apart.
#[derive(Clone, Copy)]
struct Source {
    line: *const f32,
    /// The pixels in the line, or 0 if it is padding.
    width: usize,
    /// The first pixel, which wraps around if it lies before the line.
    first: usize,
    dilation: usize,
    channels: usize,
}

impl Source {
    #[inline(always)]
    fn pixel(self, index: usize) -> (*const f32, bool) {
        let x = self.first.wrapping_add(index * self.dilation);
        (self.line.wrapping_add(x.wrapping_mul(self.channels)), x < self.width)
    }

    /// Adds the squares of a pixel's channels to `sum`.
    #[inline(always)]
    unsafe fn add_squares<S: Simd>(self, index: usize, mut sum: S) -> S {
        let (pixel, is_inside) = self.pixel(index);
        for vector in 0..if is_inside { self.channels.div_ceil(S::LANES) } else { 0 } {
            // SAFETY: the caller's line holds the pixel.
            let value = unsafe { S::load_up_to(pixel.add(vector * S::LANES), self.channels - vector * S::LANES) };
            sum = value.mul_add(value, sum);
        }
        sum
    }
}

impl Routine for Inputs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &Self) {
        let Self { pictures, geometry: Geometry { channels, down, across, .. }, cut, place, outputs, .. } = *tile;
        // SAFETY: the caller's.
        unsafe {
            let mut squares = [S::splat(0.0); 2];
            let mut witnesses = [S::splat(0.0); 2];
            let mut points = tile.points;
            for tap in 0..down.taps {
                let y = (place.y * down.stride + tap * down.dilation).wrapping_sub(down.before);
                let start = (place.picture * down.input).wrapping_add(y).wrapping_mul(across.input * channels);
                let first = Source {
                    line: pictures.wrapping_add(start),
                    width: if y < down.input { across.input } else { 0 },
                    first: place.x.wrapping_sub(across.before),
                    dilation: across.dilation,
                    channels,
                };
                for chunk in 0..cut.chunks {
                    let source =
                        Source { first: first.first.wrapping_add(chunk * cut.taps * across.dilation), ..first };
                    tile.transform(source, points, &mut squares);
                    points = points.add(channels);
                }
                // Every window holds one of these two pixels.
                witnesses[0] = first.add_squares(cut.taps.min(outputs) - 1, witnesses[0]);
                witnesses[1] = first.add_squares(outputs - 1, witnesses[1]);
            }
            tile.is_even.set(is_plainly_even(squares[0] + squares[1], witnesses));
        }
    }
}

impl Inputs {
    #[inline(always)]
    unsafe fn transform<S: Simd>(&self, source: Source, points: *mut f32, squares: &mut [S; 2]) {
        let ahead = self.ahead;
        let point_stride = self.point_stride;
        let channels = source.channels;
        let is_inside = source.pixel(0).1 && source.pixel(POINTS - 1).1;
        for channel in (0..channels.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
            let lanes = channels - channel;
            let start = source.pixel(0).0.wrapping_add(channel);
            // SAFETY: the caller's.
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
        (points[2 * i + 1], points[2 * i + 2]) = (odd.mul_add(v.of(root), even), odd.mul_add(v.of(-root), even));
    }
    points
}

/// Takes the products of a strip's tiles to its pixels.
pub(super) struct Outputs {
    pub(super) points: *const f32,
    pub(super) stage: Stage,
    pub(super) filters: usize,
    pub(super) dilation: usize,
    /// Those of a whole tile.
    pub(super) outputs: usize,
    /// The strip's rows in the target's block.
    pub(super) rows: Range<usize>,
    pub(super) target: *const Target,
    /// For each of its tiles, whether the first products are its pixels already.
    pub(super) is_uneven: *const bool,
}

impl Routine for Outputs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { points, stage, filters, dilation, outputs, ref rows, target, is_uneven }: &Self) {
        // SAFETY: the caller's.
        let target = unsafe { &*target };
        let rows = rows.clone();
        let is_plain = target.is_plain();
        let plane = target.plane;
        for tile in 0..dilation.min(rows.len()) {
            // SAFETY: the caller's.
            if unsafe { is_uneven.add(tile).read() } {
                for (point, row) in (rows.start + tile..rows.end).step_by(dilation).enumerate() {
                    for column in (0..filters).step_by(S::LANES) {
                        // SAFETY: the caller's; the products are padded to whole vectors.
                        unsafe {
                            let value =
                                S::load(points.add(point * stage.point_stride + tile * stage.tile_stride + column));
                            target.store([[value]], Corner { row, column, last_lanes: filters - column });
                        }
                    }
                }
                continue;
            }
            for column in (0..filters.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                // SAFETY: the caller's; the products are padded to whole vectors.
                unsafe {
                    let mut m = [S::splat(0.0); POINTS];
                    for (point, value) in m.iter_mut().enumerate() {
                        *value = S::load(points.add(point * stage.point_stride + tile * stage.tile_stride + column));
                    }
                    // The roots' powers, times the sum of their two points for even ones and the difference for odd.
                    let b = m[0].of(ROOTS[1]);
                    let c = m[0].of(ROOTS[2]);
                    let mut now = [m[1] + m[2], m[3] + m[4], m[5] + m[6]];
                    let mut next = [m[1] - m[2], (m[3] - m[4]) * b, (m[5] - m[6]) * c];
                    let mut end = m[0];
                    let mut corner = Corner { row: rows.start + tile, column, last_lanes: filters - column };
                    for output in 0..outputs {
                        let pixel = [[(now[0] + now[1]) + (now[2] + end)]];
                        if is_plain {
                            corner.store(&pixel, plane)
                        } else {
                            target.store(pixel, corner)
                        }
                        (now, next) = (next, [now[0], now[1] * (b * b), now[2] * (c * c)]);
                        end = if output + 2 == outputs { m[7] } else { b.of(0.0) };
                        corner.row += dilation;
                        if corner.row >= rows.end {
                            break;
                        }
                    }
                }
            }
        }
    }
}
