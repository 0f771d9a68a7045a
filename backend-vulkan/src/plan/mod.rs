//! A plan: a graph with its sizes bound, its memory allocated, and its kernels recorded once.
//!
//! Only the copies between host and device are recorded for each run, because their buffers differ from call to call. A
//! *port* is an input or an output of a plan. A *step* is what the schedule runs as one: a kernel, or independent
//! elementwise kernels.

mod aliases;
mod arena;
mod bind;
mod blocks;
mod faults;
mod host_copy;
mod io;
mod recording;
mod repeat;
mod sizes;
mod submissions;
mod templates;
mod timing;

use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Tensor};
use ferrule_runtime::tensor_core::limits;
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Call, Data, Passes, Plan, PlanStats};

use self::aliases::Alias;
use self::arena::ArenaLayout;
use self::blocks::Arena;
use self::faults::FaultReports;
use self::io::{Input, InputBinding, Output, OutputBinding};
use self::recording::{Addresses, Recording, RecordingKey};
pub(crate) use self::templates::StepInfo;
use self::templates::StepTemplates;
use self::timing::Timing;
use crate::context::Failure;
use crate::driver::{Buffer, Commands, Fence, Region};
use crate::error::Error;
use crate::executable::CompiledGraph;
use crate::tensor::GpuTensor;

/// A growing KV cache cycles through a few classes of length, such as the multiples of four, each with its own kernels.
const MAX_RECORDINGS: usize = 8;
/// An arena that must grow gets the capacity for its KV cache to double, and for at least this many more tokens.
const MIN_GROWTH: usize = 256;
/// The submissions that are in flight at once. A run can be interrupted between such batches.
const MAX_IN_FLIGHT: usize = 2;

pub(crate) struct RecordedPlan {
    compiled: CompiledGraph,
    sizes: Bindings,
    choices: Choices,
    templates: StepTemplates,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    layout: ArenaLayout,
    live_bytes: usize,
    arena: Arena,
    faults: FaultReports,
    /// The one that ran last is the last.
    recordings: Vec<Recording>,
    /// Whether the sizes have changed since then.
    is_resized: bool,
    upload: Commands,
    download: Commands,
    /// Whether those commands copy nothing, and so serve every run that leaves all outputs on the device.
    has_empty_download: bool,
    fence: Fence,
    in_flight: Option<InFlight>,
}

/// The ports of a run that was submitted, and has not been waited for.
struct InFlight {
    _inputs: Vec<InputBinding>,
    outputs: Vec<Arc<Buffer>>,
}

impl Drop for RecordedPlan {
    fn drop(&mut self) {
        if self.in_flight.is_some() {
            let _nobody_asks = self.fence.wait();
        }
    }
}

impl Plan for RecordedPlan {
    fn run(&mut self, call: Call<'_>) -> ferrule_runtime::Result<Vec<Data>> {
        let outputs = self.execute(call, false);
        self.release_ports();
        outputs.map_err(|failure| self.compiled.context.report(failure))
    }

    fn submit(&mut self, call: Call<'_>) -> ferrule_runtime::Result<Vec<Data>> {
        let is_queued = (0..self.outputs.len()).all(|output| call.keeps(output)) && call.events.is_none();
        if !is_queued {
            return self.run(call);
        }
        self.execute(call, true).map_err(|failure| self.compiled.context.report(failure))
    }

    fn is_done(&self) -> bool {
        self.in_flight.is_none() || self.fence.is_done()
    }

    fn wait(&mut self) -> ferrule_runtime::Result<()> {
        let Some(run) = self.in_flight.take() else { return Ok(()) };
        self.fence.wait().map_err(|error| self.compiled.context.report(error))?;
        self.release_ports();
        self.faults.check(&self.compiled, &self.templates)?;
        self.faults.check_overflows(&self.compiled, tensors(&self.compiled, &self.outputs, &run.outputs))
    }

    fn repeat(&mut self, call: Call<'_>, passes: Passes<'_>) -> ferrule_runtime::Result<Option<Vec<Data>>> {
        self.submit_passes(call, passes).map_err(|failure| self.compiled.context.report(failure))
    }

