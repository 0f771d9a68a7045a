//! The synchronisation primitives of the pool's protocol. `tests/pool_model.rs` replaces this module with loom's.

pub(super) use std::sync::atomic;
pub(super) use std::thread;
use std::time::{Duration, Instant};

/// How long an idle worker stays awake.
pub(super) const SPIN: Duration = Duration::from_millis(1);

/// Spins, and now and then yields the core, in case there are more threads than cores.
#[derive(Default)]
pub(super) struct Backoff {
    spins: u32,
    first_yield: Option<Instant>,
}

impl Backoff {
    /// Waits a moment, and says whether the wait has become a long one.
    pub(super) fn wait(&mut self) -> bool {
        self.spins = (self.spins + 1) % 512;
        if self.spins != 0 {
            std::hint::spin_loop();
            return false;
        }
        let since = *self.first_yield.get_or_insert_with(Instant::now);
        thread::yield_now();
        since.elapsed() > SPIN
    }
}

/// The standard cell behind loom's interface, through which the model checker sees each access.
#[derive(Default)]
pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(super) fn with<U>(&self, read: impl FnOnce(*const T) -> U) -> U {
        read(self.0.get())
    }

    pub(super) fn with_mut<U>(&self, write: impl FnOnce(*mut T) -> U) -> U {
        write(self.0.get())
    }
}
