//! A compiled graph: its schedule, its packed weights, and which kernel runs each step.

use std::sync::Arc;

use ferrule_runtime::graph::{Bindings, Op};
use ferrule_runtime::schedule::Schedule;
use ferrule_runtime::tune::{Choices, Tunable};
use ferrule_runtime::{Error, Executable, KernelInfo, Plan, Result};

use crate::growing::{CacheAppend, CacheLayout};
use crate::launch::{Binder, Engine, Launch, Workspace};
use crate::memory::ArenaPool;
use crate::plan::CpuPlan;
use crate::spares::BufferPool;
use crate::weights::Weights;
use crate::{conv, gemm, kernels, map};

pub(crate) struct CpuExecutable(Arc<CompiledGraph>);

/// What all plans of an executable share.
pub(crate) struct CompiledGraph {
    pub(crate) engine: Engine,
    pub(crate) schedule: Schedule,
    pub(crate) weights: Weights,
    pub(crate) arenas: Arc<ArenaPool>,
    pub(crate) buffer_pool: BufferPool,
    pub(crate) appends: Vec<CacheAppend>,
}

impl CpuExecutable {
    pub(crate) fn new(mut schedule: Schedule, engine: Engine, buffer_pool: BufferPool) -> Result<Self> {
        let weights = Weights::pack(&mut schedule, &engine)?;
        let arenas = engine.arenas.get();
        let appends = CacheAppend::all(&schedule);
        Ok(Self(Arc::new(CompiledGraph { engine, schedule, weights, arenas, buffer_pool, appends })))
    }
}

impl CompiledGraph {
    /// The launch for a step, unless it has nothing to write. It widens `largest` to the workspace that it needs.
    pub(crate) fn bind(
        &self,
        step: usize,
        (sizes, choices): (&Bindings, &Choices),
        kv_caches: &[(CacheAppend, CacheLayout)],
        largest: &mut Workspace,
    ) -> Result<Option<Box<dyn Launch>>> {
        let kernel = &self.schedule.kernels[step];
        let mut workspace = Workspace::default();
        if sizes.shape(&kernel.outputs[0].shape)?.elements() == 0 {
            return Ok(None);
        }
        let engine = &self.engine;
        let weights = &self.weights;
        let chooser = choices.of(step);
        let binder = Binder { engine, weights, step, kernel, first_slot: 0, sizes, chooser, kv_caches };
        let launch = bind_kernel(binder, &mut workspace)?;
        *largest = largest.max(workspace);
        Ok(Some(launch))
    }
}

impl Executable for CpuExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.0.schedule.kernels.iter().map(|kernel| kernel.info.clone()).collect()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        self.bind_with(sizes, &Choices::default())
    }

    fn tunable(&self) -> Option<&dyn Tunable> {
        Some(self)
    }
}

impl Tunable for CpuExecutable {
    fn schedule(&self) -> &Schedule {
        &self.0.schedule
    }

    fn compile(&self, schedule: Schedule) -> Result<Box<dyn Tunable>> {
        Ok(Box::new(Self::new(schedule, self.0.engine.clone(), BufferPool::new(true))?))
    }

    fn bind_with(&self, sizes: &Bindings, choices: &Choices) -> Result<Box<dyn Plan>> {
        Ok(Box::new(CpuPlan::new(&self.0, sizes, choices)?))
    }
}

fn bind_kernel(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    match &binder.kernel.op {
        None => Ok(Box::new(map::Map::bind(binder, workspace)?)),
        Some(Op::MatMul) if gemm::matmul::runs(binder.kernel) => gemm::matmul::bind(binder, workspace),
        Some(Op::MatMul) => kernels::plain_matmul::bind(binder, workspace),
        Some(Op::Conv { .. }) => conv::bind(binder, workspace),
        Some(Op::QuantizedMatMul { bits, block }) => gemm::quantized::bind(binder, *bits, *block, workspace),
        Some(Op::Attention { scores, safe_softmax }) => gemm::attention::bind(binder, scores, *safe_softmax, workspace),
        Some(Op::Pool { op, .. }) => conv::bind_pool(binder, *op, workspace),
        Some(Op::Softmax) => kernels::softmax::bind(binder),
        Some(Op::Norm { centered, epsilon }) => kernels::norm::bind(binder, *centered, epsilon.to_f64(), workspace),
        Some(Op::Reduce { op, axes }) => kernels::reduce::bind(binder, *op, axes, workspace),
        Some(Op::Scan(op)) => kernels::ordered::bind_scan(binder, *op),
        Some(Op::Sort { descending }) => kernels::ordered::bind_sort(binder, *descending),
        Some(Op::Gather { axis }) => kernels::indexing::bind_gather(binder, *axis),
        Some(Op::Scatter { axis, combine }) => kernels::indexing::bind_scatter(binder, *axis, *combine),
        Some(Op::Custom(operator)) => kernels::custom::bind(binder, operator.clone()),
        Some(op) => Err(Error::Unsupported(format!("the CPU has no kernel for {}", op.name()))),
    }
}
