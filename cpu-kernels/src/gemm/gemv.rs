//! GEMV on packed weights: up to three rows of A, as in decoding. It is bound by the bandwidth of reading B.
//!
//! Results accumulate in registers as a sum of scaled rows of B, the `axpyf` form in `docs/KernelsHowTo.md` of
//! flame/blis. A core draws a third more from memory along several streams than along one, so the kernel reads panels
//! that lie far apart side by side. Software prefetching only slows it.

use super::types::{Arithmetic, KernelTable, entry};
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::simd::{KernelFn, Simd, SimdKernel};

/// The most rows for which the accumulators of two streams fit the registers.
pub(super) const MAX_ROWS: usize = 3;

/// Some rows times `panels` full panels.
pub(super) struct GemvArgs {
    pub(super) rows: *const *const f32,
    pub(super) weights: *const u8,
    pub(super) k: usize,
    pub(super) panels: usize,
    pub(super) target: *const OutputBlock,
}

/// The kernels for 1, 2 and 3 rows.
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
        // SAFETY: the caller's rows hold K words each, and its target holds the results of all panels.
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
                    if panel < panels {
                        if P::IS_INTEGER { origin.store(&tile, (*target).plane) } else { (*target).store(tile, origin) }
                    }
                }
            }
        }
    }
}
