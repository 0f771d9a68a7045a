//! Splitting a model over named devices.

use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::devices::{cpus, open_unless_cpu, with_cpu_fallback};
use crate::parallel::{Parallel, Strategy};
use crate::{Backend, Result};

/// The named devices as one backend that splits a model over them. The names are those of
/// [`backends`](crate::backends), and may repeat. Each CPU device has `threads` threads, or else an equal share of the
/// cores.
///
/// ```
/// # #[cfg(all(feature = "onnx", feature = "cpu"))] {
/// use std::sync::Arc;
/// use ferrule_api::parallel::Strategy;
/// use ferrule_api::{DType, Model, Options, Session, Tensor, split};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../assets/upscaler.onnx");
/// let devices = split("cpu,cpu", None, Strategy::Pipeline)?;
/// let session = Session::new(Model::load(path)?, [Arc::new(devices) as _], Options::default())?;
/// assert_eq!(*session.run([("image", Tensor::zeros(DType::F32, [1, 3, 8, 8])?)])?[0].shape(), [1, 3, 24, 24]);
/// # }
/// # Ok::<(), ferrule_api::Error>(())
/// ```
pub fn split(names: &str, threads: Option<NonZeroUsize>, strategy: Strategy) -> Result<Parallel> {
    Parallel::new(open_each(names, threads)?, strategy)
}

/// Opens devices that are to work at the same time. Each gets a list of backends that ends with a CPU fallback.
pub(crate) fn open_each(names: &str, threads: Option<NonZeroUsize>) -> Result<Vec<Vec<Arc<dyn Backend>>>> {
    let opened = names.split(',').map(|name| open_unless_cpu(name.trim())).collect::<Result<Vec<_>>>()?;
    let count = opened.iter().filter(|device| device.is_none()).count();
    let mut cpus = if count > 0 { cpus(count, threads)? } else { Vec::new() }.into_iter();
    let mut devices = Vec::new();
    for device in opened {
        let backend = device.or_else(|| cpus.next()).expect("there is a CPU device for each name that stands for one");
        devices.push(with_cpu_fallback(vec![backend], threads)?);
    }
    Ok(devices)
}

/// Like [`split`], with one device in each MPI rank. Further names are its fallbacks. The ranks on a machine
/// share its cores, and with `auto` or `vulkan` they take its GPUs in turn.
#[cfg(feature = "mpi")]
pub fn split_across(
    mpi: &crate::parallel::collective::Mpi,
    names: &str,
    threads: Option<NonZeroUsize>,
    strategy: Strategy,
) -> Result<Parallel> {
    #[cfg(feature = "cpu")]
    let threads = threads.or(NonZeroUsize::new(crate::cpu::Cpu::threads_among(mpi.local_size())));
    let mut names: Vec<String> = names.split(',').map(|name| name.trim().into()).collect();
    if names[0] == "auto" || names[0] == "vulkan" {
        let devices: Vec<_> = crate::devices().into_iter().flatten().map(|(device, _)| device).collect();
        if let Some(gpu) = gpu_in_turn(&devices, mpi.local_rank()) {
            names[0] = gpu.id.clone();
        }
    }
    Parallel::across(mpi.clone(), crate::backends(&names.join(","), threads)?, strategy)
}

/// The GPU of a machine's rank number `local_rank`, if there are several to choose from. Only discrete ones are counted.
#[cfg(any(feature = "mpi", test))]
fn gpu_in_turn(devices: &[crate::runtime::DeviceInfo], local_rank: usize) -> Option<&crate::runtime::DeviceInfo> {
    let gpus: Vec<_> = devices.iter().filter(|device| device.kind == crate::runtime::DeviceKind::DiscreteGpu).collect();
    if gpus.len() > 1 { Some(gpus[local_rank % gpus.len()]) } else { None }
}

#[cfg(test)]
mod tests {
    use super::gpu_in_turn;
    use crate::runtime::DeviceInfo;
    use crate::runtime::DeviceKind::{Cpu, DiscreteGpu, IntegratedGpu, SoftwareGpu};

    #[test]
    fn the_ranks_of_a_machine_take_its_discrete_gpus_in_turn() {
        let kinds = [Cpu, IntegratedGpu, DiscreteGpu, SoftwareGpu, DiscreteGpu];
        let devices: Vec<_> =
            kinds.into_iter().enumerate().map(|(i, kind)| DeviceInfo::new(i.to_string(), "a device", kind)).collect();
        let chosen = [0, 1, 2].map(|rank| &*gpu_in_turn(&devices, rank).unwrap().id);
        assert_eq!(chosen, ["2", "4", "2"]);
        assert!(gpu_in_turn(&devices[..4], 1).is_none());
    }
}
