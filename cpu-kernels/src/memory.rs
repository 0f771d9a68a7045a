//! Raw memory as kernels see it, and the large buffers that hold packed weights and scratch data.

use std::alloc::Layout;

use ferrule_tensor_core::Result;
use ferrule_tensor_core::limits::{self, Charge};
use memmap2::MmapMut;

/// Whether this is a build for a memory checker, made with `FERRULE_ISOLATE_BUFFERS` set. Each [`PageBuffer`] is then
/// a heap allocation of its exact size, and none is reused.
pub const IS_ISOLATED: bool = option_env!("FERRULE_ISOLATE_BUFFERS").is_some();

/// Rounds `bytes` up to whole pairs of cache lines. On overflow it gives a size that no allocation can have.
#[inline]
pub fn aligned(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(128).unwrap_or(usize::MAX)
}

/// A raw pointer that threads may share. Each kernel decides which thread may touch what behind it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Address(pub *mut u8);

// SAFETY: an address alone gives no access; each use of it is in an unsafe block of its own.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

impl Address {
    /// The start of a slice. Nothing may be written through it.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr().cast_mut())
    }

    /// The address of element `index` of an array of `T` that starts here. It need not be aligned.
    #[inline(always)]
    pub fn at<T>(self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }

    /// The address so many bytes further on.
    #[inline(always)]
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

/// A strided matrix in raw memory. It has no size and no element type of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plane {
    /// The element in the first row and the first column.
    pub start: Address,
    /// The distance from one row to the next, in elements.
    pub row_stride: isize,
    /// The distance from one column to the next, in elements.
    pub column_stride: isize,
}

impl Plane {
    /// A matrix of `f32` whose rows are contiguous.
    #[inline]
    pub fn of_rows(start: *mut f32, row_stride: isize) -> Self {
        Self { start: Address(start.cast()), row_stride, column_stride: 1 }
    }

    /// The address of an element.
    #[inline(always)]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.start.at::<T>(0).wrapping_offset(self.index(row, column))
    }

    /// The plane that starts at one of this one's elements, which are `width` bytes wide.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize, width: usize) -> Self {
        Self { start: Address(self.start.0.wrapping_offset(self.index(row, column) * width as isize)), ..self }
    }

    /// The same memory with rows and columns swapped.
    #[inline]
    pub fn transposed(self) -> Self {
        Self { start: self.start, row_stride: self.column_stride, column_stride: self.row_stride }
    }

    #[inline(always)]
    fn index(self, row: usize, column: usize) -> isize {
        row as isize * self.row_stride + column as isize * self.column_stride
    }
}

/// Zeroed pages straight from the system, which gets them back when the buffer is dropped.
pub struct PageBuffer {
    pages: Pages,
    start: Address,
    len: usize,
    _charge: Charge,
}

enum Pages {
    Mapped(MmapMut),
    /// In an [isolated](IS_ISOLATED) build, so that a checker knows the exact end, and in WebAssembly, which maps nothing.
    Heap(Address, Layout),
}

impl PageBuffer {
    /// Allocates `len` bytes, which count against the thread's [budget](limits::Budget).
    pub fn new(len: usize) -> Result<Self> {
        let ((pages, start), _charge) = limits::allocate(len, || Pages::new(len.max(1)))?;
        Ok(Self { pages, start, len, _charge })
    }

    /// The first byte. It is [`aligned`].
    #[inline]
    pub fn start(&self) -> Address {
        self.start
    }

    /// The size in bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Gives the pages that lie wholly in `range` back to the system, on Unix.
    ///
    /// # Safety
    /// `range` lies in the buffer, and nothing uses it again.
    pub unsafe fn release(&self, range: std::ops::Range<usize>) {
        // A multiple of every system's page size.
        const ALIGNMENT: usize = 64 << 10;
        let base = self.start.0.addr();
        let start = (base + range.start).next_multiple_of(ALIGNMENT) - base;
        let len = range.end.saturating_sub(start) / ALIGNMENT * ALIGNMENT;
        if let Pages::Mapped(map) = &self.pages
            && len > 0
        {
            // SAFETY: the pages lie in the map, and the caller has no more use for them.
            #[cfg(unix)]
            let _advice_may_be_ignored =
                unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
            #[cfg(not(unix))]
            let _stays_until_it_is_dropped = map;
        }
    }
}

impl Pages {
    fn new(bytes: usize) -> Option<(Self, Address)> {
        if IS_ISOLATED || cfg!(target_family = "wasm") {
            let layout = Layout::from_size_align(bytes, aligned(1)).ok()?;
            // SAFETY: the size is not zero.
            let start = Address(unsafe { std::alloc::alloc_zeroed(layout) });
            if start.0.is_null() {
                return None;
            }
            return Some((Self::Heap(start, layout), start));
        }
        let mut map = MmapMut::map_anon(bytes).ok()?;
        // Kernels stream through far more memory than the TLB covers with small pages.
        #[cfg(target_os = "linux")]
        let _advice_may_be_ignored = map.advise(memmap2::Advice::HugePage);
        let start = Address(map.as_mut_ptr());
        Some((Self::Mapped(map), start))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Self::Heap(start, layout) = *self {
            // SAFETY: `new` allocated it with this layout.
            unsafe { std::alloc::dealloc(start.0, layout) };
        }
    }
}
