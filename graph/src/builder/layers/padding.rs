//! Edge, reflect and wrap padding.

use crate::error::ensure;
use crate::{BinaryOp, Result, Size, Var};

/// What lies beyond the ends of an axis `a b c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// `a a | a b c | c c`.
    Edge,
    /// `c b | a b c | b a`.
    Reflect,
    /// `b a | a b c | c b`.
    Symmetric,
    /// `b c | a b c | a b`.
    Wrap,
}

impl Var<'_> {
    /// Like [`pad`](Self::pad), but fills with the tensor's own elements as `mode` says. The padding may be longer than
    /// the axis.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1, 2, 3]));
    /// let padded = x.pad_with(&[(2.into(), 1.into())], PadMode::Reflect)?;
    /// assert_eq!(padded.fix_value()?.to_vec::<i32>()?, [3, 2, 1, 2, 3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn pad_with(self, padding: &[(Size, Size)], mode: PadMode) -> Result<Self> {
        let g = self.builder;
        ensure!(padding.len() == self.rank(), "{} pairs of padding do not fit {}", padding.len(), self.display_shape());
        let mut x = self;
        for (axis, (before, after)) in (0..).zip(padding) {
            if *before == 0 && *after == 0 {
                continue;
            }
            let size = x.size(axis)?;
            ensure!(g.assume_at_most(1, &size), "cannot extend the empty axis {axis} of {}", x.display_shape());
            let indices = (g.iota(&size + before + after)? - before.clone())?;
            x = x.gather(axis, indices.map_inside(size, mode)?)?;
        }
        Ok(x)
    }

    /// These integers modulo a positive size, from 0 up.
    pub(super) fn wrapped(self, size: Size) -> Result<Self> {
        let rest = self.unchecked_binary(BinaryOp::Rem, size.clone())?;
        (rest + size.clone())?.unchecked_binary(BinaryOp::Rem, size)
    }

    /// Maps these indices, which may be out of range, to those in `0..size` that `mode` reads for them.
    pub(super) fn map_inside(self, size: Size, mode: PadMode) -> Result<Self> {
        match mode {
            PadMode::Edge => self.clamp(0, size - 1),
            PadMode::Wrap => self.wrapped(size),
            PadMode::Symmetric => {
                let phase = self.map_inside(&size * 2, PadMode::Wrap)?;
                phase.minimum(self.builder.size(size * 2 - 1)? - phase)
            }
            PadMode::Reflect => {
                let period = ((size - 1) * 2).max(1);
                let phase = self.abs()?.unchecked_binary(BinaryOp::Rem, period.clone())?;
                phase.minimum(self.builder.size(period)? - phase)
            }
        }
    }
}
