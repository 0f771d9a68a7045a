//! Data-parallel training, on devices of this process or with one device in each MPI rank.

use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;
use std::thread::ScopedJoinHandle;

use parking_lot::RwLock;

use super::{Net, Recipe, Replica, StepResult, Trainer, Training};
use crate::graph::{self, Var};
use crate::parallel::collective::{self, Collectives, Endpoint};
use crate::tensor_core::Layout;
use crate::tensor_core::limits::Limits;
use crate::tensor_core::split_range;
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
            let rank = endpoint.rank();
            let count = endpoint.size();
            let link = Arc::new(RwLock::new(endpoint));
            let own = link.clone();
            let replica = Replica::new(rank, count, move |tensor| own.read().all_reduce(tensor));
            Ok((Training::for_replica(recipe, replica, &describe)?.start(backends, Options::default())?, link))
        };
        let members: Result<Vec<_>> = devices.into_iter().zip(connect()).map(member).collect();
        let fingerprints = match &members {
            Ok(members) => members.iter().map(|(trainer, _)| trainer.fingerprint()).collect(),
            Err(error) => Err(Error::Input(error.to_string())),
        };
        let agreement = agree(&connect(), fingerprints, "starts from other weights");
        let members = members?;
        agreement.map(|()| Self { members, connect })
    }

    /// Learns from the rows that this process has of a batch, which are shared out along the first axis of each tensor.
    /// The figures are those of the whole batch, and the other outputs those of the first replica here.
    ///
    /// The caller's budget and interrupt hold for all replicas.
    pub fn step(&mut self, batch: &[(&str, Tensor)]) -> Result<StepResult> {
        let count = self.members.len();
        let endpoints = (self.connect)();
        if endpoints[0].size() > count {
            let batches = self.trainer().batches().map(|batches| vec![batches as u64]);
            agree(&endpoints, batches, "has learnt from another number of batches; resume a checkpoint")?;
        }
        for ((_, link), endpoint) in self.members.iter().zip(endpoints) {
            *link.write() = endpoint;
        }
        let limits = &Limits::current();
        let steps = std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (number, (trainer, link)) in self.members.iter_mut().enumerate() {
                let rows = batch_of(batch, number, count);
                threads.push(scope.spawn(move || limits.apply(|| learn(trainer, link, rows))));
            }
            let join = |thread: ScopedJoinHandle<'_, _>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            threads.into_iter().map(join).collect::<Vec<_>>()
        });
        self.conclude(steps)
    }

    /// The outcome of a step, given that of each replica here.
    fn conclude(&mut self, mut steps: Vec<Result<StepResult>>) -> Result<StepResult> {
        let Some(ahead) = steps.iter().position(Result::is_ok) else {
            // The others only pass on the failure of one that met a limit.
            let cause = steps.iter().position(|step| step.as_ref().is_err_and(|error| error.kind().is_limit()));
            return steps.swap_remove(cause.unwrap_or(0));
        };
        // One has finished, so all had made their last exchange. Any that was stopped after that takes its result.
        for behind in (0..steps.len()).filter(|&number| steps[number].is_err()) {
            if let Ok([(behind, _), (ahead, _)]) = self.members.get_disjoint_mut([behind, ahead]) {
                behind.copy_state_from(ahead)?;
            }
        }
        steps.swap_remove(0)
    }

    /// The first trainer here. All have the same weights, so its checkpoint serves all.
    pub fn trainer(&self) -> &Trainer {
        &self.members[0].0
    }

    /// Has each trainer here [resume](Trainer::resume) a checkpoint, of any number of replicas.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let resume = |(trainer, _): &mut (Trainer, _)| {
            trainer.resume(&path)?;
            trainer.fingerprint()
        };
        let fingerprints = self.members.iter_mut().map(resume).collect();
        agree(&(self.connect)(), fingerprints, "has resumed another checkpoint")
    }
}

/// One replica's step. If it fails, the others hear of it.
fn learn(trainer: &mut Trainer, link: &RwLock<Endpoint>, rows: Result<Vec<(&str, Tensor)>>) -> Result<StepResult> {
    let step = rows.and_then(|rows| trainer.step(rows));
    match &step {
        // All replicas find a loss that is not finite by themselves, and must not be kept from finishing that step.
        Ok(_) | Err(Error::NotFinite { .. }) => {}
        Err(error) => link.read().fail(error),
    }
    step
}

/// Checks that all replicas have the same value, given those of this process. `difference` says what it means if not.
fn agree(endpoints: &[Endpoint], own: Result<Vec<u64>>, difference: &str) -> Result<()> {
    let mut values = own.inspect_err(|error| endpoints[0].fail(error))?;
    if endpoints[0].size() > endpoints.len() {
        values = endpoints[0].all_gather(&Tensor::vector(values), 0)?.to_vec()?;
    }
    match values.iter().position(|value| *value != values[0]) {
        Some(other) => Err(Error::Input(format!("replica {other} differs from replica 0: it {difference}"))),
        None => Ok(()),
    }
}

fn batch_of<'a>(batch: &[(&'a str, Tensor)], number: usize, count: usize) -> Result<Vec<(&'a str, Tensor)>> {
    let own = |(name, tensor): &(&'a str, Tensor)| match rows_of(tensor, number, count) {
        Ok(rows) => Ok((*name, rows)),
        Err(error) => Err(Error::Input(format!("input {name:?}: {error}"))),
    };
    batch.iter().map(own).collect()
}

/// The rows of a tensor that are for replica `number` of `count`. A tensor without axes goes to all.
pub fn rows_of(tensor: &Tensor, number: usize, count: usize) -> Result<Tensor> {
    let Some(&len) = tensor.shape().first() else { return Ok(tensor.clone()) };
    if len < count || number >= count {
        return Err(Error::Input(format!("{len} rows leave none for replica {number} of {count}")));
    }
    let rows = split_range(len, count, number);
    Ok(tensor.select(&Layout::dense(tensor.shape()).slice(0, rows.start, rows.len(), 1))?)
}
