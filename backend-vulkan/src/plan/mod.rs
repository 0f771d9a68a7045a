//! A graph with its sizes bound: its memory, and its kernels recorded once.
//!
//! Only the copies between host and device are recorded for each run, because their ends differ from call to call.

mod bind;
mod faults;
mod foresight;
mod links;
mod ports;
mod recording;
mod timing;
mod twins;

use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Tensor};
use ferrule_runtime::schedule::{MemoryPlan, Storage};
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Call, Data, Plan, PlanStats};

use self::bind::Binder;
use self::faults::Faults;
pub(crate) use self::foresight::Foresight;
use self::links::Link;
use self::ports::{Inlet, Input, Outlet, Output};
use self::recording::{Kernels, Recording};
use self::timing::Timing;
use crate::context::Fault;
use crate::driver::{Buffer, Commands, Fence, Location, Recorder, Region};
use crate::executable::Compiled;
use crate::lower::{Lowering, Workspace};

/// A cache line on every GPU.
const ALIGNMENT: usize = 256;

pub(crate) struct Recorded {
    compiled: Compiled,
    kernels: Kernels,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    arena: Buffer,
    workspace: Workspace,
    faults: Faults,
    recording: Recording,
    upload: Commands,
    download: Commands,
    fence: Fence,
}

impl Recorded {
    pub(crate) fn new(compiled: &Compiled, sizes: &Bindings, choices: &Choices) -> Result<Self, Fault> {
        let (Compiled { context, schedule, weights, .. }, device) = (compiled, &compiled.context.device);
        let inputs = schedule.inputs.iter();
        let inputs =
            inputs.map(|(dtype, shape)| Input::new(device, Tensor::bytes_needed(*dtype, &sizes.shape(shape)?)?));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let outputs = schedule.outputs.iter().map(|(dtype, shape)| Output::new(device, *dtype, sizes.shape(shape)?));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;

        let layout = MemoryPlan::new(schedule, sizes, ALIGNMENT)?;
        let arena = Buffer::recycled(device, layout.arena_bytes(), Location::Device)?;
        let regions = schedule.buffers.iter().enumerate().map(|(i, buffer)| match buffer.storage {
            Storage::Input(position) => Some(Region::stand_in(position, inputs[position].bytes)),
            Storage::Output(position) => Some(Region::stand_in(inputs.len() + position, outputs[position].bytes)),
            Storage::Constant(_) | Storage::Derived(_) => weights.plain(i),
            Storage::Scratch => Some(arena.region().part(layout.range(i).start, layout.range(i).len())),
        });
        let (mut workspace, mut faults) =
            (Workspace::new(device.clone()), Faults::new(device, schedule.kernels.len())?);
        let (regions, lowering) = (regions.collect(), Lowering::new(context, &mut workspace));
        let mut binder = Binder { sizes, precision: compiled.precision, regions, faults: &mut faults, lowering };
        let kernels = twins::bind_all(compiled, &mut binder, choices)?;

        let (upload, download, fence) = (Commands::new(device)?, Commands::new(device)?, Fence::new(device)?);
        let (compiled, recording) = (compiled.clone(), Recording::new(device, &kernels, Vec::new(), false)?);
        Ok(Self { compiled, kernels, inputs, outputs, arena, workspace, faults, recording, upload, download, fence })
    }

    /// Points the kernels at where they are to find each input and leave each output of `call`.
    fn route(&mut self, call: &Call<'_>) -> Result<(Vec<Inlet>, Vec<Outlet>), Fault> {
        let ((links, given), device) = (Link::all(&self.compiled, call)?, &self.compiled.context.device);
        if links != self.recording.links {
            self.recording = Recording::new(device, &self.kernels, links, self.faults.watches_any())?;
        }
        let inlets = self.inputs.iter_mut().zip(&given).map(|(input, data)| input.inlet(device, data));
        let inlets = inlets.collect::<Result<Vec<_>, _>>()?;
        let outlets = self.outputs.iter_mut().enumerate().map(|(i, output)| {
            match self.recording.links.iter().find(|link| link.output == i) {
                Some(link) => Ok(Outlet::kept(inlets[link.input].buffer.clone())),
                None => output.outlet(device, call.keeps(i)),
            }
        });
        let outlets = outlets.collect::<Result<Vec<_>, _>>()?;
        let buffers = inlets.iter().map(|inlet| &inlet.buffer).chain(outlets.iter().map(|outlet| &outlet.buffer));
        self.recording.dispatches.point_at(&Vec::from_iter(buffers.map(|buffer| buffer.region())));
        Ok((inlets, outlets))
    }

