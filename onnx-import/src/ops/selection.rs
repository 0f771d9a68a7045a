//! Operators whose result's size depends on values. Each counts what it selects, and that count becomes a symbol.

use ferrule_graph::{BinaryOp, DType, ReduceOp, Result, Size, Var, shape};

use super::loops::while_loop;
use super::sampling::select_index;
use super::slicing::positions;
use super::{Operator, many, one};
use crate::error::ensure;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("NonZero", |c| non_zero(c.input(0)?)),
    one("Compress", compress),
    many("Unique", unique),
    one("NonMaxSuppression", non_max_suppression),
];

/// The row-major positions of the elements that are not zero.
fn set_positions(x: Var<'_>) -> Result<Var<'_>> {
    let g = x.builder();
    let len = Size::product(&x.shape());
    let is_set = x.cast(DType::Bool)?.reshape([&len])?;
    let ones = is_set.cast(DType::I64)?;
    let seen = ones.scan(BinaryOp::Add, 0)?;
    let count = ones.sum(&[0])?;
    let all = g.iota(&len)?;
    // The others go behind them, so that no place is written twice.
    let places = is_set.select((seen - 1)?, (count + all)? - seen)?;
    all.scatter(0, places, all, None)?.slice(0, 0, count.to_size()?, 1)
}

/// The coordinates of those elements, one axis to a row.
fn non_zero(x: Var<'_>) -> Result<Var<'_>> {
    let found = set_positions(x)?.unsqueeze(0)?;
    let shape = x.shape();
    let coordinates =
        (0..x.rank()).map(|axis| (found / Size::product(&shape[axis + 1..]).max(1))? % shape[axis].max(1));
    x.builder().concat(&[found.slice(0, 0, 0, 1)].into_iter().chain(coordinates).collect::<Result<Vec<_>>>()?, 0)
}

/// The input and the axis to work along; without an axis, the input is flattened.
fn along_axis<'g>(c: &Call<'_, 'g>) -> Result<(Var<'g>, i64)> {
    let x = c.input(0)?;
    c.optional_int("axis")?.map_or_else(|| Ok((x.reshape([-1])?, 0)), |axis| Ok((x, axis)))
}

fn compress<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let (x, axis) = along_axis(c)?;
    x.gather(axis, set_positions(c.ranked(1, 1)?)?)
}

/// Sorts the slices by one column after the other, from the last, and finds where each run of equal ones starts.
fn unique<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let (x, axis) = along_axis(c)?;
    let first = x.axis(axis)?;
    let len = x.size(axis)?;
    let slices =
        x.permute(&[first].into_iter().chain((0..x.rank()).filter(|&other| other != first)).collect::<Vec<_>>())?;
    let width = super::control::steps(c.g, &Size::product(&slices.shape()[1..]))?;
    let rows = slices.reshape(shape![len, width])?;
    let all = c.g.iota(&len)?;
    let by_column =
        |order: Var<'g>, column| order.gather(0, select_index(rows, 1, column)?.gather(0, order)?.argsort(0, false)?);
    let order = (0..width).rev().try_fold(all, by_column)?;

    let sorted = rows.gather(0, order)?;
    let previous = sorted.gather(0, (all - 1)?.relu()?)?;
    let are_numbers = sorted.equal(sorted)?.or(previous.equal(previous))?;
    let starts_run = (!sorted.equal(previous)?)?.and(are_numbers)?.max(&[1])?.or(all.equal(0))?;
    let starts = set_positions(starts_run)?;
    let ends = c.g.concat(&[starts, c.g.size(len)?.unsqueeze(0)?], 0)?.slice(0, 1, starts.size(0)?, 1)?;
    let mut firsts = order.gather(0, starts)?;
    let mut counts = (ends - starts)?;
    let mut runs = all.scatter(0, order, (starts_run.cast(DType::I64)?.scan(BinaryOp::Add, 0)? - 1)?, None)?;
    if !c.flag("sorted", true)? {
        let as_met = firsts.argsort(0, false)?;
        firsts = firsts.gather(0, as_met)?;
        counts = counts.gather(0, as_met)?;
        runs = as_met.argsort(0, false)?.gather(0, runs)?;
    }
    Ok(vec![x.gather(axis, firsts)?, firsts, runs, counts])
}

