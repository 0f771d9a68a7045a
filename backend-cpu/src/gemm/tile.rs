//! The innermost loop: a tile of results that stays in registers over the whole depth of a slab.
//!
//! Each step loads one row of the panel, broadcasts one element of each left-hand row, and multiplies every pair.
//! With 32 registers a tile is 6 rows by 4 vectors, or 8 rows where the panel is narrower; with 16 it is 6 by 2.
//! That fills three quarters of the registers, and needs fewer than one load for two multiply-adds.
//!
//! An integer product has the same loop: a word holds two `i16` that are neighbours in depth, and a lane an `i32` sum.

use super::{Segment, Words};
use crate::SimdLevel;
use crate::epilogue::{Corner, Target};
use crate::simd::{Entry, Routine, Simd, prefetch, with_simd};

/// The arguments of one tile.
pub(super) struct Tile {
    /// The start of each left-hand row.
    pub(super) rows: *const *const f32,
    pub(super) segments: *const [Segment],
    /// The slab of the panel.
    pub(super) weights: *const f32,
    /// What to prefetch, and how many floats further on in each step.
    pub(super) ahead: *const f32,
    pub(super) ahead_step: usize,
    pub(super) target: *const Target,
    pub(super) corner: Corner,
    /// Whether the target holds the sums of earlier slabs.
    pub(super) continues: bool,
    /// Whether this is the last slab, so that the epilogue applies.
    pub(super) finishes: bool,
    /// Whether the results' memory is likely not in cache.
    pub(super) fetches_results: bool,
}

/// The tiles of one instruction set.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub(super) lanes: usize,
    /// By the number of vectors, then of rows, both from 1.
    entries: &'static [&'static [Entry<Tile>]],
}

impl Tiles {
    pub(super) fn new(level: SimdLevel, words: Words) -> Self {
        with_simd!(level, S => if words == Words::Pairs { Self::of::<S, true>() } else { Self::of::<S, false>() })
    }

    fn of<S: Simd, const PAIRS: bool>() -> Self {
        macro_rules! table {
            ($($vectors:literal: $($rows:literal)*;)*) => {
                const { &[$(&[$(S::enter::<Shape<$rows, $vectors, PAIRS>> as Entry<Tile>),*] as &[_]),*] }
            };
        }
        let entries: &[&[Entry<Tile>]] = if const { S::REGISTERS >= 32 } {
            table! { 1: 1 2 3 4 5 6 7 8; 2: 1 2 3 4 5 6 7 8; 3: 1 2 3 4 5 6 7 8; 4: 1 2 3 4 5 6; }
        } else {
            table! { 1: 1 2 3 4 5 6 7 8; 2: 1 2 3 4 5 6; }
        };
        Self { lanes: S::LANES, entries }
    }

    /// The columns of the widest tile.
    pub(super) fn width(self) -> usize {
        self.entries.len() * self.lanes
    }

    /// The most rows in a tile of this many vectors.
    pub(super) fn height(self, vectors: usize) -> usize {
        self.entries[vectors - 1].len()
    }

    pub(super) fn entry(self, rows: usize, vectors: usize) -> Entry<Tile> {
        self.entries[vectors - 1][rows - 1]
    }
}

struct Shape<const ROWS: usize, const VECTORS: usize, const PAIRS: bool>;

impl<const ROWS: usize, const VECTORS: usize, const PAIRS: bool> Routine for Shape<ROWS, VECTORS, PAIRS> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(tile: &Tile) {
        // SAFETY: `Gemm::multiply` passes `ROWS` rows that hold the segments, a slab that is `VECTORS` wide and as
        // deep as they are long, and a target that holds the tile.
        unsafe {
            let rows = tile.rows.cast::<[*const f32; ROWS]>().read();
            let (mut weights, mut ahead) = (tile.weights, tile.ahead);
            let target = &*tile.target;
            if tile.fetches_results {
                target.prefetch(tile.corner, ROWS, VECTORS * S::LANES);
            }
            let mut sums = [[S::splat(0.0); VECTORS]; ROWS];
            for segment in &*tile.segments {
                for step in segment.start..segment.start + segment.len {
                    let mut right = [S::splat(0.0); VECTORS];
                    for (vector, right) in right.iter_mut().enumerate() {
                        *right = S::load(weights.add(vector * S::LANES));
                    }
                    prefetch(ahead);
                    (weights, ahead) = (weights.add(VECTORS * S::LANES), ahead.wrapping_add(tile.ahead_step));
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        let left = S::splat(row.add(step).read_unaligned());
                        for (sum, right) in sums.iter_mut().zip(right) {
                            *sum =
                                if PAIRS { left.dot_pairs(right).add_words(*sum) } else { left.mul_add(right, *sum) };
                        }
                    }
                }
            }
            if tile.continues {
                tile.corner.combine(
                    &mut sums,
                    target.plane,
                    #[inline(always)]
                    |new, old| if PAIRS { new.add_words(old) } else { new + old },
                );
            }
            if tile.finishes && !PAIRS {
                target.store(sums, tile.corner)
            } else {
                tile.corner.store(&sums, target.plane)
            }
        }
    }
}
