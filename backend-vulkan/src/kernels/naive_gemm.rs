//! Naive GEMM, for the types that have no tiled kernel: one thread computes the dot product for each element of the
//! output. It is the loop nest that [the tiled GEMM](super::gemm) starts from.
use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::gemm_args::GemmOperand;
use crate::access::{Axes, Divisor, Fused, register_type};
use crate::shader::{Kernel, argument, thread};

argument! {
    /// The output is `[batches, rows, columns]`.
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
    const NAME: &'static str = "naive_gemm";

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
