//! Prepacks constant weights, unless the [weight store](WeightStore) has them already.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use ferrule_cpu_kernels::gemm::{HalfFormat, PackedPanels};
use ferrule_cpu_kernels::memory::{Address, PageBuffer, aligned};
use ferrule_cpu_kernels::{Engine, SimdLevel};
use ferrule_runtime::graph::{Bindings, DType, Op, Size, WeightFormat};
use ferrule_runtime::schedule::{Schedule, Storage};
use ferrule_runtime::tensor_core::blocks::{Packer, PanelLayout};
use ferrule_runtime::tensor_core::{Layout, limits};
use ferrule_runtime::{Result, WeightId, WeightStore};

use crate::packing::Packing;

/// The bytes before a packed constant. They hold its `Option<HalfFormat>` or its [`PanelLayout`], in which kernels that
/// share a launch may differ.
const HEADER: usize = 128;

/// All CPU devices share the host's memory, and so one store.
static STORE: LazyLock<WeightStore<PackedForm, PackedWeight>> = LazyLock::new(WeightStore::default);

/// The way to pack a constant.
#[derive(Clone, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "there is one for each weight, and only while it is packed")]
enum PackedForm {
    Floats { offset: usize, packing: Packing, may_use_half: bool, level: SimdLevel },
    Quantized { format: WeightFormat, matrices: usize, lanes: usize },
}

