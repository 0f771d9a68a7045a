//! The ranks that run a split model, as threads of this process or as MPI processes.

use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Backend, DeviceInfo, DeviceKind, Error, Options, Result};
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use crate::collective::{Abandoned, Collectives, Endpoint, PeerError, all_to_all, is_caused_by, named_threads};
use crate::links::{self, RankLinks};
use crate::workers::Workers;

pub(crate) struct ProcessGroup {
    /// The ranks of this process: all of them, or with MPI one.
    pub(crate) local_ranks: Vec<LocalRank>,
    /// The device of every rank, local or not.
    pub(crate) devices: Vec<RankDevice>,
    /// The name of each rank in errors and reports.
    names: Arc<[String]>,
    /// With MPI, starts a round of communication. The lock allows one round at a time.
    start_round: Option<Mutex<StartRound>>,
    workers: Workers,
    /// Those of each local rank, once a split has needed them.
    links: OnceLock<Vec<RankLinks>>,
}

type StartRound = Box<dyn Fn() -> Endpoint + Send>;

pub(crate) struct LocalRank {
    pub(crate) rank: usize,
    /// A lane of its device, and then its fallbacks.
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
    /// `earlier` are the ranks of this process so far. Those on one device get different lanes.
    fn new(rank: usize, mut backends: Vec<Arc<dyn Backend>>, earlier: &[Self]) -> Result<Self> {
        let device = backends.first_mut().ok_or_else(|| Error::Input(format!("rank {rank} has no device")))?;
        let id = device.device().id;
        if let Some(lane) = device.lane(earlier.iter().filter(|other| other.device().device().id == id).count()) {
            *device = lane;
        }
        Ok(Self { rank, backends })
    }

    pub(crate) fn device(&self) -> &dyn Backend {
        &*self.backends[0]
    }

    fn describe(&self) -> RankDevice {
        let DeviceInfo { id, name, kind, features, .. } = self.device().device();
        let memory_bytes = self.device().memory().total.unwrap_or(u64::MAX) as f64;
        let name = if features.is_empty() { name } else { format!("{name} ({})", features.join(", ")) };
        RankDevice { id, name, is_cpu: kind == DeviceKind::Cpu, memory_bytes }
    }
}

