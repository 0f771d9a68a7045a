//! Tensors on a device.

use std::ffi::c_void;
use std::ptr::null_mut;

use ferrule_api::runtime::Data;
use ferrule_api::tensor_core::{self, HostBuffer};
use ferrule_api::{Shape, Tensor};

use crate::handle::Object;
use crate::pointer::{items, slot, slots};
use crate::status::{Failure, Result, Status, guard};
use crate::types::dtype;
use crate::{Device, Type};

/// An immutable, dense, row-major tensor on a device. A function on another device takes a copy of it in each call.
pub struct Buffer {
    pub(crate) data: Data,
    shape: Vec<i64>,
}

impl Object for Buffer {
    const KIND: &str = "buffer";
}

impl Buffer {
    pub(crate) fn new(data: Data) -> Self {
        Self { shape: data.shape().iter().map(|&size| size as i64).collect(), data }
    }

    fn bytes(&self) -> Result<usize> {
        Ok(Tensor::bytes_needed(self.data.dtype(), self.data.shape())?)
    }
}

/// A buffer's element type and shape.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BufferInfo {
    /// The type of its elements.
    pub element: Type,
    /// The number of its axes.
    pub rank: usize,
    /// The size of each axis. Valid until the buffer is released.
    pub shape: *const i64,
    /// The bytes of all elements.
    pub bytes: usize,
}

/// Copies `data` to a new buffer on the device. `element` is a `FerruleType`, and `bytes` must be exactly what that and
/// the shape take. A scalar has rank 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_buffer_create(
    device: *const Device,
    element: i32,
    shape: *const i64,
    rank: usize,
    data: *const c_void,
    bytes: usize,
    buffer: *mut *mut Buffer,
) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let buffer = unsafe { slot(buffer, null_mut(), "buffer") }?;
        // SAFETY: the header's rule for pointers.
        let sizes = unsafe { items(shape, rank, "shape") }?;
        // SAFETY: the header's rule for pointers.
        let data = unsafe { items(data.cast::<u8>(), bytes, "data") }?;
        let device = Device::get(device)?;
        let dtype = dtype(element)?;
        let shape: Option<Shape> = sizes.iter().map(|&size| usize::try_from(size).ok()).collect();
        let shape = shape.ok_or_else(|| Failure::argument(format!("the shape {sizes:?} has a negative size")))?;
        let needed = Tensor::bytes_needed(dtype, &shape)?;
        if needed != bytes {
            return Err(tensor_core::Error::Length { dtype, shape, needed, given: bytes }.into());
        }
        let tensor = Tensor::from_buffer(dtype, shape, HostBuffer::copy_of(data)?)?;
        // The runtime unpacks storage types on the host.
        let data = if dtype.is_storage() { tensor.into() } else { device.0[0].upload(&tensor)? };
        *buffer = Buffer::new(data).into_handle();
        Ok(())
    })
}

/// Describes a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_buffer_describe(buffer: *const Buffer, info: *mut BufferInfo) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let info = unsafe { slot(info, BufferInfo::default(), "info") }?;
        let buffer = Buffer::get(buffer)?;
        let element = Type::of(buffer.data.dtype())?;
        let shape = &buffer.shape;
        *info = BufferInfo { element, rank: shape.len(), shape: shape.as_ptr(), bytes: buffer.bytes()? };
        Ok(())
    })
}

/// Copies a buffer's elements to `data`. `bytes` must be exactly their size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_buffer_read(buffer: *const Buffer, data: *mut c_void, bytes: usize) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let data = unsafe { slots(data.cast::<u8>(), bytes, "data") }?;
        let buffer = Buffer::get(buffer)?;
        let dtype = buffer.data.dtype();
        let shape = buffer.data.shape();
        let needed = buffer.bytes()?;
        if needed != bytes {
            return Err(Failure::argument(format!(
                "the buffer is {dtype} {shape}, which has {needed} bytes, not {bytes}"
            )));
        }
        data.write_copy_of_slice(buffer.data.to_host()?.bytes());
        Ok(())
    })
}

/// Releases a buffer.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_buffer_release(buffer: *mut Buffer) -> Status {
    Buffer::release(buffer)
}
