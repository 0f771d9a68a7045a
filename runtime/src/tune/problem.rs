//! Kernels that are tuned as one, and the keys under which their results are kept.

use std::collections::HashMap;
use std::fmt::Write;

use ferrule_graph::{Bindings, Size};
use xxhash_rust::xxh3::xxh3_64;

use crate::Result;
use crate::schedule::{Kernel, Schedule};

pub(super) struct Problem {
    pub(super) key: String,
    /// Its kernels' positions in the schedule.
    pub(super) kernels: Vec<usize>,
}

impl Problem {
    pub(super) fn request(&self, candidate: &str, requests: &mut [Option<String>]) {
        for &kernel in &self.kernels {
            requests[kernel] = Some(candidate.into());
        }
    }
}

/// The problems of all kernels that have an operation. `device` starts each key.
pub(super) fn problems(schedule: &Schedule, sizes: &Bindings, device: &str) -> Result<Vec<Problem>> {
    let mut problems = Vec::<Problem>::new();
    let mut by_key = HashMap::new();
    let mut by_first_duplicate = HashMap::new();
    for (position, kernel) in schedule.kernels.iter().enumerate().filter(|(_, kernel)| kernel.op.is_some()) {
        if schedule.duplicate_of(position) == position {
            let key = format!("{device}: {}", describe(kernel, schedule, sizes)?);
            let index = *by_key.entry(key.clone()).or_insert(problems.len());
            if index == problems.len() {
                problems.push(Problem { key, kernels: Vec::new() });
            }
            by_first_duplicate.insert(position, index);
        }
        problems[by_first_duplicate[&schedule.duplicate_of(position)]].kernels.push(position);
    }
    Ok(problems)
}

/// A size that varies from call to call is rounded up to one of two steps between powers of two, so that a growing KV
/// cache is tuned now and then and not in every call.
fn bucket(size: &Size, sizes: &Bindings) -> Result<usize> {
    let value = sizes.size(size)?;
    Ok(if size.known().is_some() { value } else { value.next_multiple_of((value.next_power_of_two() / 4).max(1)) })
}

/// The kernel's name and shape for people, and a hash of its programs and operands.
fn describe(kernel: &Kernel, schedule: &Schedule, sizes: &Bindings) -> Result<String> {
    let shape = |shape: &[Size]| shape.iter().map(|size| bucket(size, sizes)).collect::<Result<Vec<_>>>();
    let mut details = String::new();
    for part in kernel.parts() {
        let _ = write!(details, "{:?} {};", part.op, part.program);
    }
    for operand in kernel.touches() {
        let strides: Vec<Option<i64>> = operand.strides.iter().map(Size::known).collect();
        let is_weight = schedule.buffers[operand.buffer].is_weight();
        let _ = write!(details, "{} {:?} {strides:?} {is_weight};", operand.dtype, shape(&operand.shape)?);
    }
    Ok(format!("{} {:?} {:016x}", kernel.info.name, shape(&kernel.shape)?, xxh3_64(details.as_bytes())))
}
