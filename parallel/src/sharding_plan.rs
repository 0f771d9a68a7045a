//! How a graph and a batch are divided over a mesh. Every rank knows the capacities of all, and derives the same plan.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::ops::Range;

use ferrule_runtime::compiler::cost::{flops, weight_bytes};
use ferrule_runtime::graph::{Bindings, Graph, Node, Size, Value};
use ferrule_runtime::tensor_core::split_range;
use ferrule_runtime::{Error, Result};

use crate::cut::{Subgraph, cut};
use crate::mesh::{Coordinates, Mesh};
use crate::shard::{Batch, BatchSharding, Placement, Sharding, place_tensors, shard_batch};
use crate::shares::{Capacity, Shares};

/// More would hardly shrink the pipeline bubble, the time in which stages idle at the start and the end of a call.
const MAX_MICRO_BATCHES_PER_STAGE: usize = 4;

pub(crate) struct ShardingPlan {
    pub(crate) mesh: Mesh,
    ranks: Vec<Capacity>,
    pub(crate) batching: Batching,
    /// `None` if nothing calls for dividing it.
    batch: Option<Batch>,
    pub(crate) stages: Vec<Stage>,
    flops: Size,
    weight_bytes: f64,
}

/// What decides the number of micro-batches, apart from the model and the mesh.
#[derive(Clone, Copy)]
pub(crate) struct Batching {
    pub(crate) requested: Option<NonZeroUsize>,
    /// See [`Cluster::sends_in_background`](crate::Cluster::sends_in_background).
    pub(crate) sends_in_background: bool,
}

impl Batching {
    /// Whether a second micro-batch would hide the time of the all-reduces.
    pub(crate) fn overlaps(self, mesh: Mesh) -> bool {
        self.sends_in_background && mesh.interleaves()
    }

    /// Whether the mesh or the user counts on a divided batch.
    fn is_expected(self, mesh: Mesh) -> bool {
        mesh.data * mesh.pipeline > 1 || self.requested.is_some()
    }
}

/// How a pipeline stage is connected to the others.
pub(crate) struct Stage {
    pub(crate) inputs: Vec<StageInput>,
    /// For each output, the later stages that read it.
    pub(crate) consumers: Vec<Vec<usize>>,
    /// Those of its inputs that come from the call.
    pub(crate) call_inputs: Vec<Port>,
    /// The call's outputs that it computes, each with its position among the stage's own.
    pub(crate) call_outputs: Vec<(usize, Port)>,
    weight_bytes: f64,
}

/// What is needed only to build the graphs of a stage's ranks.
pub(crate) struct StageGraph {
    pub(crate) graph: Graph,
    pub(crate) placements: Vec<Placement>,
}

pub(crate) enum StageInput {
    /// The call's input at this position, which every rank has.
    Call(usize),
    /// The next tensor that this earlier stage sends.
    Stage(usize),
}

/// An input or an output of the call, as a stage has it.
pub(crate) struct Port {
    pub(crate) position: usize,
    /// How the stage's ranks divide it, unless each has all of it.
    pub(crate) sharding: Option<Sharding>,
}

/// How the batch of one call is divided.
pub(crate) struct MicroBatches {
    /// For each replica that has any rows, the rows of each of its micro-batches.
    pub(crate) by_replica: Vec<Vec<Range<usize>>>,
    pub(crate) batch_size: usize,
    pub(crate) warning: Option<Warning>,
}

