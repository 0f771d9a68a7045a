//! Multi-head attention, with grouped queries (GQA), RoPE and a KV cache.

use ferrule_graph::{Array, AttentionMask, DType, Result, Size, Var};

use crate::linear::{affine, linear_with};
use crate::scope::fixed_size;
use crate::{Init, Rope, Scope, ensure, kv_cache, rms_norm};

/// The score of padding. It is finite, so that a query that sees only padding gets neither NaN nor a NaN gradient.
const PADDING_SCORE: f64 = -1e9;

/// The settings of an [`attention`] layer: `Attention::new(9).causal().rope(Rope::new(1e5))`.
#[derive(Clone, Debug)]
pub struct Attention<'g> {
    heads: usize,
    kv_heads: Option<usize>,
    head_size: Option<usize>,
    scale: Option<f64>,
    rope: Option<Rope>,
    qk_norm: Option<f64>,
    is_gated: bool,
    mask: AttentionMask<'g>,
    bias: Option<Array<'g>>,
    padding_mask: Option<Array<'g>>,
    positions: Option<Array<'g>>,
    memory: Option<Array<'g>>,
}

impl<'g> Attention<'g> {
    /// Self-attention with so many query heads, in which each position sees all.
    pub fn new(heads: usize) -> Self {
        Self {
            heads,
            kv_heads: None,
            head_size: None,
            scale: None,
            rope: None,
            qk_norm: None,
            is_gated: false,
            mask: AttentionMask::default(),
            bias: None,
            padding_mask: None,
            positions: None,
            memory: None,
        }
    }

