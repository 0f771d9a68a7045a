//! Cuts a graph into parts that one backend each runs, one after the other.
//!
//! A node goes to the first backend that supports it, and into the earliest part of that backend that comes after
//! its inputs, so independent fallbacks share one round trip. Weights, and views of them, belong to no part: each
//! part that reads one gets its own. A node of structure is a part by itself, and all that follows it in the graph
//! runs after it, since it may use the symbols that it binds.

use std::collections::{BTreeMap, BTreeSet};

use ferrule_graph::passes::weights;
use ferrule_graph::{Graph, Node, Op, Value};

use crate::{Backend, Error, Result};

pub(super) struct Part {
    pub(super) runner: Runner,
    /// The values that it takes from the graph's inputs and from earlier parts.
    pub(super) inputs: BTreeSet<Value>,
    /// The values that later parts or the graph's outputs take from it.
    pub(super) outputs: BTreeSet<Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runner {
    /// The backend at this position in the list.
    Backend(usize),
    /// The runtime, which runs this node of structure.
    Structure(Value),
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Input,
    Constant,
    Part(usize),
}

struct Partition<'a> {
    backends: &'a [&'a dyn Backend],
    parts: Vec<Part>,
    places: Vec<Place>,
    refused: Vec<Node<'a>>,
    /// The first part that may still take nodes.
    first_open: usize,
}

/// The parts in running order: at least one. Every output of the graph is an input of it or an output of a part.
pub(super) fn partition<'a>(graph: &'a Graph, backends: &'a [&'a dyn Backend]) -> Result<Vec<Part>> {
    let mut partition =
        Partition { backends, parts: Vec::new(), places: Vec::new(), refused: Vec::new(), first_open: 0 };
    let is_weight = weights(graph);
    for node in graph.nodes() {
        let is_made_anywhere = || {
            let from_constants = node.inputs().all(|input| partition.places[input.index()] == Place::Constant);
            is_weight[node.index()] && from_constants && backends.iter().all(|backend| backend.supports(node))
        };
        let place = match node.op() {
            Op::Input => Place::Input,
            Op::Constant(_) => Place::Constant,
            Op::View(_) if partition.places[node.input(0).index()] == Place::Constant => Place::Constant,
            _ if is_made_anywhere() => Place::Constant,
            op if op.is_structure() => Place::Part(partition.structure(node)),
            _ => Place::Part(partition.assign(node)),
        };
        partition.places.push(place);
    }
    graph.outputs().for_each(|(_, node)| partition.hand_out(node));
    if partition.parts.is_empty() {
        partition.part_for(0, 0);
    }
    if partition.refused.is_empty() { Ok(partition.parts) } else { Err(partition.refusal()) }
}

impl<'a> Partition<'a> {
    fn assign(&mut self, node: Node<'a>) -> usize {
        let producers = || node.inputs().filter_map(|input| self.part_of(input));
        // A view costs nothing, so it stays with its input rather than cause a round trip.
        let beside_input = producers().filter_map(|part| match (self.parts[part].runner, node.op()) {
            (Runner::Backend(backend), Op::View(_)) => Some(backend),
            _ => None,
        });
        let runs_it = |&backend: &usize| matches!(node.op(), Op::Constant(_)) || self.backends[backend].supports(node);
        let supporter = beside_input.chain(0..self.backends.len()).find(runs_it);
        let earliest = producers().fold(self.first_open, usize::max);
        if supporter.is_none() {
            self.refused.push(node);
        }
        let part = self.part_for(supporter.unwrap_or(0), earliest);
        for input in node.inputs() {
            match self.places[input.index()] {
                Place::Constant => continue,
                Place::Part(producer) if producer == part => continue,
                Place::Part(producer) => drop(self.parts[producer].outputs.insert(input.value())),
                Place::Input => {}
            }
            self.parts[part].inputs.insert(input.value());
        }
        part
    }

    fn structure(&mut self, node: Node<'a>) -> usize {
        node.inputs().for_each(|input| self.hand_out(input));
        let (inputs, outputs) = (node.inputs().map(Node::value).collect(), [node.value()].into());
        self.parts.push(Part { runner: Runner::Structure(node.value()), inputs, outputs });
        self.first_open = self.parts.len();
        self.first_open - 1
    }

    /// Makes a value available outside all backends.
    fn hand_out(&mut self, node: Node<'a>) {
        let part = match self.places[node.index()] {
            Place::Input => return,
            Place::Constant if self.parts.iter().any(|part| part.outputs.contains(&node.value())) => return,
            Place::Constant => self.assign(node),
            Place::Part(part) => part,
        };
        self.parts[part].outputs.insert(node.value());
    }

    fn part_of(&self, node: Node<'_>) -> Option<usize> {
        if let Place::Part(part) = self.places[node.index()] { Some(part) } else { None }
    }

    fn part_for(&mut self, backend: usize, earliest: usize) -> usize {
        let runner = Runner::Backend(backend);
        (earliest..self.parts.len()).find(|&part| self.parts[part].runner == runner).unwrap_or_else(|| {
            self.parts.push(Part { runner, inputs: BTreeSet::new(), outputs: BTreeSet::new() });
            self.parts.len() - 1
        })
    }

    /// Lists every kind of work that is refused, each with its first node.
    fn refusal(&self) -> Error {
        let mut kinds = BTreeMap::new();
        for node in &self.refused {
            let dtype = node.inputs().next_back().unwrap_or(*node).dtype();
            kinds.entry(format!("{} of {dtype}", node.op().name())).or_insert((&node.origins()[0], 0)).1 += 1;
        }
        let describe = |(kind, (first, count))| match count {
            1 => format!("{kind} in {first}"),
            _ => format!("{kind} in {first} and {} more", count - 1),
        };
        let devices: Vec<String> = self.backends.iter().map(|backend| backend.device().id).collect();
        let kinds: Vec<String> = kinds.into_iter().map(describe).collect();
        Error::Unsupported(format!("{} cannot run {}", devices.join(" and "), kinds.join("; ")))
    }
}
