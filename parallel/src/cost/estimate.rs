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
use crate::shares::{Capacity, Shares};
use crate::stages::balanced_stages;

/// The cost of one micro-batch for one rank.
#[derive(Clone, Default)]
struct RankCost {
    seconds: f64,
    /// What all ranks of its stage send together.
    sent_bytes: f64,
    weight_bytes: f64,
    scratch_bytes: f64,
}

/// The cost of a call for one replica of the model.
#[derive(Clone)]
struct ReplicaCost {
    seconds: f64,
    sent_bytes_per_row: f64,
    /// For each of its ranks.
    memory_bytes: Vec<u64>,
}

struct Estimator<'a> {
    plan: &'a ShardingPlan,
    stages: &'a [Graph],
    cluster: &'a Cluster,
    call: &'a Bindings,
    /// If so, the first replica and the first rank of each stage have the most work, and stand for the others.
    are_alike: bool,
    /// Whether several ranks work at the same time.
    is_concurrent: bool,
}

pub(super) fn estimate(
    graph: &Graph,
    call: &Bindings,
    mesh: Mesh,
    cluster: &Cluster,
    requested_micro_batches: Option<NonZeroUsize>,
) -> Result<CostEstimate> {
    let are_alike = cluster.devices.iter().all(|device| device.name == cluster.alone.name);
    let capacity = |device: &DeviceSpeed| Capacity {
        speed: if are_alike { 1.0 } else { device.gflops },
        bytes: device.memory_bytes(),
    };
    let (plan, stages) =
        ShardingPlan::new(graph, mesh, cluster.devices.iter().map(capacity).collect(), balanced_stages);
    let is_cpu = cluster.devices.iter().all(|device| device.host_gbps.is_none());
    let batches = plan.micro_batches(call, requested_micro_batches, min_arithmetic_intensity(is_cpu))?;
    let pieces: usize = batches.by_replica.iter().map(Vec::len).sum();
    let is_concurrent = pieces * mesh.tensor > 1;
    let estimator = Estimator { plan: &plan, stages: &stages, cluster, call, are_alike, is_concurrent };

    let mut replicas: Vec<ReplicaCost> = Vec::new();
    let mut traffic_bytes = 0.0;
    for (replica, micro_batches) in batches.by_replica.iter().enumerate() {
        let cost = match replicas.first() {
            Some(first) if are_alike => first.clone(),
            _ => estimator.replica(replica, micro_batches)?,
        };
        traffic_bytes += rows(micro_batches) * cost.sent_bytes_per_row;
        replicas.push(cost);
    }
    let mut seconds = replicas.iter().map(|cost| cost.seconds).fold(0.0, f64::max);
    if pieces > 1 {
        let output_bytes = graph.outputs().map(|(_, output)| bytes(output, call)).sum::<Result<f64>>()?;
        seconds += cluster.link(0, mesh.devices() - 1).seconds(output_bytes);
    }
    // An idle replica holds its weights too.
    replicas.resize(mesh.data, replicas[0].clone());
    let memory_bytes: Vec<u64> = replicas.into_iter().flat_map(|cost| cost.memory_bytes).collect();
    Ok(CostEstimate {
        mesh,
        micro_batches: batches.by_replica[0].len(),
        latency: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        traffic_bytes: traffic_bytes.round() as u64,
        fits: memory_bytes.iter().zip(&cluster.devices).all(|(&needed, device)| needed as f64 <= device.memory_bytes()),
        memory_bytes,
    })
}

/// An empty batch counts as one row, since it takes a pass too.
fn rows(micro_batches: &[Range<usize>]) -> f64 {
    micro_batches.iter().map(Range::len).sum::<usize>().max(1) as f64
}

