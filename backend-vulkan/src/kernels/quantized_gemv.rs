//! GEMV with quantised weights, and with a choice among experts' for each row. Compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/mul_mat_vecq.comp`.
//!
//! As in the [GEMV of floats](super::gemv), a workgroup takes a narrow strip of columns, and its threads divide K. In each
//! step a thread loads some units of four columns. While those loads are pending, the workgroup computes its part of the row,
//! with any prologue, into shared memory. Where the model allows, it rounds that to 8 bits with a scale for each group, so
//! that one instruction multiplies a whole quad.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::blocks::{Codes, PanelLayout, UNIT};

use super::gemm_args::Vec4;
use super::gemv::{GemvTile, add_slices};
use super::norm::{FusedNorm, Statistics, normed, register_norm, statistics};
use super::panels::{FACTOR_WORDS, HALF, Panels, code_vectors};
use super::reduction_group::ReductionGroup;
use super::{Float4, Item};
use crate::access::{Chunk, Divisor, Fused, StoreBatch, register_type};
use crate::shader::{Kernel, argument, workgroup};

/// The quads of a unit, and so the neighbouring threads that round one.
pub(crate) const QUADS: usize = UNIT / 4;

argument! {
    /// Each row's expert, as an `i32`. One that does not exist counts as the last.
    struct Experts {
        choices: Fused,
        count: usize,
        /// The columns of each, padded to whole panels.
        columns: usize,
    }
}

argument! {
    /// A tile's step is so many units.
    struct QuantizedGemv {
        input: Fused,
        norm: ComptimeOption<FusedNorm>,
        panels: Panels,
        experts: ComptimeOption<Experts>,
        units: usize,
        columns: usize,
        /// A workgroup's number counts strips fastest, and then rows.
        strips: Divisor,
        workgroups: usize,
        output: Fused,
    }
    comptime {
        tile: GemvTile,
        rounds: bool,
        /// The size of a subgroup, if the launch has full ones.
        subgroup: Option<usize>,
    }
}

impl Kernel for QuantizedGemv {
    const NAME: &'static str = "quantized_gemv";

    fn threads(&self) -> usize {
        self.tile.threads()
    }

    fn expand(scope: &Scope, this: &QuantizedGemvExpand) {
        scope.register_type::<Item>(register_type(DType::F32));
        register_norm(scope, &this.norm);
        quantized_gemv::expand(scope, this, this.tile, this.panels.layout, this.rounds);
    }
}

/// The groups in a unit, as far as the kernel is concerned.
fn unit_groups(layout: PanelLayout) -> usize {
    if layout.group == HALF { 2 } else { 1 }
}

/// What is subtracted from a code to make it an `i8`.
fn bias(layout: PanelLayout) -> u32 {
    match layout.codes {
        Codes::Planes { low: 8, .. } => 128,
        Codes::Levels(levels) if levels.iter().any(|&level| level >= 128) => 128,
        _ => 0,
    }
}

/// The bytes of shared memory: for the row's part, the partial sums, and the reductions of a norm.
pub(crate) fn shared_bytes(tile: GemvTile, rounds: bool, has_subgroups: bool) -> usize {
    let per_thread = if has_subgroups { 16 + 2 } else { 16 + 48 };
    tile.step() * if rounds { UNIT + 16 } else { 4 * UNIT } + per_thread * tile.threads()
}

