//! One part of a graph, compiled for one backend, with the plans for the sizes that it has met.

use std::collections::HashSet;
use std::sync::Arc;

use ferrule_graph::tensor_core::limits;
use ferrule_graph::tensor_core::sync::Mutex;
use ferrule_graph::{Bindings, Graph, Node, Op, Size};
use ferrule_tensor_core::system::Instant;

use super::plans::{BoundPlan, IdlePlans};
use super::queued::{Delivery, InFlight, Queue};
use super::updates::{PlannedRun, open_caches};
use crate::tune::{Choices, Tuner};
use crate::{
    Backend, Call, Data, Error, Executable, Options, Partition, PartitionProfile, Passes, Plan, Profile, Result, dump,
};

pub(super) struct Segment {
    pub(super) backend: Arc<dyn Backend>,
    executable: Box<dyn Executable>,
    /// The symbols of its graph. Its plans depend on no others.
    symbols: Vec<Size>,
    tuner: Tuner,
    pub(super) partition: Partition,
    idle: Arc<IdlePlans>,
    /// For each output, whether it may get spare capacity. One that another segment reads must be dense.
    pub(super) may_grow: Vec<bool>,
    /// What its first run is to dump.
    pub(super) dump: Mutex<Option<dump::PendingPartition>>,
}

/// What becomes of each output, as in a [`Call`].
#[derive(Clone, Copy, Default)]
pub(crate) struct OutputBinding<'a> {
    pub(crate) keep: &'a [bool],
    pub(crate) replaces: &'a [Option<usize>],
    pub(crate) donation: Donation,
    /// For each output, an input that only this run has made and needs, whatever the `donation`.
    pub(crate) recycles: &'a [Option<usize>],
}

/// How far a run may overwrite the inputs that its caller gives up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Donation {
    /// Only the slots of a preallocated cache that it fills. Making the same run again then gives the same results.
    #[default]
    Slots,
    /// Wholly. They must not be left half done, so the run cannot be interrupted.
    State,
    /// Wholly, and nothing needs them after an error.
    Scratch,
}

/// A profile that is being taken, and when its call began.
pub(crate) type Profiling<'a> = Option<&'a mut (Profile, Instant)>;

