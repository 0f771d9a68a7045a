//! A graph that is compiled for a process group, and its calls.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Graph, Node, Op, Tensor};
use ferrule_runtime::{
    Call, Data, Executable, KernelInfo, Options, Partition, PartitionProfile, Plan, PlanStats, Result,
};
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use crate::Parallel;
use crate::collective::{Collectives, Traffic};
use crate::cost::{CostEstimate, estimate_splits, min_arithmetic_intensity};
use crate::mesh::Mesh;
use crate::rank_context::RankContext;
use crate::rank_program::RankProgram;
use crate::shard_session::ShardSession;
use crate::sharding_plan::{MicroBatches, ShardingPlan};

pub(crate) struct ParallelExecutable {
    backend: Parallel,
    compilation: Mutex<Compilation>,
}

enum Compilation {
    /// With `Strategy::Auto`, the mesh is chosen for the sizes of the first call.
    Deferred {
        graph: Box<Graph>,
        options: Box<Options>,
    },
    Done(Arc<ShardedGraph>),
}

/// A graph that is divided over a mesh and compiled.
struct ShardedGraph {
    backend: Parallel,
    plan: ShardingPlan,
    /// One for each rank of this process.
    programs: Vec<RankProgram<ShardSession>>,
    /// A hash of the graph and the split, on which all processes must agree.
    fingerprint: u64,
}

/// A [`ShardedGraph`] that is bound to sizes.
struct ParallelPlan {
    sharded: Arc<ShardedGraph>,
    sizes: Bindings,
    micro_batches: MicroBatches,
    stats: PlanStats,
    profile: Vec<PartitionProfile>,
}

/// What one rank returns from a call.
struct RankResult {
    /// Empty unless the rank collects the outputs.
    outputs: Vec<Tensor>,
    profile: Vec<PartitionProfile>,
    /// The number of transfers between devices. In a profiled call this and their bytes are summed over all ranks.
    transfers: usize,
    transfer_bytes: usize,
}

/// A hash that is the same in every process.
fn stable_hash(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A hash of what a graph computes, including every byte of its weights.
fn content_hash(graph: &Graph) -> Result<u64> {
    let mut hasher = Xxh3::new();
    for node in graph.nodes() {
        (node.ty(), node.inputs().map(Node::index).collect::<Vec<_>>()).hash(&mut hasher);
        match node.op() {
            Op::Constant(tensor) => tensor.scan_bytes(|bytes| hasher.update(bytes))?,
            // A custom operator hashes its address, which differs between processes.
            op @ Op::Custom(_) => op.name().hash(&mut hasher),
            op => op.hash(&mut hasher),
        }
    }
    Ok(hasher.finish())
}

impl ParallelExecutable {
    pub(crate) fn new(backend: &Parallel, graph: &Graph, options: &Options) -> Result<Self> {
        let compilation = match backend.mesh {
            Some(mesh) => Compilation::Done(ShardedGraph::compile(backend, graph, mesh, options)?),
            None => {
                Compilation::Deferred { graph: Box::new(graph.clone().detached()?), options: Box::new(options.clone()) }
            }
        };
        Ok(Self { backend: backend.clone(), compilation: Mutex::new(compilation) })
    }

    /// The compiled graph. If no mesh has been chosen yet, this picks the best one for `sizes` and compiles for it.
    fn sharded(&self, sizes: &Bindings) -> Result<Arc<ShardedGraph>> {
        let mut compilation = self.compilation.lock();
        let (graph, options) = match &*compilation {
            Compilation::Done(sharded) => return Ok(sharded.clone()),
            Compilation::Deferred { graph, options } => (graph, options),
        };
        let estimates = estimate_splits(graph, sizes, &self.backend.measure()?, self.backend.micro_batches)?;
        let CostEstimate { mesh, latency, .. } = *estimates.best();
        log::warn!("the best split is {mesh}, with a predicted {latency:.1?} for a call");
        let sharded = ShardedGraph::compile(&self.backend, graph, mesh, options)?;
        *compilation = Compilation::Done(sharded.clone());
        Ok(sharded)
    }
}

impl ShardedGraph {
    fn compile(backend: &Parallel, graph: &Graph, mesh: Mesh, options: &Options) -> Result<Arc<Self>> {
        let group = &backend.group;
        let capacities = backend.capacities(mesh)?;
        let speeds: Vec<u64> = capacities.iter().map(|rank| rank.speed.to_bits()).collect();
        let (plan, stages) =
            ShardingPlan::new(graph, mesh, capacities, |graph, stages| backend.assign_stages(graph, stages));
        let content = if group.is_multi_process() { content_hash(graph)? } else { 0 };
        let fingerprint = stable_hash((mesh, backend.micro_batches, speeds, content));
        let compile_rank = |local: usize, world: &dyn Collectives| {
            let program = match mesh.coordinates(world.rank()) {
                Some(at) => RankProgram::new(&stages[at.stage], &plan.tensor_shares(at), at.shard)?,
                None => RankProgram::idle(),
            };
            program.compile(|subgraph| ShardSession::new(subgraph, &group.local_ranks[local].backends, options))
        };
        let programs = group.run(|| fingerprint, compile_rank)?;
        Ok(Arc::new(Self { backend: backend.clone(), plan, programs, fingerprint }))
    }

    /// The name in reports of a local rank's device, or of one of its fallbacks.
    fn device_name(&self, local: usize, device: &str) -> String {
        format!("{device} (rank {})", self.backend.group.local_ranks[local].rank)
    }
}

impl Executable for ParallelExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.splits().into_iter().flat_map(|partition| partition.kernels).collect()
    }

    fn splits(&self) -> Vec<Partition> {
        let Compilation::Done(sharded) = &*self.compilation.lock() else { return Vec::new() };
        let mut partitions = Vec::new();
        for (local, program) in sharded.programs.iter().enumerate() {
            for mut partition in program.subgraphs().flat_map(|own| own.session.report().unwrap_or_default().splits) {
                partition.device.id = sharded.device_name(local, &partition.device.id);
                partitions.push(partition);
            }
        }
        partitions
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let sharded = self.sharded(sizes)?;
        let is_cpu = self.backend.group.devices.iter().all(|device| device.is_cpu);
        let micro_batches =
            sharded.plan.micro_batches(sizes, self.backend.micro_batches, min_arithmetic_intensity(is_cpu))?;
        if let Some(warning) = &micro_batches.warning {
            self.backend.warn_once(warning);
        }
        Ok(Box::new(ParallelPlan {
            sharded,
            sizes: sizes.clone(),
            micro_batches,
            stats: PlanStats::default(),
            profile: Vec::new(),
        }))
    }
}

