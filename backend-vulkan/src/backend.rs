//! Finding and opening devices, and what they can run.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};

use ash::vk::PhysicalDeviceType;
use ferrule_runtime::compiler::passes::{
    add_key_bounds, fold_half_casts, merge_groups, pad_heads, read_half_caches, read_paged_caches, use_group_norms,
};
use ferrule_runtime::graph::{
    Algorithm, DType, Graph, Instr, Node, Op, PoolOp, Program, ReduceOp, Shape, Size, Tensor,
};
use ferrule_runtime::schedule::Schedule;
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::{Backend, Data, DeviceInfo, DeviceKind, DeviceLink, Executable, Memory, Options, Precision};

use crate::checks;
use crate::context::Context;
use crate::custom::CubeKernel;
use crate::driver::{Adapter, Buffer, Instance, Location};
use crate::error::{Error, Result};
use crate::executable::VulkanExecutable;
use crate::half_precision::{effective, half_type, store_rounded};
use crate::kernels::flash_tile::FlashTile;
use crate::kernels::gemm_args::is_tiled;
use crate::kernels::gemm_tile::GEMM_TILES;
use crate::kernels::recurrent;
use crate::lane::Lane;
use crate::link::{HostLink, SameDevice};
use crate::options::DeviceOptions;
use crate::scalar::{has_binary, has_unary};
use crate::tensor::GpuTensor;

/// One Vulkan device as a [`Backend`]. Clones share the device and its compiled kernels.
#[derive(Clone)]
pub struct Vulkan {
    pub(crate) context: Arc<Context>,
    lane: Lane,
    spares: Option<Arc<Spares>>,
    is_optional: bool,
}

/// The machine's other discrete GPUs, which are opened when they are first needed.
struct Spares {
    options: DeviceOptions,
    opened: OnceLock<Vec<Vulkan>>,
}

impl Vulkan {
    /// Opens the best device: a discrete GPU before an integrated one, and a software driver last.
    ///
    /// It takes its options from [the environment](DeviceOptions::from_env).
    pub fn new() -> Result<Self, Error> {
        Self::open_with(None, &DeviceOptions::from_env()?)
    }

    /// Opens the device at `index` in [`devices`](Self::devices), with the options from the environment.
    pub fn open(index: usize) -> Result<Self, Error> {
        Self::open_with(Some(index), &DeviceOptions::from_env()?)
    }

    /// Opens the device at `index`, or the best one for `None`, with these options.
    pub fn open_with(index: Option<usize>, options: &DeviceOptions) -> Result<Self, Error> {
        let adapters = adapters(options)?;
        let index = index.unwrap_or_else(|| best(&adapters));
        let adapter = adapters.get(index).ok_or(Error::NoSuchDevice { index, count: adapters.len() })?;
        Self::open_adapter(id(index), adapter.clone(), options)
    }

    pub(crate) fn open_adapter(id: String, mut adapter: Adapter, options: &DeviceOptions) -> Result<Self> {
        if !options.skip_checks {
            checks::disable_faulty_features(&mut adapter, options.cache.as_ref())?;
        }
        Context::new(id, adapter, GEMM_TILES).map(Self::of)
    }

    pub(crate) fn of(context: Arc<Context>) -> Self {
        Self { context, lane: Lane::default(), spares: None, is_optional: false }
    }

    /// The same device, which is [optional](Backend::is_optional) or not.
    pub fn optional(&self, is_optional: bool) -> Self {
        Self { is_optional, ..self.clone() }
    }

    /// The same device. Weights that do not fit it go to the machine's other discrete GPUs, which are then opened with these
    /// options. With `None`, they are left alone.
    pub fn with_spares(&self, options: Option<&DeviceOptions>) -> Self {
        let spares = options.map(|options| Arc::new(Spares { options: options.clone(), opened: OnceLock::new() }));
        Self { spares, ..self.clone() }
    }

    fn open_spares(&self, options: &DeviceOptions) -> Vec<Self> {
        let mut spares = Vec::new();
        for (index, adapter) in adapters(options).unwrap_or_default().iter().enumerate() {
            if adapter.kind == PhysicalDeviceType::DISCRETE_GPU && id(index) != self.context.id {
                match Self::open_with(Some(index), options) {
                    Ok(gpu) => spares.push(gpu),
                    Err(error) => log::warn!("{} cannot take any weights: {error}", id(index)),
                }
            }
        }
        spares
    }

    /// Describes the machine's devices without opening them. Where there is none, it gives [`Error::NoDriver`].
    pub fn devices() -> Result<Vec<(DeviceInfo, Memory)>, Error> {
        Self::devices_with(&DeviceOptions::from_env()?)
    }

