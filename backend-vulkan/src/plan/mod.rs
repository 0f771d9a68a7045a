//! A plan: a graph with its sizes bound, its memory allocated, and its kernels recorded once.
//!
//! Only the copies between host and device are recorded for each run, because their buffers differ from call to call. A
//! *port* is an input or an output of a plan. A *step* is what the schedule runs as one: a kernel, or independent
//! elementwise kernels.

mod aliases;
mod arena;
mod bind;
mod faults;
mod host_copy;
mod io;
mod kv_cache;
mod recording;
mod sizes;
mod submissions;
mod templates;
mod timing;

use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Tensor};
use ferrule_runtime::tensor_core::limits;
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Call, Data, PlanStats};

use self::aliases::Alias;
use self::arena::ArenaLayout;
use self::faults::FaultReports;
use self::io::{Input, InputBinding, Output, OutputBinding};
pub(crate) use self::kv_cache::PlanReuse;
use self::recording::{Addresses, Recording, RecordingKey};
pub(crate) use self::templates::StepInfo;
use self::templates::StepTemplates;
use self::timing::Timing;
use crate::context::Failure;
use crate::driver::{Buffer, Commands, Fence, Location, Recorder};
use crate::error::Error;
use crate::executable::CompiledGraph;

/// A growing KV cache cycles through a few classes of length, such as the multiples of four, each with its own kernels.
const MAX_RECORDINGS: usize = 8;
/// The submissions that are in flight at once. A run can be interrupted between such batches.
const MAX_IN_FLIGHT: usize = 2;
/// A smaller arena comes from the buffer pool, and has some spare capacity.
const MIN_UNPOOLED_ARENA_BYTES: usize = 256 << 10;

struct RecordedPlan {
    compiled: CompiledGraph,
    sizes: Bindings,
    choices: Choices,
    templates: StepTemplates,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    layout: ArenaLayout,
    live_bytes: usize,
    arena: Buffer,
    faults: FaultReports,
    /// The one for the present sizes is the last.
    recordings: Vec<Recording>,
    upload: Commands,
    download: Commands,
    fence: Fence,
}

impl RecordedPlan {
    fn new(compiled: &CompiledGraph, sizes: &Bindings, choices: &Choices) -> Result<Self, Failure> {
        let (inputs, outputs) = ports(compiled, sizes)?;
        let device = &compiled.context.device;
        let layout = ArenaLayout::new(compiled, sizes)?;
        Buffer::check_len(device, layout.arena_bytes())?;
        let templates = StepTemplates::new(compiled, sizes, choices, &layout)?;
        let mut plan = Self {
            compiled: compiled.clone(),
            sizes: sizes.clone(),
            choices: choices.clone(),
            live_bytes: layout.live_bytes(compiled),
            arena: arena(compiled, layout.temporaries(compiled, &templates).1)?,
            templates,
            inputs,
            outputs,
            layout,
            faults: FaultReports::new(device, compiled.steps.len())?,
            recordings: Vec::new(),
            upload: Commands::new(device)?,
            download: Commands::new(device)?,
            fence: Fence::new(device)?,
        };
        plan.record(Vec::new())?;
        Ok(plan)
    }

    /// The plan for other sizes. It has the kernels that a new one would have, and so gives the same bits.
    fn resized(mut self, sizes: &Bindings) -> Result<Self, Failure> {
        let compiled = &self.compiled;
        (self.inputs, self.outputs) = ports(compiled, sizes)?;
        self.templates = self.templates.resized(compiled, sizes, &self.choices)?;
        if !self.layout.fits(compiled, &self.templates) {
            let larger = kv_cache::larger_sizes(&compiled.schedule, &self.sizes, sizes)
                .filter_map(|sizes| ArenaLayout::new(compiled, &sizes).ok())
                .find(|layout| layout.fits(compiled, &self.templates));
            self.layout = match larger {
                Some(layout) => layout,
                None => ArenaLayout::new(compiled, sizes)?,
            };
            self.live_bytes = self.layout.live_bytes(compiled);
            self.recordings.clear();
        }
        self.sizes = sizes.clone();
        let aliases = self.recordings.last().map_or(Vec::new(), |recording| recording.aliases.clone());
        self.record(aliases)?;
        Ok(self)
    }

