//! The GEMM microkernel, in the sense of `docs/KernelsHowTo.md` in flame/blis: an MR × NR tile of results that stays in
//! registers over a whole K block.
//!
//! Each step along K loads one row of B's panel, broadcasts one element of each row of A, and multiplies every pair.
//! With 32 registers a tile is 6 rows by 4 vectors, or 8 rows where the panel is narrower; with 16 it is 6 by 2.
//! That fills three quarters of the registers, and needs fewer than one load for two multiply-adds. In WebAssembly
//! it is 4 by 2, which leaves the engine's compiler the registers that it needs.
//!
//! An integer GEMM has the same loop, on [words](super::types) that hold neighbours along K.

use super::types::{Arithmetic, KernelTable, entry};
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::simd::{KernelFn, Simd, SimdKernel, prefetch};

/// A run of contiguous words in each row of A, relative to the row's start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

/// One call of a microkernel: tiles of one height, one below the other.
pub(super) struct MicrokernelArgs {
    /// The start of each row of A in the target's block.
    pub(super) rows: *const *const f32,
    pub(super) tiles: usize,
    pub(super) segments: *const [Segment],
    /// The K block of the panel.
    pub(super) weights: *const f32,
    /// What to prefetch, and how many floats further on in each iteration of the loop.
    pub(super) ahead: *const f32,
    pub(super) ahead_step: usize,
    pub(super) target: *const OutputBlock,
    /// The origin of the first tile.
    pub(super) origin: TileOrigin,
    /// Whether the target holds the sums of earlier K blocks.
    pub(super) continues: bool,
    /// Whether this is the last K block, so that the post-ops apply.
    pub(super) finishes: bool,
}

/// The microkernels of one instruction set and element type.
#[derive(Clone, Copy)]
pub(super) struct Microkernels {
    pub(super) lanes: usize,
    pub(super) unroll: usize,
    /// By the number of vectors, then of rows, both from 1.
    entries: &'static [&'static [KernelFn<MicrokernelArgs>]],
}

impl KernelTable for Microkernels {
    fn of<S: Simd, P: Arithmetic>() -> Self {
        macro_rules! table {
            ($($vectors:literal: $($rows:literal)*;)*) => {
                const { &[$(&[$(entry::<S, P, Microkernel<P, $rows, $vectors>>()),*] as &[_]),*] }
            };
        }
        let entries: &[&[KernelFn<MicrokernelArgs>]] = if const { P::HAS_OWN_LOOP } {
            // Such a loop also keeps rearranged operands in registers.
            table! { 1: 1 2 3 4 5 6 7 8; 2: 1 2 3 4 5 6 7 8; 3: 1 2 3 4 5 6; 4: 1 2 3 4; }
        } else if const { S::REGISTERS >= 32 } {
            table! { 1: 1 2 3 4 5 6 7 8; 2: 1 2 3 4 5 6 7 8; 3: 1 2 3 4 5 6 7 8; 4: 1 2 3 4 5 6; }
        } else if const { S::REGISTERS >= 16 } {
            table! { 1: 1 2 3 4 5 6 7 8; 2: 1 2 3 4 5 6; }
        } else {
            table! { 1: 1 2 3 4 5 6; 2: 1 2 3 4; }
        };
        Self { lanes: S::LANES, unroll: unroll::<S, P>(), entries }
    }
}

impl Microkernels {
    /// The columns of the widest tile.
    pub(super) fn width(self) -> usize {
        self.entries.len() * self.lanes
    }

    /// The most rows in a tile of this many vectors.
    pub(super) fn height(self, vectors: usize) -> usize {
        self.entries[vectors - 1].len()
    }

    pub(super) fn entry(self, rows: usize, vectors: usize) -> KernelFn<MicrokernelArgs> {
        self.entries[vectors - 1][rows - 1]
    }
}

struct Microkernel<P, const ROWS: usize, const VECTORS: usize>(P);

impl<P: Arithmetic, const ROWS: usize, const VECTORS: usize> SimdKernel for Microkernel<P, ROWS, VECTORS> {
    type Args = MicrokernelArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &MicrokernelArgs) {
        let mut origin = args.origin;
        let mut ahead = args.ahead;
        // SAFETY: as for the tiles below.
        let initial_sums = unsafe { P::initial_sums::<S, VECTORS>(&*args.segments, args.weights) };
        for _ in 0..args.tiles {
            // SAFETY: `Gemm::run_k_block` passes rows that hold the segments, a K block that is `VECTORS` wide and has
            // a row for each of their words, and a target that holds the tiles.
            unsafe {
                let rows = args.rows.add(origin.row).cast::<[*const f32; ROWS]>().read();
                let mut weights = args.weights;
                let target = &*args.target;
                if args.finishes {
                    target.prefetch(origin, ROWS, VECTORS * S::LANES);
                }
                let mut sums = [initial_sums; ROWS];
                if const { P::HAS_OWN_LOOP } {
                    P::sum_tile(&mut sums, rows, &*args.segments, weights);
                } else {
                    for segment in &*args.segments {
                        let mut step = segment.start;
                        let end = segment.start + segment.len;
                        while step + unroll::<S, P>() <= end {
                            prefetch(ahead);
                            ahead = ahead.wrapping_add(args.ahead_step);
                            for _ in 0..unroll::<S, P>() {
                                Self::add(&mut sums, rows, step, weights);
                                step += 1;
                                weights = weights.add(VECTORS * S::LANES);
                            }
                        }
                        if unroll::<S, P>() > 1 && step < end {
                            Self::add(&mut sums, rows, step, weights);
                            weights = weights.add(VECTORS * S::LANES);
                        }
                    }
                }
                if args.continues {
                    origin.combine(
                        &mut sums,
                        target.plane,
                        #[inline(always)]
                        |new, old| if P::IS_INTEGER { new.add_i32(old) } else { new + old },
                    );
                }
                if args.finishes && !P::IS_INTEGER {
                    target.store(sums, origin)
                } else {
                    origin.store(&sums, target.plane)
                }
            }
            origin.row += ROWS;
        }
    }
}

impl<P: Arithmetic, const ROWS: usize, const VECTORS: usize> Microkernel<P, ROWS, VECTORS> {
    /// One step along K: a rank-1 update of the tile.
    #[inline(always)]
    unsafe fn add<S: Simd>(
        sums: &mut [[S; VECTORS]; ROWS],
        rows: [*const f32; ROWS],
        step: usize,
        weights: *const f32,
    ) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let mut right = [S::splat(0.0); VECTORS];
            for (vector, right) in right.iter_mut().enumerate() {
                *right = S::load(weights.add(vector * S::LANES));
            }
            for (sums, row) in sums.iter_mut().zip(rows) {
                let left = S::splat(row.add(step).read_unaligned());
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = P::add(*sum, left, right);
                }
            }
        }
    }
}

/// The steps along K in one iteration. Those of a small `f32` tile are so short that the loop's overhead shows.
/// A WebAssembly engine would move the loads of both steps to the front, and run out of registers.
const fn unroll<S: Simd, P: Arithmetic>() -> usize {
    if S::REGISTERS == 16 && !P::IS_INTEGER { 2 } else { 1 }
}