#[cube]
fn quantized_gemv(
    this: &QuantizedGemv,
    #[comptime] tile: GemvTile,
    #[comptime] layout: PanelLayout,
    #[comptime] rounds: bool,
) {
    let groups = comptime![unit_groups(layout)];
    let loads = comptime![tile.loads_in_flight];
    // The row's part: either its rounded quads and each group's scale and sum, or its values.
    let mut quads = Shared::<[u32]>::new_slice(comptime![if rounds { tile.step() * QUADS } else { 1 }]);
    let mut scales = Shared::<[f32]>::new_slice(comptime![if rounds { tile.step() * groups * 2 } else { 1 }]);
    let mut values = Shared::<[Float4]>::new_slice(comptime![if rounds { 1 } else { tile.step() * QUADS }]);
    let mut partials = Shared::<[Vec4]>::new_slice(comptime![tile.threads()]);
    if workgroup() < this.workgroups {
        let (row, strip) = this.strips.divide(workgroup());
        let slice = UNIT_POS as usize / tile.threads_x;
        let column = 4 * (strip * tile.threads_x + UNIT_POS as usize % tile.threads_x);
        let stored_column = column + first_column(&this.experts, row);
        let row_start = row * this.units * UNIT;
        let mut row_statistics = Statistics::neutral();
        let mut sums = Float4::new(0.0);
        for start in range_stepped(0usize, this.units, comptime![tile.step()]) {
            let mut codes = Array::<Chunk>::new(comptime![2 * loads * code_vectors(layout)]);
            let mut factors = Array::<u32>::new(comptime![loads * groups * FACTOR_WORDS]);
            #[unroll]
            for i in 0..loads {
                let unit = min(start + slice + comptime![i * tile.slices], this.units - 1);
                #[unroll]
                for half in 0..2usize {
                    this.panels.fetch_codes(stored_column, 2 * unit + half, &mut codes, comptime![2 * i + half]);
                    if comptime![half < groups] {
                        this.panels.fetch_factors(
                            stored_column,
                            2 * unit + half,
                            &mut factors,
                            comptime![i * groups + half],
                        );
                    }
                }
            }
            if start == 0 {
                let all =
                    comptime![ReductionGroup { size: tile.threads(), interleaved: false, subgroup: this.subgroup }];
                row_statistics.set(statistics(&this.norm, row_start, all));
            } else {
                sync_cube();
            }
            let fetched = fetch_row(this, row_start, start, &row_statistics, tile);
            #[unroll]
            for i in 0..fetched.len() {
                let quad = UNIT_POS as usize + comptime![i * tile.threads()];
                if rounds {
                    round(fetched[i], quad, &mut quads, &mut scales, comptime![QUADS / groups]);
                } else {
                    values[quad] = fetched[i];
                }
            }
            sync_cube();
            #[unroll]
            for i in 0..loads {
                let unit = slice + comptime![i * tile.slices];
                let product = if rounds {
                    multiply_rounded(&this.panels, &codes, &factors, i, unit, &quads, &scales, layout)
                } else {
                    multiply(&this.panels, &codes, &factors, i, unit, &values, groups)
                };
                sums += select(start + unit < this.units, product, Float4::new(0.0));
            }
        }
        let total = add_slices(&mut partials, Vec4::cast_from(sums), tile);
        if slice == 0 {
            store(this, row, column, total);
        }
    }
}

#[cube]
fn first_column(experts: &ComptimeOption<Experts>, row: usize) -> usize {
    #[comptime]
    match experts {
        ComptimeOption::Some(experts) => {
            min(experts.choices.read::<i32>(row) as usize, experts.count - 1) * experts.columns
        }
        ComptimeOption::None => 0usize.runtime(),
    }
}

/// This thread's quads of the row, for the step from unit `start` on. Those past the end repeat the last.
#[cube]
fn fetch_row(
    this: &QuantizedGemv,
    row_start: usize,
    start: usize,
    row_statistics: &Statistics,
    #[comptime] tile: GemvTile,
) -> Sequence<Float4> {
    let mut fetched = Sequence::<Float4>::new();
    #[unroll]
    for i in 0..comptime![tile.step() * QUADS / tile.threads()] {
        let quad = min(start * QUADS + UNIT_POS as usize + comptime![i * tile.threads()], this.units * QUADS - 1);
        let at = row_start + 4 * quad;
        fetched.push(normed::<Const<4>>(&this.norm, row_statistics, at, this.input.read::<Float4>(at)));
    }
    fetched
}

