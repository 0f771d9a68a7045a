//! Operators whose result's size depends on values. A graph has no such sizes, so the selection is made at import,
//! from an example, and the graph holds only for the inputs that it came from.

use std::cmp::Ordering;

use ferrule_graph::{BinaryOp, DType, Result, Scalar, Size, Tensor, Var};

use super::{Operator, many, one};
use crate::error::ensure;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("NonZero", non_zero),
    one("Compress", compress),
    many("Unique", unique),
    one("NonMaxSuppression", non_max_suppression),
];

fn indices<'g>(c: &Call<'_, 'g>, indices: impl IntoIterator<Item = usize>) -> Var<'g> {
    c.g.constant(Tensor::vector(indices.into_iter().map(|index| index as i64).collect()))
}

/// The row-major positions of the elements that are not zero.
fn set_positions<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let values = x.fix_value()?;
    Ok(indices(c, (0..values.len()).filter(|&i| values.at(i).to_bool())))
}

fn non_zero<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let (found, shape) = (set_positions(c, x)?.unsqueeze(0)?, x.shape());
    let coordinates = (0..x.rank()).map(|axis| (found / Size::product(&shape[axis + 1..]))? % shape[axis].clone());
    c.g.concat(&[found.slice(0, 0, 0, 1)].into_iter().chain(coordinates).collect::<Result<Vec<_>>>()?, 0)
}

/// The input and the axis to work along; without an axis, the input is flattened.
fn along_axis<'g>(c: &Call<'_, 'g>) -> Result<(Var<'g>, i64)> {
    let x = c.input(0)?;
    c.optional_int("axis")?.map_or_else(|| Ok((x.reshape([-1])?, 0)), |axis| Ok((x, axis)))
}

fn compress<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let (x, axis) = along_axis(c)?;
    x.gather(axis, set_positions(c, c.ranked(1, 1)?)?)
}

/// NaN is the greatest, and equal to itself.
fn order(a: Scalar, b: Scalar) -> Ordering {
    let less = |a, b| BinaryOp::Less.apply(a, b).to_bool();
    a.to_f64().is_nan().cmp(&b.to_f64().is_nan()).then(less(b, a).cmp(&less(a, b)))
}

fn unique<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let (x, axis) = along_axis(c)?;
    let first = x.axis(axis)?;
    let slices =
        x.permute(&[first].into_iter().chain((0..x.rank()).filter(|&other| other != first)).collect::<Vec<_>>())?;
    let slices = slices.fix_value()?;
    let count = slices.shape()[0];
    let width = slices.len() / count.max(1);
    let compare = |a: &usize, b: &usize| {
        let orders = (0..width).map(|i| order(slices.at(a * width + i), slices.at(b * width + i)));
        orders.into_iter().find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut sorted: Vec<usize> = (0..count).collect();
    sorted.sort_by(compare);
    let mut groups: Vec<&[usize]> = sorted.chunk_by(|a, b| compare(a, b).is_eq()).collect();
    if !c.flag("sorted", true)? {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; count];
    groups.iter().enumerate().for_each(|(number, group)| group.iter().for_each(|&member| inverse[member] = number));
    let firsts = indices(c, groups.iter().map(|group| group[0]));
    Ok(vec![x.gather(axis, firsts)?, firsts, indices(c, inverse), indices(c, groups.iter().map(|group| group.len()))])
}

/// The least and the greatest coordinate along each of the two axes.
#[derive(Clone, Copy)]
struct Rectangle([(f32, f32); 2]);

impl Rectangle {
    fn new(numbers: &[f32], is_centered: bool) -> Self {
        Self([0, 1].map(|axis| {
            let (a, b) = (numbers[axis], numbers[axis + 2]);
            if is_centered { (a - b / 2.0, a + b / 2.0) } else { (a.min(b), a.max(b)) }
        }))
    }

    fn area(self) -> f32 {
        self.0.iter().map(|(low, high)| (high - low).max(0.0)).product()
    }

    fn overlaps(self, other: Self, threshold: f32) -> bool {
        let common = Self([0, 1].map(|i| (self.0[i].0.max(other.0[i].0), self.0[i].1.min(other.0[i].1)))).area();
        common > 0.0 && common / (self.area() + other.area() - common) > threshold
    }
}

fn non_max_suppression<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let setting = |index: usize| {
        Ok(c.has(index).then(|| c.fixed_floats(index)).transpose()?.and_then(|all| all.first().copied()))
    };
    let settings = (2..5).map(setting).collect::<Result<Vec<_>>>()?;
    let (most, threshold) = (settings[0].unwrap_or(0.0) as usize, settings[1].unwrap_or(0.0) as f32);
    let (boxes, scores) =
        (c.ranked(0, 3)?.cast(DType::F32)?.fix_value()?, c.ranked(1, 3)?.cast(DType::F32)?.fix_value()?);
    let (classes, count) = (scores.shape()[1], scores.shape()[2]);
    ensure!(
        *boxes.shape() == [scores.shape()[0], count, 4],
        "boxes {} do not fit scores {}",
        boxes.shape(),
        scores.shape()
    );
    let is_centered = c.flag("center_point_box", false)?;
    let boxes: Vec<Rectangle> = boxes.values()?.chunks(4).map(|numbers| Rectangle::new(numbers, is_centered)).collect();

    let mut selected = Vec::new();
    for (row, scores) in scores.values::<f32>()?.chunks(count.max(1)).enumerate() {
        let boxes = &boxes[row / classes * count..];
        let mut candidates: Vec<usize> =
            (0..count).filter(|&i| settings[2].is_none_or(|least| f64::from(scores[i]) > least)).collect();
        candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept: Vec<usize> = Vec::new();
        for candidate in candidates {
            if kept.len() < most && !kept.iter().any(|&other| boxes[candidate].overlaps(boxes[other], threshold)) {
                kept.push(candidate);
            }
        }
        selected.extend(kept.into_iter().flat_map(|index| [row / classes, row % classes, index]));
    }
    indices(c, selected).reshape([-1, 3])
}
