//! Measures what the [cost models](crate::lower) need to know of a device, once for each driver.
//!
//! All figures are ratios of times at one clock, so they are the same on a GPU that is idle and on one that is warm. They
//! choose kernels, and so the order of sums. So they are rounded coarsely, and kept in the disk cache.

#![allow(unsafe_code, reason = "submits commands")]

use std::sync::Arc;

use ferrule_runtime::Options;
use ferrule_runtime::cache::Kind;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use crate::access::{Memory, View};
use crate::dispatches::Dispatches;
use crate::driver::{Buffer, Commands, Device, Fence, Limits, Location, Timestamps};
use crate::error::Result;
use crate::kernels::coopmat::peak::Peak;
use crate::shader::{Launch, Pipelines};

/// The threads of a workgroup that keeps a core busy by itself, and enough of those for the largest device.
const THREADS: usize = 512;
const WORKGROUPS: usize = 1024;
/// Enough for an integrated GPU. On the slowest, more would take long enough to wake the watchdog.
const INTEGRATED_WORKGROUPS: usize = 128;
/// The fastest of so many rounds counts, since other work may share the device.
const ROUNDS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rates {
    /// The device's rate of multiply-adds over that of one workgroup.
    pub(crate) cores: f32,
    /// The rate of its tensor cores over that of its multiply-adds, or 1 without them.
    pub(crate) coopmat_speedup: f32,
}

impl Rates {
    pub(crate) fn of(device: &Arc<Device>, options: &Options) -> Result<Self> {
        let adapter = &device.adapter;
        let key = format!("rates of {} {} {:?}", adapter.name, adapter.driver, adapter.fragment());
        let stored = options.cache.get(Kind::Tuning, key.as_bytes());
        let stored: Option<[f32; 2]> = stored.and_then(|bytes| bytemuck::try_pod_read_unaligned(&bytes).ok());
        if let Some([cores, coopmat_speedup]) = stored {
            return Ok(Self { cores, coopmat_speedup });
        }
        let rates = Self::measure(device, options)?;
        log::debug!("the device's rates are {rates:?}");
        options.cache.put(Kind::Tuning, key.as_bytes(), bytemuck::bytes_of(&[rates.cores, rates.coopmat_speedup]));
        Ok(rates)
    }

    /// The device's limits with these in place of guesses.
    pub(crate) fn applied_to(self, limits: Limits) -> Limits {
        let snapped = |value: f32, reference: f32| reference * (value / reference).log2().round().exp2();
        Limits {
            cores: if limits.knows_cores { limits.cores } else { snapped(self.cores.clamp(1.0, 512.0), 1.0) as usize },
            coopmat_speedup: snapped(self.coopmat_speedup.clamp(1.0, 64.0), limits.coopmat_speedup as f32).into(),
            ..limits
        }
    }

    fn measure(device: &Arc<Device>, options: &Options) -> Result<Self> {
        let adapter = &device.adapter;
        let buffer = Buffer::new(device, size_of::<f32>(), Location::Device)?;
        let sink = View { region: buffer.region(), dtype: DType::F32, layout: Layout::dense(&[1]) };
        let workgroup_threads = THREADS.min(adapter.limits.workgroup_threads);
        let many = match adapter.kind {
            _ if adapter.limits.software => 4,
            ash::vk::PhysicalDeviceType::DISCRETE_GPU => WORKGROUPS,
            _ => INTEGRATED_WORKGROUPS,
        };
        let mut launches = Vec::new();
        let mut work = Vec::new();
        for (iterations, fragment, workgroups) in [(1024, None, 1), (128, None, many), (8, adapter.fragment(), many)] {
            let kernel = Peak { iterations, zero: 0.0, sink: Memory::writing(&sink, 1), workgroup_threads, fragment };
            work.push((kernel.multiply_adds() * workgroups) as f64);
            launches.push(Launch::new(kernel, workgroups).with_subgroups(fragment.is_some()));
        }
        let pipelines = Pipelines::new(device.clone()).get(&launches.iter().collect::<Vec<_>>(), options)?;
        let dispatches = Dispatches::new(device, &launches, pipelines.into_iter())?;

        let count = ROUNDS * launches.len();
        let timestamps = Timestamps::new(device, count + 1)?;
        let mut commands = Commands::new(device)?;
        commands.record(|recorder| {
            dispatches.record_arguments(recorder);
            for number in 0..count {
                let launch = number % launches.len();
                recorder.timestamp(&timestamps, number);
                dispatches.record(recorder, launch..launch + 1);
                recorder.kernel_barrier();
            }
            recorder.timestamp(&timestamps, count);
        })?;
        // SAFETY: the dispatches, the buffer and the timestamps are alive, and the kernels touch only that buffer.
        unsafe { Fence::new(device)?.run([&commands]) }?;

        let times = timestamps.intervals()?;
        let [one, all, coopmat] = std::array::from_fn(|launch| {
            let fastest = times.iter().skip(launch).step_by(launches.len()).min().copied().unwrap_or_default();
            work[launch] / fastest.as_nanos().max(1) as f64
        });
        let coopmat_speedup = if adapter.fragment().is_some() { (coopmat / all) as f32 } else { 1.0 };
        Ok(Self { cores: (all / one) as f32, coopmat_speedup })
    }
}
