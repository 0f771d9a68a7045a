//! The CPU and the Vulkan devices, under Burn's traits.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::sync::OnceLock;

use burn_backend::{Device, DeviceId, DeviceOps};
use ferrule_api::{Error, Options, Result};

use crate::lazy::Engine;

/// The environment variable that names the default device.
const DEVICE_VARIABLE: &str = "FERRULE_DEVICE";

/// The device that holds a tensor and runs its operations.
///
/// Parsing `auto`, `cpu`, `vulkan` or `vulkan:N` opens a device, or says why it cannot. The default is the one that
/// `FERRULE_DEVICE` names, and else `auto`: the best real GPU, or the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FerruleDevice {
    /// The host's processor.
    Cpu,
    /// The one that `ferrule devices` lists as `vulkan:N`.
    Vulkan(u16),
}

impl FerruleDevice {
    /// Sets the CPU's number of threads and the compiler options, for all later work on this device.
    ///
    /// By default the CPU has a thread for each core, and a device is [strict](Options::strict): no work falls back
    /// to the CPU.
    pub fn configure(self, threads: Option<NonZeroUsize>, options: Options) -> Result<()> {
        Engine::reopen(self, threads, options)
    }

    /// The device with this [`id`](ferrule_api::runtime::DeviceInfo::id).
    pub(crate) fn from_name(id: &str) -> Option<Self> {
        if id == "cpu" { Some(Self::Cpu) } else { id.strip_prefix("vulkan:")?.parse().ok().map(Self::Vulkan) }
    }
}

impl FromStr for FerruleDevice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if !matches!(name, "auto" | "vulkan") && Self::from_name(name).is_none() {
            return Err(Error::DeviceUnavailable {
                name: name.into(),
                reason: "expected auto, cpu, vulkan or vulkan:N".into(),
            });
        }
        Ok(Engine::by_name(name)?.device)
    }
}

/// # Panics
/// If `FERRULE_DEVICE` names a device that cannot be opened.
impl Default for FerruleDevice {
    fn default() -> Self {
        static DEFAULT: OnceLock<FerruleDevice> = OnceLock::new();
        *DEFAULT.get_or_init(|| {
            let name = std::env::var(DEVICE_VARIABLE).ok().filter(|name| !name.is_empty());
            name.as_deref().unwrap_or("auto").parse().unwrap_or_else(|error| panic!("no default device: {error}"))
        })
    }
}

impl fmt::Display for FerruleDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Vulkan(index) => write!(f, "vulkan:{index}"),
        }
    }
}

impl From<FerruleDevice> for DeviceId {
    fn from(device: FerruleDevice) -> Self {
        match device {
            FerruleDevice::Cpu => Self::new(0, 0),
            FerruleDevice::Vulkan(index) => Self::new(1, index),
        }
    }
}

impl Device for FerruleDevice {
    fn from_id(id: DeviceId) -> Self {
        if id.type_id == 0 { Self::Cpu } else { Self::Vulkan(id.index_id) }
    }

    fn to_id(&self) -> DeviceId {
        (*self).into()
    }
}

impl DeviceOps for FerruleDevice {}
