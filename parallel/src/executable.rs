//! A graph that is compiled for a process group, and bound to the sizes of a call.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ferrule_runtime::compiler::cost::flops;
use ferrule_runtime::graph::{Bindings, DType, Graph, Node, Op, Shape, Type};
use ferrule_runtime::{
    Backend, BackendList, Call, Data, Executable, KernelInfo, Options, Partition, PartitionProfile, Plan, PlanStats,
    Result,
};
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use crate::Parallel;
use crate::call::SplitCall;
use crate::collective::Collectives;
use crate::cost::{estimate_splits, min_arithmetic_intensity};
use crate::distribution::{Distribution, Piece, Region, Slice};
use crate::links::RankLinks;
use crate::mesh::Mesh;
use crate::process_group::{agree, stable_hash};
use crate::rank_graph::rank_graph;
use crate::shard::WeightShards;
use crate::sharding_plan::{Batching, MicroBatches, Port, ShardingPlan};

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
    Done(Arc<CompiledSplit>),
}

/// A graph that is divided over a mesh and compiled.
pub(crate) struct CompiledSplit {
    pub(crate) backend: Parallel,
    pub(crate) plan: Arc<ShardingPlan>,
    inputs: usize,
    outputs: Vec<Type>,
    /// For each rank of this process, its graph if it has any work, and its links.
    pub(crate) executables: Vec<Option<Box<dyn Executable>>>,
    pub(crate) links: Vec<RankLinks>,
    /// A hash of the graph and the split, on which all processes must agree.
    pub(crate) fingerprint: u64,
}

/// A [`CompiledSplit`] with the sizes of a call.
pub(crate) struct BoundGraph {
    pub(crate) compiled: Arc<CompiledSplit>,
    pub(crate) sizes: Bindings,
    /// The pieces of each input that the ranks need.
    pub(crate) inputs: Vec<Distribution>,
    pub(crate) outputs: Vec<OutputPort>,
    /// Those of each rank of this process.
    pub(crate) tasks: Vec<Vec<Task>>,
}

pub(crate) struct OutputPort {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) distribution: Arc<Distribution>,
}

/// One rank's work on one micro-batch.
pub(crate) struct Task {
    pub(crate) sizes: Bindings,
    /// For each input and output of the rank's graph, its position in the call, and which of its pieces it is.
    pub(crate) inputs: Vec<(usize, usize)>,
    pub(crate) outputs: Vec<(usize, usize)>,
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
        let has_choice = backend.group.size() > 1 && graph.nodes().any(|node| flops(node) != 0);
        let compilation = match backend.mesh {
            None if has_choice => {
                Compilation::Deferred { graph: Box::new(graph.clone().detached()?), options: Box::new(options.clone()) }
            }
            mesh => Compilation::Done(CompiledSplit::new(backend, graph, mesh.unwrap_or(Mesh::SINGLE), options)?),
        };
        Ok(Self { backend: backend.clone(), compilation: Mutex::new(compilation) })
    }

    /// The compiled graph. If no mesh has been chosen yet, this picks one for `sizes` and compiles for it.
    fn compiled(&self, sizes: &Bindings) -> Result<Arc<CompiledSplit>> {
        let mut compilation = self.compilation.lock();
        let compiled = match &*compilation {
            Compilation::Done(compiled) => return Ok(compiled.clone()),
            Compilation::Deferred { graph, options } => {
                CompiledSplit::new(&self.backend, graph, self.best_mesh(graph, sizes, options)?, options)?
            }
        };
        *compilation = Compilation::Done(compiled.clone());
        Ok(compiled)
    }

    fn best_mesh(&self, graph: &Graph, sizes: &Bindings, options: &Options) -> Result<Mesh> {
        let Parallel { group, micro_batches, .. } = &self.backend;
        let splits = estimate_splits(graph, sizes, &self.backend.measure()?, *micro_batches, options.precision)?;
        let best = splits.best();
        // Offloading gives a CPU only what it must take, and of that what costs least.
        let needs_cpu = !best.fits || (!splits.estimates[0].fits && group.devices.iter().any(|device| device.is_cpu));
        if needs_cpu && !group.is_multi_process() && !group.devices[0].is_cpu {
            return Ok(Mesh::SINGLE);
        }
        log::warn!("the best split is {}, with a predicted {:.1?} for a call", best.mesh, best.latency);
        Ok(best.mesh)
    }
}

