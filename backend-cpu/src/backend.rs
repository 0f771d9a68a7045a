//! The CPU as a [`Backend`].

use std::sync::Arc;

use ferrule_runtime::compiler::passes::use_int8_matmul;
use ferrule_runtime::graph::{DType, Graph, Node, Op, Size};
use ferrule_runtime::schedule::Schedule;
use ferrule_runtime::{Backend, DeviceInfo, DeviceKind, Error, Executable, Memory, Options, Result};

use crate::cores::CoreSet;
use crate::executable::CpuExecutable;
use crate::gemm::quantized;
use crate::launch::Engine;
use crate::pool::ThreadPool;
use crate::spares::BufferPool;
use crate::{SimdLevel, machine};

const ID: &str = "cpu";

/// Names a level to use in place of the best one.
const LEVEL_VARIABLE: &str = "FERRULE_SIMD";

/// Far more threads than any machine has cores.
const MAX_THREADS: usize = 1024;

/// The host's processor. Clones share their threads.
#[derive(Clone)]
pub struct Cpu(Engine);

impl Cpu {
    /// Uses each physical core that the process may use.
    pub fn new() -> Result<Self> {
        Self::with_threads(machine::usable_cores())
    }

    /// Uses `threads` threads, the caller's included.
    ///
    /// It takes the best SIMD level, or the one that `FERRULE_SIMD` names, such as `portable` or `avx2`.
    pub fn with_threads(threads: usize) -> Result<Self> {
        Self::on(threads, None)
    }

    /// `count` devices that work side by side, with `threads` threads each or else equal shares of the cores. Where
    /// there are enough, each keeps to cores of its own.
    pub fn several(count: usize, threads: Option<usize>) -> Result<Vec<Self>> {
        let threads = threads.unwrap_or((machine::usable_cores() / count.max(1)).max(1));
        let mut sets = (count > 1).then(|| CoreSet::divided(count, threads)).flatten().into_iter().flatten();
        (0..count).map(|_| Self::on(threads, sets.next())).collect()
    }

    /// The threads for each of so many processes that share the machine.
    pub fn threads_among(processes: usize) -> usize {
        (num_cpus::get_physical() / processes.max(1)).clamp(1, machine::usable_cores())
    }

    fn on(threads: usize, cores: Option<CoreSet>) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::device(ID, format!("needs 1 to {MAX_THREADS} threads, not {threads}")));
        }
        let wanted = std::env::var(LEVEL_VARIABLE).unwrap_or_default();
        let level = SimdLevel::available().into_iter().rfind(|level| wanted.is_empty() || level.to_string() == wanted);
        let level = level.ok_or_else(|| lacks_level(&format!("{LEVEL_VARIABLE}={wanted}")))?;
        let own = cores.clone();
        let pool = ThreadPool::new(threads, move || (own.as_ref().map(CoreSet::pin), machine::KeepSubnormals::new()))
            .map_err(|error| Error::device(ID, format!("cannot start a thread: {error}")))?;
        Ok(Self(Engine { level, pool: Arc::new(pool), cores, arenas: Default::default() }))
    }

    /// The same threads with the kernels of `level`, which the processor must have.
    pub fn at_level(self, level: SimdLevel) -> Result<Self> {
        let is_available = SimdLevel::available().contains(&level);
        is_available.then_some(Self(Engine { level, ..self.0 })).ok_or_else(|| lacks_level(&level.to_string()))
    }
}

fn lacks_level(wanted: &str) -> Error {
    let levels: Vec<String> = SimdLevel::available().iter().map(SimdLevel::to_string).collect();
    Error::device(ID, format!("cannot use {wanted}: this processor has {}", levels.join(", ")))
}

impl Backend for Cpu {
    fn device(&self) -> DeviceInfo {
        let mut device = DeviceInfo::new(ID, machine::processor_name(), DeviceKind::Cpu);
        let threads = self.0.pool.threads();
        device.features =
            vec![self.0.level.to_string(), format!("{threads} thread{}", if threads == 1 { "" } else { "s" })];
        (device.f16, device.f64) = (true, true);
        device
    }

    fn memory(&self) -> Memory {
        machine::memory()
    }

    fn supports(&self, node: Node<'_>) -> bool {
        let is_widening = || node.input(0).dtype() != node.dtype();
        let is_even = |size: &Size| size.known().is_some_and(|size| size % 2 == 0);
        match node.op() {
            Op::Custom(operator) => operator.has_function(),
            Op::Formula { .. } => true,
            Op::Map(_) | Op::View(_) | Op::Pad { .. } | Op::Concat { .. } | Op::Gather { .. } => true,
            // Integer products multiply pairs of neighbours in depth.
            Op::MatMul if is_widening() => node.input(0).shape().last().is_some_and(is_even),
            Op::Conv { windows, .. } if is_widening() => windows.len() == 2 && is_even(&node.input(1).shape()[1]),
            Op::QuantizedMatMul { bits, block } => node.dtype() == DType::F32 && quantized::supports(*bits, *block),
            Op::Reduce { .. } | Op::Scan(_) | Op::Sort { .. } | Op::Scatter { .. } | Op::MatMul => {
                !node.dtypes().any(DType::is_half)
            }
            Op::Conv { windows, .. } | Op::Pool { windows, .. } => node.dtype() == DType::F32 && windows.len() == 2,
            Op::Softmax | Op::Norm { .. } | Op::Attention { .. } => node.dtype() == DType::F32,
            _ => false,
        }
    }

    fn copies_weights(&self) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        let is_work = |node: &Node<'_>| !matches!(node.op(), Op::Input | Op::Constant(_));
        if let Some(node) = graph.nodes().filter(is_work).find(|&node| !self.supports(node)) {
            return Err(Error::Unsupported(format!("{ID} has no kernel for {node}")));
        }
        let has_integers = graph.nodes().any(|node| node.dtype() == DType::I16);
        let limit = self.0.level.int8_weight_limit().filter(|_| has_integers);
        let with_int8 = limit.map(|limit| use_int8_matmul(graph, limit)).transpose()?;
        let schedule = Schedule::new(with_int8.as_ref().unwrap_or(graph), options.fuse, |node| match node.op() {
            Op::Softmax => false,
            _ => node.dtype() == DType::F32 || node.dtype() != node.input(0).dtype(),
        })?;
        drop(with_int8);
        Ok(Box::new(CpuExecutable::new(schedule, self.0.clone(), BufferPool::new(options.reuse_outputs))?))
    }
}
