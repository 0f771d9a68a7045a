//! Reductions, argmin and argmax, and scans along rows, for every type. Compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/sum_rows.comp`.
//!
//! Element `i` of row `r` is element number `r · len + i` of the input. A [reduction group](super::reduction_group)
//! strides over a row, so accesses coalesce, and then reduces in shared memory. Long rows take two stages.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use super::Item;
use super::reduction_group::{ReductionGroup, group_index, group_lane, group_reduce};
use crate::access::{Constant, Divisor, Fused, register_type};
use crate::scalar::{Order, fold, precedes};
use crate::shader::{Kernel, THREADS, argument, opaque_one};

/// The elements whose loads a thread has in flight together.
const LOADS_IN_FLIGHT: usize = 8;

argument! {
    /// A reduction group reduces one of the `splits` parts of a row. The output is `[rows, splits]`.
    struct Reduce {
        input: Fused,
        rows: Divisor,
        len: usize,
        splits: usize,
        /// The length of a part.
        split_len: usize,
        identity: Constant,
        /// What the result is divided by.
        count: ComptimeOption<Constant>,
        output: Fused,
    }
    comptime {
        op: BinaryOp,
        dtype: DType,
        group: ReductionGroup,
    }
}

impl Kernel for Reduce {
    const NAME: &'static str = "reduce";
    const ROLLED: bool = true;

    fn expand(scope: &Scope, this: &ReduceExpand) {
        scope.register_type::<Item>(register_type(this.dtype));
        reduce::expand::<Item>(scope, this, this.group, (this.op, this.dtype));
    }
}

#[cube]
fn reduce<T: Numeric>(this: &Reduce, #[comptime] group: ReductionGroup, #[comptime] how: (BinaryOp, DType)) {
    let (op, dtype) = comptime![how];
    let (split, row) = this.rows.divide(group_index(group));
    let end = select(split < this.splits, min((split + 1) * this.split_len, this.len), 0usize);
    let identity = this.identity.get::<T>();
    let mut total = identity;
    let mut at = split * this.split_len + group_lane(group);
    while at < end {
        let mut values = Array::<T>::new(LOADS_IN_FLIGHT);
        #[unroll]
        for i in 0..LOADS_IN_FLIGHT {
            let next = at + comptime![i * group.size];
            values[i] = select(next < end, this.input.read::<T>(row * this.len + min(next, end - 1)), identity);
        }
        for _ in 0..opaque_one() {
            #[unroll]
            for i in 0..LOADS_IN_FLIGHT {
                total = fold::<T>(total, values[i], op, dtype);
            }
        }
        at += comptime![LOADS_IN_FLIGHT * group.size];
    }
    total = group_reduce::<T>(total, group, how);
    #[comptime]
    if let ComptimeOption::Some(count) = &this.count {
        total = fold::<T>(total, count.get::<T>(), comptime![BinaryOp::Div], dtype);
    }
    if (split < this.splits) && (group_lane(group) == 0) {
        this.output.write::<T>(row * this.splits + split, total);
    }
}

argument! {
    /// Argmin or argmax: the index of the element that comes first in an order, and the lowest index among equals. A
    /// reduction group searches one of the `splits` parts of a row, and the output is `[rows, splits]`.
    struct ArgReduce {
        input: Fused,
        rows: usize,
        len: usize,
        /// In the second stage, the indices that the first stage found. Only those elements are searched.
        candidates: ComptimeOption<Fused>,
        /// The elements or candidates of a row, and of a part. No part is empty.
        count: usize,
        split_len: usize,
        splits: Divisor,
        output: Fused,
    }
    comptime {
        order: Order,
        group: ReductionGroup,
    }
}

impl Kernel for ArgReduce {
    const NAME: &'static str = "arg_reduce";

    fn expand(scope: &Scope, this: &ArgReduceExpand) {
        scope.register_type::<Item>(register_type(this.order.dtype));
        arg_reduce::expand::<Item>(scope, this, this.group, this.order);
    }
}

/// The index in `row` of the searched element number `at`.
#[cube]
fn candidate(this: &ArgReduce, row: usize, at: usize) -> usize {
    #[comptime]
    match &this.candidates {
        ComptimeOption::Some(candidates) => usize::cast_from(candidates.read::<i64>(row * this.count + at)),
        ComptimeOption::None => at,
    }
}

