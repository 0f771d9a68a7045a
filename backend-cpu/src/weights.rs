//! Packs constant weights once, into the forms that kernels stream through.

use std::collections::HashMap;

use ferrule_runtime::graph::{Bindings, DType, Op, Size};
use ferrule_runtime::schedule::{Kernel, Schedule, Storage};
use ferrule_runtime::tensor_core::{Layout, limits};
use ferrule_runtime::{Error, Result};

use crate::SimdLevel;
use crate::conv::{self, winograd};
use crate::gemm::pack::PanelPacking;
use crate::gemm::{self, GemmType, HalfFormat};
use crate::launch::{Binder, Engine, Frame, Place, View, Workspace, aligned};
use crate::memory::{Address, PageBuffer};

/// How an input of a product or a convolution is rearranged.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Packing {
    Panels(PanelPacking),
    Winograd(winograd::TransformedWeights),
    IntegerWinograd(winograd::integers::TransformedWeights),
    Lines(winograd::line::TransformedWeights),
}

impl Packing {
    /// The packing of a kernel's input, other than its first, that has this layout; `None` if it is read in place.
    fn of(kernel: &Kernel, input: usize, layout: &Layout, level: SimdLevel) -> Option<Self> {
        let dtype = kernel.inputs[input].dtype;
        Some(match kernel.op.as_ref()? {
            Op::MatMul if gemm::matmul::runs(kernel) => {
                Self::Panels(gemm::matmul::panels(layout, GemmType::of(dtype), level))
            }
            Op::Conv { .. } => conv::packing(kernel, layout, level),
            Op::QuantizedMatMul { .. } => Self::Panels(gemm::quantized::panels(layout, dtype.bytes(), level)),
            Op::Attention { .. } => Self::Panels(gemm::attention::panels(input, layout, level)?),
            _ => return None,
        })
    }

    fn floats(&self) -> usize {
        match self {
            Self::Panels(panels) => panels.floats(),
            Self::Winograd(out_channels) => out_channels.floats(),
            Self::IntegerWinograd(out_channels) => out_channels.floats(),
            Self::Lines(out_channels) => out_channels.floats(),
        }
    }

    /// # Safety
    /// `from` is the first element of the packing's layout, and `to` has room for its floats.
    unsafe fn run(&self, engine: &Engine, from: Address, to: Address) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match self {
                Self::Panels(panels) => panels.pack(engine, from, to),
                Self::Winograd(out_channels) => out_channels.pack(engine, from, to),
                Self::IntegerWinograd(out_channels) => out_channels.pack(engine, from, to),
                Self::Lines(out_channels) => out_channels.pack(engine, from, to),
            }
        }
    }
}

/// The bytes before a packed constant. They hold its `Option<HalfFormat>`, in which kernels that share a launch may differ.
const HEADER: usize = 128;

/// A constant and the way to pack it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PackingJob {
    buffer: usize,
    offset: usize,
    packing: Packing,
    may_use_half: bool,
}

/// The packed constants of a schedule.
pub(crate) struct Weights {
    block: PageBuffer,
    /// The bytes of the block that are in use.
    used: usize,
    /// For each input of each kernel, where it starts in the block, if it is there.
    starts: Vec<Vec<Option<usize>>>,
}

