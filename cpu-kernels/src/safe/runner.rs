//! What the safe types have in common: an engine, and scratch memory that they reuse from call to call.

use std::sync::Arc;

use crate::arena::ArenaPool;
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::error::Result;
use crate::gemm::PanelPacking;
use crate::interrupt::InterruptPoller;
use crate::memory::{Address, PageBuffer};

pub(super) struct Runner {
    pub(super) engine: Engine,
    arenas: Arc<ArenaPool>,
}

impl Runner {
    pub(super) fn new(engine: &Engine) -> Self {
        Self { engine: engine.clone(), arenas: engine.arenas() }
    }

    /// Packs a matrix into a new buffer.
    ///
    /// # Safety
    /// `from` is the first element of the view that `packing` was made for.
    pub(super) unsafe fn pack(&self, packing: &PanelPacking, from: Address) -> Result<PageBuffer> {
        let packed = PageBuffer::new(packing.floats().saturating_mul(size_of::<f32>()))?;
        // SAFETY: by the caller's contract; the buffer has the packing's size.
        unsafe { packing.pack(&self.engine, from, packed.start()) };
        Ok(packed)
    }

    /// Calls `kernel` with a context that has the memory for `workspace`.
    pub(super) fn run(&self, workspace: Workspace, kernel: impl FnOnce(&Context<'_>)) -> Result<()> {
        let poller = InterruptPoller::current();
        poller.check()?;
        let arena = self.arenas.take(workspace.bytes(self.engine.threads()))?;
        let _while_it_runs = self.engine.set_up_thread();
        // SAFETY: the arena is aligned, large enough, and this call's alone.
        kernel(&unsafe { Context::new(&self.engine, &poller, arena.start(), workspace) });
        self.arenas.put(arena);
        Ok(poller.outcome()?)
    }
}
