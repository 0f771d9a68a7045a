//! A device and its fallbacks as one backend.

use std::sync::Arc;

use ferrule_graph::{Bindings, Graph, Node};
use ferrule_tensor_core::system::Instant;

use super::queued::{Delivery, Queue};
use super::segment::{Donation, OutputBinding};
use super::variant::{Compilation, Variant};
use crate::{
    Backend, Call, Data, DeviceInfo, Error, Executable, KernelInfo, Memory, Options, Partition, PartitionProfile, Plan,
    Profile, Result,
};

/// Backends in order of preference, which together run any graph as a [`Session`](crate::Session) does: with fallbacks, KV
/// caches that are updated in place, and [communication](crate::Communication). A backend that divides a graph among devices
/// hands each part to one of these.
///
/// Of the inputs that a call gives up, it overwrites only the slots of a preallocated cache.
#[derive(Clone)]
pub struct BackendList {
    backends: Arc<[Arc<dyn Backend>]>,
    compilation: Compilation,
}

impl BackendList {
    /// A list of at least one backend.
    pub fn new(backends: impl IntoIterator<Item = Arc<dyn Backend>>) -> Result<Self> {
        let backends: Arc<[_]> = backends.into_iter().collect();
        if backends.is_empty() {
            return Err(Error::Input("a list of backends is empty".into()));
        }
        Ok(Self { backends, compilation: Compilation::Part })
    }

    /// The same list, in which the later backends also take the weights that do not fit the first.
    pub fn offloading(self) -> Self {
        Self { compilation: Compilation::OffloadedPart, ..self }
    }

    /// The backends, in order of preference.
    pub fn backends(&self) -> &[Arc<dyn Backend>] {
        &self.backends
    }
}

impl Backend for BackendList {
    fn device(&self) -> DeviceInfo {
        self.backends[0].device()
    }

    fn memory(&self) -> Memory {
        self.backends[0].memory()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn copies_weights(&self) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(ListExecutable(Arc::new(Variant::compile_as(self.compilation, graph, &self.backends, options)?))))
    }
}

struct ListExecutable(Arc<Variant>);

impl Executable for ListExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.splits().into_iter().flat_map(|partition| partition.kernels).collect()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let variant = self.0.clone();
        Ok(Box::new(ListPlan { variant, sizes: sizes.clone(), queue: Queue::default(), profile: Vec::new() }))
    }

    fn delegates(&self) -> bool {
        true
    }

    fn splits(&self) -> Vec<Partition> {
        self.0.report().splits
    }
}

/// It is cheap to make, since the variant keeps the plans of its backends.
struct ListPlan {
    variant: Arc<Variant>,
    sizes: Bindings,
    queue: Queue,
    profile: Vec<PartitionProfile>,
}

fn binding<'a>(call: &Call<'a>) -> OutputBinding<'a> {
    OutputBinding { keep: call.keep, replaces: call.replaces, donation: Donation::Slots, recycles: &[] }
}

impl Plan for ListPlan {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let mut profiling = call.events.as_ref().map(|_| (Profile::default(), Instant::now()));
        let binding = binding(&call);
        let delivery = if call.buffers.is_empty() { Delivery::Return } else { Delivery::Buffers(call.buffers) };
        let outcome = self.variant.run(call.inputs, self.sizes.clone(), binding, delivery, profiling.as_mut());
        self.profile = profiling.map(|(profile, _)| profile.splits).unwrap_or_default();
        outcome?.into_result()
    }

    fn submit(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        if call.events.is_some() {
            return self.run(call);
        }
        let delivery = Delivery::Queue(&mut self.queue);
        self.variant.run(call.inputs, self.sizes.clone(), binding(&call), delivery, None)?.into_result()
    }

    fn is_done(&self) -> bool {
        self.queue.is_done()
    }

    fn wait(&mut self) -> Result<()> {
        self.queue.wait()
    }

    fn splits(&mut self) -> Vec<PartitionProfile> {
        std::mem::take(&mut self.profile)
    }
}
