//! Devices and the links between them, as figures.

use std::str::FromStr;

use ferrule_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

/// More devices than this are a slip of the pen.
const MOST_DEVICES: usize = 4096;

/// Devices that were [measured](crate::Parallel::measure), or described in TOML:
///
/// ```
/// let cluster: ferrule_parallel::Cluster = "
///     nodes = 8
///     devices_per_node = 8
///     device = { name = 'a large GPU', gflops = 30000, gbps = 2500, memory_gib = 80, host_gbps = 20 }
///     inside = { gbps = 20, latency_us = 20 }
///     between = { gbps = 10, latency_us = 50 }
/// ".parse()?;
/// assert_eq!(cluster.devices.len(), 64);
/// # Ok::<(), ferrule_runtime::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// Each rank's device while all of them work.
    pub devices: Vec<DeviceSpeed>,
    /// The first one while the others rest, which is faster if they share a processor or memory.
    pub alone: DeviceSpeed,
    /// How many neighbouring ranks share a machine.
    pub devices_per_node: usize,
    /// The link within a machine.
    pub inside: Link,
    /// The link between machines.
    pub between: Link,
    /// Whether the figures were measured, and not described.
    pub is_measured: bool,
}

/// How fast a device is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceSpeed {
    /// For people.
    #[serde(default)]
    pub name: String,
    /// The rate of a large `f32` product, in GFLOP/s.
    pub gflops: f64,
    /// That of a 3×3 convolution, if it differs.
    pub conv_gflops: Option<f64>,
    /// That of attention, if it differs.
    pub attention_gflops: Option<f64>,
    /// The rate at which it reads its memory, in GB/s.
    pub gbps: f64,
    /// Its memory in GiB.
    pub memory_gib: f64,
    /// The rate of copies to and from the host, in GB/s. A CPU has none.
    pub host_gbps: Option<f64>,
    /// The least time of a kernel, in microseconds.
    #[serde(default = "usual_kernel")]
    pub kernel_us: f64,
    /// The least time of a call, in microseconds.
    #[serde(default = "usual_call")]
    pub call_us: f64,
}

fn usual_kernel() -> f64 {
    3.0
}

fn usual_call() -> f64 {
    30.0
}

/// How fast ranks hand tensors to each other, from host memory to host memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Link {
    /// What one rank sends, in GB/s.
    pub gbps: f64,
    /// The least time of a transfer, in microseconds.
    pub latency_us: f64,
}

impl Link {
    pub(super) fn seconds(self, transfers: f64, bytes: f64) -> f64 {
        transfers * self.latency_us * 1e-6 + bytes / (self.gbps * 1e9)
    }
}

impl Cluster {
    pub(super) fn link(&self, a: usize, b: usize) -> Link {
        if a / self.devices_per_node == b / self.devices_per_node { self.inside } else { self.between }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Described {
    nodes: Option<usize>,
    devices_per_node: usize,
    device: DeviceSpeed,
    inside: Link,
    between: Option<Link>,
}

impl FromStr for Cluster {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |reason: &str| Error::Input(format!("the cluster is not valid: {reason}"));
        let Described { nodes, devices_per_node, device, inside, between } = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).filter(|before| !before.is_empty());
            let line = before.map_or(String::new(), |before| format!(" in line {}", before.split('\n').count()));
            refuse(&format!("{}{line}", error.message()))
        })?;
        let count = nodes.unwrap_or(1).saturating_mul(devices_per_node);
        if !(1..=MOST_DEVICES).contains(&count) {
            return Err(refuse(&format!("it must have 1 to {MOST_DEVICES} devices, not {count}")));
        }
        let between = between.or((count == devices_per_node).then_some(inside));
        let between = between.ok_or_else(|| refuse("several nodes need the link `between`"))?;
        let DeviceSpeed {
            gflops, conv_gflops, attention_gflops, gbps, memory_gib, host_gbps, kernel_us, call_us, ..
        } = device;
        let mut rates = [gflops, gbps, memory_gib, inside.gbps, between.gbps]
            .into_iter()
            .chain([conv_gflops, attention_gflops, host_gbps].into_iter().flatten());
        let times = [kernel_us, call_us, inside.latency_us, between.latency_us];
        if !rates.all(|rate| (1e-6..1e12).contains(&rate)) || !times.iter().all(|time| (0.0..1e9).contains(time)) {
            return Err(refuse("rates and memory must be positive, and times not negative"));
        }
        Ok(Self {
            devices: vec![device.clone(); count],
            alone: device,
            devices_per_node,
            inside,
            between,
            is_measured: false,
        })
    }
}
