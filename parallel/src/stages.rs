//! Pipeline parallelism: where to cut a graph into stages.
//!
//! Stages are consecutive runs of nodes. The slowest stage sets the pace, so the cuts are placed together: by dynamic
//! programming over a few candidates near each stage's fair share. What crosses a cut adds to the time on both sides.

use ferrule_runtime::compiler::placement::NodeLoads;
use ferrule_runtime::graph::Graph;

use crate::cut::assign_nodes;
use crate::shares::{Capacity, MAX_MEMORY_USE, Shares};

/// The part of a node's load that comes from its weights. The rest comes from its time.
const MEMORY_FACTOR: f64 = 0.1;

/// The places that are tried for each cut.
const CANDIDATES: usize = 32;
/// The sum of the stages' times to this power stands for their maximum, and still rewards making any of them shorter.
const POWER: i32 = 16;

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

    // For each stage, the places where it may end, each with the least cost so far and the end before that.
    let end = loads.time.len() - 1;
    let mut ends = vec![vec![StageEnd { cut: 0, cost: 0.0, previous: 0 }]];
    let mut target = 0.0;
    for (stage, size) in stage_sizes.iter().enumerate() {
        let share = size / total(stage_sizes);
        target += share;
        let mut cuts = if stage + 1 < stage_sizes.len() { candidates(loads, &load_before, target) } else { Vec::new() };
        cuts.push(end);
        let starts = &ends[stage];
        let best = |cut: usize| {
            let cost = |start: &StageEnd| {
                let load = load_before[cut] - load_before[start.cut] + loads.penalty[start.cut] + loads.penalty[cut];
                start.cost + (load / share).min(1e15).powi(POWER)
            };
            let ways = starts.iter().enumerate().filter(|(_, start)| start.cut <= cut);
            ways.map(|(previous, start)| StageEnd { cut, cost: cost(start), previous })
                .min_by(|a, b| a.cost.total_cmp(&b.cost))
        };
        let own = cuts.into_iter().filter_map(best).collect();
        ends.push(own);
    }
    let mut cuts = vec![0; stage_sizes.len() - 1];
    let mut position = ends[stage_sizes.len()][0].previous;
    for stage in (0..cuts.len()).rev() {
        let StageEnd { cut, previous, .. } = ends[stage + 1][position];
        cuts[stage] = cut;
        position = previous;
    }
    cuts
}

struct StageEnd {
    cut: usize,
    cost: f64,
    /// The position of the stage's start among the ends of the stage before.
    previous: usize,
}

/// The best places for a cut near this much load. Of those with the same load before them, only the cheapest counts.
fn candidates(loads: &NodeLoads, load_before: &[f64], target: f64) -> Vec<usize> {
    let all: Vec<usize> = (0..loads.time.len()).rev().collect();
    let cheapest =
        |alike: &[usize]| alike.iter().copied().min_by(|&a, &b| loads.penalty[a].total_cmp(&loads.penalty[b]));
    let mut cuts: Vec<usize> = all.chunk_by(|&a, &b| load_before[a] == load_before[b]).filter_map(cheapest).collect();
    let loss = |cut: usize| (load_before[cut] - target).abs() + loads.penalty[cut];
    cuts.sort_by(|&a, &b| loss(a).total_cmp(&loss(b)));
    cuts.truncate(CANDIDATES);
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
