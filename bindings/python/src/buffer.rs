//! Tensors in host memory that may be written and shared: what an `OrtValue` on the CPU holds.

#![allow(unsafe_code, reason = "the memory is shared with NumPy, with DLPack's libraries and with callers' pointers")]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use ferrule_api::{DType, Shape, Tensor};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};

use crate::errors::{self, InputError};
use crate::{arrays, dlpack, feeds, types};

/// Bytes that their owner keeps alive and in place.
pub(crate) struct Memory {
    start: NonNull<u8>,
    len: usize,
    is_writable: bool,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the owner may go to any thread. As with a NumPy array, it is for the caller not to write to the bytes while
// another thread uses them.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

/// Lends memory to a tensor.
struct Lent(Arc<Memory>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps so many bytes alive.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.0.len) }
    }
}

/// A dense tensor of numbers. Types narrower than a byte are packed.
#[pyclass(frozen, module = "ferrule._native")]
#[derive(Clone)]
pub(crate) struct Buffer {
    pub(crate) memory: Arc<Memory>,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
}

impl Buffer {
    /// # Safety
    /// For as long as `owner` lives, `start` must point to the elements of such a tensor.
    pub(crate) unsafe fn over(
        start: *mut u8,
        dtype: DType,
        shape: Shape,
        is_writable: bool,
        owner: impl Any + Send + Sync,
    ) -> PyResult<Self> {
        if dtype == DType::String {
            return Err(InputError::new_err("strings have no fixed size, so they cannot share memory"));
        }
        let len = Tensor::bytes_needed(dtype, &shape).map_err(errors::of_call)?;
        let start = match NonNull::new(start) {
            Some(start) => start,
            None if len == 0 => NonNull::<u64>::dangling().cast(),
            None => return Err(InputError::new_err("the pointer to the elements is null")),
        };
        Ok(Self { memory: Arc::new(Memory { start, len, is_writable, _owner: Box::new(owner) }), dtype, shape })
    }

    /// Takes over the tensor's memory, unless something else shares that.
    pub(crate) fn take(tensor: Tensor) -> PyResult<Self> {
        let dtype = tensor.dtype();
        let shape = tensor.shape().clone();
        let mut bytes = arrays::writable(tensor).map_err(errors::of_call)?;
        // SAFETY: moving `bytes` does not move the elements.
        unsafe { Self::over(bytes.as_mut_ptr(), dtype, shape, true, bytes) }
    }

    /// The same elements in another shape.
    pub(crate) fn reshaped(self, shape: Shape) -> Self {
        assert_eq!(shape.elements(), self.shape.elements());
        Self { shape, ..self }
    }

    /// A tensor that shares the memory. Whatever keeps it beyond a call needs [`arrays::owned`].
    pub(crate) fn tensor(&self) -> PyResult<Tensor> {
        Tensor::from_bytes(self.dtype, &self.shape, Bytes::from_owner(Lent(self.memory.clone())))
            .map_err(errors::of_call)
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.address()..self.address() + self.memory.len
    }

    pub(crate) fn check_writable(&self) -> PyResult<()> {
        if self.is_writable() { Ok(()) } else { Err(InputError::new_err("the memory is read-only")) }
    }

    /// Overwrites the elements with as many of the same type.
    pub(crate) fn store(&self, tensor: &Tensor) -> PyResult<()> {
        self.check_writable()?;
        if tensor.dtype() != self.dtype || tensor.len() != self.shape.elements() {
            let given = format!("{} {}", tensor.dtype(), tensor.shape());
            return Err(InputError::new_err(format!("{given} does not fit {} {}", self.dtype, self.shape)));
        }
        // SAFETY: both have so many bytes, and may overlap.
        unsafe { std::ptr::copy(tensor.bytes().as_ptr(), self.memory.start(), self.memory.len) };
        Ok(())
    }

    /// Lends the bytes of each buffer to `work`.
    ///
    /// # Panics
    /// If one is read-only, or shares memory with another or with one of `inputs`.
    pub(crate) fn write_with<T>(
        buffers: &[&Self],
        inputs: &[Range<usize>],
        work: impl FnOnce(Vec<&mut [u8]>) -> T,
    ) -> T {
        let mut lent = Vec::new();
        for (position, buffer) in buffers.iter().enumerate() {
            let earlier = buffers[..position].iter().map(|other| other.addresses());
            assert!(buffer.is_writable() && !buffer.overlaps(earlier.chain(inputs.iter().cloned())));
            // SAFETY: the memory is writable, and nothing else in this call refers to it.
            lent.push(unsafe { std::slice::from_raw_parts_mut(buffer.memory.start(), buffer.memory.len) });
        }
        work(lent)
    }

