//! A module's tensors as safetensors data, each named after its position.
//!
//! The manifest has their types and shapes, since safetensors lacks some of the narrow types. Those are stored as
//! bytes.

use std::cmp::Reverse;

use super::form::TensorType;
use ferrule_tensor_core::safetensors_header::{self, stored_type};
use ferrule_tensor_core::{Bytes, MappedFile, Tensor};
use safetensors::{Dtype, SafeTensors};

use super::Reason;
use super::container::ALIGNMENT;

fn stored_as(tensor: &Tensor) -> (Dtype, Vec<usize>) {
    match stored_type(tensor.dtype()) {
        Some(dtype) if !tensor.dtype().is_storage() => (dtype, tensor.shape().to_vec()),
        _ => (Dtype::U8, vec![tensor.bytes().len()]),
    }
}

/// The safetensors header, and the tensors in the order in which their bytes follow it.
///
/// The format allows no gaps, so the lengths with the most trailing zero bits come first: each tensor's start is then
/// as aligned as its length.
pub(super) fn arrange(tensors: &[Tensor]) -> Result<(Vec<u8>, Vec<&Tensor>), Reason> {
    let mut ordered: Vec<(usize, &Tensor)> = tensors.iter().enumerate().collect();
    ordered.sort_by_key(|(_, tensor)| Reverse((tensor.bytes().len() | ALIGNMENT).trailing_zeros()));
    let entries = ordered.iter().map(|(position, tensor)| {
        let (dtype, shape) = stored_as(tensor);
        (position.to_string(), dtype, shape, tensor.bytes())
    });
    let header = safetensors_header::encode(entries, ALIGNMENT)?;
    Ok((header, ordered.into_iter().map(|(_, tensor)| tensor).collect()))
}

/// A tensor for each of `types`, over the section's own bytes.
pub(super) fn read(section: &Bytes, types: &[TensorType], file: Option<&MappedFile>) -> Result<Vec<Tensor>, Reason> {
    let stored = SafeTensors::deserialize(section)?;
    let read = |(position, ty): (usize, &TensorType)| {
        let view = stored.tensor(&position.to_string())?;
        let dtype = ty.dtype()?;
        let shape = ty.shape();
        let bytes = section.slice_ref(view.data());
        let tensor = match file {
            Some(file) => file.tensor(dtype, shape, bytes)?,
            None => Tensor::from_bytes(dtype, shape, bytes)?,
        };
        if stored_as(&tensor) != (view.dtype(), view.shape().to_vec()) {
            return Err(format!("tensor {position} is not {dtype} {}", tensor.shape()).into());
        }
        Ok(tensor)
    };
    types.iter().enumerate().map(read).collect()
}
