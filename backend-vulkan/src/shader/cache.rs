//! The pipelines of one device, each compiled once.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use ferrule_runtime::Options;
use parking_lot::Mutex;

use super::{Launch, compile};
use crate::driver::{Device, Pipeline};
use crate::error::{Error, Result};

/// cubecl's passes recurse over the code.
const STACK_BYTES: usize = 32 << 20;

/// Beyond this many, those that no plan holds are dropped now and then, as a server may see ever new models.
const MAX_PIPELINES: usize = 2048;

type Entry = Arc<OnceLock<Result<Arc<Pipeline>>>>;

pub(crate) struct Pipelines {
    device: Arc<Device>,
    entries: Mutex<HashMap<Vec<u8>, Entry>>,
}

impl Pipelines {
    pub(crate) fn new(device: Arc<Device>) -> Self {
        Self { device, entries: Mutex::default() }
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.entries.lock().len()
    }

    /// A failure is not remembered, since its cause may have passed.
    fn entry(&self, key: Vec<u8>) -> Entry {
        let mut entries = self.entries.lock();
        if entries.len() >= MAX_PIPELINES && entries.len() == entries.capacity() {
            let is_in_use = |pipeline: &Arc<Pipeline>| Arc::strong_count(pipeline) > 1;
            entries.retain(|_, entry| entry.get().is_none_or(|compiled| compiled.as_ref().is_ok_and(is_in_use)));
        }
        let entry = entries.entry(key).or_default();
        if entry.get().is_some_and(Result::is_err) {
            *entry = Entry::default();
        }
        entry.clone()
    }

    /// A pipeline for each launch. Those that are new are compiled side by side.
    pub(crate) fn get(&self, launches: &[&Launch], options: &Options) -> Result<Vec<Arc<Pipeline>>> {
        let entry = |launch: &&Launch| self.entry(launch.key(&self.device.adapter.limits));
        let entries: Vec<Entry> = launches.iter().map(entry).collect();
        let mut missing: Vec<_> = entries.iter().zip(launches).filter(|(entry, _)| entry.get().is_none()).collect();
        missing.sort_by_key(|(entry, _)| Arc::as_ptr(entry));
        missing.dedup_by_key(|(entry, _)| Arc::as_ptr(entry));

        let mut threads = missing.len();
        if threads > 1 {
            threads = threads.min(std::thread::available_parallelism().map_or(1, usize::from));
        }
        let queue = Mutex::new(missing);
        let next = || queue.lock().pop();
        let work = || {
            while let Some((entry, launch)) = next() {
                entry.get_or_init(|| compile::pipeline(&self.device, launch, options).map(Arc::new));
            }
        };
        std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).ok();
            let workers: Vec<_> = (0..threads).filter_map(spawn).collect();
            // A worker that panicked or never started leaves its entry empty, which is reported below.
            for worker in workers {
                drop(worker.join());
            }
        });

        let stopped = |kernel| Error::Compile { kernel, reason: "the compiler stopped".into() };
        let results = entries.iter().zip(launches);
        results.map(|(entry, launch)| entry.get().cloned().unwrap_or_else(|| Err(stopped(launch.name)))).collect()
    }
}
