//! The terms of a value's gradient, and their sum.
//!
//! A reader of a small part of a value gives a term that is zero elsewhere. Writing each out in full would cost the size
//! of the whole value, and so be quadratic for a value that is read piece by piece. So such terms keep their form until
//! all are there, and are then joined at once.

use std::collections::BTreeMap;

use ferrule_runtime::graph::{BinaryOp, DType, Op, Result, Size, Var, View};

use super::movement::pad_axis;
use super::{accumulate, zeros_like};

/// One term of the gradient of a value.
#[derive(Clone)]
pub(super) enum Term<'g> {
    /// It has the value's shape.
    Dense(Var<'g>),
    /// It is `gradient` from `start` on along `axis`.
    Slice { axis: usize, start: Size, gradient: Var<'g> },
    /// It is `gradient` at `indices`, a vector, along `axis`. Those that repeat add up.
    Rows { axis: usize, indices: Var<'g>, gradient: Var<'g> },
    /// The value is a matrix, and the term is `leftᵀ · gradient`.
    Product { left: Var<'g>, gradient: Var<'g> },
    /// The value is a branch or a loop, and this is the gradient of one of its results.
    Result { index: usize, gradient: Var<'g> },
}

impl<'g> Term<'g> {
    /// The term of a gather from `value`.
    pub(super) fn gathered(value: Var<'g>, axis: usize, indices: Var<'g>, gradient: Var<'g>) -> Result<Self> {
        let mut shape = value.shape();
        shape[axis] = Size::product(&indices.shape());
        Ok(Self::Rows { axis, indices: indices.reshape([&shape[axis]])?, gradient: gradient.reshape(shape)? })
    }

    /// A slice as the rows that it stands for.
    pub(super) fn by_rows(self) -> Result<Self> {
        let Self::Slice { axis, start, gradient } = self else { return Ok(self) };
        let indices = (gradient.builder().iota(&gradient.shape()[axis])? + start)?;
        Ok(Self::Rows { axis, indices, gradient })
    }

    /// Whether it is better to keep the term as it is than to write it out now.
    pub(super) fn is_compact(&self) -> bool {
        match self {
            Self::Dense(_) => false,
            Self::Product { left, gradient } => {
                let [rows, inputs, outputs] =
                    [&left.shape()[0], &left.shape()[1], &gradient.shape()[1]].map(Size::estimate);
                rows.saturating_mul(inputs + outputs) < inputs.saturating_mul(outputs) / 2
            }
            _ => true,
        }
    }
}

/// The sum of the `terms` of `value`'s gradient.
pub(super) fn sum<'g>(value: Var<'g>, terms: Vec<Term<'g>>) -> Result<Var<'g>> {
    let g = value.builder();
    let mut total = None;
    let mut slices: BTreeMap<usize, Vec<(Size, Var<'g>)>> = BTreeMap::new();
    let mut rows: BTreeMap<usize, Vec<(Var<'g>, Var<'g>)>> = BTreeMap::new();
    let mut products = Vec::new();
    for term in terms {
        match term {
            Term::Dense(gradient) | Term::Result { gradient, .. } => total = Some(accumulate(total, gradient)?),
            Term::Slice { axis, start, gradient } => slices.entry(axis).or_default().push((start, gradient)),
            Term::Rows { axis, indices, gradient } => rows.entry(axis).or_default().push((indices, gradient)),
            Term::Product { left, gradient } => products.push((left, gradient)),
        }
    }
    if !products.is_empty() {
        let (lefts, gradients): (Vec<_>, Vec<_>) = products.into_iter().unzip();
        total = Some(accumulate(total, product(value, g.concat(&lefts, 0)?, g.concat(&gradients, 0)?)?)?);
    }
    for (axis, mut slices) in slices {
        total = Some(accumulate(total, side_by_side(value, axis, &mut slices)?)?);
        for (start, gradient) in slices {
            if let Term::Rows { indices, .. } = (Term::Slice { axis, start, gradient }).by_rows()? {
                rows.entry(axis).or_default().push((indices, gradient));
            }
        }
    }
    let mut total = total.map_or_else(|| zeros_like(value), Ok)?;
    for (axis, rows) in rows {
        let (mut indices, gradients): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        if indices.iter().any(|own| own.dtype() != indices[0].dtype()) {
            indices = indices.iter().map(|own| own.cast(DType::I64)).collect::<Result<_>>()?;
        }
        let updates = g.concat(&gradients, axis as i64)?;
        total = total.scatter(axis as i64, g.concat(&indices, 0)?, updates, Some(BinaryOp::Add))?;
    }
    Ok(total)
}

/// `leftᵀ · gradient`, with the same memory layout as `matrix`.
fn product<'g>(matrix: Var<'g>, left: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    match matrix.op() {
        Op::View(View::Permute(_)) => gradient.transpose(0, 1)?.matmul(left)?.transpose(0, 1),
        _ => left.transpose(0, 1)?.matmul(gradient),
    }
}

/// Joins as many of the `slices` as are known not to overlap, with zeros between them, and leaves the others.
fn side_by_side<'g>(value: Var<'g>, axis: usize, slices: &mut Vec<(Size, Var<'g>)>) -> Result<Var<'g>> {
    slices.sort_by_cached_key(|(start, _)| start.estimate());
    let mut parts = Vec::new();
    let mut end: Option<Size> = None;
    for (start, gradient) in std::mem::take(slices) {
        if end.as_ref().is_some_and(|end| *(&start - end).bounds().start() < 0) {
            slices.push((start, gradient));
        } else {
            end = Some(&start + &gradient.shape()[axis]);
            parts.push((start, gradient));
        }
    }
    let mut padded = Vec::new();
    let mut filled = Size::ZERO;
    for (position, (start, gradient)) in parts.iter().enumerate() {
        let is_last = position + 1 == parts.len();
        let end = if is_last { value.shape()[axis].clone() } else { start + &gradient.shape()[axis] };
        padded.push(pad_axis(*gradient, axis, start - &filled, &end - &filled, 0.0)?);
        filled = end;
    }
    value.builder().concat(&padded, axis as i64)
}
