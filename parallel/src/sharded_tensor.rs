//! A tensor that stays with the ranks that computed it, as a KV cache does: sharded by stage, by head and by row.

use std::sync::Arc;

use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::{Data, DeviceTensor, Result};

use crate::collective::{Collectives, Endpoint};
use crate::distribution::Distribution;
use crate::process_group::{ProcessGroup, agree, stable_hash};

pub(crate) struct ShardedTensor {
    pub(crate) group: Arc<ProcessGroup>,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) distribution: Arc<Distribution>,
    /// Each piece that a rank of this process has.
    pub(crate) parts: Vec<Option<Data>>,
    /// All of it, if this process has asked for that while another has kept it.
    pub(crate) whole: Option<Tensor>,
}

impl ShardedTensor {
    /// What processes compare in place of its elements.
    pub(crate) fn fingerprint(&self) -> u64 {
        stable_hash((self.dtype, &self.shape, &self.distribution))
    }

    /// Puts it together on the host. With MPI, all ranks must do so at once.
    pub(crate) fn gather(&self) -> Result<Tensor> {
        if !self.group.is_multi_process() {
            return assemble(&self.distribution, &self.parts);
        }
        let fingerprint = self.fingerprint();
        let distribution = self.distribution.clone();
        let parts = self.parts.clone();
        let mut wholes = self.group.run(move |_, world| {
            agree(world, fingerprint, &[])?;
            send_parts(world, &distribution, &parts, 0..world.size())?;
            receive_whole(world, &distribution)
        })?;
        Ok(wholes.swap_remove(0))
    }
}

impl DeviceTensor for ShardedTensor {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn download(&self) -> Result<Tensor> {
        self.whole.clone().map_or_else(|| self.gather(), Ok)
    }

    fn resized(&self, axis: usize, len: usize) -> Result<Option<Data>> {
        if self.distribution.pieces.iter().any(|piece| piece.region.cuts(axis)) {
            return Ok(None);
        }
        let mut shape = self.shape.clone();
        shape[axis] = len;
        let resized = |part: &Option<Data>| part.as_ref().map(|part| part.resized(axis, len)).transpose();
        Ok(Some(Data::Device(Arc::new(Self {
            group: self.group.clone(),
            dtype: self.dtype,
            shape,
            distribution: self.distribution.clone(),
            parts: self.parts.iter().map(resized).collect::<Result<_>>()?,
            whole: None,
        }))))
    }
}

/// The whole tensor, if all its `parts` are in this process.
pub(crate) fn assemble(distribution: &Distribution, parts: &[Option<Data>]) -> Result<Tensor> {
    distribution.assemble(|position| parts[position].as_ref().expect("all ranks are in this process").to_host())
}

/// Sends the `receivers` what they need of this rank's `parts` to [put the tensor together](receive_whole).
pub(crate) fn send_parts(
    world: &Endpoint,
    distribution: &Distribution,
    parts: &[Option<Data>],
    receivers: impl Iterator<Item = usize> + Clone,
) -> Result<()> {
    if receivers.clone().next().is_none() {
        return Ok(());
    }
    for part in distribution.originals().filter_map(|position| parts[position].as_ref()) {
        let tensor = part.to_host()?;
        for receiver in receivers.clone() {
            world.send(receiver, &tensor)?;
        }
    }
    Ok(())
}

pub(crate) fn receive_whole(world: &Endpoint, distribution: &Distribution) -> Result<Tensor> {
    distribution.assemble(|position| world.receive(distribution.pieces[position].rank))
}
