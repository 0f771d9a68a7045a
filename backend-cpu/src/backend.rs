//! The CPU as a [`Backend`].

use std::sync::{Arc, Weak};

use ferrule_cpu_kernels::{CoreSet, Engine, EngineOptions, SimdLevel, usable_cores};
use ferrule_runtime::compiler::passes::{
    add_key_bounds, read_half_caches, read_paged_caches, use_group_norms, use_int8_matmul,
};
use ferrule_runtime::graph::{Algorithm, DType, Graph, Node, Op, Shape, Size, Tensor, Window};
use ferrule_runtime::schedule::Schedule;
use ferrule_runtime::tensor_core::HostBuffer;
use ferrule_runtime::tensor_core::sync::Mutex;
use ferrule_runtime::{Backend, Data, DeviceInfo, DeviceKind, Error, Executable, Memory, Options, Precision, Result};

use crate::bf16::use_bf16;
use crate::buffer_pool::{BufferPool, LanePool};
use crate::executable::CpuExecutable;
use crate::host;
use crate::mutable_tensor::MutableTensor;
use crate::ops::{is_fused, is_narrow};

const ID: &str = "cpu";

/// The environment variable that names the default SIMD level.
const LEVEL_VARIABLE: &str = "FERRULE_SIMD";

/// The threads of all devices that ask for no particular number, and the process that started them: a fork has none.
static DEFAULT_POOL: Mutex<(u32, Weak<Engine>)> = Mutex::new((0, Weak::new()));

/// The settings of a [`Cpu`].
///
/// ```
/// use ferrule_backend_cpu::{Cpu, CpuOptions, SimdLevel};
///
/// let cpu = Cpu::with_options(CpuOptions { threads: Some(2), simd: Some(SimdLevel::Portable) })?;
/// # Ok::<(), ferrule_runtime::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuOptions {
    /// The number of threads, the caller's included, in a pool of this device's own. By default, all devices share one
    /// pool, with a thread for each physical core that the process may use.
    pub threads: Option<usize>,
    /// The instruction set, which the processor must have. By default, the one that `FERRULE_SIMD` names, such as
    /// `portable` or `avx2`, or else the best.
    pub simd: Option<SimdLevel>,
}

/// The host's processor. Clones share their threads.
#[derive(Clone)]
pub struct Cpu {
    engine: Engine,
    /// Keeps the default pool, if it uses that, for other devices to find.
    _default_pool: Option<Arc<Engine>>,
    lane: Option<LanePool>,
}

impl Cpu {
    /// Uses the [default options](CpuOptions): each physical core that the process may use.
    pub fn new() -> Result<Self> {
        Self::with_options(CpuOptions::default())
    }

    /// Uses `threads` threads, the caller's included, and the default SIMD level.
    pub fn with_threads(threads: usize) -> Result<Self> {
        Self::with_options(CpuOptions { threads: Some(threads), simd: None })
    }

    /// Uses the threads and the SIMD level that `options` gives.
    pub fn with_options(options: CpuOptions) -> Result<Self> {
        Self::start(options, None)
    }

    /// `count` devices that work side by side, with `threads` threads each or else equal shares of the cores. Where
    /// there are enough cores, each device is pinned to its own.
    pub fn several(count: usize, threads: Option<usize>) -> Result<Vec<Self>> {
        if count == 1 {
            return Ok(vec![Self::with_options(CpuOptions { threads, simd: None })?]);
        }
        let threads = threads.unwrap_or((usable_cores() / count.max(1)).max(1));
        let core_sets = if count > 0 { CoreSet::divided(count, threads).unwrap_or_default() } else { Vec::new() };
        let options = CpuOptions { threads: Some(threads), simd: None };
        (0..count).map(|device| Self::start(options, core_sets.get(device).cloned())).collect()
    }

    /// The threads for each of so many processes that share the machine.
    pub fn threads_among(processes: usize) -> usize {
        (num_cpus::get_physical() / processes.max(1)).clamp(1, usable_cores())
    }

    /// The same threads with the kernels of `level`, which the processor must have.
    pub fn at_level(self, level: SimdLevel) -> Result<Self> {
        Ok(Self { engine: self.engine.at_level(level).map_err(device_error)?, ..self })
    }

    fn start(options: CpuOptions, cores: Option<CoreSet>) -> Result<Self> {
        let simd = match options.simd {
            Some(level) => level,
            None => default_level()?,
        };
        if options.threads.is_none() {
            let pool = default_pool()?;
            return Self { engine: Engine::clone(&pool), _default_pool: Some(pool), lane: None }.at_level(simd);
        }
        let engine = Engine::new(EngineOptions { threads: options.threads, simd: Some(simd), cores });
        Ok(Self { engine: engine.map_err(device_error)?, _default_pool: None, lane: None })
    }
}

fn default_pool() -> Result<Arc<Engine>> {
    let process = ferrule_runtime::tensor_core::system::process_id();
    let (owner, pool) = DEFAULT_POOL.lock().clone();
    if let Some(engine) = pool.upgrade().filter(|engine| owner == process && engine.threads() == usable_cores()) {
        return Ok(engine);
    }
    let engine = Arc::new(Engine::new(EngineOptions::default()).map_err(device_error)?);
    *DEFAULT_POOL.lock() = (process, Arc::downgrade(&engine));
    Ok(engine)
}

