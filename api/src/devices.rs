//! Listing devices, and opening them by name.

use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::runtime::{DeviceInfo, DeviceKind, Memory, Reference};
use crate::{Backend, Error, Result};

/// The CPU, then each Vulkan device. If a kind of device is unavailable, an error in its place says why.
pub fn devices() -> Vec<Result<(DeviceInfo, Memory)>> {
    let cpu = cpu(None).map(|cpu| (cpu.device(), cpu.memory()));
    let mut devices = vec![cpu];
    match gpu::list() {
        Ok(gpus) => devices.extend(gpus.into_iter().map(Ok)),
        Err(reason) => devices.push(Err(unavailable("vulkan", reason))),
    }
    devices
}

/// Opens devices by their comma-separated names, for [`Session::new`](crate::Session::new).
///
/// Each node of a model goes to the first device that runs it. If the list lacks the CPU, it is appended as a
/// fallback, which also takes the weights that do not fit a GPU. [`Options::strict`](crate::Options::strict) makes using
/// that fallback an error.
///
/// | Name | Device |
/// | --- | --- |
/// | `auto` | the best real GPU, else the CPU; never a software driver. Weights that do not fit go to the other GPUs first. If the GPU cannot compile or hold a model, or lacks its types, the CPU runs it, with a warning. |
/// | `cpu` | the CPU with `threads` threads, by default one for each physical core that the process may use |
/// | `vulkan` | the best Vulkan device, which may be a software driver |
/// | `vulkan:N` | the one that [`devices`] lists under that name |
/// | `reference` | the reference interpreter: slow, but simple enough to trust |
pub fn backends(names: &str, threads: Option<NonZeroUsize>) -> Result<Vec<Arc<dyn Backend>>> {
    let mut backends = Vec::new();
    for name in names.split(',') {
        backends.push(match open_unless_cpu(name.trim())? {
            Some(backend) => backend,
            None => cpu(threads)?,
        });
    }
    with_cpu_fallback(backends, threads)
}

/// Appends the CPU, unless the list has it.
pub(crate) fn with_cpu_fallback(
    mut backends: Vec<Arc<dyn Backend>>,
    threads: Option<NonZeroUsize>,
) -> Result<Vec<Arc<dyn Backend>>> {
    if cfg!(feature = "cpu") && backends.iter().all(|backend| backend.device().kind != DeviceKind::Cpu) {
        backends.push(cpu(threads)?);
    }
    Ok(backends)
}

fn unavailable(name: &str, reason: impl ToString) -> Error {
    Error::DeviceUnavailable { name: name.into(), reason: reason.to_string() }
}

/// Opens a device, unless its name stands for the CPU, whose threads depend on the other devices.
pub(crate) fn open_unless_cpu(name: &str) -> Result<Option<Arc<dyn Backend>>> {
    let index = name.strip_prefix("vulkan:").and_then(|index| index.parse().ok());
    match name {
        "cpu" => Ok(None),
        "reference" => Ok(Some(Arc::new(Reference))),
        "auto" => gpu::best_hardware(),
        _ if name == "vulkan" || index.is_some() => {
            gpu::open(index).map(Some).map_err(|reason| unavailable(name, reason))
        }
        _ => Err(unavailable(name, "expected auto, cpu, vulkan, vulkan:N or reference")),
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
    Err(unavailable("cpu", "ferrule-api was built without its feature `cpu`"))
}

#[cfg(feature = "vulkan")]
mod gpu {
    use std::sync::Weak;

    use ferrule_runtime::tensor_core::sync::Mutex;

    use super::*;
    use crate::vulkan::{self, Vulkan};

    /// What was asked for as a device was opened.
    #[derive(PartialEq)]
    struct Request {
        /// A forked process cannot use its parent's devices.
        process: u32,
        index: Option<usize>,
        options: vulkan::DeviceOptions,
        /// Whether the other GPUs may take weights that do not fit, and the CPU a model that this one cannot run.
        is_auto: bool,
    }

    /// The devices that are in use. Sessions on one of them share its weights, its shaders and its tensors.
    static OPEN: Mutex<Vec<(Request, Weak<Vulkan>)>> = Mutex::new(Vec::new());

    pub(super) fn list() -> Result<Vec<(DeviceInfo, Memory)>, vulkan::Error> {
        Vulkan::devices()
    }

    pub(super) fn open(index: Option<usize>) -> Result<Arc<dyn Backend>, vulkan::Error> {
        open_shared(index, false)
    }

    fn open_shared(index: Option<usize>, is_auto: bool) -> Result<Arc<dyn Backend>, vulkan::Error> {
        let key = Request { process: std::process::id(), index, options: vulkan::DeviceOptions::from_env()?, is_auto };
        let known = OPEN.lock().iter().filter(|(own, _)| *own == key).find_map(|(_, gpu)| gpu.upgrade());
        if let Some(gpu) = known.filter(|gpu| !gpu.is_lost()) {
            return Ok(gpu);
        }
        let fresh = Arc::new(Vulkan::open_with(index, &key.options)?);
        // The best device may be open already under its index, or the other way round.
        let is_alike = |(own, _): &&(Request, _)| own.process == key.process && own.options == key.options;
        let others: Vec<_> = OPEN.lock().iter().filter(is_alike).filter_map(|(_, gpu)| gpu.upgrade()).collect();
        let same = others.into_iter().find(|gpu| gpu.device().id == fresh.device().id && !gpu.is_lost());
        let gpu = Arc::new(same.unwrap_or(fresh).with_spares(Some(&key.options).filter(|_| is_auto)).optional(is_auto));
        let mut open = OPEN.lock();
        open.retain(|(own, _)| *own != key);
        open.push((key, Arc::downgrade(&gpu)));
        Ok(gpu)
    }

    /// The best hardware GPU, if there is one that can run kernels.
    pub(super) fn best_hardware() -> Result<Option<Arc<dyn Backend>>> {
        let is_hardware = |device: &DeviceInfo| device.kind != DeviceKind::SoftwareGpu;
        if !list().is_ok_and(|gpus| gpus.iter().any(|(device, _)| is_hardware(device))) {
            return Ok(None);
        }
        match open_shared(None, true) {
            Ok(gpu) if is_hardware(&gpu.device()) => Ok(Some(gpu)),
            Ok(_) => Ok(None),
            Err(error @ vulkan::Error::Validation(_)) => Err(unavailable("auto", error)),
            Err(error) => {
                log::warn!("{error}, so `auto` is the CPU");
                Ok(None)
            }
        }
    }
}

#[cfg(not(feature = "vulkan"))]
mod gpu {
    use super::*;

    const NOT_BUILT: &str = "this build has no GPU code; build it with `--features vulkan`";

    pub(super) fn list() -> Result<Vec<(DeviceInfo, Memory)>, &'static str> {
        Err(NOT_BUILT)
    }

    pub(super) fn open(_: Option<usize>) -> Result<Arc<dyn Backend>, &'static str> {
        Err(NOT_BUILT)
    }

    pub(super) fn best_hardware() -> Result<Option<Arc<dyn Backend>>> {
        Ok(None)
    }
}
