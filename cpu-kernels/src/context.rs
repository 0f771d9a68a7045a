//! Scratch memory and parallel loops for one run of a kernel.
//!
//! A kernel is planned once for its sizes, and then reserves what it needs in a [`Workspace`]. It runs in a
//! [`Context`], which has memory for those reservations.

use std::ops::Range;

use ferrule_tensor_core::split_range;

use crate::engine::Engine;
use crate::interrupt::{InterruptPoller, POLL_INTERVAL};
use crate::memory::{Address, aligned};

/// The size of the scratch memory that a kernel needs while it runs. Its contents are arbitrary at the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    shared: usize,
    per_thread: usize,
}

impl Workspace {
    /// Enough for the kernels of both, one at a time.
    pub fn max(self, other: Self) -> Self {
        Self { shared: self.shared.max(other.shared), per_thread: self.per_thread.max(other.per_thread) }
    }

    /// Reserves `bytes` that all threads share, and returns their offset for [`Context::shared`].
    pub fn shared(&mut self, bytes: usize) -> usize {
        let start = self.shared;
        self.shared = aligned(start.saturating_add(bytes));
        start
    }

    /// Reserves `bytes` for each thread, and returns their offset for [`Context::local`].
    pub fn local(&mut self, bytes: usize) -> usize {
        let start = self.per_thread;
        self.per_thread = aligned(start.saturating_add(bytes));
        start
    }

    /// The total size for so many threads.
    pub fn bytes(self, threads: usize) -> usize {
        self.shared.saturating_add(self.per_thread.saturating_mul(threads))
    }
}

/// The threads, the interrupts and the scratch memory of one kernel's run.
///
/// A context *fits* a kernel if the kernel was planned with the same engine, and with a workspace no larger than the
/// context's.
pub struct Context<'a> {
    /// The SIMD level and the threads.
    pub engine: &'a Engine,
    /// Tells long loops when to give up.
    pub poller: &'a InterruptPoller,
    memory: Address,
    workspace: Workspace,
}

impl<'a> Context<'a> {
    /// A context whose scratch memory starts at `memory`.
    ///
    /// # Safety
    /// `memory` is [`aligned`], holds [`Workspace::bytes`] for the engine's threads, and has no other user while the
    /// context lives.
    #[inline]
    pub unsafe fn new(engine: &'a Engine, poller: &'a InterruptPoller, memory: Address, workspace: Workspace) -> Self {
        Self { engine, poller, memory, workspace }
    }

    /// Runs tasks `0..count` in parallel, unless the run is interrupted. `task` gets its index and its thread's number.
    /// A task that may take long polls for interrupts itself.
    pub fn run(&self, count: usize, task: impl Fn(usize, usize) + Sync) {
        let unless_stopped = |index: usize, thread: usize| {
            if !self.poller.should_stop(index, POLL_INTERVAL / 16) {
                task(index, thread);
            }
        };
        self.engine.pool().run(count, &unless_stopped, &|| self.poller.poll());
    }

    /// A parallel loop over `0..len`, where an item costs `work` simple operations. `task` gets a range and its
    /// thread's number. Long ranges come in pieces, between which interrupts are polled.
    pub fn split(&self, len: usize, work: usize, task: impl Fn(Range<usize>, usize) + Sync) {
        let count = self.engine.task_count(len, work);
        let max_piece = if len.saturating_mul(work) <= POLL_INTERVAL { len } else { POLL_INTERVAL.div_ceil(work) };
        self.run(count, |index, thread| {
            let Range { mut start, end } = split_range(len, count, index);
            while start < end && !self.poller.should_stop(0, (end - start).saturating_mul(work)) {
                let piece = start..end.min(start + max_piece);
                start = piece.end;
                task(piece, thread);
            }
        });
    }

    /// The address of what [`Workspace::shared`] reserved at `offset`.
    #[inline]
    pub fn shared(&self, offset: usize) -> Address {
        self.memory.plus(offset)
    }

    /// The address of what [`Workspace::local`] reserved at `offset`, for one thread.
    #[inline]
    pub fn local(&self, thread: usize, offset: usize) -> Address {
        self.memory.plus(self.workspace.shared + thread * self.workspace.per_thread + offset)
    }
}
