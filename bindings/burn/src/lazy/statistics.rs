//! Counters that show whether a loop has stopped recompiling.

use std::cell::RefCell;

/// What a thread has made ferrule do since it started, on all devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The number of graphs that were compiled.
    pub compilations: u64,
    /// The number of times that a graph was run.
    pub runs: u64,
    /// How many of those runs used prepacked weights.
    pub packed_runs: u64,
}

thread_local! {
    static COUNTS: RefCell<Statistics> = RefCell::default();
}

/// The counters of the calling thread.
pub fn statistics() -> Statistics {
    COUNTS.with_borrow(|counts| *counts)
}

pub(super) fn increment(counter: fn(&mut Statistics) -> &mut u64) {
    COUNTS.with_borrow_mut(|counts| *counter(counts) += 1);
}
