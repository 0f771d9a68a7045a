//! Prepacks constant weights, unless the [weight store](WeightStore) has them already.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use ferrule_cpu_kernels::gemm::HalfFormat;
use ferrule_cpu_kernels::memory::{Address, PageBuffer, aligned};
use ferrule_cpu_kernels::{Engine, SimdLevel};
use ferrule_runtime::graph::{Bindings, DType, Op, Size, Tensor};
use ferrule_runtime::schedule::{Kernel, Schedule, Storage};
use ferrule_runtime::tensor_core::{Layout, limits};
use ferrule_runtime::{Result, WeightId, WeightStore};

use crate::packing::Packing;

/// The bytes before a packed constant. They hold its `Option<HalfFormat>`, in which kernels that share a launch may
/// differ.
const HEADER: usize = 128;

/// All CPU devices share the host's memory, and so one store.
static STORE: LazyLock<WeightStore<PackedForm, PackedWeight>> = LazyLock::new(WeightStore::default);

/// The way to pack a constant.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PackedForm {
    offset: usize,
    packing: Packing,
    may_use_half: bool,
    level: SimdLevel,
}

/// One of a schedule's buffers, and the way to pack it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PackingJob {
    buffer: usize,
    form: PackedForm,
}

/// A header and a packed constant. Those that are packed together share an allocation, so that small ones lie in huge
/// pages too.
struct PackedWeight {
    memory: Arc<PageBuffer>,
    range: Range<usize>,
}

impl Drop for PackedWeight {
    fn drop(&mut self) {
        // SAFETY: the range is this weight's own, and no executable holds the weight any more.
        unsafe { self.memory.release(self.range.clone()) };
    }
}

/// The packed constants of a schedule.
pub(crate) struct Weights {
    /// One for each job.
    packed: Vec<Option<Arc<PackedWeight>>>,
    /// For each input of each kernel, where its packed form starts, if it has one.
    starts: Vec<Vec<Option<Address>>>,
}

impl Weights {
    /// Packs the constants that kernels read in packed form, and frees the originals that no kernel reads any more.
    pub(crate) fn pack(schedule: &mut Schedule, engine: &Engine) -> Result<Self> {
        let (jobs, job_of_input) = PackingJob::all(schedule, engine.level());
        let mut packed = vec![None; jobs.len()];
        let mut missing = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            limits::check()?;
            let Some(id) = WeightId::of(&schedule.buffers[job.buffer]) else { continue };
            packed[index] = STORE.get(id, job.form.clone());
            if packed[index].is_none() {
                missing.push((index, id));
            }
        }
        // A weight is there twice while it is packed, which adds least to the peak if the largest come first.
        missing.sort_by_cached_key(|&(index, _)| std::cmp::Reverse(jobs[index].form.packing.floats()));
        let bytes = missing.iter().map(|&(index, _)| jobs[index].form.bytes(None)).fold(0, usize::saturating_add);
        let memory = Arc::new(PageBuffer::new(bytes)?);
        let mut used = 0;
        for (index, id) in missing {
            limits::check()?;
            let PackingJob { buffer, form } = &jobs[index];
            let Some(tensor) = schedule.buffers[*buffer].weight()? else { continue };
            // SAFETY: `PackingJob::of` checked the layout against the tensor, and the memory was sized above.
            let len = unsafe { form.pack(engine, &tensor, memory.start().plus(used)) }?;
            let weight = Arc::new(PackedWeight { memory: memory.clone(), range: used..used + len });
            STORE.insert(id, form.clone(), &weight);
            packed[index] = Some(weight);
            used += len;
            tensor.evict();
        }
        let start = |job: &Option<usize>| {
            let weight: &Arc<PackedWeight> = packed[(*job)?].as_ref()?;
            Some(weight.memory.start().plus(weight.range.start + HEADER))
        };
        let starts = job_of_input.iter().map(|inputs| inputs.iter().map(start).collect()).collect();
        let weights = Self { packed, starts };
        weights.free_originals(schedule)?;
        Ok(weights)
    }

    fn free_originals(&self, schedule: &mut Schedule) -> Result<()> {
        let mut is_read = vec![false; schedule.buffers.len()];
        for (step, kernel) in schedule.kernels.iter().enumerate() {
            for (slot, operand) in kernel.touches().enumerate() {
                if self.of(step, slot).is_none() {
                    is_read[operand.buffer] = true;
                }
            }
        }
        schedule.retain_weights(|buffer| is_read[buffer])?;
        Ok(())
    }

    /// The format of a packed constant, if it is stored in 16 bits.
    ///
    /// # Safety
    /// `packed` came from [`of`](Self::of), and its weights are still alive.
    pub(crate) unsafe fn half_format(packed: Address) -> Option<HalfFormat> {
        // SAFETY: `pack` has written a header before each constant.
        unsafe { packed.0.sub(HEADER).cast::<Option<HalfFormat>>().read() }
    }

    /// The packed form of an input of the kernel at `step`, if it is constant.
    pub(crate) fn of(&self, step: usize, input: usize) -> Option<Address> {
        *self.starts[step].get(input)?
    }

    /// The memory of all weights, packed or not.
    pub(crate) fn bytes(&self, schedule: &Schedule) -> usize {
        let size = |storage: &Storage| if let Storage::Constant(tensor) = storage { tensor.bytes().len() } else { 0 };
        let packed: usize = self.packed.iter().flatten().map(|weight| weight.range.len()).sum();
        packed + schedule.buffers.iter().map(|buffer| size(&buffer.storage)).sum::<usize>()
    }
}

