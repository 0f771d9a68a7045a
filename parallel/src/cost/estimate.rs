//! The cost model: the very pieces and exchanges that a mesh would run, with each kernel on a roofline.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::time::Duration;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Bindings, Graph, Node, Op, Window};
use ferrule_runtime::schedule::{Kernel, MemoryPlan, Schedule};

use super::{Cluster, CostEstimate, DeviceSpeed, Link, intensity};
use crate::mesh::{Mesh, Place};
use crate::rank_program::{Routine, Work};
use crate::shard::Exchange;
use crate::sharding_plan::Division;
use crate::stages::{Capacity, balanced};

/// What the first rank of a stage, which has the largest share, spends on one micro-batch.
#[derive(Default)]
struct Cost {
    seconds: f64,
    /// What all ranks of the stage send.
    sent: f64,
    weights: f64,
    scratch: f64,
}

pub(super) fn estimate(
    graph: &Graph,
    call: &Bindings,
    mesh: Mesh,
    cluster: &Cluster,
    wanted: Option<NonZeroUsize>,
) -> Result<CostEstimate> {
    let memory = |rank: usize| cluster.devices[rank].memory_gib * f64::from(1 << 30);
    let are_alike = cluster.devices.iter().all(|device| device.name == cluster.alone.name);
    let speed = |rank: usize| if are_alike { 1.0 } else { cluster.devices[rank].gflops };
    let capacities = Capacity::of_stages(mesh, |rank| Capacity { speed: speed(rank), bytes: memory(rank) });
    let (division, graphs) = Division::new(graph, mesh, |graph| balanced(graph, &capacities));
    let is_cpu = cluster.devices.iter().all(|device| device.host_gbps.is_none());
    let portions = division.portions(call, wanted, intensity(is_cpu))?;
    let copies = portions.copies.len();
    let micro_batches = &portions.copies[0];
    let sizes = division.sizes(call, &micro_batches[0])?;
    // Unless their work overlaps, devices that share a processor do not slow each other.
    let is_alone = copies * micro_batches.len() * mesh.tensor == 1;

    let mut costs = Vec::new();
    for (stage, own) in graphs.iter().enumerate() {
        let rank = |copy: usize, shard: usize| mesh.rank(Place { copy, stage, shard });
        let ranks = (0..copies).flat_map(|copy| (0..mesh.tensor).map(move |shard| rank(copy, shard)));
        let slowest = ranks.map(|rank| &cluster.devices[rank]).min_by(|a, b| a.gflops.total_cmp(&b.gflops));
        let device = slowest.filter(|device| !is_alone || device.name != cluster.alone.name).unwrap_or(&cluster.alone);
        let mut cost = Cost::of(own, mesh.tensor, &sizes, device, cluster.link(rank(0, 0), rank(0, mesh.tensor - 1)))?;
        for ((_, output), readers) in own.outputs().zip(&division.stages[stage].readers) {
            for &reader in readers {
                let link = cluster.link(rank(0, 0), mesh.rank(Place { copy: 0, stage: reader, shard: 0 }));
                cost.seconds += link.seconds(1.0, bytes(output, &sizes)?);
                cost.sent += mesh.tensor as f64 * bytes(output, &sizes)?;
            }
        }
        costs.push(cost);
    }
    // Later micro-batches may be a row shorter than the first.
    let in_firsts = |rows: usize| (rows as f64 / micro_batches[0].len().max(1) as f64).max(1.0);
    let turns = in_firsts(micro_batches.iter().map(|rows| rows.len()).sum());
    let times = || costs.iter().map(|cost| cost.seconds);
    let mut seconds = times().sum::<f64>() + (turns - 1.0) * times().fold(0.0, f64::max);
    if copies * micro_batches.len() > 1 {
        let outputs = graph.outputs().map(|(_, output)| bytes(output, call)).sum::<Result<f64>>()?;
        seconds += cluster.link(0, mesh.devices() - 1).seconds(1.0, outputs);
    }
    let held = |place: Place| (costs[place.stage].weights + costs[place.stage].scratch) as u64;
    let memory_bytes: Vec<_> = (0..).map_while(|rank| mesh.place(rank)).map(held).collect();
    Ok(CostEstimate {
        mesh,
        micro_batches: micro_batches.len(),
        latency: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        traffic_bytes: (in_firsts(portions.rows) * costs.iter().map(|cost| cost.sent).sum::<f64>()) as u64,
        fits: memory_bytes.iter().enumerate().all(|(rank, &held)| held as f64 <= memory(rank)),
        memory_bytes,
    })
}

