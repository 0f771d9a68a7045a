//! The cost of one mesh: it builds the subgraphs and collectives that would run, and times each kernel by a roofline
//! model.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::time::Duration;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Bindings, Graph, Node, Op, Window};
use ferrule_runtime::schedule::{Kernel, MemoryPlan, Schedule};

use super::{Cluster, CostEstimate, DeviceSpeed, Link, min_arithmetic_intensity};
use crate::mesh::{Coordinates, Mesh};
use crate::rank_program::{RankOp, RankProgram};
use crate::shard::CollectiveOp;
use crate::sharding_plan::ShardingPlan;
use crate::stages::{Capacity, balanced_stages};

/// The cost of one micro-batch for the first rank of a stage, which has the largest shards.
#[derive(Default)]
struct StageCost {
    seconds: f64,
    /// What all ranks of the stage send together.
    sent_bytes: f64,
    weight_bytes: f64,
    scratch_bytes: f64,
}

pub(super) fn estimate(
    graph: &Graph,
    call: &Bindings,
    mesh: Mesh,
    cluster: &Cluster,
    requested_micro_batches: Option<NonZeroUsize>,
) -> Result<CostEstimate> {
    let are_alike = cluster.devices.iter().all(|device| device.name == cluster.alone.name);
    let capacities = Capacity::of_stages(mesh, |rank| Capacity {
        speed: if are_alike { 1.0 } else { cluster.devices[rank].gflops },
        bytes: cluster.devices[rank].memory_bytes(),
    });
    let (plan, stage_graphs) = ShardingPlan::new(graph, mesh, |graph| balanced_stages(graph, &capacities));
    let is_cpu = cluster.devices.iter().all(|device| device.host_gbps.is_none());
    let batches = plan.micro_batches(call, requested_micro_batches, min_arithmetic_intensity(is_cpu))?;
    let replicas = batches.by_replica.len();
    let micro_batches = &batches.by_replica[0];
    let sizes = plan.micro_batch_sizes(call, &micro_batches[0])?;
    let is_concurrent = replicas * micro_batches.len() * mesh.tensor > 1;

    let mut costs = Vec::new();
    for (stage, stage_graph) in stage_graphs.iter().enumerate() {
        let first_rank = mesh.rank(Coordinates { replica: 0, stage, shard: 0 });
        let device = match slowest_device(cluster, mesh, stage, replicas) {
            Some(device) if is_concurrent || device.name != cluster.alone.name => device,
            // Devices that share a processor slow each other down only while they work at the same time.
            _ => &cluster.alone,
        };
        let link = cluster.link(first_rank, first_rank + mesh.tensor - 1);
        let mut cost = StageCost::of(stage_graph, mesh.tensor, &sizes, device, link)?;
        for ((_, output), consumers) in stage_graph.outputs().zip(&plan.stages[stage].consumers) {
            for &consumer in consumers {
                let link = cluster.link(first_rank, mesh.rank(Coordinates { replica: 0, stage: consumer, shard: 0 }));
                let output_bytes = bytes(output, &sizes)?;
                cost.seconds += link.seconds(output_bytes);
                cost.sent_bytes += mesh.tensor as f64 * output_bytes;
            }
        }
        costs.push(cost);
    }

    // The costs are those of the first micro-batch, and later ones may be a row shorter. So count in units of the
    // first.
    let in_micro_batches = |rows: usize| (rows as f64 / micro_batches[0].len().max(1) as f64).max(1.0);
    let passes = in_micro_batches(micro_batches.iter().map(Range::len).sum());
    // The first micro-batch passes through all stages. After it, the slowest stage sets the pace.
    let all_stages: f64 = costs.iter().map(|cost| cost.seconds).sum();
    let slowest_stage = costs.iter().map(|cost| cost.seconds).fold(0.0, f64::max);
    let mut seconds = all_stages + (passes - 1.0) * slowest_stage;
    if replicas * micro_batches.len() > 1 {
        let output_bytes = graph.outputs().map(|(_, output)| bytes(output, call)).sum::<Result<f64>>()?;
        seconds += cluster.link(0, mesh.devices() - 1).seconds(output_bytes);
    }
    let sent_bytes: f64 = costs.iter().map(|cost| cost.sent_bytes).sum();
    let memory_bytes: Vec<_> = mesh
        .all_coordinates()
        .map(|at| (costs[at.stage].weight_bytes + costs[at.stage].scratch_bytes) as u64)
        .collect();
    Ok(CostEstimate {
        mesh,
        micro_batches: micro_batches.len(),
        latency: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        traffic_bytes: (in_micro_batches(batches.batch_size) * sent_bytes) as u64,
        fits: memory_bytes.iter().zip(&cluster.devices).all(|(&needed, device)| needed as f64 <= device.memory_bytes()),
        memory_bytes,
    })
}

