//! This process's MPI rank. Only rank 0 prints results and writes files.

use std::num::NonZeroUsize;
use std::sync::OnceLock;

use anyhow::Result;
use ferrule_api::parallel::{Parallel, Strategy};
use ferrule_api::{Session, Stream};

static RANK: OnceLock<usize> = OnceLock::new();

/// `None` without `--mpi`.
pub(crate) fn rank() -> Option<usize> {
    RANK.get().copied()
}

/// Whether this is rank 0, or the only process.
pub(crate) fn is_root() -> bool {
    rank().is_none_or(|rank| rank == 0)
}

/// A stream with these `ties`. Without any, the other ranks leave all outputs where they are, so that they go only to rank 0.
pub(crate) fn stream(session: &Session, ties: &[(String, String)]) -> Result<Stream> {
    let mut stream = Stream::new(session, ties)?;
    if !is_root() && ties.is_empty() {
        for port in session.signature().outputs.iter().filter(|port| !port.sequence) {
            stream = stream.keeping(&port.name)?;
        }
    }
    Ok(stream)
}

#[cfg(feature = "llm")]
pub(crate) use world::from_root;
pub(crate) use world::{join, leave, peak_memories};

#[cfg(feature = "mpi")]
mod world {
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use ferrule_api::parallel::collective::{Collectives, Mpi};
    use ferrule_api::{Tensor, measure};

    use super::*;

    fn world() -> MutexGuard<'static, Option<Mpi>> {
        static WORLD: Mutex<Option<Mpi>> = Mutex::new(None);
        WORLD.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts MPI, and returns a backend over the devices of all ranks. `names` are those of this rank.
    pub(crate) fn join(names: &str, threads: Option<NonZeroUsize>, strategy: Strategy) -> Result<Parallel> {
        let mut world = world();
        let mpi = world.take().map_or_else(Mpi::init, Ok)?;
        RANK.get_or_init(|| mpi.rank());
        Ok(ferrule_api::split_across(world.insert(mpi), names, threads, strategy)?)
    }

    /// Waits for the other ranks to end too.
    pub(crate) fn leave() {
        world().take();
    }

    /// The text that `read` gives on rank 0, which alone has standard input.
    #[cfg(feature = "llm")]
    pub(crate) fn from_root(read: impl FnOnce() -> Result<String>) -> Result<String> {
        let Some(world) = world().as_ref().map(Mpi::round) else { return read() };
        let own = if is_root() { read().inspect_err(|error| world.fail(error))? } else { String::new() };
        Ok(String::from_utf8(world.broadcast(0, &Tensor::vector(own.into_bytes()))?.to_vec()?)?)
    }

    /// The peak memory of each rank's process.
    pub(crate) fn peak_memories() -> Result<Option<Vec<u64>>> {
        let Some(mpi) = &*world() else { return Ok(None) };
        Ok(Some(mpi.round().all_gather(&Tensor::vector(vec![measure::peak_memory().unwrap_or(0)]), 0)?.to_vec()?))
    }
}

#[cfg(not(feature = "mpi"))]
mod world {
    use super::*;

    pub(crate) fn join(_: &str, _: Option<NonZeroUsize>, _: Strategy) -> Result<Parallel> {
        anyhow::bail!("this program was built without MPI; build it with `--features mpi`")
    }

    pub(crate) fn leave() {}

    #[cfg(feature = "llm")]
    pub(crate) fn from_root(read: impl FnOnce() -> Result<String>) -> Result<String> {
        read()
    }

    pub(crate) fn peak_memories() -> Result<Option<Vec<u64>>> {
        Ok(None)
    }
}
