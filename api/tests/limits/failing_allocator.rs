//! An allocator that runs out of memory on demand. Code that cannot handle that aborts the tests.

#![allow(unsafe_code, reason = "an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// Anything smaller is bookkeeping, whose size the tests' tensors do not set.
const LARGE: usize = 64 << 10;

thread_local! {
    /// The large allocations that this thread may still make.
    static GRANTED: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct FailingAllocator;

#[global_allocator]
static ALLOCATOR: FailingAllocator = FailingAllocator;

// SAFETY: it fails, or leaves the work to the system's allocator.
unsafe impl GlobalAlloc for FailingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let is_refused = layout.size() >= LARGE && GRANTED.replace(GRANTED.get().saturating_sub(1)) == 0;
        // SAFETY: the caller keeps the contract of `GlobalAlloc`.
        if is_refused { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the contract of `GlobalAlloc`.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Does `work`, in which all large allocations after the first `count` fail.
pub(crate) fn granting<T>(count: usize, work: impl FnOnce() -> T) -> T {
    GRANTED.set(count);
    let result = work();
    GRANTED.set(usize::MAX);
    result
}
