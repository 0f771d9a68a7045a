//! Graph partitioning: cuts a graph into parts that run one after the other, each on one backend.
//!
//! A node goes to the first backend that supports it, and into the earliest part of that backend that comes after
//! its inputs, so independent fallbacks share one round trip. Weights, and views of them, belong to no part: each
//! part that reads one makes its own, if its backend can. A control-flow node is a part by itself, and all that follows
//! it in the graph runs after it, since it may use the symbols that it binds. A node that communicates is a part by itself
//! too. It runs as soon as its inputs are there, since another device waits for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ferrule_graph::{Error, Graph, Node, Op, Result, Value};

use crate::passes::weights;

/// What the compiler asks of a backend.
pub trait Target {
    /// The name by which errors call it.
    fn device_id(&self) -> String;

    /// Whether it runs `node`.
    fn supports(&self, node: Node<'_>) -> bool;
}

/// Nodes that run together. [`Graph::subgraph`] makes a graph of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Subgraph {
    /// Who runs them.
    pub runner: Runner,
    /// The values that it takes from the graph's inputs and from earlier parts.
    pub inputs: BTreeSet<Value>,
    /// The values that later parts or the graph's outputs take from it.
    pub outputs: BTreeSet<Value>,
}

/// Who runs a [`Subgraph`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runner {
    /// The backend at this position in the list.
    Backend(usize),
    /// The runtime, which runs this control-flow node.
    ControlFlow(Value),
    /// The runtime, which has this node communicate.
    Communication(Value),
}

#[derive(Clone)]
enum Place {
    Input,
    /// A weight or a view of one, with the backends that can make it: at least one.
    Constant(Vec<usize>),
    Part(usize),
}

struct Partitioner<'a> {
    backends: &'a [&'a dyn Target],
    parts: Vec<Subgraph>,
    /// For each backend, its parts that may still take nodes.
    open: Vec<Vec<usize>>,
    places: Vec<Place>,
    /// The part that exports a constant, for each that is needed outside the backends that can make it.
    exported: HashMap<Value, usize>,
    refused: Vec<Node<'a>>,
}

/// The parts in running order: at least one. Every output of the graph is an input of it or an output of a part.
pub fn partition<'a>(
    graph: &'a Graph,
    backends: &'a [&'a dyn Target],
    communicates: impl Fn(Node<'_>) -> bool,
) -> Result<Vec<Subgraph>> {
    let mut partition = Partitioner {
        backends,
        parts: Vec::new(),
        open: vec![Vec::new(); backends.len()],
        places: vec![Place::Input; graph.len()],
        exported: HashMap::new(),
        refused: Vec::new(),
    };
    let is_weight = weights(graph);
    for node in running_order(graph, &communicates) {
        partition.places[node.index()] = match node.op() {
            Op::Input => Place::Input,
            op if op.is_control_flow() => Place::Part(partition.alone(node, Runner::ControlFlow(node.value()))),
            _ if communicates(node) => Place::Part(partition.alone(node, Runner::Communication(node.value()))),
            _ => {
                partition.constant(node, is_weight[node.index()]).unwrap_or_else(|| Place::Part(partition.assign(node)))
            }
        };
    }
    for (_, node) in graph.outputs() {
        partition.export(node);
    }
    if partition.parts.is_empty() {
        partition.part_for(0, 0);
    }
    if partition.refused.is_empty() { Ok(partition.parts) } else { Err(partition.refusal()) }
}

