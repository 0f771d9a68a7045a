//! Raw memory as kernels see it, and the large blocks that hold weights and scratch.

use std::alloc::Layout;
use std::sync::{Arc, Weak};

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::limits::{self, Budget, Charge, Idle};
use ferrule_runtime::tensor_core::sync::Mutex;
use memmap2::MmapMut;

use crate::isolation::IS_ISOLATED;
use crate::launch::aligned;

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
#[derive(Default)]
pub(crate) struct ArenaPool(Mutex<Vec<PageBuffer>>);

impl ArenaPool {
    /// One of at least `bytes`.
    pub(crate) fn take(&self, bytes: usize) -> Result<PageBuffer> {
        let spare = self.0.lock().pop();
        spare
            .filter(|arena| arena.len() >= bytes && !IS_ISOLATED)
            .map_or_else(|| with_slack(bytes, PageBuffer::new), Ok)
    }

    pub(crate) fn put(&self, arena: PageBuffer) {
        self.0.lock().push(arena);
    }
}

impl Idle for ArenaPool {
    fn free(&self) {
        self.0.lock().clear();
    }
}

/// Allocates a little more than `bytes` if it can. That costs nothing until it is touched, and lets a value that grows
/// from call to call keep its memory.
pub(crate) fn with_slack<T, E>(bytes: usize, allocate: impl Fn(usize) -> Result<T, E>) -> Result<T, E> {
    allocate(bytes.saturating_add(if IS_ISOLATED { 0 } else { bytes / 8 })).or_else(|_| allocate(bytes))
}

/// The arenas of a device. All its executables with one budget share theirs, which go with the last of them.
#[derive(Clone, Default)]
pub(crate) struct DeviceArenas(Arc<Mutex<Vec<Claim>>>);

type Claim = (Option<Budget>, Weak<ArenaPool>);

impl DeviceArenas {
    /// Those for this thread's budget.
    pub(crate) fn get(&self) -> Arc<ArenaPool> {
        let mut known = self.0.lock();
        let budget = Budget::current();
        known.retain(|(_, arenas)| arenas.strong_count() > 0);
        known.iter().filter(|(own, _)| *own == budget).find_map(|(_, arenas)| arenas.upgrade()).unwrap_or_else(|| {
            let arenas = Arc::<ArenaPool>::default();
            limits::offer_idle(Arc::downgrade(&arenas) as _);
            known.push((budget, Arc::downgrade(&arenas)));
            arenas
        })
    }
}

/// Zeroed pages straight from the system, which gets them back when the block is dropped.
pub(crate) struct PageBuffer {
    _pages: Pages,
    start: Address,
    len: usize,
    _charge: Charge,
}

enum Pages {
    Mapped {
        _map: MmapMut,
    },
    /// In an [isolated](crate::isolation) build, where a checker knows the exact end.
    Heap(Address, Layout),
}

impl PageBuffer {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let ((_pages, start), _charge) = limits::allocate(len, || Pages::new(len.max(1)))?;
        Ok(Self { _pages, start, len, _charge })
    }

    pub(crate) fn start(&self) -> Address {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Pages {
    fn new(bytes: usize) -> Option<(Self, Address)> {
        if IS_ISOLATED {
            let layout = Layout::from_size_align(bytes, aligned(1)).ok()?;
            // SAFETY: the size is not zero.
            let start = Address(unsafe { std::alloc::alloc_zeroed(layout) });
            return (!start.0.is_null()).then(|| (Self::Heap(start, layout), start));
        }
        let mut map = MmapMut::map_anon(bytes).ok()?;
        // Kernels stream through far more memory than the address cache covers in small pages.
        #[cfg(target_os = "linux")]
        let _advice_may_be_ignored = map.advise(memmap2::Advice::HugePage);
        let start = Address(map.as_mut_ptr());
        Some((Self::Mapped { _map: map }, start))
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
