//! A compiled graph: its schedule and its packed weights, which all its plans share.

use std::sync::Arc;

use ferrule_cpu_kernels::Engine;
use ferrule_cpu_kernels::arena::ArenaPool;
use ferrule_cpu_kernels::context::Workspace;
use ferrule_runtime::Result;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::Schedule;
use ferrule_runtime::tune::Choices;

use crate::binder::Binder;
use crate::buffer_pool::BufferPool;
use crate::frame::Launch;
use crate::ops;
use crate::weights::Weights;

pub(crate) struct CompiledGraph {
    pub(crate) engine: Engine,
    pub(crate) schedule: Schedule,
    pub(crate) weights: Weights,
    pub(crate) arenas: Arc<ArenaPool>,
    pub(crate) buffer_pool: BufferPool,
}

impl CompiledGraph {
    pub(crate) fn new(mut schedule: Schedule, engine: Engine, buffer_pool: BufferPool) -> Result<Self> {
        let weights = Weights::pack(&mut schedule, &engine)?;
        let arenas = engine.arenas();
        Ok(Self { engine, schedule, weights, arenas, buffer_pool })
    }

    /// The launch for a step, unless it has nothing to write. It enlarges `largest` to the workspace that it needs.
    pub(crate) fn bind(
        &self,
        step: usize,
        sizes: &Bindings,
        choices: &Choices,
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
        let binder = Binder { engine, weights, step, kernel, first_slot: 0, sizes, chooser };
        let launch = ops::bind(binder, &mut workspace)?;
        *largest = largest.max(workspace);
        Ok(Some(launch))
    }
}