    /// Makes the last recording one for the present sizes and these aliases.
    fn record(&mut self, aliases: Vec<Alias>) -> Result<(), Failure> {
        let compiled = &self.compiled;
        let templates = &self.templates;
        let key = RecordingKey::of(&self.templates);
        if let Some(at) = self.recordings.iter().rposition(|old| old.key == key && old.aliases == aliases) {
            let mut recording = self.recordings.remove(at);
            recording.adjust(compiled, templates);
            self.recordings.push(recording);
            return Ok(());
        }
        let (temporaries, bytes) = self.layout.temporaries(compiled, templates);
        if bytes > self.arena.len() {
            self.recordings.clear();
            self.arena = arena(compiled, bytes)?;
        }
        let addresses = Addresses {
            layout: &self.layout,
            arena: self.arena.region(),
            temporaries: &temporaries,
            faults: &self.faults,
        };
        self.recordings.push(Recording::new(compiled, templates, &addresses, aliases)?);
        self.recordings.drain(..self.recordings.len().saturating_sub(MAX_RECORDINGS));
        Ok(())
    }

    /// Points the kernels at where they are to find each input and leave each output of `call`.
    fn bind_io(&mut self, call: &Call<'_>) -> Result<(Vec<InputBinding>, Vec<OutputBinding>), Failure> {
        let (aliases, given) = Alias::all(&self.compiled, call)?;
        if self.recordings.last().is_none_or(|recording| recording.aliases != aliases) {
            self.record(aliases.clone())?;
        }
        let device = &self.compiled.context.device;
        let mut regions = Vec::with_capacity(self.inputs.len() + self.outputs.len());
        let mut input_bindings = Vec::with_capacity(self.inputs.len());
        for (input, data) in self.inputs.iter_mut().zip(&given) {
            let binding = input.binding(device, data)?;
            regions.push(binding.buffer.region());
            input_bindings.push(binding);
        }
        let mut output_bindings = Vec::with_capacity(self.outputs.len());
        for (i, output) in self.outputs.iter_mut().enumerate() {
            let binding = match aliases.iter().find(|alias| alias.output == i) {
                Some(alias) => OutputBinding::kept(input_bindings[alias.input].buffer.clone()),
                None => output.binding(device, call.keeps(i))?,
            };
            regions.push(binding.buffer.region());
            output_bindings.push(binding);
        }
        self.recordings.last_mut().expect("it has just been recorded").dispatches.point_at(&regions);
        Ok((input_bindings, output_bindings))
    }

