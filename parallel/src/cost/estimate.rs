//! The cost of one mesh, from the costs of its ranks.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::time::Duration;

use ferrule_runtime::graph::{Bindings, Graph};
use ferrule_runtime::{Precision, Result};

use super::rank::{RankCost, RankEstimator};
use super::{Cluster, CostEstimate, DeviceSpeed, min_arithmetic_intensity};
use crate::links::RankLinks;
use crate::mesh::{Coordinates, Mesh};
use crate::rank_graph::rank_graph;
use crate::shard::WeightShards;
use crate::sharding_plan::{Batching, ShardingPlan, StageGraph};
use crate::shares::{Capacity, are_equally_fast};
use crate::stages::balanced_stages;

/// The cost of a call for one replica of the model.
#[derive(Clone)]
struct ReplicaCost {
    seconds: f64,
    sent_bytes_per_row: f64,
    /// Of the outputs that go to the caller.
    output_bytes_per_row: f64,
    /// For each of its ranks.
    memory_bytes: Vec<u64>,
}

struct Estimator<'a> {
    plan: &'a ShardingPlan,
    stages: &'a [StageGraph],
    cluster: &'a Cluster,
    call: &'a Bindings,
    precision: Precision,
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
    precision: Precision,
) -> Result<CostEstimate> {
    let have_one_speed = are_equally_fast(cluster.devices.iter().map(|device| &device.name));
    let are_alike =
        have_one_speed && cluster.devices.iter().all(|device| device.memory_gib == cluster.alone.memory_gib);
    let capacity = |device: &DeviceSpeed| Capacity {
        speed: if have_one_speed { 1.0 } else { device.gflops },
        bytes: device.memory_bytes(),
        is_cpu: device.is_cpu(),
    };
    let batching = Batching { requested: requested_micro_batches, sends_in_background: cluster.sends_in_background };
    let (plan, stages) =
        ShardingPlan::new(graph, mesh, cluster.devices.iter().map(capacity).collect(), batching, balanced_stages);
    let is_cpu = cluster.devices.iter().all(DeviceSpeed::is_cpu);
    let batches = plan.micro_batches(call, min_arithmetic_intensity(is_cpu))?;
    let pieces: usize = batches.by_replica.iter().map(Vec::len).sum();
    let is_concurrent = pieces * mesh.tensor > 1;
    let estimator = Estimator { plan: &plan, stages: &stages, cluster, call, precision, are_alike, is_concurrent };

    let mut replicas: Vec<ReplicaCost> = Vec::new();
    let mut traffic_bytes = 0.0;
    let mut output_bytes = 0.0;
    for (replica, micro_batches) in batches.by_replica.iter().enumerate() {
        let cost = match replicas.first() {
            Some(first) if are_alike => first.clone(),
            _ => estimator.replica(replica, micro_batches)?,
        };
        traffic_bytes += rows(micro_batches) * cost.sent_bytes_per_row;
        output_bytes += rows(micro_batches) * cost.output_bytes_per_row;
        replicas.push(cost);
    }
    let slowest = replicas.iter().map(|cost| cost.seconds).fold(0.0, f64::max);
    let mut seconds = slowest * cluster.devices[0].waiting_factor(replicas.len());
    // Micro-batches of a plain tensor split end on the caller's own rank.
    if pieces > 1 && mesh.data * mesh.pipeline > 1 {
        seconds += cluster.link(0, mesh.devices() - 1).seconds(output_bytes);
    }
    // An idle replica holds its weights too.
    replicas.resize(mesh.data, replicas[0].clone());
    let memory_bytes: Vec<u64> = replicas.into_iter().flat_map(|cost| cost.memory_bytes).collect();
    Ok(CostEstimate {
        mesh,
        micro_batches: batches.by_replica[0].len(),
        idle_replicas: mesh.data - batches.by_replica.len(),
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

/// The time of ranks that meet after each phase, where all wait for the slowest.
fn in_step(ranks: &[RankCost]) -> f64 {
    let phases = ranks.iter().map(|rank| rank.phases.len()).max().unwrap_or(0);
    let slowest = |phase: usize| ranks.iter().filter_map(|rank| rank.phases.get(phase).copied()).fold(0.0, f64::max);
    (0..phases).map(slowest).sum()
}

impl Estimator<'_> {
    fn replica(&self, replica: usize, micro_batches: &[Range<usize>]) -> Result<ReplicaCost> {
        let mesh = self.plan.mesh;
        let sizes = self.plan.micro_batch_sizes(self.call, &micro_batches[0])?;
        let device = self.device(Coordinates { replica, stage: 0, shard: 0 });
        let mut stage_seconds = Vec::new();
        let mut sent_bytes = 0.0;
        let mut output_bytes = 0.0;
        let mut memory_bytes = Vec::new();
        for stage in 0..mesh.pipeline {
            let mut ranks: Vec<RankCost> = Vec::new();
            for shard in 0..mesh.tensor {
                ranks.push(match ranks.first() {
                    Some(first) if self.are_alike => first.clone(),
                    _ => self.rank(Coordinates { replica, stage, shard }, &sizes)?,
                });
            }
            let mut seconds = in_step(&ranks) * device.waiting_factor(mesh.tensor);
            if micro_batches.len() > 1 && self.plan.batching.overlaps(mesh) {
                let on_link = ranks[0].link_seconds;
                seconds = on_link.max(seconds - on_link);
            }
            stage_seconds.push(seconds);
            sent_bytes += ranks.iter().map(|cost| cost.sent_bytes).sum::<f64>();
            output_bytes += ranks[0].output_bytes;
            let caches = |cost: &RankCost| cost.cache_bytes * micro_batches.len() as f64;
            memory_bytes
                .extend(ranks.iter().map(|cost| (cost.weight_bytes + cost.scratch_bytes + caches(cost)) as u64));
        }
        // The costs are those of the first micro-batch, and later ones may be a row shorter. So count in units of the first.
        let first_rows = rows(&micro_batches[..1]);
        let passes = rows(micro_batches) / first_rows;
        // The first micro-batch passes through all stages. After it, the slowest stage sets the pace.
        let all_stages: f64 = stage_seconds.iter().sum();
        let pace = stage_seconds.into_iter().fold(0.0, f64::max) * device.waiting_factor(mesh.pipeline);
        Ok(ReplicaCost {
            seconds: all_stages + (passes - 1.0) * pace,
            sent_bytes_per_row: sent_bytes / first_rows,
            output_bytes_per_row: output_bytes / first_rows,
            memory_bytes,
        })
    }

    fn rank(&self, at: Coordinates, sizes: &Bindings) -> Result<RankCost> {
        if self.plan.stages[at.stage].is_empty() {
            return Ok(RankCost::default());
        }
        let graph = rank_graph(self.plan, &self.stages[at.stage], at, &RankLinks::default(), WeightShards::Unread)?;
        let Self { cluster, precision, .. } = *self;
        RankEstimator { cluster, rank: self.plan.mesh.rank(at), device: self.device(at), sizes, precision }.cost(&graph)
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
