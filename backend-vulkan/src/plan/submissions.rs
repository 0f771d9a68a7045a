//! Divides a run into submissions, because a desktop's watchdog resets a device on which one takes more than a few
//! seconds.

use std::ops::Range;

use crate::driver::Limits;
use crate::shader::grid;

/// The FLOPs for each core after which a submission ends: a tenth of a second on a slow device.
const SUBMISSION_FLOPS: u64 = 1 << 31;
/// The FLOPs that moving one byte is counted as.
const FLOPS_PER_BYTE: u64 = 16;
/// A slice has at least this many workgroups for each core, so that it fills the device.
const MIN_WORKGROUPS_PER_CORE: usize = 4;

/// A step of the schedule.
pub(super) struct StepWork {
    /// Its flops and bytes.
    pub(super) cost: (u64, u64),
    pub(super) launches: Range<usize>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Submission {
    /// Some steps.
    Steps(Range<usize>),
    /// One row of the grid of one of a step's launches.
    Slice { step: usize, launch: usize, columns: u32, row: u32 },
}

impl StepWork {
    /// Its cost in FLOPs.
    fn weight(&self) -> u64 {
        let (flops, bytes) = self.cost;
        if self.launches.is_empty() { 0 } else { flops.saturating_add(bytes.saturating_mul(FLOPS_PER_BYTE)) }
    }
}

/// How often one submission may run all of `steps`.
pub(super) fn runs_per_submission(steps: &[StepWork], limits: &Limits) -> u64 {
    SUBMISSION_FLOPS * limits.cores as u64 / steps.iter().map(StepWork::weight).fold(1, u64::saturating_add)
}

/// Groups the steps in `range` into submissions that each stay within the budget, and slices a step that exceeds it.
/// `workgroups` gives the workgroups of a launch.
pub(super) fn split_into_submissions(
    steps: &[StepWork],
    range: Range<usize>,
    limits: &Limits,
    workgroups: impl Fn(usize) -> usize,
) -> Vec<Submission> {
    let budget = SUBMISSION_FLOPS * limits.cores as u64;
    let mut submissions = Vec::new();
    let mut spent = 0u64;
    for step in range {
        let launches = &steps[step].launches;
        let cost = steps[step].weight();
        spent = spent.saturating_add(cost);
        match submissions.last_mut() {
            Some(Submission::Steps(submission)) if spent <= budget => submission.end = step + 1,
            _ if cost <= budget => {
                submissions.push(Submission::Steps(step..step + 1));
                spent = cost;
            }
            // Any one of the launches may have most of the work.
            _ => {
                for launch in launches.clone() {
                    let max_slices = workgroups(launch) / (MIN_WORKGROUPS_PER_CORE * limits.cores);
                    let [columns, rows] =
                        grid(workgroups(launch), cost.div_ceil(budget).min(max_slices as u64) as usize);
                    submissions.extend((0..rows).map(|row| Submission::Slice { step, launch, columns, row }));
                }
            }
        }
    }
    submissions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submissions_stay_within_their_budget() {
        let limits = Limits { cores: 10, ..crate::tests::VULKAN.context.device.adapter.limits };
        let costs = [3, 4, 5, 15, 1, 1].into_iter().enumerate();
        let steps: Vec<_> =
            costs.map(|(i, cost)| StepWork { cost: (cost * SUBMISSION_FLOPS, 0), launches: i..i + 1 }).collect();
        let submissions = split_into_submissions(&steps, 0..6, &limits, |_| 600);
        let slice = |row| Submission::Slice { step: 3, launch: 3, columns: 300, row };
        assert_eq!(
            submissions,
            [Submission::Steps(0..2), Submission::Steps(2..3), slice(0), slice(1), Submission::Steps(4..6)]
        );
    }
}
