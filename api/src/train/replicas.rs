//! Data-parallel training, on devices of this process or with one device in each MPI rank.

use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;

use super::{NamedTensors, Net, Recipe, Replica, StepResult, Trainer, Training};
use crate::graph::{self, Var};
use crate::parallel::collective::{self, Collectives, Endpoint};
use crate::tensor_core::Layout;
use crate::tensor_core::limits::Limits;
use crate::tensor_core::split_range;
use crate::{Backend, Error, Options, Result, Tensor};

/// Data-parallel trainers. Each takes some rows of a batch, and together they learn what one would from all the rows.
///
/// The network's batch size must be dynamic: a [symbol](graph::Builder::symbol).
pub struct Replicas {
    /// The replicas in this process.
    local: Vec<LocalReplica>,
    connect: Connect,
}

/// Makes an endpoint for each local replica. Each step gets new ones, so that a failed step leaves no messages behind.
type Connect = Box<dyn Fn() -> Vec<Endpoint> + Send + Sync>;

struct LocalReplica {
    trainer: Trainer,
    /// Its connection to the other replicas for the current step. The trainer's all-reduce uses it too.
    endpoint: Arc<RwLock<Endpoint>>,
}

impl Replicas {
    /// One replica for each of the named devices, as [`split`](crate::split) reads them.
    pub fn new(
        devices: &str,
        threads: Option<NonZeroUsize>,
        recipe: &Recipe,
        describe: impl for<'g> Fn(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let devices = crate::split::open_each(devices, threads)?;
        let count = devices.len();
        Self::start(devices, Box::new(move || collective::threads(count)), recipe, describe)
    }

    /// One replica in each MPI rank, on its `backends`. All ranks must make the same calls.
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
        connect: Connect,
        recipe: &Recipe,
        describe: impl for<'g> Fn(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let pairs = devices.into_iter().zip(connect());
        let local: Result<Vec<_>> =
            pairs.map(|(backends, endpoint)| LocalReplica::start(backends, endpoint, recipe, &describe)).collect();
        // The other ranks wait for this one's fingerprint, so they must hear of a failure too.
        let fingerprints = match &local {
            Ok(local) => local.iter().map(|replica| replica.trainer.fingerprint()).collect(),
            Err(error) => Err(Error::Input(error.to_string())),
        };
        let agreement = check_equal(&connect(), fingerprints, "starts from other weights");
        let local = local?;
        agreement?;
        Ok(Self { local, connect })
    }

    /// Takes a step on this process's rows of a batch. Each tensor is sharded over the replicas along its first axis.
    /// The loss and the gradient's norm are those of the whole batch. The other outputs are those of the first replica
    /// here that finished.
    ///
    /// The caller's budget and interrupt hold for all replicas.
    pub fn step(&mut self, batch: &[(&str, Tensor)]) -> Result<StepResult> {
        let count = self.local.len();
        let endpoints = (self.connect)();
        if endpoints[0].size() > count || self.trainer().is_sharded() {
            let batches = self.local.iter().map(|replica| Ok(replica.trainer.batches()? as u64)).collect();
            check_equal(&endpoints, batches, "has learnt from another number of batches; resume a checkpoint")?;
        }
        for (replica, endpoint) in self.local.iter().zip(endpoints) {
            *replica.endpoint.write() = endpoint;
        }
        let limits = &Limits::current();
        let results = std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (number, replica) in self.local.iter_mut().enumerate() {
                let shard = shard_batch(batch, number, count);
                threads.push(scope.spawn(move || limits.apply(|| replica.step(shard))));
            }
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
        });
        self.conclude(results)
    }

    /// The result of a step, given that of each local replica.
    fn conclude(&mut self, mut results: Vec<Result<StepResult>>) -> Result<StepResult> {
        let Some(finished) = results.iter().position(Result::is_ok) else {
            // If one ran out of memory or time, the others' errors only echo that.
            let cause = results.iter().position(|result| result.as_ref().is_err_and(|error| error.kind().is_limit()));
            return results.swap_remove(cause.unwrap_or(0));
        };
        if self.trainer().is_sharded() {
            // No other replica has the state that a stopped one lacks.
            let stopped = results.iter().position(Result::is_err);
            return results.swap_remove(stopped.unwrap_or(finished));
        }
        // One has finished, so all had done their last all-reduce. Any that was stopped after that copies its state.
        for (number, result) in results.iter().enumerate() {
            if result.is_err()
                && let Ok([stopped, finished]) = self.local.get_disjoint_mut([number, finished])
            {
                stopped.trainer.copy_state_from(&finished.trainer)?;
            }
        }
        results.swap_remove(finished)
    }

    /// Writes a checkpoint, with all shards of the optimiser's state. With MPI, every rank calls this, and rank 0 writes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let endpoints = (self.connect)();
        let save = || -> Result<()> {
            for (replica, endpoint) in self.local.iter().zip(&endpoints).filter(|(_, endpoint)| endpoint.rank() > 0) {
                send_named(endpoint, 0, &replica.trainer.optimizer_shard()?)?;
            }
            let world = &endpoints[0];
            if world.rank() == 0 {
                let shards = (1..world.size()).map(|rank| receive_named(world, rank)).collect::<Result<Vec<_>>>()?;
                self.trainer().save_with(path, shards.concat())?;
            }
            // The others learn that it is written.
            world.broadcast(0, &Tensor::scalar(true)).map(drop)
        };
        save().inspect_err(|error| endpoints[0].fail(error))
    }

    /// The first local trainer. All have the same weights.
    pub fn trainer(&self) -> &Trainer {
        &self.local[0].trainer
    }

    /// Has each local trainer [resume](Trainer::resume) a checkpoint, which any number of replicas may have written.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let resume = |replica: &mut LocalReplica| {
            replica.trainer.resume(&path)?;
            replica.trainer.fingerprint()
        };
        let fingerprints = self.local.iter_mut().map(resume).collect();
        check_equal(&(self.connect)(), fingerprints, "has resumed another checkpoint")
    }
}

