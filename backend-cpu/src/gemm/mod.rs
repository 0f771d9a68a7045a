//! The `f32` matrix product that `MatMul` and every dense convolution come down to.
//!
//! The right-hand matrix is [packed](pack) into panels as wide as a [register tile](tile). The left one is read in
//! place, one broadcast element at a time, so its rows may lie anywhere and be cut into [`Segment`]s: that is how a
//! convolution reads its windows without copying them.

pub(crate) mod matmul;
pub(crate) mod pack;
pub(crate) mod tasks;
mod tile;

use std::ops::Range;

use self::tile::{Tile, Tiles};
use crate::SimdLevel;
use crate::epilogue::{Corner, Target};
use crate::launch::share;

/// The most bytes of a panel that are swept over all rows before the next: a part of the second-level cache.
const SLAB_BYTES: usize = 128 << 10;

/// A stretch of adjacent elements in each row of the left-hand matrix, relative to the row's start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

/// A product with a given depth and number of columns.
pub(crate) struct Gemm {
    tiles: Tiles,
    pub(crate) columns: usize,
    depth: usize,
    /// The depth, cut into slabs: each is its segments and their total length.
    slabs: Vec<(Vec<Segment>, usize)>,
}

impl Gemm {
    pub(crate) fn new(level: SimdLevel, segments: impl IntoIterator<Item = Segment>, columns: usize) -> Self {
        let tiles = Tiles::new(level);
        let segments: Vec<Segment> = segments.into_iter().collect();
        let depth: usize = segments.iter().map(|segment| segment.len).sum();
        let row_bytes = columns.clamp(1, tiles.width()) * size_of::<f32>();
        let slab_depth = depth.div_ceil(depth.div_ceil(SLAB_BYTES / row_bytes).max(1));

        let mut slabs: Vec<(Vec<Segment>, usize)> = vec![(Vec::new(), 0)];
        for Segment { mut start, len } in segments {
            let end = start + len;
            while start < end {
                if slabs.last().is_some_and(|(_, filled)| *filled == slab_depth) {
                    slabs.push((Vec::new(), 0));
                }
                let Some((segments, filled)) = slabs.last_mut() else { break };
                let len = (end - start).min(slab_depth - *filled);
                segments.push(Segment { start, len });
                (*filled, start) = (*filled + len, start + len);
            }
        }
        Self { tiles, columns, depth, slabs }
    }

    /// The columns of a full panel.
    pub(crate) fn width(&self) -> usize {
        self.tiles.width()
    }

    pub(crate) fn panels(&self) -> usize {
        self.columns.div_ceil(self.width())
    }

    /// The columns of one panel.
    pub(crate) fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * self.width()..self.columns.min((panel + 1) * self.width())
    }

    /// The floats in one packed right-hand matrix.
    pub(crate) fn matrix_floats(&self) -> usize {
        self.depth * self.columns.next_multiple_of(self.tiles.lanes)
    }

    /// Multiplies `rows` by one panel of the packed `matrix`, into the block of `target`. Meanwhile it fetches what
    /// follows the panel in memory, or else what lies at `next`.
    ///
    /// # Safety
    /// Each row holds the product's segments, the matrix is packed for this product, and the target holds the block.
    pub(crate) unsafe fn multiply(
        &self,
        rows: &[*const f32],
        matrix: *const f32,
        panel: usize,
        next: Option<*const f32>,
        target: &Target,
    ) {
        let (columns, lanes) = (self.columns_of(panel), self.tiles.lanes);
        let vectors = columns.len().div_ceil(lanes);
        let count = rows.len().div_ceil(self.tiles.height(vectors));
        let mut weights = matrix.wrapping_add(columns.start * self.depth);
        for (slab, (segments, depth)) in self.slabs.iter().enumerate() {
            let (floats, is_last) = (depth * vectors * lanes, slab + 1 == self.slabs.len());
            let ahead = next.filter(|_| is_last).unwrap_or(weights.wrapping_add(floats));
            // Each tile fetches its share of the next slab, a cache line for each step of its depth at most.
            let ahead_step = (vectors * lanes).div_ceil(count).min(16);
            for index in 0..count {
                let range = share(rows.len(), count, index);
                let tile = Tile {
                    rows: &raw const rows[range.start],
                    segments: &raw const **segments,
                    weights,
                    ahead: ahead.wrapping_add(index * depth * ahead_step),
                    ahead_step,
                    target,
                    corner: Corner { row: range.start, column: 0, last_lanes: columns.len() - (vectors - 1) * lanes },
                    continues: slab > 0,
                    finishes: is_last,
                };
                // SAFETY: the caller's.
                unsafe { self.tiles.entry(range.len(), vectors)(&tile) };
            }
            weights = weights.wrapping_add(floats);
        }
    }
}
