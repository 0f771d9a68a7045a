//! Folds along rows, for every type. Element `i` of row `r` is element number `r · len + i` of the input.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use super::Item;
use super::team::{Team, member, team_fold, team_number};
use crate::access::{Constant, Divisor, Fused, register_type};
use crate::scalar::{Order, fold, precedes};
use crate::shader::{Kernel, THREADS, argument};

/// The elements whose loads a thread has in flight together.
const BURST: usize = 4;

argument! {
    /// A team folds one of the `splits` parts of a row. The output is `[rows, splits]`.
    struct Reduce {
        input: Fused,
        rows: Divisor,
        len: usize,
        splits: usize,
        /// The length of a part.
        share: usize,
        identity: Constant,
        /// What the result is divided by.
        count: ComptimeOption<Constant>,
        output: Fused,
    }
    comptime {
        op: BinaryOp,
        dtype: DType,
        team: Team,
    }
}

impl Kernel for Reduce {
    const NAME: &'static str = "reduce";

    fn expand(scope: &Scope, this: &ReduceExpand) {
        scope.register_type::<Item>(register_type(this.dtype));
        reduce::expand::<Item>(scope, this, this.team, (this.op, this.dtype));
    }
}

#[cube]
fn reduce<T: Numeric>(this: &Reduce, #[comptime] team: Team, #[comptime] how: (BinaryOp, DType)) {
    let (op, dtype) = comptime![how];
    let (split, row) = this.rows.divide(team_number(team));
    let end = select(split < this.splits, min((split + 1) * this.share, this.len), 0usize);
    let identity = this.identity.get::<T>();
    let mut total = identity;
    let mut at = split * this.share + member(team);
    while at < end {
        #[unroll]
        for i in 0..BURST {
            let next = at + comptime![i * team.size];
            let value = this.input.read::<T>(row * this.len + min(next, end - 1));
            total = fold::<T>(total, select(next < end, value, identity), op, dtype);
        }
        at += comptime![BURST * team.size];
    }
    total = team_fold::<T>(total, team, how);
    #[comptime]
    if let ComptimeOption::Some(count) = &this.count {
        total = fold::<T>(total, count.get::<T>(), comptime![BinaryOp::Div], dtype);
    }
    if (split < this.splits) && (member(team) == 0) {
        this.output.write::<T>(row * this.splits + split, total);
    }
}

argument! {
    /// The index of the element of each row that comes first in an order; of equals, the earliest. A team searches one
    /// of the `splits` parts of a row, and the output is `[rows, splits]`.
    struct ArgFirst {
        input: Fused,
        rows: usize,
        len: usize,
        /// The output of an earlier search, whose rows are searched in place of all elements.
        finalists: ComptimeOption<Fused>,
        /// The elements or finalists of a row, and of a part. No part is empty.
        count: usize,
        share: usize,
        splits: Divisor,
        output: Fused,
    }
    comptime {
        order: Order,
        team: Team,
    }
}

impl Kernel for ArgFirst {
    const NAME: &'static str = "arg_first";

    fn expand(scope: &Scope, this: &ArgFirstExpand) {
        scope.register_type::<Item>(register_type(this.order.dtype));
        arg_first::expand::<Item>(scope, this, this.team, this.order);
    }
}

/// The index of what is number `at` among those that are searched in `row`.
#[cube]
fn candidate(this: &ArgFirst, row: usize, at: usize) -> usize {
    #[comptime]
    match &this.finalists {
        ComptimeOption::Some(finalists) => usize::cast_from(finalists.read::<i64>(row * this.count + at)),
        ComptimeOption::None => at,
    }
}

#[cube]
fn arg_first<T: Float>(this: &ArgFirst, #[comptime] team: Team, #[comptime] order: Order) {
    let (row, split) = this.splits.divide(team_number(team));
    let start = split * this.share;
    let end = select(row < this.rows, min((split + 1) * this.share, this.count), 0usize);
    let mut best = T::from_int(0);
    let mut index = 0usize;
    if start < end {
        index = candidate(this, row, start);
        best = this.input.read::<T>(row * this.len + index);
    }
    for at in range_stepped(start + member(team), end, team.size) {
        let own = candidate(this, row, at);
        let value = this.input.read::<T>(row * this.len + own);
        if precedes::<T>(value, best, order) {
            best = value;
            index = own;
        }
    }

    let unit = UNIT_POS as usize;
    let mut values = Shared::<[T]>::new_slice(THREADS);
    let mut indices = Shared::<[u32]>::new_slice(THREADS);
    #[unroll]
    for round in 0..comptime![team.size.ilog2() as usize] {
        values[unit] = best;
        indices[unit] = index as u32;
        sync_cube();
        let other = unit ^ comptime![team.spacing() << round];
        let value = values[other];
        let at = indices[other] as usize;
        if precedes::<T>(value, best, order) || (!precedes::<T>(best, value, order) && (at < index)) {
            best = value;
            index = at;
        }
        sync_cube();
    }
    if (row < this.rows) && (member(team) == 0) {
        this.output.write::<i64>(team_number(team), i64::cast_from(index));
    }
}

argument! {
    /// The running fold of each row. A team takes as many elements at a time as it has members.
    struct Scan {
        input: Fused,
        rows: usize,
        len: usize,
        identity: Constant,
        output: Fused,
    }
    comptime {
        op: BinaryOp,
        dtype: DType,
        /// Not interleaved.
        team: Team,
    }
}

impl Kernel for Scan {
    const NAME: &'static str = "scan";

    fn expand(scope: &Scope, this: &ScanExpand) {
        scope.register_type::<Item>(register_type(this.dtype));
        scan::expand::<Item>(scope, this, this.team, this.op, this.dtype);
    }
}

#[cube]
fn scan<T: Numeric>(this: &Scan, #[comptime] team: Team, #[comptime] op: BinaryOp, #[comptime] dtype: DType) {
    let row = team_number(team);
    let unit = UNIT_POS as usize;
    let me = member(team);
    let identity = this.identity.get::<T>();
    let mut shared = Shared::<[T]>::new_slice(THREADS);
    let mut carried = identity;
    for turn in 0..this.len.div_ceil(team.size) {
        let at = turn * team.size + me;
        let wanted = (row < this.rows) && (at < this.len);
        let mut total = identity;
        if wanted {
            total = this.input.read::<T>(row * this.len + at);
        }
        #[unroll]
        for round in 0..comptime![team.size.ilog2() as usize] {
            let distance = comptime![1usize << round];
            shared[unit] = total;
            sync_cube();
            if me >= distance {
                total = fold::<T>(shared[unit - distance], total, op, dtype);
            }
            sync_cube();
        }
        total = fold::<T>(carried, total, op, dtype);
        if wanted {
            this.output.write::<T>(row * this.len + at, total);
        }
        shared[unit] = total;
        sync_cube();
        carried = shared[unit - me + comptime![team.size - 1]];
        sync_cube();
    }
}
