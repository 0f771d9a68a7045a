//! Parts of a graph, for a backend that delegates work to others.

use std::sync::Arc;
use std::time::Instant;

use ferrule_graph::{Bindings, Graph};

use super::{OutputBinding, Variant};
use crate::{Backend, Data, Options, PartitionProfile, Profile, Report, Result};

/// A part of a graph, compiled as a [`Session`](super::Session) would: with fallbacks, tuning and kept plans. Its
/// values go by position, and its caller brings the whole graph's sizes.
pub struct CompiledSubgraph(Variant);

impl CompiledSubgraph {
    /// Compiles `graph`, which is canonical already, for `backends`: each node goes to the first one that runs it.
    pub fn new(graph: &Graph, backends: &[Arc<dyn Backend>], options: &Options) -> Result<Self> {
        Variant::compile(graph, &[], backends, options).map(Self)
    }

    /// How it is split over the backends.
    pub fn report(&self) -> Report {
        self.0.report()
    }

    /// Computes the outputs, of which those that `keep` marks stay on their device. With a `profile`, which is a list
    /// and the time from which it counts, the run is timed and added there.
    pub fn run(
        &self,
        inputs: &[Data],
        sizes: &Bindings,
        keep: &[bool],
        profile: Option<(&mut Vec<PartitionProfile>, Instant)>,
    ) -> Result<Vec<Data>> {
        let mut profiling = profile.as_ref().map(|(_, started)| (Profile::default(), *started));
        let outcome = self.0.run(inputs, sizes.clone(), OutputBinding { keep, replaces: &[] }, profiling.as_mut());
        for ((all, _), (own, _)) in profile.into_iter().zip(profiling) {
            all.extend(own.splits);
        }
        outcome?.into_result()
    }
}
