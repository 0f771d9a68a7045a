//! DLPack, by which array libraries share memory: the structs of its C interface, version 1, and the capsules in which
//! Python passes them (<https://dmlc.github.io/dlpack/latest/python_spec.html>).

#![allow(unsafe_code, reason = "DLPack is a C interface")]

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use ferrule_api::tensor_core::Layout;
use ferrule_api::{DType, Shape, Tensor};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use pyo3::{ffi, intern};

use crate::buffer::{Buffer, Memory};
use crate::errors::{self, InputError, UnsupportedError};

/// Version 1.1 added the last of the [`TYPE_CODES`].
const VERSION: Version = Version { major: 1, minor: 1 };

const CPU: i32 = 1;
/// The CPU, and the pinned host memory of CUDA and of ROCm.
const HOST_DEVICES: [i32; 3] = [CPU, 3, 11];

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
/// Each element of a type narrower than a byte has a byte of its own.
const IS_PADDED: u64 = 4;

/// The types that share each code. They differ in their bits.
const TYPE_CODES: [(u8, &[DType]); 11] = [
    (0, &[DType::I2, DType::I4, DType::I8, DType::I16, DType::I32, DType::I64]),
    (1, &[DType::U2, DType::U4, DType::U8, DType::U16, DType::U32, DType::U64]),
    (2, &[DType::F16, DType::F32, DType::F64]),
    (4, &[DType::BF16]),
    (6, &[DType::Bool]),
    (10, &[DType::F8E4M3FN]),
    (11, &[DType::F8E4M3FNUZ]),
    (12, &[DType::F8E5M2]),
    (13, &[DType::F8E5M2FNUZ]),
    (14, &[DType::F8E8M0]),
    (17, &[DType::F4E2M1]),
];

#[repr(C)]
#[derive(Clone, Copy)]
struct Version {
    major: u32,
    minor: u32,
}

/// `DLTensor`, with the fields of its device and of its type.
#[repr(C)]
struct RawTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut i64,
    /// In elements. Null means dense.
    strides: *mut i64,
    byte_offset: u64,
}

/// `DLManagedTensor`, which libraries from before version 1 use.
#[repr(C)]
struct Legacy {
    tensor: RawTensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: Version,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: RawTensor,
}

