//! The product of one row with a matrix, where the time goes into reading the matrix.
//!
//! A workgroup takes a strip of columns. Its threads deal out the depth, and have many loads in flight each.
//! While those are under way, they work out the row together. Narrow strips spread even a small matrix over all cores
//! without a second dispatch.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::product::{Block, Quad, Work, has_item, read};
use super::rows::{InlineNorm, Statistics, normed, register_norm, statistics};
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

    /// The depth that it reads at once.
    pub(crate) const fn step(self) -> usize {
        self.slices * self.burst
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
    let mut factors = Shared::<[f32]>::new_slice(comptime![strip.step()]);
    let mut parts = Shared::<[Quad]>::new_slice(comptime![strip.threads()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(1, 4 * strip.across)]);
        let slice = UNIT_POS as usize / strip.across;
        let column = block.column + UNIT_POS as usize % strip.across * 4;
        let origin = block.right + min(column, this.columns - 1);
        let mut row = Statistics::neutral();
        let mut sums = Quad::from_int(0);
        for start in range_stepped(block.start, block.end, comptime![strip.step()]) {
            let mut weights = Sequence::<Quad>::new();
            #[unroll]
            for i in 0..strip.burst {
                let depth = min(start + slice + comptime![i * strip.slices], block.end - 1);
                weights.push(this.right.memory.ask::<Quad>(origin + depth * this.right.depth_stride));
            }
            if start == block.start {
                row.set(statistics(norm, block.left, comptime![Team { size: strip.threads(), interleaved: false }]));
            } else {
                sync_cube();
            }
            share_row(this, &block, norm, &row, start, &mut factors, strip);
            sync_cube();
            #[unroll]
            for i in 0..strip.burst {
                let depth = slice + comptime![i * strip.slices];
                let more = fma(Quad::cast_from(factors[depth]), this.right.memory.take::<Quad>(weights[i]), sums);
                sums = select(start + depth < block.end, more, sums);
            }
        }
        let total = add_slices(&mut parts, sums, strip);
        if slice == 0 {
            this.write(&block, 0usize, column, total);
        }
    }
}

/// Puts the step of the row from `start` on into `factors`.
#[cube]
fn share_row(
    this: &Work,
    block: &Block,
    norm: &ComptimeOption<InlineNorm>,
    row: &Statistics,
    start: usize,
    factors: &mut Shared<[f32]>,
    #[comptime] strip: Strip,
) {
    let (step, threads) = comptime![(strip.step(), strip.threads())];
    let mut values = Sequence::<Vector<f32, Const<1>>>::new();
    #[unroll]
    for i in 0..comptime![step.div_ceil(threads)] {
        let depth = min(start + UNIT_POS as usize + comptime![i * threads], block.end - 1);
        let position = block.left + depth * this.left.depth_stride;
        let value = read::<Vector<f32, Const<1>>>(&this.left.memory, &this.prologue, position);
        values.push(normed::<Const<1>>(norm, row, position, value));
    }
    #[unroll]
    for i in 0..values.len() {
        if has_item(i, step, threads) {
            factors[UNIT_POS as usize + comptime![i * threads]] = f32::cast_from(values[i]);
        }
    }
}

/// Gives the totals to the threads of the first slice.
#[cube]
fn add_slices(parts: &mut Shared<[Quad]>, own: Quad, #[comptime] strip: Strip) -> Quad {
    let mut sums = own;
    let unit = UNIT_POS as usize;
    parts[unit] = sums;
    sync_cube();
    if comptime![strip.slices > RADIX] {
        if unit < comptime![RADIX * strip.across] {
            #[unroll]
            for i in 1..comptime![strip.slices / RADIX] {
                sums += parts[unit + comptime![i * RADIX * strip.across]];
            }
            parts[unit] = sums;
        }
        sync_cube();
    }
    if unit < strip.across {
        #[unroll]
        for i in 1..RADIX {
            sums += parts[unit + comptime![i * strip.across]];
        }
    }
    sums
}
