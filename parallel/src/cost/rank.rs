//! The cost of one rank's graph. It is partitioned and scheduled as it would be for a run, and each kernel is timed by a roofline
//! model.

use std::collections::{HashMap, HashSet};

use ferrule_runtime::compiler::partition::{Runner, Subgraph, Target, partition};
use ferrule_runtime::compiler::passes::{fold_half_casts, read_half_caches, read_paged_caches};
use ferrule_runtime::graph::{Bindings, DType, Graph, Node, Op, Value, Window};
use ferrule_runtime::schedule::{Kernel, MemoryPlan, Schedule};
use ferrule_runtime::{Communication, Precision, Result};

use super::{Cluster, DeviceSpeed};
use crate::channel::Collective;
use crate::collective::all_reduce_traffic;

/// The cost of one micro-batch for one rank.
#[derive(Clone, Default)]
pub(super) struct RankCost {
    /// The seconds up to the end of each collective, and after the last.
    pub(super) phases: Vec<f64>,
    /// The part of that time in which tensors are on a link.
    pub(super) link_seconds: f64,
    pub(super) sent_bytes: f64,
    /// Of the outputs that go to the caller.
    pub(super) output_bytes: f64,
    pub(super) weight_bytes: f64,
    pub(super) cache_bytes: f64,
    pub(super) scratch_bytes: f64,
}

pub(super) struct RankEstimator<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) rank: usize,
    pub(super) device: &'a DeviceSpeed,
    pub(super) sizes: &'a Bindings,
    pub(super) precision: Precision,
}

struct AnyDevice;

impl Target for AnyDevice {
    fn device_id(&self) -> String {
        "a device".into()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }
}

