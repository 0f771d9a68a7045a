//! A graph with its sizes bound: its memory, and its kernels recorded once.
//!
//! Only the copies between host and device are recorded for each run, because their ends differ from call to call.

mod arena;
mod bind;
mod copying;
mod faults;
mod growth;
mod kinds;
mod links;
mod parts;
mod ports;
mod recording;
mod sizes;
mod timing;

use std::time::Instant;

use ferrule_runtime::graph::{Bindings, Tensor};
use ferrule_runtime::tensor_core::limits;
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Call, Data, PlanStats};

use self::arena::Places;
use self::faults::Faults;
pub(crate) use self::growth::Growth;
use self::kinds::Kinds;
pub(crate) use self::kinds::Step;
use self::links::Link;
use self::ports::{Inlet, Input, Outlet, Output};
use self::recording::{Addresses, Form, Recording};
use self::timing::Timing;
use crate::context::Fault;
use crate::driver::{Buffer, Commands, Fence, Location, Recorder};
use crate::error::Error;
use crate::executable::Compiled;

/// A growing length passes through a few classes again and again, such as that of the multiples of four.
const MOST_RECORDINGS: usize = 8;
/// The parts that are under way at once. Between such bundles a run can stop.
const BUNDLE: usize = 2;
/// A smaller arena is a buffer that serves again, and has some more room than it needs.
const LEAST_EXACT_BYTES: usize = 256 << 10;

struct Recorded {
    compiled: Compiled,
    sizes: Bindings,
    choices: Choices,
    kinds: Kinds,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    places: Places,
    live_bytes: usize,
    arena: Buffer,
    faults: Faults,
    /// The one for the present sizes is the last.
    recordings: Vec<Recording>,
    upload: Commands,
    download: Commands,
    fence: Fence,
}

impl Recorded {
    fn new(compiled: &Compiled, sizes: &Bindings, choices: &Choices) -> Result<Self, Fault> {
        let (inputs, outputs) = ports(compiled, sizes)?;
        let device = &compiled.context.device;
        let places = Places::new(compiled, sizes)?;
        Buffer::check_len(device, places.arena_bytes())?;
        let kinds = Kinds::new(compiled, sizes, choices, &places)?;
        let mut plan = Self {
            compiled: compiled.clone(),
            sizes: sizes.clone(),
            choices: choices.clone(),
            live_bytes: places.live_bytes(compiled),
            arena: arena(compiled, places.temporaries(compiled, &kinds).1)?,
            kinds,
            inputs,
            outputs,
            places,
            faults: Faults::new(device, compiled.steps.len())?,
            recordings: Vec::new(),
            upload: Commands::new(device)?,
            download: Commands::new(device)?,
            fence: Fence::new(device)?,
        };
        plan.record(Vec::new())?;
        Ok(plan)
    }

    /// The plan for other sizes. It has the kernels that a new one would have, and so gives the same bits.
    fn resized(mut self, sizes: &Bindings) -> Result<Self, Fault> {
        let compiled = &self.compiled;
        (self.inputs, self.outputs) = ports(compiled, sizes)?;
        self.kinds = self.kinds.resized(compiled, sizes, &self.choices)?;
        if !self.places.have_room_for(compiled, &self.kinds) {
            let roomy = growth::further(&compiled.schedule, &self.sizes, sizes)
                .filter_map(|further| Places::new(compiled, &further).ok())
                .find(|places| places.have_room_for(compiled, &self.kinds));
            self.places = roomy.map_or_else(|| Places::new(compiled, sizes), Ok)?;
            self.live_bytes = self.places.live_bytes(compiled);
            self.recordings.clear();
        }
        self.sizes = sizes.clone();
        let links = self.recordings.last().map_or(Vec::new(), |recording| recording.links.clone());
        self.record(links)?;
        Ok(self)
    }

    /// Makes the last recording one for the present sizes and these links.
    fn record(&mut self, links: Vec<Link>) -> Result<(), Fault> {
        let compiled = &self.compiled;
        let kinds = &self.kinds;
        let form = Form::of(&self.kinds);
        if let Some(at) = self.recordings.iter().rposition(|old| old.form == form && old.links == links) {
            let mut recording = self.recordings.remove(at);
            recording.adjust(compiled, kinds);
            self.recordings.push(recording);
            return Ok(());
        }
        let (temporaries, bytes) = self.places.temporaries(compiled, kinds);
        if bytes > self.arena.len() {
            self.recordings.clear();
            self.arena = arena(compiled, bytes)?;
        }
        let places = &self.places;
        let arena = self.arena.region();
        let faults = &self.faults;
        let addresses = Addresses { places, arena, temporaries: &temporaries, faults };
        self.recordings.push(Recording::new(compiled, kinds, &addresses, links)?);
        self.recordings.drain(..self.recordings.len().saturating_sub(MOST_RECORDINGS));
        Ok(())
    }

    /// Points the kernels at where they are to find each input and leave each output of `call`.
    fn route(&mut self, call: &Call<'_>) -> Result<(Vec<Inlet>, Vec<Outlet>), Fault> {
        let (links, given) = Link::all(&self.compiled, call)?;
        if self.recordings.last().is_none_or(|recording| recording.links != links) {
            self.record(links.clone())?;
        }
        let device = &self.compiled.context.device;
        let inlets = self.inputs.iter_mut().zip(&given).map(|(input, data)| input.inlet(device, data));
        let inlets = inlets.collect::<Result<Vec<_>, _>>()?;
        let outlets =
            self.outputs.iter_mut().enumerate().map(|(i, output)| match links.iter().find(|link| link.output == i) {
                Some(link) => Ok(Outlet::kept(inlets[link.input].buffer.clone())),
                None => output.outlet(device, call.keeps(i)),
            });
        let outlets = outlets.collect::<Result<Vec<_>, _>>()?;
        let buffers = inlets.iter().map(|inlet| &inlet.buffer).chain(outlets.iter().map(|outlet| &outlet.buffer));
        let regions: Vec<_> = buffers.map(|buffer| buffer.region()).collect();
        self.recordings.last_mut().expect("it has just been recorded").dispatches.point_at(&regions);
        Ok((inlets, outlets))
    }

