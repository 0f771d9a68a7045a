//! Writes the header of the safetensors format, for writers that stream the tensors' bytes themselves, as tensor files
//! and modules do.

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::DType;
use crate::replace::Reason;

/// Readers refuse a longer header.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// The key that holds metadata instead of a tensor.
const METADATA_KEY: &str = "__metadata__";

/// The format's name for a type, if it has one.
pub fn stored_type(dtype: DType) -> Option<Dtype> {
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
        DType::F8E4M3FNUZ => Dtype::F8_E4M3FNUZ,
        DType::F8E5M2FNUZ => Dtype::F8_E5M2FNUZ,
        DType::F8E8M0 => Dtype::F8_E8M0,
        _ => return None,
    })
}

/// Encodes the header, with its length prefix, for tensors whose bytes will follow it in this order. Each tensor is
/// given as its name, type, shape and bytes. The header is padded to a multiple of `alignment`.
pub fn encode<'a>(
    tensors: impl IntoIterator<Item = (String, Dtype, Vec<usize>, &'a [u8])>,
    alignment: usize,
) -> Result<Vec<u8>, Reason> {
    let mut entries = Vec::new();
    let mut end = 0;
    for (name, dtype, shape, bytes) in tensors {
        if name == METADATA_KEY {
            return Err(format!("safetensors keeps the name {METADATA_KEY:?} for itself").into());
        }
        entries.push((name, TensorInfo { dtype, shape, data_offsets: (end, end + bytes.len()) }));
        end += bytes.len();
    }
    let mut text = serde_json::to_vec(&Metadata::new(None, entries)?)?;
    text.resize((8 + text.len()).next_multiple_of(alignment) - 8, b' ');
    if text.len() > MAX_HEADER_BYTES {
        return Err(
            format!("the tensors' names and shapes take more than the {MAX_HEADER_BYTES} bytes of a header").into()
        );
    }
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
