//! Counting what ranks send to each other.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::takes_one_step;

/// What a rank has sent to others.
#[derive(Default)]
pub(crate) struct Traffic {
    transfers: AtomicUsize,
    bytes: AtomicUsize,
}

impl Traffic {
    pub(crate) fn add(&self, transfers: usize, bytes: usize) {
        self.transfers.fetch_add(transfers, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn transfers(&self) -> usize {
        self.transfers.load(Relaxed)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

/// The transfers that each rank makes in an all-reduce of so many bytes, and their bytes on average.
pub(crate) fn all_reduce_traffic(bytes: usize, ranks: usize) -> (usize, usize) {
    let others = ranks - 1;
    if takes_one_step(bytes, ranks) { (others, others * bytes) } else { (2 * others, 2 * others * bytes / ranks) }
}
