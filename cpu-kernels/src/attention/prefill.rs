//! Attention for many queries, as two GEMMs with packed keys and values (see the README of Dao-AILab/flash-attention).
//!
//! It tiles the queries only. A block of up to 64 keeps its scores for all visible keys in the thread's cache, so a plain
//! softmax does in place of the online one, and memory is linear in the sequence length.

use std::ops::Range;

use ferrule_tensor_core::{Layout, Result};

use super::bf16::{Normalize, Weights};
use super::{AttentionLayout, Operands, Problem, transposed};
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, Region};
use crate::gemm::tasks::{GemmTask, TaskOutput, split_rows};
use crate::gemm::{Blocking, Gemm, GemmType, PackedRhs, Segment, packed_positions};
use crate::memory::{Address, Plane};
use crate::simd::{KernelFn, MAX_LANES, SimdLevel};
use crate::softmax::{FLUSH_TINY, SoftmaxArgs};

/// The most queries in a block: on AMX, and on vectors.
const MAX_ROWS: usize = 64;
const MAX_VECTOR_ROWS: usize = 48;

/// A block has fewer queries where its scores would be more than this.
const MAX_SCORES: usize = 64 << 10;

pub(super) struct PrefillAttention {
    problem: Problem,
    keys: PackedOperand,
    values: PackedOperand,
    /// The number of blocks that a group's queries are cut into.
    blocks: usize,
    /// The most queries in a block.
    height: usize,
    /// Where a block's scores lie in a thread's workspace.
    scores: usize,
    /// The floats from one row of scores to the next.
    pitch: usize,
    softmax: KernelFn<SoftmaxArgs>,
    bf16: Option<Bf16Stages>,
}

/// What attention in `bf16` needs besides: its kernels, and places in a thread's workspace.
struct Bf16Stages {
    weigh: KernelFn<Weights>,
    normalize: KernelFn<Normalize>,
    /// The gathered queries, and after them the weights.
    rows: usize,
    /// The weighted sums of the values.
    sums: usize,
}

/// Kᵀ or V, as the matrix B of a GEMM. There is one matrix for each group.
struct PackedOperand {
    gemm: Gemm,
    /// The position of each group's matrix among the packed ones.
    positions: Layout,
}

impl PrefillAttention {
    pub(super) fn new(
        engine: &Engine,
        problem: Problem,
        layout: AttentionLayout<'_>,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let Problem { groups, rows, key_count, .. } = problem;
        let level = engine.level();
        let keys = PackedOperand::new(level, layout.gemm_type, &transposed(layout.keys))?;
        let values = PackedOperand::new(level, layout.gemm_type, layout.values)?;
        // An odd number of cache lines spreads the rows over the cache's sets.
        let pitch = ((key_count.next_multiple_of(layout.gemm_type.elements() * MAX_LANES) / MAX_LANES) | 1) * MAX_LANES;
        let rows_per_thread = (groups * rows).div_ceil(engine.threads());
        let step = keys.gemm.row_step();
        let max_height = if keys.gemm.has_tiles() {
            (MAX_SCORES / pitch / (2 * step) * 2 * step).clamp(2 * step, MAX_ROWS)
        } else {
            (MAX_SCORES / pitch).clamp(12, MAX_VECTOR_ROWS)
        };
        let blocks = rows.div_ceil(max_height.min(rows_per_thread.next_multiple_of(step)));
        let height = rows.div_ceil(step).div_ceil(blocks) * step;
        let bf16 = (layout.gemm_type == GemmType::Bf16).then(|| Bf16Stages {
            weigh: level.dispatch::<Weights>(),
            normalize: level.dispatch::<Normalize>(),
            rows: workspace.local(keys.gemm.gathered_bytes(height).max(values.gemm.own_rows_bytes(height))),
            sums: workspace.local(values.gemm.block_elements(height) * size_of::<f32>()),
        });
        Ok(Self {
            problem,
            keys,
            values,
            blocks,
            height,
            scores: workspace.local((height * size_of::<f32>()).saturating_mul(pitch)),
            pitch,
            softmax: level.dispatch::<SoftmaxArgs>(),
            bf16,
        })
    }

