//! A plan's kernels as commands.
//!
//! The commands are cut into parts that are submitted one by one, because a desktop resets a device on which one
//! submission takes more than a few seconds.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::links::Link;
use super::timing::Timing;
use crate::dispatches::Dispatches;
use crate::driver::{Commands, Device, Pipeline, Region};
use crate::error::Result;
use crate::shader::Launch;

/// The operations for each core after which a part ends: a tenth of a second on a slow device.
const PART_FLOPS: u64 = 1 << 31;
/// What moving a byte counts for.
const FLOPS_A_BYTE: u64 = 16;

/// A step of the schedule.
#[derive(Clone)]
pub(super) struct Step {
    /// Its flops and bytes.
    pub(super) cost: (u64, u64),
    pub(super) launches: Range<usize>,
}

pub(super) struct Kernels {
    pub(super) steps: Vec<Step>,
    pub(super) launches: Vec<Launch>,
    /// One for each launch.
    pub(super) pipelines: Vec<Arc<Pipeline>>,
    /// The number of the first port that is an output.
    pub(super) first_output: usize,
}

pub(super) struct Recording {
    pub(super) links: Vec<Link>,
    pub(super) dispatches: Dispatches,
    /// Those before the first that changes the caller's state, if an index may be out of range, and the rest.
    parts: [Vec<Commands>; 2],
    /// Made for the first profile.
    pub(super) timing: Option<Timing>,
}

impl Recording {
    pub(super) fn new(device: &Arc<Device>, kernels: &Kernels, links: Vec<Link>, may_fail: bool) -> Result<Self> {
        // Barriers must know that a linked output is the memory of its input.
        let place = |region: Region| {
            let link = links.iter().find(|link| region.port() == Some(kernels.first_output + link.output));
            link.map_or(region, |link| Region::stand_in(link.input, region.len))
        };
        let linked = || kernels.launches.iter().map(|launch| launch.moved(place)).collect();
        let launches = if links.is_empty() { Cow::Borrowed(&kernels.launches[..]) } else { Cow::Owned(linked()) };
        let dispatches = Dispatches::new(device, &launches, &kernels.pipelines)?;
        let first_change = links.iter().map(|link| link.step).min().filter(|_| may_fail);
        let record = |launches| {
            let mut commands = Commands::new(device)?;
            commands.record(|recorder| {
                dispatches.record(recorder, launches);
                recorder.full_barrier();
                first_change.inspect(|_| recorder.host_barrier());
            })?;
            Ok(commands)
        };
        let budget = PART_FLOPS * device.adapter.limits.cores as u64;
        let all = |steps| cut(steps, budget).into_iter().map(record).collect::<Result<Vec<_>>>();
        let (harmless, rest) = kernels.steps.split_at(first_change.unwrap_or(0));
        let parts = [all(harmless)?, all(rest)?];
        Ok(Self { links, dispatches, parts, timing: None })
    }

    /// The parts that must end without a fault before the rest may run, so that a failed run changes nothing.
    pub(super) fn parts(&self) -> [&[Commands]; 2] {
        [&self.parts[0], &self.parts[1]]
    }
}

/// The launches of runs of `steps` that each stay within `budget`, or are one step.
fn cut(steps: &[Step], budget: u64) -> Vec<Range<usize>> {
    let (mut parts, mut spent) = (Vec::<Range<usize>>::new(), 0u64);
    for Step { cost: (flops, bytes), launches } in steps {
        let cost = flops.saturating_add(bytes.saturating_mul(FLOPS_A_BYTE));
        spent = spent.saturating_add(cost);
        match parts.last_mut().filter(|_| spent <= budget) {
            Some(part) => part.end = launches.end,
            None => {
                parts.push(launches.clone());
                spent = cost;
            }
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_their_budget_or_are_one_step() {
        let costs = [3, 4, 5, 30, 1, 1].into_iter().enumerate();
        let steps = Vec::from_iter(costs.map(|(i, flops)| Step { cost: (flops, 0), launches: 2 * i..2 * i + 2 }));
        assert_eq!(cut(&steps, 10), [0..4, 4..6, 6..8, 8..12]);
    }
}
