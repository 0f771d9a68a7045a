//! A compiled graph with its sizes bound, and the memory in which a run of it works.

use std::sync::Arc;

use ferrule_cpu_kernels::context::{Context, Workspace};
use ferrule_cpu_kernels::interrupt::InterruptPoller;
use ferrule_cpu_kernels::memory::{Address, IS_ISOLATED, PageBuffer, aligned};
use ferrule_runtime::graph::{Bindings, DType, Shape, Size, Tensor};
use ferrule_runtime::schedule::{MemoryPlan, Storage};
use ferrule_runtime::tensor_core::system::Instant;
use ferrule_runtime::tensor_core::{HostBuffer, limits};
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Call, Data, Error, Event, EventKind, Passes, Plan, PlanStats, Result};

use crate::buffer_pool::PooledBuffer;
use crate::compiled::CompiledGraph;
use crate::frame::{Frame, Launch};
use crate::isolation::Isolated;
use crate::mutable_tensor::{InputGuard, MutableTensor};
use crate::packed_input::{Invariants, PackedInvariants};

pub(crate) struct CpuPlan {
    compiled: Arc<CompiledGraph>,
    sizes: Bindings,
    memory: MemoryPlan,
    workspace: Workspace,
    /// For each kernel that has something to write and is not a duplicate of an earlier one.
    launches: Vec<Option<Box<dyn Launch>>>,
    inputs: Vec<(DType, Shape)>,
    outputs: Vec<(DType, Shape)>,
    /// The outputs that have spare capacity, for later runs to append to.
    growing: Vec<usize>,
}

/// Where a run writes an output.
enum OutputMemory<'a> {
    Fresh(PooledBuffer),
    Callers(&'a mut [u8]),
    /// A buffer that later runs will write to as well.
    Mutable(HostBuffer),
    /// In the place of the input at this position.
    InPlace(usize),
}

impl Plan for CpuPlan {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        self.execute(call, None)
    }

    fn repeat(&mut self, call: Call<'_>, passes: Passes<'_>) -> Result<Option<Vec<Data>>> {
        let packed = PackedInvariants::default();
        let mut inputs = call.inputs.to_vec();
        for _ in 0..passes.count {
            limits::check()?;
            let mut pass = Call::new(&inputs);
            pass.keep = call.keep;
            pass.replaces = call.replaces;
            let outputs = self.execute(pass, Some((passes, &packed)))?;
            for (&input, output) in passes.feeds.iter().zip(outputs) {
                inputs[input] = output;
            }
        }
        Ok(Some(passes.feeds.iter().map(|&input| inputs[input].clone()).collect()))
    }

    fn stats(&self) -> PlanStats {
        PlanStats::new(self.compiled.weights.bytes(&self.compiled.schedule), self.scratch_bytes(), None)
    }
}

impl CpuPlan {
    pub(crate) fn new(compiled: &Arc<CompiledGraph>, sizes: &Bindings, choices: &Choices) -> Result<Self> {
        let memory = MemoryPlan::new(&compiled.schedule, sizes, aligned(1))?;
        let mut launches = Vec::new();
        let mut workspace = Workspace::default();
        for step in 0..compiled.schedule.kernels.len() {
            let is_first = compiled.schedule.duplicate_of(step) == step;
            launches.push(if is_first { compiled.bind(step, sizes, choices, &mut workspace)? } else { None });
        }
        let bind = |types: &[(DType, Shape<Size>)]| -> Result<Vec<(DType, Shape)>> {
            types.iter().map(|(dtype, shape)| Ok((*dtype, sizes.shape(shape)?))).collect()
        };
        let inputs = bind(&compiled.schedule.inputs)?;
        let outputs = bind(&compiled.schedule.outputs)?;
        let mut growing = Vec::new();
        for updates in &compiled.schedule.updates {
            if let Some(growth) = &updates.growth
                && sizes.size(&growth.new_capacity)? > sizes.size(&growth.new_len)?
            {
                growing.extend(updates.ports.iter().map(|&(_, output)| output));
            }
        }
        let sizes = sizes.clone();
        Ok(Self { compiled: compiled.clone(), sizes, memory, workspace, launches, inputs, outputs, growing })
    }

