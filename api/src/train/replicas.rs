//! Data-parallel training, on devices of this process or with one device in each MPI rank.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;

use super::{Net, Recipe, Replica, Step, Trainer, Training};
use crate::graph::{self, Var};
use crate::parallel::collective::{self, Collectives, Endpoint};
use crate::runtime::share;
use crate::tensor_core::Layout;
use crate::{Backend, Error, Options, Result, Tensor};

/// Trainers that each take some rows of a batch, and together learn what one would from all of them.
///
/// The description must leave the number of rows open, as a [symbol](graph::Builder::symbol).
pub struct Replicas {
    /// Those of this process, each with its link to the others for the present step.
    members: Vec<(Trainer, Arc<RwLock<Endpoint>>)>,
    /// Makes new links, so that a failed step leaves nothing behind.
    connect: Box<dyn Fn() -> Vec<Endpoint> + Send + Sync>,
}

impl Replicas {
    /// One for each of the named devices, as [`split`](crate::split) reads them.
    pub fn new(
        devices: &str,
        threads: Option<NonZeroUsize>,
        recipe: &Recipe,
        describe: impl for<'g> Fn(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let devices = crate::split::side_by_side(devices, threads)?;
        let count = devices.len();
        Self::start(devices, Box::new(move || collective::threads(count)), recipe, describe)
    }

    /// One in each rank, on its `backends`. All ranks must make the same calls.
    #[cfg(feature = "mpi")]
    pub fn across(
        mpi: &collective::Mpi,
        backends: Vec<Arc<dyn Backend>>,
        recipe: &Recipe,
        describe: impl for<'g> Fn(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let mpi = mpi.clone();
        Self::start(vec![backends], Box::new(move || vec![mpi.round()]), recipe, describe)
    }

    fn start(
        devices: Vec<Vec<Arc<dyn Backend>>>,
        connect: Box<dyn Fn() -> Vec<Endpoint> + Send + Sync>,
        recipe: &Recipe,
        describe: impl for<'g> Fn(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let member = |(backends, endpoint): (_, Endpoint)| {
            let (rank, count, link) = (endpoint.rank(), endpoint.size(), Arc::new(RwLock::new(endpoint)));
            let own = link.clone();
            let replica = Replica::new(rank, count, move |tensor| own.read().all_reduce(tensor));
            Ok((Training::for_replica(recipe, replica, &describe)?.start(backends, Options::default())?, link))
        };
        Ok(Self { members: devices.into_iter().zip(connect()).map(member).collect::<Result<_>>()?, connect })
    }

    /// Learns from the rows that this process has of a batch, which are shared out along the first axis of each tensor.
    /// The figures are those of the whole batch, and the other outputs those of the first replica here.
    pub fn step(&mut self, batch: &[(&str, Tensor)]) -> Result<Step> {
        let count = self.members.len();
        for ((_, link), endpoint) in self.members.iter().zip((self.connect)()) {
            *link.write() = endpoint;
        }
        let learn = |number: usize, (trainer, link): &mut (Trainer, Arc<RwLock<Endpoint>>)| {
            let rows = batch.iter().map(|(name, tensor)| {
                rows_of(tensor, number, count)
                    .map(|own| (*name, own))
                    .map_err(|error| Error::Input(format!("input {name:?}: {error}")))
            });
            let step = rows.collect::<Result<Vec<_>>>().and_then(|rows| Ok(trainer.step(rows)?));
            // All replicas find a loss that is not finite by themselves, and must not be kept from finishing that step.
            let is_own = |error: &&Error| !matches!(error, Error::Train(super::Error::NotFinite { .. }));
            step.as_ref().err().filter(is_own).into_iter().for_each(|error| link.read().fail(error));
            step
        };
        let steps = std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                self.members.iter_mut().enumerate().map(|(number, member)| scope.spawn(move || learn(number, member))),
            );
            Vec::from_iter(
                threads
                    .into_iter()
                    .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
            )
        });
        Ok(steps.into_iter().collect::<Result<Vec<_>>>()?.swap_remove(0))
    }

    /// The first trainer here. All have the same weights, so its checkpoint serves all.
    pub fn trainer(&self) -> &Trainer {
        &self.members[0].0
    }

    /// Has each trainer here [resume](Trainer::resume) a checkpoint, of any number of replicas.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        Ok(self.members.iter_mut().try_for_each(|(trainer, _)| trainer.resume(&path))?)
    }
}

/// The rows of a tensor that are for replica `number` of `count`. A tensor without axes goes to all.
pub fn rows_of(tensor: &Tensor, number: usize, count: usize) -> Result<Tensor> {
    let Some(&len) = tensor.shape().first() else { return Ok(tensor.clone()) };
    if len < count || number >= count {
        return Err(Error::Input(format!("{len} rows leave none for replica {number} of {count}")));
    }
    let rows = share(len, count, number);
    Ok(tensor.select(&Layout::dense(tensor.shape()).slice(0, rows.start, rows.len(), 1))?)
}