/// A tensor with the function that frees it.
trait Managed: Sized + 'static {
    /// The name of a capsule that owns one, and its name once a consumer has taken that.
    const NAME: &CStr;
    const USED_NAME: &CStr;

    fn new(tensor: RawTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self;
    /// The tensor and its flags.
    fn content(&self) -> PyResult<(&RawTensor, u64)>;
    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";

    fn new(tensor: RawTensor, _: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { tensor, context: null_mut(), deleter: Some(deleter) }
    }

    fn content(&self) -> PyResult<(&RawTensor, u64)> {
        Ok((&self.tensor, 0))
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";

    fn new(tensor: RawTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { version: VERSION, context: null_mut(), deleter: Some(deleter), flags, tensor }
    }

    fn content(&self) -> PyResult<(&RawTensor, u64)> {
        if self.version.major != VERSION.major {
            return Err(UnsupportedError::new_err(format!("DLPack {} is not supported", self.version.major)));
        }
        Ok((&self.tensor, self.flags))
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

/// Owns a managed tensor.
struct Owned<M: Managed>(NonNull<M>);

// SAFETY: the struct is only read, and DLPack requires of a deleter that any thread may call it.
unsafe impl<M: Managed> Send for Owned<M> {}
// SAFETY: as above.
unsafe impl<M: Managed> Sync for Owned<M> {}

impl<M: Managed> Drop for Owned<M> {
    fn drop(&mut self) {
        // SAFETY: the struct lives until its deleter is called, which only its owner does.
        unsafe {
            if let Some(deleter) = self.0.as_ref().deleter() {
                deleter(self.0.as_ptr());
            }
        }
    }
}

/// Another library's tensor, whose elements may be scattered.
pub(crate) struct Imported {
    /// All memory from the first of its elements to the last, as a vector.
    span: Buffer,
    layout: Layout,
}

impl Imported {
    /// Takes the tensor of a capsule, or of an object that has `__dlpack__`.
    pub(crate) fn from(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = match source.cast::<PyCapsule>() {
            Ok(capsule) => capsule.clone(),
            Err(_) => request(source)?,
        };
        if capsule.is_valid_checked(Some(Versioned::NAME)) {
            Self::take::<Versioned>(&capsule)
        } else if capsule.is_valid_checked(Some(Legacy::NAME)) {
            Self::take::<Legacy>(&capsule)
        } else {
            Err(InputError::new_err("the capsule holds no DLPack tensor, or that has been taken already"))
        }
    }

    fn take<M: Managed>(capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let pointer = capsule.pointer_checked(Some(M::NAME))?.cast::<M>();
        // SAFETY: the object is a capsule, and the name is static. Its destructor now leaves the tensor to us.
        if unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) } != 0 {
            return Err(PyErr::fetch(capsule.py()));
        }
        let owner = Owned(pointer);
        // SAFETY: a capsule of this name holds this struct, which `owner` keeps alive.
        let (raw, flags) = unsafe { pointer.as_ref() }.content()?;
        check_device(raw.device_type)?;
        let dtype = element_type(raw, flags)?;
        let layout = layout(raw, dtype)?;
        let len = layout.span().ok_or_else(too_large)?.end;
        let before = layout.offset().checked_mul(dtype.bytes()).ok_or_else(too_large)?;
        let first = raw.data.cast::<u8>().wrapping_add(raw.byte_offset as usize);
        // SAFETY: the producer vouches for the elements that the strides reach, for as long as `owner` lives.
        let span =
            unsafe { Buffer::over(first.wrapping_sub(before), dtype, [len].into(), flags & READ_ONLY == 0, owner) };
        Ok(Self { span: span?, layout })
    }

    /// A tensor that shares the memory, or else a copy of scattered elements.
    pub(crate) fn tensor(&self) -> PyResult<Tensor> {
        let span = self.span.tensor()?;
        let tensor = if self.layout.is_dense() { span.reshape(self.layout.shape()) } else { span.select(&self.layout) };
        tensor.map_err(errors::of_call)
    }

    /// A buffer that shares the memory.
    pub(crate) fn buffer(self) -> PyResult<Buffer> {
        if !self.layout.is_dense() {
            return Err(InputError::new_err("only a contiguous tensor can share its memory"));
        }
        Ok(self.span.reshaped(self.layout.shape().clone()))
    }
}

/// Asks a producer for a capsule, of version 1 if it knows versions.
fn request<'py>(source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let py = source.py();
    let Some(export) = source.getattr_opt(intern!(py, "__dlpack__"))? else {
        return Err(PyTypeError::new_err(format!("{} does not support DLPack", source.get_type().name()?)));
    };
    if let Some(device) = source.getattr_opt(intern!(py, "__dlpack_device__"))? {
        check_device(device.call0()?.get_item(0)?.extract()?)?;
    }
    // PyTorch exports a view that it negates lazily without its sign.
    if let Some(is_negated) = source.getattr_opt(intern!(py, "is_neg"))?
        && is_negated.call0()?.is_truthy()?
    {
        return Err(PyBufferError::new_err("DLPack cannot describe a negated view: use tensor.resolve_neg()"));
    }
    let keywords = [(intern!(py, "max_version"), (VERSION.major, VERSION.minor))].into_py_dict(py)?;
    let capsule = match export.call((), Some(&keywords)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0(),
        other => other,
    };
    Ok(capsule?.cast_into()?)
}

fn check_device(device_type: i32) -> PyResult<()> {
    if HOST_DEVICES.contains(&device_type) {
        return Ok(());
    }
    let reason =
        format!("the tensor is on a device (of DLPack's type {device_type}), and only host memory can be shared");
    Err(UnsupportedError::new_err(reason))
}

fn element_type(raw: &RawTensor, flags: u64) -> PyResult<DType> {
    let RawTensor { type_code, bits, lanes, .. } = *raw;
    let with_code = TYPE_CODES.iter().filter(|(code, _)| *code == type_code).flat_map(|(_, dtypes)| *dtypes);
    let found = with_code.copied().find(|dtype| dtype.bits() == usize::from(bits) && lanes == 1);
    match found {
        Some(dtype) if bits < 8 && flags & IS_PADDED != 0 => {
            Err(UnsupportedError::new_err(format!("{dtype} must be packed, not padded to bytes")))
        }
        Some(dtype) => Ok(dtype),
        None => {
            let reason = format!("no tensor holds DLPack's type {type_code} with {lanes} x {bits} bits");
            Err(InputError::new_err(reason))
        }
    }
}

