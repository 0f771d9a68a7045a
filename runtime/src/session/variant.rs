//! One graph, compiled for a list of backends: a list of steps that hand values to each other.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_compiler::partition::{Runner, Subgraph, Target, partition};
use ferrule_graph::tensor_core::limits;
use ferrule_graph::{Bindings, DType, DeferredGuards, Graph, Node, Op, Shape, Size, Tensor, Value};

use super::control_flow::ControlFlow;
use super::prepare::{prepare_dumping, usable};
use super::queued::Delivery;
use super::segment::{OutputBinding, Profiling, Segment};
use crate::reference::Strings;
use crate::{Backend, Data, Error, Options, Report, Result};

pub(crate) struct Variant {
    /// The graph's inputs and assumptions, without its nodes and weights.
    interface: Graph,
    deferred_guards: DeferredGuards,
    steps: Vec<VariantStep>,
    /// The slot and the type of each output. The first slots hold the inputs, and each step adds its outputs.
    outputs: Vec<(usize, DType)>,
    /// The shape of each output, unless a run has sizes that depend on data.
    output_shapes: Option<Vec<Shape<Size>>>,
}

struct VariantStep {
    work: Work,
    /// The slot of each input.
    inputs: Vec<usize>,
    /// The slots that no later step and no output needs.
    last_uses: Vec<usize>,
}

enum Work {
    Segment(Box<Segment>, Vec<Destination>),
    ControlFlow(Box<ControlFlow>),
}

/// Where an output of a segment is needed.
#[derive(Default)]
struct Destination {
    /// The graph's outputs that it is.
    outputs: Vec<usize>,
    /// Whether the host or another device reads it anyway.
    leaves: bool,
    /// Whether a later step reads it.
    is_read: bool,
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
    pub(crate) fn compile(source: &Graph, backends: &[Arc<dyn Backend>], options: &Options) -> Result<Self> {
        source.check_unchanged()?;
        let variant = Self::build(source, backends, options);
        // Reading one weight brings back pages of its neighbours, which may have been evicted already.
        source.evict();
        source.check_unchanged()?;
        variant
    }

