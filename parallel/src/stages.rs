//! Where to cut a graph into the stages of a pipeline.

use std::collections::HashSet;

use ferrule_runtime::graph::{Graph, Node, Op, Size};

use crate::cut::{floating, placed};
use crate::mesh::Mesh;

/// The arithmetic that a device does in the time of reading a byte, and of handing one to another device.
const FLOPS_A_BYTE: f64 = 8.0;
const FLOPS_A_CROSSING_BYTE: f64 = 100.0;
/// How much a node's share of the weights counts beside its share of the time.
const MEMORY_SHARE: f64 = 0.1;

/// What a stage's device can take.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    /// In any unit.
    pub(crate) speed: f64,
    pub(crate) bytes: f64,
}

impl Capacity {
    /// That of each stage: the least among its ranks, which hold a share of its weights each.
    pub(crate) fn of_stages(mesh: Mesh, of_rank: impl Fn(usize) -> Self) -> Vec<Self> {
        let mut stages = vec![Self { speed: f64::MAX, bytes: f64::MAX }; mesh.pipeline];
        for (place, own) in (0..mesh.devices()).filter_map(|rank| Some((mesh.place(rank)?, of_rank(rank)))) {
            let Self { speed, bytes } = stages[place.stage];
            stages[place.stage] =
                Self { speed: speed.min(own.speed), bytes: bytes.min(own.bytes * mesh.tensor as f64) };
        }
        stages
    }
}

/// The arithmetic of a product, a convolution or an attention.
pub(crate) fn flops(node: Node<'_>) -> Size {
    let shape = node.shape();
    let last = |input: usize| node.input(input).shape().last().cloned().unwrap_or(Size::ONE);
    let products = match node.op() {
        Op::MatMul | Op::QuantizedMatMul { .. } => Size::product(shape) * last(0),
        Op::Conv { .. } => Size::product(shape) * Size::product(&node.input(1).shape()[1..]),
        Op::Attention { .. } => {
            let keys = &node.input(1).shape()[shape.rank() - 2];
            Size::product(&shape[..shape.rank() - 1]) * keys * (last(1) + last(2))
        }
        _ => Size::ZERO,
    };
    products * 2
}

pub(crate) fn weight_bytes(node: Node<'_>) -> f64 {
    if let Op::Constant(tensor) = node.op() { tensor.bytes().len() as f64 } else { 0.0 }
}

fn typical_bytes(node: Node<'_>) -> f64 {
    node.shape().iter().map(|size| size.estimate() as f64).product::<f64>() * node.dtype().bytes() as f64
}

/// The stage of each node: runs of nodes whose time suits each device's speed, cut where little crosses. Where a
/// device then lacks the memory, the weights are what is balanced.
pub(crate) fn balanced(graph: &Graph, devices: &[Capacity]) -> Vec<usize> {
    let loads = Loads::of(graph);
    let by_time = loads.ends(MEMORY_SHARE, &devices.iter().map(|device| device.speed).collect::<Vec<_>>());
    let held = |stage: usize| -> f64 {
        let start = stage.checked_sub(1).map_or(0, |before| by_time[before]);
        loads.memory[start..by_time.get(stage).copied().unwrap_or(graph.len())].iter().sum()
    };
    let fits = devices.iter().enumerate().all(|(stage, device)| held(stage) <= 0.8 * device.bytes);
    let ends =
        if fits { by_time } else { loads.ends(1.0, &devices.iter().map(|device| device.bytes).collect::<Vec<_>>()) };
    placed(graph, |node| ends.partition_point(|&end| end <= node.index()))
}

/// By node, at typical sizes.
struct Loads {
    time: Vec<f64>,
    /// The weights that it is the first to read.
    memory: Vec<f64>,
    /// The cost, in bytes that cross, of a cut just before it.
    crossing: Vec<f64>,
}

impl Loads {
    fn of(graph: &Graph) -> Self {
        let floats = floating(graph);
        let zeros = || vec![0.0; graph.len() + 1];
        let mut loads = Self { time: zeros(), memory: zeros(), crossing: zeros() };
        let mut seen = HashSet::new();
        let mut last_read: Vec<_> = (0..graph.len()).collect();
        for node in graph.nodes().filter(|node| !floats[node.index()] && *node.op() != Op::Input) {
            let mut pending: Vec<_> = node.inputs().collect();
            while let Some(input) = pending.pop() {
                last_read[input.index()] = node.index();
                if floats[input.index()] && seen.insert(input.index()) {
                    loads.memory[node.index()] += weight_bytes(input);
                    pending.extend(input.inputs());
                }
            }
            // A map is mostly fused into the kernel before it.
            let passes = if matches!(node.op(), Op::Map(_)) { 0.25 } else { 1.0 };
            loads.time[node.index()] = flops(node).estimate() as f64 + passes * FLOPS_A_BYTE * typical_bytes(node);
        }
        // What a view is made of is read wherever the view is.
        for node in graph.nodes().rev().filter(|node| floats[node.index()]) {
            let own = last_read[node.index()];
            let is_read = seen.contains(&node.index());
            for input in node.inputs().filter(|_| is_read) {
                last_read[input.index()] = own.max(last_read[input.index()]);
            }
        }
        for node in graph.nodes().filter(|node| !floats[node.index()] && *node.op() != Op::Input) {
            loads.crossing[node.index() + 1] += typical_bytes(node);
            loads.crossing[last_read[node.index()] + 1] -= typical_bytes(node);
        }
        for cut in 1..loads.crossing.len() {
            loads.crossing[cut] = (loads.crossing[cut - 1] + loads.crossing[cut]).max(0.0);
        }
        // A cut before a map parts an epilogue from its product, which costs another pass over the value.
        let mut is_before_map = false;
        for node in graph.nodes().rev() {
            is_before_map = if floats[node.index()] { is_before_map } else { matches!(node.op(), Op::Map(_)) };
            loads.crossing[node.index()] *= if is_before_map { 2.0 } else { 1.0 };
        }
        loads
    }

    /// The position at which each stage but the last ends, for stages of these relative sizes.
    fn ends(&self, memory_share: f64, sizes: &[f64]) -> Vec<usize> {
        let [time, memory, size] = [&self.time[..], &self.memory, sizes].map(|all| all.iter().sum::<f64>().max(1e-30));
        let mut before = vec![0.0];
        for (own_time, own_memory) in self.time.iter().zip(&self.memory) {
            let share = (1.0 - memory_share) * own_time / time + memory_share * own_memory / memory;
            before.push(before[before.len() - 1] + share);
        }
        // Stages were asked for, so no crossing is so dear that a device stays idle.
        let price = (FLOPS_A_CROSSING_BYTE / time).min(0.1 / self.crossing.iter().copied().fold(1.0, f64::max));
        let mut ends = Vec::new();
        let mut target = 0.0;
        for own in &sizes[..sizes.len() - 1] {
            target += own / size;
            let loss = |&end: &usize| (before[end] - target).abs() + price * self.crossing[end];
            let later = (ends.last().copied().unwrap_or(0)..self.time.len()).rev();
            ends.push(later.min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap_or(0));
        }
        ends
    }
}
