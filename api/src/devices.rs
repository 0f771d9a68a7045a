//! Devices by name.

use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::runtime::{DeviceInfo, DeviceKind, Memory, Reference};
use crate::{Backend, Error, Result};

/// The CPU, then each Vulkan device. Where a kind of device is absent, an error in its place says why.
pub fn devices() -> Vec<Result<(DeviceInfo, Memory)>> {
    let cpu = cpu(None).map(|cpu| (cpu.device(), cpu.memory()));
    let gpus = gpu::list()
        .map_or_else(|absence| vec![Err(refusal("vulkan", absence))], |gpus| gpus.into_iter().map(Ok).collect());
    std::iter::once(cpu).chain(gpus).collect()
}

/// Opens devices by their comma-separated names, for [`Session::new`](crate::Session::new).
///
/// Each node of a model goes to the first device that runs it. Unless the list has the CPU, that is added as the
/// last resort, which [`Options::strict`](crate::Options::strict) forbids to use.
///
/// | Name | Device |
/// | --- | --- |
/// | `auto` | the best real GPU, else the CPU; never a software driver |
/// | `cpu` | the CPU with `threads` threads, by default one for each physical core that the process may use |
/// | `vulkan` | the best Vulkan device, which may be a software driver |
/// | `vulkan:N` | the one that [`devices`] lists under that name |
/// | `reference` | the reference interpreter: slow, and plainly right |
pub fn backends(names: &str, threads: Option<NonZeroUsize>) -> Result<Vec<Arc<dyn Backend>>> {
    let open = |name: &str| open_unless_cpu(name.trim())?.map_or_else(|| cpu(threads), Ok);
    with_last_resort(names.split(',').map(open).collect::<Result<_>>()?, threads)
}

pub(crate) fn with_last_resort(
    mut backends: Vec<Arc<dyn Backend>>,
    threads: Option<NonZeroUsize>,
) -> Result<Vec<Arc<dyn Backend>>> {
    if cfg!(feature = "cpu") && backends.iter().all(|backend| backend.device().kind != DeviceKind::Cpu) {
        backends.push(cpu(threads)?);
    }
    Ok(backends)
}

fn refusal(name: &str, reason: impl ToString) -> Error {
    Error::DeviceUnavailable { name: name.into(), reason: reason.to_string() }
}

/// Opens a device, unless its name stands for the CPU, whose threads depend on the other devices.
pub(crate) fn open_unless_cpu(name: &str) -> Result<Option<Arc<dyn Backend>>> {
    let index = name.strip_prefix("vulkan:").and_then(|index| index.parse().ok());
    match name {
        "cpu" => Ok(None),
        "reference" => Ok(Some(Arc::new(Reference))),
        "auto" => gpu::real().transpose(),
        _ if name == "vulkan" || index.is_some() => gpu::open(index).map(Some).map_err(|reason| refusal(name, reason)),
        _ => Err(refusal(name, "expected auto, cpu, vulkan, vulkan:N or reference")),
    }
}

fn cpu(threads: Option<NonZeroUsize>) -> Result<Arc<dyn Backend>> {
    Ok(cpus(1, threads)?.remove(0))
}

#[cfg(feature = "cpu")]
pub(crate) fn cpus(count: usize, threads: Option<NonZeroUsize>) -> Result<Vec<Arc<dyn Backend>>> {
    let cpus = crate::cpu::Cpu::several(count, threads.map(NonZeroUsize::get))?;
    Ok(cpus.into_iter().map(|cpu| Arc::new(cpu) as _).collect())
}

#[cfg(not(feature = "cpu"))]
pub(crate) fn cpus(_: usize, _: Option<NonZeroUsize>) -> Result<Vec<Arc<dyn Backend>>> {
    Err(refusal("cpu", "ferrule-api was built without its feature `cpu`"))
}

#[cfg(feature = "vulkan")]
mod gpu {
    use super::*;
    use crate::vulkan::{self, Vulkan};

    pub(super) fn list() -> Result<Vec<(DeviceInfo, Memory)>, vulkan::Error> {
        Vulkan::devices()
    }

    pub(super) fn open(index: Option<usize>) -> Result<Arc<dyn Backend>, vulkan::Error> {
        Ok(Arc::new(index.map_or_else(Vulkan::new, Vulkan::open)?))
    }

    /// The best GPU, if there is a real one that can run kernels.
    pub(super) fn real() -> Option<Result<Arc<dyn Backend>>> {
        let is_real = |device: &DeviceInfo| device.kind != DeviceKind::SoftwareGpu;
        list().ok()?.iter().find(|(device, _)| is_real(device))?;
        match open(None) {
            Ok(gpu) => is_real(&gpu.device()).then_some(Ok(gpu)),
            Err(vulkan::Error::Unsuitable { .. }) => None,
            Err(error) => Some(Err(refusal("auto", error))),
        }
    }
}

#[cfg(not(feature = "vulkan"))]
mod gpu {
    use super::*;

    const ABSENT: &str = "this build has no GPU code; build it with `--features vulkan`";

    pub(super) fn list() -> Result<Vec<(DeviceInfo, Memory)>, &'static str> {
        Err(ABSENT)
    }

    pub(super) fn open(_: Option<usize>) -> Result<Arc<dyn Backend>, &'static str> {
        Err(ABSENT)
    }

    pub(super) fn real() -> Option<Result<Arc<dyn Backend>>> {
        None
    }
}
