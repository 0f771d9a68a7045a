//! The threads of a workgroup that share one row.
//!
//! They meet in shared memory, so nothing depends on the size of a subgroup.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use crate::scalar::fold;
use crate::shader::{THREADS, workgroup};

/// So few rows leave a GPU idle anyway. Each gets a whole workgroup, and rows that grow then need no new pipeline.
const FEW_ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ReductionGroup {
    /// A power of two. One above [`THREADS`] is a whole workgroup.
    pub(crate) size: usize,
    /// Whether neighbouring threads belong to different teams, as suits rows that lie side by side in memory.
    pub(crate) interleaved: bool,
}

impl ReductionGroup {
    /// The team for contiguous rows of `len` items: one of a few sizes, so that few pipelines are needed.
    pub(crate) fn along(rows: usize, len: usize) -> Self {
        let size = match len {
            _ if rows <= FEW_ROWS => THREADS,
            0..=4 => 1,
            5..=16 => 8,
            17..=64 => 32,
            _ => THREADS,
        };
        Self { size, interleaved: false }
    }

    /// The teams of one workgroup.
    pub(crate) fn count(self) -> usize {
        THREADS / self.size
    }

    /// From one member's thread to the next one's.
    pub(crate) fn spacing(self) -> usize {
        if self.interleaved { self.count() } else { 1 }
    }
}

/// The number of this thread's team in the dispatch.
#[cube]
pub(super) fn group_index(#[comptime] group: ReductionGroup) -> usize {
    let count = comptime![group.count()];
    let local = if comptime![group.interleaved] { UNIT_POS as usize % count } else { UNIT_POS as usize / group.size };
    workgroup() * count + local
}

/// The number of this thread in its team.
#[cube]
pub(super) fn group_lane(#[comptime] group: ReductionGroup) -> usize {
    UNIT_POS as usize / comptime![group.spacing()] % group.size
}

/// Gives every member the fold of all their values, always in the same order. The whole workgroup must call it.
#[cube]
pub(super) fn group_reduce<T: Numeric>(
    value: T,
    #[comptime] group: ReductionGroup,
    #[comptime] op: (BinaryOp, DType),
) -> T {
    let (op, dtype) = comptime![op];
    let mut total = value;
    // Folding up to eight values at a time takes three barriers for 128 threads, where pairs would take seven.
    #[unroll]
    for round in 0..comptime![group.size.ilog2().div_ceil(3) as usize] {
        let radix = comptime![(group.size >> (3 * round)).min(8)];
        let step = comptime![group.spacing() << (3 * round)];
        let mut shared = Shared::<[T]>::new_slice(comptime![group.size.max(THREADS)]);
        shared[UNIT_POS as usize] = total;
        sync_cube();
        let first = UNIT_POS as usize - UNIT_POS as usize / step % radix * step;
        total = shared[first];
        #[unroll]
        for i in 1..radix {
            total = fold::<T>(total, shared[first + comptime![i * step]], op, dtype);
        }
    }
    total
}
