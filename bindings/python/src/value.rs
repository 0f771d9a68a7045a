//! Tensors that stay on a device between calls.

use ferrule_api::runtime::Data;
use numpy::PyArrayDescr;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::{arrays, errors, types};

/// An immutable tensor on a device. `InferenceSession.upload` and the `keep` of `run` make one, and any run takes it.
#[pyclass(frozen, module = "ferrule")]
pub(crate) struct Value(pub(crate) Data);

impl Value {
    pub(crate) fn new(data: Data) -> PyResult<Self> {
        match data {
            Data::Host(tensor) => Ok(Self(arrays::owned(tensor).map_err(errors::of_call)?.into())),
            on_device => Ok(Self(on_device)),
        }
    }
}

#[pymethods]
impl Value {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The type of the elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        types::to_numpy(py, self.0.dtype()).cloned()
    }

    /// A copy in host memory.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::to_array(py, py.detach(|| self.0.to_host()).map_err(errors::of_call)?)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err("a Value reaches NumPy only as a copy"));
        }
        let array = self.numpy(py)?;
        match dtype {
            Some(dtype) => array.call_method1("astype", (dtype,)),
            None => Ok(array),
        }
    }

    fn __repr__(&self) -> String {
        format!("<ferrule.Value {} {}>", self.0.dtype(), self.0.shape())
    }
}