/// The nodes, with each that communicates moved up to the last of its inputs.
fn running_order(graph: &Graph, communicates: impl Fn(Node<'_>) -> bool) -> Vec<Node<'_>> {
    let mut positions: Vec<usize> = (0..graph.len()).collect();
    for node in graph.nodes().filter(|&node| communicates(node)) {
        positions[node.index()] = node.inputs().map(|input| positions[input.index()]).max().unwrap_or(0);
    }
    let mut order: Vec<_> = graph.nodes().collect();
    order.sort_by_key(|node| positions[node.index()]);
    order
}

impl<'a> Partitioner<'a> {
    /// The place of a node that belongs to no part. Computing a weight must suit every backend, and a view only one.
    fn constant(&self, node: Node<'a>, is_weight: bool) -> Option<Place> {
        let is_view = matches!(node.op(), Op::View(_));
        if !is_view && !is_weight {
            return None;
        }
        let makes = |&backend: &usize| {
            node.inputs().all(|input| self.makes(backend, input))
                && ((matches!(node.op(), Op::Constant(_)) && !node.has_strings())
                    || self.backends[backend].supports(node))
        };
        let makers: Vec<_> = (0..self.backends.len()).filter(makes).collect();
        (makers.len() >= if is_view || node.has_strings() { 1 } else { self.backends.len() })
            .then_some(Place::Constant(makers))
    }

    fn makes(&self, backend: usize, node: Node<'_>) -> bool {
        matches!(&self.places[node.index()], Place::Constant(makers) if makers.contains(&backend))
    }

    fn assign(&mut self, node: Node<'a>) -> usize {
        // A view costs nothing, so it stays with its input rather than cause a round trip.
        let beside_input = node.inputs().filter_map(|input| match (&self.places[input.index()], node.op()) {
            (&Place::Part(part), Op::View(_)) if let Runner::Backend(backend) = self.parts[part].runner => {
                Some(backend)
            }
            _ => None,
        });
        let supporter = beside_input.chain(0..self.backends.len()).find(|&own| self.backends[own].supports(node));
        if supporter.is_none() {
            self.refused.push(node);
        }
        let backend = supporter.unwrap_or(0);
        let taken: Vec<_> = node.inputs().filter(|&input| !self.makes(backend, input)).collect();
        let producers: Vec<_> = taken.iter().map(|&input| self.producer(input)).collect();
        let part = self.part_for(backend, producers.iter().flatten().copied().max().unwrap_or(0));
        for (input, _) in taken.into_iter().zip(producers).filter(|(_, producer)| *producer != Some(part)) {
            self.export(input);
            self.parts[part].inputs.insert(input.value());
        }
        part
    }

    /// Makes a node a part by itself, after all others so far.
    fn alone(&mut self, node: Node<'a>, runner: Runner) -> usize {
        for input in node.inputs() {
            self.export(input);
        }
        let inputs = node.inputs().map(Node::value).collect();
        let outputs = [node.value()].into();
        self.parts.push(Subgraph { runner, inputs, outputs });
        for open in &mut self.open {
            open.clear();
        }
        self.parts.len() - 1
    }

    /// Makes a value available outside its part.
    fn export(&mut self, node: Node<'a>) {
        if let Some(part) = self.producer(node) {
            self.parts[part].outputs.insert(node.value());
        }
    }

    /// The part from which others get a value, unless that is an input of the graph.
    fn producer(&mut self, node: Node<'a>) -> Option<usize> {
        let backend = match &self.places[node.index()] {
            Place::Input => return None,
            Place::Part(part) => return Some(*part),
            Place::Constant(makers) => makers[0],
        };
        let part = self.exported.get(&node.value()).copied().unwrap_or_else(|| self.part_for(backend, 0));
        self.exported.insert(node.value(), part);
        Some(part)
    }

    /// The first open part of `backend` that is not before `earliest`, which may be a new one.
    fn part_for(&mut self, backend: usize, earliest: usize) -> usize {
        let open = &mut self.open[backend];
        let position = open.partition_point(|&part| part < earliest);
        if position == open.len() {
            open.push(self.parts.len());
            self.parts.push(Subgraph {
                runner: Runner::Backend(backend),
                inputs: BTreeSet::new(),
                outputs: BTreeSet::new(),
            });
        }
        open[position]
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
        let devices: Vec<String> = self.backends.iter().map(|backend| backend.device_id()).collect();
        let kinds: Vec<String> = kinds.into_iter().map(describe).collect();
        Error::Unsupported(format!("{} cannot run {}", devices.join(" and "), kinds.join("; ")))
    }
}
