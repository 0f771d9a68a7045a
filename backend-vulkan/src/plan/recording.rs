//! A plan's kernels as recorded commands. One recording serves all sizes that differ only in the arguments of the
//! templates that vary.

use std::ops::Range;
use std::sync::Arc;

use ferrule_runtime::schedule::Storage;

use super::aliases::Alias;
use super::arena::ArenaLayout;
use super::blocks::Arena;
use super::faults::FaultReports;
use super::repeat::RecordedPasses;
use super::submissions::{StepWork, Submission, split_into_submissions};
use super::templates::StepTemplates;
use super::timing::Timing;
use crate::dispatches::Dispatches;
use crate::driver::{Commands, Region};
use crate::error::Result;
use crate::executable::CompiledGraph;
use crate::lower::Slot;
use crate::shader::Launch;

/// What gives slots their addresses.
pub(super) struct Addresses<'a> {
    pub(super) layout: &'a ArenaLayout,
    pub(super) arena: &'a Arena,
    /// Those of each step.
    pub(super) temporaries: &'a [Vec<Range<usize>>],
    pub(super) faults: &'a FaultReports,
}

impl Addresses<'_> {
    /// The launches of all steps, and the work of each step.
    pub(super) fn launches(
        &self,
        compiled: &CompiledGraph,
        templates: &StepTemplates,
        aliases: &[Alias],
    ) -> (Vec<Launch>, Vec<StepWork>) {
        let mut launches = Vec::new();
        let mut steps = Vec::new();
        for (step, template) in templates.of_steps(compiled).enumerate() {
            let place = |region| self.of(compiled, aliases, step, Slot::of(region));
            let start = launches.len();
            launches.extend(template.launches.iter().map(|launch| launch.moved(place)));
            steps.push(StepWork { cost: template.cost, launches: start..launches.len() });
        }
        (launches, steps)
    }

    fn of(&self, compiled: &CompiledGraph, aliases: &[Alias], step: usize, slot: Slot) -> Region {
        let CompiledGraph { schedule, weights, steps, .. } = compiled;
        let buffer = match slot {
            Slot::PackedWeights => {
                return weights
                    .packed(schedule.steps()[step].start)
                    .expect("steps of one template pack alike")
                    .region();
            }
            Slot::IndexFault => return self.faults.index(step),
            Slot::LoopLimit => return self.faults.loop_limit(step),
            Slot::Overflow => return self.faults.overflow(step),
            Slot::Temporary(i) => return self.arena.region(self.temporaries[step][i].clone()),
            Slot::Buffer(i) => steps[step].buffers[i],
        };
        let range = self.layout.range(buffer);
        match schedule.buffers[buffer].storage {
            Storage::Input(input) => Region::placeholder(input, range.len()),
            // Barriers must know that an aliased output is the memory of its input.
            Storage::Output(output) => {
                let alias = aliases.iter().find(|alias| alias.output == output);
                Region::placeholder(alias.map_or(schedule.inputs.len() + output, |alias| alias.input), range.len())
            }
            Storage::Constant(_) | Storage::Derived(_) => {
                weights.plain(buffer).expect("a constant that is read as it is has been uploaded")
            }
            Storage::Scratch => self.arena.region(range),
        }
    }
}

/// Everything that the commands contain of the templates that vary. A recording keeps its pipelines alive, so their
/// addresses identify them.
#[derive(PartialEq)]
pub(super) struct RecordingKey(Vec<TemplateKey>);

#[derive(PartialEq)]
struct TemplateKey {
    step: usize,
    temporaries: Vec<usize>,
    launches: Vec<LaunchKey>,
}

#[derive(PartialEq)]
struct LaunchKey {
    pipeline_address: usize,
    workgroups: usize,
    slots: Vec<Slot>,
}

impl RecordingKey {
    pub(super) fn of(templates: &StepTemplates) -> Self {
        let mut keys = Vec::new();
        for template in templates.0.iter().filter(|template| template.varies) {
            let launches = template.launches.iter().zip(&template.pipelines).map(|(launch, pipeline)| LaunchKey {
                pipeline_address: Arc::as_ptr(pipeline).addr(),
                workgroups: launch.workgroups,
                slots: launch.regions().map(Slot::of).collect(),
            });
            keys.push(TemplateKey {
                step: template.step,
                temporaries: template.temporaries.clone(),
                launches: launches.collect(),
            });
        }
        Self(keys)
    }
}

pub(super) struct Recording {
    pub(super) key: RecordingKey,
    pub(super) aliases: Vec<Alias>,
    pub(super) dispatches: Dispatches,
    pub(super) steps: Vec<StepWork>,
    /// The submissions that must end without a fault before an aliased input, which is the caller's state, is written.
    pub(super) before_writes: Vec<Commands>,
    /// The submissions after those.
    pub(super) rest: Vec<Commands>,
    /// Made for the first profile.
    pub(super) timing: Option<Timing>,
    /// Made when it first runs as the body of a loop.
    pub(super) passes: Option<RecordedPasses>,
}

impl Recording {
    pub(super) fn new(
        compiled: &CompiledGraph,
        templates: &StepTemplates,
        addresses: &Addresses<'_>,
        aliases: Vec<Alias>,
    ) -> Result<Self> {
        let device = &compiled.context.device;
        let (launches, steps) = addresses.launches(compiled, templates, &aliases);
        let pipelines = templates.of_steps(compiled).flat_map(|template| template.pipelines.iter().cloned());
        let dispatches = Dispatches::new(device, &launches, pipelines)?;

        let may_fail = templates.0.iter().any(|template| template.lookup.is_some());
        let writes = aliases.iter().map(|alias| alias.step).filter(|&step| step < steps.len());
        let first_write = if may_fail && !compiled.lane.is_shared() { writes.min().unwrap_or(0) } else { 0 };
        let limits = compiled.context.probes.limits(device);
        let split = |range| split_into_submissions(&steps, range, limits, |launch| dispatches.workgroups(launch));
        let before_writes = split(0..first_write);
        let rest = split(first_write..steps.len());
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
                // The host looks for faults between submissions. The download follows the last.
                if Some(submission) != rest.last() {
                    recorder.host_barrier();
                }
            })?;
            Ok(commands)
        };
        let before_writes = before_writes.iter().map(record).collect::<Result<Vec<_>>>()?;
        let rest = rest.iter().map(record).collect::<Result<Vec<_>>>()?;
        #[cfg(test)]
        compiled.context.recordings.lock().push(before_writes.len() + rest.len());
        let key = RecordingKey::of(templates);
        Ok(Self { key, aliases, dispatches, steps, before_writes, rest, timing: None, passes: None })
    }

    /// Takes the present arguments of `templates`, which have its key.
    pub(super) fn adjust(&mut self, compiled: &CompiledGraph, templates: &StepTemplates) {
        if templates.0.iter().any(|template| template.varies) {
            self.passes = None;
        }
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
