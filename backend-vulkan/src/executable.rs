//! A graph that is scheduled and has its weights on the device.

use std::sync::Arc;

use ferrule_runtime::cache::Cache;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{Kernel, Schedule};
use ferrule_runtime::tune::{Choices, Tunable};
use ferrule_runtime::{Executable, KernelInfo, Plan, Precision, Result};

use crate::context::{Context, Fault};
use crate::plan::{Foresight, Recorded};
use crate::transfer::Transfer;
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
    pub(crate) weights: Arc<Weights>,
}

/// What the runtime holds. Plans hold only the first part, so that those under way do not keep it alive.
pub(crate) struct Model {
    compiled: Compiled,
    foresight: Foresight,
}

impl Model {
    pub(crate) fn new(
        context: &Arc<Context>,
        mut schedule: Schedule,
        precision: Precision,
        cache: &Cache,
    ) -> Result<Self> {
        let upload =
            || -> Result<_, Fault> { Weights::upload(&schedule, precision, &mut Transfer::new(&context.device)?) };
        let weights = Arc::new(upload().map_err(|fault| context.report(fault))?);
        schedule.retain_weights(|_| false)?;
        let info = |kernels: &[Kernel]| {
            kernels[1..].iter().fold(kernels[0].info.clone(), |all, next| all.joined(&next.info, "&"))
        };
        let infos = schedule.steps().iter().map(|step| info(&schedule.kernels[step.clone()])).collect();
        let compiled = Compiled {
            context: context.clone(),
            cache: cache.clone(),
            precision,
            schedule: Arc::new(schedule),
            infos,
            weights,
        };
        Ok(Self { compiled, foresight: Foresight::default() })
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
        let plan = match choices.are_default() {
            true => self.foresight.bind(&self.compiled, sizes),
            false => Recorded::new(&self.compiled, sizes, choices).map(|plan| Box::new(plan) as _),
        };
        plan.map_err(|fault| self.compiled.context.report(fault))
    }

    fn compile(&self, schedule: Schedule) -> Result<Box<dyn Tunable>> {
        let Compiled { context, precision, cache, .. } = &self.compiled;
        Ok(Box::new(Self::new(context, schedule, *precision, cache)?))
    }
}
