//! What every kernel is bound with, and what it runs in.

use std::ops::Range;
use std::sync::Arc;

use ferrule_runtime::graph::{Bindings, DType};
use ferrule_runtime::schedule::{Kernel, Operand};
use ferrule_runtime::tensor_core::Layout;
pub(crate) use ferrule_runtime::tensor_core::split_range;
use ferrule_runtime::tune::Chooser;
use ferrule_runtime::{Error, Result};

use crate::SimdLevel;
use crate::cores::CoreSet;
use crate::growing::{CacheAppend, CacheLayout};
use crate::memory::{Address, DeviceArenas};
use crate::pool::ThreadPool;
use crate::watch::{InterruptPoller, POLL_INTERVAL};
use crate::weights::Weights;

/// The least work, in simple operations on elements, that is worth handing to another thread.
const TASK_WORK: usize = 16_384;

/// The instruction set, the threads and the scratch memory that kernels use.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) level: SimdLevel,
    pub(crate) pool: Arc<ThreadPool>,
    /// The cores that its threads keep to, if any.
    pub(crate) cores: Option<CoreSet>,
    pub(crate) arenas: DeviceArenas,
}

impl Engine {
    /// Cuts `0..len` into a few ranges for each thread, where an item costs `work`, and runs `task` on each with
    /// the number of its thread.
    pub(crate) fn split(&self, len: usize, work: usize, task: impl Fn(Range<usize>, usize) + Sync) {
        let count = self.parts(len, work);
        self.pool.run(count, &|index, thread| task(split_range(len, count, index), thread), &|| ());
    }

    fn parts(&self, len: usize, work: usize) -> usize {
        let threads = self.pool.threads();
        let most = if threads == 1 { 1 } else { 4 * threads };
        (len.saturating_mul(work) / TASK_WORK).clamp(1, most).min(len)
    }
}

/// One kernel of a schedule, about to be bound.
#[derive(Clone, Copy)]
pub(crate) struct Binder<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) weights: &'a Weights,
    /// The kernel's position in the schedule.
    pub(crate) step: usize,
    pub(crate) kernel: &'a Kernel,
    /// Where its operands start among the buffers of its [`Frame`].
    pub(crate) first_slot: usize,
    pub(crate) sizes: &'a Bindings,
    pub(crate) chooser: Chooser<'a>,
    /// The buffers that are stored with room to [grow](crate::growing).
    pub(crate) kv_caches: &'a [(CacheAppend, CacheLayout)],
}

impl Binder<'_> {
    pub(crate) fn prologue(self) -> Option<Self> {
        let first_slot = self.kernel.reads().count() + self.kernel.outputs.len();
        Some(Self { kernel: self.kernel.prologue.as_deref()?, first_slot, ..self })
    }

    pub(crate) fn input(&self, index: usize) -> Result<View> {
        self.view(index, &self.kernel.inputs[index])
    }

    pub(crate) fn operand(&self, index: usize) -> Result<View> {
        self.view(self.kernel.inputs.len() + index, &self.kernel.operands[index])
    }

    pub(crate) fn table(&self, index: usize) -> Result<View> {
        self.view(self.kernel.inputs.len() + self.kernel.operands.len() + index, &self.kernel.tables[index])
    }

    pub(crate) fn outputs(&self) -> Result<Vec<View>> {
        (self.kernel.reads().count()..)
            .zip(&self.kernel.outputs)
            .map(|(slot, output)| self.view(slot, output))
            .collect()
    }

    pub(crate) fn output(&self) -> Result<View> {
        self.view(self.kernel.reads().count(), &self.kernel.outputs[0])
    }

    fn view(&self, slot: usize, operand: &Operand) -> Result<View> {
        let mut layout = operand.bind(self.sizes)?;
        if let Some((_, cache)) = self.kv_caches.iter().find(|(append, _)| append.buffer == operand.buffer) {
            layout = cache.spread(&layout).ok_or_else(|| Error::Unsupported("a view crosses growing lines".into()))?;
        }
        Ok(View { place: Place::Buffer(self.first_slot + slot), dtype: operand.dtype, layout })
    }

    /// The number of elements in a row, and the number of rows, of the kernel's shape.
    pub(crate) fn rows(&self) -> Result<(usize, usize)> {
        let shape = self.sizes.shape(&self.kernel.shape)?;
        let len = shape.last().copied().unwrap_or(1);
        Ok((len, shape.elements() / len))
    }
}

