//! The SIMD level, the threads and the scratch memory with which kernels run.

use std::ops::Range;
use std::sync::Arc;

use ferrule_tensor_core::split_range;

use crate::affinity::{CoreSet, Pinned, usable_cores};
use crate::arena::{ArenaPool, ArenasByBudget};
use crate::error::{Error, Result};
use crate::pool::ThreadPool;
use crate::simd::SimdLevel;
use crate::subnormals::KeepSubnormals;

/// Far more threads than any machine has cores.
const MAX_THREADS: usize = 1024;

/// The least work, in simple operations on elements, that is worth handing to another thread.
const MIN_TASK_WORK: usize = 16_384;

/// The settings of an [`Engine`].
#[derive(Clone, Debug, Default)]
pub struct EngineOptions {
    /// The number of threads, the caller's included. By default, [one for each core](usable_cores).
    pub threads: Option<usize>,
    /// The instruction set. By default, the best that the processor has.
    pub simd: Option<SimdLevel>,
    /// The cores to pin the threads to. By default they are not pinned.
    pub cores: Option<CoreSet>,
}

/// A SIMD level and a thread pool. Clones share the threads.
///
/// Several threads may call kernels at once: one gets the workers, and the others compute by themselves.
#[derive(Clone)]
pub struct Engine {
    level: SimdLevel,
    pool: Arc<ThreadPool>,
    cores: Option<CoreSet>,
    arenas: ArenasByBudget,
}

/// While it lives, the thread that made it keeps subnormal numbers and stays on its engine's cores.
pub struct ThreadSetup {
    _subnormals: KeepSubnormals,
    _pinned: Option<Pinned>,
}

impl ThreadSetup {
    fn new(cores: Option<&CoreSet>) -> Self {
        Self { _subnormals: KeepSubnormals::new(), _pinned: cores.map(CoreSet::pin) }
    }
}

impl Engine {
    /// Starts the worker threads.
    pub fn new(options: EngineOptions) -> Result<Self> {
        let threads = options.threads.unwrap_or_else(usable_cores);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::ThreadCount { threads, max: MAX_THREADS });
        }
        let level = check_level(options.simd.unwrap_or_else(SimdLevel::best))?;
        let cores = options.cores.clone();
        let pool = ThreadPool::new(threads, move || ThreadSetup::new(cores.as_ref())).map_err(Error::Spawn)?;
        Ok(Self { level, pool: Arc::new(pool), cores: options.cores, arenas: ArenasByBudget::default() })
    }

    /// The same threads with the kernels of `level`, which the processor must have.
    pub fn at_level(self, level: SimdLevel) -> Result<Self> {
        Ok(Self { level: check_level(level)?, ..self })
    }

    /// The instruction set that kernels use. The processor has it.
    #[inline]
    pub fn level(&self) -> SimdLevel {
        self.level
    }

    /// The number of threads, the caller's included.
    #[inline]
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// The scratch memory that this engine's users share under the calling thread's budget.
    pub fn arenas(&self) -> Arc<ArenaPool> {
        self.arenas.current()
    }

    /// Sets the calling thread up as the workers are. Hold the result while running kernels through a
    /// [`Context`](crate::context::Context); the safe interface does so itself.
    pub fn set_up_thread(&self) -> ThreadSetup {
        ThreadSetup::new(self.cores.as_ref())
    }

    #[inline]
    pub(crate) fn pool(&self) -> &ThreadPool {
        &self.pool
    }

    /// A parallel loop over `0..len`, where an item costs `work`. `task` gets a range and its thread's number.
    pub(crate) fn split(&self, len: usize, work: usize, task: impl Fn(Range<usize>, usize) + Sync) {
        let count = self.task_count(len, work);
        self.pool.run(count, &|index, thread| task(split_range(len, count, index), thread), &|| ());
    }

    /// How many ranges such a loop is cut into: a few for each thread at most.
    #[inline]
    pub(crate) fn task_count(&self, len: usize, work: usize) -> usize {
        let threads = self.threads();
        let max_tasks = if threads == 1 { 1 } else { 4 * threads };
        (len.saturating_mul(work) / MIN_TASK_WORK).clamp(1, max_tasks).min(len)
    }
}

fn check_level(level: SimdLevel) -> Result<SimdLevel> {
    if SimdLevel::available().contains(&level) { Ok(level) } else { Err(Error::LevelUnavailable { level }) }
}
