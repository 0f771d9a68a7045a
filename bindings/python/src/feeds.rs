//! Python's objects as the inputs of a call.

use ferrule_api::graph::{Port, Signature};
use ferrule_api::runtime::Data;
use ferrule_api::{DType, Tensor};
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyBufferError, PyException, PyOverflowError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyList, PyMapping, PyTuple};

use crate::buffer::Buffer;
use crate::errors::{self, InputError, UnsupportedError};
use crate::value::Value;
use crate::{arrays, dlpack};

/// The feeds as named tensors. A list for a sequence is its items, and `None` is no input.
pub(crate) fn inputs(signature: &Signature, feeds: &Bound<'_, PyDict>) -> PyResult<Vec<(String, Data)>> {
    let py = feeds.py();
    let mut inputs = Vec::with_capacity(feeds.len());
    for (name, value) in feeds.iter().filter(|(_, value)| !value.is_none()) {
        let name: String =
            name.extract().map_err(|_| InputError::new_err(format!("the name {name} is not a string")))?;
        let port = || signature.inputs.iter().find(|port| port.name == name);
        let convert =
            |value: &Bound<'_, PyAny>| data(value, || port()?.dtype).map_err(|error| name_input(py, &name, error));
        let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
        if is_list
            && let Some(sequence) = port()
            && sequence.sequence
        {
            for (index, item) in value.try_iter()?.enumerate() {
                inputs.push((sequence.item(index), convert(&item?)?));
            }
        } else if value.cast::<PyMapping>().is_ok()
            && let Some(Port { keys: Some(keys), dtype, .. }) = port()
        {
            let keys = arrays::to_array(py, keys.clone())?;
            let values = arrays::helper(py, "map_values")?.call1((&value, keys, *dtype == Some(DType::String)))?;
            let data = convert(&values)?;
            inputs.push((name, data));
        } else {
            let data = convert(&value)?;
            inputs.push((name, data));
        }
    }
    Ok(inputs)
}

/// One tensor, which shares the object's memory where it can. Python's own numbers become `declared`.
pub(crate) fn data(value: &Bound<'_, PyAny>, declared: impl FnOnce() -> Option<DType>) -> PyResult<Data> {
    let py = value.py();
    if value.is_instance_of::<PyUntypedArray>() {
        return Ok(arrays::borrow(value, declared)?.into());
    }
    if let Ok(value) = value.cast::<Value>() {
        return value.get().data().cloned();
    }
    if let Ok(buffer) = value.cast::<Buffer>() {
        return Ok(buffer.get().tensor()?.into());
    }
    if value.is_instance_of::<PyCapsule>() || value.hasattr(intern!(py, "__dlpack__"))? {
        return match dlpack::Imported::from(value) {
            Ok(imported) => Ok(imported.tensor()?.into()),
            // What a library cannot share, such as a tensor on its own device, it may still copy for NumPy.
            Err(error) if error.is_instance_of::<PyException>(py) && value.hasattr(intern!(py, "__array__"))? => {
                arrays::borrow(value, declared).map(Data::from).map_err(|_| error)
            }
            Err(error) => Err(error),
        };
    }
    Ok(arrays::borrow(value, declared)?.into())
}

/// The same in host memory.
pub(crate) fn on_host(value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let data = data(value, || None)?;
    value.py().detach(|| data.to_host()).map_err(errors::of_call)
}

/// Names the input in an error about a value that cannot be converted.
fn name_input(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    let message = format!("input {name:?}: {}", error.value(py));
    let is_bad_value = error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyTypeError>(py)
        || error.is_instance_of::<PyBufferError>(py)
        || error.is_instance_of::<PyOverflowError>(py);
    if is_bad_value {
        InputError::new_err(message)
    } else if error.is_instance_of::<UnsupportedError>(py) {
        UnsupportedError::new_err(message)
    } else {
        error
    }
}
