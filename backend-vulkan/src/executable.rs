//! A graph that is scheduled and has its weights on the device.

use std::sync::Arc;

use ferrule_runtime::graph::{Bindings, DType, Graph, Tensor, Type};
use ferrule_runtime::schedule::{Schedule, Storage};
use ferrule_runtime::{Executable, KernelInfo, Plan};

use crate::context::{Context, Fault};
use crate::plan::Recorded;
use crate::transfer::Transfer;
use crate::weights::Weights;

pub(crate) struct Compiled {
    pub(crate) context: Arc<Context>,
    /// Its constants are empty, so that the host's copies may be freed.
    pub(crate) schedule: Schedule,
    pub(crate) weights: Arc<Weights>,
    pub(crate) inputs: Vec<Type>,
    pub(crate) outputs: Vec<Type>,
}

impl Compiled {
    pub(crate) fn new(context: &Arc<Context>, graph: &Graph) -> Result<Self, Fault> {
        let mut schedule = Schedule::new(graph, |_| true);
        let weights = Arc::new(Weights::upload(&schedule, &mut Transfer::new(&context.device)?)?);
        for buffer in &mut schedule.buffers {
            if let Storage::Constant(tensor) = &mut buffer.storage {
                *tensor = Tensor::zeros(DType::U8, [0])?;
            }
        }
        let inputs = graph.inputs().map(|(_, node)| node.ty().clone()).collect();
        let outputs = graph.outputs().map(|(_, node)| node.ty().clone()).collect();
        Ok(Self { context: context.clone(), schedule, weights, inputs, outputs })
    }
}

impl Executable for Compiled {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.schedule.kernels.iter().map(|kernel| kernel.info.clone()).collect()
    }

    fn bind(&self, sizes: &Bindings) -> ferrule_runtime::Result<Box<dyn Plan>> {
        Ok(Box::new(Recorded::new(self, sizes).map_err(|fault| self.context.report(fault))?))
    }
}
