//! Attention over `[batch, heads, positions, features]`, and rotary position embeddings (RoPE).

use crate::error::ensure;
use crate::{Result, Size, Tensor, Var, shape};

impl Var<'_> {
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
        self.in_full_precision(|queries| {
            let scores = (queries.grouped_matmul(keys.widened()?.transpose(-1, -2)?)? * scale)?;
            let logits = bias.map_or(Ok(scores), |bias| scores + bias.widened())?;
            logits.softmax(-1)?.grouped_matmul(values.widened()?)
        })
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

fn pair_axis(interleaved: bool) -> i64 {
    if interleaved { -1 } else { -2 }
}
