//! The product of a few rows with packed weights, which takes as long as reading those does.
//!
//! A core draws a third more from memory along several streams than along one, so this reads panels that lie far
//! apart side by side. Prefetching by hand only slows it.

use super::words::{Arithmetic, KernelTable, entry};
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::simd::{KernelFn, Simd, SimdKernel};

/// The most rows for which the sums of two streams fit the registers.
pub(super) const MAX_ROWS: usize = 3;

/// Some rows times `panels` full panels.
pub(super) struct GemvArgs {
    pub(super) rows: *const *const f32,
    pub(super) weights: *const u8,
    pub(super) k: usize,
    pub(super) panels: usize,
    pub(super) target: *const OutputBlock,
}

/// By the number of rows, from 1.
pub(super) type GemvKernels = [KernelFn<GemvArgs>; MAX_ROWS];

impl KernelTable for GemvKernels {
    fn of<S: Simd, P: Arithmetic>() -> Self {
        macro_rules! entries {
            ($vectors:literal) => {
                [
                    entry::<S, P, Gemv<P, 1, 4, $vectors>>(),
                    entry::<S, P, Gemv<P, 2, 2, $vectors>>(),
                    entry::<S, P, Gemv<P, 3, 2, $vectors>>(),
                ]
            };
        }
        if const { S::REGISTERS >= 32 } { entries!(4) } else { entries!(2) }
    }
}

struct Gemv<P, const ROWS: usize, const STREAMS: usize, const VECTORS: usize>(P);

impl<P: Arithmetic, const ROWS: usize, const STREAMS: usize, const VECTORS: usize> SimdKernel
    for Gemv<P, ROWS, STREAMS, VECTORS>
{
    type Args = GemvArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(&GemvArgs { rows, weights, k, panels, target }: &GemvArgs) {
        let width = VECTORS * S::LANES;
        let rounds = panels.div_ceil(STREAMS);
        // SAFETY: the caller's rows hold the depth, and its target the results of all panels.
        unsafe {
            let rows = rows.cast::<[*const f32; ROWS]>().read();
            for round in 0..rounds {
                // A stream that has run out of panels reads along with the first.
                let mut starts = [weights.add(round * k * width * P::BYTES); STREAMS];
                for (stream, start) in starts.iter_mut().enumerate() {
                    if stream * rounds + round < panels {
                        *start = start.add(stream * rounds * k * width * P::BYTES);
                    }
                }
                let mut sums = [[[S::splat(0.0); VECTORS]; ROWS]; STREAMS];
                for step in 0..k {
                    for (sums, start) in sums.iter_mut().zip(starts) {
                        for vector in 0..VECTORS {
                            let right = P::load::<S>(start.add((step * width + vector * S::LANES) * P::BYTES));
                            for (sums, row) in sums.iter_mut().zip(rows) {
                                sums[vector] = P::add(sums[vector], S::splat(row.add(step).read_unaligned()), right);
                            }
                        }
                    }
                }
                for (stream, tile) in std::hint::black_box(sums).into_iter().enumerate() {
                    let panel = stream * rounds + round;
                    let origin = TileOrigin { row: 0, column: panel * width, last_lanes: S::LANES };
                    match panel < panels {
                        true if P::IS_INTEGER => origin.store(&tile, (*target).plane),
                        true => (*target).store(tile, origin),
                        false => {}
                    }
                }
            }
        }
    }
}