/// The positions of the elements, counted from the one with the lowest address.
fn layout(raw: &RawTensor, dtype: DType) -> PyResult<Layout> {
    let invalid = || InputError::new_err("the DLPack tensor has no valid shape");
    let rank = usize::try_from(raw.rank).map_err(|_| invalid())?;
    if rank == 0 {
        return Ok(Layout::dense(&[]));
    }
    if raw.shape.is_null() {
        return Err(invalid());
    }
    // SAFETY: the producer gives a size for each axis.
    let sizes = unsafe { std::slice::from_raw_parts(raw.shape, rank) };
    let shape = sizes.iter().map(|&size| usize::try_from(size)).collect::<Result<Shape, _>>().map_err(|_| invalid())?;
    Tensor::bytes_needed(dtype, &shape).map_err(errors::of_call)?;
    if raw.strides.is_null() || shape.elements() == 0 {
        return Ok(Layout::dense(&shape));
    }
    // SAFETY: and a stride, unless the pointer is null.
    let strides = unsafe { std::slice::from_raw_parts(raw.strides, rank) };
    let axes = shape.iter().copied().zip(strides.iter().map(|&stride| stride as isize));
    let mut offset: usize = 0;
    for (size, stride) in axes.clone().filter(|&(_, stride)| stride < 0) {
        let reach = (size - 1).checked_mul(stride.unsigned_abs());
        offset = reach.and_then(|reach| offset.checked_add(reach)).ok_or_else(too_large)?;
    }
    let layout = Layout::new(axes, offset);
    if dtype.bits() < 8 && !layout.is_dense() {
        return Err(UnsupportedError::new_err(format!("a tensor of {dtype} must be contiguous")));
    }
    Ok(layout)
}

fn too_large() -> PyErr {
    InputError::new_err("the strides of the DLPack tensor reach beyond all memory")
}

/// A managed tensor, followed by all that it points to.
#[repr(C)]
struct Exported<M> {
    managed: M,
    shape: Vec<i64>,
    strides: Vec<i64>,
    memory: Arc<Memory>,
}

/// A capsule that shares the memory of `buffer`. `is_copy` tells its consumer that nothing else does.
pub(crate) fn export<'py>(
    py: Python<'py>,
    buffer: &Buffer,
    is_versioned: bool,
    is_copy: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    let read_only = if buffer.is_writable() { 0 } else { READ_ONLY };
    let copied = if is_copy { IS_COPIED } else { 0 };
    if is_versioned {
        capsule::<Versioned>(py, buffer, read_only | copied)
    } else if buffer.is_writable() {
        capsule::<Legacy>(py, buffer, 0)
    } else {
        Err(PyBufferError::new_err("read-only memory can be shared only with a consumer of DLPack 1"))
    }
}

fn capsule<'py, M: Managed>(py: Python<'py>, buffer: &Buffer, flags: u64) -> PyResult<Bound<'py, PyCapsule>> {
    let dtype = buffer.dtype;
    let Some(&(type_code, _)) = TYPE_CODES.iter().find(|(_, dtypes)| dtypes.contains(&dtype)) else {
        return Err(PyBufferError::new_err(format!("DLPack has no type for {dtype}")));
    };
    let mut shape: Vec<i64> = buffer.shape.iter().map(|&size| size as i64).collect();
    let mut strides: Vec<i64> = Layout::dense(&buffer.shape).strides().iter().map(|&stride| stride as i64).collect();
    let tensor = RawTensor {
        data: if buffer.shape.elements() == 0 { null_mut() } else { buffer.memory.start().cast() },
        device_type: CPU,
        device_id: 0,
        rank: shape.len() as i32,
        type_code,
        bits: dtype.bits() as u8,
        lanes: 1,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let managed = M::new(tensor, flags, delete::<M>);
    let exported = Box::new(Exported { managed, shape, strides, memory: buffer.memory.clone() });
    let owner = Owned(NonNull::from(Box::leak(exported)).cast::<M>());
    // SAFETY: the pointer is to the struct that the name promises, and that lives until its deleter is called.
    let capsule =
        unsafe { PyCapsule::new_with_pointer_and_destructor(py, owner.0.cast(), M::NAME, Some(destroy::<M>)) }?;
    std::mem::forget(owner);
    Ok(capsule)
}

/// The deleter of what [`capsule`] has made.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a leaked box, and its owner deletes it once.
    let exported = unsafe { Box::from_raw(managed.cast::<Exported<M>>()) };
    // The memory may be that of a Python object, which can be released at once only under the GIL.
    Python::try_attach(|_| drop(exported));
}

/// The destructor of a capsule, which frees the tensor unless a consumer has taken it.
unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, under the GIL. While that has its first name, it owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}