impl LocalReplica {
    fn start(
        backends: Vec<Arc<dyn Backend>>,
        endpoint: Endpoint,
        recipe: &Recipe,
        describe: impl for<'g> Fn(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let rank = endpoint.rank();
        let count = endpoint.size();
        let endpoint = Arc::new(RwLock::new(endpoint));
        let shared = endpoint.clone();
        let replica = Replica::new(rank, count, move |tensor| shared.read().all_reduce(tensor));
        let trainer = Training::for_replica(recipe, replica, describe)?.start(backends, Options::default())?;
        Ok(Self { trainer, endpoint })
    }

    /// Takes a step. If it fails, the other replicas are told.
    fn step(&mut self, shard: Result<Vec<(&str, Tensor)>>) -> Result<StepResult> {
        let result = shard.and_then(|shard| self.trainer.step(shard));
        match &result {
            // Each replica detects a loss that is not finite by itself, and must be allowed to finish that step.
            Ok(_) | Err(Error::NotFinite { .. }) => {}
            Err(error) => self.endpoint.read().fail(error),
        }
        result
    }
}

/// Checks that all replicas have the same value, given those of this process. `difference` says what it means if not.
fn check_equal(endpoints: &[Endpoint], local: Result<Vec<u64>>, difference: &str) -> Result<()> {
    let mut values = local.inspect_err(|error| endpoints[0].fail(error))?;
    if endpoints[0].size() > endpoints.len() {
        values = endpoints[0].all_gather(&Tensor::vector(values), 0)?.to_vec()?;
    }
    match values.iter().position(|value| *value != values[0]) {
        Some(other) => Err(Error::Input(format!("replica {other} differs from replica 0: it {difference}"))),
        None => Ok(()),
    }
}

fn send_named(world: &Endpoint, to: usize, tensors: &NamedTensors) -> Result<()> {
    world.send(to, &Tensor::scalar(tensors.len() as u64))?;
    for (name, tensor) in tensors {
        world.send(to, &Tensor::vector(name.as_bytes().to_vec()))?;
        world.send(to, tensor)?;
    }
    Ok(())
}

fn receive_named(world: &Endpoint, from: usize) -> Result<NamedTensors> {
    let mut tensors = NamedTensors::new();
    for _ in 0..world.receive(from)?.at(0).to_i64() {
        let name = String::from_utf8_lossy(world.receive(from)?.bytes()).into_owned();
        tensors.push((name, world.receive(from)?));
    }
    Ok(tensors)
}

fn shard_batch<'a>(batch: &[(&'a str, Tensor)], number: usize, count: usize) -> Result<Vec<(&'a str, Tensor)>> {
    let shard = |(name, tensor): &(&'a str, Tensor)| match rows_of(tensor, number, count) {
        Ok(rows) => Ok((*name, rows)),
        Err(error) => Err(Error::Input(format!("input {name:?}: {error}"))),
    };
    batch.iter().map(shard).collect()
}

/// The rows of a tensor that are for replica `number` of `count`. A scalar goes to all.
pub fn rows_of(tensor: &Tensor, number: usize, count: usize) -> Result<Tensor> {
    let Some(&len) = tensor.shape().first() else { return Ok(tensor.clone()) };
    if len < count || number >= count {
        return Err(Error::Input(format!("{len} rows leave none for replica {number} of {count}")));
    }
    let rows = split_range(len, count, number);
    Ok(tensor.select(&Layout::dense(tensor.shape()).slice(0, rows.start, rows.len(), 1))?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::graph::shape;
    use crate::tensor_core::limits::Stop;

    fn replicas() -> Result<Replicas> {
        Replicas::new("reference,reference", None, &Recipe::sgd(0.5), |net| {
            let x = net.input("x", DType::F32, shape![net.builder().symbol("rows")])?;
            (x * net.parameter("w", Tensor::scalar(1.0f32))?)?.mean(&[0])
        })
    }

    #[test]
    fn a_step_succeeds_if_any_replica_finished_it() -> Result<()> {
        for stopped in 0..2 {
            let mut group = replicas()?;
            let step = group.step(&[("x", Tensor::vector(vec![1.0f32, 3.0]))])?;
            let weights = group.trainer().weights()?;
            // As if this replica had been stopped between its last all-reduce and its update.
            group.local[stopped] = replicas()?.local.remove(stopped);
            let mut results = vec![Ok(step)];
            results.insert(stopped, Err(Stop::DeadlinePassed.into()));

            assert_eq!(group.conclude(results)?.updates, 1);
            assert_eq!(group.local[stopped].trainer.weights()?, weights);
        }
        Ok(())
    }
}