impl CompiledSplit {
    fn new(backend: &Parallel, graph: &Graph, mesh: Mesh, options: &Options) -> Result<Arc<Self>> {
        let group = &backend.group;
        let capacities = backend.capacities(mesh)?;
        let speeds: Vec<u64> = capacities.iter().map(|rank| rank.speed.to_bits()).collect();
        let batching = Batching { requested: backend.micro_batches, sends_in_background: group.is_multi_process() };
        let (plan, stages) =
            ShardingPlan::new(graph, mesh, capacities, batching, |graph, stages| backend.assign_stages(graph, stages));
        let plan = Arc::new(plan);
        let content = if group.is_multi_process() { content_hash(graph)? } else { 0 };
        let fingerprint = stable_hash((mesh, backend.micro_batches, speeds, content));
        let links = if mesh.pipeline * mesh.tensor > 1 {
            group.links(options)?.to_vec()
        } else {
            vec![RankLinks::default(); group.local_ranks.len()]
        };

        let shared = (group.clone(), plan.clone(), links.clone(), options.clone());
        let executables = group.run(move |local, world| {
            let (group, plan, links, options) = &shared;
            if group.is_multi_process() {
                agree(world, fingerprint, &[])?;
            }
            let Some(at) = mesh.coordinates(world.rank()).filter(|at| !plan.stages[at.stage].is_empty()) else {
                return Ok(None);
            };
            let mut backends = group.local_ranks[local].backends.clone();
            let list = if mesh == Mesh::SINGLE {
                backends.extend(group.local_ranks[1..].iter().map(|other| other.backends[0].clone()));
                BackendList::new(backends)?.offloading()
            } else {
                BackendList::new(backends)?
            };
            let own = rank_graph(plan, &stages[at.stage], at, &links[local], WeightShards::Copied)?;
            list.compile(&own, options).map(Some)
        })?;
        let outputs = graph.outputs().map(|(_, node)| node.ty().clone()).collect();
        let inputs = graph.inputs().len();
        Ok(Arc::new(Self { backend: backend.clone(), plan, inputs, outputs, executables, links, fingerprint }))
    }

    /// The name in reports of a local rank's device, or of one of its fallbacks.
    pub(crate) fn device_name(&self, local: usize, device: &str) -> String {
        format!("{device} (rank {})", self.backend.group.local_ranks[local].rank)
    }

    fn micro_batches(&self, sizes: &Bindings) -> Result<MicroBatches> {
        let group = &self.backend.group;
        let min_intensity = if group.is_one_gpu() {
            // Its stages cannot work at once, so smaller batches would only be slower.
            f64::INFINITY
        } else {
            min_arithmetic_intensity(group.devices.iter().all(|device| device.is_cpu))
        };
        let micro_batches = self.plan.micro_batches(sizes, min_intensity)?;
        if let Some(warning) = &micro_batches.warning {
            self.backend.warn_once(warning);
        }
        Ok(micro_batches)
    }
}

