//! The threads that share a kernel's tasks.
//!
//! Kernels follow each other within microseconds, less than it takes to wake a sleeping thread, so workers spin
//! for a moment before they park. Each thread starts on its own contiguous share of the tasks, which tends to keep
//! a part of a picture in one core's cache from layer to layer, and then helps the others.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::cores::{Cores, Pinned};
use crate::machine::FlushDenormals;

/// How long an idle worker stays awake.
const SPIN: Duration = Duration::from_millis(1);

/// The parts of [`Shared::state`]: the number of workers inside the job, whether more may enter, and its serial number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 20;
const SERIAL: u64 = OPEN << 1;

/// Takes the number of a task and that of the thread which runs it.
type Task<'a> = dyn Fn(usize, usize) + Sync + 'a;

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held by the one caller who has the workers.
    turn: Mutex<()>,
    cores: Option<Cores>,
}

struct Shared {
    state: Padded<AtomicU64>,
    /// The task and how many there are. Written only while the job is closed and empty; read only from inside it.
    job: UnsafeCell<Option<(&'static Task<'static>, usize)>>,
    /// The next task in each thread's share.
    cursors: Vec<Padded<AtomicUsize>>,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

// SAFETY: `state` orders every access to `job`, as that field describes.
unsafe impl Sync for Shared {}

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

impl Pool {
    /// A pool in which `threads` threads work, the caller being one, on `cores` if there are such.
    pub(crate) fn new(threads: usize, cores: Option<Cores>) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            state: Padded::default(),
            job: UnsafeCell::new(None),
            cursors: (0..threads).map(|_| Padded::default()).collect(),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new(), turn: Mutex::new(()), cores };
        for thread in 1..threads {
            let (shared, cores) = (pool.shared.clone(), pool.cores.clone());
            let builder = std::thread::Builder::new().name(format!("ferrule-cpu-{thread}"));
            pool.workers.push(builder.spawn(move || {
                let _pinned = cores.as_ref().map(Cores::pin);
                shared.serve(thread);
            })?);
        }
        Ok(pool)
    }

    /// Keeps the caller on the pool's cores.
    pub(crate) fn pin(&self) -> Option<Pinned> {
        self.cores.as_ref().map(Cores::pin)
    }

    pub(crate) fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs tasks `0..count` and returns when all are done. Tasks that run at once get different thread numbers.
    /// If another caller has the workers, this one does all its tasks itself.
    pub(crate) fn run(&self, count: usize, task: &Task<'_>) {
        let Some(_turn) = (count > 1 && self.threads() > 1).then(|| self.turn.try_lock()).flatten() else {
            return (0..count).for_each(|index| task(index, 0));
        };
        let shared = &*self.shared;
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(thread * count / self.threads(), Relaxed);
        }
        // SAFETY: the last job is closed and empty. The borrow outlives its use, since `work` does not unwind and
        // this function returns only when the job is closed and empty again.
        unsafe { *shared.job.get() = Some((std::mem::transmute::<&Task<'_>, &'static Task<'static>>(task), count)) };
        shared.state.0.fetch_add(SERIAL + OPEN, Release);
        self.workers.iter().take(count - 1).for_each(|worker| worker.thread().unpark());

        shared.work(task, count, 0);
        shared.state.0.fetch_sub(OPEN, Relaxed);
        let mut patience = Patience::default();
        while shared.state.0.load(Acquire) & INSIDE != 0 {
            patience.wait();
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let _flush = FlushDenormals::new();
        let (mut served, mut idle_since, mut patience) = (0, Instant::now(), Patience::default());
        while !self.stopping.load(Relaxed) {
            let mut state = self.state.0.load(Relaxed);
            if state / SERIAL == served {
                if patience.wait() && idle_since.elapsed() > SPIN {
                    std::thread::park();
                }
                continue;
            }
            if state & OPEN != 0 {
                // Entering first and looking then spares many workers from retrying against each other.
                state = self.state.0.fetch_add(1, Acquire);
                // SAFETY: this thread is inside the job, which is open.
                if let Some((task, count)) = (state & OPEN != 0).then(|| unsafe { *self.job.get() }).flatten() {
                    self.work(task, count, thread);
                }
                self.state.0.fetch_sub(1, Release);
            }
            (served, idle_since) = (state / SERIAL, Instant::now());
        }
    }

    fn work(&self, task: &Task<'_>, count: usize, thread: usize) {
        let threads = self.cursors.len();
        let all_shares = || {
            for owner in (thread..threads).chain(0..thread) {
                let (cursor, end) = (&self.cursors[owner].0, (owner + 1) * count / threads);
                let claim = || (cursor.load(Relaxed) < end).then(|| cursor.fetch_add(1, Relaxed));
                while let Some(index) = claim().filter(|&index| index < end) {
                    task(index, thread);
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(all_shares)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Spins, and now and then lets another thread have the core, in case there are more threads than cores.
#[derive(Default)]
struct Patience(u32);

impl Patience {
    /// Waits a moment, and says whether it yielded.
    fn wait(&mut self) -> bool {
        self.0 = (self.0 + 1) % 512;
        if self.0 == 0 {
            std::thread::yield_now()
        } else {
            std::hint::spin_loop()
        }
        self.0 == 0
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_whoever_calls() {
        let pool = Pool::new(3, None).unwrap();
        let caller = || {
            for count in (0..40).cycle().take(2000) {
                let (runs, busy): (Vec<AtomicUsize>, [AtomicBool; 3]) =
                    (Vec::from_iter((0..count).map(|_| 0.into())), Default::default());
                pool.run(count, &|task, thread| {
                    assert!(!busy[thread].swap(true, Relaxed));
                    runs[task].fetch_add(1, Relaxed);
                    busy[thread].store(false, Relaxed);
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| drop([scope.spawn(caller), scope.spawn(caller)]));
    }

    #[test]
    fn a_parked_worker_wakes() {
        let pool = Pool::new(2, None).unwrap();
        std::thread::sleep(20 * SPIN);
        let (meeting, met) = (std::sync::Barrier::new(2), AtomicUsize::new(0));
        pool.run(2, &|_, thread| {
            meeting.wait();
            met.fetch_add(1 << thread, Relaxed);
        });
        assert_eq!(met.into_inner(), 0b11);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(2, None).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert_ne!(task, 5)))).is_err());
        pool.run(8, &|_, _| ());
    }
}