/// Tells the user that a batch was not divided as they may expect.
pub(crate) struct Warning {
    pub(crate) kind: WarningKind,
    pub(crate) message: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum WarningKind {
    /// The model does not allow its batch to be divided.
    IndivisibleBatch,
    /// The batch has fewer rows than the mesh has replicas.
    IdleDevices { batch_size: usize, used_devices: usize },
}

impl ShardingPlan {
    /// The plan, and the graph of each stage. `assign_stages` gives the stage of each node, given the stages' capacities.
    pub(crate) fn new(
        graph: &Graph,
        mesh: Mesh,
        ranks: Vec<Capacity>,
        batching: Batching,
        assign_stages: impl Fn(&Graph, &[Capacity]) -> Vec<usize>,
    ) -> (Self, Vec<StageGraph>) {
        let flops = graph.nodes().map(flops).fold(Size::ZERO, |total, count| total + count);
        let weight_bytes = graph.nodes().map(weight_bytes).sum();
        let (batch, micro_batch_graph) = if batching.is_expected(mesh) || batching.overlaps(mesh) {
            let (batch, graph) = shard_batch(graph);
            (Some(batch), Some(graph))
        } else {
            (None, None)
        };
        let graph = micro_batch_graph.as_ref().unwrap_or(graph);

        let stage_of = assign_stages(graph, &Capacity::of_stages(mesh, &ranks));
        let subgraphs = cut(graph, &stage_of, mesh.pipeline);
        let stages = connect_stages(graph, &subgraphs, &stage_of);
        let mut plan = Self { mesh, ranks, batching, batch, stages, flops, weight_bytes };
        let mut graphs = Vec::new();
        for (number, subgraph) in subgraphs.into_iter().enumerate() {
            let shares = plan.tensor_shares(Coordinates { replica: 0, stage: number, shard: 0 });
            let stage = &mut plan.stages[number];
            let is_from_call: Vec<bool> =
                stage.inputs.iter().map(|input| matches!(input, StageInput::Call(_))).collect();
            let placements = place_tensors(&subgraph.graph, &shares, &is_from_call);
            let sharding = |node: Node<'_>| placements[node.index()].result_sharding().cloned();
            for ((_, node), input) in subgraph.graph.inputs().zip(&stage.inputs) {
                if let StageInput::Call(position) = *input {
                    stage.call_inputs.push(Port { position, sharding: sharding(node) });
                }
            }
            let own_outputs: Vec<_> = subgraph.graph.outputs().map(|(_, node)| node).collect();
            for (position, (_, node)) in
                graph.outputs().enumerate().filter(|(_, (_, node))| stage_of[node.index()] == number)
            {
                let own = subgraph.outputs.partition_point(|&value| value < node.value());
                stage.call_outputs.push((own, Port { position, sharding: sharding(own_outputs[own]) }));
            }
            graphs.push(StageGraph { graph: subgraph.graph, placements });
        }
        (plan, graphs)
    }

    /// How the rank `at` and the others of its stage divide their matmuls.
    pub(crate) fn tensor_shares(&self, at: Coordinates) -> Shares {
        Shares::of_weights(Capacity::of_tensor_group(self.mesh, &self.ranks, at), self.stages[at.stage].weight_bytes)
    }

    /// How the stages' graphs take a micro-batch, or `None` if they take only the whole batch.
    pub(crate) fn batch_sharding(&self) -> Option<&BatchSharding> {
        self.batch.as_ref()?.sharding.as_ref().ok()
    }

    /// The sizes for the micro-batch of these `rows`, given those of the call.
    pub(crate) fn micro_batch_sizes(&self, call: &Bindings, rows: &Range<usize>) -> Result<Bindings> {
        match self.batch_sharding() {
            Some(sharding) => sharding.bind(call, rows),
            None => Ok(call.clone()),
        }
    }

    /// Divides the batch of a call among the replicas, and each replica's rows into micro-batches.
    ///
    /// Every micro-batch reads all weights again. So unless a number is requested, each is made large enough to do
    /// `min_intensity` FLOPs for each byte of weights.
    pub(crate) fn micro_batches(&self, sizes: &Bindings, min_intensity: f64) -> Result<MicroBatches> {
        let Mesh { data, pipeline, tensor } = self.mesh;
        let batch_size = self.batch.as_ref().map_or(Ok(1), |batch| sizes.size(&batch.size))?;
        if batch_size > 1
            && let Some(Batch { sharding: Err(reason), .. }) = &self.batch
        {
            return self.undivided(batch_size, reason);
        }
        let replicas = data.min(batch_size).max(1);
        let count = match self.batching.requested {
            Some(count) => count.get(),
            None => {
                let flops = sizes.value(&self.flops).map_or(f64::MAX, |flops| flops as f64) / replicas as f64;
                let worthwhile = (flops / (min_intensity * self.weight_bytes)) as usize;
                worthwhile.min(self.useful_micro_batches())
            }
        };
        let rows = Shares::of_replicas(self.mesh, &self.ranks, replicas).ranges(batch_size, 1);
        let by_replica = rows.into_iter().map(|rows| split_rows(rows, count)).collect();
        let mut warning = None;
        if replicas < data {
            let used_devices = replicas * pipeline * tensor;
            warning = Some(Warning {
                kind: WarningKind::IdleDevices { batch_size, used_devices },
                message: format!("a batch of {batch_size} uses {used_devices} of the {} devices", self.mesh.devices()),
            });
        }
        Ok(MicroBatches { by_replica, batch_size, warning })
    }

