//! Attention over `[batch, heads, positions, features]`, and rotary position embeddings (RoPE).

use crate::error::ensure;
use crate::{BinaryOp, DType, Instr, Op, Program, Result, Scalar, Size, Tensor, UnaryOp, Var, View, shape};

/// Which keys a query sees, and what else happens to its scores. The default changes nothing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AttentionMask<'g> {
    /// It is added to the scores, and broadcasts to `[batch, heads, queries, keys]`.
    pub bias: Option<Var<'g>>,
    /// Whether a query sees no later key. The queries are the last positions of the keys, as with a KV cache.
    pub is_causal: bool,
    /// With a causal mask, the end of each query's keys, as integers of `[batch, queries]`. It is for a batch whose
    /// sequences differ in length, and takes the place of the rule that the queries come last.
    pub key_ends: Option<Var<'g>>,
    /// With a causal mask, the most keys that a query sees, its own included: a sliding window.
    pub window: Option<usize>,
    /// A bound on the scores, which become `cap · tanh(score / cap)` before the bias.
    pub soft_cap: Option<f64>,
    /// For attention sinks: a score for each head, which replaces that of the first key. Every query sees that key, and
    /// its value should be zero.
    pub sinks: Option<Var<'g>>,
}

impl<'g> Var<'g> {
    /// Scaled dot-product attention, `softmax(scale · self · keysᵀ + bias) · values`, where `self` is the queries. All
    /// are `[batch, heads, positions, features]`.
    ///
    /// Keys and values may have fewer heads than the queries, as in grouped-query attention (GQA): each KV head then
    /// serves a group of adjacent query heads. A mask is a `bias` of minus infinity. F16 and BF16 are computed in F32
    /// and rounded once.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// // One query and two keys. The scores are equal, so the result is the mean of the values.
    /// let queries = g.constant(Tensor::new([1, 1, 1, 2], vec![1.0f32, 1.0])?);
    /// let keys = g.constant(Tensor::new([1, 1, 2, 2], vec![1.0f32, 0.0, 0.0, 1.0])?);
    /// let values = g.constant(Tensor::new([1, 1, 2, 1], vec![10.0f32, 20.0])?);
    /// assert_eq!(queries.attention(keys, values, 0.5, None)?.fix_value()?.to_vec::<f32>()?, [15.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("sdpa", "scaled_dot_product_attention", "gqa"))]
    pub fn attention(self, keys: Self, values: Self, scale: f64, bias: Option<Self>) -> Result<Self> {
        self.masked_attention(keys, values, scale, &AttentionMask { bias, ..AttentionMask::default() })
    }

