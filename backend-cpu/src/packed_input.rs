//! An input that a kernel reads in packed form.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::gemm::HalfFormat;
use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::HostBuffer;
use ferrule_runtime::tensor_core::sync::Mutex;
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

/// The packed forms of a loop's invariant inputs, by the address of their [`RunTimePacking`] and the input's position.
pub(crate) type PackedInvariants = Mutex<HashMap<(usize, usize), HostBuffer>>;

/// The inputs that no pass of a loop changes, such as a recurrent weight in training. The first pass packs them for all.
#[derive(Clone, Copy)]
pub(crate) struct Invariants<'a> {
    pub(crate) inputs: &'a [Address],
    pub(crate) packed: &'a PackedInvariants,
}

impl RunTimePacking {
    /// Where the packed form stays for the rest of a loop, and whether it is there already. `None` for an input that changes,
    /// or if there is no memory to spare.
    fn kept(&self, frame: &Frame<'_>) -> Option<(Address, bool)> {
        let Invariants { inputs, packed } = frame.invariants?;
        let input = inputs.iter().position(|input| input.0 == frame.base(self.from.place).0)?;
        Some(match packed.lock().entry((std::ptr::from_ref(self).addr(), input)) {
            Entry::Occupied(mut buffer) => (Address(buffer.get_mut().as_mut_ptr()), true),
            Entry::Vacant(slot) => {
                let buffer = HostBuffer::zeroed(self.packing.floats() * size_of::<f32>()).ok()?;
                (Address(slot.insert(buffer).as_mut_ptr()), false)
            }
        })
    }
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
        let packing = Packing::of(binder.kernel, input, from.dtype, &from.layout, binder.engine.level());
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
                let (to, is_packed) = job.kept(frame).unwrap_or((frame.start(&job.to), false));
                if !is_packed {
                    // SAFETY: the packing was made for this operand, and its destination was reserved for it.
                    unsafe { job.packing.pack(frame.context.engine, frame.start(&job.from), to) };
                }
                to
            }
        }
    }
}
