//! GEMV: one row times a matrix, as in a decode step. It is bound by reading the matrix. Compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/mul_mat_vec.comp`.
//!
//! A workgroup takes a narrow strip of columns, and its threads divide K (sliced-K), each with many loads in flight.
//! While those are pending, the threads compute the row's fused prologue together. Narrow strips spread even a small
//! matrix over all cores, without the second dispatch of split-K.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::Item;
use super::gemm_args::{GemmArgs, Vec4, WorkgroupTile, has_item, read};
use super::norm::{FusedNorm, Statistics, normed, register_norm, statistics};
use super::reduction_group::ReductionGroup;
use crate::access::register_type;
use crate::shader::{Kernel, argument, workgroup};

/// The partial sums that one thread adds in the last round.
const RADIX: usize = 8;

/// The part of the matrix that one workgroup reads in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GemvTile {
    /// Threads along the columns, each of which has four.
    pub(crate) threads_x: usize,
    /// Threads along K: a multiple of [`RADIX`].
    pub(crate) slices: usize,
    /// The loads that a thread has in flight.
    pub(crate) loads_in_flight: usize,
}

pub(crate) const GEMV_TILES: &[GemvTile] = &[
    GemvTile { threads_x: 2, slices: 128, loads_in_flight: 6 },
    GemvTile { threads_x: 2, slices: 128, loads_in_flight: 12 },
    GemvTile { threads_x: 4, slices: 128, loads_in_flight: 6 },
    GemvTile { threads_x: 4, slices: 128, loads_in_flight: 12 },
    GemvTile { threads_x: 4, slices: 64, loads_in_flight: 12 },
    GemvTile { threads_x: 8, slices: 64, loads_in_flight: 12 },
    GemvTile { threads_x: 8, slices: 32, loads_in_flight: 12 },
    GemvTile { threads_x: 16, slices: 8, loads_in_flight: 12 },
];

impl GemvTile {
    pub(crate) const fn threads(self) -> usize {
        self.threads_x * self.slices
    }

    /// The length of K in one step.
    pub(crate) const fn step(self) -> usize {
        self.slices * self.loads_in_flight
    }
}

argument! {
    /// The left operand is read in scalars and without im2col, and the right one in vectors.
    struct Gemv {
        args: GemmArgs,
        norm: ComptimeOption<FusedNorm>,
    }
    comptime {
        tile: GemvTile,
    }
}

impl Kernel for Gemv {
    const NAME: &'static str = "gemv";

    fn threads(&self) -> usize {
        self.tile.threads()
    }

    fn expand(scope: &Scope, this: &GemvExpand) {
        scope.register_type::<Item>(register_type(DType::F32));
        register_norm(scope, &this.norm);
        gemv::expand(scope, &this.args, &this.norm, this.tile);
    }
}

#[cube]
fn gemv(this: &GemmArgs, norm: &ComptimeOption<FusedNorm>, #[comptime] tile: GemvTile) {
    let mut factors = Shared::<[f32]>::new_slice(comptime![tile.step()]);
    let mut partials = Shared::<[Vec4]>::new_slice(comptime![tile.threads()]);
    if workgroup() < this.workgroups {
        let block = this.block(comptime![(1, 4 * tile.threads_x)]);
        let slice = UNIT_POS as usize / tile.threads_x;
        let column = block.column + UNIT_POS as usize % tile.threads_x * 4;
        let origin = block.right + min(column, this.columns - 1);
        let mut row = Statistics::neutral();
        let mut sums = Vec4::from_int(0);
        for start in range_stepped(block.start, block.end, comptime![tile.step()]) {
            let mut weights = Sequence::<Vec4>::new();
            #[unroll]
            for i in 0..tile.loads_in_flight {
                let k = min(start + slice + comptime![i * tile.slices], block.end - 1);
                weights.push(this.right.memory.load_raw::<Vec4>(origin + k * this.right.k_stride));
            }
            if start == block.start {
                row.set(statistics(
                    norm,
                    block.left,
                    comptime![ReductionGroup { size: tile.threads(), interleaved: false, subgroup: None }],
                ));
            } else {
                sync_cube();
            }
            stage_row(this, &block, norm, &row, start, &mut factors, tile);
            sync_cube();
            #[unroll]
            for i in 0..tile.loads_in_flight {
                let k = slice + comptime![i * tile.slices];
                let more = fma(Vec4::cast_from(factors[k]), this.right.memory.decode_raw::<Vec4>(weights[i]), sums);
                sums = select(start + k < block.end, more, sums);
            }
        }
        let total = add_slices(&mut partials, sums, tile);
        if slice == 0 {
            this.write(&block, 0usize, column, total);
        }
    }
}

/// Stages the row's elements for the step from `start` on in `factors`, which is shared memory.
#[cube]
fn stage_row(
    this: &GemmArgs,
    block: &WorkgroupTile,
    norm: &ComptimeOption<FusedNorm>,
    row: &Statistics,
    start: usize,
    factors: &mut Shared<[f32]>,
    #[comptime] tile: GemvTile,
) {
    let step = comptime![tile.step()];
    let threads = comptime![tile.threads()];
    let mut values = Sequence::<Vector<f32, Const<1>>>::new();
    #[unroll]
    for i in 0..comptime![step.div_ceil(threads)] {
        let k = min(start + UNIT_POS as usize + comptime![i * threads], block.end - 1);
        let position = block.left + k * this.left.k_stride;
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

/// The sliced-K reduction. Only the threads of the first slice get the totals.
#[cube]
pub(super) fn add_slices(partials: &mut Shared<[Vec4]>, thread_sums: Vec4, #[comptime] tile: GemvTile) -> Vec4 {
    let mut sums = thread_sums;
    let tid = UNIT_POS as usize;
    partials[tid] = sums;
    sync_cube();
    if comptime![tile.slices > RADIX] {
        if tid < comptime![RADIX * tile.threads_x] {
            #[unroll]
            for i in 1..comptime![tile.slices / RADIX] {
                sums += partials[tid + comptime![i * RADIX * tile.threads_x]];
            }
            partials[tid] = sums;
        }
        sync_cube();
    }
    if tid < tile.threads_x {
        #[unroll]
        for i in 1..RADIX {
            sums += partials[tid + comptime![i * tile.threads_x]];
        }
    }
    sums
}
