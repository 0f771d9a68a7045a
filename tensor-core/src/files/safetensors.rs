//! The safetensors format: a JSON header, then each tensor's little-endian bytes.

use std::cmp::Reverse;
use std::io::Write;

use safetensors::SafeTensors;

use super::Reason;
use crate::safetensors_header::{self, stored_type};
use crate::{DType, MappedFile, Tensor};

pub(super) fn read(file: &MappedFile) -> Result<Vec<(String, Tensor)>, Reason> {
    let content = file.bytes();
    let stored = SafeTensors::deserialize(&content)
        .map_err(|error| format!("truncated, or not a safetensors file ({error})"))?;
    let mut views = stored.tensors();
    views.sort_by(|(a, _), (b, _)| a.cmp(b));
    let tensors = views.into_iter().map(|(name, view)| {
        let dtype =
            DType::ARITHMETIC.iter().chain(DType::STORAGE).find(|&&dtype| stored_type(dtype) == Some(view.dtype()));
        let dtype = *dtype.ok_or_else(|| format!("{name:?}: the type {} is not supported", view.dtype()))?;
        Ok((name, file.tensor(dtype, view.shape(), content.slice_ref(view.data()))?))
    });
    tensors.collect()
}

/// The format allows no gaps, so the widest types come first, which aligns each tensor.
pub(super) fn write(out: &mut impl Write, tensors: &[(String, Tensor)]) -> Result<(), Reason> {
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype().bytes()), name));
    let entries = ordered.iter().map(|(name, tensor)| {
        let dtype = stored_type(tensor.dtype());
        let dtype = dtype.ok_or_else(|| format!("{name:?}: cannot write {} to safetensors", tensor.dtype()))?;
        Ok((name.clone(), dtype, tensor.shape().to_vec(), tensor.bytes()))
    });
    out.write_all(&safetensors_header::encode(entries.collect::<Result<Vec<_>, Reason>>()?, size_of::<u64>())?)?;
    for (_, tensor) in ordered {
        out.write_all(tensor.bytes())?;
    }
    Ok(())
}