impl BoundGraph {
    fn new(compiled: Arc<CompiledSplit>, sizes: &Bindings) -> Result<Self> {
        let plan = &compiled.plan;
        let local_ranks = &compiled.backend.group.local_ranks;
        let MicroBatches { by_replica, batch_size, .. } = compiled.micro_batches(sizes)?;
        let mut inputs = vec![Distribution::default(); compiled.inputs];
        let mut outputs = vec![Distribution::default(); compiled.outputs.len()];
        let mut tasks: Vec<Vec<Task>> = local_ranks.iter().map(|_| Vec::new()).collect();
        for (replica, micro_batches) in by_replica.iter().enumerate() {
            for rows in micro_batches {
                let own_sizes = plan.micro_batch_sizes(sizes, rows)?;
                let batch = plan.batch_sharding().filter(|_| rows.len() < batch_size);
                for at in plan.mesh.of_replica(replica).filter(|at| !plan.stages[at.stage].is_empty()) {
                    let rank = plan.mesh.rank(at);
                    let shares = plan.tensor_shares(at);
                    let add = |all: &mut [Distribution], port: &Port, batch_axes: Option<&Vec<Option<usize>>>| {
                        let mut region = Region::default();
                        if let Some(axis) = batch_axes.and_then(|axes| axes[port.position]) {
                            region.rows = Some(Slice { axis, outer: 1, units: batch_size, range: rows.clone() });
                        }
                        if let Some(sharding) = &port.sharding {
                            let units = own_sizes.size(&sharding.units)?;
                            let outer = own_sizes.size(&sharding.outer)?;
                            let range = shares.ranges(units, 0).swap_remove(at.shard);
                            region.shard = Some(Slice { axis: sharding.axis, outer, units, range });
                        }
                        Result::<_>::Ok((port.position, all[port.position].insert(Piece { rank, region })))
                    };
                    let stage = &plan.stages[at.stage];
                    let mut task = Task { sizes: own_sizes.clone(), inputs: Vec::new(), outputs: Vec::new() };
                    for port in &stage.call_inputs {
                        task.inputs.push(add(&mut inputs, port, batch.map(|batch| &batch.input_axes))?);
                    }
                    for (_, port) in &stage.call_outputs {
                        task.outputs.push(add(&mut outputs, port, batch.map(|batch| &batch.output_axes))?);
                    }
                    if let Some(local) = local_ranks.iter().position(|local| local.rank == rank) {
                        tasks[local].push(task);
                    }
                }
            }
        }
        let mut ports = Vec::new();
        for (Type { dtype, shape, .. }, distribution) in compiled.outputs.iter().zip(outputs) {
            ports.push(OutputPort { dtype: *dtype, shape: sizes.shape(shape)?, distribution: Arc::new(distribution) });
        }
        Ok(Self { compiled, sizes: sizes.clone(), inputs, outputs: ports, tasks })
    }
}

impl Executable for ParallelExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.splits().into_iter().flat_map(|partition| partition.kernels).collect()
    }

    fn delegates(&self) -> bool {
        true
    }

    fn splits(&self) -> Vec<Partition> {
        let Compilation::Done(compiled) = &*self.compilation.lock() else { return Vec::new() };
        let mut partitions = Vec::new();
        for (local, executable) in compiled.executables.iter().enumerate() {
            for mut partition in executable.iter().flat_map(|executable| executable.splits()) {
                partition.device.id = compiled.device_name(local, &partition.device.id);
                partitions.push(partition);
            }
        }
        partitions
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let bound = Arc::new(BoundGraph::new(self.compiled(sizes)?, sizes)?);
        Ok(Box::new(ParallelPlan { bound, stats: PlanStats::default(), profile: Vec::new() }))
    }
}

struct ParallelPlan {
    bound: Arc<BoundGraph>,
    stats: PlanStats,
    profile: Vec<PartitionProfile>,
}

impl Plan for ParallelPlan {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let (outputs, result) = SplitCall::new(&self.bound, &call)?.run()?;
        if call.events.is_some() {
            self.profile = result.profile;
            self.stats.transfers = result.transfers;
            self.stats.transfer_bytes = result.transfer_bytes;
        }
        Ok(outputs)
    }

    fn splits(&mut self) -> Vec<PartitionProfile> {
        std::mem::take(&mut self.profile)
    }

    fn stats(&self) -> PlanStats {
        self.stats
    }
}
