//! A graph that is compiled for a team, and its calls.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Graph, Node, Op, Tensor};
use ferrule_runtime::{
    Call, CompiledSubgraph, Data, Executable, KernelInfo, Options, Partition, PartitionProfile, Plan, PlanStats, Result,
};
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use crate::Parallel;
use crate::collective::{Collectives, Traffic};
use crate::cost::{CostEstimate, forecast, intensity};
use crate::mesh::Mesh;
use crate::rank_context::Turn;
use crate::rank_program::Routine;
use crate::sharding_plan::{Division, Portions};

pub(crate) struct Compiled {
    backend: Parallel,
    state: Mutex<State>,
}

enum State {
    /// The mesh is left to the first call's sizes.
    Open(Box<(Graph, Options)>),
    Divided(Arc<Divided>),
}

struct Divided {
    backend: Parallel,
    division: Division,
    /// For each member of the team.
    routines: Vec<Routine<CompiledSubgraph>>,
    fingerprint: u64,
}

struct Bound {
    divided: Arc<Divided>,
    sizes: Bindings,
    portions: Portions,
    stats: PlanStats,
    profile: Vec<PartitionProfile>,
}

/// The same in every process.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A hash of what a graph computes, with every byte of its weights.
fn content_hash(graph: &Graph) -> Result<u64> {
    let mut hasher = Xxh3::new();
    for node in graph.nodes() {
        (node.ty(), node.inputs().map(Node::index).collect::<Vec<_>>()).hash(&mut hasher);
        match node.op() {
            Op::Constant(tensor) => tensor.scan_bytes(|bytes| hasher.update(bytes))?,
            // A user's operator hashes its address.
            op @ Op::Custom(_) => op.name().hash(&mut hasher),
            op => op.hash(&mut hasher),
        }
    }
    Ok(hasher.finish())
}

impl Compiled {
    pub(crate) fn new(backend: &Parallel, graph: &Graph, options: &Options) -> Result<Self> {
        let state = match backend.mesh {
            Some(mesh) => State::Divided(Divided::new(backend, graph, mesh, options)?),
            None => State::Open(Box::new((graph.clone().detached()?, options.clone()))),
        };
        Ok(Self { backend: backend.clone(), state: Mutex::new(state) })
    }

    fn divided(&self, sizes: &Bindings) -> Result<Arc<Divided>> {
        let mut state = self.state.lock();
        let divided = match &*state {
            State::Divided(divided) => return Ok(divided.clone()),
            State::Open(open) => {
                let forecast = forecast(&open.0, sizes, &self.backend.measure()?, self.backend.micro_batches)?;
                let CostEstimate { mesh, latency, .. } = *forecast.best();
                log::warn!("the best split is {mesh}, with a predicted {latency:.1?} for a call");
                Divided::new(&self.backend, &open.0, mesh, &open.1)?
            }
        };
        *state = State::Divided(divided.clone());
        Ok(divided)
    }
}

impl Divided {
    fn new(backend: &Parallel, graph: &Graph, mesh: Mesh, options: &Options) -> Result<Arc<Self>> {
        let team = &backend.team;
        let capacities = backend.capacities(mesh)?;
        let (division, stages) = Division::new(graph, mesh, |graph| backend.stage_of(graph, &capacities));
        let content = if team.is_remote() { content_hash(graph)? } else { 0 };
        let fingerprint = hash((mesh, backend.micro_batches, content));
        let compile = |member: usize, all: &dyn Collectives| {
            let routine = match mesh.place(all.rank()) {
                Some(place) => Routine::new(&stages[place.stage], mesh.tensor, place.shard)?,
                None => Routine::new(&Graph::default(), 1, 0)?,
            };
            routine.compile(|piece| CompiledSubgraph::new(piece, &team.members[member].backends, options))
        };
        let routines = team.run(|| fingerprint, compile)?;
        Ok(Arc::new(Self { backend: backend.clone(), division, routines, fingerprint }))
    }

    /// What reports call a device of a member: its own, or one that it falls back to.
    fn name(&self, member: usize, device: &str) -> String {
        format!("{device} (rank {})", self.backend.team.members[member].rank)
    }
}

impl Executable for Compiled {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.splits().into_iter().flat_map(|split| split.kernels).collect()
    }

    fn splits(&self) -> Vec<Partition> {
        let State::Divided(divided) = &*self.state.lock() else { return Vec::new() };
        let mut all = Vec::new();
        for (member, routine) in divided.routines.iter().enumerate() {
            for mut split in routine.pieces().flat_map(|piece| piece.report().splits) {
                split.device.id = divided.name(member, &split.device.id);
                all.push(split);
            }
        }
        all
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let divided = self.divided(sizes)?;
        let intensity = intensity(self.backend.team.devices.iter().all(|device| device.is_cpu));
        let portions = divided.division.portions(sizes, self.backend.micro_batches, intensity)?;
        if let Some(note) = &portions.note
            && self.backend.notes.lock().insert(note.split(':').next().unwrap_or(note).into())
        {
            log::warn!("{note}");
        }
        Ok(Box::new(Bound {
            divided,
            sizes: sizes.clone(),
            portions,
            stats: PlanStats::default(),
            profile: Vec::new(),
        }))
    }
}

impl Plan for Bound {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let Divided { backend: Parallel { team, .. }, division, routines, fingerprint, .. } = &*self.divided;
        let started = Instant::now();
        let is_timed = call.events.is_some();
        let inputs = call.inputs.iter().map(Data::to_host).collect::<Result<Vec<_>>>()?;
        let take_turn = |member: usize, all: &dyn Collectives| {
            let portions = &self.portions;
            let sizes = &self.sizes;
            let inputs = &inputs[..];
            let collectors = 0..if team.is_remote() { team.size() } else { 1 };
            let turn = Turn { division, portions, sizes, inputs, all, collectors, traffic: Traffic::default() };
            let mut profile = Vec::new();
            let recording = is_timed.then_some((&mut profile, started));
            turn.work(&routines[member], &*team.members[member].backends[0], recording)?;
            for split in profile.iter_mut() {
                split.device = self.divided.name(member, &split.device);
            }
            let outputs = turn.collect()?;
            let sent = Tensor::vector(turn.traffic.counts().into());
            let sent = if is_timed { all.all_reduce(&sent)? } else { sent };
            Ok((outputs, profile, sent.to_vec::<u64>()?))
        };
        let contents = || inputs.iter().map(Tensor::bytes).collect::<Vec<_>>();
        let mut turns = team.run(|| hash((fingerprint, is_timed, &self.sizes, contents())), take_turn)?;
        if is_timed {
            self.profile = turns.iter_mut().flat_map(|(_, profile, _)| std::mem::take(profile)).collect();
            (self.stats.transfers, self.stats.transfer_bytes) = (turns[0].2[0] as usize, turns[0].2[1] as usize);
        }
        Ok(turns.swap_remove(0).0.into_iter().map(Data::from).collect())
    }

    fn splits(&mut self) -> Vec<PartitionProfile> {
        std::mem::take(&mut self.profile)
    }

    fn stats(&self) -> PlanStats {
        self.stats
    }
}
