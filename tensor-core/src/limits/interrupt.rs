//! Stopping work before it is done.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Stop, scoped, with_current};

/// A cancel handle, which may also have a deadline. It stops the work that it [watches](Self::watch) and no other, so
/// a server makes one for each request. Clones are the same handle, and one that is due stays so.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<InterruptState>);

#[derive(Default)]
struct InterruptState {
    is_cancelled: AtomicBool,
    deadline: Option<Instant>,
    is_due: Option<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl Interrupt {
    /// One that is due only once it is cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// One whose deadline is `timeout` from now.
    pub fn after(timeout: Duration) -> Self {
        Self(Arc::new(InterruptState { deadline: Instant::now().checked_add(timeout), ..InterruptState::default() }))
    }

    /// One that is cancelled as soon as `is_due` says so. The working threads ask it often, so it must be quick.
    pub fn when(is_due: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(InterruptState { is_due: Some(Box::new(is_due)), ..InterruptState::default() }))
    }

    /// Stops the watched work, from any thread. It does not wait for that.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }

    /// Does `work` on this thread. What it asks of ferrule fails once this interrupt, or one further out, is due.
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> T {
        scoped(|limits| limits.interrupts.push(self.clone()), |limits, ()| drop(limits.interrupts.pop()), work)
    }

    pub(super) fn check(&self) -> Result<(), Stop> {
        let InterruptState { is_cancelled, deadline, is_due } = &*self.0;
        if is_cancelled.load(Relaxed) || is_due.as_ref().is_some_and(|is_due| is_due()) {
            self.cancel();
            return Err(Stop::Cancelled);
        }
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) { Err(Stop::DeadlinePassed) } else { Ok(()) }
    }
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let InterruptState { is_cancelled, deadline, .. } = &*self.0;
        f.debug_struct("Interrupt").field("is_cancelled", is_cancelled).field("deadline", deadline).finish()
    }
}

/// Fails if an interrupt that watches this thread is due.
pub fn check() -> Result<(), Stop> {
    // Each is asked outside the borrow, since its function may itself do watched work.
    let mut watching = (0..).map_while(|depth| with_current(|limits| limits.interrupts.get(depth).cloned()));
    watching.try_for_each(|interrupt| interrupt.check())
}

/// Does `work` that must not be left half done, whatever is due.
pub fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    scoped(|limits| std::mem::take(&mut limits.interrupts), |limits, own| limits.interrupts = own, work)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::Limits;

    #[test]
    fn an_interrupt_stops_only_what_it_watches() {
        let passed = Interrupt::after(Duration::ZERO);
        let distant = Interrupt::after(Duration::MAX);
        assert_eq!(distant.watch(check), Ok(()));
        passed.watch(|| {
            assert_eq!(distant.watch(check), Err(Stop::DeadlinePassed));
            assert_eq!(uninterrupted(check), Ok(()));
            let limits = Limits::current();
            let elsewhere = std::thread::spawn(move || (check(), limits.apply(check)));
            assert_eq!(elsewhere.join().unwrap(), (Ok(()), Err(Stop::DeadlinePassed)));
        });
        assert_eq!(check(), Ok(()));
        distant.clone().cancel();
        assert_eq!(distant.watch(check), Err(Stop::Cancelled));
    }
}