    fn can_rebind(&self, sizes: &Bindings) -> bool {
        let gemm_sizes = &self.compiled.gemm_sizes;
        !gemm_sizes.is_empty() && gemm_sizes.iter().all(|size| size.eval(sizes) == size.eval(&self.sizes))
    }

    fn rebind(&mut self, sizes: &Bindings) -> ferrule_runtime::Result<()> {
        self.wait()?;
        self.resize(&self.compiled.schedule.complete(sizes)?).map_err(|failure| self.compiled.context.report(failure))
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

impl RecordedPlan {
    pub(crate) fn new(compiled: &CompiledGraph, sizes: &Bindings, choices: &Choices) -> Result<Self, Failure> {
        let (inputs, outputs) = ports(compiled, sizes)?;
        let device = &compiled.context.device;
        let layout = ArenaLayout::new(compiled, sizes)?;
        let templates = StepTemplates::new(compiled, sizes, choices, &layout)?;
        Ok(Self {
            compiled: compiled.clone(),
            sizes: sizes.clone(),
            choices: choices.clone(),
            live_bytes: layout.live_bytes(compiled),
            arena: Arena::new(compiled, &layout.temporaries(compiled, &templates).1)?,
            templates,
            inputs,
            outputs,
            layout,
            faults: FaultReports::new(device, compiled.steps.len())?,
            recordings: Vec::new(),
            is_resized: false,
            upload: Commands::new(device)?,
            download: Commands::new(device)?,
            has_empty_download: false,
            fence: Fence::on_queue(device, compiled.lane.queue)?,
            in_flight: None,
        })
    }

    /// Becomes the plan for other sizes. It has the kernels that a new one would have, and so gives the same bits.
    fn resize(&mut self, sizes: &Bindings) -> Result<(), Failure> {
        let compiled = &self.compiled;
        (self.inputs, self.outputs) = ports(compiled, sizes)?;
        self.templates = std::mem::take(&mut self.templates).resized(compiled, sizes, &self.choices)?;
        if !self.layout.fits(compiled, &self.templates) {
            let roomy = ArenaLayout::with_capacity(compiled, sizes, &sizes.doubled_since(&self.sizes, MIN_GROWTH));
            self.layout = roomy.or_else(|_| ArenaLayout::new(compiled, sizes))?;
            self.live_bytes = self.layout.live_bytes(compiled);
            self.recordings.clear();
        }
        self.sizes = sizes.clone();
        self.is_resized = true;
        Ok(())
    }

    /// A lane has many plans, so those give the large buffers of their ports back to the pool after each run.
    fn release_ports(&mut self) {
        if self.compiled.lane.is_shared() {
            self.inputs.iter_mut().for_each(Input::release);
            self.outputs.iter_mut().for_each(Output::release);
        }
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
        let (temporaries, blocks) = self.layout.temporaries(compiled, templates);
        if !self.arena.holds(&blocks) {
            self.recordings.clear();
            self.arena = Arena::new(compiled, &blocks)?;
        }
        let addresses =
            Addresses { layout: &self.layout, arena: &self.arena, temporaries: &temporaries, faults: &self.faults };
        self.recordings.push(Recording::new(compiled, templates, &addresses, aliases)?);
        self.recordings.drain(..self.recordings.len().saturating_sub(MAX_RECORDINGS));
        Ok(())
    }

    /// Points the kernels at where they are to find each input and leave each output of `call`.
    fn bind_io(&mut self, call: &Call<'_>) -> Result<(Vec<InputBinding>, Vec<OutputBinding>), Failure> {
        self.wait()?;
        if self.arena.is_outgrown(&self.compiled) {
            self.recordings.clear();
            self.arena = Arena::new(&self.compiled, &self.layout.temporaries(&self.compiled, &self.templates).1)?;
        }
        let (aliases, given) = Alias::all(&self.compiled, call, &self.outputs)?;
        if self.is_resized || self.recordings.last().is_none_or(|recording| recording.aliases != aliases) {
            self.record(aliases.clone())?;
            self.is_resized = false;
        }
        let device = &self.compiled.context.device;
        let mut input_bindings = Vec::with_capacity(self.inputs.len());
        for (input, data) in self.inputs.iter_mut().zip(&given) {
            input_bindings.push(input.binding(device, data)?);
        }
        let mut output_bindings = Vec::with_capacity(self.outputs.len());
        for (i, output) in self.outputs.iter_mut().enumerate() {
            let binding = match aliases.iter().find(|alias| alias.output == i) {
                Some(alias) => OutputBinding::kept(input_bindings[alias.input].buffer.clone()),
                None => output.binding(device, call.keeps(i))?,
            };
            output_bindings.push(binding);
        }
        for input in &input_bindings {
            self.fence.after_writes_to(&input.buffer);
        }
        let regions = regions(&input_bindings, &output_bindings);
        self.recordings.last_mut().expect("it has just been recorded").dispatches.point_at(&regions);
        Ok((input_bindings, output_bindings))
    }

    /// Runs, and waits for the end unless the run `is_queued`.
    #[allow(unsafe_code, reason = "submits commands")]
    fn execute(&mut self, mut call: Call<'_>, is_queued: bool) -> Result<Vec<Data>, Failure> {
        let start = Instant::now();
        let (input_bindings, output_bindings) = self.bind_io(&call)?;
        let compiled = &self.compiled;
        let binding_time = start.elapsed();
        let recording = self.recordings.last_mut().expect("`bind_io` has recorded");
        if call.events.is_some() && recording.timing.is_none() {
            recording.timing = Some(Timing::new(&compiled.context.device, &recording.dispatches, &recording.steps)?);
        }
        let timing = if call.events.is_some() { recording.timing.as_ref() } else { None };
        let inputs = || self.inputs.iter().zip(&input_bindings);
        let arguments = recording.dispatches.arguments_to_copy();
        // Every run ends with a barrier, so one that copies nothing needs none at its start.
        let uploads =
            timing.is_some() || arguments.is_some() || inputs().any(|(input, binding)| input.is_copied(binding));
        if uploads {
            self.upload.record(|recorder| {
                if let Some(timing) = timing {
                    timing.begin(recorder);
                }
                recorder.copy_all(inputs().filter_map(|(input, binding)| input.pending_copy(binding)).chain(arguments));
                recorder.full_barrier();
            })?;
        }
        let downloads =
            || self.outputs.iter().zip(&output_bindings).filter_map(|(own, binding)| own.pending_copy(binding));
        let is_empty = timing.is_none() && downloads().next().is_none();
        if !(is_empty && self.has_empty_download) {
            self.has_empty_download = false;
            self.download.record(|recorder| {
                if let Some(timing) = timing {
                    timing.before_download(recorder);
                }
                if !is_empty {
                    recorder.copy_all(downloads());
                }
                recorder.host_barrier();
                if let Some(timing) = timing {
                    timing.end(recorder);
                }
            })?;
            self.has_empty_download = is_empty;
        }

        let start = Instant::now();
        for (input, binding) in self.inputs.iter_mut().zip(&input_bindings) {
            // SAFETY: a failed submission waits for the queue, and otherwise the fence is waited for below.
            unsafe { input.stage(binding, &mut self.fence) }?;
        }
        let staging = binding_time + start.elapsed();
        let (before_writes, rest) = match timing {
            Some(timing) => (&[][..], &timing.submissions),
            None => (&recording.before_writes[..], &recording.rest),
        };
        let (early, last) = rest.split_at(rest.len().saturating_sub(MAX_IN_FLIGHT));
        let mut upload = if uploads { Some(&self.upload) } else { None };
        let lane = compiled.lane.lock();
        for batch in before_writes.chunks(MAX_IN_FLIGHT).chain(early.chunks(MAX_IN_FLIGHT)) {
            // SAFETY: the plan or the bindings hold all that the commands name, the arguments point at it, and binding
            // has checked that operands lie in their buffers. No tensor shares a destination.
            unsafe { self.fence.start_separately(upload.take(), batch, None, false) }?;
            self.fence.wait()?;
            self.faults.check(compiled, &self.templates)?;
            limits::check().map_err(Error::from)?;
        }
        // SAFETY: as above. A queued run keeps the bindings' buffers, and the plan waits before it changes or is dropped.
        let event = unsafe { self.fence.start_separately(upload, last, Some(&self.download), is_queued) }?;
        drop(lane);
        let uploaded_bytes = input_bindings.iter().map(InputBinding::copied_bytes).sum();
        if is_queued {
            let outputs: Vec<_> = output_bindings.iter().map(|output| output.buffer.clone()).collect();
            if let Some(event) = event {
                outputs.iter().for_each(|buffer| buffer.set_written_by(event));
            }
            let inputs = input_bindings.into_iter().map(InputBinding::staged).collect();
            self.in_flight = Some(InFlight { _inputs: inputs, outputs });
        } else {
            self.fence.wait()?;
            self.faults.check(compiled, &self.templates)?;
            let buffers = output_bindings.iter().map(|output| &output.buffer);
            self.faults.check_overflows(compiled, tensors(compiled, &self.outputs, buffers))?;
        }

        let bytes = [uploaded_bytes, output_bindings.iter().map(OutputBinding::copied_bytes).sum()];
        let start = Instant::now();
        let mut results = Vec::with_capacity(self.outputs.len());
        for (position, (output, binding)) in self.outputs.iter().zip(output_bindings).enumerate() {
            let overwritten =
                recording.aliases.iter().find(|alias| alias.output == position).map(|alias| &call.inputs[alias.input]);
            let is_same = |input: &&Data| {
                input.downcast::<GpuTensor>().is_some_and(|own| Arc::ptr_eq(&own.buffer, &binding.buffer))
            };
            results.push(match overwritten.filter(is_same) {
                Some(input) => input.clone(),
                None => output.finish(&compiled.context, binding, call.take_buffer(position, output.bytes))?,
            });
        }
        if let (Some(timing), Some(events)) = (timing, call.events) {
            events.extend(timing.events(&recording.steps, &compiled.infos, [staging, start.elapsed()], bytes)?);
        }
        recording.dispatches.arguments_are_copied();
        Ok(results)
    }
}

/// The `outputs` as the kernels have left them in these `buffers`.
fn tensors<'a>(
    compiled: &CompiledGraph,
    outputs: &[Output],
    buffers: impl IntoIterator<Item = &'a Arc<Buffer>>,
) -> impl Iterator<Item = GpuTensor> {
    outputs.iter().zip(buffers).map(|(output, buffer)| GpuTensor {
        context: compiled.context.clone(),
        buffer: buffer.clone(),
        dtype: output.dtype,
        shape: output.shape.clone(),
    })
}

/// Where each port is in one run.
fn regions(inputs: &[InputBinding], outputs: &[OutputBinding]) -> Vec<Region> {
    let buffers = inputs.iter().map(|input| &input.buffer).chain(outputs.iter().map(|output| &output.buffer));
    buffers.map(|buffer| buffer.region()).collect()
}

fn ports(compiled: &CompiledGraph, sizes: &Bindings) -> Result<(Vec<Input>, Vec<Output>), Failure> {
    let device = &compiled.context.device;
    let allocate = if compiled.lane.is_shared() { Buffer::recycled } else { Buffer::pooled };
    let mut inputs = Vec::new();
    for (dtype, shape) in &compiled.schedule.inputs {
        inputs.push(Input::new(device, Tensor::bytes_needed(*dtype, &sizes.shape(shape)?)?, allocate)?);
    }
    let mut outputs = Vec::new();
    for (dtype, shape) in &compiled.schedule.outputs {
        outputs.push(Output::new(device, *dtype, sizes.shape(shape)?, allocate)?);
    }
    Ok((inputs, outputs))
}
