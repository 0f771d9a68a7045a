//! Runs the passes of a loop without the host between them.
//!
//! A value that is carried from pass to pass alternates between its input's buffer and its output's (ping-pong), and a
//! stacked result is updated in place. The launches of several passes are sorted into waves together, so work that does
//! not depend on the previous pass overlaps with it.

use ferrule_runtime::tensor_core::limits;
use ferrule_runtime::{Call, Data, Passes};

use super::io::OutputBinding;
use super::recording::Addresses;
use super::submissions::runs_per_submission;
use super::{RecordedPlan, regions};
use crate::context::Failure;
use crate::dispatches::Dispatches;
use crate::driver::{Commands, Region};
use crate::error::{Error, Result};
use crate::executable::CompiledGraph;
use crate::tensor::GpuTensor;

/// The passes that are sorted into waves together. It is even, so that each block starts from the same buffers.
const BLOCK: usize = 16;

/// The most blocks in a submission. A loop can be interrupted between two of those.
const MAX_BLOCKS: usize = 32;

pub(super) struct RecordedPasses {
    feeds: Vec<usize>,
    /// The launches of a block.
    dispatches: Dispatches,
    launches_per_pass: usize,
    /// The commands for the latest two numbers of passes: those of a full submission, and the rest.
    submissions: Vec<(usize, Commands)>,
}

impl RecordedPlan {
    #[allow(unsafe_code, reason = "submits commands")]
    pub(super) fn submit_passes(&mut self, call: Call<'_>, passes: Passes<'_>) -> Result<Option<Vec<Data>>, Failure> {
        let device = &self.compiled.context.device;
        let is_here = |data: &Data| data.downcast::<GpuTensor>().is_some_and(|tensor| tensor.buffer.is_on(device));
        if !call.inputs.iter().all(is_here) {
            return Ok(None);
        }
        // Overwriting the other values too would make each pass wait for all readers in the one before.
        let updates = &self.compiled.schedule.updates;
        let mut replaces = vec![None; passes.feeds.len()];
        for (output, input) in call.replacements() {
            if updates.iter().any(|updates| updates.ports.contains(&(input, output))) {
                replaces[output] = Some(input);
            }
        }
        let mut own = Call::new(call.inputs);
        own.keep = call.keep;
        own.replaces = &replaces;
        let (input_bindings, mut output_bindings) = self.bind_io(&own)?;

        let compiled = &self.compiled;
        let recording = self.recordings.last_mut().expect("`bind_io` has recorded");
        let blocks = runs_per_submission(&recording.steps, compiled.context.probes.limits(&compiled.context.device))
            / BLOCK as u64;
        // Beside such long passes, waiting for the host costs nothing.
        if blocks == 0 {
            return Ok(None);
        }
        let swaps: Vec<(usize, usize)> =
            passes.feeds.iter().copied().zip(0..).filter(|&(_, output)| replaces[output].is_none()).collect();
        let recorded = match &mut recording.passes {
            Some(recorded) if recorded.feeds == passes.feeds => recorded,
            slot => {
                let temporaries = &self.layout.temporaries(compiled, &self.templates).0;
                let arena = &self.arena;
                let addresses = Addresses { layout: &self.layout, arena, temporaries, faults: &self.faults };
                let (launches, _) = addresses.launches(compiled, &self.templates, &recording.aliases);
                let odd: Vec<_> =
                    launches.iter().map(|launch| launch.moved(|region| swapped(compiled, &swaps, region))).collect();
                let block: Vec<_> = launches.iter().chain(&odd).cycle().take(BLOCK * launches.len()).cloned().collect();
                let pipelines = self.templates.of_steps(compiled).flat_map(|template| &template.pipelines);
                let pipelines: Vec<_> = pipelines.cloned().collect();
                slot.insert(RecordedPasses {
                    feeds: passes.feeds.into(),
                    dispatches: Dispatches::new(&compiled.context.device, &block, pipelines.into_iter().cycle())?,
                    launches_per_pass: launches.len(),
                    submissions: Vec::new(),
                })
            }
        };
        recorded.dispatches.point_at(&regions(&input_bindings, &output_bindings));
        self.upload.record(|recorder| recorded.dispatches.record_arguments(recorder))?;
        let _lane = compiled.lane.lock();
        let mut upload = Some(&self.upload);
        let mut left = passes.count;
        while left > 0 {
            let count = left.min(MAX_BLOCKS.min(blocks as usize) * BLOCK);
            let commands = recorded.commands(compiled, count)?;
            // SAFETY: the plan or the bindings hold all that the commands name, the arguments point at it, and binding has
            // checked that operands lie in their buffers. The caller has given up the inputs that are written.
            unsafe { self.fence.run(upload.take().into_iter().chain([commands])) }?;
            recorded.dispatches.arguments_are_copied();
            self.faults.check(compiled, &self.templates)?;
            limits::check().map_err(Error::from)?;
            left -= count;
        }
        if passes.count.is_multiple_of(2) {
            for (input, output) in swaps {
                output_bindings[output] = OutputBinding::kept(input_bindings[input].buffer.clone());
            }
        }
        let buffers = output_bindings.iter().map(|output| &output.buffer);
        self.faults.check_overflows(compiled, super::tensors(compiled, &self.outputs, buffers))?;
        let results = self.outputs.iter().zip(output_bindings);
        results
            .map(|(output, binding)| output.finish(&compiled.context, binding, None))
            .collect::<Result<_, _>>()
            .map(Some)
    }
}

/// Where `region` is in an odd pass.
fn swapped(compiled: &CompiledGraph, swaps: &[(usize, usize)], region: Region) -> Region {
    let first_output = compiled.schedule.inputs.len();
    for &(input, output) in swaps {
        match region.placeholder_index() {
            Some(port) if port == input => return Region::placeholder(first_output + output, region.len),
            Some(port) if port == first_output + output => return Region::placeholder(input, region.len),
            _ => {}
        }
    }
    region
}

impl RecordedPasses {
    /// The commands for `count` passes.
    fn commands(&mut self, compiled: &CompiledGraph, count: usize) -> Result<&Commands> {
        if let Some(position) = self.submissions.iter().position(|(own, _)| *own == count) {
            return Ok(&self.submissions[position].1);
        }
        let mut commands = Commands::new(&compiled.context.device)?;
        commands.record(|recorder| {
            for first in (0..count).step_by(BLOCK) {
                self.dispatches.record(recorder, 0..BLOCK.min(count - first) * self.launches_per_pass);
                recorder.full_barrier();
            }
            recorder.host_barrier();
        })?;
        self.submissions.truncate(1);
        self.submissions.insert(0, (count, commands));
        Ok(&self.submissions[0].1)
    }
}
