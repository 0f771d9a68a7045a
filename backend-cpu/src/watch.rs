//! Noticing an interrupt inside a long kernel, at a cost that short ones do not feel.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_runtime::tensor_core::limits::{Limits, Stop};

/// The work, in simple operations on elements, between two looks at the interrupts: a millisecond or a few.
pub(crate) const POLL_INTERVAL: usize = 1 << 22;

/// The interrupts of one run, for all its threads.
///
/// A kernel that is stopped leaves the rest of its results unwritten, so none may rely on them for memory safety.
pub(crate) struct InterruptPoller {
    limits: Limits,
    has_stopped: AtomicBool,
}

impl InterruptPoller {
    /// For the calling thread's interrupts.
    pub(crate) fn new() -> Self {
        Self { limits: Limits::current(), has_stopped: AtomicBool::new(false) }
    }

    pub(crate) fn check(&self) -> Result<(), Stop> {
        self.limits.check()
    }

    /// Whether to give up before step number `step` of a loop whose steps cost `work` each.
    #[inline]
    pub(crate) fn should_stop(&self, step: usize, work: usize) -> bool {
        let period = (POLL_INTERVAL >> work.max(1).ilog2()).max(1);
        if step & (period - 1) == period - 1 {
            self.poll();
        }
        self.has_stopped.load(Relaxed)
    }

    #[cold]
    pub(crate) fn poll(&self) {
        if self.check().is_err() {
            self.has_stopped.store(true, Relaxed);
        }
    }

    /// Fails if the kernel that has just run gave up.
    pub(crate) fn outcome(&self) -> Result<(), Stop> {
        if self.has_stopped.load(Relaxed) { self.check() } else { Ok(()) }
    }
}