impl Estimator<'_> {
    fn replica(&self, replica: usize, micro_batches: &[Range<usize>]) -> Result<ReplicaCost> {
        let sizes = self.plan.micro_batch_sizes(self.call, &micro_batches[0])?;
        let mut stage_seconds = Vec::new();
        let mut sent_bytes = 0.0;
        let mut memory_bytes = Vec::new();
        for stage in 0..self.stages.len() {
            let mut ranks: Vec<RankCost> = Vec::new();
            for shard in 0..self.plan.mesh.tensor {
                ranks.push(match ranks.first() {
                    Some(first) if self.are_alike => first.clone(),
                    _ => self.rank(Coordinates { replica, stage, shard }, &sizes)?,
                });
            }
            stage_seconds.push(ranks.iter().map(|cost| cost.seconds).fold(0.0, f64::max));
            sent_bytes += ranks[0].sent_bytes;
            memory_bytes.extend(ranks.iter().map(|cost| (cost.weight_bytes + cost.scratch_bytes) as u64));
        }
        // The costs are those of the first micro-batch, and later ones may be a row shorter. So count in units of the first.
        let first_rows = rows(&micro_batches[..1]);
        let passes = rows(micro_batches) / first_rows;
        // The first micro-batch passes through all stages. After it, the slowest stage sets the pace.
        let all_stages: f64 = stage_seconds.iter().sum();
        let slowest_stage = stage_seconds.into_iter().fold(0.0, f64::max);
        let seconds = all_stages + (passes - 1.0) * slowest_stage;
        Ok(ReplicaCost { seconds, sent_bytes_per_row: sent_bytes / first_rows, memory_bytes })
    }

    fn rank(&self, at: Coordinates, sizes: &Bindings) -> Result<RankCost> {
        let Self { plan, cluster, .. } = self;
        let mesh = plan.mesh;
        let graph = &self.stages[at.stage];
        let first_rank = mesh.rank(Coordinates { shard: 0, ..at });
        let link = cluster.link(first_rank, first_rank + mesh.tensor - 1);
        let mut cost = RankCost::of(graph, &plan.tensor_shares(at), at.shard, sizes, self.device(at), link)?;
        for ((_, output), consumers) in graph.outputs().zip(&plan.stages[at.stage].consumers) {
            for &stage in consumers {
                let link = cluster.link(mesh.rank(at), mesh.rank(Coordinates { stage, ..at }));
                let output_bytes = bytes(output, sizes)?;
                cost.seconds += link.seconds(output_bytes);
                cost.sent_bytes += mesh.tensor as f64 * output_bytes;
            }
        }
        Ok(cost)
    }

    /// The speed of the rank `at`, or of the slowest that it stands for.
    fn device(&self, at: Coordinates) -> &DeviceSpeed {
        let mesh = self.plan.mesh;
        let own = &self.cluster.devices[mesh.rank(at)];
        // Devices that share a processor slow each other down only while they work at the same time.
        if !self.is_concurrent && own.name == self.cluster.alone.name {
            return &self.cluster.alone;
        }
        let ranks = mesh.all_coordinates().zip(&self.cluster.devices);
        let others = ranks.filter(|(other, _)| self.are_alike && other.stage == at.stage).map(|(_, device)| device);
        others.min_by(|a, b| a.gflops.total_cmp(&b.gflops)).unwrap_or(own)
    }
}

fn bytes(node: Node<'_>, sizes: &Bindings) -> Result<f64> {
    Ok(sizes.shape(node.shape())?.iter().fold(node.dtype().bytes() as f64, |bytes, &size| bytes * size as f64))
}

impl RankCost {
    fn of(
        stage: &Graph,
        shares: &Shares,
        shard: usize,
        sizes: &Bindings,
        device: &DeviceSpeed,
        link: Link,
    ) -> Result<Self> {
        let mut cost = Self::default();
        for step in RankProgram::new(stage, shares, shard)?.steps {
            match step.op {
                RankOp::Compute { subgraph, .. } => cost.add_subgraph(&subgraph, sizes, device)?,
                RankOp::Collective { op, result_bytes } => {
                    let result_bytes = sizes.size(&result_bytes)? as f64;
                    let ranks = shares.workers() as f64;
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
