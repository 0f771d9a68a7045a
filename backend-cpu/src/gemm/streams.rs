//! The product of a few rows with packed weights, which takes as long as reading those does.
//!
//! A core draws a third more from memory along several streams than along one, so this reads panels that lie far
//! apart side by side. Prefetching by hand only slows it.

use super::words::{ForProduct, Product, entry};
use crate::epilogue::{Corner, Target};
use crate::simd::{Entry, Routine, Simd};

/// The most rows for which the sums of two streams fit the registers.
pub(super) const MOST_ROWS: usize = 3;

/// Some rows times `panels` full panels.
pub(super) struct Streams {
    pub(super) rows: *const *const f32,
    pub(super) weights: *const u8,
    pub(super) depth: usize,
    pub(super) panels: usize,
    pub(super) target: *const Target,
}

/// By the number of rows, from 1.
pub(super) type Entries = [Entry<Streams>; MOST_ROWS];

impl ForProduct for Entries {
    fn of<S: Simd, P: Product>() -> Self {
        macro_rules! entries {
            ($vectors:literal) => {
                [
                    entry::<S, P, Shape<P, 1, 4, $vectors>>(),
                    entry::<S, P, Shape<P, 2, 2, $vectors>>(),
                    entry::<S, P, Shape<P, 3, 2, $vectors>>(),
                ]
            };
        }
        if const { S::REGISTERS >= 32 } { entries!(4) } else { entries!(2) }
    }
}

struct Shape<P, const ROWS: usize, const STREAMS: usize, const VECTORS: usize>(P);

impl<P: Product, const ROWS: usize, const STREAMS: usize, const VECTORS: usize> Routine
    for Shape<P, ROWS, STREAMS, VECTORS>
{
    type Args = Streams;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Streams { rows, weights, depth, panels, target }: &Streams) {
        let width = VECTORS * S::LANES;
        let rounds = panels.div_ceil(STREAMS);
        // SAFETY: the caller's rows hold the depth, and its target the results of all panels.
        unsafe {
            let rows = rows.cast::<[*const f32; ROWS]>().read();
            for round in 0..rounds {
                // A stream that has run out of panels reads along with the first.
                let mut starts = [weights.add(round * depth * width * P::BYTES); STREAMS];
                for (stream, start) in starts.iter_mut().enumerate() {
                    if stream * rounds + round < panels {
                        *start = start.add(stream * rounds * depth * width * P::BYTES);
                    }
                }
                let mut sums = [[[S::splat(0.0); VECTORS]; ROWS]; STREAMS];
                for step in 0..depth {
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
                    let corner = Corner { row: 0, column: panel * width, last_lanes: S::LANES };
                    match panel < panels {
                        true if P::IS_INTEGER => corner.store(&tile, (*target).plane),
                        true => (*target).store(tile, corner),
                        false => {}
                    }
                }
            }
        }
    }
}
