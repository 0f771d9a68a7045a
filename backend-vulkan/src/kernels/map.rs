//! Kernels with one thread for each vector of their output.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::gemm_args::GemmOperand;
use super::{Item, Width};
use crate::access::{Axes, Divisor, Fused, Memory, register_type};
use crate::shader::{Kernel, argument, thread};

argument! {
    /// A scalar program, and the threads that run it.
    struct MapSegment {
        program: Fused,
        first: usize,
        threads: usize,
    }
}

argument! {
    /// Scalar programs that are independent of each other.
    struct Map {
        segments: Sequence<MapSegment>,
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
    for i in 0..this.segments.len() {
        let segment = &this.segments[i];
        // It wraps for the threads of earlier parts.
        let number = thread() - segment.first;
        if number < segment.threads {
            segment.program.run(number * segment.program.width());
        }
    }
}

argument! {
    /// Adds up the parts of a product that was split along its depth, and runs its epilogue.
    struct SplitKReduce {
        /// Dense, `[splits, elements]`.
        partials: Memory,
        splits: usize,
        elements: usize,
        output: Fused,
    }
    comptime {
        dtype: DType,
    }
}

impl Kernel for SplitKReduce {
    const NAME: &'static str = "combine";

    fn expand(scope: &Scope, this: &SplitKReduceExpand) {
        scope.register_size::<Width>(this.output.width);
        scope.register_type::<Item>(register_type(this.dtype));
        split_k_reduce::expand(scope, this);
    }
}

type Sums = Vector<Item, Width>;

/// The parts whose loads are in flight together.
const LOADS_IN_FLIGHT: usize = 8;

#[cube]
fn split_k_reduce(this: &SplitKReduce) {
    let index = thread() * this.output.width();
    if index < this.elements {
        let mut total = Sums::from_int(0);
        for batch in 0..this.splits.div_ceil(LOADS_IN_FLIGHT) {
            let mut partials = Array::<Sums>::new(LOADS_IN_FLIGHT);
            #[unroll]
            for i in 0..LOADS_IN_FLIGHT {
                partials[i] = Sums::from_int(0);
                if batch * LOADS_IN_FLIGHT + i < this.splits {
                    partials[i] = this.partials.read::<Sums>((batch * LOADS_IN_FLIGHT + i) * this.elements + index);
                }
            }
            #[unroll]
            for i in 0..LOADS_IN_FLIGHT {
                total += partials[i];
            }
        }
        this.output.write::<Sums>(index, total);
    }
}

argument! {
    /// A matrix product without tiles, for the types that have no tiled kernel.
    struct NaiveGemm {
        left: GemmOperand,
        right: GemmOperand,
        batches: Axes,
        rows: Divisor,
        columns: Divisor,
        k: usize,
        elements: usize,
        output: Fused,
    }
    comptime {
        dtype: DType,
    }
}

impl Kernel for NaiveGemm {
    const NAME: &'static str = "dot";

    fn expand(scope: &Scope, this: &NaiveGemmExpand) {
        scope.register_type::<Item>(register_type(this.dtype));
        naive_gemm::expand::<Item>(scope, this);
    }
}

#[cube]
fn naive_gemm<T: Numeric>(this: &NaiveGemm) {
    if thread() < this.elements {
        let (rest, column) = this.columns.divide(thread());
        let (batch, row) = this.rows.divide(rest);
        let coordinates = this.batches.coordinates(batch);
        let left = this.left.batches.position(&coordinates) + row * this.left.stride;
        let right = this.right.batches.position(&coordinates) + column * this.right.stride;
        let mut total = T::from_int(0);
        for i in 0..this.k {
            let factor = this.left.memory.read::<T>(left + i * this.left.k_stride);
            total += factor * this.right.memory.read::<T>(right + i * this.right.k_stride);
        }
        this.output.write::<T>(thread(), total);
    }
}
