//! The graph for some rows of a batch, which data splits and micro-batches run.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Bindings, Builder, Graph, Node, Op, Size};

use super::rewrite::Rewrite;
use super::{Demand, Mode, Shard, is_heavy};
use crate::cut::varying;

/// A graph's batch: the first axis of an input.
pub(crate) struct Batch {
    pub(crate) size: Size,
    /// How to run some of its rows, or why that cannot be done.
    pub(crate) rows: Result<Rows, String>,
}

pub(crate) struct Rows {
    /// The symbols of the first row and of the number of rows.
    run: [Size; 2],
    /// For each input and output, its axis of rows. Without one it is whole.
    pub(crate) inputs: Vec<Option<usize>>,
    pub(crate) outputs: Vec<Option<usize>>,
}

impl Rows {
    /// The whole graph's sizes, with those of a run of rows.
    pub(crate) fn bind(&self, sizes: &Bindings, rows: &Range<usize>) -> Result<Bindings> {
        let mut sizes = sizes.clone();
        sizes.observe(&self.run, &[rows.start, rows.len()])?;
        Ok(sizes)
    }
}

/// The batch, and the graph for some of its rows or else the graph as it is.
pub(crate) fn by_rows(graph: &Graph) -> (Batch, Graph) {
    let mut sizes: Vec<_> = graph.inputs().filter_map(|(_, input)| input.shape().first()).collect();
    // Where the first input has one row, a longer first axis elsewhere is something else.
    sizes.truncate(if sizes.first().is_some_and(|&size| *size == 1) { 1 } else { 4 });
    sizes.dedup();
    let mut refusal = None;
    for &size in sizes.iter().filter(|size| size.known().is_none_or(|rows| rows > 1)) {
        match rewritten(graph, size) {
            Ok((rows, own)) => return (Batch { size: size.clone(), rows: Ok(rows) }, own),
            Err(reason) => drop(refusal.get_or_insert(Batch { size: size.clone(), rows: Err(reason) })),
        }
    }
    (refusal.unwrap_or(Batch { size: Size::ONE, rows: Err("it has no batch".into()) }), graph.clone())
}

fn rewritten(graph: &Graph, batch: &Size) -> Result<(Rows, Graph), String> {
    let along_rows = |node: Node<'_>| {
        let shards = || (0..node.shape().rank()).map(|axis| Shard::new(axis, batch));
        shards().find(|shard| shard.inner(node.shape()).is_some_and(|inner| inner == 1 || shard.axis == 0))
    };
    let wanted: Vec<_> = graph.outputs().map(|(_, node)| along_rows(node)).collect();
    let modes = modes(graph, &wanted)?;

    let g = Builder::rebuilding(graph);
    let run = [g.symbol("first row"), g.symbol("rows")];
    let build = || {
        let any_units = |_: &Size| run.clone();
        let mut rewrite = Rewrite::new(&g, graph, &modes, &any_units)?;
        graph
            .outputs()
            .zip(&wanted)
            .try_for_each(|((name, node), shard)| g.output(name, rewrite.get(node, shard.clone())?))
    };
    build().map_err(|error| error.to_string())?;
    let axis = |(_, input): (&str, Node<'_>)| match &modes[input.index()] {
        Mode::Share(shard) => Some(shard.axis),
        _ => None,
    };
    let outputs = wanted.iter().map(|shard| Some(shard.as_ref()?.axis)).collect();
    Ok((Rows { run, inputs: graph.inputs().map(axis).collect(), outputs }, g.finish()))
}

/// Light work on all rows, such as a mask's, is repeated for each run of rows. Heavy work on all rows is refused.
fn modes(graph: &Graph, wanted: &[Option<Shard>]) -> Result<Vec<Mode>, String> {
    let varies = varying(graph);
    let mut demands = vec![Demand::Nothing; graph.len()];
    let mut modes = vec![Mode::Whole; graph.len()];
    for ((_, node), shard) in graph.outputs().zip(wanted) {
        demands[node.index()].add(shard.clone());
    }
    // For each node, the reader because of which it is needed whole.
    let mut culprits: Vec<Option<Node<'_>>> = vec![None; graph.len()];
    let refusal = |culprit: Node<'_>| format!("the rows of its batch interact in {}", culprit.origins()[0]);
    for node in graph.nodes().rev() {
        if let Demand::Share(shard) = &demands[node.index()] {
            let is_cut_by_the_caller = *node.op() == Op::Input && shard.outer == 1;
            let mode = Mode::Share(shard.clone());
            modes[node.index()] = if is_cut_by_the_caller || mode.needs(node).is_some() { mode } else { Mode::Whole };
        }
        let is_whole = modes[node.index()] == Mode::Whole;
        let folds_rows = matches!(node.op(), Op::Reduce { axes, .. } if axes.contains(&0));
        let culprit = culprits[node.index()].filter(|_| is_whole && !folds_rows).unwrap_or(node);
        if is_whole && is_heavy(node) && varies[node.index()] {
            return Err(refusal(culprit));
        }
        for (input, need) in node.inputs().zip(modes[node.index()].needs(node).unwrap_or_default()) {
            culprits[input.index()] = culprits[input.index()].or(need.is_none().then_some(culprit));
            demands[input.index()].add(need);
        }
    }
    let is_split = |node: Node<'_>| (*node.op() == Op::Input || is_heavy(node)) && modes[node.index()] != Mode::Whole;
    if graph.nodes().any(is_split) {
        return Ok(modes);
    }
    let culprit = graph.inputs().find_map(|(_, input)| culprits[input.index()]);
    Err(culprit.map_or("no output follows its batch".into(), refusal))
}
