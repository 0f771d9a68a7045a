//! Turns the partitions of a graph into compiled steps, which hand values to each other through slots.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ferrule_compiler::partition::{Runner, Subgraph, Target, partition};
use ferrule_graph::{Graph, Node, Op, Operator, Value};

use super::control_flow::ControlFlow;
use super::offload::Placement;
use super::prepare::usable;
use super::segment::Segment;
use crate::reference::Strings;
use crate::{Backend, Communication, Options, Result, dump};

/// The first slots hold the graph's inputs, and each step adds its outputs.
pub(super) struct Steps {
    pub(super) list: Vec<VariantStep>,
    /// The slot of each output of the graph.
    pub(super) outputs: Vec<usize>,
    /// For each slot, the number of steps that read it.
    pub(super) readers: Vec<usize>,
}

pub(super) struct VariantStep {
    pub(super) work: Work,
    /// The slot of each input.
    pub(super) inputs: Vec<usize>,
    /// The slots that no later step and no output needs.
    pub(super) last_uses: Vec<usize>,
}

pub(super) enum Work {
    Segment(Box<Segment>, Vec<Destination>),
    ControlFlow(Box<ControlFlow>),
    /// An operator that has a [`Communication`].
    Communication(Operator),
}

/// Where an output of a segment is needed.
#[derive(Default)]
pub(super) struct Destination {
    /// The graph's outputs that it is.
    pub(super) outputs: Vec<usize>,
    /// Whether the host or another device reads it anyway.
    leaves: bool,
    /// Whether a later step reads it.
    is_read: bool,
    /// Whether anything but a segment reads it, which may hold it for longer.
    is_shared: bool,
    /// An input of its segment whose memory it may take.
    pub(super) recycles: Option<usize>,
}

impl Steps {
    /// Without a `placement`, each node goes to the first of the `backends` that runs it. If it `recycles`, a value
    /// that passes from segment to segment, such as a residual stream, is updated in place.
    pub(super) fn compile(
        graph: &Graph,
        backends: &[Arc<dyn Backend>],
        placement: Option<&Placement>,
        options: &Options,
        dump: Option<&dump::Folder>,
        recycles: bool,
    ) -> Result<Self> {
        let usable = usable(backends, options);
        let placed = placement.map(Placement::targets).unwrap_or_default();
        let (mut runners, mut targets): (_, Vec<&dyn Target>) = match placement {
            Some(placement) => (placement.backends.clone(), placed.iter().map(|device| device as _).collect()),
            None => (backends[..usable.len()].to_vec(), usable.iter().map(|backend| backend as _).collect()),
        };
        let fallbacks = if placement.is_some() { 0..0 } else { 1..runners.len() };
        if graph.nodes().any(Node::has_strings) {
            runners.push(Arc::new(Strings));
            targets.push(&Strings);
        }
        let parts = partition(graph, &targets, |node| Communication::of(node).is_some())?;

        let mut slots: HashMap<Value, usize> = graph.inputs().map(|(_, node)| node.value()).zip(0..).collect();
        let mut list = Vec::new();
        let mut count = slots.len();
        let mut destinations = Destination::all(&parts, graph);
        if recycles {
            Destination::recycle(&mut destinations, &parts, graph);
        }
        for part in &parts {
            let mut inputs: Vec<_> = part.inputs.iter().copied().collect();
            let outputs: Vec<_> = part.outputs.iter().copied().collect();
            let work = match part.runner {
                Runner::Backend(runner) => {
                    let own = graph.subgraph(&inputs, &outputs);
                    let mut segment = Segment::compile(&own, &runners[runner], fallbacks.contains(&runner), options)?;
                    *segment.dump.lock() = dump.map(|dump| dump.part(list.len(), &segment.partition.device.id, &own));
                    let destinations: Vec<Destination> =
                        outputs.iter().map(|value| destinations.remove(value).unwrap_or_default()).collect();
                    segment.may_grow = destinations.iter().map(|destination| !destination.is_read).collect();
                    Work::Segment(Box::new(segment), destinations)
                }
                Runner::ControlFlow(value) | Runner::Communication(value) => {
                    let node = graph.node(value);
                    inputs = node.inputs().map(Node::value).collect();
                    match node.op() {
                        Op::Custom(operator) => Work::Communication(operator.clone()),
                        _ => Work::ControlFlow(Box::new(ControlFlow::compile(node, backends, options)?)),
                    }
                }
            };
            let inputs = inputs.iter().map(|value| slots[value]).collect();
            list.push(VariantStep { work, inputs, last_uses: Vec::new() });
            slots.extend(outputs.iter().copied().zip(count..));
            count += outputs.len();
        }

        let outputs: Vec<usize> = graph.outputs().map(|(_, node)| slots[&node.value()]).collect();
        let mut is_needed_later = vec![false; count];
        for &slot in &outputs {
            is_needed_later[slot] = true;
        }
        let mut readers = vec![0; count];
        for VariantStep { inputs, last_uses, .. } in list.iter_mut().rev() {
            for &slot in &*inputs {
                readers[slot] += 1;
                if !std::mem::replace(&mut is_needed_later[slot], true) {
                    last_uses.push(slot);
                }
            }
        }
        Ok(Self { list, outputs, readers })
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
                destination.is_shared |= !matches!(runner, Runner::Backend(_));
                destination.leaves |= match runner {
                    Runner::ControlFlow(_) => graph.node(value).shape().rank() == 0,
                    Runner::Communication(node) => {
                        Communication::of(graph.node(*node)).is_some_and(|communication| communication.reads_on_host)
                    }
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

    /// Pairs outputs of segments with inputs of their type that nothing reads afterwards.
    fn recycle(all: &mut HashMap<Value, Self>, parts: &[Subgraph], graph: &Graph) {
        let is_private = |own: &Self| own.outputs.is_empty() && !own.leaves && !own.is_shared;
        let mut is_read_later = HashSet::new();
        for part in parts.iter().rev() {
            let is_dead = |&(_, value): &(usize, &Value)| is_read_later.insert(*value) && is_private(&all[value]);
            let mut dead: Vec<_> = part.inputs.iter().enumerate().filter(is_dead).collect();
            for &output in &part.outputs {
                let same_type = dead.iter().position(|&(_, &input)| graph.node(input).ty() == graph.node(output).ty());
                if let Some((destination, found)) = all.get_mut(&output).filter(|own| is_private(own)).zip(same_type) {
                    destination.recycles = Some(dead.remove(found).0);
                }
            }
        }
    }

    pub(super) fn stays(&self, keep: &[bool]) -> bool {
        if self.outputs.is_empty() {
            !self.leaves
        } else {
            self.outputs.iter().any(|&output| keep.get(output) == Some(&true))
        }
    }
}
