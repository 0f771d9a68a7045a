//! Several devices as one [`Backend`].

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrule_runtime::graph::{Graph, Node};
use ferrule_runtime::{Backend, DeviceInfo, Error, Executable, Memory, Options, Result};
use parking_lot::Mutex;

use crate::cost::{self, Cluster};
use crate::executable::ParallelExecutable;
use crate::manual_pipeline;
use crate::mesh::{Mesh, Strategy};
use crate::process_group::ProcessGroup;
use crate::sharding_plan::{Warning, WarningKind};
use crate::shares::{Capacity, are_equally_fast};
use crate::stages::balanced_stages;

/// A backend that splits each graph over several devices. Clones share the devices.
///
/// Each device is given as a list of backends, as for a session: the device itself, and then its fallbacks. Devices may
/// differ and may repeat. An output that is kept, as a KV cache is, stays in pieces on the devices that computed it.
#[derive(Clone)]
pub struct Parallel {
    pub(crate) group: Arc<ProcessGroup>,
    /// `None` for [`Strategy::Auto`].
    pub(crate) mesh: Option<Mesh>,
    pub(crate) micro_batches: Option<NonZeroUsize>,
    /// The relative speed of each rank, if the user gave it.
    speeds: Option<Arc<[f64]>>,
    /// Whether the user chose the stages, in which case each node has its stage in its name.
    pub(crate) has_manual_stages: bool,
    /// The warnings that have been logged.
    warned: Arc<Mutex<HashSet<WarningKind>>>,
    measured: Arc<Mutex<Option<Cluster>>>,
}

impl Parallel {
    /// Splits over devices of this process, with a thread for each.
    pub fn new(devices: impl IntoIterator<Item = Vec<Arc<dyn Backend>>>, strategy: Strategy) -> Result<Self> {
        Self::with_group(ProcessGroup::local(devices)?, strategy)
    }

    /// Splits over MPI ranks, each of which brings one device.
    ///
    /// All ranks must make the same calls in the same order, with the same model and inputs; this is checked. A rank gets
    /// the outputs that it does not keep. To download one that it has kept is a call too, which all ranks must make.
    #[cfg(feature = "mpi")]
    pub fn across(mpi: crate::collective::Mpi, device: Vec<Arc<dyn Backend>>, strategy: Strategy) -> Result<Self> {
        Self::with_group(ProcessGroup::across(mpi, device)?, strategy)
    }

    fn with_group(group: ProcessGroup, strategy: Strategy) -> Result<Self> {
        let mesh = strategy.mesh(group.size())?;
        Ok(Self {
            group: Arc::new(group),
            mesh,
            micro_batches: None,
            speeds: None,
            has_manual_stages: false,
            warned: Arc::default(),
            measured: Arc::default(),
        })
    }

    /// Sets the number of micro-batches of each replica, which is otherwise chosen from the model and the batch.
    pub fn with_micro_batches(self, count: NonZeroUsize) -> Self {
        Self { micro_batches: Some(count), ..self }
    }

    /// Divides the work in proportion to these speeds, one for each rank. Otherwise devices that differ are timed first,
    /// so their shares, and with them the last bits of the results, may change from one process to the next.
    pub fn with_speeds(self, speeds: &[f64]) -> Result<Self> {
        let ranks = self.group.size();
        if speeds.len() != ranks || !speeds.iter().all(|speed| (1e-12..1e18).contains(speed)) {
            return Err(Error::Input(format!(
                "a split over {ranks} devices needs as many positive speeds, not {speeds:?}"
            )));
        }
        Ok(Self { speeds: Some(speeds.into()), ..self })
    }

    /// How tensors get from one rank of this process to another, once a model has been compiled. `None` if they pass through the
    /// host as ordinary tensors.
    pub fn link(&self, from: usize, to: usize) -> Option<&str> {
        Some(self.group.checked_links()?.get(from)?.to(to)?.description())
    }

    /// The speeds of the devices and of the link between them. The first call measures them, for a few seconds.
    pub fn measure(&self) -> Result<Cluster> {
        let mut measured = self.measured.lock();
        if let Some(cluster) = &*measured {
            return Ok(cluster.clone());
        }
        let cluster = cost::measure(&self.group)?;
        *measured = Some(cluster.clone());
        Ok(cluster)
    }

    /// The speed and memory of each rank. Devices are timed for this only if they differ.
    pub(crate) fn capacities(&self, mesh: Mesh) -> Result<Vec<Capacity>> {
        let devices = &self.group.devices;
        let are_alike = are_equally_fast(devices.iter().map(|device| &device.name));
        let speeds = match &self.speeds {
            Some(speeds) => speeds.to_vec(),
            None if are_alike || mesh == Mesh::SINGLE || self.has_manual_stages => vec![1.0; devices.len()],
            None => self.measure()?.devices.iter().map(|device| device.gflops).collect(),
        };
        Ok(devices
            .iter()
            .zip(speeds)
            .map(|(device, speed)| Capacity { speed, bytes: device.memory_bytes, is_cpu: device.is_cpu })
            .collect())
    }

    /// The stage of each node.
    pub(crate) fn assign_stages(&self, graph: &Graph, capacities: &[Capacity]) -> Vec<usize> {
        if self.has_manual_stages { manual_pipeline::named_stages(graph) } else { balanced_stages(graph, capacities) }
    }

    /// Logs a warning, unless one of its kind has been logged before.
    pub(crate) fn warn_once(&self, warning: &Warning) {
        if self.warned.lock().insert(warning.kind) {
            log::warn!("{}", warning.message);
        }
    }
}

impl Backend for Parallel {
    fn device(&self) -> DeviceInfo {
        let ids: Vec<_> = self.group.devices.iter().map(|device| &*device.id).collect();
        let split = self.mesh.map_or("auto".into(), |mesh| mesh.to_string());
        let local: Vec<_> = self.group.local_ranks.iter().map(|local| local.device().device()).collect();
        let mut info = DeviceInfo::new(ids.join(","), format!("split: {split}"), local[0].kind);
        info.f16 = local.iter().all(|device| device.f16);
        info.f64 = local.iter().all(|device| device.f64);
        info
    }

    /// The memory of this process's first device.
    fn memory(&self) -> Memory {
        self.group.local_ranks[0].device().memory()
    }

    /// Each device has its own fallbacks.
    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn copies_weights(&self) -> bool {
        true
    }

    /// The other ranks would not join in a second attempt.
    fn can_retry(&self) -> bool {
        false
    }

    fn fresh_seed(&self) -> Result<u64> {
        self.group.broadcast_seed(self.group.local_ranks[0].device().fresh_seed()?)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(ParallelExecutable::new(self, graph, options)?))
    }
}
