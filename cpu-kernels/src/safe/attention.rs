//! Scaled dot-product attention.

use std::ops::Range;

use super::checks;
use super::epilogue::{Epilogue, SliceEpilogue};
use super::runner::Runner;
use super::view::TensorView;
use crate::attention::{AttentionLayout, FlashAttention, ScoreMod};
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{OutputBlock, PostOps, Region, Term};
use crate::error::Result;
use crate::gemm::{GemmType, PanelPacking};
use crate::memory::{Address, Plane};

/// The settings of an [`Attention`].
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionOptions {
    /// The factor for the scores. The default is `1 / √(head size)`.
    pub scale: Option<f32>,
    /// Whether a query sees only the keys up to its own position. The queries are the last positions of the sequence,
    /// as they are when decoding with a KV cache, so there must be no more of them than keys.
    pub causal: bool,
}

/// `softmax(Q · Kᵀ · scale) · V` by the [flash attention kernel](crate::attention), with multi-query and grouped-query
/// heads.
///
/// ```
/// use ferrule_cpu_kernels::{Attention, AttentionOptions, Engine, EngineOptions, TensorView};
///
/// let engine = Engine::new(EngineOptions::default())?;
/// let attention = Attention::new(&engine, AttentionOptions { causal: true, scale: None });
/// // One head of size 1, at two positions. All scores are equal, so each query averages the values that it sees.
/// let zeros = TensorView::new(&[0.0; 2], &[1, 1, 2, 1])?;
/// let values = TensorView::new(&[2.0, 4.0], &[1, 1, 2, 1])?;
/// let mut output = [0.0; 2];
/// attention.run(&zeros, &zeros, &values, &mut output)?;
/// assert_eq!(output, [2.0, 3.0]);
/// # Ok::<(), ferrule_cpu_kernels::Error>(())
/// ```
pub struct Attention {
    runner: Runner,
    options: AttentionOptions,
}

impl Attention {
    /// Attention for any sizes. It keeps its scratch memory from call to call.
    pub fn new(engine: &Engine, options: AttentionOptions) -> Self {
        Self { runner: Runner::new(engine), options }
    }

    /// Writes the result, `[batch, heads, queries, value size]` and row-major, to `output`.
    ///
    /// | Operand | Shape |
    /// | --- | --- |
    /// | `queries` | `[batch, heads, queries, head size]` |
    /// | `keys` | `[batch, KV heads, keys, head size]` |
    /// | `values` | `[batch, KV heads, keys, value size]` |
    ///
    /// The heads are a multiple of the KV heads. The last axis of each operand must be contiguous. The others may have
    /// any strides, so the keys and values can be the filled part of a larger KV cache.
    pub fn run(
        &self,
        queries: &TensorView<'_>,
        keys: &TensorView<'_>,
        values: &TensorView<'_>,
        output: &mut [f32],
    ) -> Result<()> {
        let engine = &self.runner.engine;
        let [batch, heads, query_count, head_size] = queries.sizes("the queries")?;
        let [key_batch, kv_heads, key_count, key_size] = keys.sizes("the keys")?;
        let [value_shape @ .., value_size] = values.sizes::<4>("the values")?;
        if key_batch != batch || key_size != head_size || !heads.is_multiple_of(kv_heads) {
            return Err(keys.wrong_shape("the keys", format!("[{batch}, a divisor of {heads}, keys, {head_size}]")));
        }
        if self.options.causal && key_count < query_count {
            return Err(keys.wrong_shape("the keys", format!("at least {query_count} keys, one for each causal query")));
        }
        if value_shape != [batch, kv_heads, key_count] {
            return Err(values.wrong_shape("the values", format!("[{batch}, {kv_heads}, {key_count}, value size]")));
        }
        queries.require_contiguous_rows("the queries")?;
        keys.require_contiguous_rows("the keys")?;
        values.require_contiguous_rows("the values")?;
        let rows = checks::elements(&[batch, heads, query_count])?;
        let epilogue = SliceEpilogue::new(&Epilogue::default(), output, rows, value_size, engine.level())?;
        if rows == 0 || value_size == 0 {
            return Ok(());
        }

        let layout = AttentionLayout {
            queries: queries.layout(),
            gemm_type: GemmType::F32,
            keys: keys.layout(),
            values: values.layout(),
            half: None,
            needs_packing: false,
            is_paged: false,
        };
        let mut workspace = Workspace::default();
        let plan = FlashAttention::new(engine, layout, false, &mut workspace)?;
        let mut keys = KvInput { view: keys, packed: None };
        let mut values = KvInput { view: values, packed: None };
        if plan.packs() {
            keys.reserve(FlashAttention::key_packing(layout.keys, GemmType::F32, engine.level()), &mut workspace);
            values.reserve(FlashAttention::value_packing(layout.values, GemmType::F32, engine.level()), &mut workspace);
        }
        let scores = ScaleAndMask {
            scale: self.options.scale.unwrap_or_else(|| (head_size.max(1) as f32).sqrt().recip()),
            causal: self.options.causal,
            query_count,
            key_count,
        };
        self.runner.run(workspace, |context| {
            // SAFETY: the views lie in their slices and have the planned layouts, and the output has the result's size.
            unsafe {
                plan.run(
                    context,
                    queries.base(),
                    [keys.prepare(context), values.prepare(context)],
                    None,
                    &scores,
                    &epilogue,
                )
            }
        })
    }
}

/// The keys or the values.
struct KvInput<'a> {
    view: &'a TensorView<'a>,
    /// If the plan takes them packed: how, and where in the shared workspace.
    packed: Option<(PanelPacking, usize)>,
}

impl KvInput<'_> {
    fn reserve(&mut self, packing: PanelPacking, workspace: &mut Workspace) {
        let offset = workspace.shared(packing.floats().saturating_mul(size_of::<f32>()));
        self.packed = Some((packing, offset));
    }

    /// The operand in the form that the plan takes.
    ///
    /// # Safety
    /// The packing was made for the view, and the context has the workspace in which it was reserved.
    unsafe fn prepare(&self, context: &Context<'_>) -> Address {
        let Some((packing, offset)) = &self.packed else { return self.view.base() };
        let packed = context.shared(*offset);
        // SAFETY: the caller upholds this function's contract.
        unsafe { packing.pack(context.engine, self.view.start(), packed) };
        packed
    }
}

struct ScaleAndMask {
    scale: f32,
    causal: bool,
    query_count: usize,
    key_count: usize,
}

impl ScoreMod for ScaleAndMask {
    fn visible_keys(&self, rows: Range<usize>) -> Range<usize> {
        let last_query = rows.map(|row| row % self.query_count).max().filter(|_| self.causal);
        0..last_query.map_or(self.key_count, |query| self.key_count - self.query_count + query + 1)
    }

    unsafe fn apply(&self, _thread: usize, region: &Region, scores: Plane, multiply: &dyn Fn(&OutputBlock)) {
        multiply(&OutputBlock::new(scores, PostOps { scale: Some(Term::Number(self.scale)), ..PostOps::default() }));
        if !self.causal {
            return;
        }
        for (index, row) in region.rows.clone().enumerate() {
            let visible_keys = self.key_count - self.query_count + row % self.query_count + 1;
            let first_masked = visible_keys.saturating_sub(region.columns.start).min(region.columns.len());
            // SAFETY: by the caller's contract, the scores hold the region and are this thread's own.
            let row_scores =
                unsafe { std::slice::from_raw_parts_mut(scores.at::<f32>(index, 0), region.columns.len()) };
            row_scores[first_masked..].fill(f32::NEG_INFINITY);
        }
    }
}
