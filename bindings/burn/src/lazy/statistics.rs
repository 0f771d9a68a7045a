//! Counts that show whether a loop has settled.

use std::cell::RefCell;

/// What a thread has made ferrule do since it started, on all devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The graphs that were compiled.
    pub compilations: u64,
    /// The runs of graphs.
    pub runs: u64,
    /// Those of the runs whose weights were packed beforehand.
    pub packed_runs: u64,
}

thread_local! {
    static COUNTS: RefCell<Statistics> = RefCell::default();
}

/// The counts of the calling thread.
pub fn statistics() -> Statistics {
    COUNTS.with_borrow(|counts| *counts)
}

pub(super) fn count(counter: fn(&mut Statistics) -> &mut u64) {
    COUNTS.with_borrow_mut(|counts| *counter(counts) += 1);
}
