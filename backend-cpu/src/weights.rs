//! Packs constant weights once, into the forms that kernels stream through.

use std::collections::HashMap;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Bindings, DType, Op, Size, Tensor};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule, Storage};
use ferrule_runtime::tensor_core::Layout;

use crate::conv::{self, winograd};
use crate::gemm::{self, pack::Panels};
use crate::launch::{Engine, Frame, Place, View, Workspace, aligned};
use crate::memory::{Address, Block};

/// How the second input of a product or a convolution is rearranged.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Packing {
    Panels(Panels),
    Winograd(winograd::Filters),
}

impl Packing {
    fn floats(&self) -> usize {
        match self {
            Self::Panels(panels) => panels.floats(),
            Self::Winograd(filters) => filters.floats(),
        }
    }

    /// # Safety
    /// `from` is the start of the buffer that the packing's layout describes, and `to` has room for its floats.
    unsafe fn run(&self, engine: &Engine, from: Address, to: Address) {
        // SAFETY: the caller's.
        unsafe {
            match self {
                Self::Panels(panels) => panels.pack(engine, from, to),
                Self::Winograd(filters) => filters.pack(engine, from, to),
            }
        }
    }
}

/// The packed constants of a schedule.
pub(crate) struct Weights {
    block: Block,
    /// For each kernel, where its weights start in the block.
    starts: Vec<Option<usize>>,
}

impl Weights {
    pub(crate) fn pack(schedule: &Schedule, engine: &Engine) -> Result<Self> {
        // Kernels that read one constant in one way, as the steps of an unrolled loop do, share its packed form.
        let (mut jobs, mut known, mut bytes) = (Vec::new(), HashMap::new(), 0usize);
        let mut start_of = |kernel: &Kernel| {
            let (tensor, packing) = constant_packing(schedule, kernel, engine)?;
            Some(*known.entry((kernel.inputs[1].buffer, packing.clone())).or_insert_with(|| {
                let start = bytes;
                bytes = aligned(bytes.saturating_add(packing.floats().saturating_mul(size_of::<f32>())));
                jobs.push((tensor, packing, start));
                start
            }))
        };
        let starts = schedule.kernels.iter().map(&mut start_of).collect();
        let block = Block::new(bytes)?;
        for (tensor, packing, start) in jobs {
            // SAFETY: `constant_packing` checked the layout against the tensor, and the block was sized above.
            unsafe { packing.run(engine, Address::of(tensor.bytes()), block.start().plus(start)) };
            tensor.evict();
        }
        Ok(Self { block, starts })
    }

    /// The packed weights of the kernel at `step`, if they are constant.
    pub(crate) fn of(&self, step: usize) -> Option<Address> {
        self.starts[step].map(|start| self.block.start().plus(start))
    }

    /// Lets go of the constants that kernels read only in packed form.
    pub(crate) fn release_originals(&self, schedule: &mut Schedule) {
        let mut is_read = vec![false; schedule.buffers.len()];
        for (kernel, start) in schedule.kernels.iter().zip(&self.starts) {
            let unpacked = kernel.reads().enumerate().filter(|&(i, _)| i != 1 || start.is_none());
            unpacked.for_each(|(_, operand)| is_read[operand.buffer] = true);
        }
        for (buffer, _) in schedule.buffers.iter_mut().zip(is_read).filter(|(_, is_read)| !is_read) {
            if let Storage::Constant(tensor) = &mut buffer.storage {
                *tensor = Tensor::vector::<u8>(Vec::new());
            }
        }
    }

    /// The memory of all weights, packed or not.
    pub(crate) fn bytes(&self, schedule: &Schedule) -> usize {
        let size = |storage: &Storage| if let Storage::Constant(tensor) = storage { tensor.bytes().len() } else { 0 };
        self.block.len() + schedule.buffers.iter().map(|buffer| size(&buffer.storage)).sum::<usize>()
    }
}

/// The tensor that a kernel multiplies by and its packing, if neither depends on the call.
fn constant_packing(schedule: &Schedule, kernel: &Kernel, engine: &Engine) -> Option<(Tensor, Packing)> {
    let mut operand: Operand = kernel.inputs.get(1).filter(|operand| operand.dtype == DType::F32)?.clone();
    let Storage::Constant(tensor) = &schedule.buffers[operand.buffer].storage else { return None };
    if kernel.op == Some(Op::MatMul) {
        // The sizes of the batch axes that only repeat it do not matter.
        let batch = operand.shape.iter_mut().zip(&operand.strides).rev().skip(2);
        batch.filter(|(_, stride)| **stride == 0).for_each(|(size, _)| *size = Size::ONE);
    }
    let layout: Layout = operand.bind(&Bindings::default()).ok()?;
    layout.span().filter(|span| span.end <= tensor.len())?;
    let packing = match kernel.op.as_ref()? {
        Op::MatMul => Packing::Panels(gemm::matmul::panels(&layout, engine.level)),
        Op::Conv { .. } => conv::packing(kernel, &layout, engine.level),
        _ => return None,
    };
    Some((tensor.clone(), packing))
}

/// Where a launch finds its packed weights.
pub(crate) enum Packed {
    Constant(Address),
    /// They depend on the call, so each run packs them into its workspace.
    EachRun {
        packing: Packing,
        from: Place,
        to: View,
    },
}

impl Packed {
    pub(crate) fn new(constant: Option<Address>, packing: Packing, source: &View, workspace: &mut Workspace) -> Self {
        constant.map_or_else(
            || Self::EachRun { to: workspace.tensor(DType::F32, &[packing.floats()]), packing, from: source.place },
            Self::Constant,
        )
    }

    pub(crate) fn get(&self, frame: &Frame<'_>) -> Address {
        match self {
            Self::Constant(start) => *start,
            Self::EachRun { packing, from, to } => {
                // SAFETY: the packing was made for this operand, and its room was set aside in the workspace.
                unsafe { packing.run(frame.engine, frame.base(*from), frame.start(to)) };
                frame.start(to)
            }
        }
    }
}
