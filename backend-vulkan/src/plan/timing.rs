//! The profiled form of a plan, in which kernels run one at a time between readings of the device's clock.

use std::sync::Arc;
use std::time::Duration;

use ferrule_runtime::{Event, EventKind, KernelInfo};

use super::recording::Step;
use crate::dispatches::Dispatches;
use crate::driver::{Commands, Device, Recorder, Timestamps};
use crate::error::Result;

pub(super) struct Timing {
    pub(super) kernels: Commands,
    /// Before the upload, before each step, before the download, and at the end.
    timestamps: Timestamps,
    last: usize,
}

impl Timing {
    pub(super) fn new(device: &Arc<Device>, dispatches: &Dispatches, steps: &[Step]) -> Result<Self> {
        let last = steps.len() + 2;
        let (mut kernels, timestamps) = (Commands::new(device)?, Timestamps::new(device, last + 1)?);
        kernels.record(|recorder| {
            recorder.timestamp(&timestamps, 1);
            for (i, step) in steps.iter().enumerate() {
                dispatches.record(recorder, step.launches.clone());
                recorder.kernel_barrier();
                recorder.timestamp(&timestamps, i + 2);
            }
        })?;
        Ok(Self { kernels, timestamps, last })
    }

    pub(super) fn begin(&self, recorder: &mut Recorder<'_>) {
        recorder.timestamp(&self.timestamps, 0);
    }

    pub(super) fn end(&self, recorder: &mut Recorder<'_>) {
        recorder.timestamp(&self.timestamps, self.last);
    }

    /// The events of the run just finished. `host` is the host's part of the upload and of the download, and `bytes`
    /// is what they moved.
    pub(super) fn events(
        &self,
        steps: &[Step],
        infos: &[KernelInfo],
        host: [Duration; 2],
        bytes: [usize; 2],
    ) -> Result<Vec<Event>> {
        let mut durations = self.timestamps.intervals()?;
        durations[0] += host[0];
        durations[self.last - 1] += host[1];
        let kernels = steps.iter().zip(infos).map(|(step, info)| (EventKind::Kernel(info.clone()), step.cost));
        let all = [(EventKind::Upload, (0, bytes[0] as u64))].into_iter().chain(kernels);
        let mut clock = Duration::ZERO;
        let event = |((kind, cost), duration)| {
            clock += duration;
            Event::new(kind, clock - duration, duration, cost)
        };
        Ok(all.chain([(EventKind::Download, (0, bytes[1] as u64))]).zip(durations).map(event).collect())
    }
}
