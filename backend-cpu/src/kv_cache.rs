//! KV caches that grow in place: outputs that are an input with more appended along one axis.
//!
//! A *sequence* is all the elements for one index of the axes before that one, such as the keys of one head. A cache
//! that stays on the device is stored with spare capacity after each sequence. The next run writes there, and copies
//! nothing. What a tensor holds never changes, since only the first run that extends it gets its spare capacity; any
//! other starts from a copy.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::graph::{DType, Op, Shape, Size, Tensor};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule, Storage};
use ferrule_runtime::tensor_core::{HostBuffer, Layout};
use ferrule_runtime::{Data, DeviceTensor, Result};

use crate::program::is_copy;

/// A kernel that only copies an input to the start of an output: the past part of a cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CacheAppend {
    pub(crate) step: usize,
    pub(crate) input: usize,
    pub(crate) output: usize,
    /// The output's buffer.
    pub(crate) buffer: usize,
    axis: usize,
}

impl CacheAppend {
    /// Finds those whose input nothing else reads, and whose output is touched only by kernels that take any strides.
    pub(crate) fn all(schedule: &Schedule) -> Vec<Self> {
        // How many operands lie in each buffer, and whether all of those may have gaps.
        let mut users = vec![0; schedule.buffers.len()];
        let mut takes_strides = vec![true; schedule.buffers.len()];
        for kernel in schedule.kernels.iter().flat_map(Kernel::parts) {
            for operand in kernel.reads().chain(&kernel.outputs) {
                users[operand.buffer] += 1;
                takes_strides[operand.buffer] &= matches!(kernel.op, None | Some(Op::MatMul | Op::Attention { .. }));
            }
            for table in &kernel.tables {
                takes_strides[table.buffer] = false;
            }
        }
        let mut appends = Vec::new();
        for (step, kernel) in schedule.kernels.iter().enumerate() {
            if let Some(append) = Self::at(schedule, step)
                && users[kernel.operands[0].buffer] == 1
                && takes_strides[append.buffer]
            {
                appends.push(append);
            }
        }
        appends
    }

    /// The kernel at `step`, if it copies a whole input to the start of a longer output.
    fn at(schedule: &Schedule, step: usize) -> Option<Self> {
        let kernel = &schedule.kernels[step];
        if kernel.op.is_some() || !is_copy(&kernel.program) {
            return None;
        }
        let from = &kernel.operands[0];
        let to = &kernel.outputs[0];
        let Storage::Input(input) = schedule.buffers[from.buffer].storage else { return None };
        let Storage::Output(output) = schedule.buffers[to.buffer].storage else { return None };
        let old = &schedule.inputs[input].1;
        let new = &schedule.outputs[output].1;
        let axis = (0..old.rank()).find(|&axis| Some(&old[axis]) != new.get(axis))?;
        let grows_on_one_axis = old.rank() == new.rank() && old[axis + 1..] == new[axis + 1..];
        if from.shape != *old || !grows_on_one_axis || !is_prefix(from, old) || !is_prefix(to, new) {
            return None;
        }
        Some(Self { step, input, output, buffer: to.buffer, axis })
    }

    /// How an output of this shape is stored as a cache, unless it is too small to be worth it.
    pub(crate) fn layout(&self, shape: &Shape) -> Option<CacheLayout> {
        if shape.elements() == 0 || shape[self.axis..].iter().product::<usize>() <= 1 {
            return None;
        }
        let len = shape[self.axis];
        let inner = shape[self.axis + 1..].iter().product::<usize>();
        // Up to a half more, so that all reallocations together cost a few copies of each element.
        let capacity = len.next_multiple_of((len.next_power_of_two() / 4).max(32));
        Some(CacheLayout {
            count: shape[..self.axis].iter().product(),
            len: len * inner,
            pitch: capacity.saturating_mul(inner),
        })
    }
}

/// Whether an operand is the first elements along each axis of a dense tensor of this shape.
fn is_prefix(operand: &Operand, shape: &Shape<Size>) -> bool {
    let is_dense = |axis: usize| shape[axis] == 1 || operand.strides[axis] == Size::product(&shape[axis + 1..]);
    operand.offset == 0 && (0..shape.rank()).all(is_dense)
}

