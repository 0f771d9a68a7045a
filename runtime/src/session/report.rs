//! How a model is split over backends.

use std::collections::{BTreeMap, HashSet};

use ferrule_graph::Origin;

use crate::{DeviceInfo, KernelInfo};

/// How a model is split over a session's backends.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The parts in the order in which they run. There is one where a single device does all.
    pub splits: Vec<Partition>,
}

/// A part of a model that one device runs before another takes over.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partition {
    /// The device.
    pub device: DeviceInfo,
    /// Whether the work came here because the session's first backend lacks it.
    pub is_fallback: bool,
    /// The source nodes that it runs, wholly or in part.
    pub nodes: Vec<Origin>,
    /// Its steps.
    pub kernels: Vec<KernelInfo>,
}

impl Report {
    /// Adds a part, which joins the last if the device stays the same.
    pub(super) fn push(&mut self, split: Partition) {
        match self.splits.last_mut() {
            Some(last) if last.device == split.device && last.is_fallback == split.is_fallback => {
                last.nodes.extend(split.nodes);
                last.kernels.extend(split.kernels);
            }
            _ => self.splits.push(split),
        }
    }

    /// The number of steps in a run.
    pub fn kernels(&self) -> usize {
        self.splits.iter().map(|split| split.kernels.len()).sum()
    }

    /// The number of source nodes, by operator, that the first backend runs wholly.
    pub fn primary_operators(&self) -> BTreeMap<String, usize> {
        count_operators(&self.nodes(false) - &self.nodes(true))
    }

    /// The number of source nodes, by operator, of which some work falls back to another backend.
    pub fn fallback_operators(&self) -> BTreeMap<String, usize> {
        count_operators(self.nodes(true))
    }

    fn nodes(&self, fallback: bool) -> HashSet<&Origin> {
        self.splits.iter().filter(|split| split.is_fallback == fallback).flat_map(|split| &split.nodes).collect()
    }
}

fn count_operators(nodes: HashSet<&Origin>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for node in nodes {
        *counts.entry(node.operator().to_owned()).or_default() += 1;
    }
    counts
}
