//! Offloading: the host takes the weights that its accelerators have no room for.
//!
//! It takes first those of which a call reads least: tables that are looked up, and then experts. If the rest is still too
//! much, the accelerators take the last layers, since inputs come from the host, and a decoder's logits should stay on a GPU.

use std::ops::Range;

use ferrule_graph::{Graph, Node, Op};

use super::{NodeLoads, depends_on_input};
use crate::cost::is_compute_heavy;

/// A smaller part of all weights is not worth a way through the host.
const MIN_TABLE_PART: f64 = 0.01;

/// Where the nodes of a graph run. Accelerators are numbered as they were given, and the host comes after them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Offload {
    /// The device of each node.
    pub devices: Vec<usize>,
    /// The bytes of weights on each device.
    pub weight_bytes: Vec<f64>,
    /// Whether the host has any experts.
    pub moves_experts: bool,
}

/// Places a graph on accelerators that have room for so many bytes of weights each, and on the host.
pub fn offload(graph: &Graph, capacities: &[f64]) -> Offload {
    let host = capacities.len();
    let loads = NodeLoads::of(graph, false);
    let total: f64 = loads.memory.iter().sum();
    let mut devices = vec![0; graph.len()];

    // The weights that are still without a device.
    let mut memory = loads.memory.clone();
    let mut excess = total - capacities.iter().sum::<f64>();
    let mut moves_experts = false;
    let tables = tables(graph, &loads.memory, MIN_TABLE_PART * total).into_iter().map(|run| (run, false));
    for (run, is_experts) in tables.chain(expert_layers(graph).into_iter().map(|run| (run, true))) {
        if excess > 0.0 {
            excess -= memory[run.clone()].iter().sum::<f64>();
            memory[run.clone()].fill(0.0);
            devices[run].fill(host);
            moves_experts |= is_experts;
        }
    }

    let mut end = graph.len();
    for (device, &capacity) in capacities.iter().enumerate() {
        let start = first_that_fits(&memory[..end], &loads.penalty, capacity, total);
        for own in devices[start..end].iter_mut().filter(|own| **own != host) {
            *own = device;
        }
        end = start;
    }
    devices[..end].fill(host);
    place_views(graph, &mut devices);

    let mut weight_bytes = vec![0.0; host + 1];
    for (&device, bytes) in devices.iter().zip(&loads.memory) {
        weight_bytes[device] += bytes;
    }
    Offload { devices, weight_bytes, moves_experts }
}

/// The first node of a run that reaches to the end of `memory`, and fills most of a `capacity`.
fn first_that_fits(memory: &[f64], penalty: &[f64], capacity: f64, total: f64) -> usize {
    let mut room = capacity;
    let mut best = memory.len();
    let mut least_loss = room / total + penalty[best];
    for start in (0..memory.len()).rev() {
        room -= memory[start];
        if room < 0.0 {
            return best;
        }
        let loss = room / total + penalty[start];
        if loss < least_loss {
            best = start;
            least_loss = loss;
        }
    }
    0
}

/// The look-ups in large tables that nothing else reads.
fn tables(graph: &Graph, memory: &[f64], min_bytes: f64) -> Vec<Range<usize>> {
    let mut readers = vec![0; graph.len()];
    for input in graph.nodes().flat_map(Node::inputs) {
        readers[input.index()] += 1;
    }
    let is_table = |node: &Node<'_>| {
        matches!(node.op(), Op::Gather { .. })
            && memory[node.index()] >= min_bytes
            && readers[node.input(0).index()] == 1
    };
    graph.nodes().filter(is_table).map(|node| node.index()..node.index() + 1).collect()
}

/// The runs of nodes from the first to the last matmul of each layer of experts.
fn expert_layers(graph: &Graph) -> Vec<Range<usize>> {
    let mut layers: Vec<Range<usize>> = Vec::new();
    let mut follows_experts = false;
    for node in graph.nodes().filter(|&node| is_compute_heavy(node)) {
        let is_experts = matches!(node.op(), Op::QuantizedMatMul { experts: Some(_), .. });
        match layers.last_mut() {
            Some(layer) if is_experts && follows_experts => layer.end = node.index() + 1,
            _ if is_experts => layers.push(node.index()..node.index() + 1),
            _ => {}
        }
        follows_experts = is_experts;
    }
    layers
}

/// Puts each view beside its first reader, so that no broadcast crosses between devices. So too what depends on no input.
fn place_views(graph: &Graph, devices: &mut [usize]) {
    let depends = depends_on_input(graph);
    for reader in graph.nodes().rev() {
        for input in reader.inputs().filter(|input| matches!(input.op(), Op::View(_)) || !depends[input.index()]) {
            devices[input.index()] = devices[reader.index()];
        }
    }
}
