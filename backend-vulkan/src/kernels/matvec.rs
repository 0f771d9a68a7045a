//! The product of one row with a matrix, where the time goes into reading the matrix.
//!
//! A workgroup takes a strip of columns. Its threads deal out the depth, have many loads in flight each, and meet only
//! once, to add up. Narrow strips spread even a small matrix over all cores without a second dispatch.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::product::{Quad, Work, read};
use super::rows::{InlineNorm, normed, register_norm, statistics};
use super::team::Team;
use crate::access::register_type;
use crate::shader::{Kernel, argument, workgroup};

/// The partial sums that one thread adds in the last round.
const RADIX: usize = 8;

/// The share of the matrix that one workgroup reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Strip {
    /// Threads along the columns, each of which has four.
    pub(crate) across: usize,
    /// Threads along the depth: a multiple of [`RADIX`].
    pub(crate) slices: usize,
    /// The loads that a thread has in flight.
    pub(crate) burst: usize,
}

pub(crate) const STRIPS: &[Strip] = &[
    Strip { across: 2, slices: 128, burst: 6 },
    Strip { across: 2, slices: 128, burst: 12 },
    Strip { across: 4, slices: 128, burst: 6 },
    Strip { across: 4, slices: 128, burst: 12 },
    Strip { across: 4, slices: 64, burst: 12 },
    Strip { across: 8, slices: 64, burst: 12 },
    Strip { across: 8, slices: 32, burst: 12 },
    Strip { across: 16, slices: 8, burst: 12 },
];

impl Strip {
    pub(crate) const fn threads(self) -> usize {
        self.across * self.slices
    }
}

argument! {
    /// The left operand has scalar memory and no patches, and the right one has vector memory.
    struct Matvec {
        work: Work,
        norm: ComptimeOption<InlineNorm>,
    }
    comptime {
        strip: Strip,
    }
}

impl Kernel for Matvec {
    const NAME: &'static str = "matvec";

    fn threads(&self) -> usize {
        self.strip.threads()
    }

    fn expand(scope: &Scope, this: &MatvecExpand) {
        scope.register_type::<Item>(register_type(DType::F32));
        register_norm(scope, &this.norm);
        matvec::expand(scope, &this.work, &this.norm, this.strip);
    }
}

#[cube]
fn matvec(this: &Work, norm: &ComptimeOption<InlineNorm>, #[comptime] strip: Strip) {
    let mut shared = Shared::<[Quad]>::new_slice(comptime![strip.threads()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(1, 4 * strip.across)]);
        let unit = UNIT_POS as usize;
        let (slice, column) = (unit / strip.across, block.column + unit % strip.across * 4);
        let origin = block.right + min(column, this.columns - 1);
        let row = statistics(norm, block.left, comptime![Team { size: strip.threads(), interleaved: false }]);
        let mut sums = Quad::from_int(0);
        for first in range_stepped(block.start + slice, block.end, comptime![strip.slices * strip.burst]) {
            #[unroll]
            for i in 0..strip.burst {
                let wanted = first + comptime![i * strip.slices];
                let depth = min(wanted, block.end - 1);
                let position = block.left + depth * this.left.depth_stride;
                let value = read::<Vector<f32, Const<1>>>(&this.left.memory, &this.prologue, position);
                let factor = normed::<Const<1>>(norm, &row, position, value);
                let weights = this.right.memory.read::<Quad>(origin + depth * this.right.depth_stride);
                sums = select(wanted < block.end, fma(Quad::cast_from(factor), weights, sums), sums);
            }
        }
        shared[unit] = sums;
        sync_cube();
        if comptime![strip.slices > RADIX] {
            if slice < RADIX {
                #[unroll]
                for i in 1..comptime![strip.slices / RADIX] {
                    sums += shared[unit + comptime![i * RADIX * strip.across]];
                }
                shared[unit] = sums;
            }
            sync_cube();
        }
        if slice == 0 {
            #[unroll]
            for i in 1..RADIX {
                sums += shared[unit + comptime![i * strip.across]];
            }
            this.write(&block, 0usize, column, sums);
        }
    }
}
