//! Flash attention for the CPU: `softmax(Q · Kᵀ) · V` as one fused kernel that never stores the whole score matrix
//! (see the README of Dao-AILab/flash-attention).
//!
//! It tiles the queries only. A block of up to 48 keeps its scores for all keys in the thread's cache, so a plain
//! softmax does in place of the online one, and memory is linear in the sequence length.
//!
//! The query heads that share keys and values (grouped-query attention) are one *group*, whose queries are the rows of
//! one GEMM. Prefill packs K and V. Decoding, with at most four rows in a group, reads the KV cache in place by GEMV.

use std::ops::Range;

use ferrule_tensor_core::{Layout, Result, split_range};

use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region};
use crate::gemm::gemv_strided::{self, StridedGemv};
use crate::gemm::tasks::{GemmTask, TaskOutput};
use crate::gemm::{BatchedGemm, Blocking, Gemm, GemmType, PackedRhs, PanelPacking, Segment, packed_positions};
use crate::memory::{Address, Plane};
use crate::simd::{KernelFn, MAX_LANES, SimdLevel};
use crate::softmax::{FLUSH_TINY, SoftmaxArgs};

/// The most queries in a block.
const MAX_ROWS: usize = 48;

/// A block has fewer queries where its scores would be more than this.
const MAX_SCORES: usize = 64 << 10;

/// Modifies the scores before the softmax: a scale, a mask or a bias.
pub trait ScoreMod: Sync {
    /// Calls `multiply` with a block in which to store the raw scores of `region`, and leaves the modified ones in
    /// `scores`. The region's rows count through all queries of all heads, and its columns are keys.
    ///
    /// # Safety
    /// `scores` has contiguous rows of `f32`, holds the region from its first element on, and is this thread's own.
    unsafe fn apply(&self, thread: usize, region: &Region, scores: Plane, multiply: &dyn Fn(&OutputBlock));
}

/// The operands of a [`FlashAttention`], all `f32` with a contiguous last axis.
///
/// The query heads are a multiple of the key heads. Consecutive query heads share one head of keys and values.
#[derive(Clone, Copy, Debug)]
pub struct AttentionLayout<'a> {
    /// `[heads.., queries, head size]`.
    pub queries: &'a Layout,
    /// `[KV heads.., keys, head size]`.
    pub keys: &'a Layout,
    /// `[KV heads.., keys, value size]`.
    pub values: &'a Layout,
    /// Whether the keys are only at hand in packed form, as constants are.
    pub keys_are_packed: bool,
    /// The same for the values.
    pub values_are_packed: bool,
}

/// The plan for attention. Its epilogue sees a matrix of all queries of all heads by the value size.
pub struct FlashAttention {
    /// The start of each query.
    query_starts: Layout,
    keys: KvOperand,
    values: KvOperand,
    groups: usize,
    /// The queries of a group, and the number of blocks that they are cut into.
    rows: usize,
    blocks: usize,
    /// Where a block's scores lie in a thread's workspace.
    scores: usize,
    /// The floats from one row of scores to the next.
    pitch: usize,
    softmax: KernelFn<SoftmaxArgs>,
    safe_softmax: bool,
}

/// Kᵀ or V, as the matrix B of a GEMM. There is one matrix for each group.
struct KvOperand {
    gemm: Gemm,
    storage: KvStorage,
}

enum KvStorage {
    /// With the position of each group's matrix among the packed ones.
    Packed(Layout),
    InPlace {
        /// The start of each matrix.
        starts: Layout,
        row_stride: isize,
        column_stride: isize,
        gemv: KernelFn<StridedGemv>,
    },
}

fn transposed(keys: &Layout) -> Layout {
    let rank = keys.shape().rank();
    let mut order: Vec<usize> = (0..rank).collect();
    order.swap(rank - 2, rank - 1);
    keys.permute(&order)
}

