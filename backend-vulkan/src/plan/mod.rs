//! A graph with its sizes bound: its memory, and its kernels recorded once.
//!
//! A run is one submission of three command buffers. Only the first and the last, which copy the inputs and the
//! outputs, are recorded anew, because their ends differ from call to call.

mod bind;
mod faults;
mod links;
mod ports;
mod timing;

use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Tensor};
use ferrule_runtime::schedule::{MemoryPlan, Storage};
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Call, Data, Plan, PlanStats};

use self::bind::Binder;
use self::faults::Faults;
use self::links::Link;
use self::ports::{Input, Output};
use self::timing::{Step, Timing};
use crate::context::{Context, Fault};
use crate::dispatches::Dispatches;
use crate::driver::{Buffer, Commands, Fence, Location, Recorder};
use crate::executable::Compiled;
use crate::lower::{Lowering, Workspace};
use crate::weights::Weights;

/// A cache line on every GPU.
const ALIGNMENT: usize = 256;

/// Everything that the kernels' addresses point into.
struct Memory {
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    arena: Buffer,
    workspace: Workspace,
    faults: Faults,
    weights: Arc<Weights>,
}

pub(crate) struct Recorded {
    context: Arc<Context>,
    /// What it was recorded from.
    source: (Compiled, Bindings, Choices),
    links: Vec<Link>,
    memory: Memory,
    dispatches: Dispatches,
    steps: Vec<Step>,
    upload: Commands,
    /// The kernels before the first that changes a linked buffer, if one may meet an index out of range. They are
    /// submitted by themselves, so that a failed run changes nothing.
    harmless: Option<Commands>,
    kernels: Commands,
    download: Commands,
    fence: Fence,
    /// Made for the first profile.
    timing: Option<Timing>,
}

impl Memory {
    fn new(compiled: &Compiled, sizes: &Bindings, layout: &MemoryPlan, links: &[Link]) -> Result<Self, Fault> {
        let device = &compiled.context.device;
        let inputs = compiled.schedule.inputs.iter().enumerate().map(|(i, (dtype, shape))| {
            Input::new(
                device,
                Tensor::bytes_needed(*dtype, &sizes.shape(shape)?)?,
                links.iter().find(|link| link.input == i),
            )
        });
        let outputs = compiled.schedule.outputs.iter().enumerate().map(|(i, (dtype, shape))| {
            Output::new(device, *dtype, sizes.shape(shape)?, links.iter().find(|link| link.output == i))
        });
        Ok(Self {
            inputs: inputs.collect::<Result<_, _>>()?,
            outputs: outputs.collect::<Result<_, _>>()?,
            arena: Buffer::new(device, layout.arena_bytes(), Location::Device)?,
            workspace: Workspace::new(device.clone()),
            faults: Faults::new(device, compiled.schedule.kernels.len())?,
            weights: compiled.weights.clone(),
        })
    }

    fn binder<'a>(&'a mut self, compiled: &'a Compiled, sizes: &'a Bindings, layout: &MemoryPlan) -> Binder<'a> {
        let regions = compiled.schedule.buffers.iter().enumerate().map(|(i, buffer)| match buffer.storage {
            Storage::Input(position) => Some(self.inputs[position].buffer.region()),
            Storage::Output(position) => Some(self.outputs[position].buffer.region()),
            Storage::Constant(_) | Storage::Derived(_) => self.weights.plain(i),
            Storage::Scratch => Some(self.arena.region().part(layout.range(i).start, layout.range(i).len())),
        });
        let (regions, Context { device, tiles, .. }) = (regions.collect(), &*compiled.context);
        let (limits, workspace, (chooser, prologue, launches)) =
            (&device.adapter.limits, &mut self.workspace, Default::default());
        let lowering = Lowering { limits, tiles, workspace, chooser, prologue, launches };
        Binder { sizes, regions, faults: &mut self.faults, lowering }
    }
}