    /// Like [`attention`](Self::attention), with a causal mask or a window. Those take no memory for each pair of
    /// positions, and kernels skip the keys that they hide.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let zeros = g.full(DType::F32, [1, 1, 3, 1], 0)?;
    /// let values = g.constant(Tensor::new([1, 1, 3, 1], vec![2.0f32, 4.0, 8.0])?);
    /// let mut mask = AttentionMask::default();
    /// mask.is_causal = true;
    /// mask.window = Some(2);
    /// assert_eq!(zeros.masked_attention(zeros, values, 1.0, &mask)?.fix_value()?.to_vec::<f32>()?, [2.0, 3.0, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn masked_attention(self, keys: Self, values: Self, scale: f64, mask: &AttentionMask<'g>) -> Result<Self> {
        ensure!(
            mask.window.is_none_or(|window| window > 0 && mask.is_causal),
            "a window needs a causal mask and a key"
        );
        self.in_full_precision(|queries| {
            let g = self.builder;
            let keys = keys.widened()?;
            let values = values.widened()?;
            let products = queries.grouped_matmul(keys.transpose(-1, -2)?)?;
            let mut bounds = if mask.is_causal { Some(products.key_bounds(mask)?) } else { None };
            let mut scores = (products * scale)?;
            if let Some(cap) = mask.soft_cap {
                scores = ((scores / cap)?.tanh()? * cap)?;
            }
            let bias = mask.bias.map(Var::widened).transpose()?;
            if let Some(bias) = bias {
                scores = (scores + bias)?;
            }
            let mut operands: Vec<Self> = bias.into_iter().collect();
            if let Some([first, end]) = bounds {
                let [position, first, end] = [g.iota(keys.size(2)?)?, first, end].map(|x| x.cast(DType::F32));
                let [position, first, end] = [position?, first?, end?];
                scores = position.less(end)?.and(first.less_or_equal(position))?.select(scores, f64::NEG_INFINITY)?;
                operands.extend([position, end]);
                operands.extend(mask.window.map(|_| first));
            }
            if let Some(sinks) = mask.sinks {
                let is_sink = g.iota(keys.size(2)?)?.less(1)?;
                let sinks = sinks.cast(DType::F32)?.reshape([-1, 1, 1])?;
                scores = is_sink.select(sinks.cast(scores.dtype())?, scores)?;
                operands.extend([is_sink, sinks]);
                if let Some([first, _]) = &mut bounds {
                    *first = g.scalar(DType::I64, 0)?;
                }
            }
            let spelled_out = scores.softmax(-1)?.grouped_matmul(values)?;

            // One operation takes only a constant group of heads, and broadcasts nothing but the mask.
            let repeats =
                |shape: &[Size]| shape.iter().rev().zip(products.shape().iter().rev()).all(|(a, b)| *a == 1 || a == b);
            let is_regular = queries.dtype() == DType::F32
                && keys.shape()[..3] == values.shape()[..3]
                && keys.size(0)? == queries.size(0)?
                && (queries.size(1)? == keys.size(1)?
                    || (queries.size(1)? / keys.size(1)?).known().is_some_and(|n| n > 0))
                && scores.shape() == products.shape()
                && operands.iter().all(|operand| repeats(&operand.shape()));
            if !is_regular {
                return Ok(spelled_out);
            }
            for bound in bounds.into_iter().flatten() {
                operands.push(bound.cast(DType::I32)?);
            }
            let (keys, values) = keys.without_repeated_heads(values)?;
            let scores = mask.program(scale);
            let op = Op::Attention { scores, safe_softmax: false, has_key_bounds: mask.is_causal, has_slots: false };
            g.node(op, &[vec![queries, keys, values], operands].concat(), DType::F32, spelled_out.shape())
        })
    }

    /// For causal scores of this shape, the first key of each query and the end of its keys, as `I64` columns.
    fn key_bounds(self, mask: &AttentionMask<'g>) -> Result<[Self; 2]> {
        let g = self.builder;
        let end = match mask.key_ends {
            Some(ends) => {
                ensure!(ends.rank() == 2, "the ends of the keys are a batch of rows, not {}", ends.display_shape());
                ends.cast(DType::I64)?.unsqueeze(1)?.unsqueeze(3)?
            }
            None => {
                let queries = self.size(2)?;
                let keys = self.size(3)?;
                let fits = g.assume_at_most(&queries, &keys);
                ensure!(fits, "a causal mask needs a key for each query: {}", self.display_shape());
                (g.iota(&queries)?.unsqueeze(1)? + (keys - queries + 1))?
            }
        };
        let first = match mask.window {
            Some(window) => (end - Size::from(window))?.relu()?,
            None => g.scalar(DType::I64, 0)?,
        };
        Ok([first, end])
    }

    /// These keys and `values` with each head once, if both repeat their heads as the `repeat_kv` of GQA does.
    pub fn without_repeated_heads(self, values: Self) -> Result<(Self, Self)> {
        let distinct = self.distinct_heads()?.zip(values.distinct_heads()?);
        Ok(distinct.filter(|(keys, values)| keys.size(-3).ok() == values.size(-3).ok()).unwrap_or((self, values)))
    }

    fn distinct_heads(self) -> Result<Option<Self>> {
        let repeated = match self.op_and_input() {
            (Op::View(View::Reshape), Some(source)) if source.rank() == self.rank() + 1 => source,
            _ => self,
        };
        let (Op::View(View::Broadcast), Some(source)) = repeated.op_and_input() else { return Ok(None) };
        let heads = self.axis(-3)?;
        let mut shape = self.shape();
        let mut once = repeated.shape();
        once[repeated.rank() - 3] = Size::ONE;
        shape[heads] = once[heads].clone();
        let fits =
            source.shape() == once && shape[..heads] == once[..heads] && shape[heads + 1..] == once[once.rank() - 2..];
        let is_fixed =
            self.size(-3)?.known().zip(shape[heads].known()).is_some_and(|(all, distinct)| all * distinct > 0);
        if !fits || !is_fixed {
            return Ok(None);
        }
        Ok(Some(source.apply_view(View::Reshape, shape)?))
    }

    /// A matmul for each head of `[batch, heads, rows, columns]`. As in GQA, each head of `other` serves a group of
    /// adjacent heads of `self`, without being repeated in memory.
    pub fn grouped_matmul(self, other: Self) -> Result<Self> {
        let a = self.shape();
        let b = other.shape();
        ensure!(
            a.rank() == 4 && b.rank() == 4,
            "attention needs 4 axes, not {} and {}",
            self.display_shape(),
            other.display_shape()
        );
        if a[1] == b[1] {
            return self.matmul(other);
        }
        let group_size = &a[1] / &b[1];
        let fits = self.builder.assume_equal(&group_size * &b[1], &a[1]);
        ensure!(fits, "the heads of {} cannot share those of {}", self.display_shape(), other.display_shape());
        self.reshape(shape![a[0], b[1], group_size * &a[2], a[3]])?
            .matmul(other)?
            .reshape(shape![a[0], a[1], a[2], b[3]])
    }

    /// Turns `[batch, positions, heads·features]` into `[batch, heads, positions, features]`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.input("x", DType::F32, [1, 5, 12])?;
    /// assert_eq!(x.split_heads(3)?.shape(), shape![1, 3, 5, 4]);
    /// assert_eq!(x.split_heads(3)?.merge_heads()?.shape(), x.shape());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn split_heads(self, heads: impl Into<Size>) -> Result<Self> {
        let heads = heads.into();
        let shape = self.shape();
        ensure!(shape.rank() == 3, "{} is not a batch, positions and features", self.display_shape());
        self.reshape(shape![shape[0], shape[1], heads, &shape[2] / &heads])?.transpose(1, 2)
    }

    /// The inverse of [`split_heads`](Self::split_heads).
    pub fn merge_heads(self) -> Result<Self> {
        self.transpose(1, 2)?.reshape([self.size(0)?, self.size(2)?, self.size(1)? * self.size(3)?])
    }

    /// Rotary position embedding (RoPE). Rotates pairs of the leading features by angles whose cosines and sines lie
    /// along the last axes of `cos` and `sin`. A pair is two neighbours if `interleaved`, and otherwise one feature
    /// from each half. Features beyond the pairs are unchanged.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// // A quarter turn of the pair (1, 2).
    /// let x = g.constant(Tensor::vector(vec![1.0f32, 2.0]));
    /// let cos = g.constant(Tensor::vector(vec![0.0f32]));
    /// let sin = g.constant(Tensor::vector(vec![1.0f32]));
    /// assert_eq!(x.rotary(cos, sin, true)?.fix_value()?.to_vec::<f32>()?, [-2.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "rope")]
    pub fn rotary(self, cos: Self, sin: Self, interleaved: bool) -> Result<Self> {
        let rotating = cos.size(-1)? * 2;
        let axis = pair_axis(interleaved);
        let pairs = self.slice(-1, 0, &rotating, 1)?.in_pairs(interleaved)?;
        let rotated = pairs.rotated(cos.unsqueeze(axis)?, sin.unsqueeze(axis)?, interleaved)?;
        let rotated =
            rotated.reshape([&rotated.shape()[..rotated.rank() - 2], std::slice::from_ref(&rotating)].concat())?;
        self.builder.concat(&[rotated, self.slice(-1, &rotating, self.size(-1)? - &rotating, 1)?], -1)
    }

    /// Splits the last axis in two, of which one tells the members of a pair apart.
    fn in_pairs(self, interleaved: bool) -> Result<Self> {
        let pairs = self.size(-1)? / 2;
        let two = Size::from(2);
        self.reshape(
            [&self.shape()[..self.rank() - 1], &if interleaved { [pairs, two] } else { [two, pairs] }].concat(),
        )
    }

    /// RoPE as the formula `x · cos + rotate_half(x) · sin`, in one map. `cos` and `sin` broadcast to the shape of
    /// `self`, so they hold an angle for each feature and not for each pair. See [`rotary`](Self::rotary).
    pub fn rotary_elementwise(self, cos: Self, sin: Self, interleaved: bool) -> Result<Self> {
        let pairs = self.in_pairs(interleaved)?;
        let rotated = pairs.rotated(cos.in_pairs(interleaved)?, sin.in_pairs(interleaved)?, interleaved)?;
        rotated.reshape(self.shape())
    }

    /// Rotates features that are [in pairs](Self::in_pairs), in one map.
    fn rotated(self, cos: Self, sin: Self, interleaved: bool) -> Result<Self> {
        let flipped = self.flip(pair_axis(interleaved))?.widened()?;
        let shape = if interleaved { [1, 2] } else { [2, 1] };
        let signs = self.builder.constant(Tensor::from_fn(flipped.dtype(), shape, |i| 2 * i as i64 - 1)?);
        self.in_full_precision(|x| (x * cos.widened())? + (flipped * signs)? * sin.widened()?)
    }
}