impl FlashAttention {
    /// How to pack keys with this layout, for a plan that [needs that](Self::packs_keys).
    pub fn key_packing(keys: &Layout, level: SimdLevel) -> PanelPacking {
        BatchedGemm::packing(&transposed(keys), GemmType::F32, level)
    }

    /// How to pack values with this layout, for a plan that [needs that](Self::packs_values).
    pub fn value_packing(values: &Layout, level: SimdLevel) -> PanelPacking {
        BatchedGemm::packing(values, GemmType::F32, level)
    }

    /// Plans attention whose result is not empty. With `safe_softmax`, a query whose softmax is NaN, as it is when all
    /// its keys are masked, gets weights of 0.
    pub fn new(
        engine: &Engine,
        layout: AttentionLayout<'_>,
        safe_softmax: bool,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let level = engine.level();
        let last = layout.queries.shape().rank() - 1;
        let groups = layout.keys.shape()[..last - 1].iter().product::<usize>();
        let key_count = layout.keys.shape()[last - 1];
        let rows = layout.queries.shape()[..last].iter().product::<usize>() / groups;

        let is_decode = rows <= gemv_strided::MAX_ROWS;
        let key_strides = [1, layout.keys.strides()[last - 1]];
        let value_strides = [layout.values.strides()[last - 1], 1];
        let keys = KvOperand::new(level, &transposed(layout.keys), key_strides, is_decode && !layout.keys_are_packed)?;
        let values = KvOperand::new(level, layout.values, value_strides, is_decode && !layout.values_are_packed)?;

        // An odd number of cache lines spreads the rows over the cache's sets.
        let pitch = (key_count.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let rows_per_thread = (groups * rows).div_ceil(engine.threads());
        let blocks = rows.div_ceil((MAX_SCORES / pitch).clamp(12, MAX_ROWS).min(rows_per_thread));
        let height = rows.div_ceil(blocks);

        let mut query_starts = [Layout::new(layout.queries.axes().take(last), layout.queries.offset())];
        Layout::coalesce(&mut query_starts);
        let [query_starts] = query_starts;
        Ok(Self {
            query_starts,
            keys,
            values,
            groups,
            rows,
            blocks,
            scores: workspace.local((height * size_of::<f32>()).saturating_mul(pitch)),
            pitch,
            softmax: level.dispatch::<SoftmaxArgs>(),
            safe_softmax,
        })
    }

    /// Whether [`run`](Self::run) takes the keys in packed form.
    pub fn packs_keys(&self) -> bool {
        matches!(self.keys.storage, KvStorage::Packed(_))
    }

    /// Whether [`run`](Self::run) takes the values in packed form.
    pub fn packs_values(&self) -> bool {
        matches!(self.values.storage, KvStorage::Packed(_))
    }

    /// The blocks that [`run`](Self::run) opens, of scores and of results alike.
    pub fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: self.keys.gemm.block_elements(self.rows.div_ceil(self.blocks)) }
    }

    /// Computes attention.
    ///
    /// # Safety
    /// The context [fits](Context). Each operand is its packed form if the plan takes that, and else the buffer that
    /// its layout indexes. `score_mod` and `epilogue` give valid blocks for the scores and for the results.
    pub unsafe fn run(
        &self,
        context: &Context<'_>,
        queries: Address,
        keys: Address,
        values: Address,
        score_mod: &dyn ScoreMod,
        epilogue: &dyn RawEpilogue,
    ) {
        let gemm = &self.values.gemm;
        let work = self.rows.div_ceil(self.blocks) * gemm.matrix_floats();
        context.split(self.groups * self.blocks, work, |blocks, thread| {
            let scores = Plane::of_rows(context.local(thread, self.scores).at(0), self.pitch as isize);
            for block in blocks {
                let group = block / self.blocks;
                let rows = split_range(self.rows, self.blocks, block % self.blocks);
                let first_row = group * self.rows;
                let height = rows.len();
                let all_rows = first_row + rows.start..first_row + rows.end;
                let mut query_rows = [std::ptr::null::<f32>(); MAX_ROWS];
                for (slot, row) in query_rows.iter_mut().zip(all_rows.clone()) {
                    *slot = queries.at(self.query_starts.position(row));
                }
                let weight_rows: [*const f32; MAX_ROWS] =
                    std::array::from_fn(|row| scores.at::<f32>(row, 0).cast_const());
                // SAFETY: by the caller's contract; the scores are this thread's, and no other block has these results.
                unsafe {
                    for panels in self.keys.gemm.spans(height, 0..self.keys.gemm.panels()) {
                        let region = Region { rows: all_rows.clone(), columns: self.keys.gemm.columns_in(&panels) };
                        let part = scores.from(0, region.columns.start, size_of::<f32>());
                        score_mod.apply(thread, &region, part, &|target| {
                            self.keys.multiply(&query_rows[..height], keys, group, panels.clone(), target)
                        });
                    }
                    self.softmax(scores, height);
                    let output = TaskOutput { context, thread, epilogue, first_row, first_column: 0 };
                    GemmTask { matrix: group, rows, panels: 0..gemm.panels() }.run(gemm, output, |panels, target| {
                        self.values.multiply(&weight_rows[..height], values, group, panels, target)
                    });
                }
            }
        });
    }

    /// Turns `count` rows of scores into attention weights, in place.
    unsafe fn softmax(&self, scores: Plane, count: usize) {
        let len = self.keys.gemm.columns;
        if len == 0 {
            return;
        }
        let start = scores.at::<f32>(0, 0);
        // SAFETY: the caller's scores hold so many rows.
        unsafe {
            (self.softmax)(&SoftmaxArgs {
                input: start,
                output: start,
                len,
                count,
                pitch: self.pitch,
                exponent: FLUSH_TINY,
            });
            for row in (0..count).map(|row| scores.at::<f32>(row, 0)) {
                // One NaN makes the sum NaN, and so the whole row.
                if self.safe_softmax && row.read().is_nan() {
                    row.write_bytes(0, len);
                }
            }
        }
    }
}

