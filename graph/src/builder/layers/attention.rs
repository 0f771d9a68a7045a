//! Attention over `[batch, heads, positions, features]`, and rotary position embeddings.

use crate::error::ensure;
use crate::{Result, Size, Tensor, Var, shape};

impl Var<'_> {
    /// `softmax(scale · self · keysᵀ + bias) · values`. Keys and values may have fewer heads than these queries:
    /// each then serves a run of adjacent ones. Halves are rounded only at the end.
    pub fn attention(self, keys: Self, values: Self, scale: f64, bias: Option<Self>) -> Result<Self> {
        self.in_full_precision(|queries| {
            let scores = (queries.grouped_matmul(keys.widened()?.transpose(-1, -2)?)? * scale)?;
            let logits = bias.map_or(Ok(scores), |bias| scores + bias.widened())?;
            logits.softmax(-1)?.grouped_matmul(values.widened()?)
        })
    }

    /// The product of each head's matrices, where each head of `other` serves a run of these and is not repeated.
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

    /// Rotates pairs of the first features by angles whose cosines and sines lie along the last axes of `cos` and
    /// `sin`. A pair is two neighbours if `interleaved`, and else one from each half. Later features stay.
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
