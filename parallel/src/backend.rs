//! Several devices as one [`Backend`].

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrule_runtime::graph::{DType, Graph, Node, Op};
use ferrule_runtime::{Backend, DeviceInfo, DeviceKind, Executable, Memory, Options, Result};
use parking_lot::Mutex;

use crate::cost::Cluster;
use crate::executable::Compiled;
use crate::mesh::{Mesh, Strategy};
use crate::process_group::Team;
use crate::stages::{Capacity, balanced};
use crate::{cost, manual_pipeline};

/// Devices that share each graph that they are given. Clones share the devices.
///
/// Each is a list, as a session's backends are: the device, and those that it falls back to. They may differ and they
/// may repeat. Values pass between them through host memory, and outputs come to the host.
#[derive(Clone)]
pub struct Parallel {
    pub(crate) team: Arc<Team>,
    /// Absent for [`Strategy::Auto`].
    pub(crate) mesh: Option<Mesh>,
    pub(crate) micro_batches: Option<NonZeroUsize>,
    /// Whether nodes carry their stage in their names.
    pub(crate) is_staged_by_hand: bool,
    /// What has been said, up to its colon, so that it is said once.
    pub(crate) notes: Arc<Mutex<HashSet<String>>>,
    measured: Arc<Mutex<Option<Cluster>>>,
}

impl Parallel {
    /// Devices of this process, with a thread each.
    pub fn new(devices: impl IntoIterator<Item = Vec<Arc<dyn Backend>>>, strategy: Strategy) -> Result<Self> {
        Self::of(Team::local(devices)?, strategy)
    }

    /// One device in each process. All must make the same calls, with the same model and inputs, in the same order;
    /// that is checked. Each gets all outputs.
    #[cfg(feature = "mpi")]
    pub fn across(mpi: crate::collective::Mpi, device: Vec<Arc<dyn Backend>>, strategy: Strategy) -> Result<Self> {
        Self::of(Team::across(mpi, device)?, strategy)
    }

    fn of(team: Team, strategy: Strategy) -> Result<Self> {
        let mesh = strategy.mesh(team.size())?;
        Ok(Self {
            team: Arc::new(team),
            mesh,
            micro_batches: None,
            is_staged_by_hand: false,
            notes: Default::default(),
            measured: Default::default(),
        })
    }

    /// Cuts each copy's rows into so many micro-batches, instead of as many as pay.
    pub fn with_micro_batches(self, count: NonZeroUsize) -> Self {
        Self { micro_batches: Some(count), ..self }
    }

    /// The speeds of the devices and of the link between them. The first call measures them, for a few seconds.
    pub fn measure(&self) -> Result<Cluster> {
        let mut measured = self.measured.lock();
        let cluster = measured.take().map_or_else(|| cost::measure(&self.team), Ok)?;
        Ok(measured.insert(cluster).clone())
    }

    /// What each stage can take. Only devices that differ are timed for it.
    pub(crate) fn capacities(&self, mesh: Mesh) -> Result<Vec<Capacity>> {
        let devices = &self.team.devices;
        let are_alike = devices.iter().all(|device| device.name == devices[0].name);
        let measured =
            (mesh.pipeline > 1 && !are_alike && !self.is_staged_by_hand).then(|| self.measure()).transpose()?;
        let speed = |rank: usize| measured.as_ref().map_or(1.0, |cluster| cluster.devices[rank].gflops);
        Ok(Capacity::of_stages(mesh, |rank| Capacity { speed: speed(rank), bytes: devices[rank].memory_bytes }))
    }

    pub(crate) fn stage_of(&self, graph: &Graph, stages: &[Capacity]) -> Vec<usize> {
        if self.is_staged_by_hand { manual_pipeline::stage_of(graph) } else { balanced(graph, stages) }
    }
}

impl Backend for Parallel {
    fn device(&self) -> DeviceInfo {
        let ids: Vec<_> = self.team.devices.iter().map(|device| &*device.id).collect();
        let split = self.mesh.map_or("auto".into(), |mesh| mesh.to_string());
        let mut device = DeviceInfo::new(ids.join(","), format!("split: {split}"), DeviceKind::Several);
        let own = || self.team.members.iter().map(|member| member.backends[0].device());
        (device.f16, device.f64) = (own().all(|own| own.f16), own().all(|own| own.f64));
        device
    }

    /// That of this process's first device.
    fn memory(&self) -> Memory {
        self.team.members[0].backends[0].memory()
    }

    /// Each device falls back by itself. Products in half precision are widened first, so that their terms can be added.
    fn supports(&self, node: Node<'_>) -> bool {
        !(matches!(node.op(), Op::MatMul | Op::Conv { .. } | Op::QuantizedMatMul { .. })
            && node.dtypes().any(DType::is_half))
    }

    fn copies_weights(&self) -> bool {
        true
    }

    fn fresh_seed(&self) -> Result<u64> {
        self.team.first_rank_seed(self.team.members[0].backends[0].fresh_seed()?)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Compiled::new(self, graph, options)?))
    }
}
