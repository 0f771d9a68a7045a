//! The time and memory of each node, and the price of a cut before it.

use ferrule_graph::{Graph, Node, Op, View};

use super::rematerialized;
use crate::cost::{flops, weight_bytes};

/// The FLOPs that a device does in the time that it takes to read a byte.
const FLOPS_PER_BYTE_READ: f64 = 8.0;
/// The FLOPs that a CPU, and a GPU, does in the time that it takes to send a byte to another device.
const CPU_FLOPS_PER_BYTE_SENT: f64 = 100.0;
const GPU_FLOPS_PER_BYTE_SENT: f64 = 5000.0;
/// The most of a graph's load by which a cut is moved so that less crosses it.
const MAX_PENALTY: f64 = 0.1;
/// The most look-ups, views and maps between a KV cache and the attention that reads it.
const MAX_CACHE_STEPS: u8 = 8;

/// Figures for each node, with estimates for symbolic sizes. Each list has one more entry, for a cut after the last node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeLoads {
    /// Its time, in FLOPs.
    pub time: Vec<f64>,
    /// The bytes of the weights that it is the first to read.
    pub memory: Vec<f64>,
    /// What a cut just before it costs, as a part of the whole graph's load. It is more than 1 if a KV cache would cross.
    pub penalty: Vec<f64>,
}

impl NodeLoads {
    /// The figures of a graph, for devices that are all CPUs or not.
    pub fn of(graph: &Graph, are_cpus: bool) -> Self {
        let is_rematerialized = rematerialized(graph);
        let computed: Vec<_> =
            graph.nodes().filter(|node| !is_rematerialized[node.index()] && *node.op() != Op::Input).collect();
        let mut time = vec![0.0; graph.len() + 1];
        let mut memory = vec![0.0; graph.len() + 1];
        let mut is_read = vec![false; graph.len()];
        let mut last_use: Vec<_> = (0..graph.len()).collect();
        for &node in &computed {
            let mut pending: Vec<_> = node.inputs().collect();
            while let Some(input) = pending.pop() {
                last_use[input.index()] = node.index();
                if is_rematerialized[input.index()] && !std::mem::replace(&mut is_read[input.index()], true) {
                    memory[node.index()] += weight_bytes(input);
                    pending.extend(input.inputs());
                }
            }
            // An elementwise map is usually fused into the kernel before it.
            let passes = if matches!(node.op(), Op::Map(_)) { 0.25 } else { 1.0 };
            time[node.index()] = flops(node).estimate() as f64 + passes * FLOPS_PER_BYTE_READ * estimated_bytes(node);
        }
        // The source of a view is live for as long as the view is.
        for node in graph.nodes().rev().filter(|node| is_read[node.index()]) {
            for input in node.inputs() {
                last_use[input.index()] = last_use[input.index()].max(last_use[node.index()]);
            }
        }

        let live = |amount: &dyn Fn(Node<'_>) -> f64| {
            let mut changes = vec![0.0; graph.len() + 1];
            for &node in &computed {
                changes[node.index() + 1] += amount(node);
                changes[last_use[node.index()] + 1] -= amount(node);
            }
            prefix_sums(changes)
        };
        let mut crossing = live(&estimated_bytes);
        // A cut before a map separates an epilogue from its matmul, which costs another pass over the value.
        let mut is_before_map = false;
        for node in graph.nodes().rev() {
            if !is_rematerialized[node.index()] {
                is_before_map = matches!(node.op(), Op::Map(_));
            }
            if is_before_map {
                crossing[node.index()] *= 2.0;
            }
        }
        let most_crossing = crossing.iter().copied().fold(1.0, f64::max);
        let flops_per_byte = if are_cpus { CPU_FLOPS_PER_BYTE_SENT } else { GPU_FLOPS_PER_BYTE_SENT };
        let penalty_per_byte = (flops_per_byte / time.iter().sum::<f64>()).min(MAX_PENALTY / most_crossing);
        let is_cache = caches(graph);
        let crossing_caches = live(&|node| f64::from(is_cache[node.index()]));
        let penalty = crossing.iter().zip(crossing_caches).map(|(bytes, caches)| penalty_per_byte * bytes + caches);
        Self { time, memory, penalty: penalty.collect() }
    }
}

fn estimated_bytes(node: Node<'_>) -> f64 {
    node.shape().iter().map(|size| size.estimate() as f64).product::<f64>() * node.dtype().bytes() as f64
}

fn prefix_sums(mut values: Vec<f64>) -> Vec<f64> {
    for position in 1..values.len() {
        values[position] = (values[position - 1] + values[position]).max(0.0);
    }
    values
}

/// For each node, whether it is an output that updates an input, as a KV cache is, or that cache on its way to attention.
fn caches(graph: &Graph) -> Vec<bool> {
    // How many further steps may follow.
    let mut steps_left = vec![0; graph.len()];
    for (_, mut node) in graph.outputs() {
        while *node.op() == Op::View(View::Reshape) {
            node = node.input(0);
        }
        if matches!(node.op(), Op::Concat { .. } | Op::Scatter { .. }) && is_view_of_input(node.input(0)) {
            steps_left[node.index()] = MAX_CACHE_STEPS;
        }
    }
    for node in graph.nodes().filter(|node| matches!(node.op(), Op::Map(_) | Op::View(_) | Op::Gather { .. })) {
        let most = node.inputs().map(|input| steps_left[input.index()]).max().unwrap_or(0);
        steps_left[node.index()] = most.saturating_sub(1);
    }
    steps_left.into_iter().map(|steps| steps > 0).collect()
}

fn is_view_of_input(mut node: Node<'_>) -> bool {
    while matches!(node.op(), Op::View(_)) {
        node = node.input(0);
    }
    *node.op() == Op::Input
}