    #[allow(unsafe_code, reason = "submits commands")]
    fn submit(&mut self, call: Call<'_>) -> Result<Vec<Data>, Fault> {
        let ((inlets, outlets), context) = (self.route(&call)?, &self.compiled.context);
        let (device, steps, recording) = (&context.device, &self.kernels.steps, &mut self.recording);
        if call.events.is_some() && recording.timing.is_none() {
            recording.timing = Some(Timing::new(device, &recording.dispatches, steps)?);
        }
        let timing = recording.timing.as_ref().filter(|_| call.events.is_some());
        self.upload.record(|recorder| {
            timing.inspect(|timing| timing.begin(recorder));
            let copies = self.inputs.iter().zip(&inlets).filter_map(|(input, inlet)| input.ends(inlet));
            copy_all(recorder, copies.chain(recording.dispatches.arguments_to_copy()));
            recorder.full_barrier();
        })?;
        self.download.record(|recorder| {
            copy_all(recorder, self.outputs.iter().zip(&outlets).filter_map(|(output, outlet)| output.ends(outlet)));
            recorder.host_barrier();
            timing.inspect(|timing| timing.end(recorder));
        })?;

        let start = Instant::now();
        // SAFETY: a failed submission waits for the queue, and otherwise the fence is waited for below.
        self.inputs.iter_mut().zip(&inlets).try_for_each(|(input, inlet)| unsafe { input.stage(inlet) })?;
        let staging = start.elapsed();
        let [harmless, rest] =
            timing.map_or_else(|| recording.parts(), |timing| [&[], std::slice::from_ref(&timing.kernels)]);
        // SAFETY: the plan or the routes hold all that the commands name, the arguments point at it, and
        // binding has checked that operands lie in their buffers. No tensor shares a destination.
        unsafe {
            if !harmless.is_empty() {
                self.fence.run_in_parts(Some(&self.upload), harmless, None)?;
                self.faults.check()?;
            }
            self.fence.run_in_parts(Some(&self.upload).filter(|_| harmless.is_empty()), rest, Some(&self.download))?;
        }
        self.faults.check()?;

        let bytes = [inlets.iter().map(Inlet::copied_bytes).sum(), outlets.iter().map(Outlet::copied_bytes).sum()];
        let start = Instant::now();
        let results =
            self.outputs.iter().zip(outlets).map(|(output, outlet)| output.deliver(context, outlet)).collect();
        if let (Some(timing), Some(events)) = (timing, call.events) {
            events.extend(timing.events(steps, &self.compiled.infos, [staging, start.elapsed()], bytes)?);
        }
        recording.dispatches.arguments_are_copied();
        results
    }
}

/// Copies each buffer to its partner, once all earlier work is done.
fn copy_all<'a>(recorder: &mut Recorder<'_>, copies: impl Iterator<Item = [&'a Buffer; 2]>) {
    recorder.full_barrier();
    copies.for_each(|[from, to]| recorder.copy((from, 0), (to, 0), from.len()));
}

impl Plan for Recorded {
    fn run(&mut self, call: Call<'_>) -> ferrule_runtime::Result<Vec<Data>> {
        self.submit(call).map_err(|fault| self.compiled.context.report(fault))
    }

    fn stats(&self) -> PlanStats {
        let scratch = self.arena.len() + self.workspace.bytes();
        PlanStats::new(self.compiled.weights.bytes(), scratch, Some(self.kernels.launches.len()))
    }
}
