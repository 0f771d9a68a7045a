//! A run's time, by kernel and transfer.

use std::time::Duration;

use ferrule_runtime::{Event, EventKind, KernelInfo, Profile, Result, Session};

use crate::diagnosis;
use crate::inputs::Inputs;
use crate::timing::median;

/// Each figure is the median of this many runs.
const RUNS: usize = 5;

/// Where the time of a run goes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Breakdown {
    /// The wall-clock time of a run that is being profiled, which is a little slower than others.
    pub total: Duration,
    /// The kernels in the order in which they run.
    pub kernels: Vec<KernelTime>,
    /// Copying inputs to devices.
    pub upload: Duration,
    /// Copying outputs to the host.
    pub download: Duration,
    /// What limits the speed, in plain sentences.
    pub diagnosis: Vec<String>,
    /// The run of median length, event by event.
    pub profile: Profile,
}

/// One kernel of a [`Breakdown`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// The [`id`](ferrule_runtime::DeviceInfo::id) of the device that runs it.
    pub device: String,
    /// Its name and source nodes.
    pub kernel: KernelInfo,
    /// Its time by the device's own clock.
    pub time: Duration,
    /// The arithmetic that it stands for; a multiply-add is two.
    pub flops: u64,
    /// The bytes that it must read and write.
    pub bytes: u64,
}

impl KernelTime {
    /// Its rate of arithmetic in GFLOP/s.
    pub fn gflops(&self) -> f64 {
        self.flops as f64 / self.time.as_nanos().max(1) as f64
    }

    /// Its rate of reading and writing in GB/s.
    pub fn gbps(&self) -> f64 {
        self.bytes as f64 / self.time.as_nanos().max(1) as f64
    }
}

/// Profiles a few runs of a session that is warm for these inputs.
pub fn breakdown(session: &Session, inputs: &Inputs) -> Result<Breakdown> {
    let mut profiles = (0..RUNS).map(|_| Ok(session.profile(inputs.clone())?.1)).collect::<Result<Vec<_>>>()?;
    profiles.sort_by_key(|profile| profile.duration);
    let runs: Vec<Vec<_>> = profiles.iter().map(events).collect();
    let profile = &profiles[RUNS / 2];
    let mut breakdown = Breakdown { total: profile.duration, profile: profile.clone(), ..Breakdown::default() };
    for (index, &(device, event)) in runs[RUNS / 2].iter().enumerate() {
        let time = median(&mut runs.iter().filter_map(|run| Some(run.get(index)?.1.duration)).collect::<Vec<_>>());
        match &event.kind {
            EventKind::Kernel(kernel) => {
                let device = device.into();
                let kernel = kernel.clone();
                breakdown.kernels.push(KernelTime { device, kernel, time, flops: event.flops, bytes: event.bytes });
            }
            EventKind::Upload => breakdown.upload += time,
            EventKind::Download => breakdown.download += time,
            _ => {}
        }
    }
    breakdown.diagnosis = diagnosis::diagnose(&breakdown, &session.report().unwrap_or_default());
    Ok(breakdown)
}

/// Each event with its device.
fn events(profile: &Profile) -> Vec<(&str, &Event)> {
    profile.splits.iter().flat_map(|split| split.events.iter().map(|event| (&*split.device, event))).collect()
}
