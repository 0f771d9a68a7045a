//! The interpreter as a GPU, which counts every byte that enters or leaves it.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use ferrule_parallel::Parallel;
use ferrule_runtime::compiler::cost::weight_bytes;
use ferrule_runtime::graph::{Bindings, DType, Graph, Node, Op, Shape, Tensor, interpret_bound};
use ferrule_runtime::{Backend, Call, Data, DeviceInfo, DeviceKind, DeviceLink, DeviceTensor, Error, Executable};
use ferrule_runtime::{KernelInfo, Memory, Options, Plan, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wire {
    Absent,
    Sound,
    /// It delivers zeros.
    Broken,
}

#[derive(Clone)]
pub(crate) struct MockGpu {
    number: usize,
    pub(crate) wire: Wire,
    /// The memory that it reports, and the bytes of weights beyond which it runs out.
    pub(crate) memory: Option<(u64, usize)>,
    pub(crate) spares: Vec<MockGpu>,
    pub(crate) counts: Arc<Counts>,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) uploaded: AtomicUsize,
    pub(crate) downloaded: AtomicUsize,
    pub(crate) weights: AtomicUsize,
    pub(crate) expert_layers: AtomicUsize,
    threads: Mutex<HashSet<ThreadId>>,
}

impl MockGpu {
    pub(crate) fn several(count: usize) -> Vec<Self> {
        let gpu =
            |number| Self { number, wire: Wire::Absent, memory: None, spares: Vec::new(), counts: Arc::default() };
        (0..count).map(gpu).collect()
    }

    /// The number of threads that have run its plans.
    pub(crate) fn threads(&self) -> usize {
        self.counts.threads.lock().unwrap().len()
    }

    fn holding(&self, tensor: Tensor) -> Data {
        Data::Device(Arc::new(Resident { gpu: self.clone(), tensor }))
    }
}

pub(crate) fn split(gpus: &[MockGpu], strategy: &str) -> Parallel {
    Parallel::new(gpus.iter().map(|gpu| vec![Arc::new(gpu.clone()) as _]), strategy.parse().unwrap()).unwrap()
}

/// The bytes that all of them have uploaded and downloaded since this was last asked.
pub(crate) fn take_copied(gpus: &[MockGpu]) -> (usize, usize) {
    let uploaded = gpus.iter().map(|gpu| gpu.counts.uploaded.swap(0, Relaxed)).sum();
    (uploaded, gpus.iter().map(|gpu| gpu.counts.downloaded.swap(0, Relaxed)).sum())
}

struct Resident {
    gpu: MockGpu,
    tensor: Tensor,
}

impl DeviceTensor for Resident {
    fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    fn shape(&self) -> &Shape {
        self.tensor.shape()
    }

    fn download(&self) -> Result<Tensor> {
        self.gpu.counts.downloaded.fetch_add(self.tensor.bytes().len(), Relaxed);
        Ok(self.tensor.clone())
    }

    fn resized(&self, axis: usize, len: usize) -> Result<Option<Data>> {
        Ok(Some(self.gpu.holding(Data::from(&self.tensor).resized(axis, len)?.to_host()?)))
    }
}

/// A link to this GPU.
impl DeviceLink for MockGpu {
    fn description(&self) -> &str {
        "a wire"
    }

    fn send(&self, data: &Data) -> Result<Data> {
        let Some(Resident { tensor, .. }) = data.downcast() else { return Ok(data.clone()) };
        Ok(self.holding(if self.wire == Wire::Sound {
            tensor.clone()
        } else {
            Tensor::zeros(tensor.dtype(), tensor.shape())?
        }))
    }
}

impl Backend for MockGpu {
    fn device(&self) -> DeviceInfo {
        DeviceInfo::new(format!("gpu:{}", self.number), "a mock", DeviceKind::DiscreteGpu)
    }

    fn memory(&self) -> Memory {
        let mut memory = Memory::default();
        memory.total = self.memory.map(|(reported, _)| reported);
        memory
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn link_to(&self, receiver: &dyn Backend) -> Option<Box<dyn DeviceLink>> {
        let receiver = (receiver as &dyn std::any::Any).downcast_ref::<Self>()?;
        if receiver.wire == Wire::Absent { None } else { Some(Box::new(receiver.clone())) }
    }

    fn spares(&self) -> Vec<Arc<dyn Backend>> {
        self.spares.iter().map(|gpu| Arc::new(gpu.clone()) as _).collect()
    }

    fn compile(&self, graph: &Graph, _: &Options) -> Result<Box<dyn Executable>> {
        let compiled = Compiled::new(self, graph);
        if self.memory.is_some_and(|(_, real)| self.counts.weights.load(Relaxed) > real) {
            return Err(Error::OutOfMemory { device: self.device().id, bytes: None });
        }
        Ok(Box::new(Bound(Arc::new(compiled), Bindings::default())))
    }
}

/// It counts its weights for as long as it lives.
struct Compiled {
    gpu: MockGpu,
    graph: Graph,
    weights: usize,
    expert_layers: usize,
}

impl Compiled {
    fn new(gpu: &MockGpu, graph: &Graph) -> Self {
        let weights = graph.nodes().map(weight_bytes).sum::<f64>() as usize;
        let expert_layers =
            graph.nodes().filter(|node| matches!(node.op(), Op::QuantizedMatMul { experts: Some(_), .. })).count();
        gpu.counts.weights.fetch_add(weights, Relaxed);
        gpu.counts.expert_layers.fetch_add(expert_layers, Relaxed);
        Self { gpu: gpu.clone(), graph: graph.clone(), weights, expert_layers }
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        self.gpu.counts.weights.fetch_sub(self.weights, Relaxed);
        self.gpu.counts.expert_layers.fetch_sub(self.expert_layers, Relaxed);
    }
}

struct Bound(Arc<Compiled>, Bindings);

impl Executable for Bound {
    fn kernels(&self) -> Vec<KernelInfo> {
        Vec::new()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Self(self.0.clone(), sizes.clone())))
    }
}

impl Plan for Bound {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let Compiled { gpu, graph, .. } = &*self.0;
        gpu.counts.threads.lock().unwrap().insert(std::thread::current().id());
        let mut inputs = Vec::new();
        for data in call.inputs {
            inputs.push(match data.downcast::<Resident>() {
                Some(own) if own.gpu.number == gpu.number => own.tensor.clone(),
                _ => {
                    data.to_host().inspect(|tensor| _ = gpu.counts.uploaded.fetch_add(tensor.bytes().len(), Relaxed))?
                }
            });
        }
        let outputs = interpret_bound(graph, &inputs, &self.1)?.into_iter().map(|tensor| gpu.holding(tensor));
        outputs
            .enumerate()
            .map(|(output, data)| if call.keeps(output) { Ok(data) } else { data.to_host().map(Data::from) })
            .collect()
    }
}
