//! Reduction groups: the threads of a workgroup that share one row.
//!
//! They reduce through a tree in shared memory, so nothing depends on the size of a subgroup, or else by subgroups first.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use crate::scalar::fold;
use crate::shader::{THREADS, workgroup};

/// This many rows leave a GPU idle anyway. Each gets a whole workgroup, so rows that grow need no new pipeline.
const FEW_ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ReductionGroup {
    /// A power of two. A size above [`THREADS`] must be that of the whole workgroup.
    pub(crate) size: usize,
    /// Whether neighbouring threads belong to different groups, as suits rows that lie side by side in memory.
    pub(crate) interleaved: bool,
    /// For a whole workgroup of a kernel with full subgroups, their size.
    pub(crate) subgroup: Option<usize>,
}

/// The operators of [`group_reduce`] on `f32`.
pub(super) const SUM: (BinaryOp, DType) = (BinaryOp::Add, DType::F32);
pub(super) const MAX: (BinaryOp, DType) = (BinaryOp::Max, DType::F32);

pub(super) const WHOLE_WORKGROUP: ReductionGroup = ReductionGroup { size: THREADS, interleaved: false, subgroup: None };

impl ReductionGroup {
    /// The group for contiguous rows of `len` items: one of a few sizes, so that few pipelines are needed.
    pub(crate) fn along(rows: usize, len: usize) -> Self {
        let size = match len {
            _ if rows <= FEW_ROWS => THREADS,
            0..=4 => 1,
            5..=16 => 8,
            17..=64 => 32,
            _ => THREADS,
        };
        Self { size, interleaved: false, subgroup: None }
    }

    /// The groups in one workgroup.
    pub(crate) fn count(self) -> usize {
        THREADS / self.size
    }

    /// The distance between neighbouring threads of a group.
    pub(crate) fn spacing(self) -> usize {
        if self.interleaved { self.count() } else { 1 }
    }
}

/// The number of this thread's group in the dispatch.
#[cube]
pub(super) fn group_index(#[comptime] group: ReductionGroup) -> usize {
    let count = comptime![group.count()];
    let local = if comptime![group.interleaved] { UNIT_POS as usize % count } else { UNIT_POS as usize / group.size };
    workgroup() * count + local
}

/// The number of this thread in its group.
#[cube]
pub(super) fn group_lane(#[comptime] group: ReductionGroup) -> usize {
    UNIT_POS as usize / comptime![group.spacing()] % group.size
}

/// An all-reduce within each group, always in the same order. The whole workgroup must call it.
#[cube]
pub(super) fn group_reduce<T: Numeric>(
    value: T,
    #[comptime] group: ReductionGroup,
    #[comptime] op: (BinaryOp, DType),
) -> T {
    if comptime![group.subgroup.is_some()] {
        reduce_by_subgroups::<T>(value, comptime![group.size], comptime![group.subgroup.unwrap()], op)
    } else {
        reduce_by_tree::<T>(value, group, op)
    }
}

#[cube]
fn reduce_by_subgroups<T: Numeric>(
    value: T,
    #[comptime] threads: usize,
    #[comptime] subgroup: usize,
    #[comptime] op: (BinaryOp, DType),
) -> T {
    let (op, dtype) = comptime![op];
    let mut total = value;
    #[unroll]
    for bit in 0..comptime![subgroup.ilog2()] {
        total = fold::<T>(total, plane_shuffle_xor(total, comptime![1u32 << bit]), op, dtype);
    }
    let mut shared = Shared::<[T]>::new_slice(comptime![threads / subgroup]);
    if UNIT_POS_PLANE == 0 {
        shared[PLANE_POS as usize] = total;
    }
    sync_cube();
    total = shared[0];
    #[unroll]
    for i in 1..comptime![threads / subgroup] {
        total = fold::<T>(total, shared[i], op, dtype);
    }
    total
}

#[cube]
fn reduce_by_tree<T: Numeric>(value: T, #[comptime] group: ReductionGroup, #[comptime] op: (BinaryOp, DType)) -> T {
    let (op, dtype) = comptime![op];
    let mut total = value;
    // A tree of radix eight takes three barriers for 128 threads, where pairs would take seven.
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
