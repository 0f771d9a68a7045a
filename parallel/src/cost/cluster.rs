//! The speeds of devices and of the links between them, and the TOML file that describes them.

use std::str::FromStr;

use ferrule_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

/// A description with more devices than this is taken for a typing mistake.
const MAX_DEVICES: usize = 4096;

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
    /// The speed of each rank's device while all of them work.
    pub devices: Vec<DeviceSpeed>,
    /// The speed of the first device while the others idle. It is higher if they share a processor or memory.
    pub alone: DeviceSpeed,
    /// How many neighbouring ranks share a machine.
    pub devices_per_node: usize,
    /// The link within a machine.
    pub inside: Link,
    /// The link between machines.
    pub between: Link,
    /// Whether a rank can compute while its tensors travel, as with MPI. That is assumed of a description.
    pub sends_in_background: bool,
    /// Whether the figures were measured, rather than read from a description.
    pub is_measured: bool,
}

/// How fast a device is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceSpeed {
    /// A name to show in reports.
    #[serde(default)]
    pub name: String,
    /// The rate of a large `f32` matmul, in GFLOP/s.
    pub gflops: f64,
    /// The rate of a 3×3 convolution, if it differs.
    pub conv_gflops: Option<f64>,
    /// The rate of attention, if it differs.
    pub attention_gflops: Option<f64>,
    /// The rate of a matmul whose operands are in half precision, if it differs. Convolutions and attention gain as much.
    pub half_gflops: Option<f64>,
    /// The rate of a matmul with quantised weights, if it differs from that.
    pub quantized_gflops: Option<f64>,
    /// Its memory bandwidth, in GB/s.
    pub gbps: f64,
    /// Its memory in GiB.
    pub memory_gib: f64,
    /// The rate of copies to and from the host, in GB/s. A CPU has none.
    pub host_gbps: Option<f64>,
    /// The overhead of launching a kernel, in microseconds.
    #[serde(default = "default_kernel_us")]
    pub kernel_us: f64,
    /// The overhead of a call, in microseconds.
    #[serde(default = "default_call_us")]
    pub call_us: f64,
    /// The standard deviation of its time for the same work, as a part of that time. Ranks that meet wait for the slowest.
    #[serde(default = "default_jitter")]
    pub jitter: f64,
}

fn default_jitter() -> f64 {
    0.02
}

fn default_kernel_us() -> f64 {
    3.0
}

fn default_call_us() -> f64 {
    30.0
}

impl DeviceSpeed {
    pub(super) fn memory_bytes(&self) -> f64 {
        self.memory_gib * f64::from(1 << 30)
    }

    pub(super) fn is_cpu(&self) -> bool {
        self.host_gbps.is_none()
    }

    /// How much longer than one of them the slowest of so many such devices takes. For a normal distribution, the largest of
    /// `n` draws lies about `√(2 ln n) − 0.6` deviations above the mean.
    pub(super) fn waiting_factor(&self, ranks: usize) -> f64 {
        1.0 + self.jitter * ((2.0 * (ranks as f64).ln()).sqrt() - 0.6).max(0.0)
    }

    /// The time to copy this many bytes to or from the host.
    pub(super) fn host_copy_seconds(&self, bytes: f64) -> f64 {
        self.host_gbps.map_or(0.0, |gbps| bytes / (gbps * 1e9))
    }
}

/// How fast ranks send tensors to each other, from host memory to host memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Link {
    /// The bandwidth of one sender, in GB/s.
    pub gbps: f64,
    /// The latency of a transfer, in microseconds.
    pub latency_us: f64,
}

impl Link {
    /// The time of one transfer.
    pub(super) fn seconds(self, bytes: f64) -> f64 {
        self.latency_us * 1e-6 + bytes / (self.gbps * 1e9)
    }
}

impl Cluster {
    /// The link between two ranks.
    pub(super) fn link(&self, a: usize, b: usize) -> Link {
        if a / self.devices_per_node == b / self.devices_per_node { self.inside } else { self.between }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClusterFile {
    nodes: Option<usize>,
    devices_per_node: usize,
    device: DeviceSpeed,
    inside: Link,
    between: Option<Link>,
}

fn invalid(reason: &str) -> Error {
    Error::Input(format!("the cluster is not valid: {reason}"))
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    match error.span().and_then(|span| text.get(..span.start)) {
        Some(before) if !before.is_empty() => {
            invalid(&format!("{} in line {}", error.message(), before.split('\n').count()))
        }
        _ => invalid(error.message()),
    }
}

fn are_figures_valid(device: &DeviceSpeed, inside: Link, between: Link) -> bool {
    let rates = [device.gflops, device.gbps, device.memory_gib, inside.gbps, between.gbps];
    let optional_rates =
        [device.conv_gflops, device.attention_gflops, device.half_gflops, device.quantized_gflops, device.host_gbps];
    let times = [device.kernel_us, device.call_us, device.jitter, inside.latency_us, between.latency_us];
    rates.iter().chain(optional_rates.iter().flatten()).all(|rate| (1e-6..1e12).contains(rate))
        && times.iter().all(|time| (0.0..1e9).contains(time))
}

impl FromStr for Cluster {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ClusterFile { nodes, devices_per_node, device, inside, between } =
            toml::from_str(text).map_err(|error| syntax_error(text, &error))?;
        let count = nodes.unwrap_or(1).saturating_mul(devices_per_node);
        if !(1..=MAX_DEVICES).contains(&count) {
            return Err(invalid(&format!("it must have 1 to {MAX_DEVICES} devices, not {count}")));
        }
        let between = match between {
            Some(link) => link,
            None if count == devices_per_node => inside,
            None => return Err(invalid("several nodes need the link `between`")),
        };
        if !are_figures_valid(&device, inside, between) {
            return Err(invalid("rates and memory must be positive, and times not negative"));
        }
        Ok(Self {
            devices: vec![device.clone(); count],
            alone: device,
            devices_per_node,
            inside,
            between,
            sends_in_background: true,
            is_measured: false,
        })
    }
}
