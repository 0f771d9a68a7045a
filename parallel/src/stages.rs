//! Pipeline parallelism: where to cut a graph into stages.
//!
//! Stages are consecutive runs of nodes. Each cut is placed so that a stage's estimated time is in proportion to its
//! device's speed, with a penalty for the activations that would cross it.

use ferrule_runtime::compiler::placement::NodeLoads;
use ferrule_runtime::graph::Graph;

use crate::cut::assign_nodes;
use crate::shares::{Capacity, MAX_MEMORY_USE, Shares};

/// The part of a node's load that comes from its weights. The rest comes from its time.
const MEMORY_FACTOR: f64 = 0.1;

/// The stage of each node. Stages are balanced by time, or by weights if a device would otherwise run out of memory.
pub(crate) fn balanced_stages(graph: &Graph, capacities: &[Capacity]) -> Vec<usize> {
    let loads = NodeLoads::of(graph, capacities.iter().all(|capacity| capacity.is_cpu));
    let speeds: Vec<_> = capacities.iter().map(|capacity| capacity.speed).collect();
    let mut cuts = place_cuts(&loads, MEMORY_FACTOR, &speeds);
    if !fit(&loads, &cuts, capacities) {
        cuts = place_cuts(&loads, 1.0, Shares::of_weights(capacities, loads.memory.iter().sum()).proportions());
    }
    assign_nodes(graph, |node| cuts.partition_point(|&cut| cut <= node.index()))
}

/// The index of the node before which each stage but the last ends, for stages of these relative sizes.
fn place_cuts(loads: &NodeLoads, memory_factor: f64, stage_sizes: &[f64]) -> Vec<usize> {
    let total = |values: &[f64]| values.iter().sum::<f64>().max(1e-30);
    let total_time = total(&loads.time);
    let total_memory = total(&loads.memory);

    // The fraction of the whole load that lies before each node.
    let mut load_before = vec![0.0];
    let mut load = 0.0;
    for (time, memory) in loads.time.iter().zip(&loads.memory) {
        load += (1.0 - memory_factor) * time / total_time + memory_factor * memory / total_memory;
        load_before.push(load);
    }

    let mut cuts = Vec::new();
    let mut target = 0.0;
    for size in &stage_sizes[..stage_sizes.len() - 1] {
        target += size / total(stage_sizes);
        let loss = |&cut: &usize| (load_before[cut] - target).abs() + loads.penalty[cut];
        let candidates = cuts.last().copied().unwrap_or(0)..loads.time.len();
        cuts.push(candidates.rev().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap_or(0));
    }
    cuts
}

/// Whether every stage has the memory for the weights that these cuts give it.
fn fit(loads: &NodeLoads, cuts: &[usize], capacities: &[Capacity]) -> bool {
    capacities.iter().enumerate().all(|(stage, capacity)| {
        let start = if stage == 0 { 0 } else { cuts[stage - 1] };
        let end = cuts.get(stage).copied().unwrap_or(loads.memory.len());
        loads.memory[start..end].iter().sum::<f64>() <= MAX_MEMORY_USE * capacity.bytes
    })
}