fn bytes(node: Node<'_>, sizes: &Bindings) -> Result<f64> {
    Ok(sizes.shape(node.shape())?.iter().fold(node.dtype().bytes() as f64, |bytes, &size| bytes * size as f64))
}

impl Cost {
    fn of(stage: &Graph, ranks: usize, sizes: &Bindings, device: &DeviceSpeed, link: Link) -> Result<Self> {
        let mut cost = Self::default();
        for step in Routine::new(stage, ranks, 0)?.steps {
            match step.work {
                Work::Compute(piece, _) => cost.add_piece(&piece, sizes, device)?,
                Work::Exchange(exchange, bytes) => {
                    let whole = sizes.size(&bytes)? as f64;
                    let ranks = ranks as f64;
                    // A sum is scattered and gathered again.
                    let sent = whole * (ranks - 1.0) * if matches!(exchange, Exchange::Sum) { 2.0 } else { 1.0 };
                    let copies = device.host_gbps.map_or(0.0, |gbps| 2.0 * whole / (gbps * 1e9));
                    cost.seconds += link.seconds(1.0, sent / ranks) + copies;
                    cost.sent += sent;
                }
            }
        }
        let ports = stage.inputs().chain(stage.outputs()).map(|(_, port)| bytes(port, sizes)).sum::<Result<f64>>()?;
        cost.seconds += device.host_gbps.map_or(0.0, |gbps| ports / (gbps * 1e9));
        cost.scratch += ports;
        Ok(cost)
    }

    fn add_piece(&mut self, piece: &Graph, sizes: &Bindings, device: &DeviceSpeed) -> Result<()> {
        let schedule = Schedule::new(piece, true, |_| true)?;
        self.seconds += (device.call_us + device.kernel_us * schedule.steps().len() as f64) * 1e-6;
        for kernel in schedule.kernels.iter().flat_map(Kernel::parts) {
            let (flops, bytes) = kernel.cost(sizes)?;
            // Arithmetic and memory overlap, though not fully.
            self.seconds += 1e-9 * (flops as f64 / gflops(kernel, device)).hypot(bytes as f64 / device.gbps);
        }
        // A share of a weight is a view of all of it, of which the device keeps only what it reads.
        let mut read = HashMap::<usize, f64>::new();
        for operand in HashSet::<_>::from_iter(schedule.kernels.iter().flat_map(Kernel::touches)) {
            let layout = operand.bind(sizes)?;
            let elements = layout.axes().filter(|(_, stride)| *stride != 0).map(|(size, _)| size as f64);
            *read.entry(operand.buffer).or_default() += elements.product::<f64>();
        }
        for (buffer, elements) in read.into_iter().map(|(buffer, elements)| (&schedule.buffers[buffer], elements)) {
            let held = if buffer.is_weight() { elements.min(sizes.size(&buffer.len)? as f64) } else { 0.0 };
            self.weights += held * buffer.dtype.bytes() as f64;
        }
        // A CPU's pieces share their working memory, and a GPU's record the addresses of their own.
        let arena = MemoryPlan::new(&schedule, sizes, 64)?.arena_bytes() as f64;
        self.scratch = if device.host_gbps.is_none() { self.scratch.max(arena) } else { self.scratch + arena };
        Ok(())
    }
}

fn gflops(kernel: &Kernel, device: &DeviceSpeed) -> f64 {
    let is_plain_three = |window: &Window| (window.size, window.stride, window.dilation) == (3, 1, 1);
    let own = match &kernel.op {
        Some(Op::Conv { windows, groups: 1 }) if windows.iter().all(is_plain_three) => device.conv_gflops,
        Some(Op::Attention { .. }) => device.attention_gflops,
        _ => None,
    };
    own.unwrap_or(device.gflops)
}
