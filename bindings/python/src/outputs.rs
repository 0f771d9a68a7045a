//! The outputs that a call asks for, as Python's objects.

use std::sync::Arc;

use ferrule_api::graph::{Port, Signature};
use ferrule_api::runtime::Data;
use ferrule_api::{DType, Outputs};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::arrays;
use crate::buffer::Buffer;
use crate::errors::InputError;
use crate::fork::Maker;
use crate::spare::SpareMemory;
use crate::value::Value;

/// What an output becomes.
#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    Array,
    /// An array whose memory a later call may use again.
    Recycled(&'a Arc<SpareMemory>),
    /// Strings and maps are no buffers, and become what they do with `Array`.
    Buffer,
    /// It stays on its device.
    Value(Maker),
}

/// The ports called `names`, or all if there are none.
pub(crate) fn select<'a>(signature: &'a Signature, names: &[PyBackedStr]) -> PyResult<Vec<&'a Port>> {
    let ports = &signature.outputs;
    if names.is_empty() {
        return Ok(ports.iter().collect());
    }
    let port = |name: &PyBackedStr| {
        ports.iter().find(|port| port.name == **name).ok_or_else(|| {
            let known: Vec<_> = ports.iter().map(|port| &port.name).collect();
            InputError::new_err(format!("the model has no output {:?}; its outputs are {known:?}", &**name))
        })
    };
    names.iter().map(port).collect()
}

/// A sequence's items, or else one tensor, or none of an empty optional.
pub(crate) fn tensors_of(port: &Port, outputs: &Outputs<Data>, stays: bool) -> ferrule_api::Result<Vec<Data>> {
    let mut tensors: Vec<&Data> = outputs.get(&port.name).into_iter().collect();
    if port.sequence {
        tensors.extend((0..).map_while(|index| outputs.get(&port.item(index))));
    }
    tensors.into_iter().map(|data| Ok(if stays { data.clone() } else { data.to_host()?.into() })).collect()
}

/// The object for what [`tensors_of`] gave.
pub(crate) fn to_python<'py>(
    py: Python<'py>,
    port: &Port,
    mut tensors: Vec<Data>,
    form: Form<'_>,
) -> PyResult<Bound<'py, PyAny>> {
    let convert = |data: Data| {
        if let Form::Value(maker) = form {
            return Value::new(data, maker)?.into_bound_py_any(py);
        }
        let tensor = match data {
            Data::Host(tensor) => tensor,
            on_device => on_device.to_host().map_err(crate::errors::of_call)?,
        };
        if let Some(keys) = &port.keys {
            let rows = arrays::to_array(py, tensor)?;
            arrays::helper(py, "maps")?.call1((rows, arrays::to_array(py, keys.clone())?))
        } else if matches!(form, Form::Buffer) && tensor.dtype() != DType::String {
            Buffer::take(tensor)?.into_bound_py_any(py)
        } else if let Form::Recycled(spare) = form {
            arrays::to_array_of(spare.home(port, &tensor), py, tensor)
        } else {
            arrays::to_array(py, tensor)
        }
    };
    if port.sequence && !(port.optional && tensors.is_empty()) {
        tensors.into_iter().map(convert).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
    } else {
        tensors.pop().map(convert).transpose()?.into_bound_py_any(py)
    }
}
