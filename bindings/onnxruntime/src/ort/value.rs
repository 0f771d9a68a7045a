//! Tensors in ONNX Runtime's memory, and the inputs and outputs of a run.

use std::ops::{Deref, Range};
use std::ptr;

use bytes::Bytes;
use ferrule_api::tensor_core::HostBuffer;
use ferrule_api::{DType, Shape, Tensor, onnx};
use ort_sys::{ONNXTensorElementDataType, OrtKernelContext, OrtValue};

use super::{api, check, get, slice};
use crate::error::{Error, Result};

/// ONNX Runtime numbers the types as ONNX does, except for the three after `FLOAT4E2M1`.
pub(super) fn element_type(code: i32) -> Option<DType> {
    const UINT2: i32 = ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2 as i32;
    const INT2: i32 = ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 as i32;
    const FLOAT8E8M0: i32 = ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0 as i32;
    match code {
        UINT2 => Some(DType::U2),
        INT2 => Some(DType::I2),
        FLOAT8E8M0 => Some(DType::F8E8M0),
        _ => onnx::element_type(code),
    }
}

/// A tensor whose address the host can read. That holds for [our GPU memory](crate::memory) too.
pub(crate) struct Value<'v> {
    raw: &'v OrtValue,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    /// Empty for strings, which are C++ objects.
    memory: *mut [u8],
}

/// One that we are to write.
pub(crate) struct ValueMut<'v>(Value<'v>);

/// Lets [`Bytes`] stand for memory that it does not own.
struct Lent(*const [u8]);

// SAFETY: the memory is only read.
unsafe impl Send for Lent {}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the promise of whoever called `Value::lend`.
        unsafe { &*self.0 }
    }
}

impl<'v> Value<'v> {
    /// # Safety
    /// `raw` is null, or lives for `'v` in host memory or in ours.
    pub(crate) unsafe fn new(raw: *const OrtValue) -> Result<Self> {
        // SAFETY: the caller's promise.
        let raw = unsafe { raw.as_ref() }.ok_or_else(|| Error::failure("a value is missing"))?;
        let mut code = 0i32;
        let mut sizes = ptr::null();
        let mut rank = 0;
        let describe = api().GetTensorElementTypeAndShapeDataReference;
        // SAFETY: the call writes the type as an `i32`, and points to sizes that the value owns.
        let shape: Shape = unsafe {
            check(describe(raw, (&raw mut code).cast(), &mut sizes, &mut rank))?;
            slice(sizes, rank).iter().map(|&size| size as usize).collect()
        };
        let dtype = element_type(code).ok_or_else(|| Error::failure(format!("no tensor has the type {code}")))?;
        let len = if dtype == DType::String { 0 } else { Tensor::bytes_needed(dtype, &shape)? };
        let start = if len == 0 { ptr::dangling() } else { get(raw, api().GetTensorData)?.cast::<u8>() };
        if start.is_null() {
            return Err(Error::failure(format!("there is no memory for a tensor of {len} bytes")));
        }
        Ok(Self { raw, dtype, shape, memory: ptr::slice_from_raw_parts_mut(start.cast_mut(), len) })
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.memory.addr()..self.memory.addr() + self.memory.len()
    }

    pub(crate) fn memory(&self) -> *mut [u8] {
        self.memory
    }

    /// A copy.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        if self.dtype == DType::String {
            return Ok(Tensor::from_strings(&self.shape, &self.strings()?)?);
        }
        // SAFETY: the value is alive.
        Ok(Tensor::from_buffer(self.dtype, &self.shape, HostBuffer::copy_of(unsafe { &*self.memory })?)?)
    }

    /// A tensor over the value's own memory.
    ///
    /// # Safety
    /// Neither it nor a clone is read after `'v`, or while the value is written.
    pub(crate) unsafe fn lend(&self) -> Result<Tensor> {
        if self.memory.is_empty() {
            return self.to_tensor();
        }
        Ok(Tensor::from_bytes(self.dtype, &self.shape, Bytes::from_owner(Lent(self.memory)))?)
    }

    fn strings(&self) -> Result<Vec<String>> {
        let read = |index| {
            let mut len = 0;
            // SAFETY: the index is in range, and the buffer has the length that the first call gives.
            let bytes = unsafe {
                check((api().GetStringTensorElementLength)(self.raw, index, &mut len))?;
                let mut bytes = vec![0u8; len];
                check((api().GetStringTensorElement)(self.raw, len, index, bytes.as_mut_ptr().cast()))?;
                bytes
            };
            String::from_utf8(bytes).map_err(|_| Error::invalid(format!("string {index} of a tensor is not UTF-8")))
        };
        (0..self.shape.elements()).map(read).collect()
    }
}

