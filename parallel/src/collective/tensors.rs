//! Cutting, joining and adding tensors on the host.

use std::ops::{Add, Range};

use ferrule_runtime::graph::{BinaryOp, DType, Tensor};
use ferrule_runtime::tensor_core::{Element, HostBuffer, Layout};
use ferrule_runtime::{Error, Result};

fn refusal(verb: &str, parts: &[Tensor]) -> Error {
    let types: Vec<_> = parts.iter().map(|part| format!("{} {}", part.dtype(), part.shape())).collect();
    Error::Input(format!("cannot {verb} {}", types.join(" and ")))
}

pub(crate) fn part(tensor: &Tensor, axis: usize, range: Range<usize>) -> Result<Tensor> {
    if tensor.shape().get(axis).is_none_or(|&len| range.end > len) {
        return Err(refusal(&format!("take {range:?} along axis {axis} of"), std::slice::from_ref(tensor)));
    }
    Ok(tensor.select(&Layout::dense(tensor.shape()).slice(axis, range.start, range.len(), 1))?)
}

pub(crate) fn join(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    let frame = |part: &Tensor| {
        let mut shape = part.shape().clone();
        *shape.get_mut(axis)? = 0;
        Some((part.dtype(), shape))
    };
    let common = parts.first().and_then(frame).filter(|(dtype, _)| dtype.bits() >= 8);
    let Some((dtype, mut shape)) = common.clone().filter(|_| parts.iter().all(|part| frame(part) == common)) else {
        return Err(refusal(&format!("join along axis {axis}"), parts));
    };
    if let [only] = parts {
        return Ok(only.clone());
    }
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let mut joined = HostBuffer::zeroed(Tensor::bytes_needed(dtype, &shape)?)?;
    let rows = shape[..axis].iter().product();
    let mut at = 0;
    for (row, part) in (0..rows).flat_map(|row: usize| parts.iter().map(move |part| (row, part.bytes()))) {
        let len = part.len() / rows;
        joined[at..at + len].copy_from_slice(&part[row * len..][..len]);
        at += len;
    }
    Ok(Tensor::from_buffer(dtype, shape, joined)?)
}

pub(crate) fn sum(parts: &[Tensor]) -> Result<Tensor> {
    let dtype = parts[0].dtype();
    let shape = parts[0].shape();
    let is_number = dtype != DType::Bool && !dtype.is_storage();
    if !is_number || parts.iter().any(|part| (part.dtype(), part.shape()) != (dtype, shape)) {
        return Err(refusal("add", parts));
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
