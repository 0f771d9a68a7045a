//! A run's time, by kernel and transfer.

use std::time::Duration;

use ferrule_runtime::{Event, EventKind, KernelInfo, Profile, Result, Session, Stream};

use crate::diagnosis;
use crate::inputs::Inputs;
use crate::timing::median;
use crate::timing::next_inputs;

/// Each time is the median of this many runs.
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
    /// The bottlenecks, in plain sentences.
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
    /// Its floating-point operations; a multiply-add counts as two.
    pub flops: u64,
    /// The bytes that it must read and write.
    pub bytes: u64,
}

impl KernelTime {
    /// Its arithmetic throughput in GFLOP/s.
    pub fn gflops(&self) -> f64 {
        self.flops as f64 / self.time.as_nanos().max(1) as f64
    }

    /// Its memory bandwidth in GB/s.
    pub fn gbps(&self) -> f64 {
        self.bytes as f64 / self.time.as_nanos().max(1) as f64
    }
}

/// Profiles a few runs of a session that has already run on inputs of these shapes.
pub fn breakdown(session: &Session, inputs: &Inputs) -> Result<Breakdown> {
    breakdown_of_steps(&mut Stream::new(session, &[("", ""); 0])?, inputs)
}

/// Like [`breakdown`], with each run a step of `stream`, as in [`time_steps`](crate::time_steps).
pub fn breakdown_of_steps(stream: &mut Stream, inputs: &Inputs) -> Result<Breakdown> {
    if stream.state().next().is_some() {
        // A KV cache is in its place on the device only after the second step.
        for _ in 0..2 {
            stream.run(next_inputs(stream, inputs)?)?;
        }
    }
    let session = &stream.session().clone();
    let mut profiles = Vec::new();
    for _ in 0..RUNS {
        let (_, profile) = stream.profile(next_inputs(stream, inputs)?)?;
        profiles.push(profile);
    }
    profiles.sort_by_key(|profile| profile.duration);
    let runs: Vec<Vec<_>> = profiles.iter().map(events).collect();
    let profile = &profiles[RUNS / 2];
    let mut breakdown = Breakdown { total: profile.duration, profile: profile.clone(), ..Breakdown::default() };
    for (index, &(device, event)) in runs[RUNS / 2].iter().enumerate() {
        let mut times: Vec<_> = runs.iter().filter_map(|run| run.get(index)).map(|(_, event)| event.duration).collect();
        let time = median(&mut times);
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
    profile
        .splits
        .iter()
        .flat_map(|partition| partition.events.iter().map(|event| (&*partition.device, event)))
        .collect()
}
