//! The graph for one of the ranks that share every product.
//!
//! A product whose result is needed whole is split along its depth if that lets the products before it be split by
//! columns, heads or channels: one sum over the ranks then ends an MLP or an attention. Otherwise it is split by
//! columns itself, and gathered after its epilogue.

use std::collections::HashSet;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Builder, Graph, Node, Op, Size};
use ferrule_runtime::tensor_core::split_range;

use super::rewrite::{Exchange, Rewrite};
use super::{Demand, Mode, Shard, fixed, is_heavy, rules};

/// A product of less depth is no more work than gathering it.
const LEAST_DEPTH: i64 = 8;
/// Shares in multiples of this suit vector kernels.
const GRAIN: usize = 16;
/// How many nodes are searched for the products before one.
const MOST_STEPS: usize = 256;

/// The graph of `rank`, with the inputs and outputs that its exchanges add.
pub(crate) fn by_tensor(graph: &Graph, ranks: usize, rank: usize) -> Result<(Graph, Vec<Exchange>)> {
    let modes = Planner { ranks, is_fixed: fixed(graph), demands: vec![Demand::Nothing; graph.len()] }.modes(graph);
    let run = |units: &Size| {
        let own = split_range(units.known().unwrap_or(0) as usize, ranks, rank);
        [own.start.into(), own.len().into()]
    };
    let g = Builder::rebuilding(graph);
    let mut rewrite = Rewrite::new(&g, graph, &modes, &run)?;
    let outputs = graph.outputs().map(|(_, node)| rewrite.get(node, None)).collect::<Result<Vec<_>, _>>()?;
    for ((name, _), var) in graph.outputs().zip(outputs) {
        g.output(name, var)?;
    }
    let exchanges = std::mem::take(&mut rewrite.exchanges);
    Ok((g.finish(), exchanges))
}

struct Planner {
    ranks: usize,
    is_fixed: Vec<bool>,
    /// Those of the nodes that have their mode. An output asks for nothing: it is gathered at the end.
    demands: Vec<Demand>,
}

impl Planner {
    fn modes(mut self, graph: &Graph) -> Vec<Mode> {
        let mut modes = vec![Mode::Whole; graph.len()];
        for node in graph.nodes().rev() {
            let wanted = match &self.demands[node.index()] {
                _ if self.is_fixed[node.index()] => continue,
                Demand::Share(shard) => Some(Mode::Share(shard.clone())).filter(|mode| mode.needs(node).is_some()),
                _ => None,
            };
            let mode = wanted.or_else(|| self.split(node)).unwrap_or(Mode::Whole);
            let needs = node.inputs().zip(mode.needs(node).unwrap_or_default());
            for (input, need) in needs {
                self.demands[input.index()].add(need);
            }
            modes[node.index()] = mode;
        }
        gather_after_epilogues(graph, &mut modes);
        modes
    }

    /// How to split a node that is needed whole.
    fn split(&self, node: Node<'_>) -> Option<Mode> {
        let runs = |mode: &Mode| mode.needs(node).is_some();
        let shards = |of: Node<'_>, axis: usize| {
            self.units(&of.shape()[axis]).into_iter().map(move |units| Shard::new(axis, units))
        };
        if let Op::Attention { .. } = node.op() {
            return shards(node, node.shape().rank() - 3).map(Mode::Share).find(runs);
        }
        let axis = rules::depth_axis(node)?;
        let first = node.input(0);
        let is_shallow = first.shape()[axis].known().is_some_and(|depth| depth < LEAST_DEPTH);
        if is_shallow && !matches!(node.op(), Op::Conv { .. }) {
            return None;
        }
        let is_paired = |shard: &Shard| runs(&Mode::Term(shard.clone())) && self.reaches_products(first, shard);
        let paired = shards(first, axis).find(is_paired).map(Mode::Term);
        paired.or_else(|| shards(node, axis).map(Mode::Share).find(runs))
    }

    /// The numbers of units that a size can be cut into, those with the most even shares first.
    fn units(&self, size: &Size) -> Vec<usize> {
        let size = size.known().unwrap_or(0) as usize;
        let small = (1..=size.isqrt()).filter(|&divisor| size.is_multiple_of(divisor));
        let mut all: Vec<_> = small.flat_map(|divisor| [divisor, size / divisor]).filter(|&units| units > 1).collect();
        // Shares that differ by less than a sixteenth count as even.
        let longest = |units: usize| 16 * self.ranks * units.div_ceil(self.ranks) / units;
        all.sort_by_key(|&units| (longest(units), !(size / units).is_multiple_of(GRAIN), units));
        all
    }

    /// Whether a share of `start` comes from shares of products, with nothing on the way that needs more.
    fn reaches_products(&self, start: Node<'_>, shard: &Shard) -> bool {
        let mut pending = vec![(start, shard.clone())];
        let mut seen = HashSet::new();
        let mut found = false;
        while let Some((node, shard)) = pending.pop().filter(|_| seen.len() < MOST_STEPS) {
            let mut demand = self.demands[node.index()].clone();
            demand.add(Some(shard.clone()));
            let is_there = self.is_fixed[node.index()] || *node.op() == Op::Input || demand == Demand::Whole;
            if is_there || !seen.insert(node.index()) {
                continue;
            }
            let Some(needs) = rules::share(node, &shard) else { return false };
            found |= is_heavy(node);
            pending.extend(node.inputs().zip(needs).filter_map(|(input, need)| Some((input, need?))));
        }
        found
    }
}

/// Gives a map the share of a value that only it reads.
fn gather_after_epilogues(graph: &Graph, modes: &mut [Mode]) {
    let mut readers = vec![0; graph.len()];
    for input in graph.nodes().flat_map(Node::inputs) {
        readers[input.index()] += 1;
    }
    for map in graph.nodes().filter(|node| matches!(node.op(), Op::Map(_))) {
        let own = map.inputs().filter(|input| readers[input.index()] == 1 && input.shape() == map.shape());
        let follows = |mode: &&Mode| matches!(mode, Mode::Share(_)) && mode.needs(map).is_some();
        if let (Mode::Whole, Some(mode)) = (&modes[map.index()], own.map(|input| &modes[input.index()]).find(follows)) {
            modes[map.index()] = mode.clone();
        }
    }
}