/// How a cache is stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CacheLayout {
    /// The number of sequences.
    count: usize,
    /// The elements in each.
    len: usize,
    /// The capacity of each, and so the distance from one to the next.
    pitch: usize,
}

impl CacheLayout {
    /// Translates a view of the dense tensor to one of the cache, unless an axis of it runs from one sequence into the
    /// next.
    pub(crate) fn map_view(self, view: &Layout) -> Option<Layout> {
        if view.shape().elements() == 0 {
            return Some(view.clone());
        }
        let mut last = view.offset() % self.len;
        let moved = |position: usize| position / self.len * self.pitch + position % self.len;
        let mut axes = Vec::new();
        for (size, stride) in view.axes() {
            let stride = usize::try_from(stride).ok()?;
            last += (size - 1) * (stride % self.len);
            axes.push((size, moved(stride) as isize));
        }
        if last < self.len { Some(Layout::new(axes, moved(view.offset()))) } else { None }
    }
}

/// The memory that a tensor shares with the longer ones that are made from it.
struct CacheStorage {
    start: Address,
    _memory: HostBuffer,
    /// The elements of each sequence that belong to some tensor.
    taken: AtomicUsize,
}

/// A cache at one length.
pub(crate) struct KvCache {
    dtype: DType,
    shape: Shape,
    layout: CacheLayout,
    storage: Arc<CacheStorage>,
}

impl KvCache {
    /// A cache of `shape` whose sequences start with those of `old`. The caller must write the rest before anyone reads
    /// it.
    pub(crate) fn extending(old: &Data, shape: &Shape, layout: CacheLayout) -> Result<Self> {
        let dtype = old.dtype();
        let cache = old.downcast::<Self>().filter(|cache| cache.layout.count == layout.count);
        let len = old.shape().elements() / layout.count;
        if let Some(cache) = cache
            && cache.layout.pitch == layout.pitch
            && cache.storage.taken.compare_exchange(len, layout.len, Relaxed, Relaxed).is_ok()
        {
            return Ok(Self { dtype, shape: shape.clone(), layout, storage: cache.storage.clone() });
        }
        let mut memory = HostBuffer::zeroed(Tensor::bytes_needed(dtype, &[layout.count, layout.pitch].into())?)?;
        match cache {
            Some(cache) => cache.copy_to(&mut memory, layout.pitch),
            None => {
                let host = old.to_host()?;
                let width = dtype.bytes();
                let pairs = memory.chunks_mut(layout.pitch * width).zip(host.bytes().chunks((len * width).max(1)));
                for (to, from) in pairs {
                    to[..from.len()].copy_from_slice(from);
                }
            }
        }
        let storage = CacheStorage { start: Address(memory.as_mut_ptr()), _memory: memory, taken: layout.len.into() };
        Ok(Self { dtype, shape: shape.clone(), layout, storage: Arc::new(storage) })
    }

    pub(crate) fn start(&self) -> Address {
        self.storage.start
    }

    fn copy_to(&self, memory: &mut [u8], pitch: usize) {
        let width = self.dtype.bytes();
        let CacheLayout { len, pitch: own_pitch, .. } = self.layout;
        for (sequence, to) in memory.chunks_mut(pitch * width).enumerate().take(self.layout.count) {
            // SAFETY: the sequence lies in the storage, and runs write only after the elements that a tensor has.
            let from =
                unsafe { std::slice::from_raw_parts(self.start().at(sequence * own_pitch * width), len * width) };
            to[..from.len()].copy_from_slice(from);
        }
    }
}

impl DeviceTensor for KvCache {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn download(&self) -> Result<Tensor> {
        let mut memory = HostBuffer::zeroed(Tensor::bytes_needed(self.dtype, &self.shape)?)?;
        self.copy_to(&mut memory, self.layout.len);
        Ok(Tensor::from_buffer(self.dtype, &self.shape, memory)?)
    }
}