impl RankEstimator<'_> {
    pub(super) fn cost(&self, graph: &Graph) -> Result<RankCost> {
        let mut cost = RankCost::default();
        let mut seconds = 0.0;
        // The inputs and outputs that are updated in place.
        let mut caches = HashSet::new();
        for part in partition(graph, &[&AnyDevice], |node| Communication::of(node).is_some())? {
            let Runner::Communication(value) = part.runner else {
                seconds += self.compute(graph, &part, &mut cost, &mut caches)?;
                continue;
            };
            let node = graph.node(value);
            match Collective::of(node) {
                Some(collective) => {
                    seconds += self.communicate(node, collective, &mut cost)?;
                    cost.phases.push(std::mem::take(&mut seconds));
                }
                // It takes a tensor that was received.
                None => seconds += self.device.host_copy_seconds(self.bytes(node)?),
            }
        }
        let mut input_bytes = 0.0;
        for (_, input) in graph.inputs() {
            *if caches.contains(&input.value()) { &mut cost.cache_bytes } else { &mut input_bytes } +=
                self.bytes(input)?;
        }
        for (_, output) in graph.outputs().filter(|(_, output)| !caches.contains(&output.value())) {
            cost.output_bytes += self.bytes(output)?;
        }
        cost.scratch_bytes += input_bytes + cost.output_bytes;
        cost.phases.push(seconds + self.device.host_copy_seconds(input_bytes + cost.output_bytes));
        Ok(cost)
    }

    fn bytes(&self, node: Node<'_>) -> Result<f64> {
        Ok(self.sizes.shape(node.shape())?.iter().fold(node.dtype().bytes() as f64, |bytes, &size| bytes * size as f64))
    }

    /// The seconds of a collective.
    fn communicate(&self, node: Node<'_>, collective: &Collective, cost: &mut RankCost) -> Result<f64> {
        let mut link_seconds = 0.0;
        let mut copy_seconds = 0.0;
        match collective {
            Collective::Exchange { sends, .. } => {
                // All sends are posted at once, so their latencies overlap.
                let mut latency: f64 = 0.0;
                for &(position, receiver) in sends {
                    let link = self.cluster.link(self.rank, receiver);
                    let bytes = self.bytes(node.input(1 + position))?;
                    latency = latency.max(link.seconds(0.0));
                    link_seconds += link.seconds(bytes) - link.seconds(0.0);
                    copy_seconds += self.device.host_copy_seconds(bytes);
                    cost.sent_bytes += bytes;
                }
                link_seconds += latency;
            }
            Collective::AllReduce { ranks } => {
                let bytes = self.bytes(node.input(1))?;
                let sent_bytes = all_reduce_traffic(bytes as usize, ranks.len()).1 as f64;
                link_seconds += self.cluster.link(ranks.start, ranks.end - 1).seconds(sent_bytes);
                copy_seconds += self.device.host_copy_seconds(bytes);
                cost.sent_bytes += sent_bytes;
            }
        }
        cost.link_seconds += link_seconds;
        Ok(link_seconds + copy_seconds)
    }

    /// The seconds of a part that the device computes. Its memory is added to `cost`.
    fn compute(&self, graph: &Graph, part: &Subgraph, cost: &mut RankCost, caches: &mut HashSet<Value>) -> Result<f64> {
        let inputs: Vec<Value> = part.inputs.iter().copied().collect();
        let outputs: Vec<Value> = part.outputs.iter().copied().collect();
        let own = fold_half_casts(&read_half_caches(&read_paged_caches(&graph.subgraph(&inputs, &outputs))?)?)?;
        let schedule = Schedule::with_updates(&own, true, |_| true)?;
        let mut sizes = self.sizes.clone();
        for updates in &schedule.updates {
            sizes.observe(std::slice::from_ref(&updates.copies), &[0])?;
            if let Some(growth) = &updates.growth {
                let len = sizes.size(&growth.new_len)?;
                sizes.observe(&[growth.old_capacity.clone(), growth.new_capacity.clone()], &[len, len])?;
            }
            caches.extend(updates.ports.iter().flat_map(|&(input, output)| [inputs[input], outputs[output]]));
        }

        let device = self.device;
        let mut seconds = (device.call_us + device.kernel_us * schedule.steps().len() as f64) * 1e-6;
        let mut halved = HashSet::new();
        for kernel in schedule.kernels.iter().flat_map(Kernel::parts) {
            let (flops, bytes) = kernel.cost(&sizes)?;
            let mut bytes = bytes as f64;
            if self.rounds(kernel) {
                halved.extend(kernel.inputs.iter().map(|input| input.buffer));
                bytes /= 2.0;
            }
            // Arithmetic and memory traffic overlap, though not fully.
            seconds += 1e-9 * (flops as f64 / self.gflops(kernel)).hypot(bytes / device.gbps);
        }
        cost.weight_bytes += resident_weight_bytes(&schedule, &sizes, &halved)?;
        // The parts of a rank share their scratch memory.
        let mut scratch_bytes = MemoryPlan::new(&schedule, &sizes, 64)?.arena_bytes() as f64;
        for value in inputs.iter().chain(&outputs).filter(|value| !caches.contains(value)) {
            scratch_bytes += self.bytes(graph.node(*value))?;
        }
        cost.scratch_bytes = cost.scratch_bytes.max(scratch_bytes);
        Ok(seconds)
    }

    /// Whether the precision has the device round `f32` operands to half precision.
    fn allows_half(&self) -> bool {
        let is_asked_for =
            self.precision == Precision::Bf16 || (self.precision == Precision::F16 && !self.device.is_cpu());
        is_asked_for && self.device.half_gflops.is_some()
    }

    /// Whether a kernel's `f32` operands are stored in half precision.
    fn rounds(&self, kernel: &Kernel) -> bool {
        let is_dense = matches!(kernel.op, Some(Op::MatMul | Op::Conv { .. }));
        is_dense && self.allows_half() && kernel.inputs[1].dtype == DType::F32
    }

    /// The rate at which the device runs this kind of kernel.
    fn gflops(&self, kernel: &Kernel) -> f64 {
        let device = self.device;
        let is_dense_3 = |window: &Window| window.size == 3 && window.stride == 1 && window.dilation == 1;
        let rate = match &kernel.op {
            Some(Op::QuantizedMatMul { may_round: true, .. }) if self.precision != Precision::F32 => {
                return device.quantized_gflops.or(device.half_gflops).unwrap_or(device.gflops);
            }
            Some(Op::Conv { windows, groups: 1 }) if windows.iter().all(is_dense_3) => device.conv_gflops,
            Some(Op::Attention { .. }) => device.attention_gflops,
            Some(Op::MatMul | Op::Conv { .. } | Op::QuantizedMatMul { .. }) => None,
            _ => return device.gflops,
        };
        let is_half = self.allows_half() || (!device.is_cpu() && kernel.inputs[0].dtype.is_half());
        let gain = device.half_gflops.filter(|_| is_half).map_or(1.0, |half| half / device.gflops);
        gain * rate.unwrap_or(device.gflops)
    }
}

/// A shard of a weight is a view of the full weight, of which the device keeps only the elements that it reads.
fn resident_weight_bytes(schedule: &Schedule, sizes: &Bindings, halved: &HashSet<usize>) -> Result<f64> {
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
            let width = if halved.contains(&index) { 2 } else { buffer.dtype.bytes() };
            bytes += elements.min(sizes.size(&buffer.len)? as f64) * width as f64;
        }
    }
    Ok(bytes)
}
