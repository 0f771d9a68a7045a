//! Attention for many queries, as two GEMMs with packed keys and values (see the README of Dao-AILab/flash-attention).
//!
//! It tiles the queries only. A block of up to 48 keeps its scores for all visible keys in the thread's cache, so a plain
//! softmax does in place of the online one, and memory is linear in the sequence length.

use std::ops::Range;

use ferrule_tensor_core::{Layout, Result, split_range};

use super::{AttentionLayout, Operands, Problem, transposed};
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, Region};
use crate::gemm::tasks::{GemmTask, TaskOutput};
use crate::gemm::{Blocking, Gemm, GemmType, PackedRhs, Segment, packed_positions};
use crate::memory::{Address, Plane};
use crate::simd::{KernelFn, MAX_LANES, SimdLevel};
use crate::softmax::{FLUSH_TINY, SoftmaxArgs};

/// The most queries in a block.
const MAX_ROWS: usize = 48;

/// A block has fewer queries where its scores would be more than this.
const MAX_SCORES: usize = 64 << 10;

pub(super) struct PrefillAttention {
    problem: Problem,
    keys: PackedOperand,
    values: PackedOperand,
    /// The number of blocks that a group's queries are cut into.
    blocks: usize,
    /// Where a block's scores lie in a thread's workspace.
    scores: usize,
    /// The floats from one row of scores to the next.
    pitch: usize,
    softmax: KernelFn<SoftmaxArgs>,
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
        // An odd number of cache lines spreads the rows over the cache's sets.
        let pitch = (key_count.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let rows_per_thread = (groups * rows).div_ceil(engine.threads());
        let blocks = rows.div_ceil((MAX_SCORES / pitch).clamp(12, MAX_ROWS).min(rows_per_thread));
        Ok(Self {
            problem,
            keys: PackedOperand::new(level, &transposed(layout.keys))?,
            values: PackedOperand::new(level, layout.values)?,
            blocks,
            scores: workspace.local((rows.div_ceil(blocks) * size_of::<f32>()).saturating_mul(pitch)),
            pitch,
            softmax: level.dispatch::<SoftmaxArgs>(),
        })
    }

    pub(super) fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: self.keys.gemm.block_elements(self.problem.rows.div_ceil(self.blocks)) }
    }

    /// # Safety
    /// As for [`FlashAttention::run`](super::FlashAttention::run).
    pub(super) unsafe fn run(&self, context: &Context<'_>, operands: &Operands<'_>) {
        let work = self.problem.rows.div_ceil(self.blocks) * self.values.gemm.matrix_floats();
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
        let rows = split_range(self.problem.rows, self.blocks, block % self.blocks);
        let first_row = group * self.problem.rows;
        let height = rows.len();
        let all_rows = first_row + rows.start..first_row + rows.end;
        let mut query_rows = [std::ptr::null::<f32>(); MAX_ROWS];
        for (slot, row) in query_rows.iter_mut().zip(all_rows.clone()) {
            *slot = queries.at(self.problem.query_starts.position(row));
        }
        let weight_rows: [*const f32; MAX_ROWS] = std::array::from_fn(|row| scores.at::<f32>(row, 0).cast_const());
        let key_gemm = &self.keys.gemm;
        let value_gemm = &self.values.gemm;
        let visible = self.problem.keys_for(all_rows.clone(), score_mod);
        let visible_panels = visible.start / key_gemm.width()..visible.end.div_ceil(key_gemm.width());
        let visible = key_gemm.columns_in(&visible_panels);
        // SAFETY: by the caller's contract; the scores are this thread's, and no other block has these results.
        unsafe {
            for panels in key_gemm.spans(height, visible_panels) {
                let region = Region { rows: all_rows.clone(), columns: key_gemm.columns_in(&panels) };
                let part = scores.from(0, region.columns.start, size_of::<f32>());
                score_mod.apply(thread, &region, part, &|target| {
                    key_gemm.multiply(&query_rows[..height], self.keys.matrix(keys, group), panels.clone(), target)
                });
            }
            self.softmax(scores, height, visible.clone());
            let matrix = self.values.matrix(values, group);
            let output = TaskOutput { context, thread, epilogue, first_row, first_column: 0 };
            GemmTask { matrix: group, rows, panels: 0..value_gemm.panels() }.run(
                value_gemm,
                output,
                |panels, target| {
                    if visible.len() == self.problem.key_count {
                        value_gemm.multiply(&weight_rows[..height], matrix, panels, target)
                    } else {
                        value_gemm.multiply_part(&weight_rows[..height], matrix, visible.clone(), panels, target)
                    }
                },
            );
        }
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
    fn new(level: SimdLevel, matrices: &Layout) -> Result<Self> {
        let batch = matrices.shape().rank() - 2;
        let whole_row = Segment { start: 0, len: matrices.shape()[batch] };
        let gemm = Gemm::new(level, GemmType::F32, [whole_row], matrices.shape()[batch + 1], Blocking::DEFAULT)?;
        Ok(Self { gemm, positions: packed_positions(matrices) })
    }

    /// The matrix of `group` among those at `base`.
    fn matrix(&self, base: Address, group: usize) -> PackedRhs {
        PackedRhs::new(base.at(self.positions.position(group) * self.gemm.matrix_floats()))
    }
}