    #[allow(unsafe_code, reason = "submits commands")]
    fn submit(&mut self, call: Call<'_>) -> Result<Vec<Data>, Failure> {
        let start = Instant::now();
        let (input_bindings, output_bindings) = self.bind_io(&call)?;
        let compiled = &self.compiled;
        let binding_time = start.elapsed();
        let recording = self.recordings.last_mut().expect("`bind_io` has recorded");
        if call.events.is_some() && recording.timing.is_none() {
            recording.timing = Some(Timing::new(&compiled.context.device, &recording.dispatches, &recording.steps)?);
        }
        let timing = if call.events.is_some() { recording.timing.as_ref() } else { None };
        self.upload.record(|recorder| {
            if let Some(timing) = timing {
                timing.begin(recorder);
            }
            let copies =
                self.inputs.iter().zip(&input_bindings).filter_map(|(input, binding)| input.pending_copy(binding));
            copy_all(recorder, copies.chain(recording.dispatches.arguments_to_copy()));
            recorder.full_barrier();
        })?;
        self.download.record(|recorder| {
            if let Some(timing) = timing {
                timing.before_download(recorder);
            }
            copy_all(
                recorder,
                self.outputs.iter().zip(&output_bindings).filter_map(|(output, binding)| output.pending_copy(binding)),
            );
            recorder.host_barrier();
            if let Some(timing) = timing {
                timing.end(recorder);
            }
        })?;

        let start = Instant::now();
        for (input, binding) in self.inputs.iter_mut().zip(&input_bindings) {
            // SAFETY: a failed submission waits for the queue, and otherwise the fence is waited for below.
            unsafe { input.stage(binding) }?;
        }
        let staging = binding_time + start.elapsed();
        let (before_writes, rest) = match timing {
            Some(timing) => (&[][..], &timing.submissions),
            None => (&recording.before_writes[..], &recording.rest),
        };
        let (early, last) = rest.split_at(rest.len().saturating_sub(MAX_IN_FLIGHT));
        let mut upload = Some(&self.upload);
        // SAFETY: the plan or the bindings hold all that the commands name, the arguments point at it, and binding has
        // checked that operands lie in their buffers. No tensor shares a destination.
        let mut run =
            |submissions, download| unsafe { self.fence.run_separately(upload.take(), submissions, download) };
        for batch in before_writes.chunks(MAX_IN_FLIGHT).chain(early.chunks(MAX_IN_FLIGHT)) {
            run(batch, None)?;
            self.faults.check(compiled, &self.templates)?;
            limits::check().map_err(Error::from)?;
        }
        run(last, Some(&self.download))?;
        self.faults.check(compiled, &self.templates)?;

        let bytes = [
            input_bindings.iter().map(InputBinding::copied_bytes).sum(),
            output_bindings.iter().map(OutputBinding::copied_bytes).sum(),
        ];
        let start = Instant::now();
        let results =
            self.outputs.iter().zip(output_bindings).map(|(output, binding)| output.finish(&compiled.context, binding));
        let results = results.collect();
        if let (Some(timing), Some(events)) = (timing, call.events) {
            events.extend(timing.events(&recording.steps, &compiled.infos, [staging, start.elapsed()], bytes)?);
        }
        recording.dispatches.arguments_are_copied();
        results
    }

    fn stats(&self) -> PlanStats {
        let ports = self.inputs.iter().map(Input::device_bytes).chain(self.outputs.iter().map(Output::device_bytes));
        let arguments = self.recordings.iter().map(|recording| recording.dispatches.argument_bytes());
        let scratch = self.arena.capacity() + ports.chain(arguments).sum::<usize>();
        let dispatches = self.templates.of_steps(&self.compiled).map(|template| template.launches.len()).sum();
        let mut stats = PlanStats::new(self.compiled.weights.bytes(), scratch, Some(dispatches));
        stats.live_bytes = Some(self.live_bytes);
        stats
    }
}

fn arena(compiled: &CompiledGraph, bytes: usize) -> Result<Buffer, Error> {
    let allocate = if bytes < MIN_UNPOOLED_ARENA_BYTES { Buffer::pooled } else { Buffer::new };
    allocate(&compiled.context.device, bytes, Location::Device)
}

fn ports(compiled: &CompiledGraph, sizes: &Bindings) -> Result<(Vec<Input>, Vec<Output>), Failure> {
    let device = &compiled.context.device;
    let mut inputs = Vec::new();
    for (dtype, shape) in &compiled.schedule.inputs {
        inputs.push(Input::new(device, Tensor::bytes_needed(*dtype, &sizes.shape(shape)?)?)?);
    }
    let mut outputs = Vec::new();
    for (dtype, shape) in &compiled.schedule.outputs {
        outputs.push(Output::new(device, *dtype, sizes.shape(shape)?)?);
    }
    Ok((inputs, outputs))
}

/// Records each `[from, to]` copy, after all earlier work.
fn copy_all<'a>(recorder: &mut Recorder<'_>, copies: impl Iterator<Item = [&'a Buffer; 2]>) {
    recorder.full_barrier();
    for [from, to] in copies {
        recorder.copy((from, 0), (to, 0), from.len());
    }
}
