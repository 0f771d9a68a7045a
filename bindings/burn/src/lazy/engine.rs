//! An open device, with an LRU cache of the graphs that were compiled for it.

use std::collections::{HashSet, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrule_api::runtime::{Data, DeviceInfo};
use ferrule_api::{Backend, Error, Options, Result, Session};
use parking_lot::Mutex;

use super::cached_graph::CachedGraph;
use super::fingerprint::Fingerprint;
use super::statistics::increment;
use super::trace::{Trace, TraceStep};
use crate::FerruleDevice;

const MAX_CACHED_GRAPHS: usize = 64;

/// The limit on the bytes of weights that are packed more than once, as happens for each new batch size.
const MAX_DUPLICATE_BYTES: usize = 1 << 30;

static ENGINES: Mutex<Vec<Arc<Engine>>> = Mutex::new(Vec::new());

pub(crate) struct Engine {
    pub(crate) device: FerruleDevice,
    pub(crate) info: DeviceInfo,
    backends: Vec<Arc<dyn Backend>>,
    options: Options,
    /// The most recently used first.
    cache: Mutex<VecDeque<(Fingerprint, Arc<Mutex<CachedGraph>>)>>,
}

impl Engine {
    /// The engine of a device, which is opened on first use.
    pub(crate) fn of(device: FerruleDevice) -> Result<Arc<Self>> {
        if let Some(engine) = ENGINES.lock().iter().find(|engine| engine.device == device) {
            return Ok(engine.clone());
        }
        Self::by_name(&device.to_string())
    }

    /// Opens a device by a name such as `auto`. If that device is open already, its engine is kept.
    pub(crate) fn by_name(name: &str) -> Result<Arc<Self>> {
        let mut options = Options::default();
        options.strict = true;
        let mut engines = ENGINES.lock();
        let opened = Self::open(name, None, options)?;
        if let Some(engine) = engines.iter().find(|engine| engine.device == opened.device) {
            return Ok(engine.clone());
        }
        engines.push(opened.clone());
        Ok(opened)
    }

    pub(crate) fn reopen(device: FerruleDevice, threads: Option<NonZeroUsize>, options: Options) -> Result<()> {
        let opened = Self::open(&device.to_string(), threads, options)?;
        let mut engines = ENGINES.lock();
        engines.retain(|engine| engine.device != device);
        engines.push(opened);
        Ok(())
    }

    fn open(name: &str, threads: Option<NonZeroUsize>, options: Options) -> Result<Arc<Self>> {
        let backends = ferrule_api::backends(name, threads)?;
        let info = backends[0].device();
        let device = FerruleDevice::from_name(&info.id).expect("only the CPU and Vulkan devices are opened");
        Ok(Arc::new(Self { device, info, backends, options, cache: Mutex::default() }))
    }

    /// Drops all compiled graphs, and returns whether there were any.
    pub(crate) fn clear_cache(&self) -> bool {
        !std::mem::take(&mut *self.cache.lock()).is_empty()
    }

    /// Computes the trace's outputs.
    pub(super) fn run(&self, trace: &Trace) -> Result<()> {
        match self.try_run(trace) {
            // Other cached graphs may hold the memory that the device lacks.
            Err(Error::OutOfMemory { .. }) if self.clear_cache() => self.try_run(trace),
            result => result,
        }
    }

    fn try_run(&self, trace: &Trace) -> Result<()> {
        let session = self.cached_graph(trace).lock().session(trace, |graph| {
            self.release_weights();
            increment(|counts| &mut counts.compilations);
            Session::new(graph, self.backends.clone(), self.options.clone())
        })?;
        let position = |name: &str| name.parse::<usize>().expect("inputs and outputs are named after steps");
        let signature = session.signature();
        let mut inputs = Vec::new();
        for port in &signature.inputs {
            inputs.push((&port.name, self.input(&trace.steps[position(&port.name)])?));
        }
        let stays_on_device = |name: &&str| self.device != FerruleDevice::Cpu && trace.target != Some(position(name));
        let kept: Vec<_> = signature.outputs.iter().map(|port| &*port.name).filter(stays_on_device).collect();
        let results = session.run_keeping(inputs, &kept)?;
        increment(|counts| &mut counts.runs);
        for ((_, step), data) in trace.outputs().zip(results.into_vec()) {
            step.node.set(data);
        }
        Ok(())
    }

    /// The value of a step. If the user's code still refers to it, it is uploaded once and stays on the device.
    fn input(&self, step: &TraceStep) -> Result<Data> {
        match step.data()?.expect("an input is not pending") {
            Data::Host(tensor)
                if self.device != FerruleDevice::Cpu && step.has_outside_reference() && tensor.len() > 1 =>
            {
                let data = self.backends[0].upload(&tensor)?;
                step.node.set(data.clone());
                Ok(data)
            }
            data => Ok(data),
        }
    }

    /// The cache's entry for a trace, which is created if there is none.
    fn cached_graph(&self, trace: &Trace) -> Arc<Mutex<CachedGraph>> {
        let key = trace.key();
        let mut cache = self.cache.lock();
        let position = cache.iter().position(|(cached_key, _)| *cached_key == key);
        let graph = match position.and_then(|position| cache.remove(position)) {
            Some((_, graph)) => graph,
            None => Arc::new(Mutex::new(CachedGraph::new(trace))),
        };
        cache.push_front((key, graph.clone()));
        cache.truncate(MAX_CACHED_GRAPHS);
        graph
    }

    /// Frees the packed copies of weights that have been dropped, and the oldest duplicates beyond the limit.
    fn release_weights(&self) {
        let mut seen = HashSet::new();
        let mut duplicate_bytes = 0;
        for mut graph in self.cache.lock().iter().filter_map(|(_, graph)| graph.try_lock()) {
            let Some(weights) = graph.packed_tensors() else {
                graph.drop_packed();
                continue;
            };
            let mut bytes = 0;
            for node in &weights {
                if !seen.insert(Arc::as_ptr(node)) {
                    bytes += node.bytes();
                }
            }
            if duplicate_bytes + bytes > MAX_DUPLICATE_BYTES {
                graph.drop_packed();
            } else {
                duplicate_bytes += bytes;
            }
        }
    }
}
