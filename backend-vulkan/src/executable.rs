//! A graph that is scheduled and has its weights on the device.

use std::sync::Arc;

use ferrule_runtime::cache::Cache;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{Kernel, Schedule};
use ferrule_runtime::tune::{Choices, Tunable};
use ferrule_runtime::{Executable, KernelInfo, Plan, Precision, Result};

use crate::context::Context;
use crate::plan::{Growth, Step};
use crate::subnormals;
use crate::weights::Weights;

#[derive(Clone)]
pub(crate) struct Compiled {
    pub(crate) context: Arc<Context>,
    pub(crate) cache: Cache,
    pub(crate) precision: Precision,
    /// Its weights are empty, so that the host's copies may be freed.
    pub(crate) schedule: Arc<Schedule>,
    /// One for each step.
    pub(crate) infos: Arc<[KernelInfo]>,
    pub(crate) steps: Arc<[Step]>,
    pub(crate) weights: Arc<Weights>,
}

pub(crate) struct Model {
    compiled: Compiled,
    growth: Arc<Growth>,
}

impl Model {
    pub(crate) fn new(
        context: &Arc<Context>,
        mut schedule: Schedule,
        precision: Precision,
        cache: &Cache,
    ) -> Result<Self> {
        let weights = Arc::new(Weights::upload(context, &schedule, precision).map_err(|fault| context.report(fault))?);
        let emulating = subnormals::kernels_to_emulate(&schedule, context.device.adapter.features);
        schedule.retain_weights(|_| false)?;
        let info = |kernels: &[Kernel]| {
            kernels[1..].iter().fold(kernels[0].info.clone(), |all, next| all.joined(&next.info, "&"))
        };
        let infos = schedule.steps().iter().map(|step| info(&schedule.kernels[step.clone()])).collect();
        let compiled = Compiled {
            context: context.clone(),
            cache: cache.clone(),
            precision,
            steps: Step::all(&schedule, &weights, &emulating).into(),
            schedule: Arc::new(schedule),
            infos,
            weights,
        };
        Ok(Self { growth: Growth::new(&compiled.schedule), compiled })
    }
}

impl Executable for Model {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.compiled.infos.to_vec()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        self.bind_with(sizes, &Choices::default())
    }

    fn tunable(&self) -> Option<&dyn Tunable> {
        Some(self)
    }
}

impl Tunable for Model {
    fn schedule(&self) -> &Schedule {
        &self.compiled.schedule
    }

    fn bind_with(&self, sizes: &Bindings, choices: &Choices) -> Result<Box<dyn Plan>> {
        self.growth.bind(&self.compiled, sizes, choices).map_err(|fault| self.compiled.context.report(fault))
    }

    fn compile(&self, schedule: Schedule) -> Result<Box<dyn Tunable>> {
        let Compiled { context, precision, cache, .. } = &self.compiled;
        Ok(Box::new(Self::new(context, schedule, *precision, cache)?))
    }
}
