//! A kernel launch, and the memory that it runs on.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::Pod;
use ferrule_cpu_kernels::context::Context;
use ferrule_cpu_kernels::memory::Address;
use ferrule_cpu_kernels::simd::{Simd, SimdKernel};
use ferrule_runtime::Result;

use crate::number::Number;
use crate::packed_input::Invariants;
use crate::view::{Place, View};

/// The memory of one kernel's run. Only [`Frame::new`] is unsafe: holding a frame means that its addresses are valid.
pub(crate) struct Frame<'a> {
    pub(crate) context: Context<'a>,
    buffers: &'a [Address],
    /// In a loop, the inputs that are the same in every pass.
    pub(crate) invariants: Option<Invariants<'a>>,
}

impl<'a> Frame<'a> {
    /// # Safety
    /// The frame is given only to launches that the context fits, and that were bound for buffers of these sizes and
    /// packings. Nothing else uses the memory.
    pub(crate) unsafe fn new(context: Context<'a>, buffers: &'a [Address]) -> Self {
        Self { context, buffers, invariants: None }
    }

    /// The address from which a view's positions count.
    pub(crate) fn base(&self, place: Place) -> Address {
        match place {
            Place::Buffer(buffer) => self.buffers[buffer],
            Place::Workspace(start) => self.context.shared(start),
            Place::Position => Address::default(),
        }
    }

    /// The address of a view's first element.
    pub(crate) fn start(&self, view: &View) -> Address {
        self.base(view.place).plus(view.layout.offset() * view.dtype.bytes())
    }

    /// The elements of a dense input, which are copied only if they are not aligned.
    pub(crate) fn values<T: Pod>(&self, view: &View) -> Cow<'_, [T]> {
        let len = view.layout.shape().elements();
        if len == 0 {
            return Cow::Borrowed(&[]);
        }
        // SAFETY: the view lies in its buffer, which no kernel writes while this one reads it.
        let bytes = unsafe { std::slice::from_raw_parts(self.start(view).0, len * view.dtype.bytes()) };
        bytemuck::try_cast_slice(bytes).map_or_else(|_| Cow::Owned(bytemuck::pod_collect_to_vec(bytes)), Cow::Borrowed)
    }

    /// Fills a dense output in parallel, by rows of `row_len` elements that cost `work` each. The last may be shorter.
    /// `task` gets the number of a row, and that row with some that follow it.
    pub(crate) fn fill<T: Pod>(
        &self,
        output: &View,
        row_len: usize,
        work: usize,
        task: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        assert!(output.layout.is_dense() && output.dtype.bytes() == size_of::<T>());
        let len = output.layout.shape().elements();
        let start = self.start(output);
        let failure = OnceLock::new();
        let task = |rows: Range<usize>, _: usize| {
            let first = rows.start * row_len;
            // SAFETY: an output is aligned, and each task has rows of its own.
            let results =
                unsafe { std::slice::from_raw_parts_mut(start.at(first), len.min(rows.end * row_len) - first) };
            if let Err(error) = task(rows.start, results) {
                failure.get_or_init(|| error);
            }
        };
        self.context.split(len.div_ceil(row_len), work, &task as &(dyn Fn(Range<usize>, usize) + Sync));
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Whether a kernel should give up before iteration `step` of a loop whose iterations cost `work` each.
    #[inline]
    pub(crate) fn should_stop(&self, step: usize, work: usize) -> bool {
        self.context.poller.should_stop(step, work)
    }

    /// Runs `work`, which must be marked `#[inline(always)]`. If `T` is `f32`, it is compiled for the engine's SIMD level.
    #[inline(always)]
    pub(crate) fn vectorized<T: Number, F: FnOnce()>(&self, work: F) {
        struct Call<F>(Cell<Option<F>>);

        impl<F: FnOnce()> SimdKernel for Call<F> {
            type Args = Self;

            #[inline(always)]
            unsafe fn run<S: Simd>(call: &Self) {
                if let Some(work) = call.0.take() {
                    work();
                }
            }
        }
        if T::IS_F32 {
            // SAFETY: an engine's level is one that the processor has.
            unsafe { self.context.engine.level().dispatch::<Call<F>>()(&Call(Cell::new(Some(work)))) }
        } else {
            work();
        }
    }
}

/// A kernel with its sizes bound. Its outputs are not empty.
pub(crate) trait Launch: Send + Sync {
    /// Writes every element of the outputs, unless the run is stopped.
    fn run(&self, frame: &Frame<'_>) -> Result<()>;
}

/// A launch that is a closure.
pub(crate) fn launch(run: impl Fn(&Frame<'_>) -> Result<()> + Send + Sync + 'static) -> Box<dyn Launch> {
    struct Closure<F>(F);

    impl<F: Fn(&Frame<'_>) -> Result<()> + Send + Sync> Launch for Closure<F> {
        fn run(&self, frame: &Frame<'_>) -> Result<()> {
            self.0(frame)
        }
    }
    Box::new(Closure(run))
}