/// For each buffer, whether matmuls read it in different layouts, as a training step does forwards and backwards.
fn has_two_layouts(schedule: &Schedule) -> Vec<bool> {
    let mut first_strides = HashMap::new();
    let mut differs = vec![false; schedule.buffers.len()];
    for kernel in schedule.kernels.iter().filter(|kernel| kernel.op == Some(Op::MatMul)) {
        let right = &kernel.inputs[1];
        let last_stride = right.strides.last();
        differs[right.buffer] |= *first_strides.entry(right.buffer).or_insert(last_stride) != last_stride;
    }
    differs
}

impl PackingJob {
    /// The distinct jobs of a schedule, and for each input of each kernel the index of its job.
    ///
    /// Kernels that read one constant in one way, as the iterations of an unrolled loop do, share its packed form.
    fn all(schedule: &Schedule, level: SimdLevel) -> (Vec<Self>, Vec<Vec<Option<usize>>>) {
        let mut jobs = Vec::new();
        let mut known = HashMap::new();
        let mut job_of_input = Vec::new();
        let has_two_layouts = has_two_layouts(schedule);
        for kernel in &schedule.kernels {
            let mut indices = vec![None; kernel.inputs.len()];
            // The first input is always read in place.
            for (input, index) in indices.iter_mut().enumerate().skip(1) {
                let is_packed_twice = has_two_layouts[kernel.inputs[input].buffer];
                let Some(job) = Self::of(schedule, kernel, input, is_packed_twice, level) else { continue };
                *index = Some(*known.entry(job.clone()).or_insert_with(|| {
                    jobs.push(job);
                    jobs.len() - 1
                }));
            }
            job_of_input.push(indices);
        }
        (jobs, job_of_input)
    }

    /// The job for a kernel's input, if nothing about it depends on the call.
    fn of(schedule: &Schedule, kernel: &Kernel, input: usize, is_packed_twice: bool, level: SimdLevel) -> Option<Self> {
        let mut operand = kernel.inputs[input].clone();
        let buffer = &schedule.buffers[operand.buffer];
        if !buffer.is_weight() {
            return None;
        }
        let len = buffer.len.known()?;
        if kernel.op == Some(Op::MatMul) {
            // The sizes of broadcast batch axes do not matter.
            for (size, stride) in operand.shape.iter_mut().zip(&operand.strides).rev().skip(2) {
                if *stride == 0 {
                    *size = Size::ONE;
                }
            }
        }
        let layout: Layout = operand.bind(&Bindings::default()).ok()?;
        if layout.span()?.end as i64 > len {
            return None;
        }
        // Widening takes a few percent of a GEMM with many rows, so it is worth it only to save a second copy.
        let has_many_rows = || kernel.shape.iter().rev().nth(1).and_then(Size::known).is_some_and(|rows| rows > 64);
        let is_f32_matmul = kernel.op == Some(Op::MatMul) && operand.dtype == DType::F32;
        let may_use_half = is_f32_matmul && (is_packed_twice || !has_many_rows());
        let packing = Packing::of(kernel, input, &layout, level)?;
        Some(Self {
            buffer: operand.buffer,
            form: PackedForm { offset: layout.offset(), packing, may_use_half, level },
        })
    }
}

impl PackedForm {
    /// Writes the header and the packed form of `tensor`, and gives their size in bytes.
    ///
    /// # Safety
    /// The packing's layout lies in the tensor, and `to` is aligned and valid for [`bytes`](Self::bytes) in `f32`.
    unsafe fn pack(&self, engine: &Engine, tensor: &Tensor, to: Address) -> Result<usize> {
        let from = Address::of(tensor.bytes()).plus(self.offset * tensor.dtype().bytes());
        let half = if self.may_use_half { HalfFormat::lossless_for(tensor.bytes(), engine) } else { None };
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            to.at::<Option<HalfFormat>>(0).write(half);
            match (&self.packing, half) {
                (Packing::Panels(panels), Some(half)) => panels.pack_half(engine, from, to.plus(HEADER), half)?,
                (packing, _) => packing.pack(engine, from, to.plus(HEADER)),
            }
        }
        Ok(self.bytes(half))
    }

    /// The bytes that the packed form takes, with its header.
    fn bytes(&self, half: Option<HalfFormat>) -> usize {
        let width = if half.is_some() { size_of::<u16>() } else { size_of::<f32>() };
        aligned(self.packing.floats().saturating_mul(width).saturating_add(HEADER))
    }
}
