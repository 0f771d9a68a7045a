//! The threads that share a kernel's tasks.
//!
//! Kernels follow each other within microseconds, less than it takes to wake a sleeping thread, so workers spin
//! for a moment before they park. The [`protocol`] takes its primitives from here, so that `tests/pool_model.rs` can
//! give the same file those of a model checker.

mod protocol;

use std::sync::atomic;
use std::thread;
use std::time::{Duration, Instant};

pub(crate) use self::protocol::ThreadPool;

/// How long an idle worker stays awake.
const SPIN: Duration = Duration::from_millis(1);

/// Spins, and now and then lets another thread have the core, in case there are more threads than cores.
#[derive(Default)]
struct Backoff {
    spins: u32,
    first_yield: Option<Instant>,
}

impl Backoff {
    /// Waits a moment, and says whether the wait has become a long one.
    fn wait(&mut self) -> bool {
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

/// The standard cell, in the form in which the model checker can see each access.
#[derive(Default)]
struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    fn with<U>(&self, read: impl FnOnce(*const T) -> U) -> U {
        read(self.0.get())
    }

    fn with_mut<U>(&self, write: impl FnOnce(*mut T) -> U) -> U {
        write(self.0.get())
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicBool, AtomicUsize};

    use super::*;

    #[test]
    fn each_task_runs_once_whoever_calls() {
        let pool = ThreadPool::new(3, || ()).unwrap();
        let caller = || {
            for count in (0..40).cycle().take(2000) {
                let runs: Vec<AtomicUsize> = (0..count).map(|_| 0.into()).collect::<Vec<_>>();
                let busy: [AtomicBool; 3] = Default::default();
                pool.run(
                    count,
                    &|task, thread| {
                        assert!(!busy[thread].swap(true, Relaxed));
                        runs[task].fetch_add(1, Relaxed);
                        busy[thread].store(false, Relaxed);
                    },
                    &|| (),
                );
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| drop([scope.spawn(caller), scope.spawn(caller)]));
    }

    #[test]
    fn a_parked_worker_wakes() {
        let pool = ThreadPool::new(2, || ()).unwrap();
        std::thread::sleep(20 * SPIN);
        let meeting = std::sync::Barrier::new(2);
        let met = AtomicUsize::new(0);
        pool.run(
            2,
            &|_, thread| {
                meeting.wait();
                met.fetch_add(1 << thread, Relaxed);
            },
            &|| (),
        );
        assert_eq!(met.into_inner(), 0b11);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = ThreadPool::new(2, || ()).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert_ne!(task, 5), &|| ()))).is_err());
        pool.run(8, &|_, _| (), &|| ());
    }
}