/// The slowest of the devices that run `stage` in the first `replicas` replicas.
fn slowest_device(cluster: &Cluster, mesh: Mesh, stage: usize, replicas: usize) -> Option<&DeviceSpeed> {
    (0..replicas)
        .flat_map(|replica| (0..mesh.tensor).map(move |shard| Coordinates { replica, stage, shard }))
        .map(|at| &cluster.devices[mesh.rank(at)])
        .min_by(|a, b| a.gflops.total_cmp(&b.gflops))
}

fn bytes(node: Node<'_>, sizes: &Bindings) -> Result<f64> {
    Ok(sizes.shape(node.shape())?.iter().fold(node.dtype().bytes() as f64, |bytes, &size| bytes * size as f64))
}

impl StageCost {
    fn of(stage: &Graph, ranks: usize, sizes: &Bindings, device: &DeviceSpeed, link: Link) -> Result<Self> {
        let mut cost = Self::default();
        for step in RankProgram::new(stage, ranks, 0)?.steps {
            match step.op {
                RankOp::Compute { subgraph, .. } => cost.add_subgraph(&subgraph, sizes, device)?,
                RankOp::Collective { op, result_bytes } => {
                    let result_bytes = sizes.size(&result_bytes)? as f64;
                    let ranks = ranks as f64;
                    // An all-reduce is a reduce-scatter and then an all-gather.
                    let phases = if matches!(op, CollectiveOp::AllReduce) { 2.0 } else { 1.0 };
                    let sent_bytes = result_bytes * (ranks - 1.0) * phases;
                    cost.seconds += link.seconds(sent_bytes / ranks) + device.host_copy_seconds(2.0 * result_bytes);
                    cost.sent_bytes += sent_bytes;
                }
            }
        }
        let io_bytes =
            stage.inputs().chain(stage.outputs()).map(|(_, node)| bytes(node, sizes)).sum::<Result<f64>>()?;
        cost.seconds += device.host_copy_seconds(io_bytes);
        cost.scratch_bytes += io_bytes;
        Ok(cost)
    }

    fn add_subgraph(&mut self, subgraph: &Graph, sizes: &Bindings, device: &DeviceSpeed) -> Result<()> {
        let schedule = Schedule::new(subgraph, true, |_| true)?;
        self.seconds += (device.call_us + device.kernel_us * schedule.steps().len() as f64) * 1e-6;
        for kernel in schedule.kernels.iter().flat_map(Kernel::parts) {
            let (flops, bytes) = kernel.cost(sizes)?;
            // Arithmetic and memory traffic overlap, though not fully.
            self.seconds += 1e-9 * (flops as f64 / gflops(kernel, device)).hypot(bytes as f64 / device.gbps);
        }
        self.weight_bytes += resident_weight_bytes(&schedule, sizes)?;
        let arena_bytes = MemoryPlan::new(&schedule, sizes, 64)?.arena_bytes() as f64;
        if device.host_gbps.is_none() {
            // On a CPU, the subgraphs share their scratch memory.
            self.scratch_bytes = self.scratch_bytes.max(arena_bytes);
        } else {
            // On a GPU each has its own, whose addresses are recorded in its commands.
            self.scratch_bytes += arena_bytes;
        }
        Ok(())
    }
}

/// A shard of a weight is a view of the full weight, of which the device keeps only the elements that it reads.
fn resident_weight_bytes(schedule: &Schedule, sizes: &Bindings) -> Result<f64> {
    let operands: HashSet<_> = schedule.kernels.iter().flat_map(Kernel::touches).collect();
    let mut elements_read: HashMap<usize, f64> = HashMap::new();
    for operand in operands {
        let layout = operand.bind(sizes)?;
        let elements: f64 = layout.axes().filter(|(_, stride)| *stride != 0).map(|(size, _)| size as f64).product();
        *elements_read.entry(operand.buffer).or_default() += elements;
    }
    let mut bytes = 0.0;
    for (index, elements) in elements_read {
        let buffer = &schedule.buffers[index];
        if buffer.is_weight() {
            bytes += elements.min(sizes.size(&buffer.len)? as f64) * buffer.dtype.bytes() as f64;
        }
    }
    Ok(bytes)
}

/// The rate at which `device` runs this kind of kernel.
fn gflops(kernel: &Kernel, device: &DeviceSpeed) -> f64 {
    let is_dense_3 = |window: &Window| window.size == 3 && window.stride == 1 && window.dilation == 1;
    let special = match &kernel.op {
        Some(Op::Conv { windows, groups: 1 }) if windows.iter().all(is_dense_3) => device.conv_gflops,
        Some(Op::Attention { .. }) => device.attention_gflops,
        _ => None,
    };
    special.unwrap_or(device.gflops)
}