/// The score of a box that has been suppressed or selected already.
const SUPPRESSED: f64 = f64::NEG_INFINITY;

/// Greedy non-maximum suppression (NMS). Each iteration selects the best remaining box of every class, and suppresses
/// those that overlap it.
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
    let a = boxes.slice(2, 0, 2, 1)?;
    let b = boxes.slice(2, 2, 2, 1)?;
    let corners = if c.flag("center_point_box", false)? {
        [(a - b * 0.5)?, (a + b * 0.5)?]
    } else {
        [a.minimum(b)?, a.maximum(b)?]
    };
    let is_in = setting(4, DType::F32)?.map_or_else(|| scores.equal(scores), |least| scores.greater(least))?;

    // Add one suppressed box, so that the arg-max has an element even if there are no boxes.
    let one_more = [(0, 0), (0, 0), (0, 1)].map(|(before, after)| (Size::from(before), Size::from(after)));
    let scores = is_in.select(scores.maximum(f32::MIN)?, SUPPRESSED)?.pad(&one_more, SUPPRESSED)?;
    let corners = c.g.concat(&corners, 2)?.transpose(1, 2)?.pad(&one_more, 0)?;
    let limit = setting(2, DType::I64)?.map_or_else(|| c.g.size(0), Ok)?;
    let picks = while_loop(c, limit, &[scores], &[Some(corners), setting(3, DType::F32)?], &suppress)?[1]
        .permute(&[1, 2, 0])?;

    let places = non_zero(picks.greater_or_equal(0)?)?.transpose(0, 1)?;
    c.g.concat(&[places.slice(1, 0, 2, 1)?, picks.gather_nd(places, 0)?.unsqueeze(1)?], 1)
}

/// Takes scores `[batch, classes, boxes]`, corners `[batch, 4, boxes]` and the IoU threshold. Gives whether
/// any box is left, the new scores, and the box taken of each class or −1.
fn suppress<'g>(_: Var<'g>, states: &[Var<'g>], shared: &[Option<Var<'g>>]) -> Result<Vec<Var<'g>>> {
    let scores = states[0];
    let g = states[0].builder();
    let or_zero = |index: usize| shared[index].map_or_else(|| g.scalar(DType::F32, 0), Ok);
    let corners = or_zero(0)?;
    let threshold = or_zero(1)?;
    let best = scores.reduce(ReduceOp::ArgMax, &[2])?;
    let all = (0..4).map(|index| corners.slice(1, index, 1, 1)).collect::<Result<Vec<_>>>()?;
    let taken =
        all.iter().map(|edge| edge.squeeze(&[1])?.gather_nd(best, 1)?.unsqueeze(2)).collect::<Result<Vec<_>>>()?;

    let area = |edges: &[Var<'g>]| (edges[2] - edges[0])? * (edges[3] - edges[1]);
    let common = |axis: usize| (all[axis + 2].minimum(taken[axis + 2])? - all[axis].maximum(taken[axis]))?.relu();
    let common = (common(0)? * common(1))?;
    let overlaps = (common / ((area(&all)? + area(&taken))? - common))?.greater(threshold)?.and(common.greater(0))?;
    let next = (!overlaps.or(positions(scores, 2)?.equal(best))?)?.select(scores, SUPPRESSED)?;
    let picked = scores.reduce(ReduceOp::Max, &[2])?.greater(SUPPRESSED)?.select(best, -1)?.squeeze(&[2])?;
    Ok(vec![next.max(&[0, 1, 2])?.greater(SUPPRESSED)?, next, picked])
}