    /// The number beyond which more micro-batches gain nothing.
    fn useful_micro_batches(&self) -> usize {
        if self.mesh.pipeline > 1 {
            return MAX_MICRO_BATCHES_PER_STAGE * self.mesh.pipeline;
        }
        // A KV cache would have to move, since a decoder's later steps are too small to divide.
        let has_cache = self.stages[0].call_inputs.iter().any(|port| port.sharding.is_some());
        if self.batching.overlaps(self.mesh) && !has_cache { 2 } else { 1 }
    }

    /// One micro-batch for a batch that cannot be divided, or an error if the user asked to divide it.
    fn undivided(&self, batch_size: usize, reason: &str) -> Result<MicroBatches> {
        let is_data_parallel = self.mesh.data > 1;
        // A graph without FLOPs, such as the glue between two data-dependent sizes, would gain nothing from a split.
        let has_flops = self.flops != 0;
        if has_flops && (is_data_parallel || self.batching.requested.is_some_and(|count| count.get() > 1)) {
            return Err(Error::Unsupported(format!("the model cannot be split by rows: {reason}")));
        }
        let mut warning = None;
        if is_data_parallel || (has_flops && self.batching.is_expected(self.mesh)) {
            let message = format!("the batch stays whole: {reason}");
            warning = Some(Warning { kind: WarningKind::IndivisibleBatch, message });
        }
        Ok(MicroBatches { by_replica: vec![split_rows(0..batch_size, 1)], batch_size, warning })
    }
}

impl Stage {
    /// Whether it has nothing to do, as in a pipeline with more stages than the graph has nodes.
    pub(crate) fn is_empty(&self) -> bool {
        self.consumers.is_empty()
    }
}

/// Where the inputs of each stage come from, and where its outputs go.
fn connect_stages(graph: &Graph, subgraphs: &[Subgraph], stage_of: &[usize]) -> Vec<Stage> {
    let input_positions: HashMap<Value, usize> = graph.inputs().map(|(_, input)| input.value()).zip(0..).collect();
    let source = |value: &Value| match input_positions.get(value) {
        Some(&position) => StageInput::Call(position),
        None => StageInput::Stage(stage_of[value.index()]),
    };
    let consumers = |value: &Value| {
        // Every rank has the graph's inputs, so they are never sent.
        if input_positions.contains_key(value) {
            return Vec::new();
        }
        (0..subgraphs.len()).filter(|&stage| subgraphs[stage].inputs.binary_search(value).is_ok()).collect()
    };
    subgraphs
        .iter()
        .map(|subgraph| Stage {
            inputs: subgraph.inputs.iter().map(source).collect(),
            consumers: subgraph.outputs.iter().map(consumers).collect(),
            call_inputs: Vec::new(),
            call_outputs: Vec::new(),
            weight_bytes: subgraph.graph.nodes().map(weight_bytes).sum(),
        })
        .collect()
}

/// Splits `rows` evenly into `count` ranges, or fewer if there are too few rows. There is always at least one.
fn split_rows(rows: Range<usize>, count: usize) -> Vec<Range<usize>> {
    let count = count.min(rows.len()).max(1);
    (0..count)
        .map(|index| split_range(rows.len(), count, index))
        .map(|range| rows.start + range.start..rows.start + range.end)
        .collect()
}
