//! One graph, compiled for a list of backends: a list of steps that hand values to each other.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_compiler::partition::{Runner, Subgraph, Target, partition};
use ferrule_compiler::passes::Pass;
use ferrule_graph::rewrite::extract;
use ferrule_graph::tensor_core::limits;
use ferrule_graph::{Bindings, DType, DeferredGuards, Graph, Node, Op, Origin, Tensor, Value};

use super::prepare::{check_precision, prepare, usable};
use super::segment::{Profiling, Segment};
use crate::{Backend, Data, Error, Options, Report, Result, Session, dump, graph};

pub(crate) struct Variant {
    /// The graph's inputs and assumptions, without its nodes and weights.
    interface: Graph,
    deferred_guards: DeferredGuards,
    steps: Vec<VariantStep>,
    /// The slot and the type of each output. The first slots hold the inputs, and each step adds its outputs.
    outputs: Vec<(usize, DType)>,
}

struct VariantStep {
    work: Work,
    /// The slot of each input.
    inputs: Vec<usize>,
}

enum Work {
    Segment(Box<Segment>, Vec<Destination>),
    /// A control-flow node, with a session for each of its bodies.
    ControlFlow {
        op: Op,
        origin: Origin,
        bodies: Vec<Session>,
    },
}

/// Where an output of a segment is needed.
#[derive(Default)]
struct Destination {
    /// The graph's outputs that it is.
    outputs: Vec<usize>,
    /// Whether the host or another device reads it anyway.
    leaves: bool,
}

/// What becomes of each output, as in a [`Call`](crate::Call).
#[derive(Clone, Copy, Default)]
pub(crate) struct OutputBinding<'a> {
    pub(crate) keep: &'a [bool],
    pub(crate) replaces: &'a [Option<usize>],
}

/// How a run ends that meets no error.
pub(crate) enum Outcome {
    Done(Vec<Data>),
    /// A size that depends on data broke one of the graph's assumptions, so another variant is needed.
    GuardFailed(Error),
}

impl Outcome {
    pub(crate) fn into_result(self) -> Result<Vec<Data>> {
        match self {
            Self::Done(outputs) => Ok(outputs),
            Self::GuardFailed(error) => Err(error),
        }
    }
}

impl Variant {
    /// Compiles `source` after these first `passes`.
    pub(crate) fn compile(
        source: &Graph,
        passes: &[Pass],
        backends: &[Arc<dyn Backend>],
        options: &Options,
    ) -> Result<Self> {
        source.check_unchanged()?;
        let variant = Self::build(source, passes, backends, options);
        // Reading one weight brings back pages of its neighbours, which may have been evicted already.
        source.evict();
        source.check_unchanged()?;
        variant
    }

    fn build(source: &Graph, passes: &[Pass], backends: &[Arc<dyn Backend>], options: &Options) -> Result<Self> {
        let dump = dump::Folder::create(options);
        let mut dumped = 0;
        let mut dump_graph = |pass: &str, graph: &Graph| {
            if let Some(dump) = &dump {
                dump.graph(dumped, pass, graph);
                dumped += 1;
            }
        };
        dump_graph("source", source);
        check_precision(source, &*backends[0])?;
        let graph = prepare(source, passes, backends, options, &mut |pass, result| {
            if let Ok(graph) = result {
                dump_graph(pass, graph);
            }
        })?;
        let usable = usable(backends, options);
        let targets: Vec<&dyn Target> = usable.iter().map(|backend| backend as _).collect();
        let parts = partition(&graph, &targets)?;

        let mut slots: HashMap<Value, usize> = graph.inputs().map(|(_, node)| node.value()).zip(0..).collect();
        let mut steps = Vec::new();
        let mut count = slots.len();
        let mut destinations = Destination::all(&parts, &graph);
        for part in &parts {
            let mut inputs: Vec<_> = part.inputs.iter().copied().collect();
            let outputs: Vec<_> = part.outputs.iter().copied().collect();
            let work = match part.runner {
                Runner::Backend(backend) => {
                    let own = extract(&graph, &inputs, &outputs);
                    let segment = Segment::compile(&own, usable[backend], backend > 0, options)?;
                    *segment.dump.lock() =
                        dump.as_ref().map(|dump| dump.part(steps.len(), &segment.partition.device.id, &own));
                    let destinations = outputs.iter().map(|value| destinations.remove(value).unwrap_or_default());
                    Work::Segment(Box::new(segment), destinations.collect())
                }
                Runner::ControlFlow(value) => {
                    inputs = graph.node(value).inputs().map(Node::value).collect();
                    Work::control_flow(graph.node(value), backends, options)?
                }
            };
            steps.push(VariantStep { work, inputs: inputs.iter().map(|value| slots[value]).collect() });
            slots.extend(outputs.iter().copied().zip(count..));
            count += outputs.len();
        }
        let outputs =
            graph.outputs().zip(source.outputs()).map(|((_, new), (_, old))| (slots[&new.value()], old.dtype()));
        Ok(Self {
            outputs: outputs.collect(),
            interface: source.clone().interface(),
            deferred_guards: DeferredGuards::new(source),
            steps,
        })
    }

    pub(super) fn report(&self) -> Report {
        let mut report = Report::default();
        for step in &self.steps {
            match &step.work {
                Work::Segment(segment, _) => {
                    for partition in segment.splits() {
                        report.push(partition);
                    }
                }
                Work::ControlFlow { bodies, .. } => {
                    for split in bodies.iter().filter_map(Session::report).flat_map(|body| body.splits) {
                        report.push(split);
                    }
                }
            }
        }
        report
    }

