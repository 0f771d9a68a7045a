//! A graph that is scheduled and has its weights on the device.

use std::sync::Arc;

use ferrule_runtime::cache::Cache;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{Kernel, Schedule};
use ferrule_runtime::tune::{Choices, Tunable};
use ferrule_runtime::{Executable, KernelInfo, Plan, Result};

use crate::context::{Context, Fault};
use crate::plan::Recorded;
use crate::transfer::Transfer;
use crate::weights::Weights;

#[derive(Clone)]
pub(crate) struct Compiled {
    pub(crate) context: Arc<Context>,
    pub(crate) cache: Cache,
    /// Its weights are empty, so that the host's copies may be freed.
    pub(crate) schedule: Arc<Schedule>,
    /// One for each step.
    pub(crate) infos: Arc<[KernelInfo]>,
    pub(crate) weights: Arc<Weights>,
}

impl Compiled {
    pub(crate) fn new(context: &Arc<Context>, mut schedule: Schedule, cache: &Cache) -> Result<Self> {
        let upload = || -> Result<_, Fault> { Weights::upload(&schedule, &mut Transfer::new(&context.device)?) };
        let weights = Arc::new(upload().map_err(|fault| context.report(fault))?);
        schedule.retain_weights(|_| false)?;
        let info = |kernels: &[Kernel]| {
            kernels[1..].iter().fold(kernels[0].info.clone(), |all, next| all.joined(&next.info, "&"))
        };
        let infos = schedule.steps().iter().map(|step| info(&schedule.kernels[step.clone()])).collect();
        Ok(Self { context: context.clone(), cache: cache.clone(), schedule: Arc::new(schedule), infos, weights })
    }
}

impl Executable for Compiled {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.infos.to_vec()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        self.bind_with(sizes, &Choices::default())
    }

    fn tunable(&self) -> Option<&dyn Tunable> {
        Some(self)
    }
}

impl Tunable for Compiled {
    fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    fn bind_with(&self, sizes: &Bindings, choices: &Choices) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Recorded::new(self, sizes, choices, Vec::new()).map_err(|fault| self.context.report(fault))?))
    }

    fn compile(&self, schedule: Schedule) -> Result<Box<dyn Tunable>> {
        Ok(Box::new(Self::new(&self.context, schedule, &self.cache)?))
    }
}
