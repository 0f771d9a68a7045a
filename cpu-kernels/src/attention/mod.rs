//! Flash attention for the CPU: `softmax(Q · Kᵀ) · V` as one fused kernel that never stores the whole score matrix.
//!
//! The query heads that share keys and values (grouped-query attention) are one *group*, whose queries are the rows of
//! one GEMM. With many rows, as in prefill, K and V are packed first. With few, as in decoding, the KV cache is read
//! where it lies, in its own type. Both skip the keys that a mask hides from all their rows.

mod bf16;
mod decode;
mod prefill;

use std::ops::Range;

use ferrule_tensor_core::{Layout, Result};

use self::decode::DecodeAttention;
use self::prefill::PrefillAttention;
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region};
use crate::gemm::{BatchedGemm, GemmType, HalfFormat, PanelPacking};
use crate::memory::{Address, Plane};
use crate::simd::SimdLevel;

/// Modifies the scores before the softmax: a scale, a mask or a bias.
pub trait ScoreMod: Sync {
    /// Calls `multiply` with a block in which to store the raw scores of `region`, and leaves the modified ones in
    /// `scores`. The region's rows count through all queries of all heads, and its columns are keys.
    ///
    /// # Safety
    /// `scores` has contiguous rows of `f32`, holds the region from its first element on, and is this thread's own.
    unsafe fn apply(&self, thread: usize, region: &Region, scores: Plane, multiply: &dyn Fn(&OutputBlock));

    /// The keys outside of which none has weight for any of these rows. It may reach beyond the last key.
    fn visible_keys(&self, _rows: Range<usize>) -> Range<usize> {
        0..usize::MAX
    }
}

/// The operands of a [`FlashAttention`], each with a contiguous last axis.
///
/// The query heads are a multiple of the key heads. Consecutive query heads share one head of keys and values.
#[derive(Clone, Copy, Debug)]
pub struct AttentionLayout<'a> {
    /// `[heads.., queries, head size]`.
    pub queries: &'a Layout,
    /// The type of the queries and of packed keys and values: [`F32`](GemmType::F32), or with an even head size
    /// [`Bf16`](GemmType::Bf16), to which the attention weights are then rounded too.
    pub gemm_type: GemmType,
    /// `[KV heads.., keys, head size]`.
    pub keys: &'a Layout,
    /// `[KV heads.., keys, value size]`.
    pub values: &'a Layout,
    /// The type of keys and values that are read in place, unless it is `f32`.
    pub half: Option<HalfFormat>,
    /// Whether the keys or the values are only at hand in packed form, as constants are, or differ in their types.
    pub needs_packing: bool,
    /// Whether keys and values lie in a paged cache. Their first axis is then a batch, with a row of slots for each of its
    /// sequences, and the position of a key along its axis is its slot.
    pub is_paged: bool,
}

/// The sizes of an attention, and where its queries lie.
struct Problem {
    /// The start of each query.
    query_starts: Layout,
    groups: usize,
    /// The queries of a group.
    rows: usize,
    key_count: usize,
    /// Whether a query whose softmax is NaN gives zeros.
    safe_softmax: bool,
}

impl Problem {
    /// The keys that `rows` need, of which there is at least one if there are any.
    fn keys_for(&self, rows: Range<usize>, score_mod: &dyn ScoreMod) -> Range<usize> {
        let Range { start, end } = score_mod.visible_keys(rows);
        let end = end.min(self.key_count);
        if start < end { start..end } else { 0..self.key_count }
    }
}

/// The plan for attention. Its epilogue sees a matrix of all queries of all heads by the value size.
pub struct FlashAttention(Algorithm);

enum Algorithm {
    Prefill(Box<PrefillAttention>),
    Decode(Box<DecodeAttention>),
}

fn transposed(keys: &Layout) -> Layout {
    let rank = keys.shape().rank();
    let mut order: Vec<usize> = (0..rank).collect();
    order.swap(rank - 2, rank - 1);
    keys.permute(&order)
}

impl FlashAttention {
    /// How to pack keys with this layout, for a plan that [needs that](Self::packs).
    pub fn key_packing(keys: &Layout, gemm_type: GemmType, level: SimdLevel) -> PanelPacking {
        BatchedGemm::packing(&transposed(keys), gemm_type, level)
    }

    /// How to pack values with this layout, for a plan that [needs that](Self::packs).
    pub fn value_packing(values: &Layout, gemm_type: GemmType, level: SimdLevel) -> PanelPacking {
        BatchedGemm::packing(values, gemm_type, level)
    }

    /// Plans attention whose result is not empty. With `safe_softmax`, a query whose softmax is NaN, as it is when all
    /// its keys are masked, gets weights of 0.
    pub fn new(
        engine: &Engine,
        layout: AttentionLayout<'_>,
        safe_softmax: bool,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let last = layout.queries.shape().rank() - 1;
        let groups = layout.keys.shape()[..last - 1].iter().product::<usize>();
        let rows = layout.queries.shape()[..last].iter().product::<usize>() / groups;
        let mut query_starts = [Layout::new(layout.queries.axes().take(last), layout.queries.offset())];
        Layout::coalesce(&mut query_starts);
        let [query_starts] = query_starts;
        let problem = Problem { query_starts, groups, rows, key_count: layout.keys.shape()[last - 1], safe_softmax };
        // A paged cache is gathered before it is packed.
        let gathered = [layout.keys, layout.values].map(|rows| Layout::dense(rows.shape()));
        Ok(Self(if !layout.needs_packing && DecodeAttention::suits(&problem) {
            Algorithm::Decode(Box::new(DecodeAttention::new(engine, problem, layout, workspace)))
        } else {
            let layout = if layout.is_paged {
                AttentionLayout { keys: &gathered[0], values: &gathered[1], ..layout }
            } else {
                layout
            };
            Algorithm::Prefill(Box::new(PrefillAttention::new(engine, problem, layout, workspace)?))
        }))
    }

    /// Whether [`run`](Self::run) takes the keys and the values in packed form.
    pub fn packs(&self) -> bool {
        matches!(self.0, Algorithm::Prefill(_))
    }

    /// The blocks that [`run`](Self::run) opens, of scores and of results alike.
    pub fn block_limits(&self) -> BlockLimits {
        match &self.0 {
            Algorithm::Prefill(plan) => plan.block_limits(),
            Algorithm::Decode(plan) => plan.block_limits(),
        }
    }

    /// Computes attention.
    ///
    /// # Safety
    /// The context [fits](Context). Each operand is its packed form if the plan takes that, and else the buffer that
    /// its layout indexes. A paged cache that is read in place needs its `slots`, each of which exists. `score_mod` and `epilogue` give valid blocks for the scores and for the results.
    pub unsafe fn run(
        &self,
        context: &Context<'_>,
        queries: Address,
        [keys, values]: [Address; 2],
        slots: Option<&[u32]>,
        score_mod: &dyn ScoreMod,
        epilogue: &dyn RawEpilogue,
    ) {
        let operands = Operands { queries, keys, values, slots, score_mod, epilogue };
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match &self.0 {
                Algorithm::Prefill(plan) => plan.run(context, &operands),
                Algorithm::Decode(plan) => plan.run(context, &operands),
            }
        }
    }
}

/// The arguments of one run.
struct Operands<'a> {
    queries: Address,
    keys: Address,
    values: Address,
    slots: Option<&'a [u32]>,
    score_mod: &'a dyn ScoreMod,
    epilogue: &'a dyn RawEpilogue,
}
