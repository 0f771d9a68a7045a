//! Descriptions, as dictionaries with the fields of the classes in `ferrule.reports`.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrule_api::graph::{self, Dim, Origin};
use ferrule_api::measure::{self, Breakdown, KernelTime};
use ferrule_api::runtime::{self, DeviceInfo, DeviceKind, EventKind, Memory};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::types;

#[derive(IntoPyObject)]
pub(crate) struct Device {
    id: String,
    name: String,
    is_gpu: bool,
    features: Vec<String>,
    total_memory: Option<u64>,
    free_memory: Option<u64>,
    is_discrete: bool,
}

impl Device {
    pub(crate) fn new((device, memory): (DeviceInfo, Memory)) -> Self {
        let DeviceInfo { id, name, kind, features, .. } = device;
        let is_gpu = matches!(kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu);
        let is_discrete = kind == DeviceKind::DiscreteGpu;
        Self { id, name, is_gpu, features, total_memory: memory.total, free_memory: memory.free, is_discrete }
    }
}

#[pyfunction]
pub(crate) fn devices(py: Python<'_>) -> Vec<Device> {
    py.detach(|| ferrule_api::devices().into_iter().flatten().map(Device::new).collect())
}

#[derive(IntoPyObject)]
enum Size {
    Fixed(usize),
    Free(Option<String>),
}

#[derive(IntoPyObject)]
pub(crate) struct Port {
    name: String,
    #[pyo3(item("type"))]
    ty: String,
    shape: Vec<Size>,
    optional: bool,
}

impl Port {
    pub(crate) fn new(port: &graph::Port) -> PyResult<Self> {
        let tensor = format!("tensor({})", port.dtype.map_or(Ok("undefined"), types::onnx_name)?);
        if let Some(keys) = &port.keys {
            let map = format!("map({},{tensor})", types::onnx_name(keys.dtype())?);
            let has_rows = port.shape.as_ref().is_some_and(|shape| shape.rank() == 2);
            let ty = if has_rows { format!("seq({map})") } else { map };
            return Ok(Self { name: port.name.clone(), ty, shape: Vec::new(), optional: port.optional });
        }
        let size = |dim: &Dim| match dim {
            Dim::Fixed(size) => Size::Fixed(*size),
            Dim::Free(label) if label.is_empty() => Size::Free(None),
            Dim::Free(label) => Size::Free(Some(label.clone())),
        };
        Ok(Self {
            name: port.name.clone(),
            ty: if port.sequence { format!("seq({tensor})") } else { tensor },
            shape: port.shape.iter().flatten().map(size).collect(),
            optional: port.optional,
        })
    }
}

#[derive(IntoPyObject)]
pub(crate) struct Split {
    device: String,
    is_fallback: bool,
    operators: BTreeMap<String, usize>,
    kernels: Vec<String>,
}

impl From<runtime::Partition> for Split {
    fn from(partition: runtime::Partition) -> Self {
        let mut operators = BTreeMap::new();
        for node in &partition.nodes {
            *operators.entry(node.operator().into()).or_default() += 1;
        }
        let kernels = partition.kernels.into_iter().map(|kernel| kernel.name).collect();
        Self { device: partition.device.id, is_fallback: partition.is_fallback, operators, kernels }
    }
}

#[derive(IntoPyObject)]
struct Kernel {
    name: String,
    device: String,
    nodes: Vec<String>,
    ms: f64,
    gflops: f64,
    gbps: f64,
}

#[derive(IntoPyObject)]
pub(crate) struct Profile {
    ms: f64,
    upload_ms: f64,
    download_ms: f64,
    kernels: Vec<Kernel>,
    diagnosis: Vec<String>,
    trace: String,
}

impl From<Breakdown> for Profile {
    fn from(breakdown: Breakdown) -> Self {
        let ms = |time: Duration| 1e3 * time.as_secs_f64();
        let kernel = |timed: &KernelTime| Kernel {
            name: timed.kernel.name.clone(),
            device: timed.device.clone(),
            nodes: timed.kernel.origins.iter().map(Origin::name).map(Into::into).collect(),
            ms: ms(timed.time),
            gflops: timed.gflops(),
            gbps: timed.gbps(),
        };
        Self {
            ms: ms(breakdown.total),
            upload_ms: ms(breakdown.upload),
            download_ms: ms(breakdown.download),
            kernels: breakdown.kernels.iter().map(kernel).collect(),
            trace: measure::chrome_trace([("run", &breakdown.profile)]),
            diagnosis: breakdown.diagnosis,
        }
    }
}

/// The name and the operator of each node.
pub(crate) fn nodes(origins: &[Origin]) -> Vec<(String, String)> {
    origins.iter().map(|origin| (origin.name().into(), origin.operator().into())).collect()
}

/// A kernel or a transfer. Times are in microseconds, from the start of its call.
#[derive(IntoPyObject)]
struct Event {
    name: String,
    device: String,
    nodes: Vec<(String, String)>,
    start: f64,
    duration: f64,
    flops: u64,
    bytes: u64,
}

/// Appends the events of a profile, if one was taken.
pub(crate) fn add_events(events: Option<&Bound<'_, PyList>>, profile: Option<runtime::Profile>) -> PyResult<()> {
    let Some((events, profile)) = events.zip(profile) else { return Ok(()) };
    for partition in profile.splits {
        for event in partition.events {
            let (name, nodes) = match event.kind {
                EventKind::Kernel(kernel) => (kernel.name, nodes(&kernel.origins)),
                transfer => (format!("{transfer:?}"), Vec::new()),
            };
            events.append(Event {
                name,
                device: partition.device.clone(),
                nodes,
                start: 1e6 * (partition.start + event.start).as_secs_f64(),
                duration: 1e6 * event.duration.as_secs_f64(),
                flops: event.flops,
                bytes: event.bytes,
            })?;
        }
    }
    Ok(())
}