    /// One run, which may be a pass of a loop.
    fn execute(&self, mut call: Call<'_>, repeated: Option<(Passes<'_>, &PackedInvariants)>) -> Result<Vec<Data>> {
        let given = call.inputs.iter().map(|input| (input.dtype(), input.shape()));
        if !given.eq(self.inputs.iter().map(|(dtype, shape)| (*dtype, shape))) {
            return Err(Error::Input(format!("the plan is bound for the inputs {:?}", self.inputs)));
        }
        let mut inputs = call.inputs.to_vec();
        let mut overwritten = vec![false; call.inputs.len()];
        let mut results: Vec<_> = self.outputs.iter().map(|_| None).collect();
        for (output, input) in call.replacements() {
            let may_overwrite = self.compiled.schedule.overwrites(output, input).is_some();
            if may_overwrite && self.inputs[input] == self.outputs[output] && !overwritten[input] {
                inputs[input] = MutableTensor::from(&inputs[input])?;
                overwritten[input] = true;
                results[output] = Some(OutputMemory::InPlace(input));
            }
        }
        for &output in &self.growing {
            if results[output].is_none() {
                let (dtype, shape) = &self.outputs[output];
                let bytes = HostBuffer::zeroed(Tensor::bytes_needed(*dtype, shape)?);
                results[output] = Some(OutputMemory::Mutable(bytes.map_err(|error| self.blame(error.into()))?));
            }
        }
        for (output, (dtype, shape)) in self.outputs.iter().enumerate().take(call.buffers.len()) {
            let buffer = call.take_buffer(output, Tensor::bytes_needed(*dtype, shape)?);
            if let Some(buffer) = buffer.filter(|buffer| buffer.as_ptr().addr().is_multiple_of(dtype.bytes())) {
                results[output].get_or_insert(OutputMemory::Callers(buffer));
            }
        }
        let mut results = self.with_fresh(results).map_err(|error| self.blame(error))?;
        let mut guards = Vec::with_capacity(inputs.len());
        for (data, is_overwritten) in inputs.iter().zip(overwritten) {
            guards.push(InputGuard::new(data, is_overwritten)?);
        }
        let sources: Vec<_> = guards.iter_mut().map(InputGuard::address).collect();
        let targets: Vec<_> = results
            .iter_mut()
            .map(|result| match result {
                OutputMemory::Fresh(memory) => memory.start(),
                OutputMemory::Callers(bytes) => Address(bytes.as_mut_ptr()),
                OutputMemory::Mutable(bytes) => Address(bytes.as_mut_ptr()),
                OutputMemory::InPlace(input) => sources[*input],
            })
            .collect();
        let arena = self.compiled.arenas.take(self.scratch_bytes()).map_err(|error| self.blame(error.into()))?;

        let is_invariant = |input: &usize| repeated.is_some_and(|(passes, _)| !passes.feeds.contains(input));
        let unchanged: Vec<Address> = (0..sources.len()).filter(is_invariant).map(|input| sources[input]).collect();
        let invariants = repeated.map(|(_, packed)| Invariants { inputs: &unchanged, packed });
        let outcome = self.launch(&sources, &targets, &arena, invariants, call.events);
        self.compiled.arenas.put(arena);
        outcome?;
        let freeze = |(result, (dtype, shape)): (OutputMemory<'_>, &(DType, Shape))| match result {
            OutputMemory::InPlace(input) => Ok(inputs[input].clone()),
            OutputMemory::Fresh(memory) => Ok(memory.into_tensor(*dtype, shape)?.into()),
            OutputMemory::Callers(_) => Ok(Data::delivered(*dtype, shape)),
            OutputMemory::Mutable(bytes) => Ok(MutableTensor::over(*dtype, shape, bytes)),
        };
        results.into_iter().zip(&self.outputs).map(freeze).collect()
    }

    /// Gives memory from the buffer pool to each output that has none yet.
    fn with_fresh<'a>(&self, places: Vec<Option<OutputMemory<'a>>>) -> Result<Vec<OutputMemory<'a>>> {
        let fresh = self.outputs.iter().zip(&places).filter(|(_, place)| place.is_none());
        let sizes =
            fresh.map(|((dtype, shape), _)| Tensor::bytes_needed(*dtype, shape)).collect::<Result<Vec<_>, _>>()?;
        let mut memory = self.compiled.buffer_pool.take(&sizes)?.into_iter().map(OutputMemory::Fresh);
        Ok(places.into_iter().filter_map(|place| place.or_else(|| memory.next())).collect())
    }

    fn scratch_bytes(&self) -> usize {
        aligned(self.memory.arena_bytes()).saturating_add(self.workspace.bytes(self.compiled.engine.threads()))
    }

    /// Names the node that needs the most memory in an error about running out of it.
    fn blame(&self, error: Error) -> Error {
        self.memory.largest(&self.compiled.schedule).into_iter().fold(error, Error::at)
    }

    fn launch(
        &self,
        inputs: &[Address],
        outputs: &[Address],
        arena: &PageBuffer,
        invariants: Option<Invariants<'_>>,
        mut events: Option<&mut Vec<Event>>,
    ) -> Result<()> {
        let CompiledGraph { engine, schedule, weights, .. } = &*self.compiled;
        let buffers = schedule.buffers.iter().enumerate().map(|(index, buffer)| match &buffer.storage {
            Storage::Input(position) => inputs[*position],
            Storage::Output(position) => outputs[*position],
            Storage::Constant(tensor) => Address::of(tensor.bytes()),
            Storage::Derived(_) => unreachable!("packing has computed or freed every weight"),
            Storage::Scratch => arena.start().plus(self.memory.range(index).start),
        });
        let mut buffers: Vec<Address> = buffers.collect();
        let _copies = if IS_ISOLATED {
            // SAFETY: the inputs and outputs have the bound shapes.
            Some(unsafe { Isolated::new(schedule, &self.sizes, &mut buffers) }?)
        } else {
            None
        };
        let workspace = arena.start().plus(aligned(self.memory.arena_bytes()));

        let _while_it_runs = engine.set_up_thread();
        let started = if events.is_some() { Some(Instant::now()) } else { None };
        let poller = InterruptPoller::current();
        let mut slots = Vec::new();
        for (step, kernel) in schedule.kernels.iter().enumerate() {
            let Some(launch) = &self.launches[schedule.duplicate_of(step)] else { continue };
            poller.check()?;
            let operands = kernel.touches().enumerate();
            slots.clear();
            slots.extend(operands.map(|(slot, operand)| weights.of(step, slot).unwrap_or(buffers[operand.buffer])));
            // SAFETY: the launch was bound with this memory plan and workspace, the inputs and outputs have the
            // bound shapes, and the arena is this call's alone and holds `scratch_bytes`.
            let mut frame = unsafe { Frame::new(Context::new(engine, &poller, workspace, self.workspace), &slots) };
            frame.invariants = invariants;
            let start = started.map(|started| started.elapsed());
            launch.run(&frame).map_err(|error| error.at(&kernel.info.origins[0]))?;
            poller.outcome()?;
            if let Some(events) = &mut events
                && let Some((started, start)) = started.zip(start)
            {
                let duration = started.elapsed() - start;
                events.push(Event::new(
                    EventKind::Kernel(kernel.info.clone()),
                    start,
                    duration,
                    kernel.cost(&self.sizes)?,
                ));
            }
        }
        Ok(())
    }
}
