//! An input that a kernel reads in packed form.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::gemm::HalfFormat;
use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::graph::DType;
use ferrule_runtime::{Error, Result};

use crate::binder::Binder;
use crate::frame::Frame;
use crate::packing::Packing;
use crate::view::{Place, View};
use crate::weights::Weights;

/// Where a launch finds a packed input.
pub(crate) enum PackedInput {
    /// The frame holds the packed form in place of this input.
    Constant(Place),
    /// It depends on the call, so each run packs it into its workspace.
    EachRun(Box<RunTimePacking>),
}

pub(crate) struct RunTimePacking {
    packing: Packing,
    from: View,
    to: View,
}

impl PackedInput {
    pub(crate) fn bind(binder: Binder<'_>, input: usize, workspace: &mut Workspace) -> Result<Self> {
        if binder.weights.of(binder.step, input).is_some() {
            return Ok(Self::Constant(Place::Buffer(input)));
        }
        Self::each_run(binder, input, binder.input(input)?, workspace)
    }

    /// Packs `from` in each run, as the kernel's input number `input`.
    pub(crate) fn each_run(binder: Binder<'_>, input: usize, from: View, workspace: &mut Workspace) -> Result<Self> {
        let packing = Packing::of(binder.kernel, input, &from.layout, binder.engine.level());
        let packing =
            packing.ok_or_else(|| Error::Unsupported(format!("{} packs nothing", binder.kernel.info.name)))?;
        let to = View::in_workspace(workspace, DType::F32, &[packing.floats()]);
        Ok(Self::EachRun(Box::new(RunTimePacking { packing, from, to })))
    }

    /// The format, if it is stored in 16 bits.
    pub(crate) fn half(&self, frame: &Frame<'_>) -> Option<HalfFormat> {
        let Self::Constant(place) = self else { return None };
        // SAFETY: the frame holds what `Weights::of` gave for this input.
        unsafe { Weights::half_format(frame.base(*place)) }
    }

    /// The packed form. If it is not constant, this packs it.
    pub(crate) fn get(&self, frame: &Frame<'_>) -> Address {
        match self {
            Self::Constant(place) => frame.base(*place),
            Self::EachRun(job) => {
                let RunTimePacking { packing, from, to } = &**job;
                // SAFETY: the packing was made for this operand, and its destination was reserved in the workspace.
                unsafe { packing.pack(frame.context.engine, frame.start(from), frame.start(to)) };
                frame.start(to)
            }
        }
    }
}