impl AttentionMask<'_> {
    /// The program of the scores. Its operands are the bias, each key's position, and each query's end and first key,
    /// and then whether a key is the sink and the sink's score, as far as the mask has them.
    fn program(&self, scale: f64) -> Program {
        let mut program = Program::default();
        let mut push = |instr: Instr, dtype: DType| program.push(instr, dtype);
        let number = |value: f64| Instr::Const(Scalar::Float(value).cast(DType::F32));
        let product = push(Instr::Produced, DType::F32);
        let factor = push(number(scale / self.soft_cap.unwrap_or(1.0)), DType::F32);
        let mut score = push(Instr::Binary(BinaryOp::Mul, product, factor), DType::F32);
        if let Some(cap) = self.soft_cap {
            let bounded = push(Instr::Unary(UnaryOp::Tanh, score), DType::F32);
            let cap = push(number(cap), DType::F32);
            score = push(Instr::Binary(BinaryOp::Mul, bounded, cap), DType::F32);
        }
        if self.bias.is_some() {
            let bias = push(Instr::Operand(0), DType::F32);
            score = push(Instr::Binary(BinaryOp::Add, score, bias), DType::F32);
        }
        if self.is_causal {
            let operand = usize::from(self.bias.is_some());
            let position = push(Instr::Operand(operand), DType::F32);
            let end = push(Instr::Operand(operand + 1), DType::F32);
            let mut is_seen = push(Instr::Binary(BinaryOp::Less, position, end), DType::Bool);
            if self.window.is_some() {
                let first = push(Instr::Operand(operand + 2), DType::F32);
                let is_recent = push(Instr::Binary(BinaryOp::LessOrEqual, first, position), DType::Bool);
                is_seen = push(Instr::Binary(BinaryOp::And, is_seen, is_recent), DType::Bool);
            }
            let hidden = push(number(f64::NEG_INFINITY), DType::F32);
            score = push(Instr::Select(is_seen, score, hidden), DType::F32);
        }
        if self.sinks.is_some() {
            let causal = if self.is_causal { 2 + usize::from(self.window.is_some()) } else { 0 };
            let operand = usize::from(self.bias.is_some()) + causal;
            let is_sink = push(Instr::Operand(operand), DType::Bool);
            let sink = push(Instr::Operand(operand + 1), DType::F32);
            score = push(Instr::Select(is_sink, sink, score), DType::F32);
        }
        program.push_output(score);
        program
    }
}

fn pair_axis(interleaved: bool) -> i64 {
    if interleaved { -1 } else { -2 }
}
