//! The profiled form of a plan, in which kernels run one at a time between readings of the device's clock.

use std::sync::Arc;
use std::time::Duration;

use ferrule_runtime::{Event, EventKind, KernelInfo};

use super::submissions::{StepWork, Submission, split_into_submissions};
use crate::dispatches::Dispatches;
use crate::driver::{Commands, Device, Recorder, Timestamps};
use crate::error::Result;

pub(super) struct Timing {
    pub(super) submissions: Vec<Commands>,
    /// Before the upload, before each step, before the download, and at the end.
    timestamps: Timestamps,
    last: usize,
}

impl Timing {
    pub(super) fn new(device: &Arc<Device>, dispatches: &Dispatches, steps: &[StepWork]) -> Result<Self> {
        let last = steps.len() + 2;
        let timestamps = Timestamps::new(device, last + 1)?;
        let record = |submission| {
            let mut commands = Commands::new(device)?;
            commands.record(|recorder| {
                match submission {
                    Submission::Steps(range) => {
                        for step in range {
                            recorder.timestamp(&timestamps, step + 1);
                            dispatches.record(recorder, steps[step].launches.clone());
                            recorder.kernel_barrier();
                        }
                    }
                    Submission::Slice { step, launch, columns, row } => {
                        if launch == steps[step].launches.start && row == 0 {
                            recorder.timestamp(&timestamps, step + 1);
                        }
                        dispatches.record_row(recorder, launch, columns, row);
                        recorder.kernel_barrier();
                    }
                }
                recorder.host_barrier();
            })?;
            Ok(commands)
        };
        let submissions = split_into_submissions(steps, 0..steps.len(), &device.adapter.limits, |launch| {
            dispatches.workgroups(launch)
        });
        Ok(Self { submissions: submissions.into_iter().map(record).collect::<Result<_>>()?, timestamps, last })
    }

    pub(super) fn begin(&self, recorder: &mut Recorder<'_>) {
        recorder.timestamp(&self.timestamps, 0);
    }

    pub(super) fn before_download(&self, recorder: &mut Recorder<'_>) {
        recorder.timestamp(&self.timestamps, self.last - 1);
    }

    pub(super) fn end(&self, recorder: &mut Recorder<'_>) {
        recorder.timestamp(&self.timestamps, self.last);
    }

    /// The events of the run just finished. `host` is the host's part of the upload and of the download, and `bytes`
    /// is what they moved.
    pub(super) fn events(
        &self,
        steps: &[StepWork],
        infos: &[KernelInfo],
        host: [Duration; 2],
        bytes: [usize; 2],
    ) -> Result<Vec<Event>> {
        let mut durations = self.timestamps.intervals()?;
        durations[0] += host[0];
        durations[self.last - 1] += host[1];
        let mut work = vec![(EventKind::Upload, (0, bytes[0] as u64))];
        work.extend(steps.iter().zip(infos).map(|(step, info)| (EventKind::Kernel(info.clone()), step.cost)));
        work.push((EventKind::Download, (0, bytes[1] as u64)));
        let mut events = Vec::new();
        let mut start = Duration::ZERO;
        for ((kind, cost), duration) in work.into_iter().zip(durations) {
            events.push(Event::new(kind, start, duration, cost));
            start += duration;
        }
        Ok(events)
    }
}
