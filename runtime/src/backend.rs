//! The three traits of a backend, one for each stage from a graph to its results.
//!
//! ```text
//! Backend ──compile, once for a graph──▶ Executable ──bind, once for a shape──▶ Plan ──run, in each call
//! ```
//!
//! A backend keeps to its caller's [`limits`](crate::tensor_core::limits): it takes a charge for the memory that it
//! allocates, has idle memory freed before it gives up on an allocation, and checks for an interrupt wherever a run
//! can stop.

use std::any::Any;
use std::sync::Arc;

use ferrule_graph::tensor_core::Layout;
use ferrule_graph::{Bindings, DType, Graph, Node, Shape, Tensor};

use crate::schedule::Updates;
use crate::tune::Tunable;
use crate::{Data, DeviceInfo, Error, Event, KernelInfo, Memory, Options, Partition, PartitionProfile, Result};

/// A device that runs graphs.
pub trait Backend: Any + Send + Sync {
    /// Describes the device.
    fn device(&self) -> DeviceInfo;

    /// The device's memory at this moment.
    fn memory(&self) -> Memory {
        Memory::default()
    }

    /// Whether [`compile`](Self::compile) takes this node. Inputs, constants and control flow are not asked about,
    /// and storage types have been lowered to `U8`.
    ///
    /// Say no freely. The runtime then offers narrow work in `F32` or `I32` and a composite's decomposition,
    /// and after that asks the next backend.
    fn supports(&self, node: Node<'_>) -> bool;

    /// Copies a tensor to the device, where it can be the input of many calls.
    fn upload(&self, tensor: &Tensor) -> Result<Data> {
        Ok(Data::Host(tensor.clone()))
    }

    /// A tensor on the device whose elements are arbitrary, for calls to [overwrite](Call::replaces).
    fn allocate(&self, dtype: DType, shape: &Shape) -> Result<Data> {
        self.upload(&Tensor::zeros(dtype, shape)?)
    }

    /// A dense tensor on this device with the elements that `part` selects from a tensor on any device.
    fn copy(&self, from: &Data, part: &Layout) -> Result<Data> {
        self.upload(&from.to_host()?.select(part)?)
    }

    /// This device for plans that run one after another, and so can share their scratch memory. Lanes with different numbers
    /// may run at the same time, each on a queue of its own. `None` if the device itself serves as well.
    fn lane(&self, _number: usize) -> Option<Arc<dyn Backend>> {
        None
    }

    /// A way to `receiver` for this device's tensors, if there is one that is quicker than a download.
    fn link_to(&self, _receiver: &dyn Backend) -> Option<Box<dyn DeviceLink>> {
        None
    }

    /// Opens further devices for the weights that do not fit this one. It is asked only when there are such weights.
    fn spares(&self) -> Vec<Arc<dyn Backend>> {
        Vec::new()
    }

    /// Whether the user has not asked for this very device. If it cannot compile or hold a model, or lacks its types, a
    /// session then warns and takes its other backends.
    fn is_optional(&self) -> bool {
        false
    }

    /// Whether work that has run out of memory may be tried again, once the runtime has freed some.
    fn can_retry(&self) -> bool {
        true
    }

    /// Whether [`compile`](Self::compile) copies all that it needs of the constants, as packing, uploading and
    /// [`retain_weights`](crate::schedule::Schedule::retain_weights) do. It then reads them straight from the model's
    /// file, which may be rewritten later. Otherwise the runtime copies them to memory first.
    fn copies_weights(&self) -> bool {
        false
    }

    /// A seed that no other call has, for a model that draws random numbers. Processes that share a device agree on it.
    fn fresh_seed(&self) -> Result<u64> {
        getrandom::u64().map_err(|error| Error::device(self.device().id, format!("cannot get a seed: {error}")))
    }

    /// Does all the work that does not depend on the symbols' values, such as fusing and packing weights.
    /// The graph holds only inputs, constants and supported nodes. The result must stay valid after the backend is
    /// dropped.
    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>>;
}

/// Carries tensors from one device to another.
pub trait DeviceLink: Send + Sync {
    /// How it does that, in a few words.
    fn description(&self) -> &str;

    /// The same elements, as an input for the receiver's plans. It does not wait for the work that computes them.
    fn send(&self, data: &Data) -> Result<Data>;
}

/// A compiled graph, shared by all callers.
pub trait Executable: Send + Sync {
    /// The steps of a run, in order.
    fn kernels(&self) -> Vec<KernelInfo>;

    /// Turns sizes into a memory plan and launch arguments. The result must stay valid after this is dropped.
    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>>;

    /// The outputs that it updates in place, if it is built on [`Schedule::with_updates`](crate::schedule::Schedule).
    /// The runtime then keeps KV caches with spare capacity, and binds the symbols that say so.
    fn updates(&self) -> &[Updates] {
        &[]
    }

    /// Whether its plans hand their calls on to a [`BackendList`](crate::BackendList). That decides about updates itself, so
    /// they get KV caches as they are, and in [`Call::replaces`] every input that the caller gives up.
    fn delegates(&self) -> bool {
        false
    }

