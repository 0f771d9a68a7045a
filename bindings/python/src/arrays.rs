//! NumPy arrays as tensors and back, without a copy where that is sound.

#![allow(unsafe_code, reason = "arrays and tensors share their memory through NumPy's C interface")]

use std::ptr::null_mut;

use bytes::{Bytes, BytesMut};
use ferrule_api::runtime::Data;
use ferrule_api::tensor_core::HostBuffer;
use ferrule_api::{DType, Tensor, graph};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, npy_intp};
use numpy::{PY_ARRAY_API, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;

use crate::errors::{self, InputError};
use crate::spare::Home;
use crate::types;

/// The elements of a dense array, which it keeps alive.
struct ArrayBytes {
    _array: Py<PyUntypedArray>,
    elements: *const [u8],
}

// SAFETY: the pointer is only read, and `Py` may be dropped on any thread.
unsafe impl Send for ArrayBytes {}

impl AsRef<[u8]> for ArrayBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: NumPy neither frees nor moves the elements of an array to which there is a reference. As with any
        // extension that releases the GIL, it is for the caller not to write to them during a call.
        unsafe { &*self.elements }
    }
}

/// A function of the package's module for the conversions that NumPy does best.
pub(crate) fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE.get_or_try_init(py, || py.import("ferrule._arrays").map(Bound::unbind))?.bind(py).getattr(name)
}

pub(crate) fn is_dense(array: &Bound<'_, PyUntypedArray>) -> bool {
    array.is_c_contiguous() && array.is_aligned() && array.dtype().is_native_byteorder() != Some(false)
}

/// The address of the first element.
pub(crate) fn start(array: &Bound<'_, PyUntypedArray>) -> *mut u8 {
    // SAFETY: the object is an array.
    unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// Converts an array-like to a tensor, which shares the memory of a dense array. Its owner may change that
/// after the call, so whatever keeps the tensor for longer needs [`owned`]. Python's own numbers become `declared`.
pub(crate) fn borrow(value: &Bound<'_, PyAny>, declared: impl FnOnce() -> Option<DType>) -> PyResult<Tensor> {
    let copy;
    let array = match value.cast::<PyUntypedArray>().ok().filter(|array| is_dense(array)) {
        Some(array) => array,
        None => {
            let py = value.py();
            let declared = declared().map(|dtype| types::to_numpy(py, dtype)).transpose()?;
            copy = helper(py, "dense")?.call1((value, declared))?;
            let array = copy.cast()?;
            if !is_dense(array) {
                return Err(InputError::new_err("it cannot be made contiguous"));
            }
            array
        }
    };
    let descr = array.dtype();
    if matches!(descr.kind(), b'O' | b'U' | b'S' | b'T') {
        let strings: Vec<PyBackedStr> = helper(value.py(), "strings")?.call1((array,))?.extract()?;
        return Tensor::from_strings(array.shape(), &strings).map_err(errors::of_call);
    }
    let dtype = types::from_numpy(&descr)?.ok_or_else(|| InputError::new_err(format!("no tensor holds {descr}")))?;
    if array.is_empty() {
        return Tensor::zeros(dtype, array.shape()).map_err(errors::of_call);
    }
    let elements = std::ptr::slice_from_raw_parts(start(array).cast_const(), array.len() * descr.itemsize());
    let bytes = Bytes::from_owner(ArrayBytes { _array: array.clone().unbind(), elements });
    // NumPy gives each element a byte of its own.
    let tensor = if dtype.bits() < 8 {
        Tensor::from_bytes(DType::U8, array.shape(), bytes).and_then(|codes| Tensor::from_codes(dtype, &codes))
    } else {
        Tensor::from_bytes(dtype, array.shape(), bytes)
    };
    tensor.map_err(errors::of_call)
}

/// The tensor in memory that nothing else shares. It is copied only if necessary.
pub(crate) fn owned(tensor: Tensor) -> graph::Result<Tensor> {
    let dtype = tensor.dtype();
    let shape = tensor.shape().clone();
    Ok(Tensor::from_bytes(dtype, shape, writable(tensor)?)?)
}

/// Likewise for a tensor that may be on a device, where nothing can change it.
pub(crate) fn owned_data(data: Data) -> graph::Result<Data> {
    match data {
        Data::Host(tensor) => Ok(owned(tensor)?.into()),
        on_device => Ok(on_device),
    }
}

/// The tensor's memory, or a copy if something else shares it.
pub(crate) fn writable(tensor: Tensor) -> graph::Result<BytesMut> {
    tensor.into_bytes().try_into_mut().or_else(|shared| Ok(Bytes::from(HostBuffer::copy_of(&shared)?).into()))
}

/// The memory behind an array.
#[pyclass(frozen, module = "ferrule._native")]
struct Memory {
    bytes: BytesMut,
    home: Option<Home>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(home) = self.home.take() {
            home.give_back(std::mem::take(&mut self.bytes));
        }
    }
}

/// A writable array, which takes over the tensor's memory unless something else shares that.
pub(crate) fn to_array(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    to_array_of(None, py, tensor)
}

/// The same, for memory that may go back to a session.
pub(crate) fn to_array_of(home: Option<Home>, py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    if let Ok(strings) = tensor.strings() {
        return helper(py, "of_strings")?.call1((strings.collect::<Vec<_>>(), &tensor.shape()[..]));
    }
    let dtype = tensor.dtype();
    let shape = tensor.shape().clone();
    let tensor = if dtype.bits() < 8 { tensor.codes().map_err(errors::of_call)? } else { tensor };
    let mut bytes = writable(tensor).map_err(errors::of_call)?;
    let start = bytes.as_mut_ptr();
    let memory = Bound::new(py, Memory { bytes, home })?;
    // SAFETY: `memory` holds these elements, and only the array will touch them.
    unsafe { view(start, dtype, &shape, true, memory.into_any()) }
}

/// An array over the memory at `start`.
///
/// # Safety
/// For as long as `owner` lives, `start` must point to the elements of a dense array of this type and shape.
pub(crate) unsafe fn view<'py>(
    start: *mut u8,
    dtype: DType,
    shape: &[usize],
    is_writable: bool,
    owner: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = owner.py();
    let descr = types::to_numpy(py, dtype)?.clone();
    let mut sizes: Vec<_> = shape.iter().map(|&size| size as npy_intp).collect();
    let flags = if is_writable { NPY_ARRAY_WRITEABLE } else { 0 };
    // SAFETY: the caller vouches for the elements. The array takes over the references to `descr` and to `owner`.
    unsafe {
        let class = npyffi::get_type_object(py, NpyTypes::PyArray_Type);
        let descr = descr.into_dtype_ptr();
        let rank = sizes.len() as _;
        let sizes = sizes.as_mut_ptr();
        let strides = null_mut();
        let array =
            PY_ARRAY_API.PyArray_NewFromDescr(py, class, descr, rank, sizes, strides, start.cast(), flags, null_mut());
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr());
        Ok(array)
    }
}