    pub(crate) fn overlaps(&self, others: impl IntoIterator<Item = Range<usize>>) -> bool {
        let own = self.addresses();
        others.into_iter().any(|other| own.start < other.end && other.start < own.end)
    }
}

#[pymethods]
impl Buffer {
    /// Shares the memory of a dense array, whose elements may stand for those of another type of their size.
    #[staticmethod]
    fn of_array(array: &Bound<'_, PyUntypedArray>, element_type: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let descr = array.dtype();
        if !arrays::is_dense(array) || descr.has_object() {
            return Err(InputError::new_err("only a contiguous array of numbers can share its memory"));
        }
        let dtype = types::parse(element_type.unwrap_or(descr.as_any()))?;
        if dtype.bytes() != descr.itemsize() {
            return Err(InputError::new_err(format!("the elements of {dtype} differ in size from those of {descr}")));
        }
        // NumPy gives each element a byte of its own.
        if dtype.bits() < 8 && types::from_numpy(&descr)? == Some(dtype) {
            return Self::take(arrays::borrow(array, || None)?);
        }
        let is_writable = array.getattr("flags")?.getattr("writeable")?.extract()?;
        // SAFETY: NumPy neither frees nor moves the elements of an array to which there is a reference.
        unsafe { Self::over(arrays::start(array), dtype, array.shape().into(), is_writable, array.clone().unbind()) }
    }

    /// Shares the memory of a capsule, or of an object that has `__dlpack__`.
    #[staticmethod]
    fn of_dlpack(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        dlpack::Imported::from(source)?.buffer()
    }

    /// Refers to memory that the caller keeps alive.
    #[staticmethod]
    fn at(address: usize, element_type: &Bound<'_, PyAny>, shape: Vec<usize>) -> PyResult<Self> {
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: ONNX Runtime's `IOBinding` takes a bare address, and leaves it to its caller to give a valid one.
        unsafe { Self::over(start, types::parse(element_type)?, shape.into(), true, ()) }
    }

    /// Has the packed elements that [`to_bytes`](Self::to_bytes) gave.
    #[staticmethod]
    fn from_bytes(bytes: &[u8], element_type: &Bound<'_, PyAny>, shape: Vec<usize>) -> PyResult<Self> {
        let tensor = Tensor::from_bytes(types::parse(element_type)?, shape, Bytes::copy_from_slice(bytes));
        Self::take(tensor.map_err(errors::of_call)?)
    }

    #[staticmethod]
    fn zeros(element_type: &Bound<'_, PyAny>, shape: Vec<usize>) -> PyResult<Self> {
        Self::take(Tensor::zeros(types::parse(element_type)?, shape).map_err(errors::of_call)?)
    }

    /// A copy of any tensor that a run takes.
    #[staticmethod]
    fn copy_of(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::take(feeds::on_host(source)?)
    }

    #[getter]
    fn address(&self) -> usize {
        self.memory.start().expose_provenance()
    }

    #[getter]
    pub(crate) fn is_writable(&self) -> bool {
        self.memory.is_writable
    }

    /// An array that shares the memory, unless the elements are packed.
    fn numpy<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let own = this.get();
        if own.dtype.bits() < 8 {
            return arrays::to_array(this.py(), own.tensor()?);
        }
        // SAFETY: the object keeps these elements alive.
        unsafe { arrays::view(own.memory.start(), own.dtype, &own.shape, own.is_writable(), this.clone().into_any()) }
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.tensor()?.bytes()))
    }

    fn to_dlpack<'py>(&self, py: Python<'py>, is_versioned: bool, is_copy: bool) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::export(py, self, is_versioned, is_copy)
    }

    /// Copies any tensor that a run takes into the memory.
    fn write(&self, source: &Bound<'_, PyAny>) -> PyResult<()> {
        self.store(&feeds::on_host(source)?)
    }
}
