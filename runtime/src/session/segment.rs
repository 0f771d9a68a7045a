//! One part of a graph, compiled for one backend, with the plans for the sizes that it has met.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use ferrule_graph::tensor_core::limits::{self, Idle};
use ferrule_graph::tensor_core::sync::Mutex;
use ferrule_graph::{Bindings, Graph, Node, Op, Size};

use super::OutputBinding;
use super::lru::Lru;
use crate::tune::Tuner;
use crate::{
    Backend, Call, Data, Error, Executable, Options, Partition, PartitionProfile, Plan, Profile, Result, dump,
};

/// The most plans that wait for another call with their sizes.
const MAX_IDLE_PLANS: usize = 16;

pub(super) struct Segment {
    executable: Box<dyn Executable>,
    /// The symbols of its graph. Its plans depend on no others.
    symbols: Vec<Size>,
    tuner: Tuner,
    pub(super) partition: Partition,
    idle: Arc<IdlePlans>,
    /// What its first run is to dump.
    pub(super) dump: Mutex<Option<dump::PendingPartition>>,
}

struct IdlePlans(Mutex<Lru<(Bindings, Box<dyn Plan>)>>);

impl Idle for IdlePlans {
    fn free(&self) {
        let _outside_the_lock = self.0.lock().remove(|_| true);
    }
}

/// A profile that is being taken, and when its call began.
pub(crate) type Profiling<'a> = Option<&'a mut (Profile, Instant)>;

impl Segment {
    pub(super) fn compile(graph: &Graph, backend: &dyn Backend, is_fallback: bool, options: &Options) -> Result<Self> {
        let executable = if backend.copies_weights() {
            backend.compile(graph, options)?
        } else {
            backend.compile(&graph.clone().detached()?, options)?
        };
        let mut seen = HashSet::new();
        let work = graph.nodes().filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)));
        let nodes = work.flat_map(Node::origins).filter(|&origin| seen.insert(origin)).cloned().collect();
        let partition = Partition { device: backend.device(), is_fallback, nodes, kernels: executable.kernels() };
        let idle = Arc::new(IdlePlans(Mutex::new(Lru::new(MAX_IDLE_PLANS))));
        limits::offer_idle(Arc::downgrade(&idle) as _);
        Ok(Self {
            executable,
            symbols: graph.symbols(),
            tuner: Tuner::new(&partition.device, options),
            partition,
            idle,
            dump: Mutex::default(),
        })
    }

    pub(super) fn splits(&self) -> Vec<Partition> {
        let delegated = self.executable.splits();
        if delegated.is_empty() { vec![self.partition.clone()] } else { delegated }
    }

    /// Runs it with one of `keep` for each output.
    pub(super) fn run(
        &self,
        inputs: &[Data],
        sizes: &Bindings,
        OutputBinding { keep, replaces }: OutputBinding<'_>,
        profiling: Profiling<'_>,
    ) -> Result<Vec<Data>> {
        let (sizes, mut plan) = self.plan(sizes.restricted_to(&self.symbols), inputs)?;
        let begun = profiling.is_some().then(Instant::now);
        let mut events = Vec::new();
        let device = &self.partition.device.id;
        let call = Call { inputs, keep, replaces, events: profiling.is_some().then_some(&mut events) };
        // State that is overwritten in place must not be left half done.
        let overwrites = replaces.iter().any(Option::is_some);
        let outputs = if overwrites { limits::uninterrupted(|| plan.run(call)) } else { plan.run(call) };
        if let Some(((profile, started), begun)) = profiling.zip(begun) {
            let start = begun - *started;
            let duration = begun.elapsed();
            profile.splits.push(PartitionProfile {
                device: device.clone(),
                start,
                duration,
                events,
                stats: plan.stats(),
            });
            profile
                .splits
                .extend(plan.splits().into_iter().map(|own| PartitionProfile { start: start + own.start, ..own }));
        }
        let _outside_the_lock = self.idle.0.lock().insert((sizes, plan));
        match outputs? {
            outputs if outputs.len() == keep.len() => Ok(outputs),
            outputs => Err(Error::device(device, format!("gave {} outputs for {}", outputs.len(), keep.len()))),
        }
    }

    fn plan(&self, sizes: Bindings, inputs: &[Data]) -> Result<(Bindings, Box<dyn Plan>)> {
        if let Some(waiting) = self.idle.0.lock().take(|(own, _)| *own == sizes) {
            return Ok(waiting);
        }
        let dump = self.dump.lock().take();
        if let Some(part) = dump {
            part.write(&sizes);
        }
        let plan = match self.executable.tunable() {
            Some(tunable) => self.tuner.bind(tunable, &sizes, inputs),
            None => self.executable.bind(&sizes),
        };
        Ok((sizes, plan?))
    }
}
