//! Arithmetic and nothing else, by whose time a device's [rates](crate::rates) are measured.

use cubecl::prelude::*;

use super::matrix::{Matrix, Role};
use crate::access::Memory;
use crate::driver::Fragment;
use crate::shader::{Kernel, argument};

/// The independent sums of a thread or a subgroup, which hide the latency of each other's instructions.
const CHAINS: usize = 8;
/// The instructions of each in one iteration.
const UNROLLED: usize = 8;

argument! {
    struct Peak {
        iterations: usize,
        /// Zero, which the driver's compiler cannot know.
        zero: f32,
        /// One `f32`, which is never written.
        sink: Memory,
    }
    comptime {
        workgroup_threads: usize,
        /// With one it runs on the tensor cores.
        fragment: Option<Fragment>,
    }
}

impl Peak {
    /// Those of one workgroup.
    pub(crate) fn multiply_adds(&self) -> usize {
        let per_thread = self.fragment.map_or(1, |own| own.rows * own.columns * own.k / own.subgroup);
        self.iterations * CHAINS * UNROLLED * self.workgroup_threads * per_thread
    }
}

impl Kernel for Peak {
    const NAME: &'static str = "peak";

    fn threads(&self) -> usize {
        self.workgroup_threads
    }

    fn expand(scope: &Scope, this: &PeakExpand) {
        match this.fragment {
            Some(fragment) => products::expand(scope, this, fragment),
            None => multiply_adds::expand(scope, this),
        }
    }
}

#[cube]
fn multiply_adds(this: &Peak) {
    let mut sums = Array::<f32>::new(CHAINS);
    #[unroll]
    for chain in 0..CHAINS {
        sums[chain] = f32::cast_from(UNIT_POS as usize + chain);
    }
    for _ in 0..this.iterations {
        #[unroll]
        for number in 0..comptime![CHAINS * UNROLLED] {
            let chain = comptime![number % CHAINS];
            sums[chain] = fma(sums[chain], this.zero, sums[chain]);
        }
    }
    #[unroll]
    for chain in 0..CHAINS {
        keep(this, sums[chain]);
    }
}

#[cube]
fn products(this: &Peak, #[comptime] fragment: Fragment) {
    let left = Matrix::zeros(Role::Left, fragment);
    let right = Matrix::zeros(Role::Right, fragment);
    left.set_half(0usize, u32::reinterpret(this.zero), 0usize);
    right.set_half(0usize, u32::reinterpret(this.zero), 0usize);
    let mut all = Sequence::<Matrix>::new();
    #[unroll]
    for chain in 0..CHAINS {
        let sums = Matrix::zeros(Role::Sums, fragment);
        sums.set(0usize, f32::cast_from(UNIT_POS as usize + chain));
        all.push(sums);
    }
    for _ in 0..this.iterations {
        #[unroll]
        for number in 0..comptime![CHAINS * UNROLLED] {
            all[comptime![number % CHAINS]].add_product(&left, &right);
        }
    }
    #[unroll]
    for chain in 0..CHAINS {
        #[unroll]
        for index in 0..comptime![fragment.rows * fragment.columns / fragment.subgroup] {
            keep(this, all[chain].get(index));
        }
    }
}

/// Makes the compiler work out a `sum`, which is never negative.
#[cube]
fn keep(this: &Peak, sum: f32) {
    if sum < 0.0 {
        this.sink.write::<f32>(0usize, sum);
    }
}
