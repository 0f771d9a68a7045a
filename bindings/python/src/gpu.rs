//! A GPU that holds tensors for `OrtValue`s, which belong to no session.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrule_api::runtime::Data;
use ferrule_api::tensor_core::Layout;
use ferrule_api::{Backend, Shape, Tensor};
use pyo3::prelude::*;

use crate::errors::{self, InputError};
use crate::feeds;
use crate::fork::Maker;
use crate::value::{self, Value};

/// While it lives, sessions that open the device get this very one, and so can read its tensors in place.
#[pyclass(frozen, module = "ferrule._native")]
pub(crate) struct Gpu {
    backend: Arc<dyn Backend>,
    maker: Maker,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.maker.leak_in_a_child(&self.backend);
    }
}

#[pymethods]
impl Gpu {
    #[new]
    fn new(py: Python<'_>, id: &str) -> PyResult<Self> {
        let mut backends = py.detach(|| ferrule_api::backends(id, Some(NonZeroUsize::MIN))).map_err(errors::of_call)?;
        Ok(Self { maker: Maker::of(&backends), backend: backends.remove(0) })
    }

    #[getter]
    fn id(&self) -> String {
        self.backend.device().id
    }

    /// Copies any tensor that a run takes to the device, by way of the host.
    fn upload(&self, source: &Bound<'_, PyAny>) -> PyResult<Value> {
        value::upload(source, &*self.backend, self.maker)
    }

    /// The first elements of a value on this device, in `shape`.
    fn prefix(&self, value: &Bound<'_, PyAny>, shape: Vec<usize>) -> PyResult<Value> {
        self.maker.check()?;
        let data = feeds::data(value, || None)?;
        let shape = Shape::from(shape);
        Tensor::bytes_needed(data.dtype(), &shape).map_err(errors::of_call)?;
        if shape.elements() > data.shape().elements() {
            return Err(InputError::new_err(format!("a value of {} has too few elements for {shape}", data.shape())));
        }
        let part = Layout::dense(&shape);
        let copy = || match &data {
            _ if *data.shape() == shape => Ok(data.clone()),
            Data::Host(tensor) => Ok(tensor.select(&part)?.into()),
            on_device => self.backend.copy(on_device, &part),
        };
        Value::new(value.py().detach(copy).map_err(errors::of_call)?, self.maker)
    }
}