impl Recorded {
    pub(crate) fn new(
        compiled: &Compiled,
        sizes: &Bindings,
        choices: &Choices,
        links: Vec<Link>,
    ) -> Result<Self, Fault> {
        let (context, device) = (compiled.context.clone(), &compiled.context.device);
        let layout = MemoryPlan::new(&compiled.schedule, sizes, ALIGNMENT)?;
        let mut memory = Memory::new(compiled, sizes, &layout, &links)?;
        let mut binder = memory.binder(compiled, sizes, &layout);
        let (mut steps, mut launches) = (Vec::new(), Vec::new());
        for (step, info) in compiled.schedule.steps().iter().zip(&*compiled.infos) {
            let (kernels, first) = (&compiled.schedule.kernels[step.clone()], launches.len());
            binder.lowering.chooser = choices.of(step.start);
            launches.extend(binder.step(kernels, compiled.weights.packed(step.start))?);
            let cost = kernels
                .iter()
                .try_fold((0, 0), |sum, kernel| kernel.cost(sizes).map(|own| (sum.0 + own.0, sum.1 + own.1)))?;
            steps.push(Step { info: info.clone(), cost, launches: first..launches.len() });
        }
        let dispatches = Dispatches::new(device, &launches, context.pipelines.get(&launches, &compiled.cache)?)?;

        let record = |launches| -> Result<Commands, Fault> {
            let mut commands = Commands::new(device)?;
            commands.record(|recorder| {
                recorder.full_barrier();
                dispatches.record(recorder, launches);
                recorder.host_barrier();
            })?;
            Ok(commands)
        };
        let first_change =
            links.iter().map(|link| steps[link.step].launches.start).min().filter(|_| memory.faults.watches_any());
        let harmless = first_change.map(|end| record(0..end)).transpose()?;
        let kernels = match first_change {
            Some(start) => record(start..dispatches.len())?,
            None => {
                let mut kernels = Commands::new(device)?;
                kernels.record(|recorder| dispatches.record(recorder, 0..dispatches.len())).map(|()| kernels)?
            }
        };
        let source = (compiled.clone(), sizes.clone(), choices.clone());
        let (upload, download, fence) = (Commands::new(device)?, Commands::new(device)?, Fence::new(device)?);
        Ok(Self {
            context,
            source,
            links,
            memory,
            dispatches,
            steps,
            upload,
            harmless,
            kernels,
            download,
            fence,
            timing: None,
        })
    }

    #[allow(unsafe_code, reason = "submits commands")]
    fn submit(&mut self, call: Call<'_>) -> Result<Vec<Data>, Fault> {
        let (links, given) = Link::all(&self.source.0, &call)?;
        if links != self.links {
            *self = Self::new(&self.source.0, &self.source.1, &self.source.2, links)?;
        }
        let (device, Memory { inputs, outputs, faults, .. }) = (&self.context.device, &mut self.memory);
        if call.events.is_some() && self.timing.is_none() {
            self.timing = Some(Timing::new(device, &self.dispatches, &self.steps)?);
        }
        let (timing, start) = (self.timing.as_ref().filter(|_| call.events.is_some()), Instant::now());
        let uploads = inputs.iter_mut().zip(&given).map(|(input, data)| input.stage(device, data));
        let uploads = uploads.collect::<Result<Vec<_>, _>>()?;
        let staging = start.elapsed();
        self.upload.record(|recorder| {
            timing.inspect(|timing| timing.begin(recorder));
            copy_all(recorder, &uploads);
            recorder.full_barrier();
        })?;

        let destinations = outputs.iter_mut().enumerate().map(|(i, output)| output.destination(device, call.keeps(i)));
        let destinations = destinations.collect::<Result<Vec<_>, _>>()?;
        let downloads: Vec<_> = outputs.iter().zip(&destinations).map(|(output, to)| output.ends(to)).collect();
        self.download.record(|recorder| {
            copy_all(recorder, &downloads);
            recorder.host_barrier();
            timing.inspect(|timing| timing.end(recorder));
        })?;

        let kernels = timing.map_or(&self.kernels, |timing| &timing.kernels);
        // SAFETY: the plan owns all that its kernels address, and binding has checked that operands lie in their
        // buffers. The copies' ends are borrowed until here, and no tensor shares a destination.
        unsafe {
            match self.harmless.as_ref().filter(|_| timing.is_none()) {
                Some(harmless) => {
                    self.fence.run([&self.upload, harmless])?;
                    faults.check()?;
                    self.fence.run([kernels, &self.download])?;
                }
                None => self.fence.run([&self.upload, kernels, &self.download])?,
            }
        }
        faults.check()?;

        let (bytes, start) =
            ([&uploads, &downloads].map(|all| all.iter().map(|ends| ends[0].len()).sum()), Instant::now());
        let results = outputs.iter().zip(destinations).map(|(output, to)| output.deliver(&self.context, to)).collect();
        if let (Some(timing), Some(events)) = (timing, call.events) {
            events.extend(timing.events(&self.steps, [staging, start.elapsed()], bytes)?);
        }
        results
    }
}

/// Copies each buffer to its partner, once all earlier work is done.
fn copy_all(recorder: &mut Recorder<'_>, copies: &[[&Buffer; 2]]) {
    recorder.full_barrier();
    let needed = copies.iter().filter(|[from, to]| !std::ptr::eq(*from, *to));
    needed.for_each(|[from, to]| recorder.copy((from, 0), (to, 0), from.len()));
}

impl Plan for Recorded {
    fn run(&mut self, call: Call<'_>) -> ferrule_runtime::Result<Vec<Data>> {
        self.submit(call).map_err(|fault| self.context.report(fault))
    }

    fn stats(&self) -> PlanStats {
        let Memory { arena, workspace, weights, .. } = &self.memory;
        PlanStats::new(weights.bytes(), arena.len() + workspace.bytes(), Some(self.dispatches.len()))
    }
}
