//! Limits on the memory and the time that work may take.
//!
//! A limit is set on a thread for the duration of a closure, so it applies to everything that the closure calls: an
//! importer, the interpreter, a backend's kernels. Users set a [`Budget`] and an [`Interrupt`]. Code that allocates
//! memory whose size comes from a model or an input takes a [`Charge`], and long-running code calls [`check`]
//! regularly.
//!
//! ```
//! use ferrule_tensor_core::limits::{Budget, Interrupt};
//! use ferrule_tensor_core::{DType, Tensor};
//!
//! let budget = Budget::new(1000);
//! assert!(budget.cover(|| Tensor::zeros(DType::U8, [2000])).is_err());
//!
//! let interrupt = Interrupt::new();
//! interrupt.cancel();
//! assert!(interrupt.watch(|| Tensor::from_fn(DType::F32, [1 << 20], |i| i as f64)).is_err());
//! ```

mod budget;
mod idle;
mod interrupt;

use std::cell::RefCell;

pub use budget::{Budget, Charge, allocate, reserve};
pub use idle::{Idle, free_idle, offer_idle};
pub use interrupt::{Interrupt, check, uninterrupted};

/// The limit that stopped some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Stop {
    /// A [`Budget`] has too little left.
    #[error("over the memory budget of {budget} bytes: {bytes} are needed, and {used} are in use")]
    OverBudget {
        /// The size of the allocation that was refused.
        bytes: usize,
        /// What was allocated already.
        used: usize,
        /// The budget.
        budget: usize,
    },
    /// The deadline of an [`Interrupt`] has passed.
    #[error("the deadline has passed")]
    DeadlinePassed,
    /// An [`Interrupt`] was cancelled.
    #[error("the work was cancelled")]
    Cancelled,
}

/// A snapshot of one thread's limits, to pass to the worker threads that help it.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    budget: Option<Budget>,
    interrupts: Vec<Interrupt>,
}

thread_local! {
    static CURRENT: RefCell<Limits> = const { RefCell::new(Limits { budget: None, interrupts: Vec::new() }) };
}

impl Limits {
    /// The limits of this thread.
    pub fn current() -> Self {
        with_current(|limits| limits.clone())
    }

    /// Like [`check`], on any thread.
    pub fn check(&self) -> Result<(), Stop> {
        self.interrupts.iter().try_for_each(Interrupt::check)
    }

    /// Runs `work` within these limits instead of the thread's own.
    pub fn apply<T>(&self, work: impl FnOnce() -> T) -> T {
        scoped(|limits| std::mem::replace(limits, self.clone()), |limits, own| *limits = own, work)
    }
}

/// A thread that is ending has no limits.
fn with_current<T: Default>(action: impl FnOnce(&mut Limits) -> T) -> T {
    CURRENT.try_with(|limits| action(&mut limits.borrow_mut())).unwrap_or_default()
}

/// Changes the thread's limits, runs `work`, and undoes the change, even after a panic.
fn scoped<S: Default, T>(
    change: impl FnOnce(&mut Limits) -> S,
    undo: fn(&mut Limits, S),
    work: impl FnOnce() -> T,
) -> T {
    struct Undo<S: Default>(S, fn(&mut Limits, S));

    impl<S: Default> Drop for Undo<S> {
        fn drop(&mut self) {
            with_current(|limits| self.1(limits, std::mem::take(&mut self.0)));
        }
    }

    let _at_the_end = Undo(with_current(change), undo);
    work()
}