fn default_level() -> Result<SimdLevel> {
    let name = std::env::var(LEVEL_VARIABLE).unwrap_or_default();
    if name.is_empty() {
        return Ok(SimdLevel::best());
    }
    SimdLevel::available().into_iter().find(|level| level.to_string() == name).ok_or_else(|| {
        let available = SimdLevel::available_names();
        Error::device(ID, format!("cannot use {LEVEL_VARIABLE}={name}: this processor has {available}"))
    })
}

fn device_error(error: ferrule_cpu_kernels::Error) -> Error {
    Error::device(ID, error.to_string())
}

/// Whether a pool is faster as one pass for each axis: its channels do not fill a vector, or its windows overlap much.
fn is_separated(pool: Node<'_>, windows: &[Window]) -> bool {
    const MIN_CHANNELS: i64 = 8;
    const MAX_READS: usize = 16;
    let reads = windows.iter().fold(1usize, |reads, window| reads.saturating_mul(window.size.div_ceil(window.stride)));
    // An input has its channels first, and transposing it takes longer than such a pool.
    let reads_input_once = reads == 1 && *pool.input(0).op() == Op::Input;
    reads > MAX_READS || reads_input_once || pool.shape()[1].known().is_some_and(|channels| channels < MIN_CHANNELS)
}

impl Backend for Cpu {
    fn device(&self) -> DeviceInfo {
        let mut device = DeviceInfo::new(ID, host::processor_name(), DeviceKind::Cpu);
        let threads = self.engine.threads();
        device.features =
            vec![self.engine.level().to_string(), format!("{threads} thread{}", if threads == 1 { "" } else { "s" })];
        device.f16 = true;
        device.f64 = true;
        device
    }

    fn memory(&self) -> Memory {
        host::memory()
    }

    fn supports(&self, node: Node<'_>) -> bool {
        let is_widening = || node.input(0).dtype() != node.dtype();
        let is_even = |size: &Size| size.known().is_some_and(|size| size % 2 == 0);
        match node.op() {
            Op::Custom(operator) => operator.has_function(),
            Op::Formula { .. } => true,
            Op::Map(_) | Op::View(_) | Op::Pad { .. } | Op::Concat { .. } | Op::Gather { .. } => true,
            Op::Scatter { combine: None, .. } => true,
            // An integer GEMM multiplies pairs of neighbours along K.
            Op::MatMul if is_widening() => node.input(0).shape().last().is_some_and(is_even),
            Op::Conv { windows, .. } if is_widening() => windows.len() == 2 && is_even(&node.input(1).shape()[1]),
            Op::QuantizedMatMul { .. } => node.dtype() == DType::F32 && node.has_panels(),
            Op::Reduce { .. } | Op::Scan(_) | Op::Sort { .. } | Op::Scatter { .. } | Op::MatMul => {
                !node.dtypes().any(DType::is_half)
            }
            Op::Algorithm(Algorithm::GatherElements { .. }) => true,
            Op::Algorithm(Algorithm::Recurrent(_)) => is_fused(node),
            // Short rows are faster side by side.
            Op::Algorithm(Algorithm::LogSoftmax) => {
                node.dtype() == DType::F32 && node.shape().last().and_then(Size::known).is_none_or(|len| len >= 16)
            }
            Op::Algorithm(_) => !node.dtypes().any(DType::is_half),
            Op::Conv { windows, .. } => node.dtype() == DType::F32 && windows.len() == 2,
            Op::Pool { windows, .. } => {
                node.dtype() == DType::F32 && windows.len() == 2 && !is_separated(node, windows)
            }
            Op::Softmax | Op::Norm { .. } | Op::Attention { .. } => node.dtype() == DType::F32,
            _ => false,
        }
    }

    fn allocate(&self, dtype: DType, shape: &Shape) -> Result<Data> {
        Ok(MutableTensor::over(dtype, shape, HostBuffer::zeroed(Tensor::bytes_needed(dtype, shape)?)?))
    }

    fn lane(&self, _: usize) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { lane: Some(LanePool::default()), ..self.clone() }))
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
        let mut graph = read_half_caches(&read_paged_caches(&add_key_bounds(&use_group_norms(graph)?)?)?)?;
        if let Some(limit) = self.engine.level().int8_weight_limit().filter(|_| has_integers) {
            graph = use_int8_matmul(&graph, limit)?;
        }
        let mut schedule = Schedule::with_updates(&graph, options.fuse, |node| match node.op() {
            Op::Softmax => false,
            Op::MatMul if is_narrow(node.input(1).dtype(), node.input(1).shape()) => false,
            _ => node.dtype() == DType::F32 || node.dtype() != node.input(0).dtype(),
        })?;
        drop(graph);
        if options.precision == Precision::F32 {
            schedule.forbid_rounding();
        }
        use_bf16(&mut schedule, options.precision, &self.engine);
        let outputs = match &self.lane {
            Some(lane) if options.reuse_outputs => lane.pool(),
            _ => BufferPool::new(options.reuse_outputs),
        };
        Ok(Box::new(CpuExecutable::new(schedule, self.engine.clone(), outputs)?))
    }
}