impl KvOperand {
    /// `matrices` is the layout of B. If they are read `in_place`, `strides` are those of their rows and columns.
    fn new(level: SimdLevel, matrices: &Layout, strides: [isize; 2], in_place: bool) -> Result<Self> {
        let batch = matrices.shape().rank() - 2;
        let whole_row = Segment { start: 0, len: matrices.shape()[batch] };
        let gemm = Gemm::new(level, GemmType::F32, [whole_row], matrices.shape()[batch + 1], Blocking::DEFAULT)?;
        let storage = if in_place {
            let [row_stride, column_stride] = strides;
            let starts = Layout::new(matrices.axes().take(batch), matrices.offset());
            KvStorage::InPlace { starts, row_stride, column_stride, gemv: level.dispatch::<StridedGemv>() }
        } else {
            KvStorage::Packed(packed_positions(matrices))
        };
        Ok(Self { gemm, storage })
    }

    /// As [`Gemm::multiply`], with the matrix of `group` among those at `base`.
    unsafe fn multiply(
        &self,
        rows: &[*const f32],
        base: Address,
        group: usize,
        panels: Range<usize>,
        target: &OutputBlock,
    ) {
        let gemm = &self.gemm;
        let bytes = size_of::<f32>();
        match self.storage {
            KvStorage::Packed(ref positions) => {
                let matrix = base.at(positions.position(group) * gemm.matrix_floats());
                // SAFETY: the caller upholds this function's contract.
                unsafe { gemm.multiply(rows, PackedRhs::new(matrix), panels, target) }
            }
            KvStorage::InPlace { ref starts, row_stride, column_stride, gemv } => {
                let start = base.plus(starts.position(group) * bytes);
                let columns = gemm.columns_in(&panels);
                let right = Plane { start, row_stride, column_stride }.from(0, columns.start, bytes);
                // SAFETY: the caller upholds this function's contract.
                unsafe { gemv(&StridedGemv { rows, right, k: gemm.k, columns: columns.len(), target }) }
            }
        }
    }
}
