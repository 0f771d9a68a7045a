//! Operators whose result's size depends on values. Each counts what it selects, and that count becomes a symbol.

use ferrule_graph::{BinaryOp, DType, Result, Size, Text, Var, shape};

use super::{Operator, many, one};
use crate::error::ensure;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("NonZero", |c| non_zero(c.input(0)?)),
    one("Compress", compress),
    many("Unique", unique),
    one("NonMaxSuppression", non_max_suppression),
];

/// The coordinates of the elements that are not zero, one axis to a row.
fn non_zero(x: Var<'_>) -> Result<Var<'_>> {
    let mut rest = x.nonzero()?.unsqueeze(0)?;
    let mut coordinates = vec![rest.slice(0, 0, 0, 1)?];
    for axis in 1..x.rank() {
        let stride = Size::product(&x.shape()[axis..]).max(1);
        let coordinate = (rest / stride.clone())?;
        rest = (rest - coordinate * stride)?;
        coordinates.push(coordinate);
    }
    if x.rank() > 0 {
        coordinates.push(rest);
    }
    x.builder().concat(&coordinates, 0)
}

/// The input and the axis to work along; without an axis, the input is flattened.
fn along_axis<'g>(c: &Call<'_, 'g>) -> Result<(Var<'g>, i64)> {
    let x = c.input(0)?;
    c.optional_int("axis")?.map_or_else(|| Ok((x.reshape([-1])?, 0)), |axis| Ok((x, axis)))
}

fn compress<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let (x, axis) = along_axis(c)?;
    x.gather(axis, c.ranked(1, 1)?.nonzero()?)
}

/// Finds the slices that are the first of their kind, and sorts only those.
fn unique<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let (x, axis) = along_axis(c)?;
    let first = x.axis(axis)?;
    let len = x.size(axis)?;
    let slices =
        x.permute(&[first].into_iter().chain((0..x.rank()).filter(|&other| other != first)).collect::<Vec<_>>())?;
    let rows = slices.reshape(shape![len, Size::product(&slices.shape()[1..])])?;
    let rows = if rows.dtype() == DType::String { rows.text(Text::Rank, None)? } else { rows };
    let all = c.g.iota(&len)?;
    let origins = rows.first_occurrence()?;
    let mut firsts = origins.equal(all)?.nonzero()?;
    if c.flag("sorted", true)? {
        firsts = firsts.gather(0, rows.gather(0, firsts)?.argsort_rows()?)?;
    }
    let kinds = c.g.iota(firsts.size(0)?)?;
    let inverse = all.scatter(0, firsts, kinds, None)?.gather(0, origins)?;
    let zeros = c.g.full(DType::I64, kinds.shape(), 0)?;
    let counts = zeros.scatter(0, inverse, c.g.full(DType::I64, [len], 1)?, Some(BinaryOp::Add))?;
    Ok(vec![x.gather(axis, firsts)?, firsts, inverse, counts])
}

fn non_max_suppression<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let setting = |index: usize, dtype: DType| {
        let given = c.optional(index)?.filter(|setting| Size::product(&setting.shape()) != 0);
        given.map(|setting| setting.reshape([0; 0])?.cast(dtype)).transpose()
    };
    let boxes = c.ranked(0, 3)?.cast(DType::F32)?;
    let scores = c.ranked(1, 3)?.cast(DType::F32)?;
    let fits =
        boxes.shape().iter().zip([scores.size(0)?, scores.size(2)?, 4.into()]).all(|(a, b)| c.g.assume_equal(a, b));
    ensure!(
        fits,
        "boxes {} do not fit scores {}",
        c.g.display_shape(&boxes.shape()),
        c.g.display_shape(&scores.shape())
    );
    let [a, b] = boxes.chunk(2)?;
    let corners = if c.flag("center_point_box", false)? {
        [(a - b * 0.5)?, (a + b * 0.5)?]
    } else {
        [a.minimum(b)?, a.maximum(b)?]
    };
    let is_in = setting(4, DType::F32)?.map_or_else(|| scores.equal(scores), |least| scores.greater(least))?;
    let scores = is_in.select(scores.maximum(f32::MIN)?, f64::NEG_INFINITY)?;
    let limit = setting(2, DType::I64)?.map_or_else(|| c.g.size(0), Ok)?.clamp(0, i32::MAX)?.to_size()?;
    let threshold = setting(3, DType::F32)?.map_or_else(|| c.g.scalar(DType::F32, 0), Ok)?;
    let picks = c.g.concat(&corners, 2)?.non_max_suppression(scores, threshold, limit)?;

    let is_picked = picks.greater_or_equal(0)?;
    let places = non_zero(is_picked)?;
    let indices = picks.flatten(0, 2)?.gather(0, is_picked.nonzero()?)?.cast(DType::I64)?;
    c.g.stack(&[places.i(0)?, places.i(1)?, indices], 1)
}