/// Memory that a kernel reads or writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    /// The buffer at this position among those that the kernel touches, so that twins share a launch.
    Buffer(usize),
    /// The shared workspace, from this byte on.
    Workspace(usize),
    /// No memory: an element's position is its value.
    Position,
}

/// An operand with its sizes bound.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) place: Place,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
}

impl View {
    pub(crate) fn with_layout(&self, layout: Layout) -> Self {
        Self { place: self.place, dtype: self.dtype, layout }
    }
}

/// The memory, in bytes, that a kernel needs only while it runs. It holds rubbish at the start.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Workspace {
    pub(crate) shared: usize,
    pub(crate) per_thread: usize,
}

impl Workspace {
    /// Room for the kernels of both, one at a time.
    pub(crate) fn max(self, other: Self) -> Self {
        Self { shared: self.shared.max(other.shared), per_thread: self.per_thread.max(other.per_thread) }
    }

    /// Sets aside a dense tensor in the shared part.
    pub(crate) fn tensor(&mut self, dtype: DType, shape: &[usize]) -> View {
        let layout = Layout::dense(shape);
        let start = self.shared;
        self.shared = aligned(start.saturating_add(layout.shape().elements().saturating_mul(dtype.bytes())));
        View { place: Place::Workspace(start), dtype, layout }
    }

    /// Sets aside `bytes` in each thread's part, and gives their offset there.
    pub(crate) fn local(&mut self, bytes: usize) -> usize {
        let start = self.per_thread;
        self.per_thread = aligned(start.saturating_add(bytes));
        start
    }
}

/// Rounded up to whole pairs of cache lines, or to a size that no allocation has.
pub(crate) fn aligned(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(128).unwrap_or(usize::MAX)
}

/// The memory of one kernel's run. Only [`Frame::new`] is unsafe: holding a frame means that its addresses are valid.
pub(crate) struct Frame<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) poller: &'a InterruptPoller,
    buffers: &'a [Address],
    workspace: Address,
    sizes: Workspace,
}

impl<'a> Frame<'a> {
    /// # Safety
    /// The frame is given only to launches that were bound for buffers of these sizes and packings, and for no more workspace
    /// than `sizes`; `workspace` has room for its shared part and for every thread's; nothing else uses the memory.
    pub(crate) unsafe fn new(
        engine: &'a Engine,
        poller: &'a InterruptPoller,
        buffers: &'a [Address],
        workspace: Address,
        sizes: Workspace,
    ) -> Self {
        Self { engine, poller, buffers, workspace, sizes }
    }

    /// Shares out tasks `0..count`, unless the run is stopped. A task that may be long watches for that itself.
    pub(crate) fn run(&self, count: usize, task: impl Fn(usize, usize) + Sync) {
        let watched = |index: usize, thread: usize| {
            if !self.poller.should_stop(index, POLL_INTERVAL / 16) {
                task(index, thread);
            }
        };
        self.engine.pool.run(count, &watched, &|| self.poller.poll());
    }

    /// Like [`Engine::split`], unless the run is stopped. A long range comes in pieces.
    pub(crate) fn split(&self, len: usize, work: usize, task: impl Fn(Range<usize>, usize) + Sync) {
        let count = self.engine.parts(len, work);
        let most = if len.saturating_mul(work) <= POLL_INTERVAL { len } else { POLL_INTERVAL.div_ceil(work) };
        self.run(count, |index, thread| {
            let Range { mut start, end } = split_range(len, count, index);
            while start < end && !self.poller.should_stop(0, (end - start).saturating_mul(work)) {
                let piece = start..end.min(start + most);
                start = piece.end;
                task(piece, thread);
            }
        });
    }

    pub(crate) fn base(&self, place: Place) -> Address {
        match place {
            Place::Buffer(buffer) => self.buffers[buffer],
            Place::Workspace(start) => self.workspace.plus(start),
            Place::Position => Address::default(),
        }
    }

    /// The address of a view's first element.
    pub(crate) fn start(&self, view: &View) -> Address {
        self.base(view.place).plus(view.layout.offset() * view.dtype.bytes())
    }

    /// The address of what [`Workspace::local`] set aside at `offset`, for one thread.
    pub(crate) fn local(&self, thread: usize, offset: usize) -> Address {
        self.workspace.plus(self.sizes.shared + thread * self.sizes.per_thread + offset)
    }
}

/// A kernel with its sizes bound. Its outputs are not empty.
pub(crate) trait Launch: Send + Sync {
    /// Writes every element of the outputs, unless the run is stopped.
    fn run(&self, frame: &Frame<'_>) -> Result<()>;
}