#[cube]
fn arg_reduce<T: Float>(this: &ArgReduce, #[comptime] group: ReductionGroup, #[comptime] order: Order) {
    let (row, split) = this.splits.divide(group_index(group));
    let start = split * this.split_len;
    let end = select(row < this.rows, min((split + 1) * this.split_len, this.count), 0usize);
    let mut best = T::from_int(0);
    let mut index = 0usize;
    if start < end {
        index = candidate(this, row, start);
        best = this.input.read::<T>(row * this.len + index);
    }
    for at in range_stepped(start + group_lane(group), end, group.size) {
        let element = candidate(this, row, at);
        let value = this.input.read::<T>(row * this.len + element);
        if precedes::<T>(value, best, order) {
            best = value;
            index = element;
        }
    }

    let tid = UNIT_POS as usize;
    let mut values = Shared::<[T]>::new_slice(THREADS);
    let mut indices = Shared::<[u32]>::new_slice(THREADS);
    #[unroll]
    for round in 0..comptime![group.size.ilog2() as usize] {
        values[tid] = best;
        indices[tid] = index as u32;
        sync_cube();
        let other = tid ^ comptime![group.spacing() << round];
        let value = values[other];
        let at = indices[other] as usize;
        if precedes::<T>(value, best, order) || (!precedes::<T>(best, value, order) && (at < index)) {
            best = value;
            index = at;
        }
        sync_cube();
    }
    if (row < this.rows) && (group_lane(group) == 0) {
        this.output.write::<i64>(group_index(group), i64::cast_from(index));
    }
}

argument! {
    /// An inclusive scan (prefix sum) of each row, by the Hillis–Steele method. A reduction group takes one element for
    /// each of its threads at a time, and carries the total on through one of the `splits` parts of a row.
    struct Scan {
        input: Fused,
        rows: usize,
        len: usize,
        splits: Divisor,
        split_len: usize,
        /// For several parts, the scan of their totals: `[rows, splits]`.
        totals: ComptimeOption<Fused>,
        identity: Constant,
        output: Fused,
    }
    comptime {
        op: BinaryOp,
        dtype: DType,
        /// Not interleaved.
        group: ReductionGroup,
    }
}

impl Kernel for Scan {
    const NAME: &'static str = "scan";

    fn expand(scope: &Scope, this: &ScanExpand) {
        scope.register_type::<Item>(register_type(this.dtype));
        scan::expand::<Item>(scope, this, this.group, this.op, this.dtype);
    }
}

#[cube]
fn scan<T: Numeric>(
    this: &Scan,
    #[comptime] group: ReductionGroup,
    #[comptime] op: BinaryOp,
    #[comptime] dtype: DType,
) {
    let (row, split) = this.splits.divide(group_index(group));
    let end = min((split + 1) * this.split_len, this.len);
    let tid = UNIT_POS as usize;
    let lane = group_lane(group);
    let identity = this.identity.get::<T>();
    let mut shared = Shared::<[T]>::new_slice(THREADS);
    let mut carried = identity;
    #[comptime]
    if let ComptimeOption::Some(totals) = &this.totals {
        let follows = (row < this.rows) && (split > 0);
        carried = select(follows, totals.read::<T>(select(follows, group_index(group) - 1, 0usize)), identity);
    }
    for iteration in 0..this.split_len.div_ceil(group.size) {
        let at = split * this.split_len + iteration * group.size + lane;
        let is_valid = (row < this.rows) && (at < end);
        let mut total = identity;
        if is_valid {
            total = this.input.read::<T>(row * this.len + at);
        }
        #[unroll]
        for round in 0..comptime![group.size.ilog2() as usize] {
            let distance = comptime![1usize << round];
            shared[tid] = total;
            sync_cube();
            if lane >= distance {
                total = fold::<T>(shared[tid - distance], total, op, dtype);
            }
            sync_cube();
        }
        total = fold::<T>(carried, total, op, dtype);
        if is_valid {
            this.output.write::<T>(row * this.len + at, total);
        }
        shared[tid] = total;
        sync_cube();
        carried = shared[tid - lane + comptime![group.size - 1]];
        sync_cube();
    }
}
