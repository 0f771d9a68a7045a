//! Tensor parallelism: the placements for ranks that share every matmul, convolution and attention.
//!
//! A *column-parallel* matmul is sharded along N, and so is its result. A *row-parallel* one is sharded along K, and an
//! all-reduce adds its partial sums. The names are those of Megatron-LM (NVIDIA/Megatron-LM,
//! `megatron/core/tensor_parallel/layers.py`), where the model's author picks the layers. Here the graph decides.
//!
//! A matmul whose result is needed in full is row-parallel if that lets the matmuls before it be sharded by columns,
//! heads or channels. One all-reduce then ends an MLP or an attention block. Any other is column-parallel, and its
//! result is all-gathered after its epilogue. Each rank has a part of every expert, and of every row of a large embedding table.
//! An input that is only needed in shards arrives so, and a sharded output stays so. That shards a KV cache by head.

use std::collections::HashSet;

use ferrule_runtime::compiler::cost::{is_compute_heavy, weight_bytes};
use ferrule_runtime::graph::{Graph, Node, Op};

use super::{Demand, Placement, Sharding, rules, weights_and_views};
use crate::shares::Shares;

/// A matmul with a smaller K is no more work than gathering its result.
const MIN_K: i64 = 8;
/// Shards whose size is a multiple of this suit SIMD kernels.
const SHARD_ALIGNMENT: usize = 16;
/// A table with less than this part of one rank's weights is not worth an all-gather.
const MIN_TABLE_PART: f64 = 0.05;
/// How many nodes before a matmul are searched for others to pair it with.
const MAX_SEARCHED_NODES: usize = 256;

/// The placement of each node. `may_be_sharded` says for each input whether a rank can be given just its shard.
pub(crate) fn place_tensors(graph: &Graph, shares: &Shares, may_be_sharded: &[bool]) -> Vec<Placement> {
    if shares.workers() == 1 {
        return vec![Placement::Replicated; graph.len()];
    }
    let mut planner = PlacementPlanner {
        shares,
        min_table_bytes: MIN_TABLE_PART * graph.nodes().map(weight_bytes).sum::<f64>() / shares.workers() as f64,
        is_weight: weights_and_views(graph),
        demands: vec![Demand::Nothing; graph.len()],
    };
    let mut placements = planner.place_all(graph);
    for ((_, input), &may_be_sharded) in graph.inputs().zip(may_be_sharded) {
        if may_be_sharded && let Demand::Sharded(sharding) = &planner.demands[input.index()] {
            placements[input.index()] = Placement::Sharded(sharding.clone());
        }
    }
    placements
}

struct PlacementPlanner<'a> {
    shares: &'a Shares,
    min_table_bytes: f64,
    is_weight: Vec<bool>,
    /// What the nodes placed so far need of each node. The graph's outputs add nothing.
    demands: Vec<Demand>,
}

