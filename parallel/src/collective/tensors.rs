//! Slicing, concatenating and adding tensors on the host.

use std::ops::{Add, Range};

use ferrule_runtime::graph::{BinaryOp, DType, Shape, Tensor};
use ferrule_runtime::tensor_core::{Element, HostBuffer, Layout};
use ferrule_runtime::{Error, Result};

fn mismatch(verb: &str, parts: &[Tensor]) -> Error {
    let types: Vec<_> = parts.iter().map(|part| format!("{} {}", part.dtype(), part.shape())).collect();
    Error::Input(format!("cannot {verb} {}", types.join(" and ")))
}

pub(crate) fn slice(tensor: &Tensor, axis: usize, range: Range<usize>) -> Result<Tensor> {
    if tensor.shape().get(axis).is_none_or(|&len| range.end > len) {
        return Err(mismatch(&format!("take {range:?} along axis {axis} of"), std::slice::from_ref(tensor)));
    }
    Ok(tensor.select(&Layout::dense(tensor.shape()).slice(axis, range.start, range.len(), 1))?)
}

/// A tensor's type, and its shape with a zero for `axis`. Tensors that agree in this can be concatenated along it.
fn type_without_axis(tensor: &Tensor, axis: usize) -> Option<(DType, Shape)> {
    let mut shape = tensor.shape().clone();
    *shape.get_mut(axis)? = 0;
    Some((tensor.dtype(), shape))
}

pub(crate) fn concat(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    let common = parts.first().and_then(|first| type_without_axis(first, axis));
    let all_agree = parts.iter().all(|part| type_without_axis(part, axis) == common);
    let (dtype, mut shape) = match common {
        Some((dtype, shape)) if all_agree && dtype.bits() >= 8 => (dtype, shape),
        _ => return Err(mismatch(&format!("join along axis {axis}"), parts)),
    };
    if let [only] = parts {
        return Ok(only.clone());
    }
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let mut joined = HostBuffer::zeroed(Tensor::bytes_needed(dtype, &shape)?)?;
    let rows: usize = shape[..axis].iter().product();
    let mut offset = 0;
    for row in 0..rows {
        for part in parts {
            let len = part.bytes().len() / rows;
            joined[offset..offset + len].copy_from_slice(&part.bytes()[row * len..][..len]);
            offset += len;
        }
    }
    Ok(Tensor::from_buffer(dtype, shape, joined)?)
}

/// Adds the tensors in order.
pub(crate) fn sum(parts: &[Tensor]) -> Result<Tensor> {
    let dtype = parts[0].dtype();
    let shape = parts[0].shape();
    let is_number = dtype != DType::Bool && !dtype.is_storage();
    if !is_number || parts.iter().any(|part| (part.dtype(), part.shape()) != (dtype, shape)) {
        return Err(mismatch("add", parts));
    }
    match dtype {
        DType::F32 => sum_as(parts, f32::add),
        DType::F64 => sum_as(parts, f64::add),
        DType::I32 => sum_as(parts, i32::wrapping_add),
        _ => {
            let total = |i| parts[1..].iter().fold(parts[0].at(i), |sum, part| BinaryOp::Add.apply(sum, part.at(i)));
            Ok(Tensor::from_fn(dtype, shape, total)?)
        }
    }
}

fn sum_as<T: Element>(parts: &[Tensor], add: impl Fn(T, T) -> T) -> Result<Tensor> {
    let mut sums = parts[0].to_vec::<T>()?;
    for part in &parts[1..] {
        for (sum, &value) in sums.iter_mut().zip(part.values::<T>()?.iter()) {
            *sum = add(*sum, value);
        }
    }
    Ok(Tensor::new(parts[0].shape(), sums)?)
}
