//! Packs constant weights once, into the forms that kernels stream through.

use std::collections::HashMap;

use ferrule_runtime::graph::{Bindings, DType, Op, Size};
use ferrule_runtime::schedule::{Kernel, Schedule, Storage};
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::{Error, Result};

use crate::SimdLevel;
use crate::conv::{self, winograd};
use crate::gemm::pack::Panels;
use crate::gemm::{self, Words};
use crate::launch::{Binder, Engine, Frame, Place, View, Workspace, aligned};
use crate::memory::{Address, Block};

/// How an input of a product or a convolution is rearranged.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Packing {
    Panels(Panels),
    Winograd(winograd::Filters),
}

impl Packing {
    /// The packing of a kernel's input, other than its first, that has this layout; `None` if it is read in place.
    fn of(kernel: &Kernel, input: usize, layout: &Layout, level: SimdLevel) -> Option<Self> {
        let dtype = kernel.inputs[input].dtype;
        Some(match kernel.op.as_ref()? {
            Op::MatMul if gemm::matmul::runs(kernel) => {
                Self::Panels(gemm::matmul::panels(layout, Words::of(dtype), level))
            }
            Op::Conv { .. } => conv::packing(kernel, layout, level),
            Op::PackedMatMul { .. } => Self::Panels(gemm::quantized::panels(layout, dtype.bytes(), level)),
            Op::Attention { .. } => Self::Panels(gemm::attention::panels(input, layout, level)?),
            _ => return None,
        })
    }

    fn floats(&self) -> usize {
        match self {
            Self::Panels(panels) => panels.floats(),
            Self::Winograd(filters) => filters.floats(),
        }
    }

    /// # Safety
    /// `from` is the first element of the packing's layout, and `to` has room for its floats.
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
    /// For each input of each kernel, where it starts in the block, if it is there.
    starts: Vec<Vec<Option<usize>>>,
}

impl Weights {
    /// Packs what kernels read in packed form, and lets go of the weights that they read in no other.
    pub(crate) fn pack(schedule: &mut Schedule, engine: &Engine) -> Result<Self> {
        // Kernels that read one constant in one way, as the steps of an unrolled loop do, share its packed form.
        let (mut jobs, mut known, mut bytes) = (Vec::new(), HashMap::new(), 0usize);
        let mut start_of = |kernel: &Kernel, input: usize| {
            let (offset, packing) = constant_packing(schedule, kernel, input, engine.level)?;
            Some(*known.entry((kernel.inputs[input].buffer, offset, packing.clone())).or_insert_with(|| {
                let start = bytes;
                bytes = aligned(bytes.saturating_add(packing.floats().saturating_mul(size_of::<f32>())));
                jobs.push((kernel.inputs[input].buffer, offset, packing, start));
                start
            }))
        };
        let starts_of = |kernel: &Kernel| (0..kernel.inputs.len()).map(|input| start_of(kernel, input)).collect();
        let starts = schedule.kernels.iter().map(starts_of).collect();
        let block = Block::new(bytes)?;
        // A weight is there twice while it is packed, which adds least to the peak if the largest come first.
        jobs.sort_by_key(|(_, _, packing, _)| std::cmp::Reverse(packing.floats()));
        for (buffer, offset, packing, start) in jobs {
            let Some(tensor) = schedule.buffers[buffer].weight()? else { continue };
            let from = Address::of(tensor.bytes()).plus(offset * tensor.dtype().bytes());
            // SAFETY: `constant_packing` checked the layout against the tensor, and the block was sized above.
            unsafe { packing.run(engine, from, block.start().plus(start)) };
            tensor.evict();
        }
        let (weights, mut is_read) = (Self { block, starts }, vec![false; schedule.buffers.len()]);
        for (step, kernel) in schedule.kernels.iter().enumerate() {
            let unpacked = kernel.touches().enumerate().filter(|&(slot, _)| weights.of(step, slot).is_none());
            unpacked.for_each(|(_, operand)| is_read[operand.buffer] = true);
        }
        schedule.retain_weights(|buffer| is_read[buffer])?;
        Ok(weights)
    }

    /// The packed form of an input of the kernel at `step`, if it is constant.
    pub(crate) fn of(&self, step: usize, input: usize) -> Option<Address> {
        self.starts[step].get(input)?.map(|start| self.block.start().plus(start))
    }

    /// The memory of all weights, packed or not.
    pub(crate) fn bytes(&self, schedule: &Schedule) -> usize {
        let size = |storage: &Storage| if let Storage::Constant(tensor) = storage { tensor.bytes().len() } else { 0 };
        self.block.len() + schedule.buffers.iter().map(|buffer| size(&buffer.storage)).sum::<usize>()
    }
}

/// The offset of a kernel's input in its weight and its packing, if none depends on the call.
fn constant_packing(schedule: &Schedule, kernel: &Kernel, input: usize, level: SimdLevel) -> Option<(usize, Packing)> {
    let mut operand = kernel.inputs.get(input).filter(|_| input > 0)?.clone();
    let len = Some(&schedule.buffers[operand.buffer]).filter(|buffer| buffer.is_weight())?.len.known()?;
    if kernel.op == Some(Op::MatMul) {
        // The sizes of the batch axes that only repeat it do not matter.
        let batch = operand.shape.iter_mut().zip(&operand.strides).rev().skip(2);
        batch.filter(|(_, stride)| **stride == 0).for_each(|(size, _)| *size = Size::ONE);
    }
    let layout: Layout = operand.bind(&Bindings::default()).ok()?;
    layout.span().filter(|span| span.end as i64 <= len)?;
    Some((layout.offset(), Packing::of(kernel, input, &layout, level)?))
}

/// Where a launch finds a packed input.
pub(crate) enum Packed {
    /// The frame holds the packed form in place of this input.
    Constant(Place),
    /// It depends on the call, so each run packs it into its workspace.
    EachRun(Box<(Packing, View, View)>),
}

impl Packed {
    pub(crate) fn bind(binder: Binder<'_>, input: usize, workspace: &mut Workspace) -> Result<Self> {
        if binder.weights.of(binder.step, input).is_some() {
            return Ok(Self::Constant(Place::Buffer(input)));
        }
        let from = binder.input(input)?;
        let packing = Packing::of(binder.kernel, input, &from.layout, binder.engine.level);
        let packing =
            packing.ok_or_else(|| Error::Unsupported(format!("{} packs nothing", binder.kernel.info.name)))?;
        let to = workspace.tensor(DType::F32, &[packing.floats()]);
        Ok(Self::EachRun(Box::new((packing, from, to))))
    }

    pub(crate) fn get(&self, frame: &Frame<'_>) -> Address {
        match self {
            Self::Constant(place) => frame.base(*place),
            Self::EachRun(job) => {
                let (packing, from, to) = &**job;
                // SAFETY: the packing was made for this operand, and its room was set aside in the workspace.
                unsafe { packing.run(frame.engine, frame.start(from), frame.start(to)) };
                frame.start(to)
            }
        }
    }
}
