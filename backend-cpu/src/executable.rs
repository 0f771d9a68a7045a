//! A compiled graph as an [`Executable`].

use std::sync::Arc;

use ferrule_cpu_kernels::Engine;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{Schedule, Updates};
use ferrule_runtime::tune::{Choices, Tunable};
use ferrule_runtime::{Executable, KernelInfo, Plan, Result};

use crate::buffer_pool::BufferPool;
use crate::compiled::CompiledGraph;
use crate::plan::CpuPlan;

pub(crate) struct CpuExecutable(Arc<CompiledGraph>);

impl CpuExecutable {
    pub(crate) fn new(schedule: Schedule, engine: Engine, buffer_pool: BufferPool) -> Result<Self> {
        Ok(Self(Arc::new(CompiledGraph::new(schedule, engine, buffer_pool)?)))
    }
}

impl Executable for CpuExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.0.schedule.kernels.iter().map(|kernel| kernel.info.clone()).collect()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        self.bind_with(sizes, &Choices::default())
    }

    fn updates(&self) -> &[Updates] {
        &self.0.schedule.updates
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
        Ok(Box::new(CpuPlan::new(&self.0, &self.0.schedule.complete(sizes)?, choices)?))
    }
}
