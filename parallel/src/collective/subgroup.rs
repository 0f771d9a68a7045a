//! A range of ranks as a communicator of its own.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::Tensor;

use super::Collectives;

pub(crate) struct Subgroup<'a> {
    pub(crate) world: &'a dyn Collectives,
    /// The members, as ranks of `world`. This rank is one of them.
    pub(crate) ranks: Range<usize>,
}

impl Collectives for Subgroup<'_> {
    fn rank(&self) -> usize {
        self.world.rank() - self.ranks.start
    }

    fn size(&self) -> usize {
        self.ranks.len()
    }

    fn send(&self, to: usize, tensor: &Tensor) -> Result<()> {
        self.world.send(self.ranks.start + to, tensor)
    }

    fn receive(&self, from: usize) -> Result<Tensor> {
        self.world.receive(self.ranks.start + from)
    }
}
