//! Slicing, concatenating and adding tensors on the host.

use std::ops::{Add, Range};

use ferrule_runtime::graph::{BinaryOp, DType, Tensor};
use ferrule_runtime::tensor_core::{Element, Layout, limits};
use ferrule_runtime::{Error, Result};

const SUM_BLOCK: usize = 4096;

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

pub(crate) fn concat(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    Ok(Tensor::concat(parts, axis.try_into().unwrap_or(i64::MAX))?)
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
    let values = parts.iter().map(Tensor::values::<T>).collect::<Result<Vec<_>, _>>()?;
    let len = parts[0].len();
    let (mut sums, _charge) = limits::reserve(len)?;
    // A block of sums stays in the cache while all parts are added to it.
    for start in (0..len).step_by(SUM_BLOCK) {
        let block = start..len.min(start + SUM_BLOCK);
        sums.extend_from_slice(&values[0][block.clone()]);
        for part in &values[1..] {
            for (sum, &value) in sums[start..].iter_mut().zip(&part[block.clone()]) {
                *sum = add(*sum, value);
            }
        }
    }
    Ok(Tensor::new(parts[0].shape(), sums)?)
}
