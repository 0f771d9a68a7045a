//! One rank's part in one call: it runs its stage on each micro-batch, and passes the results on.

use std::ops::Range;
use std::sync::mpsc;
use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Tensor};
use ferrule_runtime::tensor_core::limits::Limits;
use ferrule_runtime::{Backend, Data, DeviceKind, PartitionProfile, Result};

use crate::collective::tensors::{concat, slice};
use crate::collective::{Collectives, Subgroup, Traffic};
use crate::mesh::Coordinates;
use crate::rank_program::RankProgram;
use crate::shard_session::ShardSession;
use crate::sharding_plan::{MicroBatches, ShardingPlan, StageInput};

pub(crate) struct RankContext<'a> {
    pub(crate) plan: &'a ShardingPlan,
    pub(crate) micro_batches: &'a MicroBatches,
    pub(crate) sizes: &'a Bindings,
    pub(crate) inputs: &'a [Tensor],
    /// All ranks.
    pub(crate) world: &'a dyn Collectives,
    /// The ranks that receive the graph's outputs.
    pub(crate) collectors: Range<usize>,
    pub(crate) traffic: Traffic,
}

impl RankContext<'_> {
    /// Runs the rank's stage on each micro-batch, and sends its part of the graph's outputs to the collectors.
    ///
    /// If `started` gives the time at which the call began, the run is profiled. Otherwise the profile is empty.
    pub(crate) fn run_stage(
        &self,
        program: &RankProgram<ShardSession>,
        device: &dyn Backend,
        started: Option<Instant>,
    ) -> Result<Vec<PartitionProfile>> {
        let mut profile = Vec::new();
        let mesh = self.plan.mesh;
        let Some(at) = mesh.coordinates(self.world.rank()) else { return Ok(profile) };
        let Some(micro_batches) = self.micro_batches.by_replica.get(at.replica) else { return Ok(profile) };
        let first_rank = mesh.rank(Coordinates { shard: 0, ..at });
        let tensor_group =
            Subgroup { world: self.world, ranks: first_rank..first_rank + mesh.tensor, traffic: &self.traffic };
        let counted_world = Subgroup { ranks: 0..self.world.size(), ..tensor_group };

        let outputs: Vec<_> = (0..self.plan.outputs.len()).filter(|&output| self.sends_output(at, output)).collect();
        let mut output_slices = vec![Vec::new(); outputs.len()];
        self.for_each_micro_batch(at, micro_batches, device, |rows, inputs| {
            let sizes = self.plan.micro_batch_sizes(self.sizes, rows)?;
            let results = program.run(inputs, &sizes, &tensor_group, |subgraph, inputs, keep| {
                subgraph.run(inputs, &sizes, keep, started.map(|started| (&mut profile, started)))
            })?;
            for (tensor, consumers) in results.iter().zip(&self.plan.stages[at.stage].consumers) {
                for &stage in consumers {
                    counted_world.send(mesh.rank(Coordinates { stage, ..at }), tensor)?;
                }
            }
            for (&output, slices) in outputs.iter().zip(&mut output_slices) {
                // An output without a batch axis is the same for every micro-batch.
                if slices.is_empty() || self.batch_axis(output).is_some() {
                    slices.push(results[self.plan.outputs[output].position].clone());
                }
            }
            Ok(())
        })?;
        for tensor in output_slices.iter().flatten() {
            for collector in self.collectors.clone() {
                self.world.send(collector, tensor)?;
            }
        }
        Ok(profile)
    }

    /// Whether the rank `at` sends this output of the graph. Where several ranks have the same values, the first does.
    fn sends_output(&self, at: Coordinates, output: usize) -> bool {
        let is_first_holder = at.shard == 0 && (at.replica == 0 || self.batch_axis(output).is_some());
        is_first_holder && self.plan.outputs[output].stage == at.stage
    }

    fn batch_axis(&self, output: usize) -> Option<usize> {
        self.plan.batch_sharding()?.output_axes[output]
    }

    /// Calls `compute` with the rows and the inputs of each micro-batch. On a GPU, another thread uploads the next
    /// inputs in the meantime.
    fn for_each_micro_batch(
        &self,
        at: Coordinates,
        micro_batches: &[Range<usize>],
        device: &dyn Backend,
        mut compute: impl FnMut(&Range<usize>, Vec<Data>) -> Result<()>,
    ) -> Result<()> {
        if micro_batches.len() == 1 || device.device().kind == DeviceKind::Cpu {
            for rows in micro_batches {
                compute(rows, self.stage_inputs(at, rows, None)?)?;
            }
            return Ok(());
        }
        let limits = Limits::current();
        std::thread::scope(|scope| {
            let (sender, uploaded) = mpsc::sync_channel(0);
            let upload_all = move || {
                for rows in micro_batches {
                    if sender.send(self.stage_inputs(at, rows, Some(device))).is_err() {
                        break;
                    }
                }
            };
            scope.spawn(move || limits.apply(upload_all));
            for (rows, inputs) in micro_batches.iter().zip(uploaded) {
                compute(rows, inputs?)?;
            }
            Ok(())
        })
    }

    /// The stage's inputs for one micro-batch: on the device `upload_to`, or else on the host.
    fn stage_inputs(&self, at: Coordinates, rows: &Range<usize>, upload_to: Option<&dyn Backend>) -> Result<Vec<Data>> {
        let mut inputs = Vec::new();
        for input in &self.plan.stages[at.stage].inputs {
            let tensor = match *input {
                StageInput::Stage(stage) => self.world.receive(self.plan.mesh.rank(Coordinates { stage, ..at }))?,
                StageInput::Graph(position) => self.input_rows(position, rows)?,
            };
            inputs.push(match upload_to {
                Some(device) => device.upload(&tensor)?,
                None => tensor.into(),
            });
        }
        Ok(inputs)
    }

    /// Some rows of an input of the graph, or all of it if it has no batch axis.
    fn input_rows(&self, position: usize, rows: &Range<usize>) -> Result<Tensor> {
        let input = &self.inputs[position];
        let Some(axis) = self.plan.batch_sharding().and_then(|sharding| sharding.input_axes[position]) else {
            return Ok(input.clone());
        };
        let per_row = input.shape()[axis] / self.micro_batches.batch_size.max(1);
        slice(input, axis, per_row * rows.start..per_row * rows.end)
    }

    /// Receives the graph's outputs. A rank that is no collector gets none.
    pub(crate) fn collect_outputs(&self) -> Result<Vec<Tensor>> {
        if !self.collectors.contains(&self.world.rank()) {
            return Ok(Vec::new());
        }
        (0..self.plan.outputs.len()).map(|output| self.collect_output(output)).collect()
    }

    fn collect_output(&self, output: usize) -> Result<Tensor> {
        let stage = self.plan.outputs[output].stage;
        let sender = |replica: usize| self.plan.mesh.rank(Coordinates { replica, stage, shard: 0 });
        let Some(axis) = self.batch_axis(output) else { return self.world.receive(sender(0)) };
        let mut slices = Vec::new();
        for (replica, micro_batches) in self.micro_batches.by_replica.iter().enumerate() {
            for _ in micro_batches {
                slices.push(self.world.receive(sender(replica))?);
            }
        }
        concat(&slices, axis)
    }
}