    /// Like [`devices`](Self::devices), as they would be if they were opened with these options.
    pub fn devices_with(options: &DeviceOptions) -> Result<Vec<(DeviceInfo, Memory)>, Error> {
        let adapters = adapters(options)?;
        Ok(adapters.iter().enumerate().map(|(i, adapter)| (describe(id(i), adapter), memory(adapter))).collect())
    }

    /// Whether the device has hung, been reset or been removed. It must then be opened again.
    pub fn is_lost(&self) -> bool {
        self.context.device.check().is_err()
    }

    fn has_type(&self, dtype: DType) -> bool {
        let features = self.context.device.adapter.features;
        match dtype.bits() {
            _ if dtype == DType::F64 => features.float64,
            64 => features.int64,
            32 => true,
            16 => features.int16,
            8 => features.int8,
            _ => false,
        }
    }

    fn runs_program(&self, program: &Program) -> bool {
        program.instrs().all(|(instr, dtype)| match *instr {
            _ if !self.has_type(dtype) => false,
            Instr::Unary(op, _) => has_unary(op),
            Instr::Binary(op, ..) => has_binary(op),
            Instr::Operand(_) | Instr::Produced | Instr::Const(_) | Instr::Index(_) | Instr::Size(_) => true,
            Instr::Load { .. } | Instr::Counter(_) | Instr::Sum { .. } => true,
            _ => matches!(instr, Instr::Cast(_) | Instr::Select(..)),
        })
    }
}

impl Backend for Vulkan {
    fn device(&self) -> DeviceInfo {
        describe(self.context.id.clone(), &self.context.device.adapter)
    }

    fn memory(&self) -> Memory {
        let mut memory = memory(&self.context.device.adapter);
        let (used, peak) = self.context.device.usage();
        if let Some(limit) = self.context.device.adapter.memory_limit {
            memory.free = memory.free.min(Some(limit.saturating_sub(used)));
        }
        memory.used = Some(used);
        memory.peak = Some(peak);
        memory
    }

    fn supports(&self, node: Node<'_>) -> bool {
        use ReduceOp::{ArgMax, ArgMin, Max, Mean, Min, Product, Sum};
        let is_float = matches!(node.dtype(), DType::F32 | DType::F16);
        node.dtypes().all(|dtype| self.has_type(dtype))
            && match node.op() {
                Op::Map(program) | Op::Formula { program, .. } => self.runs_program(program),
                Op::Custom(operator) => operator.kernel::<CubeKernel>().is_some(),
                Op::View(_) | Op::Pad { .. } | Op::Concat { .. } | Op::Gather { .. } | Op::Scatter { .. } => true,
                Op::Scan(_) | Op::Sort { .. } => true,
                Op::Algorithm(
                    Algorithm::TopK { .. } | Algorithm::GatherElements { .. } | Algorithm::NonMaxSuppression,
                ) => true,
                Op::Algorithm(Algorithm::Recurrent(cell)) => {
                    node.shape()[3].known().is_some_and(|hidden| recurrent::is_fused(*cell, hidden as usize))
                }
                // The runtime widens these, which gives them the tiled kernel and partial sums in f32.
                Op::MatMul if node.dtype() == DType::BF16 => false,
                Op::Reduce { .. } if node.dtype().is_half() => false,
                Op::MatMul => node.input(0).dtype() == node.dtype() || is_tiled(node.input(0).dtype(), node.dtype()),
                Op::QuantizedMatMul { .. } => is_float && node.has_panels() && self.has_type(DType::F16),
                Op::Conv { windows, .. } => is_tiled(node.input(0).dtype(), node.dtype()) && windows.len() <= 3,
                Op::Reduce { op: Sum | Mean | Product | Min | Max | ArgMin | ArgMax, .. } => true,
                Op::Pool { op: PoolOp::Max | PoolOp::Sum, windows } => is_float && windows.len() == 2,
                Op::Softmax | Op::Norm { .. } | Op::GroupNorm { .. } => is_float,
                Op::Attention { scores, .. } => {
                    let head_size =
                        |input| node.input(input).shape().last().and_then(Size::known).unwrap_or(0) as usize;
                    let tiles = FlashTile::all(
                        [0, 2].map(|input| head_size(input).next_multiple_of(4)),
                        &self.context.device.adapter.limits,
                    );
                    self.runs_program(scores) && !tiles.is_empty()
                }
                _ => false,
            }
    }

    fn upload(&self, tensor: &Tensor) -> ferrule_runtime::Result<Data> {
        GpuTensor::upload(&self.context, tensor).map(Data::from).map_err(|error| self.context.report(error))
    }

    fn allocate(&self, dtype: DType, shape: &Shape) -> ferrule_runtime::Result<Data> {
        let buffer = Buffer::pooled(&self.context.device, Tensor::bytes_needed(dtype, shape)?, Location::Device);
        let buffer = Arc::new(buffer.map_err(|error| self.context.report(error))?);
        Ok(GpuTensor { context: self.context.clone(), buffer, dtype, shape: shape.clone() }.into())
    }

