//! Raw memory as kernels see it, and the large blocks that hold weights and scratch.

use std::sync::{Arc, Weak};

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::Error;
use memmap2::MmapMut;
use parking_lot::Mutex;

/// An address that threads may share. Who may touch what behind it is for each kernel to settle.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Address(pub(crate) *mut u8);

// SAFETY: an address alone gives no access; each use of it is in an unsafe block of its own.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

impl Address {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr().cast_mut())
    }

    /// The address of element `index` of an array of `T` that starts here. It need not be aligned.
    #[inline(always)]
    pub(crate) fn at<T>(self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }

    #[inline(always)]
    pub(crate) fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

/// Rows and columns of elements, with strides counted in elements.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Plane {
    pub(crate) start: Address,
    pub(crate) row_stride: isize,
    pub(crate) column_stride: isize,
}

impl Plane {
    /// Rows of adjacent `f32`.
    pub(crate) fn of_rows(start: *mut f32, row_stride: isize) -> Self {
        Self { start: Address(start.cast()), row_stride, column_stride: 1 }
    }

    #[inline(always)]
    pub(crate) fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.start.at::<T>(0).wrapping_offset(self.index(row, column))
    }

    /// The plane that starts at one of this one's elements, which are `width` bytes wide.
    #[inline(always)]
    pub(crate) fn from(self, row: usize, column: usize, width: usize) -> Self {
        Self { start: Address(self.start.0.wrapping_offset(self.index(row, column) * width as isize)), ..self }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { start: self.start, row_stride: self.column_stride, column_stride: self.row_stride }
    }

    #[inline(always)]
    pub(crate) fn index(self, row: usize, column: usize) -> isize {
        row as isize * self.row_stride + column as isize * self.column_stride
    }
}

/// Scratch memory that no call is using.
pub(crate) type Arenas = Mutex<Vec<Block>>;

/// The arenas of a device, which all its executables share and which go with the last of them.
#[derive(Clone, Default)]
pub(crate) struct SharedArenas(Arc<Mutex<Weak<Arenas>>>);

impl SharedArenas {
    pub(crate) fn get(&self) -> Arc<Arenas> {
        let mut known = self.0.lock();
        let arenas = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&arenas);
        arenas
    }
}

/// Zeroed pages straight from the system, which gets them back when the block is dropped.
pub(crate) struct Block {
    pages: MmapMut,
    start: Address,
}

impl Block {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let mut pages = MmapMut::map_anon(bytes.max(1)).map_err(|_| Error::OutOfMemory { bytes })?;
        // Kernels stream through far more memory than the address cache covers in small pages.
        #[cfg(target_os = "linux")]
        let _advice_may_be_ignored = pages.advise(memmap2::Advice::HugePage);
        Ok(Self { start: Address(pages.as_mut_ptr()), pages })
    }

    pub(crate) fn start(&self) -> Address {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.pages.len()
    }
}
