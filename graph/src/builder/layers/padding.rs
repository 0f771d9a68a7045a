//! Edge, reflect and wrap padding.

use crate::error::ensure;
use crate::{BinaryOp, Result, Size, Var};

/// The most axes that are padded by joining views, each of which triples their number.
const MAX_JOINED_AXES: usize = 3;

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
        let padded_axes = padding.iter().filter(|(before, after)| *before != 0 || *after != 0).count();
        let is_short = |amount: &Size, size: &Size| *amount == 0 || *(size - amount).bounds().start() > 0;
        let is_narrow =
            |((before, after), size): (&(Size, Size), Size)| is_short(before, &size) && is_short(after, &size);
        if padded_axes <= MAX_JOINED_AXES && padding.iter().zip(self.shape()).all(is_narrow) {
            return self.joined_with_borders(padding, mode, 0);
        }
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

    /// Pads the axes from `axis` on by less than their sizes. Each part is a view, and so is copied once.
    fn joined_with_borders(self, padding: &[(Size, Size)], mode: PadMode, axis: i64) -> Result<Self> {
        let Some((before, after)) = padding.get(axis as usize) else { return Ok(self) };
        if *before == 0 && *after == 0 {
            return self.joined_with_borders(padding, mode, axis + 1);
        }
        let size = self.size(axis)?;
        let repeated = |index: Size, times: &Size| {
            let mut shape = self.shape();
            shape[axis as usize] = times.clone();
            self.slice(axis, index, 1, 1)?.broadcast_to(shape)
        };
        let (front, back) = match mode {
            PadMode::Edge => (repeated(Size::ZERO, before), repeated(size - 1, after)),
            PadMode::Reflect => (self.slice(axis, before, before, -1), self.slice(axis, size - 2, after, -1)),
            PadMode::Symmetric => (self.slice(axis, before - 1, before, -1), self.slice(axis, size - 1, after, -1)),
            PadMode::Wrap => (self.slice(axis, size - before, before, 1), self.slice(axis, 0, after, 1)),
        };
        let mut parts = Vec::new();
        for part in [front?, self, back?] {
            parts.push(part.joined_with_borders(padding, mode, axis + 1)?);
        }
        self.builder.concat(&parts, axis)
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
