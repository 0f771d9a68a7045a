//! Outputs that are an input with more at the end of one axis, such as a key-value cache, and grow in place.
//!
//! Such an output that stays on the device is stored with room after each of its *lines*: the elements for one index
//! of the axes before the growing one. The next run writes into that room, and copies nothing. What a tensor holds
//! never changes, since only the first run that extends it gets its room; any other starts from a copy.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_runtime::graph::{DType, Op, Shape, Size, Tensor};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule, Storage};
use ferrule_runtime::tensor_core::{HostBuffer, Layout};
use ferrule_runtime::{Data, DeviceTensor, Result};

use crate::map::is_copy;
use crate::memory::Address;

/// A kernel that only copies an input to the start of an output.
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
    /// Those whose input nothing else reads, and whose output only kernels that take any strides touch.
    pub(crate) fn all(schedule: &Schedule) -> Vec<Self> {
        // How many operands lie in each buffer, and whether all of those may have gaps.
        let mut users = vec![0; schedule.buffers.len()];
        let mut takes_strides = vec![true; schedule.buffers.len()];
        for kernel in schedule.kernels.iter().flat_map(Kernel::parts) {
            for operand in kernel.reads().chain(&kernel.outputs) {
                users[operand.buffer] += 1;
                takes_strides[operand.buffer] &= matches!(kernel.op, None | Some(Op::MatMul | Op::Attention { .. }));
            }
            kernel.tables.iter().for_each(|table| takes_strides[table.buffer] = false);
        }
        let append = |(step, kernel): (usize, &Kernel)| {
            if !(kernel.op.is_none() && is_copy(&kernel.program)) {
                return None;
            }
            let from = &kernel.operands[0];
            let to = &kernel.outputs[0];
            let (&Storage::Input(input), &Storage::Output(output)) =
                (&schedule.buffers[from.buffer].storage, &schedule.buffers[to.buffer].storage)
            else {
                return None;
            };
            let old = &schedule.inputs[input].1;
            let new = &schedule.outputs[output].1;
            let axis = (0..old.rank()).find(|&axis| Some(&old[axis]) != new.get(axis))?;
            let is_start = from.shape == *old && old.rank() == new.rank() && old[axis + 1..] == new[axis + 1..];
            let is_free = users[from.buffer] == 1 && takes_strides[to.buffer];
            let is_sound = is_start && is_free && starts(from, old) && starts(to, new);
            is_sound.then_some(Self { step, input, output, buffer: to.buffer, axis })
        };
        schedule.kernels.iter().enumerate().filter_map(append).collect()
    }

    /// How an output of this shape is stored, unless it is too small to be worth it.
    pub(crate) fn layout(&self, shape: &Shape) -> Option<CacheLayout> {
        if !(shape.elements() > 0 && shape[self.axis..].iter().product::<usize>() > 1) {
            return None;
        }
        let len = shape[self.axis];
        let inner = shape[self.axis + 1..].iter().product::<usize>();
        // Up to a half more, so that moving to a larger room costs a few copies of each element in all.
        let capacity = len.next_multiple_of((len.next_power_of_two() / 4).max(32));
        Some(CacheLayout {
            count: shape[..self.axis].iter().product(),
            len: len * inner,
            pitch: capacity.saturating_mul(inner),
        })
    }
}

/// Whether an operand is the first elements along each axis of a dense tensor of this shape.
fn starts(operand: &Operand, shape: &Shape<Size>) -> bool {
    let is_dense = |axis: usize| shape[axis] == 1 || operand.strides[axis] == Size::product(&shape[axis + 1..]);
    operand.offset == 0 && (0..shape.rank()).all(is_dense)
}

/// The lines of a tensor, the elements in each, and the distance from one to the next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CacheLayout {
    count: usize,
    len: usize,
    pitch: usize,
}

impl CacheLayout {
    /// A view of the dense tensor as one of the lines, if no axis of it runs from one line into the next.
    pub(crate) fn spread(self, view: &Layout) -> Option<Layout> {
        if view.shape().elements() == 0 {
            return Some(view.clone());
        }
        let mut last = view.offset() % self.len;
        let moved = |position: usize| position / self.len * self.pitch + position % self.len;
        let axis = |(size, stride): (usize, isize)| {
            let stride = usize::try_from(stride).ok()?;
            last += (size - 1) * (stride % self.len);
            Some((size, moved(stride) as isize))
        };
        let axes = view.axes().map(axis).collect::<Option<Vec<_>>>()?;
        (last < self.len).then(|| Layout::new(axes, moved(view.offset())))
    }
}

/// The memory that a tensor shares with the longer ones that are made from it.
struct CacheStorage {
    start: Address,
    _memory: HostBuffer,
    /// The elements of each line that some tensor has.
    taken: AtomicUsize,
}

pub(crate) struct KvCache {
    dtype: DType,
    shape: Shape,
    layout: CacheLayout,
    storage: Arc<CacheStorage>,
}

impl KvCache {
    /// A tensor of `shape` whose lines start with those of `old`. The caller must write the rest before anyone reads it.
    pub(crate) fn extending(old: &Data, shape: &Shape, layout: CacheLayout) -> Result<Self> {
        let dtype = old.dtype();
        let own = old.downcast::<Self>();
        let own = own.filter(|own| own.layout.count == layout.count);
        let len = old.shape().elements() / layout.count;
        let takes = |own: &&Self| {
            own.layout.pitch == layout.pitch
                && own.storage.taken.compare_exchange(len, layout.len, Relaxed, Relaxed).is_ok()
        };
        if let Some(own) = own.filter(takes) {
            return Ok(Self { dtype, shape: shape.clone(), layout, storage: own.storage.clone() });
        }
        let mut memory = HostBuffer::zeroed(Tensor::bytes_needed(dtype, &[layout.count, layout.pitch].into())?)?;
        match own {
            Some(own) => own.copy_to(&mut memory, layout.pitch),
            None => {
                let host = old.to_host()?;
                let width = dtype.bytes();
                let pairs = memory.chunks_mut(layout.pitch * width).zip(host.bytes().chunks((len * width).max(1)));
                pairs.for_each(|(to, from)| to[..from.len()].copy_from_slice(from));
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
        for (line, to) in memory.chunks_mut(pitch * width).enumerate().take(self.layout.count) {
            // SAFETY: the line lies in the room, and runs write only after the elements that a tensor has.
            let from = unsafe { std::slice::from_raw_parts(self.start().at(line * own_pitch * width), len * width) };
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
