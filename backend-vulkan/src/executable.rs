//! A graph that is scheduled and has its weights on the device.

use std::sync::Arc;

use ferrule_runtime::graph::{Bindings, Op, Size};
use ferrule_runtime::schedule::{Schedule, Updates};
use ferrule_runtime::tune::{Choices, Tunable};
use ferrule_runtime::{Executable, KernelInfo, Options, Plan, Precision, Result};

use crate::context::Context;
use crate::half_precision::half_type;
use crate::lane::Lane;
use crate::plan::{RecordedPlan, StepInfo};
use crate::subnormals;
use crate::weights::Weights;

#[derive(Clone)]
pub(crate) struct CompiledGraph {
    pub(crate) context: Arc<Context>,
    pub(crate) lane: Lane,
    pub(crate) options: Options,
    pub(crate) precision: Precision,
    /// Its weights are empty, so that the host's copies may be freed.
    pub(crate) schedule: Arc<Schedule>,
    /// One for each step.
    pub(crate) infos: Arc<[KernelInfo]>,
    pub(crate) steps: Arc<[StepInfo]>,
    pub(crate) weights: Arc<Weights>,
    /// The output sizes of the GEMMs that have weights. Calls that agree in them differ only in a KV cache's length.
    pub(crate) gemm_sizes: Arc<[Size]>,
}

pub(crate) struct VulkanExecutable {
    compiled: CompiledGraph,
}

impl VulkanExecutable {
    pub(crate) fn new(
        context: &Arc<Context>,
        lane: &Lane,
        mut schedule: Schedule,
        precision: Precision,
        options: &Options,
    ) -> Result<Self> {
        let weights =
            Arc::new(Weights::upload(context, &schedule, precision).map_err(|failure| context.report(failure))?);
        let Context { device, probes, .. } = &**context;
        probes.find_limits(device, options).map_err(|error| context.report(error))?;
        let has_attention = schedule.kernels.iter().any(|kernel| matches!(kernel.op, Some(Op::Attention { .. })));
        if has_attention && let Some(fragment) = half_type(precision).and_then(|half| device.adapter.fragment_of(half))
        {
            probes.find_layouts(device, fragment, options).map_err(|error| context.report(error))?;
        }
        let emulating = subnormals::kernels_to_emulate(&schedule, context.device.adapter.features);
        schedule.retain_weights(|_| false)?;
        let mut infos = Vec::new();
        for step in schedule.steps() {
            let kernels = &schedule.kernels[step.clone()];
            infos.push(kernels[1..].iter().fold(kernels[0].info.clone(), |all, next| all.joined(&next.info, "&")));
        }
        let compiled = CompiledGraph {
            context: context.clone(),
            lane: lane.clone(),
            options: options.clone(),
            precision,
            steps: StepInfo::all(&schedule, &weights, &emulating).into(),
            gemm_sizes: gemm_sizes(&schedule),
            schedule: Arc::new(schedule),
            infos: infos.into(),
            weights,
        };
        Ok(Self { compiled })
    }
}

fn gemm_sizes(schedule: &Schedule) -> Arc<[Size]> {
    let gemms = schedule.kernels.iter().enumerate().filter(|&(position, kernel)| {
        matches!(kernel.op, Some(Op::MatMul | Op::QuantizedMatMul { .. } | Op::Conv { .. }))
            && schedule.duplicate_of(position) == position
            && schedule.buffers[kernel.inputs[1].buffer].is_weight()
    });
    gemms.map(|(_, kernel)| Size::product(&kernel.shape)).collect()
}

impl Executable for VulkanExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.compiled.infos.to_vec()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        self.bind_with(sizes, &Choices::default())
    }

    fn updates(&self) -> &[Updates] {
        &self.compiled.schedule.updates
    }

    fn tunable(&self) -> Option<&dyn Tunable> {
        Some(self)
    }
}

impl Tunable for VulkanExecutable {
    fn schedule(&self) -> &Schedule {
        &self.compiled.schedule
    }

    fn bind_with(&self, sizes: &Bindings, choices: &Choices) -> Result<Box<dyn Plan>> {
        let plan = RecordedPlan::new(&self.compiled, &self.compiled.schedule.complete(sizes)?, choices);
        Ok(Box::new(plan.map_err(|failure| self.compiled.context.report(failure))?))
    }

    fn compile(&self, schedule: Schedule) -> Result<Box<dyn Tunable>> {
        let CompiledGraph { context, lane, precision, options, .. } = &self.compiled;
        Ok(Box::new(Self::new(context, lane, schedule, *precision, options)?))
    }
}
