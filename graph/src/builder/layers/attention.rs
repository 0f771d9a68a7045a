//! Attention over `[batch, heads, positions, features]`, and rotary position embeddings.

use crate::error::ensure;
use crate::{Result, Size, Var, shape};

impl Var<'_> {
    /// `softmax(scale · self · keysᵀ + bias) · values`. Keys and values may have fewer heads than these queries:
    /// each then serves a run of adjacent ones.
    pub fn attention(self, keys: Self, values: Self, scale: f64, bias: Option<Self>) -> Result<Self> {
        let scores = (self.matmul_by_heads(keys.transpose(-1, -2)?)? * scale)?;
        bias.map_or(Ok(scores), |bias| scores + bias)?.softmax(-1)?.matmul_by_heads(values)
    }

    /// The product of each head's matrices, where each head of `other` serves a run of these and is not repeated.
    pub fn matmul_by_heads(self, other: Self) -> Result<Self> {
        let (a, b) = (self.shape(), other.shape());
        ensure!(a.rank() == 4 && b.rank() == 4, "attention needs 4 axes, not {} and {}", self.shown(), other.shown());
        if a[1] == b[1] {
            return self.matmul(other);
        }
        let run = &a[1] / &b[1];
        let fits = self.builder.assume_equal(&run * &b[1], &a[1]);
        ensure!(fits, "the heads of {} cannot share those of {}", self.shown(), other.shown());
        self.reshape(shape![a[0], b[1], run * &a[2], a[3]])?.matmul(other)?.reshape(shape![a[0], a[1], a[2], b[3]])
    }

    /// Turns `[batch, positions, heads·features]` into `[batch, heads, positions, features]`.
    pub fn split_heads(self, heads: impl Into<Size>) -> Result<Self> {
        let (heads, shape) = (heads.into(), self.shape());
        ensure!(shape.rank() == 3, "{} is not a batch, positions and features", self.shown());
        self.reshape(shape![shape[0], shape[1], heads, &shape[2] / &heads])?.transpose(1, 2)
    }

    /// The inverse of [`split_heads`](Self::split_heads).
    pub fn merge_heads(self) -> Result<Self> {
        self.transpose(1, 2)?.reshape([self.size(0)?, self.size(2)?, self.size(1)? * self.size(3)?])
    }

    /// Rotates pairs of the first features by angles whose cosines and sines lie along the last axes of `cos` and
    /// `sin`. A pair is two neighbours if `interleaved`, and else one from each half. Later features stay.
    pub fn rotary(self, cos: Self, sin: Self, interleaved: bool) -> Result<Self> {
        let (g, pairs) = (self.builder, cos.size(-1)?);
        let (second_start, step) = if interleaved { (Size::ONE, 2) } else { (pairs.clone(), 1) };
        let (a, b) = (self.slice(-1, 0, &pairs, step)?, self.slice(-1, second_start, &pairs, step)?);
        let mut turned = vec![((a * cos)? - b * sin)?, ((a * sin)? + b * cos)?];
        if interleaved {
            let mut shape = turned[0].shape();
            shape[turned[0].axis(-1)?] = &pairs * 2;
            turned = vec![g.concat(&[turned[0].unsqueeze(-1)?, turned[1].unsqueeze(-1)?], -1)?.reshape(shape)?];
        }
        turned.push(self.slice(-1, &pairs * 2, self.size(-1)? - &pairs * 2, 1)?);
        g.concat(&turned, -1)
    }
}
