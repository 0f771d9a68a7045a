//! Polling for [interrupts](ferrule_tensor_core::limits::Interrupt) inside a long kernel, at a negligible cost to short
//! ones.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_tensor_core::limits::{Limits, Stop};

/// The work between two polls, in simple operations on elements: a millisecond or a few.
pub const POLL_INTERVAL: usize = 1 << 22;

/// Polls the interrupts of one run on behalf of all its threads.
///
/// A kernel that is stopped leaves the rest of its results unwritten, so none may rely on them for memory safety.
pub struct InterruptPoller {
    limits: Limits,
    has_stopped: AtomicBool,
}

impl InterruptPoller {
    /// A poller for the interrupts that apply to the calling thread.
    pub fn current() -> Self {
        Self { limits: Limits::current(), has_stopped: AtomicBool::new(false) }
    }

    /// Polls now, and fails if an interrupt is due.
    #[inline]
    pub fn check(&self) -> Result<(), Stop> {
        self.limits.check()
    }

    /// Whether to give up before iteration `step` of a loop whose iterations cost `work` each.
    #[inline]
    pub fn should_stop(&self, step: usize, work: usize) -> bool {
        let period = (POLL_INTERVAL >> work.max(1).ilog2()).max(1);
        if step & (period - 1) == period - 1 {
            self.poll();
        }
        self.has_stopped.load(Relaxed)
    }

    /// Polls now, and tells the other threads if an interrupt is due.
    #[cold]
    pub fn poll(&self) {
        if self.check().is_err() {
            self.has_stopped.store(true, Relaxed);
        }
    }

    /// Fails if the kernel that has just run gave up.
    #[inline]
    pub fn outcome(&self) -> Result<(), Stop> {
        if self.has_stopped.load(Relaxed) { self.check() } else { Ok(()) }
    }
}