impl<'v> ValueMut<'v> {
    /// # Safety
    /// As for [`Value::new`], and the value is ours to write.
    pub(crate) unsafe fn new(raw: *mut OrtValue) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Value::new(raw) }.map(Self)
    }

    /// # Safety
    /// No other value that is in use overlaps this one.
    pub(crate) unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the value is alive and ours, and the rest is the caller's promise.
        unsafe { &mut *self.0.memory }
    }

    /// Fails unless the value has this type and shape.
    pub(crate) fn check_holds(&self, dtype: DType, shape: &Shape) -> Result<()> {
        if dtype == self.dtype && *shape == self.shape {
            return Ok(());
        }
        Err(Error::failure(format!("a result is {dtype} {shape}, where {} {} is expected", self.dtype, self.shape)))
    }

    pub(crate) fn write(&mut self, tensor: &Tensor) -> Result<()> {
        self.check_holds(tensor.dtype(), tensor.shape())?;
        let Ok(strings) = tensor.strings() else {
            // SAFETY: the type and the shape are the same, and so is the length. The two may overlap.
            unsafe { ptr::copy(tensor.bytes().as_ptr(), self.0.memory.cast(), self.0.memory.len()) };
            return Ok(());
        };
        let raw = ptr::from_ref(self.0.raw).cast_mut();
        for (index, text) in strings.enumerate() {
            let mut buffer = ptr::null_mut();
            // SAFETY: the index is in range, and the call makes the string as long as the text.
            unsafe {
                check((api().GetResizedStringTensorElementBuffer)(raw, index, text.len(), &mut buffer))?;
                ptr::copy_nonoverlapping(text.as_ptr(), buffer.cast(), text.len());
            }
        }
        Ok(())
    }
}

impl<'v> Deref for ValueMut<'v> {
    type Target = Value<'v>;

    fn deref(&self) -> &Value<'v> {
        &self.0
    }
}

/// Copies a value and releases it.
///
/// # Safety
/// `raw` is null, or ours and in host memory.
pub(super) unsafe fn into_tensor(raw: *mut OrtValue) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    unsafe {
        let copy = Value::new(raw).and_then(|value| value.to_tensor());
        (api().ReleaseValue)(raw);
        copy
    }
}

/// One run of a partition.
pub(crate) struct KernelContext<'r>(pub(crate) &'r mut OrtKernelContext);

impl<'r> KernelContext<'r> {
    /// An input that is a tensor. `None` for an empty optional.
    pub(crate) fn input(&self, position: usize) -> Result<Option<Value<'r>>> {
        // SAFETY: an input lives for the run, in the provider's memory.
        self.present_input(position)?.map(|value| unsafe { Value::new(value) }).transpose()
    }

    /// Copies of the tensors of an input that is a sequence in host memory. `None` for an empty optional.
    pub(crate) fn sequence(&self, position: usize) -> Result<Option<Vec<Tensor>>> {
        let Some(sequence) = self.present_input(position)? else { return Ok(None) };
        let mut allocator = ptr::null_mut();
        // SAFETY: the call gives an allocator that is never released.
        check(unsafe { (api().GetAllocatorWithDefaultOptions)(&mut allocator) })?;
        let item = |index: usize| {
            let mut item = ptr::null_mut();
            // SAFETY: the index is in range, and the call gives a value that is ours.
            unsafe {
                check((api().GetValue)(sequence, index as i32, allocator, &mut item))?;
                into_tensor(item)
            }
        };
        (0..get(sequence, api().GetValueCount)?).map(item).collect::<Result<_>>().map(Some)
    }

    fn present_input(&self, position: usize) -> Result<Option<&'r OrtValue>> {
        let mut value = ptr::null();
        // SAFETY: an input lives for the run.
        let value = unsafe {
            check((api().KernelContext_GetInput)(self.0, position, &mut value))?;
            value.as_ref()
        };
        match value {
            Some(value) if get(value, api().HasValue)? != 0 => Ok(Some(value)),
            _ => Ok(None),
        }
    }

    /// Allocates an output, or takes the one that the user has bound. An output's shape can be given only once.
    pub(crate) fn output(&mut self, position: usize, shape: &Shape) -> Result<ValueMut<'r>> {
        let sizes: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        let mut value = ptr::null_mut();
        // SAFETY: an output lives for the run, in the provider's memory, and is ours to write.
        unsafe {
            check((api().KernelContext_GetOutput)(self.0, position, sizes.as_ptr(), sizes.len(), &mut value))?;
            ValueMut::new(value)
        }
    }
}
