//! A plan's kernels as commands, which serve all sizes that differ only in the arguments of kinds that vary.

use std::ops::Range;
use std::sync::Arc;

use ferrule_runtime::schedule::Storage;

use super::aliases::Alias;
use super::arena::ArenaLayout;
use super::faults::FaultReports;
use super::submissions::{StepWork, Submission, split_into_submissions};
use super::templates::{StepTemplate, StepTemplates};
use super::timing::Timing;
use crate::dispatches::Dispatches;
use crate::driver::{Commands, Pipeline, Region};
use crate::error::Result;
use crate::executable::CompiledGraph;
use crate::lower::Slot;
use crate::shader::Launch;

/// What gives slots their addresses.
pub(super) struct Addresses<'a> {
    pub(super) layout: &'a ArenaLayout,
    pub(super) arena: Region,
    /// Those of each step.
    pub(super) temporaries: &'a [Vec<Range<usize>>],
    pub(super) faults: &'a FaultReports,
}

impl Addresses<'_> {
    fn of(&self, compiled: &CompiledGraph, aliases: &[Alias], step: usize, slot: Slot) -> Region {
        let CompiledGraph { schedule, weights, steps, .. } = compiled;
        let in_arena = |range: Range<usize>| self.arena.part(range.start, range.len());
        let buffer = match slot {
            Slot::PackedWeights => {
                return weights.packed(schedule.steps()[step].start).expect("twins pack alike").region;
            }
            Slot::IndexFault => return self.faults.index(step),
            Slot::LoopLimit => return self.faults.loop_limit(step),
            Slot::Temporary(i) => return in_arena(self.temporaries[step][i].clone()),
            Slot::Buffer(i) => steps[step].buffers[i],
        };
        let range = self.layout.range(buffer);
        match schedule.buffers[buffer].storage {
            Storage::Input(input) => Region::placeholder(input, range.len()),
            // Barriers must know that a linked output is the memory of its input.
            Storage::Output(output) => {
                let alias = aliases.iter().find(|alias| alias.output == output);
                Region::placeholder(alias.map_or(schedule.inputs.len() + output, |alias| alias.input), range.len())
            }
            Storage::Constant(_) | Storage::Derived(_) => {
                weights.plain(buffer).expect("a constant that is read as it is has been uploaded")
            }
            Storage::Scratch => in_arena(range),
        }
    }
}

/// All that the commands hold of the kinds that vary. Those keep the pipelines alive.
#[derive(PartialEq)]
pub(super) struct RecordingKey(Vec<(usize, Vec<usize>, Vec<LaunchKey>)>);

/// The address of a launch's pipeline, its workgroups and its slots.
type LaunchKey = (usize, usize, Vec<Slot>);

impl RecordingKey {
    pub(super) fn of(templates: &StepTemplates) -> Self {
        let recorded = |(launch, pipeline): (&Launch, &Arc<Pipeline>)| {
            (Arc::as_ptr(pipeline).addr(), launch.workgroups, launch.regions().map(Slot::of).collect())
        };
        let key = |template: &StepTemplate| {
            (
                template.step,
                template.temporaries.clone(),
                template.launches.iter().zip(&template.pipelines).map(recorded).collect(),
            )
        };
        Self(templates.0.iter().filter(|template| template.varies).map(key).collect())
    }
}

pub(super) struct Recording {
    pub(super) key: RecordingKey,
    pub(super) aliases: Vec<Alias>,
    pub(super) dispatches: Dispatches,
    pub(super) steps: Vec<StepWork>,
    /// Those that must end without a fault before the caller's state may change, and the rest.
    pub(super) submissions: [Vec<Commands>; 2],
    /// Made for the first profile.
    pub(super) timing: Option<Timing>,
}

impl Recording {
    pub(super) fn new(
        compiled: &CompiledGraph,
        templates: &StepTemplates,
        addresses: &Addresses<'_>,
        aliases: Vec<Alias>,
    ) -> Result<Self> {
        let device = &compiled.context.device;
        let mut launches = Vec::new();
        let mut steps = Vec::new();
        for (step, template) in templates.of_steps(compiled).enumerate() {
            let place = |region| addresses.of(compiled, &aliases, step, Slot::of(region));
            let start = launches.len();
            launches.extend(template.launches.iter().map(|launch| launch.moved(place)));
            steps.push(StepWork { cost: template.cost, launches: start..launches.len() });
        }
        let pipelines = templates.of_steps(compiled).flat_map(|template| template.pipelines.iter().cloned());
        let dispatches = Dispatches::new(device, &launches, pipelines)?;

        let may_fail = templates.0.iter().any(|template| template.lookup.is_some());
        let first_write = aliases.iter().map(|alias| alias.step).min().filter(|_| may_fail).unwrap_or(0);
        let [before_writes, rest] = [0..first_write, first_write..steps.len()].map(|range| {
            split_into_submissions(&steps, range, &device.adapter.limits, |launch| dispatches.workgroups(launch))
        });
        let record = |submission: &Submission| {
            let mut commands = Commands::new(device)?;
            commands.record(|recorder| {
                match *submission {
                    Submission::Steps(Range { start, end }) => {
                        dispatches.record(recorder, steps[start].launches.start..steps[end - 1].launches.end);
                    }
                    Submission::Slice { launch, columns, row, .. } => {
                        dispatches.record_row(recorder, launch, columns, row)
                    }
                }
                recorder.full_barrier();
                // The host looks for faults between parts. The download follows the last.
                if Some(submission) != rest.last() {
                    recorder.host_barrier();
                }
            })?;
            Ok(commands)
        };
        let all = |submissions: &[Submission]| submissions.iter().map(record).collect::<Result<Vec<_>>>();
        let submissions = [all(&before_writes)?, all(&rest)?];
        #[cfg(test)]
        compiled.context.recordings.lock().push(submissions.iter().map(Vec::len).sum());
        Ok(Self { key: RecordingKey::of(templates), aliases, dispatches, steps, submissions, timing: None })
    }

    /// Takes the present arguments of `templates`, which have its form.
    pub(super) fn adjust(&mut self, compiled: &CompiledGraph, templates: &StepTemplates) {
        for (step, template) in
            self.steps.iter_mut().zip(templates.of_steps(compiled)).filter(|(_, template)| template.varies)
        {
            step.cost = template.cost;
            for (number, launch) in step.launches.clone().zip(&template.launches) {
                self.dispatches.adjust(number, launch);
            }
        }
    }
}