impl Weights {
    /// Packs what kernels read in packed form, and lets go of the weights that they read in no other.
    pub(crate) fn pack(schedule: &mut Schedule, engine: &Engine) -> Result<Self> {
        // Kernels that read one constant in one way, as the steps of an unrolled loop do, share its packed form.
        let mut jobs = Vec::new();
        let mut known = HashMap::new();
        let mut job_of = |kernel: &Kernel, input: usize| {
            let job = PackingJob::of(schedule, kernel, input, engine.level)?;
            Some(*known.entry(job.clone()).or_insert_with(|| {
                jobs.push((jobs.len(), job));
                jobs.len() - 1
            }))
        };
        let jobs_of = |kernel: &Kernel| (0..kernel.inputs.len()).map(|input| job_of(kernel, input)).collect();
        let mut starts: Vec<Vec<Option<usize>>> = schedule.kernels.iter().map(jobs_of).collect();
        let packed_bytes =
            |job: &PackingJob, width: usize| aligned(job.packing.floats().saturating_mul(width).saturating_add(HEADER));
        let block = PageBuffer::new(
            jobs.iter().map(|(_, job)| packed_bytes(job, size_of::<f32>())).fold(0, usize::saturating_add),
        )?;
        // A weight is there twice while it is packed, which adds least to the peak if the largest come first.
        jobs.sort_by_cached_key(|(_, job)| std::cmp::Reverse(job.packing.floats()));
        let mut places = vec![0; jobs.len()];
        let mut used = 0;
        for (index, job) in jobs {
            limits::check()?;
            let Some(tensor) = schedule.buffers[job.buffer].weight()? else { continue };
            let from = Address::of(tensor.bytes()).plus(job.offset * tensor.dtype().bytes());
            let half = job.may_use_half.then(|| HalfFormat::lossless_for(tensor.bytes(), engine)).flatten();
            places[index] = used + HEADER;
            let to = block.start().plus(places[index]);
            // SAFETY: `PackingJob::of` checked the layout against the tensor, and the block was sized above.
            unsafe {
                block.start().plus(used).at::<Option<HalfFormat>>(0).write(half);
                match (&job.packing, half) {
                    (Packing::Panels(panels), Some(half)) => panels.pack_half(engine, from, to, half)?,
                    (packing, _) => packing.run(engine, from, to),
                }
            }
            used += packed_bytes(&job, half.map_or(size_of::<f32>(), |_| size_of::<u16>()));
            tensor.evict();
        }
        starts.iter_mut().flatten().flatten().for_each(|job| *job = places[*job]);
        let weights = Self { block, used, starts };
        let mut is_read = vec![false; schedule.buffers.len()];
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
        self.used + schedule.buffers.iter().map(|buffer| size(&buffer.storage)).sum::<usize>()
    }
}

impl PackingJob {
    /// That for a kernel's input, if nothing about it depends on the call.
    fn of(schedule: &Schedule, kernel: &Kernel, input: usize, level: SimdLevel) -> Option<Self> {
        let mut operand = kernel.inputs.get(input).filter(|_| input > 0)?.clone();
        let len = Some(&schedule.buffers[operand.buffer]).filter(|buffer| buffer.is_weight())?.len.known()?;
        if kernel.op == Some(Op::MatMul) {
            // The sizes of the batch axes that only repeat it do not matter.
            let batch = operand.shape.iter_mut().zip(&operand.strides).rev().skip(2);
            batch.filter(|(_, stride)| **stride == 0).for_each(|(size, _)| *size = Size::ONE);
        }
        let layout: Layout = operand.bind(&Bindings::default()).ok()?;
        layout.span().filter(|span| span.end as i64 <= len)?;
        // Widening takes a few percent of a product with many rows, which gains nothing from it.
        let has_many_rows = || kernel.shape.iter().rev().nth(1).and_then(Size::known).is_some_and(|rows| rows > 64);
        let may_use_half = kernel.op == Some(Op::MatMul) && operand.dtype == DType::F32 && !has_many_rows();
        let packing = Packing::of(kernel, input, &layout, level)?;
        Some(Self { buffer: operand.buffer, offset: layout.offset(), packing, may_use_half })
    }
}

/// Where a launch finds a packed input.
pub(crate) enum PackedInput {
    /// The frame holds the packed form in place of this input.
    Constant(Place),
    /// It depends on the call, so each run packs it into its workspace.
    EachRun(Box<(Packing, View, View)>),
}

impl PackedInput {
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

    /// The format, if it is stored in 16 bits.
    pub(crate) fn half(&self, frame: &Frame<'_>) -> Option<HalfFormat> {
        let Self::Constant(place) = self else { return None };
        // SAFETY: `Weights::pack` has written a header before each constant.
        unsafe { frame.base(*place).0.sub(HEADER).cast::<Option<HalfFormat>>().read() }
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
