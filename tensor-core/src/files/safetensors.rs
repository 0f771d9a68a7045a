//! The safetensors format: a JSON header, then each tensor's little-endian bytes.

use std::io::Write;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Reason;
use crate::{DType, MappedFile, Tensor};

fn stored_type(dtype: DType) -> Option<Dtype> {
    Some(match dtype {
        DType::F64 => Dtype::F64,
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I16 => Dtype::I16,
        DType::I8 => Dtype::I8,
        DType::U64 => Dtype::U64,
        DType::U32 => Dtype::U32,
        DType::U16 => Dtype::U16,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
        DType::F8E4M3FN => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::F8E8M0 => Dtype::F8_E8M0,
        _ => return None,
    })
}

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

pub(super) fn write(out: &mut impl Write, tensors: &[(String, Tensor)]) -> Result<(), Reason> {
    let views = tensors.iter().map(|(name, tensor)| {
        let dtype = stored_type(tensor.dtype());
        let dtype = dtype.ok_or_else(|| format!("{name:?}: cannot write {} to safetensors", tensor.dtype()))?;
        Ok((name, TensorView::new(dtype, tensor.shape().to_vec(), tensor.bytes())?))
    });
    Ok(out.write_all(&safetensors::serialize(views.collect::<Result<Vec<_>, Reason>>()?, None)?)?)
}
