//! Element types, and the several ways in which a file holds a tensor's values.

use ferrule_graph::tensor_core::HostBuffer;
use ferrule_graph::{DType, Error, Result, Shape, Size, Tensor, limits};

use super::external::Storage;
use super::{StoredTensor, proto};
use crate::error::{ensure, invalid, is_exhaustion, unsupported};

/// The element types by their code, or the names of those that graphs lack.
const ELEMENT_TYPES: [Result<DType, &str>; 29] = [
    Err("undefined"),
    Ok(DType::F32),
    Ok(DType::U8),
    Ok(DType::I8),
    Ok(DType::U16),
    Ok(DType::I16),
    Ok(DType::I32),
    Ok(DType::I64),
    Ok(DType::String),
    Ok(DType::Bool),
    Ok(DType::F16),
    Ok(DType::F64),
    Ok(DType::U32),
    Ok(DType::U64),
    Err("complex64"),
    Err("complex128"),
    Ok(DType::BF16),
    Ok(DType::F8E4M3FN),
    Ok(DType::F8E4M3FNUZ),
    Ok(DType::F8E5M2),
    Ok(DType::F8E5M2FNUZ),
    Ok(DType::U4),
    Ok(DType::I4),
    Ok(DType::F4E2M1),
    Ok(DType::F8E8M0),
    Ok(DType::U2),
    Ok(DType::I2),
    Err("float6e2m3"),
    Err("float6e3m2"),
];

pub(super) fn element_type(code: i64) -> Result<DType, &'static str> {
    usize::try_from(code).ok().and_then(|code| ELEMENT_TYPES.get(code)).copied().unwrap_or(Err("unknown"))
}

/// The element type that has this code.
pub(crate) fn dtype(code: i64) -> Result<DType> {
    element_type(code).map_err(|name| unsupported!("the element type {name}"))
}

/// The code of an element type.
pub(crate) fn code(dtype: DType) -> i32 {
    (0..).zip(ELEMENT_TYPES).find(|(_, own)| *own == Ok(dtype)).map_or(0, |(code, _)| code)
}

/// The content of a `.pb` file that holds `tensor` under `name`.
pub fn encode_tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    prost::Message::encode_to_vec(&to_message(name, tensor))
}

pub(super) fn to_message(name: &str, tensor: &Tensor) -> proto::Tensor {
    if let Ok(strings) = tensor.strings() {
        return proto::Tensor {
            string_data: strings.map(|text| text.to_owned().into()).collect(),
            ..header(name, tensor)
        };
    }
    proto::Tensor { raw_data: tensor.bytes().to_vec().into(), ..header(name, tensor) }
}

/// A tensor's message without its elements.
pub(super) fn header(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: code(tensor.dtype()),
        name: name.into(),
        ..Default::default()
    }
}

pub(super) fn read(tensor: proto::Tensor, storage: &mut Storage) -> Result<StoredTensor> {
    let name = tensor.name.clone();
    ensure!(tensor.data_type != 0, "tensor {name:?} has no element type");
    match element_type(tensor.data_type.into()) {
        Ok(dtype) => values(dtype, tensor, storage).map(StoredTensor::Tensor).map_err(|error| named(&name, error)),
        Err(kind) => Ok(StoredTensor::Unsupported(kind)),
    }
}

fn named(name: &str, error: Error) -> Error {
    if is_exhaustion(&error) { error } else { invalid!("tensor {name:?}: {error}") }
}

fn shape(dims: &[i64]) -> Result<Shape> {
    limits::check_shape(&dims.iter().map(Size::from).collect())?;
    dims.iter().map(|&size| usize::try_from(size).map_err(|_| invalid!("a size in {dims:?} is negative"))).collect()
}

fn values(dtype: DType, tensor: proto::Tensor, storage: &mut Storage) -> Result<Tensor> {
    let shape = shape(&tensor.dims)?;
    if let Some(given) = storage.given_tensor(&tensor.external_data) {
        return Ok(given);
    }
    if dtype == DType::String {
        let strings = tensor.string_data.iter().map(|bytes| str::from_utf8(bytes)).collect::<Result<Vec<_>, _>>();
        return Ok(Tensor::from_strings(shape, strings.map_err(|_| invalid!("a string is not UTF-8"))?)?);
    }
    if tensor.is_external {
        return storage.external(&tensor.name, dtype, shape, &tensor.external_data);
    }
    if !tensor.raw_data.is_empty() {
        return storage.inline(dtype, shape, tensor.raw_data);
    }
    Ok(match dtype {
        DType::F32 => Tensor::new(shape, tensor.float_data),
        DType::F64 => Tensor::new(shape, tensor.double_data),
        DType::I64 => Tensor::new(shape, tensor.int64_data),
        DType::U64 => Tensor::new(shape, tensor.uint64_data),
        DType::U32 => Tensor::new(shape, tensor.uint64_data.iter().map(|&value| value as u32).collect()),
        // The narrower types, floats included, have their bits at the low end of an `i32`; packed ones a byte in each.
        _ => {
            let bytes = tensor.int32_data.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.bytes()));
            Tensor::from_bytes(dtype, shape, bytes.collect::<Vec<u8>>())
        }
    }?)
}

/// The name and the dense form of a sparse tensor.
pub(super) fn read_sparse(sparse: proto::SparseTensor, storage: &mut Storage) -> Result<(String, StoredTensor)> {
    let values = sparse.values.ok_or_else(|| invalid!("a sparse tensor has no values"))?;
    let name = values.name.clone();
    let stored = match read(values, storage)? {
        StoredTensor::Tensor(values) if values.dtype().bits() >= 8 && values.dtype() != DType::String => {
            let indices = sparse.indices.map(|indices| read(indices, storage)?.tensor()).transpose()?;
            let dense = densify(&values, &indices.unwrap_or(Tensor::vector(Vec::<i64>::new())), shape(&sparse.dims)?);
            StoredTensor::Tensor(dense.map_err(|error| named(&name, error))?)
        }
        _ => StoredTensor::Unsupported("of this sparse tensor"),
    };
    Ok((name, stored))
}

/// `indices` holds a position or a row of coordinates for each value.
fn densify(values: &Tensor, indices: &Tensor, shape: Shape) -> Result<Tensor> {
    limits::check_table(&shape)?;
    ensure!(indices.dtype().is_integer(), "its indices are {}", indices.dtype());
    let mut dense = HostBuffer::zeroed(Tensor::bytes_needed(values.dtype(), &shape)?)?;
    let sizes = if indices.shape().rank() == 2 { shape.to_vec() } else { vec![shape.elements()] };
    ensure!(indices.len() == values.len() * sizes.len(), "its indices and values differ in number");
    let width = values.dtype().bytes();
    for (row, value) in values.bytes().chunks(width).enumerate() {
        let mut position = 0;
        for (axis, &size) in sizes.iter().enumerate() {
            let index = indices.at(row * sizes.len() + axis).to_i64();
            ensure!((0..size as i64).contains(&index), "index {index} is out of range for a size of {size}");
            position = position * size + index as usize;
        }
        dense[position * width..][..width].copy_from_slice(value);
    }
    Ok(Tensor::from_buffer(values.dtype(), shape, dense)?)
}