/// A weight of a schedule, and the way to pack it.
struct PackingJob {
    id: WeightId,
    form: PackedForm,
    /// A kernel that reads it, by its position, and as which input.
    step: usize,
    input: usize,
    /// The most bytes that it takes with its header.
    max_bytes: usize,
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
            packed[index] = STORE.get(job.id, job.form.clone());
            if packed[index].is_none() {
                missing.push(index);
            }
        }
        // A weight is there twice while it is packed, which adds least to the peak if the largest come first.
        missing.sort_by_key(|&index| std::cmp::Reverse(jobs[index].max_bytes));
        let bytes = missing.iter().map(|&index| jobs[index].max_bytes).fold(0, usize::saturating_add);
        let memory = Arc::new(PageBuffer::new(bytes)?);
        let mut used = 0;
        for index in missing {
            limits::check()?;
            let job = &jobs[index];
            // SAFETY: the job is this schedule's, and the memory was sized above.
            let len = unsafe { job.pack(schedule, engine, memory.start().plus(used)) }?;
            let weight = Arc::new(PackedWeight { memory: memory.clone(), range: used..used + len });
            STORE.insert(job.id, job.form.clone(), &weight);
            packed[index] = Some(weight);
            used += len;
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

    /// Quantised weights with their layout.
    ///
    /// # Safety
    /// `packed` came from [`of`](Self::of) for a part of such weights, and they are still alive.
    pub(crate) unsafe fn panels(packed: Address) -> PackedPanels {
        // SAFETY: `pack` has written a header before them.
        PackedPanels { start: packed, layout: unsafe { packed.0.sub(HEADER).cast::<PanelLayout>().read() } }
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
        for (step, kernel) in schedule.kernels.iter().enumerate() {
            let mut indices = vec![None; kernel.inputs.len()];
            // The first input is always read in place.
            for (input, index) in indices.iter_mut().enumerate().skip(1) {
                let job = if input <= kernel.weight_parts().len() {
                    Self::quantized(schedule, step, level)
                } else {
                    Self::floats(schedule, step, input, has_two_layouts[kernel.inputs[input].buffer], level)
                };
                let Some(job) = job else { continue };
                *index = Some(*known.entry((job.id, job.form.clone())).or_insert_with(|| {
                    jobs.push(job);
                    jobs.len() - 1
                }));
            }
            job_of_input.push(indices);
        }
        (jobs, job_of_input)
    }

    /// The one job for all parts of a kernel's quantised weights.
    fn quantized(schedule: &Schedule, step: usize, level: SimdLevel) -> Option<Self> {
        let kernel = &schedule.kernels[step];
        let Some(Op::QuantizedMatMul { format, experts, .. }) = kernel.op else { return None };
        let parts = kernel.weight_parts();
        let matrices = experts.unwrap_or(1);
        let lanes = level.lanes();
        let last_size = |shape: &[Size]| shape.last().and_then(Size::known).map(|size| size as usize);
        let columns = matrices * last_size(&kernel.shape)?.next_multiple_of(lanes);
        let widest =
            PanelLayout::of(format, parts.len() > 2, if parts.len() > 1 { DType::F32 } else { parts[0].dtype });
        Some(Self {
            id: WeightId::of_operands(schedule, parts)?,
            form: PackedForm::Quantized { format, matrices, lanes },
            step,
            input: 1,
            max_bytes: with_header(columns * widest.column_bytes(last_size(&kernel.inputs[0].shape)?)),
        })
    }

    /// The job for a kernel's input, if nothing about it depends on the call.
    fn floats(schedule: &Schedule, step: usize, input: usize, is_packed_twice: bool, level: SimdLevel) -> Option<Self> {
        let kernel = &schedule.kernels[step];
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
        let is_f32_matmul = kernel.op == Some(Op::MatMul) && kernel.inputs[0].dtype == DType::F32;
        let may_use_half = is_f32_matmul && (is_packed_twice || !has_many_rows());
        let packing = Packing::of(kernel, input, operand.dtype, &layout, level)?;
        Some(Self {
            id: WeightId::of(buffer)?,
            step,
            input,
            max_bytes: with_header(packing.floats().saturating_mul(size_of::<f32>())),
            form: PackedForm::Floats { offset: layout.offset(), packing, may_use_half, level },
        })
    }

    /// Writes the header and the packed form, and gives their size in bytes.
    ///
    /// # Safety
    /// The job was made for `schedule`, and `to` is aligned and valid for its most bytes.
    unsafe fn pack(&self, schedule: &Schedule, engine: &Engine, to: Address) -> Result<usize> {
        let kernel = &schedule.kernels[self.step];
        match &self.form {
            PackedForm::Floats { offset, packing, may_use_half, .. } => {
                let tensor = schedule.buffers[kernel.inputs[self.input].buffer].weight()?.expect("a job has a weight");
                let from = Address::of(tensor.bytes()).plus(offset * tensor.dtype().bytes());
                let half = if *may_use_half { HalfFormat::lossless_for(tensor.bytes(), engine) } else { None };
                // SAFETY: by the caller's contract; `floats` has checked the layout against the tensor.
                unsafe {
                    to.at::<Option<HalfFormat>>(0).write(half);
                    match (packing, half) {
                        (Packing::Panels(panels), Some(half)) => {
                            panels.pack_half(engine, from, to.plus(HEADER), half)?
                        }
                        (packing, _) => packing.pack(engine, from, to.plus(HEADER)),
                    }
                }
                tensor.evict();
                Ok(with_header(packing.floats() * if half.is_some() { size_of::<u16>() } else { size_of::<f32>() }))
            }
            PackedForm::Quantized { format, matrices, lanes } => {
                let parts = schedule.weight_parts(kernel)?;
                let packer = Packer::new(*format, &parts, *matrices, *lanes)?;
                // SAFETY: by the caller's contract; no layout of the format is wider than the one that was measured.
                unsafe { to.at::<PanelLayout>(0).write(PackedPanels::pack(engine, &packer, to.plus(HEADER)).layout) };
                for part in &parts {
                    part.evict();
                }
                Ok(with_header(packer.panels() * packer.panel_bytes()))
            }
        }
    }
}

fn with_header(bytes: usize) -> usize {
    const { assert!(size_of::<PanelLayout>() <= HEADER) };
    aligned(bytes.saturating_add(HEADER))
}