impl Segment {
    pub(super) fn compile(
        graph: &Graph,
        backend: &Arc<dyn Backend>,
        is_fallback: bool,
        options: &Options,
    ) -> Result<Self> {
        let executable = if backend.copies_weights() {
            backend.compile(graph, options)?
        } else {
            backend.compile(&graph.clone().detached()?, options)?
        };
        let mut seen = HashSet::new();
        let work = graph.nodes().filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)));
        let nodes = work.flat_map(Node::origins).filter(|&origin| seen.insert(origin)).cloned().collect();
        let partition = Partition { device: backend.device(), is_fallback, nodes, kernels: executable.kernels() };
        let idle = Arc::new(IdlePlans::new());
        limits::offer_idle(Arc::downgrade(&idle) as _);
        Ok(Self {
            backend: backend.clone(),
            executable,
            symbols: graph.symbols(),
            tuner: Tuner::new(&partition.device, options),
            partition,
            idle,
            may_grow: vec![false; graph.outputs().len()],
            dump: Mutex::default(),
        })
    }

    pub(super) fn splits(&self) -> Vec<Partition> {
        let delegated = self.executable.splits();
        if delegated.is_empty() { vec![self.partition.clone()] } else { delegated }
    }

    /// Runs it once. `binding` says for each output whether to keep it.
    pub(super) fn run(
        &self,
        inputs: &[Data],
        sizes: &Bindings,
        binding: OutputBinding<'_>,
        delivery: Delivery<'_>,
        profiling: Profiling<'_>,
    ) -> Result<Vec<Data>> {
        let (buffers, queue) = match delivery {
            Delivery::Return => (Vec::new(), None),
            Delivery::Queue(queue) => (Vec::new(), Some(queue)),
            Delivery::Buffers(buffers) => (buffers, None),
        };
        let is_queued = queue.is_some();
        self.with_plan(inputs, sizes, binding, queue, |plan, call| {
            let call = Call { buffers, ..call };
            if is_queued {
                plan.submit(call)
            } else if binding.donation == Donation::State && call.replacements().next().is_some() {
                limits::uninterrupted(|| self.timed(plan, call, profiling))
            } else {
                self.timed(plan, call, profiling)
            }
        })
    }

    /// Runs the passes of a loop, in which no output may grow.
    pub(super) fn repeat(
        &self,
        inputs: &[Data],
        sizes: &Bindings,
        passes: Passes<'_>,
        mut profiling: Profiling<'_>,
    ) -> Result<Vec<Data>> {
        let keep = vec![true; passes.feeds.len()];
        let replaces: Vec<Option<usize>> = passes.feeds.iter().copied().map(Some).collect();
        let binding = OutputBinding { keep: &keep, replaces: &replaces, donation: Donation::Scratch, recycles: &[] };
        self.with_plan(inputs, sizes, binding, None, |plan, Call { inputs, keep, replaces, .. }| {
            if profiling.is_none()
                && let Some(outputs) = plan.repeat(Call { keep, replaces, ..Call::new(inputs) }, passes)?
            {
                return Ok(outputs);
            }
            let mut inputs = inputs.to_vec();
            for _ in 0..passes.count {
                limits::check()?;
                let call = Call { keep, replaces, ..Call::new(&inputs) };
                let outputs = self.timed(plan, call, profiling.as_deref_mut())?;
                for (&input, output) in passes.feeds.iter().zip(outputs) {
                    inputs[input] = output;
                }
            }
            Ok(passes.feeds.iter().map(|&input| inputs[input].clone()).collect())
        })
    }

    /// Has `work` compute the outputs with the plan for this call, which is then idle, or else left in `queue`.
    fn with_plan(
        &self,
        inputs: &[Data],
        sizes: &Bindings,
        binding: OutputBinding<'_>,
        queue: Option<&mut Queue>,
        work: impl FnOnce(&mut dyn Plan, Call<'_>) -> Result<Vec<Data>>,
    ) -> Result<Vec<Data>> {
        let updates = self.executable.updates();
        let mut buffers = inputs.to_vec();
        let delegates = self.executable.delegates();
        let storages = if delegates { Vec::new() } else { open_caches(updates, &mut buffers, &*self.backend)? };
        // All threads lock in the order of the addresses, so that none waits for another in a circle.
        let mut distinct: Vec<_> = storages.iter().flatten().collect();
        distinct.sort_by_key(|storage| Arc::as_ptr(storage));
        distinct.dedup_by_key(|storage| Arc::as_ptr(storage));
        let _locks = distinct.iter().map(|storage| storage.in_use.lock()).collect::<Result<Vec<_>, _>>()?;

        let sizes = sizes.restricted_to(&self.symbols);
        let run = PlannedRun::new(updates, (buffers, &storages), sizes, binding, &self.may_grow)?;
        let mut bound = self.plan(&run)?;
        let replaces = if delegates { binding.replaces } else { &run.replaces };
        let outputs = work(&mut *bound.plan, Call { keep: binding.keep, replaces, ..Call::new(&run.inputs) });
        match (queue, &outputs) {
            (Some(queue), Ok(outputs)) => {
                let is_new = |&(position, output): &(usize, &Data)| {
                    let replaced = replaces.get(position).and_then(|&input| run.inputs.get(input?));
                    !matches!((output, replaced), (Data::Device(new), Some(Data::Device(old))) if Arc::ptr_eq(new, old))
                };
                let bytes = |(_, data): (usize, &Data)| data.shape().elements() * data.dtype().bytes();
                let output_bytes = outputs.iter().enumerate().filter(is_new).map(bytes).sum();
                queue.push(InFlight { bound, idle: self.idle.clone(), output_bytes });
            }
            _ => self.idle.insert(bound),
        }
        let mut outputs = self.counted(outputs?, binding.keep.len())?;
        run.close_caches(&mut outputs);
        Ok(outputs)
    }

    /// A plan's outputs, if there are as many as it owes.
    fn counted(&self, outputs: Vec<Data>, expected: usize) -> Result<Vec<Data>> {
        if outputs.len() != expected {
            let reason = format!("gave {} outputs for {expected}", outputs.len());
            return Err(Error::device(&self.partition.device.id, reason));
        }
        Ok(outputs)
    }

    /// Runs a plan, and adds the run to the profile if one is taken.
    fn timed(&self, plan: &mut dyn Plan, call: Call<'_>, profiling: Profiling<'_>) -> Result<Vec<Data>> {
        let device = &self.partition.device.id;
        let keep = call.keep;
        let begun = profiling.is_some().then(Instant::now);
        let mut events = Vec::new();
        let outputs = plan.run(Call { events: profiling.is_some().then_some(&mut events), ..call });
        if let Some(((profile, started), begun)) = profiling.zip(begun) {
            let start = begun - *started;
            let duration = begun.elapsed();
            let stats = plan.stats();
            profile.splits.push(PartitionProfile { device: device.clone(), start, duration, events, stats });
            for own in plan.splits() {
                profile.splits.push(PartitionProfile { start: start + own.start, ..own });
            }
        }
        self.counted(outputs?, keep.len())
    }

    fn plan(&self, run: &PlannedRun<'_>) -> Result<BoundPlan> {
        let sizes = &run.sizes;
        if let Some(waiting) = self.idle.take(sizes) {
            return Ok(waiting);
        }
        let dump = self.dump.lock().take();
        if let Some(part) = dump {
            part.write(sizes);
        }
        let tunable = self.executable.tunable();
        let choices = match tunable {
            Some(tunable) => self.tuner.choose(tunable, &run.copying_sizes, &run.inputs)?,
            None => Choices::default(),
        };
        let recurs = self.idle.has_given_up(sizes);
        let rebindable = if recurs { None } else { self.idle.take_rebindable(sizes, &choices) };
        let plan = match (rebindable, tunable) {
            (Some(mut plan), _) => plan.rebind(sizes).map(|()| plan),
            (None, Some(tunable)) => tunable.bind_with(sizes, &choices),
            (None, None) => self.executable.bind(sizes),
        };
        Ok(BoundPlan { plan: plan?, sizes: sizes.clone(), choices, recurs })
    }
}
