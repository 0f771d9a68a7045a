//! A plan's kernels as commands, which serve all sizes that differ only in the arguments of kinds that vary.

use std::ops::Range;
use std::sync::Arc;

use ferrule_runtime::schedule::Storage;

use super::arena::Places;
use super::faults::Faults;
use super::kinds::{Kind, Kinds};
use super::links::Link;
use super::parts::{Part, Stretch, cut};
use super::timing::Timing;
use crate::dispatches::Dispatches;
use crate::driver::{Commands, Pipeline, Region};
use crate::error::Result;
use crate::executable::Compiled;
use crate::lower::Slot;
use crate::shader::Launch;

/// What gives slots their addresses.
pub(super) struct Addresses<'a> {
    pub(super) places: &'a Places,
    pub(super) arena: Region,
    /// Those of each step.
    pub(super) temporaries: &'a [Vec<Range<usize>>],
    pub(super) faults: &'a Faults,
}

impl Addresses<'_> {
    fn of(&self, compiled: &Compiled, links: &[Link], step: usize, slot: Slot) -> Region {
        let Compiled { schedule, weights, steps, .. } = compiled;
        let in_arena = |range: Range<usize>| self.arena.part(range.start, range.len());
        let buffer = match slot {
            Slot::Packed => return weights.packed(schedule.steps()[step].start).expect("twins pack alike").region,
            Slot::Index => return self.faults.index(step),
            Slot::Turns => return self.faults.turns(step),
            Slot::Temporary(i) => return in_arena(self.temporaries[step][i].clone()),
            Slot::Buffer(i) => steps[step].buffers[i],
        };
        let range = self.places.range(buffer);
        match schedule.buffers[buffer].storage {
            Storage::Input(input) => Region::stand_in(input, range.len()),
            // Barriers must know that a linked output is the memory of its input.
            Storage::Output(output) => {
                let link = links.iter().find(|link| link.output == output);
                Region::stand_in(link.map_or(schedule.inputs.len() + output, |link| link.input), range.len())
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
pub(super) struct Form(Vec<(usize, Vec<usize>, Vec<Recorded>)>);

/// The address of a launch's pipeline, its workgroups and its slots.
type Recorded = (usize, usize, Vec<Slot>);

impl Form {
    pub(super) fn of(kinds: &Kinds) -> Self {
        let recorded = |(launch, pipeline): (&Launch, &Arc<Pipeline>)| {
            (Arc::as_ptr(pipeline).addr(), launch.workgroups, launch.regions().map(Slot::of).collect())
        };
        let form = |kind: &Kind| {
            (kind.step, kind.temporaries.clone(), kind.launches.iter().zip(&kind.pipelines).map(recorded).collect())
        };
        Self(kinds.0.iter().filter(|kind| kind.varies).map(form).collect())
    }
}

pub(super) struct Recording {
    pub(super) form: Form,
    pub(super) links: Vec<Link>,
    pub(super) dispatches: Dispatches,
    pub(super) steps: Vec<Stretch>,
    /// Those that must end without a fault before the caller's state may change, and the rest.
    pub(super) parts: [Vec<Commands>; 2],
    /// Made for the first profile.
    pub(super) timing: Option<Timing>,
}

impl Recording {
    pub(super) fn new(compiled: &Compiled, kinds: &Kinds, addresses: &Addresses<'_>, links: Vec<Link>) -> Result<Self> {
        let device = &compiled.context.device;
        let mut launches = Vec::new();
        let mut steps = Vec::new();
        for (step, kind) in kinds.of_steps(compiled).enumerate() {
            let place = |region| addresses.of(compiled, &links, step, Slot::of(region));
            let start = launches.len();
            launches.extend(kind.launches.iter().map(|launch| launch.moved(place)));
            steps.push(Stretch { cost: kind.cost, launches: start..launches.len() });
        }
        let pipelines = kinds.of_steps(compiled).flat_map(|kind| kind.pipelines.iter().cloned());
        let dispatches = Dispatches::new(device, &launches, pipelines)?;

        let may_fail = kinds.0.iter().any(|kind| kind.lookup.is_some());
        let change = links.iter().map(|link| link.step).min().filter(|_| may_fail).unwrap_or(0);
        let [harmless, rest] = [0..change, change..steps.len()]
            .map(|range| cut(&steps, range, &device.adapter.limits, |launch| dispatches.workgroups(launch)));
        let record = |part: &Part| {
            let mut commands = Commands::new(device)?;
            commands.record(|recorder| {
                match *part {
                    Part::Whole(Range { start, end }) => {
                        dispatches.record(recorder, steps[start].launches.start..steps[end - 1].launches.end);
                    }
                    Part::Slice { launch, columns, row, .. } => dispatches.record_row(recorder, launch, columns, row),
                }
                recorder.full_barrier();
                // The host looks for faults between parts. The download follows the last.
                if Some(part) != rest.last() {
                    recorder.host_barrier();
                }
            })?;
            Ok(commands)
        };
        let all = |parts: &[Part]| parts.iter().map(record).collect::<Result<Vec<_>>>();
        let parts = [all(&harmless)?, all(&rest)?];
        #[cfg(test)]
        compiled.context.recordings.lock().push(parts.iter().map(Vec::len).sum());
        Ok(Self { form: Form::of(kinds), links, dispatches, steps, parts, timing: None })
    }

    /// Takes the present arguments of `kinds`, which have its form.
    pub(super) fn adjust(&mut self, compiled: &Compiled, kinds: &Kinds) {
        for (step, kind) in self.steps.iter_mut().zip(kinds.of_steps(compiled)).filter(|(_, kind)| kind.varies) {
            step.cost = kind.cost;
            for (number, launch) in step.launches.clone().zip(&kind.launches) {
                self.dispatches.adjust(number, launch);
            }
        }
    }
}
