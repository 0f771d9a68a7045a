//! The tile configurations of the [direct convolution](super::direct_conv).

use super::gemm_tile::{CoopmatTile, Shape};
use crate::access::CHUNK;
use crate::driver::{Fragment, Limits};

/// A tile in which each row of fragments is a row of pixels, and the window that slides over it. The tile's K counts
/// channels, so a step has that many terms for each tap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvTile {
    pub(crate) tile: CoopmatTile,
    /// Down and across.
    pub(crate) taps: [usize; 2],
}

/// The comments give pixels down, pixels across and output channels for fragments of 16.
const SHAPES: &[Shape] = &[
    ([2, 4, 1], [4, 2], 1), // 8 × 16 × 128
    ([4, 1, 1], [4, 4], 1), // 16 × 16 × 64
    ([2, 2, 1], [4, 2], 1), // 8 × 16 × 64
    ([4, 1, 1], [4, 2], 1), // 16 × 16 × 32
    ([2, 2, 1], [4, 1], 2), // 8 × 16 × 32
    ([4, 1, 1], [4, 1], 1), // 16 × 16 × 16
    ([4, 1, 1], [2, 1], 2), // 8 × 16 × 16
    ([4, 1, 1], [1, 1], 4), // 4 × 16 × 16
];

impl ConvTile {
    /// The tiles, for any window. With few registers there are none: a subgroup could hold too little to reuse its pixels.
    pub(crate) fn tiles(fragment: Fragment, limits: &Limits) -> impl Iterator<Item = CoopmatTile> + use<> {
        let shapes = if limits.is_lean() { &[] } else { SHAPES };
        shapes.iter().map(move |&shape| CoopmatTile::new(shape, fragment))
    }

    pub(crate) fn fits(self, limits: &Limits) -> bool {
        let is_small = self.taps.iter().all(|&taps| taps <= self.tile.fragment.rows);
        is_small && self.tile.threads() <= limits.workgroup_threads && 16 * self.shared() <= limits.shared_bytes
    }

    /// The pixels that it computes, down and across.
    pub(crate) const fn pixels(self) -> [usize; 2] {
        [self.tile.subgroups_y * self.tile.rows, self.tile.fragment.rows]
    }

    /// The rectangles that cover an image, down and across.
    pub(crate) fn pixel_tiles(self, image: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| image[axis].div_ceil(self.pixels()[axis]))
    }

    /// The pixels that it reads, with the halo.
    pub(crate) const fn input_pixels(self) -> [usize; 2] {
        [self.pixels()[0] + self.taps[0] - 1, self.pixels()[1] + self.taps[1] - 1]
    }

    pub(crate) const fn tap_count(self) -> usize {
        self.taps[0] * self.taps[1]
    }

    /// The terms that one step adds to each sum.
    pub(crate) const fn k(self) -> usize {
        self.tap_count() * self.tile.k()
    }

    /// The rows, and the chunks in each, of a step of the image and of the weights.
    pub(crate) const fn blocks(self) -> [(usize, usize); 2] {
        [
            (self.input_pixels()[0] * self.input_pixels()[1], self.tile.k() / CHUNK),
            (self.k(), self.tile.width() / CHUNK),
        ]
    }

    /// The chunks of each that a thread fetches.
    pub(crate) fn fetches(self) -> [usize; 2] {
        self.blocks().map(|(rows, chunks)| (rows * chunks).div_ceil(self.tile.threads()))
    }

    /// The fragments that all subgroups load from shared memory in a step.
    pub(crate) fn fragment_loads(self) -> usize {
        let CoopmatTile { subgroups_y, subgroups_x, rows, columns, k_fragments, .. } = self.tile;
        let [down, across] = self.taps;
        subgroups_y * subgroups_x * k_fragments * across * (down * columns + rows + down - 1)
    }

    /// Where the weights start in shared memory.
    pub(crate) fn weights_at(self) -> usize {
        self.blocks()[0].0 * self.tile.pitches()[0]
    }

    /// The chunks of shared memory.
    pub(crate) fn shared(self) -> usize {
        self.tile.shared().max(self.weights_at() + self.k() * self.tile.pitches()[1])
    }
}
