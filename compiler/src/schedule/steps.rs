//! Which kernels can run as one step, and which do the same work.

use std::collections::HashMap;
use std::ops::Range;

use super::{Kernel, Operand, Schedule};

/// The most maps in a step, and the most operands and outputs that they have together.
const MAX_MAPS: usize = 8;
const MAX_OPERANDS: usize = 24;

/// Cuts the kernels into runs of maps of which none reads what another writes, and single kernels.
pub(super) fn steps(kernels: &[Kernel]) -> Vec<Range<usize>> {
    let mut steps: Vec<Range<usize>> = Vec::new();
    for (position, kernel) in kernels.iter().enumerate() {
        let joins = |step: &&mut Range<usize>| {
            let all = &kernels[step.start..=position];
            let is_written =
                |read: &Operand| all.iter().flat_map(|other| &other.outputs).any(|output| output.buffer == read.buffer);
            let is_small = all.len() <= MAX_MAPS && all.iter().flat_map(Kernel::touches).count() <= MAX_OPERANDS;
            all.iter().all(|kernel| kernel.op.is_none()) && is_small && !kernel.reads().any(is_written)
        };
        match steps.last_mut().filter(joins) {
            Some(step) => step.end += 1,
            None => steps.push(position..position + 1),
        }
    }
    steps
}

/// For each kernel, the first that differs from it only in its buffers.
pub(super) fn duplicates<'s>(schedule: &'s Schedule) -> Vec<usize> {
    let form = |operand: &Operand| {
        let buffer = &schedule.buffers[operand.buffer];
        (Operand { buffer: 0, ..operand.clone() }, &buffer.len, buffer.is_weight())
    };
    let mut firsts = HashMap::new();
    let first = |(position, kernel): (usize, &'s Kernel)| {
        let parts = kernel
            .parts()
            .map(|part| (&part.op, &part.program, &part.shape, part.operands.len(), part.needs_plain_sums));
        *firsts.entry((parts.collect::<Vec<_>>(), kernel.touches().map(form).collect::<Vec<_>>())).or_insert(position)
    };
    schedule.kernels.iter().enumerate().map(first).collect()
}
