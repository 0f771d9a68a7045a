//! The ranks that run a split model, as threads of this process or as MPI processes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::tensor_core::limits::Limits;
use ferrule_runtime::{Backend, DeviceInfo, DeviceKind, Error, Result};
use parking_lot::Mutex;

use crate::collective::{Collectives, Endpoint, PeerError, all_to_all, named_threads};

pub(crate) struct ProcessGroup {
    /// The ranks of this process: all of them, or with MPI one.
    pub(crate) local_ranks: Vec<LocalRank>,
    /// The device of every rank, local or not.
    pub(crate) devices: Vec<RankDevice>,
    /// The name of each rank in errors and reports.
    names: Arc<[String]>,
    /// With MPI, starts a round of communication. The lock allows one round at a time.
    start_round: Option<Mutex<StartRound>>,
}

type StartRound = Box<dyn Fn() -> Endpoint + Send>;

pub(crate) struct LocalRank {
    pub(crate) rank: usize,
    /// Its device, and then its fallbacks.
    pub(crate) backends: Vec<Arc<dyn Backend>>,
}

/// What a rank tells the others about its device.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct RankDevice {
    pub(crate) id: String,
    /// The hardware's name and features.
    pub(crate) name: String,
    pub(crate) is_cpu: bool,
    pub(crate) memory_bytes: f64,
}

impl LocalRank {
    pub(crate) fn device(&self) -> &dyn Backend {
        &*self.backends[0]
    }

    fn describe(&self) -> Result<RankDevice> {
        if self.backends.is_empty() {
            return Err(Error::Input(format!("rank {} has no device", self.rank)));
        }
        let DeviceInfo { id, name, kind, features, .. } = self.device().device();
        let memory_bytes = self.device().memory().total.unwrap_or(u64::MAX) as f64;
        let name = if features.is_empty() { name } else { format!("{name} ({})", features.join(", ")) };
        Ok(RankDevice { id, name, is_cpu: kind == DeviceKind::Cpu, memory_bytes })
    }
}

impl ProcessGroup {
    pub(crate) fn local(devices: impl IntoIterator<Item = Vec<Arc<dyn Backend>>>) -> Result<Self> {
        let ranks: Vec<_> =
            devices.into_iter().enumerate().map(|(rank, backends)| LocalRank { rank, backends }).collect();
        if ranks.is_empty() {
            return Err(Error::Input("a split needs at least one device".into()));
        }
        let devices = ranks.iter().map(LocalRank::describe).collect::<Result<_>>()?;
        Ok(Self::new(ranks, devices, None))
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn across(mpi: crate::collective::Mpi, backends: Vec<Arc<dyn Backend>>) -> Result<Self> {
        let local = LocalRank { rank: mpi.rank(), backends };
        let world = mpi.round();
        let device = local.describe().inspect_err(|error| world.fail(error))?;
        let devices = all_gather_object(&world, &device)?;
        Ok(Self::new(vec![local], devices, Some(Box::new(move || mpi.round()))))
    }

    fn new(local_ranks: Vec<LocalRank>, devices: Vec<RankDevice>, start_round: Option<StartRound>) -> Self {
        let names = devices.iter().enumerate().map(|(rank, device)| format!("{} (rank {rank})", device.id)).collect();
        Self { local_ranks, devices, names, start_round: start_round.map(Mutex::new) }
    }

    pub(crate) fn size(&self) -> usize {
        self.devices.len()
    }

    pub(crate) fn is_multi_process(&self) -> bool {
        self.start_round.is_some()
    }

    /// Rank 0's seed, given the one that this process drew.
    pub(crate) fn broadcast_seed(&self, seed: u64) -> Result<u64> {
        if !self.is_multi_process() {
            return Ok(seed);
        }
        let seeds = self.run(|| 0, |_, world| world.broadcast(0, &Tensor::scalar(seed)))?;
        Ok(seeds[0].to_vec::<u64>()?[0])
    }

    /// Runs `work` on all ranks at once, and returns the result of each local rank. `work` gets an index into
    /// `local_ranks`. If one rank fails, all stop, and the error names that rank.
    ///
    /// MPI processes first compare their `fingerprint`, a hash of everything that they must agree on.
    pub(crate) fn run<T: Send>(
        &self,
        fingerprint: impl FnOnce() -> u64,
        work: impl Fn(usize, &dyn Collectives) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let first_error = OnceLock::new();
        let results = match &self.start_round {
            Some(start_round) => {
                let start_round = start_round.lock();
                let fingerprint = fingerprint();
                let world = start_round();
                vec![self.run_rank(&world, &first_error, || {
                    check_fingerprints(&world, fingerprint)?;
                    let result = work(0, &world)?;
                    barrier(&world)?;
                    Ok(result)
                })]
            }
            None => on_threads(named_threads(&self.names), |world| {
                self.run_rank(world, &first_error, || work(world.rank(), world))
            }),
        };
        if let Some(results) = results.into_iter().collect() {
            return Ok(results);
        }
        let no_thread = || Error::device(&self.names[0], "cannot start a thread for each device");
        Err(first_error.into_inner().unwrap_or_else(no_thread))
    }

    /// Runs one rank's work. If that fails, this records the error and tells the other ranks, which may be waiting.
    fn run_rank<T>(
        &self,
        world: &Endpoint,
        first_error: &OnceLock<Error>,
        work: impl FnOnce() -> Result<T>,
    ) -> Option<T> {
        let name = &self.names[world.rank()];
        let error = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(result)) => return Some(result),
            Ok(Err(error)) => error,
            Err(_) => Error::device(name, "it panicked"),
        };
        if PeerError::is_cause_of(&error) {
            // It already names the rank at fault, and the other ranks find out in the same way as this one.
            let _ = first_error.set(error);
        } else {
            let reason = error.to_string();
            let _ = first_error.set(with_rank_name(error, name));
            world.fail(reason);
        }
        None
    }
}

