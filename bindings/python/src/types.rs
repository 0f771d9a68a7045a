//! Element types as NumPy and ONNX name them.

use ferrule_api::DType;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyInt;

use crate::buffer::Buffer;
use crate::errors::{InputError, UnsupportedError};
use crate::value::Value;

/// Each type with its name in NumPy, and its name and code in ONNX. Those from `BF16` on come from the package `ml_dtypes`.
const TYPES: [(DType, &str, &str, i64); 24] = [
    (DType::F32, "float32", "float", 1),
    (DType::I64, "int64", "int64", 7),
    (DType::F64, "float64", "double", 11),
    (DType::F16, "float16", "float16", 10),
    (DType::I32, "int32", "int32", 6),
    (DType::I16, "int16", "int16", 5),
    (DType::I8, "int8", "int8", 3),
    (DType::U64, "uint64", "uint64", 13),
    (DType::U32, "uint32", "uint32", 12),
    (DType::U16, "uint16", "uint16", 4),
    (DType::U8, "uint8", "uint8", 2),
    (DType::Bool, "bool", "bool", 9),
    (DType::String, "object", "string", 8),
    (DType::BF16, "bfloat16", "bfloat16", 16),
    (DType::F8E4M3FN, "float8_e4m3fn", "float8e4m3fn", 17),
    (DType::F8E4M3FNUZ, "float8_e4m3fnuz", "float8e4m3fnuz", 18),
    (DType::F8E5M2, "float8_e5m2", "float8e5m2", 19),
    (DType::F8E5M2FNUZ, "float8_e5m2fnuz", "float8e5m2fnuz", 20),
    (DType::F8E8M0, "float8_e8m0fnu", "float8e8m0", 24),
    (DType::F4E2M1, "float4_e2m1fn", "float4e2m1", 23),
    (DType::I4, "int4", "int4", 22),
    (DType::U4, "uint4", "uint4", 21),
    (DType::I2, "int2", "int2", 26),
    (DType::U2, "uint2", "uint2", 25),
];

/// The first type number that NumPy gives to types from other packages.
const FIRST_USER_TYPE: i32 = 256;

fn row(dtype: DType) -> PyResult<usize> {
    let row = TYPES.iter().position(|(known, ..)| *known == dtype);
    row.ok_or_else(|| UnsupportedError::new_err(format!("NumPy has no type for {dtype}")))
}

pub(crate) fn onnx_name(dtype: DType) -> PyResult<&'static str> {
    Ok(TYPES[row(dtype)?].2)
}

pub(crate) fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    static DESCRIPTORS: [PyOnceLock<Py<PyArrayDescr>>; TYPES.len()] = [const { PyOnceLock::new() }; TYPES.len()];
    let row = row(dtype)?;
    let make = || {
        let name = TYPES[row].1;
        if (dtype == DType::BF16 || dtype.is_storage()) && py.import("ml_dtypes").is_err() {
            return Err(UnsupportedError::new_err(format!("arrays of {name} need the package ml_dtypes")));
        }
        Ok(PyArrayDescr::new(py, name)?.unbind())
    };
    Ok(DESCRIPTORS[row].get_or_try_init(py, make)?.bind(py))
}

/// The type that matches NumPy's, if there is one.
pub(crate) fn from_numpy(descr: &Bound<'_, PyArrayDescr>) -> PyResult<Option<DType>> {
    if descr.num() >= FIRST_USER_TYPE {
        let name: String = descr.getattr("name")?.extract()?;
        return Ok(TYPES.iter().find(|(_, known, ..)| *known == name).map(|(dtype, ..)| *dtype));
    }
    // Fetching the name costs microseconds. NumPy's code for a kind is the first letter of its types' names.
    let is_match = |(dtype, name, ..): &&(DType, &str, &str, i64)| {
        name.as_bytes()[0] == descr.kind() && dtype.bits() == 8 * descr.itemsize()
    };
    Ok(TYPES.iter().find(is_match).map(|(dtype, ..)| *dtype))
}

pub(crate) fn from_code(code: i64) -> Option<DType> {
    TYPES.iter().find(|(.., own)| *own == code).map(|(dtype, ..)| *dtype)
}

/// The type that an ONNX code stands for, or anything that NumPy takes for a type.
pub(crate) fn parse(element_type: &Bound<'_, PyAny>) -> PyResult<DType> {
    let dtype = if element_type.is_instance_of::<PyInt>() {
        element_type.extract().ok().and_then(from_code)
    } else if element_type.is_none() {
        None
    } else {
        from_numpy(&PyArrayDescr::new(element_type.py(), element_type)?)?
    };
    dtype.ok_or_else(|| InputError::new_err(format!("no tensor has the element type {element_type}")))
}

/// The ONNX code of what [`parse`] takes.
#[pyfunction]
pub(crate) fn element_type(element_type: &Bound<'_, PyAny>) -> PyResult<i64> {
    Ok(TYPES[row(parse(element_type)?)?].3)
}

/// The shape of a buffer or a value, the code and the name of its type in ONNX, and its size in bytes.
#[pyfunction]
pub(crate) fn describe(tensor: &Bound<'_, PyAny>) -> PyResult<(Vec<usize>, i64, &'static str, Option<usize>)> {
    let (dtype, shape) = match tensor.cast::<Buffer>() {
        Ok(buffer) => (buffer.get().dtype, &buffer.get().shape),
        Err(_) => tensor.cast::<Value>()?.get().dtype_and_shape(),
    };
    let (_, _, name, code) = TYPES[row(dtype)?];
    Ok((shape.to_vec(), code, name, dtype.bytes_for(shape.elements())))
}
