//! Tensors that stay on a device between calls.

use ferrule_api::runtime::Data;
use ferrule_api::{Backend, DType, Shape};
use numpy::PyArrayDescr;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::fork::Maker;
use crate::{arrays, errors, feeds, types};

/// An immutable tensor on a device. `InferenceSession.upload` and the `keep` of `run` make one, and any run takes it.
#[pyclass(frozen, module = "ferrule")]
pub(crate) struct Value {
    data: Data,
    maker: Maker,
}

impl Drop for Value {
    fn drop(&mut self) {
        if self.maker.check().is_err() {
            self.maker.leak_in_a_child(&self.data);
        }
    }
}

impl Value {
    pub(crate) fn new(data: Data, maker: Maker) -> PyResult<Self> {
        Ok(Self { data: arrays::owned_data(data).map_err(errors::of_call)?, maker })
    }

    pub(crate) fn data(&self) -> PyResult<&Data> {
        self.maker.check()?;
        Ok(&self.data)
    }

    pub(crate) fn dtype_and_shape(&self) -> (DType, &Shape) {
        (self.data.dtype(), self.data.shape())
    }
}

/// Copies any tensor that a run takes to `backend`.
pub(crate) fn upload(source: &Bound<'_, PyAny>, backend: &dyn Backend, maker: Maker) -> PyResult<Value> {
    maker.check()?;
    let tensor = feeds::on_host(source)?;
    // The runtime unpacks storage types on the host, and strings stay there.
    if !DType::ARITHMETIC.contains(&tensor.dtype()) {
        return Value::new(tensor.into(), maker);
    }
    Value::new(source.py().detach(|| backend.upload(&tensor)).map_err(errors::of_call)?, maker)
}

#[pymethods]
impl Value {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.data.shape())
    }

    /// The type of the elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        types::to_numpy(py, self.data.dtype()).cloned()
    }

    /// A copy in host memory.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let data = self.data()?;
        arrays::to_array(py, py.detach(|| data.to_host()).map_err(errors::of_call)?)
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

    /// A capsule with a copy in host memory, since a consumer may write to it.
    #[pyo3(signature = (**keywords))]
    fn __dlpack__<'py>(this: &Bound<'py, Self>, keywords: Option<&Bound<'py, PyDict>>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("ferrule._dlpack")?.getattr("export")?.call((this,), keywords)
    }

    /// DLPack's name for the CPU, which is where that copy is.
    fn __dlpack_device__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("ferrule._dlpack")?.getattr("CPU")
    }

    fn __repr__(&self) -> String {
        format!("<ferrule.Value {} {}>", self.data.dtype(), self.data.shape())
    }
}
