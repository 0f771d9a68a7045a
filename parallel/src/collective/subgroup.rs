//! A range of ranks as a communicator of its own, which counts its transfers.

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
    pub(crate) fn transfers(&self) -> u64 {
        self.transfers.load(Relaxed)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}

pub(crate) struct Subgroup<'a> {
    pub(crate) world: &'a dyn Collectives,
    /// The members, as ranks of `world`. This rank is one of them.
    pub(crate) ranks: Range<usize>,
    pub(crate) traffic: &'a Traffic,
}

impl Collectives for Subgroup<'_> {
    fn rank(&self) -> usize {
        self.world.rank() - self.ranks.start
    }

    fn size(&self) -> usize {
        self.ranks.len()
    }

    fn send(&self, to: usize, tensor: &Tensor) -> Result<()> {
        if to != self.rank() {
            self.traffic.transfers.fetch_add(1, Relaxed);
            self.traffic.bytes.fetch_add(tensor.bytes().len() as u64, Relaxed);
        }
        self.world.send(self.ranks.start + to, tensor)
    }

    fn receive(&self, from: usize) -> Result<Tensor> {
        self.world.receive(self.ranks.start + from)
    }
}