impl ProcessGroup {
    pub(crate) fn local(devices: impl IntoIterator<Item = Vec<Arc<dyn Backend>>>) -> Result<Self> {
        let mut ranks = Vec::new();
        for backends in devices {
            ranks.push(LocalRank::new(ranks.len(), backends, &ranks)?);
        }
        if ranks.is_empty() {
            return Err(Error::Input("a split needs at least one device".into()));
        }
        let devices = ranks.iter().map(LocalRank::describe).collect();
        Ok(Self::new(ranks, devices, None))
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn across(mpi: crate::collective::Mpi, backends: Vec<Arc<dyn Backend>>) -> Result<Self> {
        let world = mpi.round();
        let local = LocalRank::new(mpi.rank(), backends, &[]).inspect_err(|error| world.fail(error))?;
        let devices = all_gather_object(&world, &local.describe())?;
        Ok(Self::new(vec![local], devices, Some(Box::new(move || mpi.round()))))
    }

    fn new(local_ranks: Vec<LocalRank>, devices: Vec<RankDevice>, start_round: Option<StartRound>) -> Self {
        let names = devices.iter().enumerate().map(|(rank, device)| format!("{} (rank {rank})", device.id)).collect();
        let start_round = start_round.map(Mutex::new);
        Self { local_ranks, devices, names, start_round, workers: Workers::default(), links: OnceLock::new() }
    }

    pub(crate) fn size(&self) -> usize {
        self.devices.len()
    }

    pub(crate) fn is_multi_process(&self) -> bool {
        self.start_round.is_some()
    }

    /// Whether all ranks are on one GPU, whose work they can only divide.
    pub(crate) fn is_one_gpu(&self) -> bool {
        !self.is_multi_process() && self.devices.iter().all(|device| !device.is_cpu && device.id == self.devices[0].id)
    }

    pub(crate) fn checked_links(&self) -> Option<&[RankLinks]> {
        self.links.get().map(Vec::as_slice)
    }

    /// The links of each local rank. The first call checks them.
    pub(crate) fn links(&self, options: &Options) -> Result<&[RankLinks]> {
        if let Some(links) = self.checked_links() {
            return Ok(links);
        }
        let devices: Vec<_> = self.local_ranks.iter().map(|local| &local.backends[0]).collect();
        let links = links::connect(&devices, options)?;
        Ok(self.links.get_or_init(|| links))
    }

    /// Rank 0's seed, given the one that this process drew.
    pub(crate) fn broadcast_seed(&self, seed: u64) -> Result<u64> {
        if !self.is_multi_process() {
            return Ok(seed);
        }
        Ok(self.run(move |_, world| agree(world, 0, &[seed]))?[0][0][0])
    }

    /// Runs `work` on all ranks at once, and returns the result of each local rank. `work` gets an index into
    /// `local_ranks`. If one rank fails, all stop, and the error names that rank.
    ///
    /// With MPI, `work` must begin with [`agree`].
    pub(crate) fn run<T: Send + 'static>(
        &self,
        work: impl Fn(usize, &Arc<Endpoint>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let first_error = Arc::new(Mutex::new(None));
        let results = match &self.start_round {
            Some(start_round) => {
                let start_round = start_round.lock();
                let world = Arc::new(start_round());
                vec![run_rank(&world, &first_error, || {
                    let result = work(0, &world)?;
                    barrier(&*world)?;
                    Ok(result)
                })]
            }
            None => {
                let work = Arc::new(work);
                let task = |world: Endpoint| {
                    let world = Arc::new(world);
                    let work = work.clone();
                    let first_error = first_error.clone();
                    move || run_rank(&world, &first_error, || work(world.rank(), &world))
                };
                let tasks = named_threads(&self.names).into_iter().map(task).collect();
                let no_thread = |error| Error::device(&self.names[0], format!("a device has no thread: {error}"));
                self.workers.run(tasks).map_err(no_thread)?
            }
        };
        let error = first_error.lock().take();
        error.map_or_else(|| Ok(results.into_iter().flatten().collect()), Err)
    }

    /// Within one rank's work, runs `work` for the numbers 0 and 1 in turns: each computes while the other's messages travel.
    pub(crate) fn interleave<T: Send + 'static>(
        &self,
        world: &Endpoint,
        work: impl Fn(usize, &Arc<Endpoint>) -> Result<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let no_thread = |error| Error::device(world.name(), format!("a micro-batch has no thread: {error}"));
        let mut results = self.workers.run(world.interleave(work).into()).map_err(no_thread)?;
        results.retain(|result| !result.as_ref().is_err_and(is_caused_by::<Abandoned>));
        results.into_iter().collect()
    }
}

/// Runs one rank's work. If that fails, this records the error and tells the other ranks, which may be waiting.
fn run_rank<T>(world: &Endpoint, first_error: &Mutex<Option<Error>>, work: impl FnOnce() -> Result<T>) -> Option<T> {
    let error = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(result)) => return Some(result),
        Ok(Err(error)) => error,
        Err(_) => Error::device(world.name(), "it panicked"),
    };
    if is_caused_by::<PeerError>(&error) {
        // It already names the rank at fault, and the other ranks find out in the same way as this one.
        first_error.lock().get_or_insert(error);
    } else {
        let reason = error.to_string();
        first_error.lock().get_or_insert(with_rank_name(error, world.name()));
        world.fail(reason);
    }
    None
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

/// Checks that all ranks have the same `fingerprint`, a hash of everything that they must agree on. Gives the `words` of each.
pub(crate) fn agree(world: &Endpoint, fingerprint: u64, words: &[u64]) -> Result<Vec<Vec<u64>>> {
    let own = Tensor::vector([words, &[fingerprint]].concat());
    let mut all: Vec<Vec<u64>> = Vec::new();
    for message in all_to_all(world, |_| Ok(own.clone()))? {
        all.push(message.to_vec()?);
    }
    let fingerprints: Vec<_> = all.iter_mut().map(Vec::pop).collect();
    match fingerprints.iter().position(|other| *other != fingerprints[0]) {
        Some(rank) => Err(Error::device(format!("rank {rank}"), PeerError::Mismatch)),
        None => Ok(all),
    }
}

/// A hash that is the same in every process.
pub(crate) fn stable_hash(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish()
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
