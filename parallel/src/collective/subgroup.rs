//! Some neighbouring ranks as a group of their own, whose transfers are counted.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_runtime::Result;
use ferrule_runtime::graph::Tensor;

use super::Collectives;

/// What a rank has sent to others.
#[derive(Default)]
pub(crate) struct Traffic {
    transfers: AtomicU64,
    bytes: AtomicU64,
}

impl Traffic {
    /// The transfers and their bytes.
    pub(crate) fn counts(&self) -> [u64; 2] {
        [self.transfers.load(Relaxed), self.bytes.load(Relaxed)]
    }
}

pub(crate) struct Group<'a> {
    pub(crate) all: &'a dyn Collectives,
    /// It includes this rank.
    pub(crate) ranks: Range<usize>,
    pub(crate) traffic: &'a Traffic,
}

impl Collectives for Group<'_> {
    fn rank(&self) -> usize {
        self.all.rank() - self.ranks.start
    }

    fn size(&self) -> usize {
        self.ranks.len()
    }

    fn send(&self, to: usize, tensor: &Tensor) -> Result<()> {
        if to != self.rank() {
            self.traffic.transfers.fetch_add(1, Relaxed);
            self.traffic.bytes.fetch_add(tensor.bytes().len() as u64, Relaxed);
        }
        self.all.send(self.ranks.start + to, tensor)
    }

    fn receive(&self, from: usize) -> Result<Tensor> {
        self.all.receive(self.ranks.start + from)
    }
}
