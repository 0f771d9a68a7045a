//! The matrix product that `MatMul` and every dense convolution come down to.
//!
//! The right-hand matrix is [packed](pack) into panels as wide as a [register tile](tile). The left one is read in
//! place, one broadcast element at a time, so its rows may lie anywhere and be cut into [`Segment`]s: that is how a
//! convolution reads its windows without copying them.

pub(crate) mod attention;
mod blocking;
pub(crate) mod matmul;
pub(crate) mod pack;
pub(crate) mod quantized;
pub(crate) mod tasks;
mod thin;
mod tile;

use std::ops::Range;

use ferrule_runtime::graph::DType;

pub(crate) use self::blocking::Blocking;
use self::tile::{Tile, Tiles};
use crate::SimdLevel;
use crate::epilogue::{Corner, Target};
use crate::launch::share;

/// What the 32-bit words of both operands hold. Depths, segments and strides within a product count words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Words {
    Floats,
    /// Two `i16` that are neighbours in depth. The sums are `i32`.
    Pairs,
}

impl Words {
    pub(crate) fn of(dtype: DType) -> Self {
        if dtype == DType::I16 { Self::Pairs } else { Self::Floats }
    }

    /// The elements in a word.
    pub(crate) fn elements(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }
}

/// A stretch of adjacent words in each row of the left-hand matrix, relative to the row's start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

/// A product with a given depth and number of columns.
pub(crate) struct Gemm {
    tiles: Tiles,
    blocking: Blocking,
    pub(crate) columns: usize,
    depth: usize,
    /// The depth, cut into slabs: each is its segments and their total length.
    slabs: Vec<(Vec<Segment>, usize)>,
}

impl Gemm {
    pub(crate) fn new(
        level: SimdLevel,
        words: Words,
        segments: impl IntoIterator<Item = Segment>,
        columns: usize,
        blocking: Blocking,
    ) -> Self {
        let tiles = Tiles::new(level, words);
        let segments: Vec<Segment> = segments.into_iter().collect();
        let depth: usize = segments.iter().map(|segment| segment.len).sum();
        let row_bytes = columns.clamp(1, tiles.width()) * size_of::<f32>();
        let slab_depth = depth.div_ceil(depth.div_ceil(blocking.slab_bytes / row_bytes).max(1));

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
        Self { tiles, blocking, columns, depth, slabs }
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
        let width = self.padded_width(panel);
        let mut weights = matrix.wrapping_add(self.columns_of(panel).start * self.depth);
        for (index, (segments, depth)) in self.slabs.iter().enumerate() {
            let (end, finishes) = (weights.wrapping_add(depth * width), index + 1 == self.slabs.len());
            let ahead = next.filter(|_| finishes).unwrap_or(end);
            let slab = Slab { segments, depth: *depth, weights, ahead: (ahead, width), continues: index > 0, finishes };
            // SAFETY: the caller's.
            unsafe { self.sweep(rows, panel, &slab, target) };
            weights = end;
        }
    }

    /// The words in a row of one packed panel.
    fn padded_width(&self, panel: usize) -> usize {
        self.columns_of(panel).len().next_multiple_of(self.tiles.lanes)
    }

    /// Multiplies `rows` by one slab of a panel, under the conditions of [`multiply`](Self::multiply).
    #[inline]
    unsafe fn sweep(&self, rows: &[*const f32], panel: usize, slab: &Slab<'_>, target: &Target) {
        let &Slab { segments, depth, weights, ahead: (ahead, ahead_width), continues, finishes } = slab;
        let (columns, lanes) = (self.columns_of(panel).len(), self.tiles.lanes);
        let vectors = columns.div_ceil(lanes);
        let count = rows.len().div_ceil(self.tiles.height(vectors));
        let fetches_results = finishes && !target.is_staged;
        // Each tile fetches its share, a cache line for each step of its depth at most.
        let ahead_step = ahead_width.div_ceil(count).min(16);
        for index in 0..count {
            let range = share(rows.len(), count, index);
            let corner = Corner { row: range.start, column: 0, last_lanes: columns - (vectors - 1) * lanes };
            let (rows, ahead) = (rows[range.clone()].as_ptr(), ahead.wrapping_add(index * depth * ahead_step));
            let tile = Tile {
                rows,
                segments,
                weights,
                ahead,
                ahead_step,
                target,
                corner,
                continues,
                finishes,
                fetches_results,
            };
            // SAFETY: the caller's.
            unsafe { self.tiles.entry(range.len(), vectors)(&tile) };
        }
    }
}

/// A part of a panel's depth.
struct Slab<'a> {
    segments: &'a [Segment],
    depth: usize,
    weights: *const f32,
    /// What to fetch meanwhile, and how many of its words for each step of the depth.
    ahead: (*const f32, usize),
    /// Whether it has slabs before it, and whether it has none after it.
    continues: bool,
    finishes: bool,
}
