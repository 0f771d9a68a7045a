//! The primitives that only move elements.

use ferrule_tensor_core::{HostBuffer, Layout};

use super::arithmetic::accumulate;
use super::filled;
use crate::error::ensure;
use crate::{BinaryOp, Bindings, DType, Result, Scalar, Shape, Tensor, View};

pub(super) fn view(view: &View, input: &Tensor, shape: Shape, bindings: &Bindings) -> Result<Tensor> {
    let dense = Layout::dense(input.shape());
    Ok(input.select(&match view {
        View::Reshape => Layout::dense(&shape),
        View::Broadcast => dense.broadcast(&shape),
        View::Permute(order) => dense.permute(order),
        View::Slice { axis, start, step } => dense.slice(*axis, bindings.size(start)?, shape[*axis], *step as isize),
    })?)
}

pub(super) fn pad(input: &Tensor, before: &[usize], value: Scalar, shape: Shape) -> Result<Tensor> {
    let filling = Tensor::from_fn(input.dtype(), &shape, |_| value)?;
    let mut result = HostBuffer::zeroed(filling.bytes().len())?;
    result.copy_from_slice(filling.bytes());
    let axes = before.iter().zip(input.shape()).enumerate();
    let inside = axes.fold(Layout::dense(&shape), |view, (axis, (&start, &len))| view.slice(axis, start, len, 1));
    place(input, &inside, &mut result);
    Ok(Tensor::from_buffer(input.dtype(), shape, result)?)
}

/// Copies `part` to the positions of `view`.
fn place(part: &Tensor, view: &Layout, whole: &mut [u8]) {
    let width = part.dtype().bytes();
    for (element, position) in part.bytes().chunks(width).zip(view.positions()) {
        whole[position * width..][..width].copy_from_slice(element);
    }
}

/// Maps the elements of a tensor whose `axis` is indexed by `indices` to positions in `data`.
fn indexed(data: &Tensor, indices: &Tensor, axis: usize) -> Result<impl Fn(usize) -> usize> {
    let size = data.shape()[axis];
    let (mut rows, charge) = filled(0, indices.len())?;
    for (row, index) in rows.iter_mut().zip(indices.scalars().map(Scalar::to_i64)) {
        ensure!((-(size as i64)..size as i64).contains(&index), "index {index} is out of range for a size of {size}");
        *row = index.rem_euclid(size as i64) as usize;
    }
    let inner: usize = data.shape()[axis + 1..].iter().product();
    Ok(move |i: usize| {
        let _with_the_rows = &charge;
        (i / inner / rows.len() * size + rows[i / inner % rows.len()]) * inner + i % inner
    })
}

pub(super) fn gather(data: &Tensor, indices: &Tensor, axis: usize, shape: Shape) -> Result<Tensor> {
    let position = indexed(data, indices, axis)?;
    if data.dtype() == DType::String {
        let strings = (0..shape.elements()).map(|i| data.string_at(position(i)));
        return Ok(Tensor::from_strings(shape, strings)?);
    }
    Ok(Tensor::from_fn(data.dtype(), shape, |i| data.at(position(i)))?)
}

pub(super) fn scatter(
    data: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    axis: usize,
    combine: Option<BinaryOp>,
) -> Result<Tensor> {
    let position = indexed(data, indices, axis)?;
    let (mut values, _charge) = filled(Scalar::Int(0), data.len())?;
    for (slot, value) in values.iter_mut().zip(data.scalars()) {
        *slot = value;
    }
    for (i, update) in updates.scalars().enumerate() {
        let slot = &mut values[position(i)];
        *slot = combine.map_or(update, |op| accumulate(op, *slot, update, data.dtype()));
    }
    Ok(Tensor::from_fn(data.dtype(), data.shape(), |i| values[i])?)
}
