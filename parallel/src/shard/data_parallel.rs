//! Data parallelism and micro-batches: the graph that computes some rows of a batch.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::compiler::cost::is_compute_heavy;
use ferrule_runtime::compiler::placement::depends_on_input;
use ferrule_runtime::graph::{self, Bindings, Builder, Graph, Node, Op, Size};

use super::rewrite::{ShardBuilder, UnitRange};
use super::{Demand, Placement, Sharding};

/// The number of inputs whose first axis is tried as the batch.
const MAX_BATCH_CANDIDATES: usize = 4;

/// A graph's batch, which is the first axis of one of its inputs.
pub(crate) struct Batch {
    pub(crate) size: Size,
    /// How to run some of its rows, or why that cannot be done.
    pub(crate) sharding: Result<BatchSharding, String>,
}

pub(crate) struct BatchSharding {
    /// The symbols for a micro-batch's first row and for its number of rows.
    rows: UnitRange,
    /// The batch axis of each input. An input without one is given in full to every micro-batch.
    pub(crate) input_axes: Vec<Option<usize>>,
    /// The batch axis of each output. An output without one is the same for every micro-batch.
    pub(crate) output_axes: Vec<Option<usize>>,
}

impl BatchSharding {
    /// Adds the rows of a micro-batch to the sizes of the whole call.
    pub(crate) fn bind(&self, sizes: &Bindings, rows: &Range<usize>) -> Result<Bindings> {
        let mut sizes = sizes.clone();
        sizes.observe(&[self.rows.start.clone(), self.rows.len.clone()], &[rows.start, rows.len()])?;
        Ok(sizes)
    }
}

/// Finds the batch, and gives the graph for a micro-batch. If the batch cannot be sharded, the graph is unchanged.
pub(crate) fn shard_batch(graph: &Graph) -> (Batch, Graph) {
    let mut candidates: Vec<_> = graph.inputs().filter_map(|(_, input)| input.shape().first()).collect();
    // If the first input has one row, then so has the batch, and a longer first axis elsewhere is something else.
    let has_one_row = candidates.first().is_some_and(|&size| *size == 1);
    candidates.truncate(if has_one_row { 1 } else { MAX_BATCH_CANDIDATES });
    candidates.dedup();
    candidates.retain(|size| size.known().is_none_or(|rows| rows > 1));

    let mut first_failure = None;
    for size in candidates {
        match shard_along(graph, size) {
            Ok((sharding, sharded)) => return (Batch { size: size.clone(), sharding: Ok(sharding) }, sharded),
            Err(reason) => {
                first_failure.get_or_insert(Batch { size: size.clone(), sharding: Err(reason) });
            }
        }
    }
    let batch = first_failure.unwrap_or(Batch { size: Size::ONE, sharding: Err("it has no batch".into()) });
    (batch, graph.clone())
}

fn shard_along(graph: &Graph, batch_size: &Size) -> Result<(BatchSharding, Graph), String> {
    let outputs: Vec<_> = graph.outputs().map(|(_, node)| output_sharding(node, batch_size)).collect();
    let placements = propagate(graph, &outputs)?;

    let g = Builder::rebuilding(graph);
    let rows = UnitRange { start: g.symbol("first row"), len: g.symbol("rows") };
    build(&g, graph, &placements, &rows, &outputs).map_err(|error| error.to_string())?;
    let input_axes = graph.inputs().map(|(_, input)| Some(placements[input.index()].result_sharding()?.axis)).collect();
    let output_axes = outputs.iter().map(|sharding| Some(sharding.as_ref()?.axis)).collect();
    Ok((BatchSharding { rows, input_axes, output_axes }, g.finish()))
}

/// An output's batch axis is its first if that is a multiple of the batch size, and else any axis of just that size.
fn output_sharding(node: Node<'_>, batch_size: &Size) -> Option<Sharding> {
    (0..node.shape().rank())
        .map(|axis| Sharding::new(axis, batch_size))
        .find(|sharding| sharding.inner(node.shape()).is_some_and(|inner| inner == 1 || sharding.axis == 0))
}

fn build(
    g: &Builder,
    graph: &Graph,
    placements: &[Placement],
    rows: &UnitRange,
    outputs: &[Option<Sharding>],
) -> graph::Result<()> {
    let mut shards = ShardBuilder::of_rows(g, graph, placements, rows.clone());
    for (name, input) in graph.inputs() {
        shards.declare_input(name, input)?;
    }
    shards.build_nodes(graph)?;
    for ((name, node), sharding) in graph.outputs().zip(outputs) {
        g.output(name, shards.get(node, sharding.clone())?)?;
    }
    Ok(())
}

/// The placement of each node, given the sharding of each output.
///
/// Cheap work that needs all rows, such as building a mask, is repeated for each micro-batch. If a compute-heavy node
/// needs all rows, the batch cannot be sharded.
fn propagate(graph: &Graph, outputs: &[Option<Sharding>]) -> Result<Vec<Placement>, String> {
    let is_dynamic = depends_on_input(graph);
    let mut demands = vec![Demand::Nothing; graph.len()];
    let mut placements = vec![Placement::Replicated; graph.len()];
    for ((_, node), sharding) in graph.outputs().zip(outputs) {
        demands[node.index()].add(sharding.clone());
    }
    // For each node that is needed in full, the later node that is the reason. Errors name it.
    let mut causes: Vec<Option<Node<'_>>> = vec![None; graph.len()];
    for node in graph.nodes().rev() {
        if let Demand::Sharded(sharding) = &demands[node.index()] {
            let is_sliced_by_caller = *node.op() == Op::Input && sharding.outer == 1;
            let placement = Placement::Sharded(sharding.clone());
            if is_sliced_by_caller || placement.is_valid_for(node) {
                placements[node.index()] = placement;
            }
        }
        let placement = &placements[node.index()];
        let is_replicated = *placement == Placement::Replicated;
        let reduces_batch = matches!(node.op(), Op::Reduce { axes, .. } if axes.contains(&0));
        let cause = if is_replicated && !reduces_batch { causes[node.index()].unwrap_or(node) } else { node };
        if is_replicated && is_compute_heavy(node) && is_dynamic[node.index()] {
            return Err(rows_interact(cause));
        }
        for (input, sharding) in node.inputs().zip(placement.input_shardings(node).unwrap_or_default()) {
            if sharding.is_none() {
                causes[input.index()].get_or_insert(cause);
            }
            demands[input.index()].add(sharding);
        }
    }
    let saves_work = graph.nodes().any(|node| {
        (*node.op() == Op::Input || is_compute_heavy(node)) && placements[node.index()] != Placement::Replicated
    });
    if saves_work {
        return Ok(placements);
    }
    let cause = graph.inputs().find_map(|(_, input)| causes[input.index()]);
    Err(cause.map_or("no output follows its batch".into(), rows_interact))
}

fn rows_interact(node: Node<'_>) -> String {
    format!("the rows of its batch interact in {}", node.origins()[0])
}
