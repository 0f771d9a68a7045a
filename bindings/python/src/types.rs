//! Element types as NumPy and ONNX name them.

use ferrule_api::DType;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::errors::UnsupportedError;

/// Each type with its name in NumPy and in ONNX. Those from `BF16` on come from the package `ml_dtypes`.
const TYPES: [(DType, &str, &str); 24] = [
    (DType::F32, "float32", "float"),
    (DType::I64, "int64", "int64"),
    (DType::F64, "float64", "double"),
    (DType::F16, "float16", "float16"),
    (DType::I32, "int32", "int32"),
    (DType::I16, "int16", "int16"),
    (DType::I8, "int8", "int8"),
    (DType::U64, "uint64", "uint64"),
    (DType::U32, "uint32", "uint32"),
    (DType::U16, "uint16", "uint16"),
    (DType::U8, "uint8", "uint8"),
    (DType::Bool, "bool", "bool"),
    (DType::String, "object", "string"),
    (DType::BF16, "bfloat16", "bfloat16"),
    (DType::F8E4M3FN, "float8_e4m3fn", "float8e4m3fn"),
    (DType::F8E4M3FNUZ, "float8_e4m3fnuz", "float8e4m3fnuz"),
    (DType::F8E5M2, "float8_e5m2", "float8e5m2"),
    (DType::F8E5M2FNUZ, "float8_e5m2fnuz", "float8e5m2fnuz"),
    (DType::F8E8M0, "float8_e8m0fnu", "float8e8m0"),
    (DType::F4E2M1, "float4_e2m1fn", "float4e2m1"),
    (DType::I4, "int4", "int4"),
    (DType::U4, "uint4", "uint4"),
    (DType::I2, "int2", "int2"),
    (DType::U2, "uint2", "uint2"),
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
        return Ok(TYPES.iter().find(|(_, known, _)| *known == name).map(|(dtype, ..)| *dtype));
    }
    // Fetching the name costs microseconds. NumPy's code for a kind is the first letter of its types' names.
    let is_match = |(dtype, name, _): &&(DType, &str, &str)| {
        name.as_bytes()[0] == descr.kind() && dtype.bits() == 8 * descr.itemsize()
    };
    Ok(TYPES.iter().find(is_match).map(|(dtype, ..)| *dtype))
}
