//! The ranks that run a split model, and having them all do something.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::tensor_core::limits::Limits;
use ferrule_runtime::{Backend, DeviceInfo, DeviceKind, Error, Result};
use parking_lot::Mutex;

use crate::collective::{Collectives, Endpoint, exchange, named_threads};

pub(crate) struct Team {
    /// Those of this process: all ranks, or one.
    pub(crate) members: Vec<Member>,
    /// What each rank tells the others about its device.
    pub(crate) devices: Vec<Description>,
    /// What errors and reports call each rank.
    pub(crate) names: Arc<[String]>,
    /// With ranks in other processes, what starts a round with them. There is one at a time.
    remote: Option<Mutex<Rounds>>,
}

type Rounds = Box<dyn Fn() -> Endpoint + Send>;

pub(crate) struct Member {
    pub(crate) rank: usize,
    /// Its device, and those that it falls back to.
    pub(crate) backends: Vec<Arc<dyn Backend>>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Description {
    pub(crate) id: String,
    /// The product and its features.
    pub(crate) name: String,
    pub(crate) is_cpu: bool,
    pub(crate) memory_bytes: f64,
}

impl Member {
    fn describe(&self) -> Result<Description> {
        let first = self.backends.first().ok_or_else(|| Error::Input(format!("rank {} has no device", self.rank)))?;
        let DeviceInfo { id, name, kind, features, .. } = first.device();
        let memory_bytes = first.memory().total.unwrap_or(u64::MAX) as f64;
        let name = if features.is_empty() { name } else { format!("{name} ({})", features.join(", ")) };
        Ok(Description { id, name, is_cpu: kind == DeviceKind::Cpu, memory_bytes })
    }
}

impl Team {
    pub(crate) fn local(devices: impl IntoIterator<Item = Vec<Arc<dyn Backend>>>) -> Result<Self> {
        let members: Vec<_> = devices.into_iter().zip(0..).map(|(backends, rank)| Member { rank, backends }).collect();
        if members.is_empty() {
            return Err(Error::Input("a split needs at least one device".into()));
        }
        let devices = members.iter().map(Member::describe).collect::<Result<_>>()?;
        Ok(Self::of(members, devices, None))
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn across(mpi: crate::collective::Mpi, backends: Vec<Arc<dyn Backend>>) -> Result<Self> {
        let member = Member { rank: mpi.rank(), backends };
        let all = mpi.round();
        let devices = share_with_all(&all, &member.describe().inspect_err(|error| all.fail(error))?)?;
        Ok(Self::of(vec![member], devices, Some(Box::new(move || mpi.round()))))
    }

    fn of(members: Vec<Member>, devices: Vec<Description>, remote: Option<Rounds>) -> Self {
        let names = devices.iter().enumerate().map(|(rank, device)| format!("{} (rank {rank})", device.id)).collect();
        Self { members, devices, names, remote: remote.map(Mutex::new) }
    }

    pub(crate) fn size(&self) -> usize {
        self.devices.len()
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// The seed that rank 0 has drawn, given this process's own.
    pub(crate) fn first_rank_seed(&self, own: u64) -> Result<u64> {
        if !self.is_remote() {
            return Ok(own);
        }
        let seeds = self.run(|| 0, |_, all| Ok(all.broadcast(0, &Tensor::scalar(own))?.to_vec::<u64>()?[0]))?;
        Ok(seeds[0])
    }

    /// Has all ranks do `work` side by side, and gives the result of each member. If one fails, all stop, and the error
    /// names it. Processes first compare their `purpose`, a hash of all that they must agree on.
    pub(crate) fn run<T: Send>(
        &self,
        purpose: impl FnOnce() -> u64,
        work: impl Fn(usize, &dyn Collectives) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let first_error = OnceLock::new();
        let attempt = |all: &Endpoint, work: &dyn Fn() -> Result<T>| {
            let outcome = catch_unwind(AssertUnwindSafe(work));
            let name = &self.names[all.rank()];
            let error = match outcome.unwrap_or_else(|_| Err(Error::device(name, "it panicked"))) {
                Ok(result) => return Some(result),
                Err(error) => error,
            };
            // What only passes on another rank's failure has been sent to all already.
            let is_passed_on = matches!(&error, Error::Device { device, .. } if device.starts_with("rank "));
            let reason = error.to_string();
            let _ = first_error.set(match error {
                Error::Device { ref device, .. } if is_passed_on || self.names.contains(device) => error,
                Error::Device { cause, .. } => Error::Device { device: name.clone(), cause },
                _ if error.kind().is_limit() || matches!(error, Error::DeviceLost { .. }) => error,
                _ if error.is_unsupported() => Error::Unsupported(format!("{name}: {error}")),
                _ => Error::device(name, error),
            });
            (!is_passed_on).then(|| all.fail(reason));
            None
        };
        let results = match &self.remote {
            Some(rounds) => {
                let rounds = rounds.lock();
                let purpose = purpose();
                let all = rounds();
                let in_step = || {
                    agree(&all, purpose)?;
                    let result = work(0, &all)?;
                    barrier(&all).map(|()| result)
                };
                vec![attempt(&all, &in_step)]
            }
            None => side_by_side(named_threads(&self.names), |all| attempt(all, &|| work(all.rank(), all))),
        };
        let stopped = || Error::device(&self.names[0], "cannot start a thread for each device");
        results.into_iter().collect::<Option<_>>().ok_or_else(|| first_error.into_inner().unwrap_or_else(stopped))
    }
}

/// The first rank runs on this thread.
fn side_by_side<T: Send>(ranks: Vec<Endpoint>, work: impl Fn(&Endpoint) -> Option<T> + Sync) -> Vec<Option<T>> {
    let mut ranks = ranks.into_iter();
    let work = &work;
    let first = ranks.next();
    let limits = &Limits::current();
    std::thread::scope(|scope| {
        let others: Vec<_> = ranks
            .map(|all| std::thread::Builder::new().spawn_scoped(scope, move || limits.apply(|| work(&all))))
            .collect();
        let own = first.and_then(|all| work(&all));
        [own].into_iter().chain(others.into_iter().map(|thread| thread.ok()?.join().ok()?)).collect()
    })
}

fn agree(all: &dyn Collectives, purpose: u64) -> Result<()> {
    let purposes = exchange(all, |_| Ok(Tensor::scalar(purpose)))?;
    let Some(other) = purposes.iter().position(|own| *own != purposes[0]) else { return Ok(()) };
    Err(Error::device(
        format!("rank {other}"),
        "its model, inputs or flags differ from those of rank 0, if only in a weight",
    ))
}

pub(crate) fn barrier(all: &dyn Collectives) -> Result<()> {
    exchange(all, |_| Ok(Tensor::scalar(true))).map(drop)
}

/// Each rank's value.
pub(crate) fn share_with_all<T: serde::Serialize + serde::de::DeserializeOwned>(
    all: &dyn Collectives,
    own: &T,
) -> Result<Vec<T>> {
    let garbled = |error| Error::device("a rank", error);
    let text = Tensor::vector(serde_json::to_vec(own).map_err(garbled)?);
    let texts = exchange(all, |_| Ok(text.clone()))?;
    texts.iter().map(|text| serde_json::from_slice(text.bytes()).map_err(garbled)).collect()
}