impl PlacementPlanner<'_> {
    fn place_all(&mut self, graph: &Graph) -> Vec<Placement> {
        let mut placements = vec![Placement::Replicated; graph.len()];
        for node in graph.nodes().rev() {
            if self.is_weight[node.index()] {
                continue;
            }
            let placement = self.place(node);
            for (input, sharding) in node.inputs().zip(placement.input_shardings(node).unwrap_or_default()) {
                self.demands[input.index()].add(sharding);
            }
            placements[node.index()] = placement;
        }
        gather_after_epilogues(graph, &mut placements);
        placements
    }

    fn place(&self, node: Node<'_>) -> Placement {
        if let Demand::Sharded(sharding) = &self.demands[node.index()] {
            let demanded = Placement::Sharded(sharding.clone());
            if demanded.is_valid_for(node) {
                return demanded;
            }
        }
        self.parallelize(node).unwrap_or(Placement::Replicated)
    }

    /// How to divide the work of a node whose result is needed in full, if that is worthwhile.
    fn parallelize(&self, node: Node<'_>) -> Option<Placement> {
        if let Op::Attention { .. } = node.op() {
            let head_axis = node.shape().rank() - 3;
            return self.sharded_along(node, head_axis);
        }
        if let Op::Gather { axis } = *node.op() {
            let table = node.input(0);
            let bytes = table.ty().elements()? as f64 * table.dtype().bytes() as f64;
            let is_large = self.is_weight[table.index()] && bytes >= self.min_table_bytes;
            let row_axis = axis + node.input(1).shape().rank();
            return if is_large && row_axis < node.shape().rank() { self.sharded_along(node, row_axis) } else { None };
        }
        let axis = rules::k_axis(node)?;
        let activations = node.input(0);
        let has_small_k = activations.shape()[axis].known().is_some_and(|k| k < MIN_K);
        if has_small_k && !matches!(node.op(), Op::Conv { .. }) {
            return None;
        }
        for sharding in self.shardings(activations, axis) {
            let row_parallel = Placement::Partial(sharding.clone());
            if row_parallel.is_valid_for(node) && self.comes_from_sharded_matmuls(activations, sharding) {
                return Some(row_parallel);
            }
        }
        self.sharded_along(node, axis)
    }

    /// The best valid placement that shards the result of `node` along `axis`.
    fn sharded_along(&self, node: Node<'_>, axis: usize) -> Option<Placement> {
        self.shardings(node, axis).into_iter().map(Placement::Sharded).find(|placement| placement.is_valid_for(node))
    }

    /// The ways to shard a value along an axis, those with the most even shards first.
    fn shardings(&self, node: Node<'_>, axis: usize) -> Vec<Sharding> {
        let size = node.shape()[axis].known().unwrap_or(0) as usize;
        let mut unit_counts: Vec<_> = (1..=size.isqrt())
            .filter(|&divisor| size.is_multiple_of(divisor))
            .flat_map(|divisor| [divisor, size / divisor])
            .filter(|&units| units > 1)
            .collect();
        unit_counts.sort_by_cached_key(|&units| {
            // Differences of less than a sixteenth count as even.
            let imbalance = (16.0 * self.shares.imbalance(units)) as usize;
            let is_unaligned = !(size / units).is_multiple_of(SHARD_ALIGNMENT);
            (imbalance, is_unaligned, units)
        });
        unit_counts.into_iter().map(|units| Sharding::new(axis, units)).collect()
    }

    /// Whether a shard of `start` can be computed from shards of compute-heavy nodes, with no collective on the way.
    fn comes_from_sharded_matmuls(&self, start: Node<'_>, sharding: Sharding) -> bool {
        let mut pending = vec![(start, sharding)];
        let mut seen = HashSet::new();
        let mut found = false;
        while seen.len() < MAX_SEARCHED_NODES
            && let Some((node, sharding)) = pending.pop()
        {
            let mut demand = self.demands[node.index()].clone();
            demand.add(Some(sharding.clone()));
            let exists_in_full = self.is_weight[node.index()] || *node.op() == Op::Input || demand == Demand::Full;
            if exists_in_full || !seen.insert(node.index()) {
                continue;
            }
            let Some(input_shardings) = rules::sharded(node, &sharding) else { return false };
            found |= is_compute_heavy(node);
            for (input, sharding) in node.inputs().zip(input_shardings) {
                if let Some(sharding) = sharding {
                    pending.push((input, sharding));
                }
            }
        }
        found
    }
}

/// Shards a replicated map like an input that only it reads, so that an epilogue runs before the all-gather.
fn gather_after_epilogues(graph: &Graph, placements: &mut [Placement]) {
    let mut consumers = vec![0; graph.len()];
    for input in graph.nodes().flat_map(Node::inputs) {
        consumers[input.index()] += 1;
    }
    for map in graph.nodes().filter(|node| matches!(node.op(), Op::Map(_))) {
        if placements[map.index()] != Placement::Replicated {
            continue;
        }
        let inherited = map
            .inputs()
            .filter(|input| consumers[input.index()] == 1 && input.shape() == map.shape())
            .map(|input| &placements[input.index()])
            .find(|placement| matches!(placement, Placement::Sharded(_)) && placement.is_valid_for(map));
        if let Some(placement) = inherited {
            placements[map.index()] = placement.clone();
        }
    }
}
