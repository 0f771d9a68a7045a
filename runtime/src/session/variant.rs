//! One graph, compiled for a list of backends, with the plans for the sizes that it has met.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use ferrule_graph::passes::{canonicalize, extract, legalize};
use ferrule_graph::{Bindings, Graph, Node, Op, Value};
use parking_lot::Mutex;

use super::partition::{Part, partition};
use super::recent::Recent;
use crate::{Backend, Call, Data, Error, Executable, Options, Plan, Profile, Report, Result, Split, SplitProfile};

/// The most sets of plans that wait for another call with their sizes.
const IDLE_PLANS: usize = 16;

pub(crate) struct Variant {
    /// The graph's inputs and assumptions, without its nodes and weights.
    interface: Graph,
    segments: Vec<Segment>,
    /// The slot of each output. The first slots hold the inputs, and each segment adds one for each of its outputs.
    outputs: Vec<usize>,
    idle: Mutex<Recent<Bound>>,
}

struct Segment {
    executable: Box<dyn Executable>,
    split: Split,
    /// The slot of each input.
    inputs: Vec<usize>,
    /// For each output, the graph's outputs that it is.
    outputs: Vec<Vec<usize>>,
}

/// A plan for each segment.
struct Bound {
    sizes: Bindings,
    plans: Vec<Box<dyn Plan>>,
}

impl Variant {
    pub(crate) fn compile(graph: &Graph, backends: &[&dyn Backend], options: &Options) -> Result<Self> {
        let backends = if options.strict { &backends[..1] } else { backends };
        let supports: Vec<_> = backends.iter().map(|backend| |node: Node<'_>| backend.supports(node)).collect();
        let graph = legalize(&canonicalize(graph)?, &supports.iter().map(|ask| ask as _).collect::<Vec<_>>())?;

        let mut slots: HashMap<Value, usize> = graph.inputs().map(|(_, node)| node.value()).zip(0..).collect();
        let mut segments = Vec::new();
        for part in partition(&graph, backends)? {
            segments.push(Segment::compile(&graph, &part, &slots, backends[part.backend], options)?);
            let first = slots.len();
            slots.extend(part.outputs.into_iter().zip(first..));
        }
        let outputs = graph.outputs().map(|(_, node)| slots[&node.value()]).collect();
        Ok(Self { interface: graph.interface(), segments, outputs, idle: Mutex::new(Recent::new(IDLE_PLANS)) })
    }

    pub(super) fn report(&self) -> Report {
        Report { splits: self.segments.iter().map(|segment| segment.split.clone()).collect() }
    }

    /// The sizes of a call with these inputs, if the graph holds for them.
    pub(crate) fn bind(&self, inputs: &[Data]) -> Result<Bindings> {
        Ok(self.interface.bind(inputs)?)
    }

    pub(crate) fn run(
        &self,
        inputs: &[Data],
        sizes: &Bindings,
        keep: &[bool],
        profile: Option<&mut Profile>,
    ) -> Result<Vec<Data>> {
        let started = Instant::now();
        let waiting = self.idle.lock().take(|bound| bound.sizes == *sizes);
        let mut bound = match waiting {
            Some(bound) => bound,
            None => self.plan(sizes)?,
        };
        let outputs = self.run_plans(&mut bound.plans, inputs, keep, profile.map(|profile| (profile, started)));
        self.idle.lock().insert(bound);
        outputs
    }

    fn plan(&self, sizes: &Bindings) -> Result<Bound> {
        let bind = || self.segments.iter().map(|segment| segment.executable.bind(sizes)).collect::<Result<_>>();
        let plans = match bind() {
            // Idle plans may hold the very memory that the device lacks.
            Err(Error::Device { .. }) if self.idle.lock().clear() => bind(),
            plans => plans,
        };
        Ok(Bound { sizes: sizes.clone(), plans: plans? })
    }

    fn run_plans(
        &self,
        plans: &mut [Box<dyn Plan>],
        inputs: &[Data],
        keep: &[bool],
        mut profile: Option<(&mut Profile, Instant)>,
    ) -> Result<Vec<Data>> {
        let mut slots = inputs.to_vec();
        for (segment, plan) in self.segments.iter().zip(plans) {
            let inputs: Vec<Data> = segment.inputs.iter().map(|&slot| slots[slot].clone()).collect();
            let is_kept = |outputs: &Vec<usize>| outputs.iter().any(|&output| keep.get(output) == Some(&true));
            let keep: Vec<bool> = segment.outputs.iter().map(is_kept).collect();
            let (begun, mut events) = (Instant::now(), Vec::new());
            let outputs =
                plan.run(Call { inputs: &inputs, keep: &keep, events: profile.is_some().then_some(&mut events) })?;
            let device = &segment.split.device.id;
            if outputs.len() != keep.len() {
                return Err(Error::device(device, format!("gave {} outputs for {}", outputs.len(), keep.len())));
            }
            slots.extend(outputs);
            if let Some((profile, started)) = &mut profile {
                let (start, duration) = (begun - *started, begun.elapsed());
                profile.splits.push(SplitProfile {
                    device: device.clone(),
                    start,
                    duration,
                    events,
                    stats: plan.stats(),
                });
            }
        }
        Ok(self.outputs.iter().map(|&slot| slots[slot].clone()).collect())
    }
}

impl Segment {
    fn compile(
        whole: &Graph,
        part: &Part,
        slots: &HashMap<Value, usize>,
        backend: &dyn Backend,
        options: &Options,
    ) -> Result<Self> {
        let (inputs, outputs) = (Vec::from_iter(part.inputs.clone()), Vec::from_iter(part.outputs.clone()));
        let graph = extract(whole, &inputs, &outputs);
        let executable = backend.compile(&graph, options)?;

        let mut seen = HashSet::new();
        let work = graph.nodes().filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)));
        let nodes = work.flat_map(Node::origins).filter(|&origin| seen.insert(origin)).cloned().collect();
        let split =
            Split { device: backend.device(), is_fallback: part.backend > 0, nodes, kernels: executable.kernels() };
        let positions = |value: Value| {
            whole.outputs().enumerate().filter(|(_, (_, node))| node.value() == value).map(|(i, _)| i).collect()
        };
        let inputs = inputs.iter().map(|value| slots[value]).collect();
        Ok(Self { executable, split, inputs, outputs: outputs.into_iter().map(positions).collect() })
    }
}
