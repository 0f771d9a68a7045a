//! Kernels with one thread for each vector of their output.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::product::Matrix;
use super::{Item, Width};
use crate::access::{Axes, Divisor, Fused, Memory, register_type};
use crate::shader::{Kernel, argument, thread};

argument! {
    /// A scalar program, and the threads that run it.
    struct Part {
        program: Fused,
        first: usize,
        threads: usize,
    }
}

argument! {
    /// Scalar programs that are independent of each other.
    struct Map {
        parts: Sequence<Part>,
    }
}

impl Kernel for Map {
    const NAME: &'static str = "map";

    fn expand(scope: &Scope, this: &MapExpand) {
        map::expand(scope, this);
    }
}

#[cube]
fn map(this: &Map) {
    #[unroll]
    for i in 0..this.parts.len() {
        let part = &this.parts[i];
        // It wraps for the threads of earlier parts.
        let number = thread() - part.first;
        if number < part.threads {
            part.program.run(number * part.program.width());
        }
    }
}

argument! {
    /// Adds up the parts of a product that was split along its depth, and runs its epilogue.
    struct Combine {
        /// Dense, `[splits, elements]`.
        parts: Memory,
        splits: usize,
        elements: usize,
        output: Fused,
    }
    comptime {
        dtype: DType,
    }
}

impl Kernel for Combine {
    const NAME: &'static str = "combine";

    fn expand(scope: &Scope, this: &CombineExpand) {
        scope.register_size::<Width>(this.output.width);
        scope.register_type::<Item>(register_type(this.dtype));
        combine::expand(scope, this);
    }
}

type Sums = Vector<Item, Width>;

/// The parts whose loads are in flight together.
const BURST: usize = 8;

#[cube]
fn combine(this: &Combine) {
    let index = thread() * this.output.width();
    if index < this.elements {
        let mut total = Sums::from_int(0);
        for turn in 0..this.splits.div_ceil(BURST) {
            let mut parts = Array::<Sums>::new(BURST);
            #[unroll]
            for i in 0..BURST {
                parts[i] = Sums::from_int(0);
                if turn * BURST + i < this.splits {
                    parts[i] = this.parts.read::<Sums>((turn * BURST + i) * this.elements + index);
                }
            }
            #[unroll]
            for i in 0..BURST {
                total += parts[i];
            }
        }
        this.output.write::<Sums>(index, total);
    }
}

argument! {
    /// A matrix product without tiles, for the types that have no tiled kernel.
    struct Dot {
        left: Matrix,
        right: Matrix,
        batches: Axes,
        rows: Divisor,
        columns: Divisor,
        depth: usize,
        elements: usize,
        output: Fused,
    }
    comptime {
        dtype: DType,
    }
}

impl Kernel for Dot {
    const NAME: &'static str = "dot";

    fn expand(scope: &Scope, this: &DotExpand) {
        scope.register_type::<Item>(register_type(this.dtype));
        dot::expand::<Item>(scope, this);
    }
}

#[cube]
fn dot<T: Numeric>(this: &Dot) {
    if thread() < this.elements {
        let (rest, column) = this.columns.divide(thread());
        let (batch, row) = this.rows.divide(rest);
        let coordinates = this.batches.coordinates(batch);
        let left = this.left.batches.position(&coordinates) + row * this.left.stride;
        let right = this.right.batches.position(&coordinates) + column * this.right.stride;
        let mut total = T::from_int(0);
        for i in 0..this.depth {
            let factor = this.left.memory.read::<T>(left + i * this.left.depth_stride);
            total += factor * this.right.memory.read::<T>(right + i * this.right.depth_stride);
        }
        this.output.write::<T>(thread(), total);
    }
}
