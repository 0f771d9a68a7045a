//! Element types, and the several ways in which a file holds a tensor's values.

use ferrule_graph::tensor_core::HostBuffer;
use ferrule_graph::{DType, Error, Result, Shape, Tensor};

use super::external::Storage;
use super::{Stored, proto};
use crate::error::{ensure, invalid, unsupported};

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
    Err("string"),
    Ok(DType::Bool),
    Ok(DType::F16),
    Ok(DType::F64),
    Ok(DType::U32),
    Ok(DType::U64),
    Err("complex64"),
    Err("complex128"),
    Ok(DType::BF16),
    Err("float8e4m3fn"),
    Err("float8e4m3fnuz"),
    Err("float8e5m2"),
    Err("float8e5m2fnuz"),
    Err("uint4"),
    Err("int4"),
    Err("float4e2m1"),
    Err("float8e8m0"),
    Err("uint2"),
    Err("int2"),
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

pub(super) fn read(tensor: proto::Tensor, storage: &mut Storage) -> Result<Stored> {
    let name = tensor.name.clone();
    ensure!(tensor.data_type != 0, "tensor {name:?} has no element type");
    match element_type(tensor.data_type.into()) {
        Ok(dtype) => values(dtype, tensor, storage).map(Stored::Tensor).map_err(|error| named(&name, &error)),
        Err(kind @ ("int4" | "uint4" | "int2" | "uint2")) => {
            Narrow::read(kind, tensor, storage).map(Stored::Narrow).map_err(|error| named(&name, &error))
        }
        Err(kind) => Ok(Stored::Foreign(kind)),
    }
}

fn named(name: &str, error: &Error) -> Error {
    invalid!("tensor {name:?}: {error}")
}

fn shape(dims: &[i64]) -> Result<Shape> {
    dims.iter().map(|&size| usize::try_from(size).map_err(|_| invalid!("a size in {dims:?} is negative"))).collect()
}

fn values(dtype: DType, tensor: proto::Tensor, storage: &mut Storage) -> Result<Tensor> {
    let shape = shape(&tensor.dims)?;
    if tensor.is_external {
        return storage.external(dtype, shape, &tensor.external_data);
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
        // The narrower types, floats included, have their bits at the low end of an `i32`.
        _ => {
            let bytes = tensor.int32_data.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.bytes()));
            Tensor::from_bytes(dtype, shape, bytes.collect::<Vec<u8>>())
        }
    }?)
}

/// Integers that are packed two or four to a byte, lowest bits first.
#[derive(Clone)]
pub(crate) struct Narrow {
    name: &'static str,
    shape: Shape,
    packed: Tensor,
}

impl Narrow {
    fn read(name: &'static str, tensor: proto::Tensor, storage: &mut Storage) -> Result<Self> {
        let shape = shape(&tensor.dims)?;
        let bytes = Tensor::bytes_needed(DType::U8, &shape)?.div_ceil(8 / Self::bits(name));
        Ok(Self {
            name,
            shape,
            packed: values(DType::U8, proto::Tensor { dims: vec![bytes as i64], ..tensor }, storage)?,
        })
    }

    fn bits(name: &str) -> usize {
        if name.ends_with('4') { 4 } else { 2 }
    }

    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    pub(super) fn bytes(&self) -> usize {
        self.packed.len()
    }

    /// The same numbers as `I8` or `U8`.
    pub(crate) fn widened(&self) -> Result<Tensor> {
        let (bits, is_signed) = (Self::bits(self.name), self.name.starts_with('i'));
        let mut wide = HostBuffer::zeroed(self.shape.elements())?;
        for (codes, byte) in wide.chunks_mut(8 / bits).zip(self.packed.bytes()) {
            for (i, code) in codes.iter_mut().enumerate() {
                let at_top = byte << (8 - bits * (i + 1));
                *code = if is_signed { (at_top as i8 >> (8 - bits)) as u8 } else { at_top >> (8 - bits) };
            }
        }
        self.packed.evict();
        Ok(Tensor::from_buffer(if is_signed { DType::I8 } else { DType::U8 }, &self.shape, wide)?)
    }
}

/// The name and the dense form of a sparse tensor.
pub(super) fn read_sparse(sparse: proto::SparseTensor, storage: &mut Storage) -> Result<(String, Stored)> {
    let (values, indices) =
        sparse.values.zip(sparse.indices).ok_or_else(|| invalid!("a sparse tensor is incomplete"))?;
    let name = values.name.clone();
    let stored = match read(values, storage)? {
        Stored::Tensor(values) => {
            let dense = densify(&values, &read(indices, storage)?.tensor()?, shape(&sparse.dims)?);
            Stored::Tensor(dense.map_err(|error| named(&name, &error))?)
        }
        _ => Stored::Foreign("of this sparse tensor"),
    };
    Ok((name, stored))
}

/// `indices` holds a position or a row of coordinates for each value.
fn densify(values: &Tensor, indices: &Tensor, shape: Shape) -> Result<Tensor> {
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