impl ParallelPlan {
    /// One local rank's part of a call. `started` is when the call began, if it is profiled.
    fn run_rank(
        &self,
        local: usize,
        world: &dyn Collectives,
        inputs: &[Tensor],
        started: Option<Instant>,
    ) -> Result<RankResult> {
        let group = &self.sharded.backend.group;
        let context = RankContext {
            plan: &self.sharded.plan,
            micro_batches: &self.micro_batches,
            sizes: &self.sizes,
            inputs,
            world,
            collectors: if group.is_multi_process() { 0..group.size() } else { 0..1 },
            traffic: Traffic::default(),
        };
        let mut profile =
            context.run_stage(&self.sharded.programs[local], group.local_ranks[local].device(), started)?;
        for partition in &mut profile {
            partition.device = self.sharded.device_name(local, &partition.device);
        }
        let outputs = context.collect_outputs()?;
        let mut sent = vec![context.traffic.transfers(), context.traffic.bytes()];
        if started.is_some() {
            sent = world.all_reduce(&Tensor::vector(sent))?.to_vec()?;
        }
        Ok(RankResult { outputs, profile, transfers: sent[0] as usize, transfer_bytes: sent[1] as usize })
    }
}

impl Plan for ParallelPlan {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let is_profiled = call.events.is_some();
        let started = if is_profiled { Some(Instant::now()) } else { None };
        let inputs = call.inputs.iter().map(Data::to_host).collect::<Result<Vec<_>>>()?;
        let fingerprint = || {
            let contents: Vec<_> = inputs.iter().map(Tensor::bytes).collect();
            stable_hash((self.sharded.fingerprint, is_profiled, &self.sizes, contents))
        };
        let group = &self.sharded.backend.group;
        let mut results = group.run(fingerprint, |local, world| self.run_rank(local, world, &inputs, started))?;
        if is_profiled {
            self.profile = results.iter_mut().flat_map(|result| std::mem::take(&mut result.profile)).collect();
            self.stats.transfers = results[0].transfers;
            self.stats.transfer_bytes = results[0].transfer_bytes;
        }
        Ok(results.swap_remove(0).outputs.into_iter().map(Data::from).collect())
    }

    fn splits(&mut self) -> Vec<PartitionProfile> {
        std::mem::take(&mut self.profile)
    }

    fn stats(&self) -> PlanStats {
        self.stats
    }
}
