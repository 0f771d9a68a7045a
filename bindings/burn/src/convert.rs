//! Converts element types, scalars and host tensors between Burn and ferrule.

use burn_backend::{self as burn, BoolStore, ExecutionError, TensorData};
use ferrule_api::graph::Scalar;
use ferrule_api::{DType, Error, Tensor};

const TYPES: [(burn::DType, DType); 13] = [
    (burn::DType::F32, DType::F32),
    (burn::DType::I32, DType::I32),
    (burn::DType::Bool(BoolStore::Native), DType::Bool),
    (burn::DType::F64, DType::F64),
    (burn::DType::F16, DType::F16),
    (burn::DType::BF16, DType::BF16),
    (burn::DType::I64, DType::I64),
    (burn::DType::I16, DType::I16),
    (burn::DType::I8, DType::I8),
    (burn::DType::U64, DType::U64),
    (burn::DType::U32, DType::U32),
    (burn::DType::U16, DType::U16),
    (burn::DType::U8, DType::U8),
];

pub(crate) fn supported(dtype: burn::DType) -> Option<DType> {
    TYPES.iter().find(|(theirs, _)| *theirs == dtype).map(|(_, ours)| *ours)
}

/// Booleans have one representation, whichever Burn asks for.
pub(crate) fn dtype(dtype: impl Into<burn::DType>) -> DType {
    match dtype.into() {
        burn::DType::Bool(_) => DType::Bool,
        other => supported(other).unwrap_or_else(|| panic!("ferrule has no element type {other:?}")),
    }
}

pub(crate) fn burn_dtype(dtype: DType) -> burn::DType {
    TYPES.iter().find(|(_, ours)| *ours == dtype).expect("tensors have only the types that Burn names").0
}

pub(crate) fn scalar(value: burn::Scalar) -> Scalar {
    match value {
        burn::Scalar::Float(x) => Scalar::Float(x),
        burn::Scalar::Int(n) => Scalar::Int(n),
        burn::Scalar::UInt(n) => Scalar::Uint(n),
        burn::Scalar::Bool(value) => Scalar::Bool(value),
    }
}

struct BurnBytes(burn::Bytes);

impl AsRef<[u8]> for BurnBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Takes ownership of the elements, without a copy.
pub(crate) fn tensor(data: TensorData) -> Tensor {
    let ours = dtype(data.dtype);
    let TensorData { bytes, shape, .. } = data.convert_dtype(burn_dtype(ours));
    or_panic("from_data", Tensor::from_bytes(ours, &shape[..], bytes::Bytes::from_owner(BurnBytes(bytes))))
}

pub(crate) fn data(tensor: &Tensor) -> TensorData {
    TensorData::from_bytes_vec(tensor.bytes().to_vec(), tensor.shape().to_vec(), burn_dtype(tensor.dtype()))
}

pub(crate) fn execution_error(error: Error) -> ExecutionError {
    ExecutionError::WithContext { reason: error.to_string() }
}

/// Burn's operations cannot return an error.
pub(crate) fn or_panic<T>(operation: &str, result: Result<T, impl std::fmt::Display>) -> T {
    result.unwrap_or_else(|error| panic!("{operation}: {error}"))
}
