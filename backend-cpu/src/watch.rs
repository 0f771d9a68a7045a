//! Noticing an interrupt inside a long kernel, at a cost that short ones do not feel.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_runtime::tensor_core::limits::{Limits, Stop};

/// The work, in simple operations on elements, between two looks at the interrupts: a millisecond or a few.
pub(crate) const UNWATCHED: usize = 1 << 22;

/// The interrupts of one run, for all its threads.
///
/// A kernel that is stopped leaves the rest of its results unwritten, so none may rely on them for memory safety.
pub(crate) struct Watch {
    limits: Limits,
    has_stopped: AtomicBool,
}

impl Watch {
    /// For the calling thread's interrupts.
    pub(crate) fn new() -> Self {
        Self { limits: Limits::current(), has_stopped: AtomicBool::new(false) }
    }

    pub(crate) fn check(&self) -> Result<(), Stop> {
        self.limits.check()
    }

    /// Whether to give up before step number `step` of a loop whose steps cost `work` each.
    #[inline]
    pub(crate) fn stops(&self, step: usize, work: usize) -> bool {
        let period = (UNWATCHED >> work.max(1).ilog2()).max(1);
        if step & (period - 1) == period - 1 {
            self.look();
        }
        self.has_stopped.load(Relaxed)
    }

    #[cold]
    pub(crate) fn look(&self) {
        if self.check().is_err() {
            self.has_stopped.store(true, Relaxed);
        }
    }

    /// Fails if the kernel that has just run gave up.
    pub(crate) fn outcome(&self) -> Result<(), Stop> {
        if self.has_stopped.load(Relaxed) { self.check() } else { Ok(()) }
    }
}
