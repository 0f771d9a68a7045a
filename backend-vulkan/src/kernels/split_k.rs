//! The second kernel of a parallel split-K GEMM. See "Parallelized Reductions" in "Efficient GEMM in CUDA"
//! (NVIDIA/cutlass, `media/docs/efficient_gemm.md`).
//!
//! A thread takes one vector of the output, and adds its partial sums in a fixed order.
use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::{Item, Width};
use crate::access::{Fused, Memory, register_type};
use crate::shader::{Kernel, argument, thread};

argument! {
    /// Adds up the partial sums, and runs the GEMM's epilogue.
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
    const NAME: &'static str = "split_k_reduce";

    fn expand(scope: &Scope, this: &SplitKReduceExpand) {
        scope.register_size::<Width>(this.output.width);
        scope.register_type::<Item>(register_type(this.dtype));
        split_k_reduce::expand(scope, this);
    }
}

type Sums = Vector<Item, Width>;

/// The partial sums whose loads are in flight together.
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