    /// If it delegates its work to other devices, what each of those runs.
    fn splits(&self) -> Vec<Partition> {
        Vec::new()
    }

    /// Itself, if it has more than one way to run some kernels.
    fn tunable(&self) -> Option<&dyn Tunable> {
        None
    }
}

/// A compiled graph with its sizes bound. One caller at a time runs it; callers at the same time get one each.
pub trait Plan: Send {
    /// Computes the graph's outputs, in order. The plan must still be usable after an error.
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>>;

    /// Queues a run whose outputs all stay on the device, and returns before it ends. Later work on that device, and
    /// downloads, may use the outputs at once: they are done in order.
    ///
    /// After a success, the plan is used for nothing else until [`wait`](Self::wait) has returned. A backend without a
    /// queue just runs.
    fn submit(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        self.run(call)
    }

    /// Whether the submitted run has ended, so that [`wait`](Self::wait) returns at once.
    fn is_done(&self) -> bool {
        true
    }

    /// Waits for the submitted run to end, and reports its errors.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// Runs the passes of a loop without waiting for the host between them, and gives the outputs of the last. All
    /// outputs stay on the device. `None`, before any work is done, leaves it to the runtime to call `run` for each.
    fn repeat(&mut self, _call: Call<'_>, _passes: Passes<'_>) -> Result<Option<Vec<Data>>> {
        Ok(None)
    }

    /// Whether [`rebind`](Self::rebind) to these sizes is much cheaper than a new plan, as when only the length of a
    /// KV cache differs.
    fn can_rebind(&self, _sizes: &Bindings) -> bool {
        false
    }

    /// Becomes the plan for sizes that it [can](Self::can_rebind) take. After an error it is dropped.
    fn rebind(&mut self, _sizes: &Bindings) -> Result<()> {
        Err(Error::Unsupported("the plan cannot take other sizes".into()))
    }

    /// If it delegates its work to other devices, what each of those did in the last timed run.
    fn splits(&mut self) -> Vec<PartitionProfile> {
        Vec::new()
    }

    /// What the plan holds and does.
    fn stats(&self) -> PlanStats {
        PlanStats::default()
    }
}

/// The arguments of one run of a [`Plan`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// One for each input of the graph, of the bound type and shape. Data on a device that the backend does not
    /// know as its own is read with [`Data::to_host`].
    pub inputs: &'a [Data],
    /// For each output, whether it should stay on the device. Those beyond the end go to the host.
    pub keep: &'a [bool],
    /// For each output, an input that nothing else needs. The plan may write the one over the other, if that is a
    /// device tensor of its own and its schedule [allows](crate::schedule::Schedule::overwrites) it. The output is then
    /// a clone of that input's `Data`, by which the runtime knows that the two share their memory.
    pub replaces: &'a [Option<usize>],
    /// For each output, memory of the caller's that is to hold it in the end. A plan saves a copy if it
    /// [takes](Self::take_buffer) that.
    pub buffers: Vec<Option<&'a mut [u8]>>,
    /// If present, the run is timed, and its kernels and transfers are added here.
    pub events: Option<&'a mut Vec<Event>>,
}

impl<'a> Call<'a> {
    /// An untimed call with all outputs on the host.
    pub fn new(inputs: &'a [Data]) -> Self {
        Self { inputs, keep: &[], replaces: &[], buffers: Vec::new(), events: None }
    }

    /// The caller's memory for output number `output`, if it has any of at least `len` bytes. A plan that writes the
    /// output there returns [`Data::delivered`] in its place.
    pub fn take_buffer(&mut self, output: usize, len: usize) -> Option<&'a mut [u8]> {
        self.buffers.get_mut(output)?.take()?.get_mut(..len)
    }

    /// Each output that may take the place of an input, with that input.
    pub fn replacements(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        self.replaces.iter().enumerate().filter_map(|(output, input)| Some((output, (*input)?)))
    }

    /// Whether output number `output` should stay on the device.
    pub fn keeps(&self, output: usize) -> bool {
        self.keep.get(output) == Some(&true)
    }
}

/// The passes that [`Plan::repeat`] makes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Passes<'a> {
    /// Their number: at least one.
    pub count: usize,
    /// For each output, the input that it is in the next pass. Nothing else needs those inputs, so the plan may write
    /// to them.
    pub feeds: &'a [usize],
}

/// Figures about a [`Plan`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlanStats {
    /// The device memory that holds packed weights, which other plans may share.
    pub weight_bytes: usize,
    /// The device memory that a run needs for its intermediate values.
    pub scratch_bytes: usize,
    /// The most memory that values need at once, inputs and outputs included, on a device that works it out.
    pub live_bytes: Option<usize>,
    /// The compute dispatches in a run, on a device that has such a thing.
    pub dispatches: Option<usize>,
    /// The tensors that devices which share the work handed to each other in the last timed run.
    pub transfers: usize,
    /// The bytes of those.
    pub transfer_bytes: usize,
}

impl PlanStats {
    /// The figures of a plan.
    pub fn new(weight_bytes: usize, scratch_bytes: usize, dispatches: Option<usize>) -> Self {
        Self { weight_bytes, scratch_bytes, dispatches, ..Self::default() }
    }
}
