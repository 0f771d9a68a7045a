//! Working with strings.

use super::{Builder, Var};
use crate::{DType, Op, Result, Shape, Size, Tensor, Text, Tokenizer};

impl Builder {
    /// A constant string with no axes.
    pub fn string(&self, text: &str) -> Result<Var<'_>> {
        Ok(self.constant(Tensor::from_strings(Shape::scalar(), [text])?))
    }
}

impl Var<'_> {
    /// Applies `op` to each string. For [`Text::Equal`] and [`Text::Join`], this and the `other` input broadcast.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let words = g.constant(Tensor::from_strings([2], ["Cat", "DOG"])?);
    /// let plurals = words.text(Text::Lowercase, None)?.text(Text::Join, Some(g.string("s")?))?;
    /// assert_eq!(plurals.fix_value()?, Tensor::from_strings([2], ["cats", "dogs"])?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn text(self, op: Text, other: Option<Self>) -> Result<Self> {
        let mut inputs: Vec<Self> = [self].into_iter().chain(other).collect();
        if let (Text::Equal | Text::Join, Some(other)) = (&op, other) {
            let shape = self.builder.broadcast_shapes(&[self.shape(), other.shape()])?;
            inputs = vec![self.broadcast_to(&shape)?, other.broadcast_to(&shape)?];
        }
        let dtype = op.result().unwrap_or(DType::String);
        self.builder.node(Op::Text(op), &inputs, dtype, inputs[0].shape())
    }

    /// The tokens of each string along a new last axis, which is a new symbol, and their `I64` number. Short rows are
    /// filled with `padding`.
    pub fn tokenize(self, tokenizer: Tokenizer, padding: &str) -> Result<(Self, Self)> {
        let g = self.builder;
        let counts = self.text(Text::Count(tokenizer.clone()), None)?;
        let width = counts.reshape([Size::product(&self.shape())])?.max(&[0])?.relu()?.to_size()?;
        let shape = [&self.shape()[..], &[width]].concat();
        let tokens =
            g.node(Op::Text(Text::Split(tokenizer)), &[self, g.string(padding)?], DType::String, shape.into())?;
        Ok((tokens, counts))
    }

    /// [`select`](Self::select) for strings.
    pub(super) fn select_text(self, then: Self, otherwise: Self) -> Result<Self> {
        let g = self.builder;
        let shape = g.broadcast_shapes(&[self.shape(), then.shape(), otherwise.shape()])?;
        let both = g.stack(&[otherwise.broadcast_to(&shape)?, then.broadcast_to(&shape)?], 0)?;
        both.gather_elements(0, self.cast(DType::I64)?.broadcast_to(&shape)?.unsqueeze(0)?)?.squeeze(&[0])
    }
}