/// Rounds quad number `quad` of a step, together with the other `threads` of its group. A NaN reaches the group's sum.
#[cube]
fn round(
    values: Float4,
    quad: usize,
    quads: &mut Shared<[u32]>,
    scales: &mut Shared<[f32]>,
    #[comptime] threads: usize,
) {
    let sizes = values.abs();
    let mut peak =
        max(max(sizes.extract(0usize), sizes.extract(1usize)), max(sizes.extract(2usize), sizes.extract(3usize)));
    #[unroll]
    for bit in 0..comptime![threads.ilog2()] {
        peak = max(peak, plane_shuffle_xor(peak, comptime![1u32 << bit]));
    }
    // Adding 1.5 · 2²³ rounds to an integer, which is then the lowest byte.
    let shifted = fma(values, Float4::new(select(peak > 1e-30f32, 127.0f32 / peak, 0.0f32)), Float4::new(12_582_912.0));
    let bytes = Chunk::reinterpret(shifted) & Chunk::new(0xffu32);
    quads[quad] = bytes.extract(0usize)
        | (bytes.extract(1usize) << 8)
        | (bytes.extract(2usize) << 16)
        | (bytes.extract(3usize) << 24);
    let mut sum = (shifted - Float4::new(12_582_912.0)).vector_sum();
    #[unroll]
    for bit in 0..comptime![threads.ilog2()] {
        sum += plane_shuffle_xor(sum, comptime![1u32 << bit]);
    }
    if (quad & comptime![threads - 1]) == 0 {
        let scale = peak * comptime![1.0f32 / 127.0];
        scales[quad / threads * 2] = scale;
        scales[quad / threads * 2 + 1] = scale * sum;
    }
}

/// The dot products of the unit in `slot` with unit number `unit` of the rounded row's part.
#[cube]
#[allow(clippy::too_many_arguments, reason = "registers and shared memory cannot be fields of one struct")]
fn multiply_rounded(
    panels: &Panels,
    codes: &Array<Chunk>,
    factors: &Array<u32>,
    #[comptime] slot: usize,
    unit: usize,
    quads: &Shared<[u32]>,
    scales: &Shared<[f32]>,
    #[comptime] layout: PanelLayout,
) -> Float4 {
    let groups = comptime![unit_groups(layout)];
    let mut sums = Float4::new(0.0);
    #[unroll]
    for group in 0..groups {
        let mut dots = Vector::<i32, Const<4>>::new(0i32);
        #[unroll]
        for i in 0..comptime![QUADS / groups] {
            let quad = comptime![group * QUADS / groups + i];
            let half = comptime![quad / 4];
            let mut own = panels.quad(codes, comptime![2 * slot + half], half, comptime![quad % 4]);
            if comptime![bias(layout) > 0] {
                own ^= Chunk::new(0x8080_8080u32);
            }
            let x = i32::reinterpret(quads[unit * QUADS + quad]);
            #[unroll]
            for lane in 0..4usize {
                let dot = dp4a(i32::reinterpret(own.extract(lane)), x, dots.extract(lane));
                dots.insert(lane, dot);
            }
        }
        let own = panels.factors(factors, comptime![slot * groups + group]);
        let at = (unit * groups + group) * 2;
        let sum = scales[at + 1];
        let shift = sum * comptime![bias(layout) as f32 - f32::from(layout.centre)];
        sums = fma(fma(Float4::cast_from(dots), Float4::new(scales[at]), Float4::new(shift)), own.scales, sums);
        if comptime![layout.has_offsets] {
            sums = fma(own.offsets, Float4::new(sum), sums);
        }
    }
    sums
}

/// Likewise for a row that is not rounded.
#[cube]
fn multiply(
    panels: &Panels,
    codes: &Array<Chunk>,
    factors: &Array<u32>,
    #[comptime] slot: usize,
    unit: usize,
    values: &Shared<[Float4]>,
    #[comptime] groups: usize,
) -> Float4 {
    let mut sums = Float4::new(0.0);
    #[unroll]
    for half in 0..2usize {
        let own = panels.factors(factors, comptime![slot * groups + half % groups]);
        let weights = panels.weights(codes, comptime![2 * slot + half], half, &own);
        #[unroll]
        for quad in 0..4usize {
            let x = values[unit * QUADS + comptime![4 * half + quad]];
            #[unroll]
            for k in 0..4usize {
                sums = fma(weights[comptime![4 * quad + k]], Float4::new(x.extract(k)), sums);
            }
        }
    }
    sums
}

/// Runs the epilogue on those of four neighbouring sums that exist.
#[cube]
fn store(this: &QuantizedGemv, row: usize, column: usize, sums: Vec4) {
    let index = row * this.columns + column;
    let width = this.output.width();
    if comptime![width == 4] {
        if column < this.columns {
            this.output.write::<Vec4>(index, sums);
        }
    } else {
        let mut lanes = StoreBatch::<Item>::new();
        #[unroll]
        for lane in 0..4usize {
            lanes.push(index + lane, column + lane < this.columns, sums.extract(lane));
        }
        this.output.write_all::<Item>(&lanes);
    }
}
