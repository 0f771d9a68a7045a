//! A kernel launch, and the memory that it runs on.

use std::borrow::Cow;

use ferrule_cpu_kernels::context::Context;
use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::Result;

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

    /// The elements of a dense view of `I32` that are not negative.
    pub(crate) fn indices(&self, view: &View) -> Cow<'_, [u32]> {
        let len = view.layout.shape().elements();
        if len == 0 {
            return Cow::Borrowed(&[]);
        }
        // SAFETY: the view lies in its buffer, which no kernel writes while this one reads it.
        let bytes = unsafe { std::slice::from_raw_parts(self.start(view).0, len * size_of::<u32>()) };
        bytemuck::try_cast_slice(bytes).map_or_else(|_| Cow::Owned(bytemuck::pod_collect_to_vec(bytes)), Cow::Borrowed)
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
