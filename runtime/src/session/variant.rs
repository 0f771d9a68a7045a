//! The executor: one graph, compiled for a list of backends, and the loop that runs its steps.
//!
//! A segment whose results stay on its device is only queued, so the host prepares the next one while the device works.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_compiler::passes::CANONICAL;
use ferrule_graph::tensor_core::limits;
use ferrule_graph::{Bindings, DType, DeferredGuards, Graph, Op, Shape, Size, Tensor};

use super::offload::{Placement, compile_to_fit};
use super::prepare::prepare_dumping;
use super::queued::{Delivery, Queue};
use super::segment::{Donation, OutputBinding, Profiling};
use super::steps::{Destination, Steps, VariantStep, Work};
use crate::{Backend, Communication, Data, Error, Options, Report, Result};

pub(crate) struct Variant {
    /// The graph's inputs and assumptions, without its nodes and weights.
    interface: Graph,
    deferred_guards: DeferredGuards,
    steps: Steps,
    output_types: Vec<DType>,
    /// The shape of each output, unless a run has sizes that depend on data.
    output_shapes: Option<Vec<Shape<Size>>>,
}

/// What a graph still needs as it is compiled.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compilation {
    /// All passes, and offloading.
    Model,
    /// It is cut from a canonical graph, for the first backend to hold.
    Part,
    /// The same, but that backend may lack the memory.
    OffloadedPart,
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
        Self::compile_as(Compilation::Model, source, backends, options)
    }

    pub(super) fn compile_as(
        compilation: Compilation,
        source: &Graph,
        backends: &[Arc<dyn Backend>],
        options: &Options,
    ) -> Result<Self> {
        source.check_unchanged()?;
        let passes = if compilation == Compilation::Model { CANONICAL } else { &[] };
        let steps = prepare_dumping(source, passes, backends, options).and_then(|(graph, dump)| {
            let compile = |placement: Option<&Placement>| {
                Steps::compile(&graph, backends, placement, options, dump.as_ref(), compilation != Compilation::Model)
            };
            if compilation == Compilation::Part {
                compile(None)
            } else {
                compile_to_fit(&graph, backends, options, compile)
            }
        });
        // Reading one weight brings back pages of its neighbours, which may have been evicted already.
        source.evict();
        source.check_unchanged()?;
        let binds_sizes = source.nodes().any(|node| matches!(node.op(), Op::BindDim(_) | Op::TupleElement { .. }));
        Ok(Self {
            steps: steps?,
            interface: source.clone().interface(),
            deferred_guards: DeferredGuards::new(source),
            output_types: source.outputs().map(|(_, node)| node.dtype()).collect(),
            output_shapes: (!binds_sizes).then(|| source.outputs().map(|(_, node)| node.shape().clone()).collect()),
        })
    }

    /// The shapes of the outputs of a call with these sizes, if they are known before it runs.
    pub(super) fn output_shapes(&self, sizes: &Bindings) -> Option<Vec<Shape>> {
        self.output_shapes.as_ref()?.iter().map(|shape| sizes.shape(shape).ok()).collect()
    }

    pub(super) fn report(&self) -> Report {
        let mut report = Report::default();
        for step in &self.steps.list {
            let partitions = match &step.work {
                Work::Segment(segment, _) => segment.splits(),
                Work::ControlFlow(node) => node.splits(),
                Work::Communication(_) => Vec::new(),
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
        sizes: Bindings,
        binding: OutputBinding<'_>,
        delivery: Delivery<'_>,
        profiling: Profiling<'_>,
    ) -> Result<Outcome> {
        let as_codes = |input: &Data| {
            Ok(if input.dtype().is_storage() { input.to_host()?.codes()?.into() } else { input.clone() })
        };
        let slots = inputs.iter().map(|input| as_codes(input).map(Some)).collect::<Result<_>>()?;
        let mut own_queue = Queue::default();
        let (queue, buffers, is_submitted) = match delivery {
            Delivery::Return => (&mut own_queue, Vec::new(), false),
            Delivery::Buffers(buffers) => (&mut own_queue, buffers, false),
            Delivery::Queue(queue) => (queue, Vec::new(), true),
        };
        let mut execution = Execution { variant: self, slots, sizes, binding, queue, buffers, is_submitted, profiling };
        let outcome = execution.run();
        if !is_submitted || !matches!(outcome, Ok(Outcome::Done(_))) {
            // An error of an earlier step may be the cause of this one's.
            execution.queue.wait()?;
        }
        outcome
    }
}

/// A run that is under way.
struct Execution<'a, 'b> {
    variant: &'a Variant,
    slots: Vec<Option<Data>>,
    sizes: Bindings,
    binding: OutputBinding<'a>,
    queue: &'a mut Queue,
    /// The caller's memory for some of the graph's outputs.
    buffers: Vec<Option<&'b mut [u8]>>,
    /// Whether the caller will wait for the queue.
    is_submitted: bool,
    profiling: Profiling<'a>,
}

impl<'b> Execution<'_, 'b> {
    fn run(&mut self) -> Result<Outcome> {
        let Variant { steps, deferred_guards, output_types, .. } = self.variant;
        // The results of the latest branch or loop, whose `TupleElement` nodes follow it at once.
        let mut results = Vec::new();
        for (position, step) in steps.list.iter().enumerate() {
            // The caller has just looked.
            if position > 0 {
                limits::check()?;
            }
            let inputs: Vec<Data> = step.inputs.iter().filter_map(|&slot| self.slots[slot].clone()).collect();
            for &slot in &step.last_uses {
                self.slots[slot] = None;
            }
            match &step.work {
                Work::Segment(segment, destinations) => {
                    let is_last = position + 1 == steps.list.len();
                    let keep: Vec<bool> = destinations.iter().map(|own| own.stays(self.binding.keep)).collect();
                    let replaces = self.replacements(step, destinations, is_last);
                    let recycles: Vec<Option<usize>> = destinations.iter().map(|own| own.recycles).collect();
                    let binding =
                        OutputBinding { keep: &keep, replaces: &replaces, recycles: &recycles, ..self.binding };
                    if binding.donation != Donation::Slots && !replaces.is_empty() {
                        self.queue.wait()?;
                    }
                    self.queue.make_room()?;
                    let can_queue =
                        self.profiling.is_none() && !keep.contains(&false) && (self.is_submitted || !is_last);
                    let delivery = if can_queue {
                        Delivery::Queue(self.queue)
                    } else if is_last && !self.buffers.is_empty() {
                        Delivery::Buffers(self.take_buffers(destinations))
                    } else {
                        Delivery::Return
                    };
                    let outputs =
                        segment.run(&inputs, &self.sizes, binding, delivery, self.profiling.as_deref_mut())?;
                    self.slots.extend(outputs.into_iter().map(Some));
                }
                Work::ControlFlow(node) => {
                    self.queue.wait()?;
                    let value = node.run(&inputs, &mut results, &mut self.sizes, self.profiling.as_deref_mut())?;
                    self.slots.push(Some(value));
                    if let Err(rejected) = deferred_guards.check(&node.op, &self.sizes) {
                        return Ok(Outcome::GuardFailed(rejected.into()));
                    }
                }
                Work::Communication(operator) => {
                    let communication: &Communication = operator.kernel().expect("that has made it a step");
                    if communication.reads_on_host {
                        self.queue.wait()?;
                    }
                    self.slots.push(Some((communication.function)(&inputs)?));
                }
            }
        }
        let output = |(&slot, &dtype): (&usize, &DType)| match self.slots[slot].as_ref().expect("it is never freed") {
            codes if dtype.is_storage() => Ok(Tensor::from_codes(dtype, &codes.to_host()?)?.into()),
            value => Ok(value.clone()),
        };
        steps.outputs.iter().zip(output_types).map(output).collect::<Result<_>>().map(Outcome::Done)
    }

    /// The buffers for the graph's outputs, in the order of a step's.
    fn take_buffers(&mut self, destinations: &[Destination]) -> Vec<Option<&'b mut [u8]>> {
        let buffer = |destination: &Destination| match destination.outputs[..] {
            [output] if !self.variant.output_types[output].is_storage() => self.buffers.get_mut(output)?.take(),
            _ => None,
        };
        destinations.iter().map(buffer).collect()
    }

    /// For each output of a step, the input of the step whose place it may take.
    ///
    /// After any step but the last, a later one could still read the input, or fail. So such a step may only fill the slots of
    /// a cache that no other reads.
    fn replacements(&self, step: &VariantStep, destinations: &[Destination], is_last: bool) -> Vec<Option<usize>> {
        let Steps { outputs, readers, .. } = &self.variant.steps;
        let OutputBinding { replaces, donation, .. } = self.binding;
        let has_outputs = destinations.iter().any(|destination| !destination.outputs.is_empty());
        if replaces.is_empty() || !has_outputs || (!is_last && donation != Donation::Slots) {
            return Vec::new();
        }
        let inputs = step.inputs.iter().copied().zip(0..);
        let mut positions: HashMap<usize, usize> = inputs.filter(|&(slot, _)| is_last || readers[slot] == 1).collect();
        for slot in outputs {
            positions.remove(slot);
        }
        let replaced = |destination: &Destination| match destination.outputs[..] {
            [output] => positions.remove(&(*replaces.get(output)?)?),
            _ => None,
        };
        destinations.iter().map(replaced).collect()
    }
}
