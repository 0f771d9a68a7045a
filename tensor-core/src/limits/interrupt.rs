//! Stopping work before it is done.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Stop, scoped, with_current};
use crate::system::Instant;

/// A cancellation token, with an optional deadline. It stops only the work that it [watches](Self::watch), so a server
/// makes one for each request. Clones share their state, and once an interrupt has fired it stays fired.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<InterruptState>);

#[derive(Default)]
struct InterruptState {
    is_cancelled: AtomicBool,
    deadline: Option<Instant>,
    is_due: Option<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl Interrupt {
    /// An interrupt that fires only when it is cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// An interrupt whose deadline is `timeout` from now.
    pub fn after(timeout: Duration) -> Self {
        Self(Arc::new(InterruptState { deadline: Instant::now().checked_add(timeout), ..InterruptState::default() }))
    }

    /// An interrupt that fires as soon as `is_due` returns true. Worker threads poll it often, so it must be quick.
    pub fn when(is_due: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(InterruptState { is_due: Some(Box::new(is_due)), ..InterruptState::default() }))
    }

    /// Stops the watched work. It can be called from any thread, and does not wait for the work to end.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }

    /// Runs `work` on this thread. Its calls into ferrule fail once this interrupt, or an enclosing one, has fired.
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

/// Fails if an interrupt that watches this thread has fired.
pub fn check() -> Result<(), Stop> {
    // Poll each outside the borrow, since its callback may itself run watched work.
    let mut depth = 0;
    while let Some(interrupt) = with_current(|limits| limits.interrupts.get(depth).cloned()) {
        interrupt.check()?;
        depth += 1;
    }
    Ok(())
}

/// Runs `work` with interrupts masked, for work that must not be left half done.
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