    pub(super) fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: self.keys.gemm.block_elements(self.height) }
    }

    /// # Safety
    /// As for [`FlashAttention::run`](super::FlashAttention::run).
    pub(super) unsafe fn run(&self, context: &Context<'_>, operands: &Operands<'_>) {
        let work = self.height * self.values.gemm.matrix_floats();
        context.split(self.problem.groups * self.blocks, work, |blocks, thread| {
            for block in blocks {
                // SAFETY: by the caller's contract; no other task has this block.
                unsafe { self.block(context, thread, block, operands) };
            }
        });
    }

    unsafe fn block(&self, context: &Context<'_>, thread: usize, block: usize, operands: &Operands<'_>) {
        let &Operands { queries, keys, values, score_mod, epilogue, .. } = operands;
        let scores = Plane::of_rows(context.local(thread, self.scores).at(0), self.pitch as isize);
        let group = block / self.blocks;
        let key_gemm = &self.keys.gemm;
        let value_gemm = &self.values.gemm;
        let rows = split_rows(self.problem.rows, key_gemm.row_step(), self.blocks, block % self.blocks);
        let first_row = group * self.problem.rows;
        let height = rows.len();
        let all_rows = first_row + rows.start..first_row + rows.end;
        let elements = if self.bf16.is_some() { 2 } else { 1 };
        // The rows of A: first the queries, and then their weights.
        let left = &mut [std::ptr::null::<f32>(); MAX_ROWS][..height];
        for (slot, row) in left.iter_mut().zip(all_rows.clone()) {
            *slot = queries.plus(self.problem.query_starts.position(row) * size_of::<f32>() / elements).at(0);
        }
        let visible = self.problem.keys_for(all_rows.clone(), score_mod);
        let visible_panels = visible.start / key_gemm.width()..visible.end.div_ceil(key_gemm.width());
        let visible = key_gemm.columns_in(&visible_panels);
        let matrix = self.values.matrix(values, group);
        // SAFETY: by the caller's contract; the workspace is this thread's, and no other block has these results.
        unsafe {
            if let Some(bf16) = &self.bf16 {
                key_gemm.gather(left, context.local(thread, bf16.rows).at(0));
            }
            for panels in key_gemm.spans(height, visible_panels) {
                let region = Region { rows: all_rows.clone(), columns: key_gemm.columns_in(&panels) };
                let part = scores.from(0, region.columns.start, size_of::<f32>());
                score_mod.apply(thread, &region, part, &|target| {
                    key_gemm.multiply(left, self.keys.matrix(keys, group), panels.clone(), target)
                });
            }
            let factors = &mut [0.0; MAX_ROWS][..height];
            if let Some(bf16) = &self.bf16 {
                self.weigh(bf16, scores, &visible, left, context.local(thread, bf16.rows), factors);
            } else {
                self.softmax(scores, height, visible.clone());
                for (row, slot) in left.iter_mut().enumerate() {
                    *slot = scores.at(row, 0);
                }
            }
            let multiply = |panels: Range<usize>, target: &OutputBlock| {
                if visible.len() == self.problem.key_count {
                    value_gemm.multiply(left, matrix, panels, target)
                } else {
                    let words = visible.start / elements..visible.end.div_ceil(elements);
                    value_gemm.multiply_part(left, matrix, words, panels, target)
                }
            };
            let output = TaskOutput { context, thread, epilogue, first_row, first_column: 0 };
            let task = GemmTask { matrix: group, rows, panels: 0..value_gemm.panels() };
            task.run(value_gemm, output, |panels, target| {
                let Some(bf16) = &self.bf16 else { return multiply(panels, target) };
                let columns = value_gemm.columns_in(&panels).len();
                let sums = Plane::of_rows(context.local(thread, bf16.sums).at(0), columns as isize);
                multiply(panels, &OutputBlock::staged(sums));
                (bf16.normalize)(&Normalize { sums, columns, factors: &raw const *factors, target });
            });
        }
    }

    /// Turns some columns of the scores into `rows` of weights in `scratch`, which times `factors` are their softmax.
    unsafe fn weigh(
        &self,
        bf16: &Bf16Stages,
        scores: Plane,
        columns: &Range<usize>,
        rows: &mut [*const f32],
        scratch: Address,
        factors: &mut [f32],
    ) {
        let line_stride = self.values.gemm.lay_out_rows(rows, scratch.at(0));
        if columns.is_empty() {
            return;
        }
        let args = Weights {
            scores: scores.from(0, columns.start, size_of::<f32>()),
            len: columns.len(),
            rows,
            first_line: columns.start / (2 * self.values.gemm.lanes()),
            line_stride,
            factors: factors.as_mut_ptr(),
            safe_softmax: self.problem.safe_softmax,
        };
        // SAFETY: the caller's scores and scratch hold the rows, whose columns start at a panel and so at a line.
        unsafe { (bf16.weigh)(&args) }
    }

    /// Turns some columns of `count` rows of scores into attention weights, in place.
    unsafe fn softmax(&self, scores: Plane, count: usize, columns: Range<usize>) {
        let len = columns.len();
        if len == 0 {
            return;
        }
        let start = scores.at::<f32>(0, columns.start);
        let pitch = self.pitch;
        // SAFETY: the caller's scores hold so many rows.
        unsafe {
            (self.softmax)(&SoftmaxArgs { input: start, output: start, len, count, pitch, exponent: FLUSH_TINY });
            for row in (0..count).map(|row| scores.at::<f32>(row, columns.start)) {
                // One NaN makes the sum NaN, and so the whole row.
                if self.problem.safe_softmax && row.read().is_nan() {
                    row.write_bytes(0, len);
                }
            }
        }
    }
}

impl PackedOperand {
    /// `matrices` is the layout of B.
    fn new(level: SimdLevel, gemm_type: GemmType, matrices: &Layout) -> Result<Self> {
        let batch = matrices.shape().rank() - 2;
        let whole_row = Segment { start: 0, len: matrices.shape()[batch].div_ceil(gemm_type.elements()) };
        let gemm = Gemm::new(level, gemm_type, [whole_row], matrices.shape()[batch + 1], Blocking::DEFAULT)?;
        Ok(Self { gemm, positions: packed_positions(matrices) })
    }

    /// The matrix of `group` among those at `base`.
    fn matrix(&self, base: Address, group: usize) -> PackedRhs {
        PackedRhs::new(base.at(self.positions.position(group) * self.gemm.matrix_floats()))
    }
}
