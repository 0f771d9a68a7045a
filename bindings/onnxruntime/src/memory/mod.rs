//! GPU memory as ONNX Runtime sees it.
//!
//! ONNX Runtime takes a device's memory to be addresses: it adds offsets to them, reuses them for other shapes, and
//! constructs strings there. ferrule's GPU tensors are immutable objects instead. So an allocation is host memory, which
//! costs nothing until it is touched, and a table says which ranges of it a GPU tensor stands in for. Writing a whole
//! value enters its tensor, and reading the same value finds it. Any other access to such a range first downloads the
//! tensor into the host memory.

#![allow(unsafe_code, reason = "ONNX Runtime allocates and addresses this memory")]

pub(crate) mod transit;

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Weak};

use ferrule_api::runtime::Data;
use ferrule_api::tensor_core::sync::Mutex;
use ferrule_api::{Backend, DType};

use crate::error::Result;
use crate::ort::{Value, ValueMut};

/// Tells our memory from that of other providers on the same GPU. No PCI or Khronos vendor has this number.
pub(crate) const VENDOR_ID: u32 = u32::from_be_bytes(*b"\0FRL");

/// The alignment of an allocation, and the room before it for its length.
const HEADER_BYTES: usize = 64;

/// A smaller value is not uploaded by itself: it may be a size that the host needs, and it costs a run nothing to carry.
const MIN_UPLOAD_BYTES: usize = 256;

/// By their first address. No two overlap.
static RESIDENTS: Mutex<BTreeMap<usize, Resident>> = Mutex::new(BTreeMap::new());

/// The GPUs that are open.
static BACKENDS: Mutex<BTreeMap<Gpu, Weak<dyn Backend>>> = Mutex::new(BTreeMap::new());

/// The `N` of `vulkan:N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Gpu(pub(crate) u32);

impl Gpu {
    pub(crate) fn named(name: &str) -> Option<Self> {
        name.strip_prefix("vulkan:")?.parse().ok().map(Self)
    }

    /// Has later uploads go to `backend`, if that is a GPU.
    pub(crate) fn adopt(backend: &Arc<dyn Backend>) {
        if let Some(gpu) = Self::named(&backend.device().id) {
            BACKENDS.lock().insert(gpu, Arc::downgrade(backend));
        }
    }

    fn open(self) -> Result<Arc<dyn Backend>> {
        if let Some(backend) = BACKENDS.lock().get(&self).and_then(Weak::upgrade) {
            return Ok(backend);
        }
        let backend = ferrule_api::backends(&format!("vulkan:{}", self.0), None)?.swap_remove(0);
        Self::adopt(&backend);
        Ok(backend)
    }
}

/// A GPU tensor that stands in for some host memory.
#[derive(Clone)]
struct Resident {
    memory: *mut [u8],
    data: Data,
    /// Keeps the GPU open, so that a later session gets the same one.
    backend: Arc<dyn Backend>,
}

// SAFETY: the memory belongs to no thread, and its entry is removed before it is freed.
unsafe impl Send for Resident {}

impl Resident {
    fn addresses(&self) -> Range<usize> {
        self.memory.addr()..self.memory.addr() + self.memory.len()
    }
}

/// Null if there is no room.
pub(crate) fn allocate(len: usize) -> *mut u8 {
    let Some(layout) = layout(len) else { return ptr::null_mut() };
    // SAFETY: the layout is not empty, and starts with room for the length.
    unsafe {
        let header = alloc::alloc(layout);
        if header.is_null() {
            return header;
        }
        header.cast::<usize>().write(len);
        header.add(HEADER_BYTES)
    }
}

/// # Safety
/// `start` is null, or comes from [`allocate`] and is not used again.
pub(crate) unsafe fn free(start: *mut u8) {
    if start.is_null() {
        return;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let header = start.sub(HEADER_BYTES);
        let len = header.cast::<usize>().read();
        forget(&(start.addr()..start.addr() + len));
        alloc::dealloc(header, layout(len).expect("it has been allocated"));
    }
}

fn layout(len: usize) -> Option<Layout> {
    Layout::from_size_align(len.checked_add(HEADER_BYTES)?, HEADER_BYTES).ok()
}