    /// The sizes of a call with these inputs, if the graph holds for them.
    pub(crate) fn bind(&self, inputs: &[Data]) -> Result<Bindings> {
        Ok(self.interface.bind(inputs)?)
    }

    /// Runs the steps.
    pub(crate) fn run(
        &self,
        inputs: &[Data],
        mut sizes: Bindings,
        binding: OutputBinding<'_>,
        mut profiling: Profiling<'_>,
    ) -> Result<Outcome> {
        let as_codes = |input: &Data| {
            Ok(if input.dtype().is_storage() { input.to_host()?.codes()?.into() } else { input.clone() })
        };
        let mut slots = inputs.iter().map(as_codes).collect::<Result<Vec<Data>>>()?;
        // The results of the latest branch or loop, whose `TupleElement` nodes follow it at once.
        let mut results = Vec::new();
        for (position, step) in self.steps.iter().enumerate() {
            // The caller has just looked.
            if position > 0 {
                limits::check()?;
            }
            let inputs: Vec<Data> = step.inputs.iter().map(|&slot| slots[slot].clone()).collect();
            match &step.work {
                Work::Segment(segment, destinations) => {
                    let keep: Vec<bool> =
                        destinations.iter().map(|destination| destination.stays(binding.keep)).collect();
                    // Only the last step may overwrite, since later ones could still read an input, or fail.
                    let may_replace = position + 1 == self.steps.len() && !binding.replaces.is_empty();
                    let replaces =
                        if may_replace { self.replacements(step, destinations, binding.replaces) } else { Vec::new() };
                    slots.extend(segment.run(
                        &inputs,
                        &sizes,
                        OutputBinding { keep: &keep, replaces: &replaces },
                        profiling.as_deref_mut(),
                    )?);
                }
                Work::ControlFlow { op, origin, bodies } => {
                    let call = |body: usize, arguments| bodies[body].call_body(arguments, profiling.as_deref_mut());
                    let value = run_control_flow(op, &inputs, &mut results, &mut sizes, call);
                    slots.push(value.map_err(|error| error.at(origin))?);
                    if let Err(rejected) = self.deferred_guards.check(op, &sizes) {
                        return Ok(Outcome::GuardFailed(rejected.into()));
                    }
                }
            }
        }
        let output = |&(slot, dtype): &(usize, DType)| match &slots[slot] {
            codes if dtype.is_storage() => Ok(Tensor::from_codes(dtype, &codes.to_host()?)?.into()),
            value => Ok(value.clone()),
        };
        self.outputs.iter().map(output).collect::<Result<_>>().map(Outcome::Done)
    }

    /// For each output of a step, the input of the step whose place it may take.
    fn replacements(
        &self,
        step: &VariantStep,
        destinations: &[Destination],
        binding: &[Option<usize>],
    ) -> Vec<Option<usize>> {
        let mut positions: HashMap<usize, usize> = step.inputs.iter().copied().zip(0..).collect();
        for (slot, _) in &self.outputs {
            positions.remove(slot);
        }
        let replaced = |destination: &Destination| match destination.outputs[..] {
            [output] => positions.remove(&(*binding.get(output)?)?),
            _ => None,
        };
        destinations.iter().map(replaced).collect()
    }
}

impl Work {
    fn control_flow(node: Node<'_>, backends: &[Arc<dyn Backend>], options: &Options) -> Result<Self> {
        let sources = if let Op::Control(control) = node.op() { control.bodies() } else { &[] };
        let bodies = sources.iter().map(|body| Session::new(body.clone(), backends.to_vec(), options.clone()));
        Ok(Self::ControlFlow {
            op: node.op().clone(),
            origin: node.origins()[0].clone(),
            bodies: bodies.collect::<Result<_>>()?,
        })
    }
}

fn run_control_flow(
    op: &Op,
    inputs: &[Data],
    results: &mut Vec<Data>,
    sizes: &mut Bindings,
    call: impl FnMut(usize, Vec<Data>) -> Result<Vec<Data>>,
) -> Result<Data> {
    match op {
        Op::BindDim(symbol) => sizes.bind_dim(symbol, &inputs[0].to_host()?)?,
        Op::Control(control) => *results = control.run(inputs, Data::to_host, call)?,
        Op::TupleElement { index, shape } => {
            let result =
                results.get(*index).ok_or_else(|| graph::Error::Invalid(format!("a body has no result {index}")))?;
            sizes.observe(shape, result.shape())?;
            return Ok(result.clone());
        }
        _ => return Err(Error::Unsupported(format!("the runtime cannot run {}", op.name()))),
    }
    Ok(inputs[0].clone())
}

impl Destination {
    /// That of each value which a part hands out.
    fn all(parts: &[Subgraph], graph: &Graph) -> HashMap<Value, Self> {
        let mut all = HashMap::<Value, Self>::new();
        let mut producers = HashMap::new();
        for Subgraph { runner, inputs, outputs, .. } in parts {
            for &value in inputs {
                all.entry(value).or_default().leaves |= match runner {
                    Runner::ControlFlow(_) => graph.node(value).shape().rank() == 0,
                    backend => producers.get(&value) != Some(&backend),
                };
            }
            producers.extend(outputs.iter().map(|&value| (value, runner)));
        }
        for (position, (_, node)) in graph.outputs().enumerate() {
            all.entry(node.value()).or_default().outputs.push(position);
        }
        all
    }

    fn stays(&self, keep: &[bool]) -> bool {
        if self.outputs.is_empty() {
            !self.leaves
        } else {
            self.outputs.iter().any(|&output| keep.get(output) == Some(&true))
        }
    }
}
