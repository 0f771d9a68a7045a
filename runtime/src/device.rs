//! Descriptions of devices.

/// What a device is and can do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name by which users ask for it, such as `cpu` or `vulkan:0`.
    pub id: String,
    /// The product's name.
    pub name: String,
    /// What sort of device it is.
    pub kind: DeviceKind,
    /// Its SIMD level or tensor cores, driver and the like, in a few words each.
    pub features: Vec<String>,
    /// Whether it runs `F16` work.
    pub f16: bool,
    /// Whether it runs `F64` work.
    pub f64: bool,
}

impl DeviceInfo {
    /// A device with no optional features.
    pub fn new(id: impl Into<String>, name: impl Into<String>, kind: DeviceKind) -> Self {
        Self { id: id.into(), name: name.into(), kind, features: Vec::new(), f16: false, f64: false }
    }
}

/// What sort of device runs a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// A GPU with memory of its own.
    DiscreteGpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// A GPU driver that computes on the host's processor: for tests, never for speed.
    SoftwareGpu,
}

/// A device's memory in bytes, as far as it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// All of it.
    pub total: Option<u64>,
    /// What could still be allocated.
    pub free: Option<u64>,
    /// What this process holds through the backend.
    pub used: Option<u64>,
    /// The most that it has held.
    pub peak: Option<u64>,
}