/// The contents of a value in this memory.
///
/// # Safety
/// A result on the host is lent, as by [`Value::lend`].
pub(crate) unsafe fn read(value: &Value<'_>) -> Result<Data> {
    match find(value)? {
        Some(resident) => Ok(resident.data),
        // SAFETY: the caller's promise.
        None => Ok(unsafe { value.lend() }?.into()),
    }
}

/// Gives a value in this memory new contents. `backend` has made them.
pub(crate) fn write(value: &mut ValueMut<'_>, data: Data, backend: &Arc<dyn Backend>) -> Result<()> {
    value.check_holds(data.dtype(), data.shape())?;
    vacate(&value.addresses())?;
    if matches!(data, Data::Host(_)) || value.addresses().is_empty() {
        return value.write(&data.to_host()?);
    }
    let resident = Resident { memory: value.memory(), data, backend: backend.clone() };
    RESIDENTS.lock().insert(value.addresses().start, resident);
    Ok(())
}

/// Copies a value. Each side is in the memory of its GPU, or else in the host's.
pub(crate) fn copy(source: &Value<'_>, from: Option<Gpu>, target: &mut ValueMut<'_>, to: Option<Gpu>) -> Result<()> {
    if to.is_none() {
        transit::note_download(source.addresses().start);
    }
    let tensor = match find(source)? {
        Some(resident) if from == to && source.shape == target.shape => {
            return write(target, resident.data, &resident.backend);
        }
        Some(resident) => resident.data.to_host()?,
        // SAFETY: the tensor is dropped in this call, and neither an upload nor a write keeps it.
        None => unsafe { source.lend() }?,
    };
    let tensor = tensor.reshape(&target.shape)?;
    let is_for_kernels = tensor.dtype() != DType::String && !tensor.dtype().is_storage();
    match to {
        Some(gpu) if is_for_kernels && tensor.bytes().len() >= MIN_UPLOAD_BYTES && !transit::is_in_run() => {
            let backend = gpu.open()?;
            write(target, backend.upload(&tensor)?, &backend)
        }
        _ => {
            vacate(&target.addresses())?;
            target.write(&tensor)
        }
    }
}

/// The tensor that stands in for exactly this value. Without one, the value's host memory is brought up to date.
fn find(value: &Value<'_>) -> Result<Option<Resident>> {
    for resident in overlapping(&value.addresses()) {
        let is_alike = resident.data.dtype() == value.dtype && *resident.data.shape() == value.shape;
        if is_alike && resident.addresses() == value.addresses() {
            return Ok(Some(resident));
        }
        download(&resident)?;
    }
    Ok(None)
}

/// Prepares a range for being overwritten. What shares a tensor with it, but lies outside, moves to the host.
pub(crate) fn vacate(range: &Range<usize>) -> Result<()> {
    for resident in overlapping(range) {
        if resident.addresses().start < range.start || resident.addresses().end > range.end {
            download(&resident)?;
        }
    }
    forget(range);
    Ok(())
}

fn overlapping(range: &Range<usize>) -> Vec<Resident> {
    if range.is_empty() {
        return Vec::new();
    }
    let residents = RESIDENTS.lock();
    let earlier = residents.range(..range.end).rev().map(|(_, resident)| resident);
    earlier.take_while(|resident| resident.addresses().end > range.start).cloned().collect()
}

/// Drops the tensors that start in a range.
fn forget(range: &Range<usize>) {
    let _outside_the_lock: Vec<_> = RESIDENTS.lock().extract_if(range.clone(), |_, _| true).collect();
}

/// Moves a tensor into the host memory that it stands in for, unless another thread has done so.
fn download(resident: &Resident) -> Result<()> {
    let tensor = resident.data.to_host()?;
    let mut residents = RESIDENTS.lock();
    if residents.remove(&resident.addresses().start).is_some() {
        let bytes = &tensor.bytes()[..resident.memory.len()];
        // SAFETY: the memory is allocated while it has an entry, and nothing reads it until that is gone.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), resident.memory.cast(), bytes.len()) };
    }
    Ok(())
}
