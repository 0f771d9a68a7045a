//! Runs a model whose weights do not fit its GPU: further GPUs take what they can, and the CPU the rest.

use std::sync::Arc;

use ferrule_compiler::cost::weight_bytes;
use ferrule_compiler::partition::Target;
use ferrule_compiler::passes::weights;
use ferrule_compiler::placement::{Offload, offload};
use ferrule_graph::{DType, Graph, Node, Op};

use super::BackendList;
use crate::{Backend, DeviceKind, Error, Options, Precision, Result};

/// Weights that take no more than this part of a device's memory all stay there.
const MAX_FILL: f64 = 0.9;
/// Otherwise they get this part. The rest is for activations and KV caches.
const OFFLOADED_FILL: f64 = 0.85;
/// Packing may enlarge weights. So if a device runs out of memory, it gets this part of what it had, a few times over.
const RETREAT: f64 = 0.7;
const MAX_RETREATS: usize = 4;

/// Devices, and the nodes that each runs.
pub(super) struct Placement {
    /// Each with its fallbacks.
    pub(super) backends: Vec<Arc<dyn Backend>>,
    /// The device of each node. A weight has none: each device that reads it makes its own.
    devices: Vec<Option<usize>>,
}

/// One device of a placement.
pub(super) struct PlacedDevice<'a>(&'a Placement, usize);

impl Target for PlacedDevice<'_> {
    fn device_id(&self) -> String {
        self.0.backends[self.1].device().id
    }

    fn supports(&self, node: Node<'_>) -> bool {
        !node.has_strings() && self.0.devices[node.index()].is_none_or(|device| device == self.1)
    }
}

impl Placement {
    fn new(graph: &Graph, offload: &Offload, gpus: &[Gpu], host: &Arc<dyn Backend>) -> Result<Self> {
        let mut backends: Vec<Arc<dyn Backend>> = Vec::new();
        for Gpu { backend, .. } in gpus {
            let lane = backend.lane(0).unwrap_or_else(|| backend.clone());
            backends.push(Arc::new(BackendList::new([lane, host.clone()])?));
        }
        backends.push(Arc::new(BackendList::new([host.lane(0).unwrap_or_else(|| host.clone())])?));
        let mut is_weight = weights(graph);
        for view in graph.nodes().filter(|node| matches!(node.op(), Op::View(_))) {
            is_weight[view.index()] = is_weight[view.input(0).index()];
        }
        let devices = offload.devices.iter().zip(is_weight);
        Ok(Self { backends, devices: devices.map(|(&device, is_weight)| (!is_weight).then_some(device)).collect() })
    }

    pub(super) fn targets(&self) -> Vec<PlacedDevice<'_>> {
        (0..self.backends.len()).map(|number| PlacedDevice(self, number)).collect()
    }
}

struct Gpu {
    backend: Arc<dyn Backend>,
    /// The bytes of weights that it is to take, as the graph stores them.
    capacity: f64,
}

/// The memory that a model's weights could have. What this process holds already is taken to be the same weights, which another
/// variant or session has packed. It is rounded, so that those get the same placement.
fn available_bytes(backend: &dyn Backend) -> f64 {
    let memory = backend.memory();
    let Some(total) = memory.total else { return f64::INFINITY };
    let available = memory.free.map_or(total, |free| free.saturating_add(memory.used.unwrap_or(0)).min(total));
    (available - available % (total / 64).max(1)) as f64
}

/// Has `compile` put all of a graph on the first backend, or else as much as there is room for.
pub(super) fn compile_to_fit<T>(
    graph: &Graph,
    backends: &[Arc<dyn Backend>],
    options: &Options,
    compile: impl Fn(Option<&Placement>) -> Result<T>,
) -> Result<T> {
    if backends.len() == 1 || options.strict {
        return compile(None);
    }
    let first = backends[0].device();
    let (hosts, others): (Vec<_>, Vec<_>) = backends.iter().partition(|own| own.device().kind == DeviceKind::Cpu);
    let stored: f64 = graph.nodes().map(weight_bytes).sum();
    let Some(&host) = hosts.first().filter(|_| first.kind != DeviceKind::Cpu && stored > 0.0) else {
        return compile(None);
    };
    let is_halved = matches!(options.precision, Precision::F16 | Precision::Bf16);
    let floats: f64 = graph.nodes().filter(|node| node.dtype() == DType::F32).map(weight_bytes).sum();
    let packed = if is_halved { stored - floats / 2.0 } else { stored };
    let capacity = |available: f64| OFFLOADED_FILL * available * stored / packed;

    let mut failure = None;
    // An integrated GPU often has more memory than it reports.
    if first.kind == DeviceKind::IntegratedGpu || packed <= MAX_FILL * available_bytes(&*backends[0]) {
        match compile(None) {
            Err(error @ Error::OutOfMemory { .. }) => failure = Some(error),
            outcome => return outcome,
        }
    }
    let mut gpus: Vec<Gpu> = Vec::new();
    for backend in others.into_iter().cloned().chain(backends[0].spares()) {
        if gpus.iter().all(|gpu| gpu.backend.device().id != backend.device().id) {
            gpus.push(Gpu { capacity: capacity(available_bytes(&*backend)), backend });
        }
    }
    let mut retreats = 0;
    loop {
        if let Some(error) = failure {
            let is_full = |gpu: &&mut Gpu| matches!(&error, Error::OutOfMemory { device, .. } if *device == gpu.backend.device().id);
            let Some(full) = gpus.iter_mut().find(is_full).filter(|_| retreats < MAX_RETREATS) else {
                return Err(error);
            };
            let free = full.backend.memory().free.map_or(f64::INFINITY, |free| free as f64);
            full.capacity = capacity(free).min(RETREAT * full.capacity.min(stored));
            retreats += 1;
        }
        let offload = offload(graph, &gpus.iter().map(|gpu| gpu.capacity).collect::<Vec<_>>());
        let placement = Placement::new(graph, &offload, &gpus, host)?;
        match compile(Some(&placement)) {
            Err(error @ Error::OutOfMemory { .. }) => failure = Some(error),
            outcome => return outcome.inspect(|_| log::warn!("{}", describe(&offload, &placement))),
        }
    }
}

fn describe(offload: &Offload, placement: &Placement) -> String {
    let ids: Vec<String> = placement.backends.iter().map(|backend| backend.device().id).collect();
    let used = ids.iter().zip(&offload.weight_bytes).filter(|(_, bytes)| **bytes > 0.0);
    let shares: Vec<String> = used.map(|(id, bytes)| format!("{:.1} MB on {id}", bytes / 1e6)).collect();
    let order = if offload.moves_experts { ", which takes experts first" } else { "" };
    format!("the model's weights do not fit {}, so there are {}{order}", ids[0], shares.join(" and "))
}