/// Puts a rank's name into one of its errors. Those that callers tell apart by their kind keep it.
fn with_rank_name(error: Error, name: &str) -> Error {
    match error {
        Error::Device { cause, .. } => Error::Device { device: name.into(), cause },
        Error::DeviceLost { .. } => error,
        _ if error.kind().is_limit() => error,
        _ if error.is_unsupported() => Error::Unsupported(format!("{name}: {error}")),
        _ => Error::device(name, error),
    }
}

/// Runs each rank on a thread of its own, and the first on this one. A rank whose thread does not start gives `None`.
fn on_threads<T: Send>(ranks: Vec<Endpoint>, work: impl Fn(&Endpoint) -> Option<T> + Sync) -> Vec<Option<T>> {
    let mut ranks = ranks.into_iter();
    let first = ranks.next();
    let work = &work;
    let limits = &Limits::current();
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .map(|world| std::thread::Builder::new().spawn_scoped(scope, move || limits.apply(|| work(&world))))
            .collect();
        let mut results = vec![first.and_then(|world| work(&world))];
        for thread in threads {
            results.push(thread.ok().and_then(|thread| thread.join().ok()).flatten());
        }
        results
    })
}

fn check_fingerprints(world: &dyn Collectives, fingerprint: u64) -> Result<()> {
    let fingerprints = all_to_all(world, |_| Ok(Tensor::scalar(fingerprint)))?;
    match fingerprints.iter().position(|other| *other != fingerprints[0]) {
        Some(rank) => Err(Error::device(format!("rank {rank}"), PeerError::Mismatch)),
        None => Ok(()),
    }
}

/// Waits until every rank has reached this point.
pub(crate) fn barrier(world: &dyn Collectives) -> Result<()> {
    all_to_all(world, |_| Ok(Tensor::scalar(true)))?;
    Ok(())
}

/// The `value` of every rank.
pub(crate) fn all_gather_object<T: serde::Serialize + serde::de::DeserializeOwned>(
    world: &dyn Collectives,
    value: &T,
) -> Result<Vec<T>> {
    let garbled = |error| Error::device("a rank", error);
    let json = Tensor::vector(serde_json::to_vec(value).map_err(garbled)?);
    let received = all_to_all(world, |_| Ok(json.clone()))?;
    received.iter().map(|json| serde_json::from_slice(json.bytes()).map_err(garbled)).collect()
}
