//! Pipeline parallelism: where to cut a graph into stages.
//!
//! Stages are consecutive runs of nodes. Each cut is placed so that a stage's estimated time is in proportion to its
//! device's speed, with a penalty for the activations that would cross it.

use std::collections::HashSet;

use ferrule_runtime::compiler::cost::flops;
use ferrule_runtime::graph::{Graph, Node, Op};

use crate::cut::{assign_computed_nodes, rematerialized};
use crate::shares::{Capacity, MAX_MEMORY_USE};

/// The FLOPs that a device does in the time that it takes to read a byte.
const FLOPS_PER_BYTE_READ: f64 = 8.0;
/// The FLOPs that a device does in the time that it takes to send a byte to another.
const FLOPS_PER_BYTE_SENT: f64 = 100.0;
/// The part of a node's load that comes from its weights. The rest comes from its time.
const MEMORY_FACTOR: f64 = 0.1;

pub(crate) fn weight_bytes(node: Node<'_>) -> f64 {
    if let Op::Constant(tensor) = node.op() { tensor.bytes().len() as f64 } else { 0.0 }
}

fn estimated_bytes(node: Node<'_>) -> f64 {
    node.shape().iter().map(|size| size.estimate() as f64).product::<f64>() * node.dtype().bytes() as f64
}

/// The stage of each node. Stages are balanced by time, or by weights if a device would otherwise run out of memory.
pub(crate) fn balanced_stages(graph: &Graph, capacities: &[Capacity]) -> Vec<usize> {
    let loads = NodeLoads::of(graph);
    let speeds: Vec<_> = capacities.iter().map(|capacity| capacity.speed).collect();
    let mut cuts = loads.cuts(MEMORY_FACTOR, &speeds);
    if !loads.fit(&cuts, capacities) {
        let memories: Vec<_> = capacities.iter().map(|capacity| capacity.bytes).collect();
        cuts = loads.cuts(1.0, &memories);
    }
    assign_computed_nodes(graph, |node| cuts.partition_point(|&cut| cut <= node.index()))
}

/// Figures for each node, with estimates for symbolic sizes. Each list has one more entry, for a cut after the last
/// node.
struct NodeLoads {
    /// Its time, in FLOPs.
    time: Vec<f64>,
    /// The bytes of the weights that it is the first to read.
    memory: Vec<f64>,
    /// The cost of a cut just before it, in bytes sent.
    cut_cost: Vec<f64>,
}

impl NodeLoads {
    fn of(graph: &Graph) -> Self {
        let is_rematerialized = rematerialized(graph);
        let computed: Vec<_> =
            graph.nodes().filter(|node| !is_rematerialized[node.index()] && *node.op() != Op::Input).collect();
        let mut time = vec![0.0; graph.len() + 1];
        let mut memory = vec![0.0; graph.len() + 1];
        let mut seen = HashSet::new();
        let mut last_use: Vec<_> = (0..graph.len()).collect();
        for &node in &computed {
            let mut pending: Vec<_> = node.inputs().collect();
            while let Some(input) = pending.pop() {
                last_use[input.index()] = node.index();
                if is_rematerialized[input.index()] && seen.insert(input.index()) {
                    memory[node.index()] += weight_bytes(input);
                    pending.extend(input.inputs());
                }
            }
            // An elementwise map is usually fused into the kernel before it.
            let passes = if matches!(node.op(), Op::Map(_)) { 0.25 } else { 1.0 };
            time[node.index()] = flops(node).estimate() as f64 + passes * FLOPS_PER_BYTE_READ * estimated_bytes(node);
        }
        // The source of a view is live for as long as the view is.
        for node in graph.nodes().rev().filter(|node| seen.contains(&node.index())) {
            for input in node.inputs() {
                last_use[input.index()] = last_use[input.index()].max(last_use[node.index()]);
            }
        }

        // The bytes that are live at each cut, as a prefix sum of their changes.
        let mut cut_cost = vec![0.0; graph.len() + 1];
        for &node in &computed {
            cut_cost[node.index() + 1] += estimated_bytes(node);
            cut_cost[last_use[node.index()] + 1] -= estimated_bytes(node);
        }
        for cut in 1..cut_cost.len() {
            cut_cost[cut] = (cut_cost[cut - 1] + cut_cost[cut]).max(0.0);
        }
        // A cut before a map separates an epilogue from its matmul, which costs another pass over the value.
        let mut is_before_map = false;
        for node in graph.nodes().rev() {
            if !is_rematerialized[node.index()] {
                is_before_map = matches!(node.op(), Op::Map(_));
            }
            if is_before_map {
                cut_cost[node.index()] *= 2.0;
            }
        }
        Self { time, memory, cut_cost }
    }

    /// The index of the node before which each stage but the last ends, for stages of these relative sizes.
    fn cuts(&self, memory_factor: f64, stage_sizes: &[f64]) -> Vec<usize> {
        let total = |values: &[f64]| values.iter().sum::<f64>().max(1e-30);
        let total_time = total(&self.time);
        let total_memory = total(&self.memory);
        let total_size = total(stage_sizes);

        // The fraction of the whole load that lies before each node.
        let mut load_before = vec![0.0];
        let mut load = 0.0;
        for (time, memory) in self.time.iter().zip(&self.memory) {
            load += (1.0 - memory_factor) * time / total_time + memory_factor * memory / total_memory;
            load_before.push(load);
        }
        // The user asked for a pipeline, so the penalty is capped: no cut may cost so much that a device is left idle.
        let max_cut_cost = self.cut_cost.iter().copied().fold(1.0, f64::max);
        let penalty_per_byte = (FLOPS_PER_BYTE_SENT / total_time).min(0.1 / max_cut_cost);

        let mut cuts = Vec::new();
        let mut target = 0.0;
        for size in &stage_sizes[..stage_sizes.len() - 1] {
            target += size / total_size;
            let loss = |&cut: &usize| (load_before[cut] - target).abs() + penalty_per_byte * self.cut_cost[cut];
            let candidates = cuts.last().copied().unwrap_or(0)..self.time.len();
            cuts.push(candidates.rev().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap_or(0));
        }
        cuts
    }

    /// Whether every stage has the memory for the weights that these cuts give it.
    fn fit(&self, cuts: &[usize], capacities: &[Capacity]) -> bool {
        capacities.iter().enumerate().all(|(stage, capacity)| {
            let start = if stage == 0 { 0 } else { cuts[stage - 1] };
            let end = cuts.get(stage).copied().unwrap_or(self.memory.len());
            self.memory[start..end].iter().sum::<f64>() <= MAX_MEMORY_USE * capacity.bytes
        })
    }
}
