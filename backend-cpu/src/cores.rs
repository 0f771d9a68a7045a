//! Keeping threads on some of the cores, where the system allows. It only ever bears on speed.

use std::collections::BTreeMap;
use std::sync::Arc;

/// Logical processors, by the system's numbers.
#[derive(Clone)]
pub(crate) struct CoreSet(Arc<[usize]>);

/// While it lives, this thread stays on some cores.
pub(crate) struct Pinned {
    before: Vec<usize>,
}

impl CoreSet {
    /// `count` disjoint sets of at least `min_cores` physical cores, if the process may use so many.
    pub(crate) fn divided(count: usize, min_cores: usize) -> Option<Vec<Self>> {
        let mut physical = BTreeMap::<usize, Vec<usize>>::new();
        allowed().into_iter().for_each(|own| physical.entry(first_sibling(own).unwrap_or(own)).or_default().push(own));
        let (physical, each) = (physical.values().collect::<Vec<_>>(), physical.len() / count);
        let set = |cores: &[&Vec<usize>]| Self(cores.iter().copied().flatten().copied().collect());
        (each >= min_cores.max(1)).then(|| physical.chunks(each).take(count).map(set).collect())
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
    (0..64 * mask.len()).filter(|own| mask[own / 64] >> (own % 64) & 1 == 1).collect()
}

#[cfg(target_os = "linux")]
fn allow(processors: &[usize]) {
    let mut mask = Mask::default();
    processors.iter().for_each(|own| mask[own / 64] |= 1 << (own % 64));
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