    fn build(source: &Graph, backends: &[Arc<dyn Backend>], options: &Options) -> Result<Self> {
        let (graph, dump) = prepare_dumping(source, backends, options)?;
        let usable = usable(backends, options);
        let mut targets: Vec<&dyn Target> = usable.iter().map(|backend| backend as _).collect();
        if graph.nodes().any(Node::has_strings) {
            targets.push(&Strings);
        }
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
                    let own = graph.subgraph(&inputs, &outputs);
                    let mut segment = if backend < usable.len() {
                        Segment::compile(&own, &backends[backend], backend > 0, options)?
                    } else {
                        Segment::compile(&own, &(Arc::new(Strings) as _), false, options)?
                    };
                    *segment.dump.lock() =
                        dump.as_ref().map(|dump| dump.part(steps.len(), &segment.partition.device.id, &own));
                    let destinations: Vec<Destination> =
                        outputs.iter().map(|value| destinations.remove(value).unwrap_or_default()).collect();
                    segment.may_grow = destinations.iter().map(|destination| !destination.is_read).collect();
                    Work::Segment(Box::new(segment), destinations)
                }
                Runner::ControlFlow(value) => {
                    inputs = graph.node(value).inputs().map(Node::value).collect();
                    Work::ControlFlow(Box::new(ControlFlow::compile(graph.node(value), backends, options)?))
                }
            };
            let inputs = inputs.iter().map(|value| slots[value]).collect();
            steps.push(VariantStep { work, inputs, last_uses: Vec::new() });
            slots.extend(outputs.iter().copied().zip(count..));
            count += outputs.len();
        }
        let pairs = graph.outputs().zip(source.outputs());
        let outputs: Vec<_> = pairs.map(|((_, new), (_, old))| (slots[&new.value()], old.dtype())).collect();
        let mut is_needed_later = vec![false; count];
        for &(slot, _) in &outputs {
            is_needed_later[slot] = true;
        }
        for VariantStep { inputs, last_uses, .. } in steps.iter_mut().rev() {
            last_uses.extend(inputs.iter().filter(|&&slot| !std::mem::replace(&mut is_needed_later[slot], true)));
        }
        let binds_sizes = source.nodes().any(|node| matches!(node.op(), Op::BindDim(_) | Op::TupleElement { .. }));
        let output_shapes = (!binds_sizes).then(|| source.outputs().map(|(_, node)| node.shape().clone()).collect());
        let deferred_guards = DeferredGuards::new(source);
        Ok(Self { outputs, output_shapes, interface: source.clone().interface(), deferred_guards, steps })
    }

    /// The shapes of the outputs of a call with these sizes, if they are known before it runs.
    pub(super) fn output_shapes(&self, sizes: &Bindings) -> Option<Vec<Shape>> {
        self.output_shapes.as_ref()?.iter().map(|shape| sizes.shape(shape).ok()).collect()
    }

    pub(super) fn report(&self) -> Report {
        let mut report = Report::default();
        for step in &self.steps {
            let partitions = match &step.work {
                Work::Segment(segment, _) => segment.splits(),
                Work::ControlFlow(node) => node.splits(),
            };
            for partition in partitions {
                report.push(partition);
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
        mut delivery: Delivery<'_>,
        mut profiling: Profiling<'_>,
    ) -> Result<Outcome> {
        let as_codes = |input: &Data| {
            Ok(if input.dtype().is_storage() { input.to_host()?.codes()?.into() } else { input.clone() })
        };
        let mut slots = inputs.iter().map(|input| as_codes(input).map(Some)).collect::<Result<Vec<Option<Data>>>>()?;
        // The results of the latest branch or loop, whose `TupleElement` nodes follow it at once.
        let mut results = Vec::new();
        for (position, step) in self.steps.iter().enumerate() {
            // The caller has just looked.
            if position > 0 {
                limits::check()?;
            }
            let inputs: Vec<Data> = step.inputs.iter().filter_map(|&slot| slots[slot].clone()).collect();
            for &slot in &step.last_uses {
                slots[slot] = None;
            }
            match &step.work {
                Work::Segment(segment, destinations) => {
                    let keep: Vec<bool> =
                        destinations.iter().map(|destination| destination.stays(binding.keep)).collect();
                    // Only the last step may overwrite, since later ones could still read an input, or fail.
                    let is_last = position + 1 == self.steps.len();
                    let may_replace = is_last && !binding.replaces.is_empty();
                    let replaces =
                        if may_replace { self.replacements(step, destinations, binding.replaces) } else { Vec::new() };
                    let own = OutputBinding { keep: &keep, replaces: &replaces, ..binding };
                    let delivery = if is_last { std::mem::take(&mut delivery) } else { Delivery::Return };
                    let delivery = self.delivery_to(destinations, delivery);
                    let outputs = segment.run(&inputs, &sizes, own, delivery, profiling.as_deref_mut())?;
                    slots.extend(outputs.into_iter().map(Some));
                }
                Work::ControlFlow(node) => {
                    slots.push(Some(node.run(&inputs, &mut results, &mut sizes, profiling.as_deref_mut())?));
                    if let Err(rejected) = self.deferred_guards.check(&node.op, &sizes) {
                        return Ok(Outcome::GuardFailed(rejected.into()));
                    }
                }
            }
        }
        let output = |&(slot, dtype): &(usize, DType)| match slots[slot].as_ref().expect("an output is never freed") {
            codes if dtype.is_storage() => Ok(Tensor::from_codes(dtype, &codes.to_host()?)?.into()),
            value => Ok(value.clone()),
        };
        self.outputs.iter().map(output).collect::<Result<_>>().map(Outcome::Done)
    }

    /// Puts the buffers for the graph's outputs in the order of a step's.
    fn delivery_to<'a>(&self, destinations: &[Destination], delivery: Delivery<'a>) -> Delivery<'a> {
        let Delivery::Buffers(mut buffers) = delivery else { return delivery };
        let buffer = |destination: &Destination| match destination.outputs[..] {
            [output] if !self.outputs[output].1.is_storage() => buffers[output].take(),
            _ => None,
        };
        Delivery::Buffers(destinations.iter().map(buffer).collect())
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

impl Destination {
    /// That of each value which a part hands out.
    fn all(parts: &[Subgraph], graph: &Graph) -> HashMap<Value, Self> {
        let mut all = HashMap::<Value, Self>::new();
        let mut producers = HashMap::new();
        for Subgraph { runner, inputs, outputs, .. } in parts {
            for &value in inputs {
                let destination = all.entry(value).or_default();
                destination.is_read = true;
                destination.leaves |= match runner {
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
