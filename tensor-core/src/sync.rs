//! Fork-safe locks.
//!
//! A forked child has only the thread that forked, so a lock that another thread held at that moment would stay locked
//! for ever. A fork therefore waits until no thread holds a [`Mutex`], and blocks new lockers until it is done. Hold a
//! mutex only briefly, and use a [`WorkLock`] for long work.

#![allow(unsafe_code, reason = "the handlers of a fork are registered with the C library")]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::thread;
use std::time::Duration;

use crate::limits::{self, Stop};
use crate::system::process_id;

/// How often a thread that waits for a [`WorkLock`] tries again.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The threads that hold a mutex or wait for one.
static LOCKING_THREADS: AtomicUsize = AtomicUsize::new(0);
/// The forks that are under way.
static FORKS: AtomicUsize = AtomicUsize::new(0);
static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The mutexes that this thread holds.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Like the standard mutex. A panic does not poison it.
#[derive(Debug, Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

/// The value of a locked [`Mutex`].
pub struct MutexGuard<'a, T> {
    /// Declared first, so that it is dropped first.
    guard: std::sync::MutexGuard<'a, T>,
    _no_fork: NoFork,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    /// Waits for the lock.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let no_fork = NoFork::new();
        MutexGuard { guard: self.0.lock().unwrap_or_else(PoisonError::into_inner), _no_fork: no_fork }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// An interruptible lock for long work, such as compiling. A fork does not wait for it, and the child finds it
/// unlocked.
#[derive(Debug, Default)]
pub struct WorkLock {
    /// The id of the process that holds the lock, or 0.
    process: AtomicU32,
}

/// Holds a [`WorkLock`] until it is dropped.
pub struct WorkGuard<'a>(&'a WorkLock);

impl WorkLock {
    /// Waits for the lock, or fails when the thread is interrupted.
    pub fn lock(&self) -> Result<WorkGuard<'_>, Stop> {
        while self.process.swap(process_id(), SeqCst) == process_id() {
            limits::check()?;
            thread::sleep(POLL_INTERVAL);
        }
        Ok(WorkGuard(self))
    }
}

impl Drop for WorkGuard<'_> {
    fn drop(&mut self) {
        self.0.process.store(0, SeqCst);
    }
}

/// Makes any `fork` wait until it is dropped. It cannot be sent to another thread.
pub struct NoFork(PhantomData<*const ()>);

impl NoFork {
    /// Waits for any fork that is under way.
    #[allow(clippy::new_without_default, reason = "making one is an action, as locking is")]
    pub fn new() -> Self {
        if !HAS_HANDLERS.load(SeqCst) && !HAS_HANDLERS.swap(true, SeqCst) {
            register_handlers();
        }
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            LOCKING_THREADS.fetch_add(1, SeqCst);
            while FORKS.load(SeqCst) > 0 {
                LOCKING_THREADS.fetch_sub(1, SeqCst);
                thread::yield_now();
                LOCKING_THREADS.fetch_add(1, SeqCst);
            }
        }
        Self(PhantomData)
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            LOCKING_THREADS.fetch_sub(1, SeqCst);
        }
    }
}

#[cfg(unix)]
fn register_handlers() {
    fn own_share() -> usize {
        usize::from(DEPTH.get() > 0)
    }

    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        while LOCKING_THREADS.load(SeqCst) > own_share() {
            thread::yield_now();
        }
    }

    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }

    extern "C" fn in_child() {
        LOCKING_THREADS.store(own_share(), SeqCst);
        FORKS.store(0, SeqCst);
    }

    // SAFETY: the handlers touch only atomics and a plain thread-local counter.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

#[cfg(not(unix))]
fn register_handlers() {}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_work_lock_is_waited_for_unless_another_process_took_it() {
        let lock = WorkLock::default();
        let guard = lock.lock().unwrap();
        assert!(limits::Interrupt::after(10 * POLL_INTERVAL).watch(|| lock.lock().is_err()));
        std::mem::forget(guard);
        lock.process.store(process_id() + 1, SeqCst);
        assert!(lock.lock().is_ok());
    }

    #[test]
    fn a_child_can_lock_what_another_thread_keeps_locking() {
        let mutex = Mutex::new(0u64);
        let is_done = AtomicBool::new(false);
        drop(mutex.lock());
        let statuses = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let _held = mutex.lock();
                    thread::sleep(std::time::Duration::from_micros(200));
                }
            });
            // SAFETY: the child only locks a mutex and exits, and an alarm ends it if that hangs.
            let fork_and_lock = |_| unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(2);
                    drop(mutex.lock());
                    libc::_exit(0);
                }
                let mut status = -1;
                libc::waitpid(child, &mut status, 0);
                status
            };
            let statuses: Vec<_> = (0..10).map(fork_and_lock).collect();
            is_done.store(true, SeqCst);
            statuses
        });
        assert_eq!(statuses, [0; 10]);
    }
}