    /// The number of heads of keys and values. Stored weights show it, and new ones otherwise have one for each query head.
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        Self { kv_heads: Some(kv_heads), ..self }
    }

    /// The features of a head. Stored weights show it, and in new ones the heads otherwise share the input's features.
    pub fn head_size(self, head_size: usize) -> Self {
        Self { head_size: Some(head_size), ..self }
    }

    /// The factor of the scores, if it is not `1 / √head_size`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Lets no position see a later one.
    pub fn causal(mut self) -> Self {
        self.mask.is_causal = true;
        self
    }

    /// Lets each position see only itself and those before it, at most so many in all: a sliding window.
    pub fn window(mut self, positions: usize) -> Self {
        self.mask.window = Some(positions);
        self.causal()
    }

    /// Bounds the scores, which become `cap · tanh(score / cap)`.
    pub fn soft_cap(mut self, cap: f64) -> Self {
        self.mask.soft_cap = Some(cap);
        self
    }

    /// Turns queries and keys by their positions.
    pub fn rope(self, rope: Rope) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Applies the RMS norms `q_norm` and `k_norm` to each head, before RoPE.
    pub fn qk_norm(self, epsilon: f64) -> Self {
        Self { qk_norm: Some(epsilon), ..self }
    }

    /// Has `q_proj` give a gate after each head's query, whose sigmoid scales that head's result.
    pub fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    /// Adds `bias` to the scores, which are `[batch, heads, queries, keys]`.
    pub fn bias(self, bias: impl Into<Array<'g>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Hides each key for which `mask`, of `[batch, keys]`, is 0 or false. It covers the cached keys too.
    pub fn padding_mask(self, mask: impl Into<Array<'g>>) -> Self {
        Self { padding_mask: Some(mask.into()), ..self }
    }

    /// The positions for RoPE, as a vector or `[batch, positions]`. Otherwise they count on from the cache's length.
    pub fn positions(self, positions: impl Into<Array<'g>>) -> Self {
        Self { positions: Some(positions.into()), ..self }
    }

    /// Cross-attention: keys and values come from `memory`, and are not cached.
    pub fn over(self, memory: impl Into<Array<'g>>) -> Self {
        Self { memory: Some(memory.into()), ..self }
    }

    /// The queries, keys and values, with their heads side by side, and the size of a head.
    fn project(&self, x: Var<'g>, scope: &Scope<'g>) -> Result<([Var<'g>; 3], usize)> {
        let memory = self.memory.map_or(Ok(x), Array::var)?;
        let features = fixed_size(x, -1)?;
        let stored_rows = |name: &str| scope.stored(name).and_then(|weight| weight.shape().first().copied());
        let width = stored_rows("q_proj.weight").map_or(features, |rows| rows / self.query_parts());
        let divides = self.heads > 0 && (self.head_size.is_some() || width % self.heads == 0);
        ensure!(divides, "{width} features are not {} equal heads", self.heads);
        let head_size = self.head_size.unwrap_or(width / self.heads);
        ensure!(head_size > 0, "a head needs features");
        let sources = [x, memory, memory];
        if scope.has("in_proj_weight") {
            let unused = Init::Constant(0.0);
            let weights = scope.find("in_proj_weight", &[Some(3 * features), Some(features)], unused)?.chunk::<3>(0)?;
            let biases = if scope.wants_bias("in_proj_bias", "in_proj_weight", false) {
                scope.find("in_proj_bias", &[Some(3 * features)], unused)?.chunk::<3>(0)?.map(Some)
            } else {
                [None; 3]
            };
            let [queries, keys, values] = [0, 1, 2].map(|part| affine(sources[part], weights[part], biases[part]));
            return Ok(([queries?, keys?, values?], head_size));
        }
        let kv_heads =
            self.kv_heads.or(stored_rows("k_proj.weight").map(|rows| rows / head_size)).unwrap_or(self.heads);
        let projection = |part: usize, name: &str, heads: usize| {
            linear_with(sources[part].array(), &scope.at(name).features(heads * head_size), false).var()
        };
        let queries = projection(0, "q_proj", self.heads * self.query_parts())?;
        Ok(([queries, projection(1, "k_proj", kv_heads)?, projection(2, "v_proj", kv_heads)?], head_size))
    }

    /// How many vectors of a head's size `q_proj` gives for each head.
    fn query_parts(&self) -> usize {
        1 + usize::from(self.is_gated)
    }

    fn score_bias(&self, dtype: DType) -> Result<Option<Var<'g>>> {
        let bias = self.bias.map(Array::var).transpose()?;
        let Some(mask) = self.padding_mask.map(Array::var).transpose()? else { return Ok(bias) };
        ensure!(mask.rank() == 2, "a padding mask is a batch of rows, not {}", mask.shape());
        let zero = mask.builder().scalar(dtype, 0)?;
        let padding = mask.cast(DType::Bool)?.select(zero, PADDING_SCORE)?.unsqueeze(1)?.unsqueeze(1)?;
        bias.map_or(Ok(padding), |bias| padding + bias.widened()).map(Some)
    }

    fn apply(&self, x: Var<'g>, scope: &Scope<'g>) -> Result<Var<'g>> {
        ensure!(x.rank() == 3, "{} is not a batch, positions and features", x.shape());
        let ([queries, keys, values], head_size) = self.project(x, scope)?;
        let [keys, values] = [keys, values].map(|all| all.split_heads(all.size(-1)? / head_size));
        let parts = queries.split_heads(self.heads)?.chunks(-1, self.query_parts())?;
        let paged_cache = scope.paged_cache.filter(|_| self.memory.is_none());
        let positions = match (self.positions, paged_cache) {
            (Some(positions), _) => positions.var()?,
            (None, Some(cache)) => cache.positions(),
            (None, None) => (scope.builder().iota(x.size(1)?)? + scope.past())?,
        };
        let prepare = |heads: Var<'g>, norm: &str| {
            let heads = self.qk_norm.map_or(heads.array(), |epsilon| rms_norm(heads, scope.at(norm), epsilon));
            self.rope.as_ref().map_or(heads, |rope| rope.apply(heads, positions)).var()
        };
        let queries = prepare(parts[0], "q_norm")?;
        let mut rows = [prepare(keys?, "k_norm")?, values?];
        let mut mask = self.mask;
        mask.bias = self.score_bias(queries.widened()?.dtype())?;
        if scope.has("sinks") {
            ensure!(mask.bias.is_none(), "sinks cannot be combined with a bias or a padding mask");
            mask.sinks = Some(scope.find("sinks", &[Some(self.heads)], Init::Constant(0.0))?);
        }
        if let Some(cache) = paged_cache {
            ensure!(mask.is_causal, "a paged cache needs causal attention");
            rows = cache.extended(scope, rows, &mut mask)?;
        } else {
            for (rows, kind) in rows.iter_mut().zip(["key", "value"]) {
                if self.memory.is_none() {
                    *rows = kv_cache::extended(scope, kind, *rows)?;
                }
                if mask.sinks.is_some() {
                    *rows = rows.pad(&[0, 0, 1, 0].map(|before| (before.into(), Size::ZERO)), 0)?;
                }
            }
        }
        let scale = self.scale.unwrap_or((head_size as f64).sqrt().recip());
        let mut mixed = queries.masked_attention(rows[0], rows[1], scale, &mask)?;
        if let Some(gates) = parts.get(1) {
            mixed = (mixed * gates.sigmoid())?;
        }
        let mixed = mixed.merge_heads()?;
        let output = if scope.has("out_proj.weight") { "out_proj" } else { "o_proj" };
        linear_with(mixed.array(), &scope.at(output).features(fixed_size(x, -1)?), false).var()
    }
}

/// Attention over `[batch, positions, features]`, with its four projections. New ones have no bias. A stored
/// weight `sinks` is a score for each head that joins its softmax, and has no value.
///
/// In a scope [`with_cache`](Scope::with_cache), `x` holds only the new positions.
#[doc(alias("multi_head_attention", "self_attention", "cross_attention"))]
pub fn attention<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, attention: &Attention<'g>) -> Array<'g> {
    scope.layer("Attention", || {
        let has_norms = scope.has("q_norm.weight") || scope.has("k_norm.weight");
        ensure!(attention.qk_norm.is_some() || !has_norms, "the weights have norms of the heads: ask for `qk_norm`");
        attention.apply(x.into().var()?, &scope)
    })
}
