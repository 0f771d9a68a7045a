//! How work is divided among devices that differ in speed or memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use crate::mesh::{Coordinates, Mesh};

/// The part of a device's memory that weights may fill.
pub(crate) const MAX_MEMORY_USE: f64 = 0.8;

/// The speed and memory of a rank, or of several that work together.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    /// Positive, and in any unit, since only ratios matter.
    pub(crate) speed: f64,
    pub(crate) bytes: f64,
    pub(crate) is_cpu: bool,
}

impl Capacity {
    /// The capacity of each stage, which its weakest replica limits. Its tensor-parallel ranks hold one shard each.
    pub(crate) fn of_stages(mesh: Mesh, ranks: &[Self]) -> Vec<Self> {
        let mut stages = vec![Self { speed: f64::MAX, bytes: f64::MAX, is_cpu: true }; mesh.pipeline];
        for at in mesh.all_coordinates().filter(|at| at.shard == 0) {
            let group = Self::of_tensor_group(mesh, ranks, at);
            let stage = &mut stages[at.stage];
            stage.speed = stage.speed.min(group.iter().map(|rank| rank.speed).sum());
            stage.bytes = stage.bytes.min(group.iter().map(|rank| rank.bytes).sum());
            stage.is_cpu &= group.iter().all(|rank| rank.is_cpu);
        }
        stages
    }

    /// Those of the ranks that share the matmuls of the rank `at`.
    pub(crate) fn of_tensor_group(mesh: Mesh, ranks: &[Self], at: Coordinates) -> &[Self] {
        &ranks[mesh.rank(Coordinates { shard: 0, ..at })..][..mesh.tensor]
    }
}

/// Whether devices of these names count as equally fast. Timing them would only add noise to their shares.
pub(crate) fn are_equally_fast<'a>(mut names: impl Iterator<Item = &'a String>) -> bool {
    let first = names.next();
    names.all(|name| Some(name) == first)
}

/// The proportions in which some workers divide a number of units, such as rows or attention heads.
#[derive(Clone)]
pub(crate) struct Shares(Vec<f64>);

impl Shares {
    /// The shares of ranks that divide `weight_bytes`: by speed, but none gets more than its memory holds. If all of them
    /// together have too little, the shares follow their memory.
    pub(crate) fn of_weights(ranks: &[Capacity], weight_bytes: f64) -> Self {
        let room = |rank: &Capacity| (MAX_MEMORY_USE * rank.bytes).max(1.0);
        // Those that fill up first come first.
        let mut by_room: Vec<&Capacity> = ranks.iter().collect();
        by_room.sort_by(|a, b| (room(a) / a.speed).total_cmp(&(room(b) / b.speed)));
        let mut left = weight_bytes.max(1.0);
        for (position, rank) in by_room.iter().enumerate() {
            let bytes_per_speed = left / by_room[position..].iter().map(|rank| rank.speed).sum::<f64>();
            if rank.speed * bytes_per_speed <= room(rank) {
                return Self(ranks.iter().map(|rank| rank.speed.min(room(rank) / bytes_per_speed)).collect());
            }
            left -= room(rank);
        }
        Self(ranks.iter().map(room).collect())
    }

    /// The shares of the first `count` replicas of a mesh in a batch.
    pub(crate) fn of_replicas(mesh: Mesh, ranks: &[Capacity], count: usize) -> Self {
        let mut speeds = vec![0.0; mesh.data];
        for (at, rank) in mesh.all_coordinates().zip(ranks) {
            speeds[at.replica] += rank.speed;
        }
        speeds.truncate(count);
        Self(speeds)
    }

    pub(crate) fn workers(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn proportions(&self) -> &[f64] {
        &self.0
    }

    fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    /// Each worker's part of `units`. Each gets `least` before the rest is divided, if there are that many.
    pub(crate) fn ranges(&self, units: usize, least: usize) -> Vec<Range<usize>> {
        let least = least.min(units / self.workers());
        let rest = (units - least * self.workers()) as f64;
        let total = self.total();
        // One unit less than the quota, since that may have been rounded up.
        let mut lens: Vec<usize> =
            self.0.iter().map(|share| least + ((rest * share / total) as usize).saturating_sub(1)).collect();

        // Each unit that is left goes to the worker that would finish it first. Positive floats order as their bits do.
        let finish = |worker: usize, len: usize| Reverse((((len + 1) as f64 / self.0[worker]).to_bits(), worker));
        let mut queue: BinaryHeap<_> = lens.iter().enumerate().map(|(worker, &len)| finish(worker, len)).collect();
        for _ in lens.iter().sum()..units {
            let Some(Reverse((_, worker))) = queue.pop() else { break };
            lens[worker] += 1;
            queue.push(finish(worker, lens[worker]));
        }

        let mut ranges = Vec::new();
        let mut start = 0;
        for len in lens {
            ranges.push(start..start + len);
            start += len;
        }
        ranges
    }

    /// The time of the worker that finishes its part of `units` last, as a multiple of that if units could be divided.
    pub(crate) fn imbalance(&self, units: usize) -> f64 {
        let total = self.total();
        let parts = self.ranges(units, 0).into_iter().zip(&self.0);
        parts.map(|(range, share)| range.len() as f64 * total / (units as f64 * share)).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use ferrule_runtime::tensor_core::split_range;

    use super::*;

    #[test]
    fn equal_shares_are_an_even_split() {
        for workers in 1..9 {
            for units in 0..40 {
                let even: Vec<_> = (0..workers).map(|worker| split_range(units, workers, worker)).collect();
                assert_eq!(Shares(vec![0.3; workers]).ranges(units, 0), even);
                assert_eq!(Shares(vec![0.3; workers]).ranges(units, 1), even);
            }
        }
    }

    #[test]
    fn a_slow_worker_gets_no_unit_that_would_delay_the_others() {
        let shares = Shares(vec![1.0, 1.0, 10.0]);
        assert_eq!(shares.ranges(24, 0), [0..2, 2..4, 4..24]);
        assert_eq!(shares.ranges(9, 0), [0..0, 0..0, 0..9]);
        assert_eq!(shares.ranges(9, 1), [0..1, 1..2, 2..9]);
    }

    #[test]
    fn memory_decides_when_the_fast_device_is_too_small() {
        let ranks = [(9.0, 100.0), (1.0, 400.0)].map(|(speed, bytes)| Capacity { speed, bytes, is_cpu: false });
        assert_eq!(Shares::of_weights(&ranks, 50.0).ranges(10, 0), [0..9, 9..10]);
        assert_eq!(Shares::of_weights(&ranks, 160.0).ranges(10, 0), [0..5, 5..10]);
        assert_eq!(Shares::of_weights(&ranks, 1e4).ranges(10, 0), [0..2, 2..10]);
        assert_eq!(Shares::of_weights(&ranks, 300.0).ranges(10, 0), [0..2, 2..10]);
    }
}