    #[allow(unsafe_code, reason = "submits commands")]
    fn submit(&mut self, call: Call<'_>) -> Result<Vec<Data>, Fault> {
        let start = Instant::now();
        let (inlets, outlets) = self.route(&call)?;
        let compiled = &self.compiled;
        let routing = start.elapsed();
        let recording = self.recordings.last_mut().expect("routing records");
        if call.events.is_some() && recording.timing.is_none() {
            recording.timing = Some(Timing::new(&compiled.context.device, &recording.dispatches, &recording.steps)?);
        }
        let timing = recording.timing.as_ref().filter(|_| call.events.is_some());
        self.upload.record(|recorder| {
            timing.inspect(|timing| timing.begin(recorder));
            let copies = self.inputs.iter().zip(&inlets).filter_map(|(input, inlet)| input.ends(inlet));
            copy_all(recorder, copies.chain(recording.dispatches.arguments_to_copy()));
            recorder.full_barrier();
        })?;
        self.download.record(|recorder| {
            timing.inspect(|timing| timing.before_download(recorder));
            copy_all(recorder, self.outputs.iter().zip(&outlets).filter_map(|(output, outlet)| output.ends(outlet)));
            recorder.host_barrier();
            timing.inspect(|timing| timing.end(recorder));
        })?;

        let start = Instant::now();
        for (input, inlet) in self.inputs.iter_mut().zip(&inlets) {
            // SAFETY: a failed submission waits for the queue, and otherwise the fence is waited for below.
            unsafe { input.stage(inlet) }?;
        }
        let staging = routing + start.elapsed();
        let [harmless, rest] =
            timing.map_or(recording.parts.each_ref().map(Vec::as_slice), |timing| [&[], &timing.parts]);
        let (early, last) = rest.split_at(rest.len().saturating_sub(BUNDLE));
        let mut upload = Some(&self.upload);
        // SAFETY: the plan or the routes hold all that the commands name, the arguments point at it, and
        // binding has checked that operands lie in their buffers. No tensor shares a destination.
        let mut run = |parts, download| unsafe { self.fence.run_in_parts(upload.take(), parts, download) };
        for bundle in harmless.chunks(BUNDLE).chain(early.chunks(BUNDLE)) {
            run(bundle, None)?;
            self.faults.check(compiled, &self.kinds)?;
            limits::check().map_err(Error::from)?;
        }
        run(last, Some(&self.download))?;
        self.faults.check(compiled, &self.kinds)?;

        let bytes = [inlets.iter().map(Inlet::copied_bytes).sum(), outlets.iter().map(Outlet::copied_bytes).sum()];
        let start = Instant::now();
        let results =
            self.outputs.iter().zip(outlets).map(|(output, outlet)| output.deliver(&compiled.context, outlet));
        let results = results.collect();
        if let (Some(timing), Some(events)) = (timing, call.events) {
            events.extend(timing.events(&recording.steps, &compiled.infos, [staging, start.elapsed()], bytes)?);
        }
        recording.dispatches.arguments_are_copied();
        results
    }

    fn stats(&self) -> PlanStats {
        let ports = self.inputs.iter().map(Input::own_bytes).chain(self.outputs.iter().map(Output::own_bytes));
        let arguments = self.recordings.iter().map(|recording| recording.dispatches.argument_bytes());
        let scratch = self.arena.room() + ports.chain(arguments).sum::<usize>();
        let dispatches = self.kinds.of_steps(&self.compiled).map(|kind| kind.launches.len()).sum();
        let mut stats = PlanStats::new(self.compiled.weights.bytes(), scratch, Some(dispatches));
        stats.live_bytes = Some(self.live_bytes);
        stats
    }
}

fn arena(compiled: &Compiled, bytes: usize) -> Result<Buffer, Error> {
    let allocate = if bytes < LEAST_EXACT_BYTES { Buffer::recycled } else { Buffer::new };
    allocate(&compiled.context.device, bytes, Location::Device)
}

fn ports(Compiled { schedule, context, .. }: &Compiled, sizes: &Bindings) -> Result<(Vec<Input>, Vec<Output>), Fault> {
    let inputs = schedule.inputs.iter();
    let inputs =
        inputs.map(|(dtype, shape)| Input::new(&context.device, Tensor::bytes_needed(*dtype, &sizes.shape(shape)?)?));
    let outputs =
        schedule.outputs.iter().map(|(dtype, shape)| Output::new(&context.device, *dtype, sizes.shape(shape)?));
    Ok((inputs.collect::<Result<_, _>>()?, outputs.collect::<Result<_, _>>()?))
}

/// Copies each buffer to its partner, once all earlier work is done.
fn copy_all<'a>(recorder: &mut Recorder<'_>, copies: impl Iterator<Item = [&'a Buffer; 2]>) {
    recorder.full_barrier();
    for [from, to] in copies {
        recorder.copy((from, 0), (to, 0), from.len());
    }
}
