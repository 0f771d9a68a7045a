//! Thread affinity: pinning threads to cores, where the system allows. It affects only speed.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The number of physical cores that this process may use, given its affinity and its container's limit.
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(num_cpus::get_physical()).max(1)
}

/// A set of logical processors to which an engine's threads are pinned.
#[derive(Clone, Debug)]
pub struct CoreSet(Arc<[usize]>);

/// While it lives, this thread stays on a set of cores.
pub(crate) struct Pinned {
    before: Vec<usize>,
}

impl CoreSet {
    /// `count` disjoint sets of at least `min_cores` physical cores each, if the process may use so many.
    pub fn divided(count: usize, min_cores: usize) -> Option<Vec<Self>> {
        let mut siblings = BTreeMap::<usize, Vec<usize>>::new();
        for processor in allowed() {
            siblings.entry(first_sibling(processor).unwrap_or(processor)).or_default().push(processor);
        }
        let physical: Vec<Vec<usize>> = siblings.into_values().collect();
        let per_set = physical.len().checked_div(count)?;
        if per_set < min_cores.max(1) {
            return None;
        }
        Some(physical.chunks(per_set).take(count).map(|cores| Self(cores.concat().into())).collect())
    }

    pub(crate) fn pin(&self) -> Pinned {
        let before = allowed();
        allow(&self.0);
        Pinned { before }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        allow(&self.before);
    }
}

/// The lowest number among the processors that share a physical core with this one.
fn first_sibling(processor: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list");
    std::fs::read_to_string(path).ok()?.trim().split([',', '-']).next()?.parse().ok()
}

/// The system's set of processors, a bit for each.
#[cfg(target_os = "linux")]
type Mask = [u64; 16];

#[cfg(target_os = "linux")]
fn allowed() -> Vec<usize> {
    let mut mask = Mask::default();
    // SAFETY: it writes at most the given number of bytes. If it fails, the set stays empty.
    unsafe { libc::sched_getaffinity(0, size_of::<Mask>(), mask.as_mut_ptr().cast()) };
    (0..64 * mask.len()).filter(|processor| mask[processor / 64] >> (processor % 64) & 1 == 1).collect()
}

#[cfg(target_os = "linux")]
fn allow(processors: &[usize]) {
    let mut mask = Mask::default();
    for processor in processors {
        mask[processor / 64] |= 1 << (processor % 64);
    }
    // SAFETY: it reads the given number of bytes. A refusal only costs speed.
    unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) };
}

#[cfg(not(target_os = "linux"))]
fn allowed() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
fn allow(_: &[usize]) {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn sets_are_disjoint_and_a_pin_ends() {
        let before = allowed();
        let physical = (1..).take_while(|&count| CoreSet::divided(count, 1).is_some()).count();
        let sets = CoreSet::divided(physical, 1).unwrap();
        let mut all: Vec<_> = sets.iter().flat_map(|set| set.0.iter().copied()).collect();
        all.sort_unstable();
        assert_eq!(all, before);
        assert!(CoreSet::divided(physical, 2).is_none());

        let pinned = sets[physical - 1].pin();
        assert_eq!(allowed(), *sets[physical - 1].0);
        drop(pinned);
        assert_eq!(allowed(), before);
    }
}
