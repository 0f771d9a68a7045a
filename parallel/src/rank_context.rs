//! One rank's part in a call.

use std::ops::Range;
use std::sync::mpsc;
use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Tensor};
use ferrule_runtime::tensor_core::limits::Limits;
use ferrule_runtime::{Backend, CompiledSubgraph, Data, DeviceKind, PartitionProfile, Result};

use crate::collective::tensors::{join, part};
use crate::collective::{Collectives, Group, Traffic};
use crate::mesh::Place;
use crate::rank_program::Routine;
use crate::sharding_plan::{Division, Portions, Source};

pub(crate) struct Turn<'a> {
    pub(crate) division: &'a Division,
    pub(crate) portions: &'a Portions,
    pub(crate) sizes: &'a Bindings,
    pub(crate) inputs: &'a [Tensor],
    pub(crate) all: &'a dyn Collectives,
    /// The ranks that want the outputs.
    pub(crate) collectors: Range<usize>,
    pub(crate) traffic: Traffic,
}

/// Where a timed call lists its pieces, and when it began.
pub(crate) type Recording<'a> = Option<(&'a mut Vec<PartitionProfile>, Instant)>;

impl Turn<'_> {
    /// Runs the rank's stage on each micro-batch, and sends its share of the graph's outputs to the collectors.
    pub(crate) fn work(
        &self,
        routine: &Routine<CompiledSubgraph>,
        device: &dyn Backend,
        mut recording: Recording<'_>,
    ) -> Result<()> {
        let mesh = self.division.mesh;
        let Some(place) = mesh.place(self.all.rank()) else { return Ok(()) };
        let Some(micro_batches) = self.portions.copies.get(place.copy) else { return Ok(()) };
        let first = mesh.rank(Place { shard: 0, ..place });
        let stage_ranks = Group { all: self.all, ranks: first..first + mesh.tensor, traffic: &self.traffic };
        let everybody = Group { ranks: 0..self.all.size(), ..stage_ranks };

        let outputs: Vec<_> = self.outputs_of(place).collect();
        let mut results = vec![Vec::new(); outputs.len()];
        let compute = |rows: &Range<usize>, inputs: Vec<Data>| {
            let sizes = self.division.sizes(self.sizes, rows)?;
            let made = routine.run(inputs, &sizes, &stage_ranks, |piece, inputs, keep| {
                piece.run(inputs, &sizes, keep, recording.as_mut().map(|(splits, started)| (&mut **splits, *started)))
            })?;
            for (tensor, readers) in made.iter().zip(&self.division.stages[place.stage].readers) {
                for &stage in readers.iter() {
                    everybody.send(mesh.rank(Place { stage, ..place }), tensor)?;
                }
            }
            for (&output, parts) in outputs.iter().zip(&mut results) {
                let is_new = parts.is_empty() || self.axis(output).is_some();
                parts.extend(is_new.then(|| made[self.division.outputs[output].1].clone()));
            }
            Ok(())
        };
        self.feed(place, micro_batches, device, compute)?;
        results.iter().flatten().try_for_each(|part| self.collectors.clone().try_for_each(|to| self.all.send(to, part)))
    }

    /// The graph's outputs that the rank at `place` sends.
    fn outputs_of(&self, place: Place) -> impl Iterator<Item = usize> {
        let sends = move |&output: &usize| {
            let is_wanted = place.shard == 0 && (place.copy == 0 || self.axis(output).is_some());
            is_wanted && self.division.outputs[output].0 == place.stage
        };
        (0..self.division.outputs.len()).filter(sends)
    }

    /// An output's axis of rows.
    fn axis(&self, output: usize) -> Option<usize> {
        self.division.rows()?.outputs[output]
    }

    /// Hands `compute` each micro-batch's inputs. Those of a GPU are uploaded while it works on the ones before.
    fn feed(
        &self,
        place: Place,
        micro_batches: &[Range<usize>],
        device: &dyn Backend,
        mut compute: impl FnMut(&Range<usize>, Vec<Data>) -> Result<()>,
    ) -> Result<()> {
        let fetch = |rows: &Range<usize>, put: &dyn Fn(&Tensor) -> Result<Data>| -> Result<Vec<Data>> {
            self.division.stages[place.stage]
                .inputs
                .iter()
                .map(|source| put(&self.input(source, place, rows)?))
                .collect()
        };
        if micro_batches.len() == 1 || device.device().kind == DeviceKind::Cpu {
            return micro_batches.iter().try_for_each(|rows| compute(rows, fetch(rows, &|tensor| Ok(tensor.into()))?));
        }
        std::thread::scope(|scope| {
            let (ready, fetched) = mpsc::sync_channel(0);
            let upload = move |rows| ready.send(fetch(rows, &|tensor| device.upload(tensor))).ok();
            let limits = Limits::current();
            scope.spawn(move || limits.apply(|| micro_batches.iter().try_for_each(upload)));
            micro_batches.iter().zip(fetched).try_for_each(|(rows, inputs)| compute(rows, inputs?))
        })
    }

    fn input(&self, source: &Source, place: Place, rows: &Range<usize>) -> Result<Tensor> {
        match *source {
            Source::Stage(stage) => self.all.receive(self.division.mesh.rank(Place { stage, ..place })),
            Source::Input(position) => {
                let whole = &self.inputs[position];
                let Some(axis) = self.division.rows().and_then(|own| own.inputs[position]) else {
                    return Ok(whole.clone());
                };
                let each = whole.shape()[axis] / self.portions.rows.max(1);
                part(whole, axis, each * rows.start..each * rows.end)
            }
        }
    }

    /// The graph's outputs, if this rank is a collector.
    pub(crate) fn collect(&self) -> Result<Vec<Tensor>> {
        let output = |(output, &(stage, _)): (usize, &(usize, usize))| {
            let from = |copy: usize| self.all.receive(self.division.mesh.rank(Place { copy, stage, shard: 0 }));
            let Some(axis) = self.axis(output) else { return from(0) };
            let copies = self.portions.copies.iter().enumerate();
            let parts = copies.flat_map(|(copy, micro_batches)| micro_batches.iter().map(move |_| from(copy)));
            join(&parts.collect::<Result<Vec<_>>>()?, axis)
        };
        let is_collector = self.collectors.contains(&self.all.rank());
        self.division.outputs.iter().enumerate().filter(|_| is_collector).map(output).collect()
    }
}