    fn copy(&self, from: &Data, part: &Layout) -> ferrule_runtime::Result<Data> {
        let own = from.downcast::<GpuTensor>().filter(|tensor| tensor.buffer.is_on(&self.context.device));
        match own.and_then(|tensor| tensor.select(part).transpose()) {
            Some(copy) => copy.map(Data::from).map_err(|error| self.context.report(error)),
            None => self.upload(&from.to_host()?.select(part)?),
        }
    }

    fn lane(&self, number: usize) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { lane: Lane::new(&self.context.device, number), ..self.clone() }))
    }

    fn link_to(&self, receiver: &dyn Backend) -> Option<Box<dyn DeviceLink>> {
        let own = &self.context.device;
        let other = &(receiver as &dyn Any).downcast_ref::<Self>()?.context.device;
        if Arc::ptr_eq(own, other) && own.adapter.features.sharing {
            Some(Box::new(SameDevice))
        } else if own.adapter.features.host_import && other.adapter.features.host_import {
            Some(Box::new(HostLink::new(&self.context, self.lane.queue, other)))
        } else {
            None
        }
    }

    fn spares(&self) -> Vec<Arc<dyn Backend>> {
        let Some(Spares { options, opened }) = self.spares.as_deref() else { return Vec::new() };
        opened.get_or_init(|| self.open_spares(options)).iter().map(|gpu| Arc::new(gpu.clone()) as _).collect()
    }

    fn is_optional(&self) -> bool {
        self.is_optional
    }

    fn copies_weights(&self) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> ferrule_runtime::Result<Box<dyn Executable>> {
        let adapter = &self.context.device.adapter;
        let precision = effective(adapter, options.precision);
        let mut graph = read_half_caches(&read_paged_caches(&pad_heads(&add_key_bounds(graph)?, 4)?)?)?;
        if options.fuse {
            graph = use_group_norms(&graph)?;
        }
        if let Some(fragment) = half_type(precision).and_then(|half| adapter.fragment_of(half)) {
            graph = merge_groups(&graph, fragment.k)?;
        }
        let graph = fold_half_casts(&graph)?;
        let mut schedule = Schedule::with_updates(&graph, options.fuse, |_| true)?;
        drop(graph);
        if options.fuse {
            schedule = schedule.with_row_prologues().with_strided_images();
        }
        if precision == Precision::F32 {
            schedule.forbid_rounding();
        }
        store_rounded(&mut schedule, precision);
        Ok(Box::new(VulkanExecutable::new(&self.context, &self.lane, schedule, precision, options)?))
    }
}

impl fmt::Debug for Vulkan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Vulkan").field(&self.context.id).field(&self.context.device.adapter.name).finish()
    }
}

pub(crate) fn adapters(options: &DeviceOptions) -> Result<Vec<Adapter>> {
    let mut adapters = Instance::get(options.validate)?.adapters()?;
    for adapter in &mut adapters {
        adapter.memory_limit = options.memory_limit;
        for feature in &options.disabled_features {
            feature.disable(&mut adapter.features);
        }
    }
    Ok(adapters)
}

pub(crate) fn best(adapters: &[Adapter]) -> usize {
    let rank = |&index: &usize| {
        let adapter = &adapters[index];
        (adapter.missing.is_some(), adapter.limits.software, adapter.kind != PhysicalDeviceType::DISCRETE_GPU)
    };
    (0..adapters.len()).min_by_key(rank).unwrap_or(0)
}

fn id(index: usize) -> String {
    format!("vulkan:{index}")
}

fn describe(id: String, adapter: &Adapter) -> DeviceInfo {
    let kind = match adapter.kind {
        PhysicalDeviceType::DISCRETE_GPU => DeviceKind::DiscreteGpu,
        PhysicalDeviceType::CPU => DeviceKind::SoftwareGpu,
        _ => DeviceKind::IntegratedGpu,
    };
    let mut info = DeviceInfo::new(id, &adapter.name, kind);
    info.f16 = adapter.features.int16;
    info.f64 = adapter.features.float64;
    info.features.push(match adapter.missing {
        Some(missing) => format!("unusable without {missing}"),
        None => format!("driver {}", adapter.driver),
    });
    info.features.push(if adapter.fragment().is_some() { "tensor cores" } else { "no tensor cores" }.into());
    info.features.extend(adapter.failed_checks.iter().map(|check| format!("failed the check of {check}")));
    info
}

fn memory(adapter: &Adapter) -> Memory {
    let mut memory = Memory::default();
    let (total, free) = adapter.memory();
    memory.total = Some(total);
    memory.free = free;
    if let Some(limit) = adapter.memory_limit {
        memory.total = Some(total.min(limit));
        memory.free = Some(free.unwrap_or(total).min(limit));
    }
    memory
}
