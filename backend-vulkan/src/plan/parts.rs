//! Cuts a run into parts that are submitted one by one, because a desktop resets a device on which one submission
//! takes more than a few seconds.

use std::ops::Range;

use crate::driver::Limits;
use crate::shader::grid;

/// The operations for each core after which a part ends: a tenth of a second on a slow device.
const PART_FLOPS: u64 = 1 << 31;
/// What moving a byte counts for.
const FLOPS_A_BYTE: u64 = 16;
/// A slice has at least so many workgroups for each core, lest the device idle.
const LEAST_WORKGROUPS: usize = 4;

/// A step of the schedule.
pub(super) struct Stretch {
    /// Its flops and bytes.
    pub(super) cost: (u64, u64),
    pub(super) launches: Range<usize>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Part {
    /// Some steps.
    Whole(Range<usize>),
    /// One row of the grid of one of a step's launches.
    Slice { step: usize, launch: usize, columns: u32, row: u32 },
}

/// Cuts the steps in `range` into runs that each stay within the budget, and a step beyond it into slices. `workgroups`
/// gives those of a launch.
pub(super) fn cut(
    steps: &[Stretch],
    range: Range<usize>,
    limits: &Limits,
    workgroups: impl Fn(usize) -> usize,
) -> Vec<Part> {
    let budget = PART_FLOPS * limits.cores as u64;
    let mut parts = Vec::new();
    let mut spent = 0u64;
    for step in range {
        let Stretch { cost: (flops, bytes), launches } = &steps[step];
        let cost = if launches.is_empty() { 0 } else { flops.saturating_add(bytes.saturating_mul(FLOPS_A_BYTE)) };
        spent = spent.saturating_add(cost);
        match parts.last_mut() {
            Some(Part::Whole(part)) if spent <= budget => part.end = step + 1,
            _ if cost <= budget => {
                parts.push(Part::Whole(step..step + 1));
                spent = cost;
            }
            // Any one of the launches may have most of the work.
            _ => parts.extend(launches.clone().flat_map(|launch| {
                let most = workgroups(launch) / (LEAST_WORKGROUPS * limits.cores);
                let [columns, rows] = grid(workgroups(launch), cost.div_ceil(budget).min(most as u64) as usize);
                (0..rows).map(move |row| Part::Slice { step, launch, columns, row })
            })),
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_their_budget() {
        let limits = Limits { cores: 10, ..crate::tests::VULKAN.context.device.adapter.limits };
        let costs = [3, 4, 5, 15, 1, 1].into_iter().enumerate();
        let steps: Vec<_> =
            costs.map(|(i, cost)| Stretch { cost: (cost * PART_FLOPS, 0), launches: i..i + 1 }).collect();
        let parts = cut(&steps, 0..6, &limits, |_| 600);
        let slice = |row| Part::Slice { step: 3, launch: 3, columns: 300, row };
        assert_eq!(parts, [Part::Whole(0..2), Part::Whole(2..3), slice(0), slice(1), Part::Whole(4..6)]);
    }
}
