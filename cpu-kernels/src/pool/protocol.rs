//! How a caller hands a job to the workers, and learns that it is done.
//!
//! Each thread starts on its own contiguous share of the tasks, which tends to keep a part of an image in one core's
//! cache from layer to layer, and then steals from the others' shares.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use super::sync::{Backoff, UnsafeCell, thread};

/// The parts of [`Shared::state`]: the number of workers inside the job, whether more may enter, and its serial number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 20;
const SERIAL: u64 = OPEN << 1;

/// Takes the number of a task and that of the thread which runs it.
type TaskFn<'a> = dyn Fn(usize, usize) + Sync + 'a;

pub(crate) struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<thread::JoinHandle<()>>,
    /// Set by the one caller who has the workers.
    is_taken: AtomicBool,
}

struct Shared {
    state: Padded<AtomicU64>,
    /// The task and how many there are. Written only while the job is closed and empty; read only from inside it.
    job: UnsafeCell<Option<(&'static TaskFn<'static>, usize)>>,
    /// The next task in each thread's share.
    cursors: Vec<Padded<AtomicUsize>>,
    /// What a task has panicked with.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    stopping: AtomicBool,
}

// SAFETY: `state` orders every access to `job`, as that field describes.
unsafe impl Sync for Shared {}

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

impl ThreadPool {
    /// A pool of `threads` threads, the caller being one. Each worker calls `prepare`, and holds the result until it
    /// ends.
    pub(crate) fn new<T>(threads: usize, prepare: impl Fn() -> T + Clone + Send + 'static) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            state: Padded::default(),
            job: UnsafeCell::default(),
            cursors: (0..threads).map(|_| Padded::default()).collect(),
            panic: Mutex::new(None),
            stopping: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new(), is_taken: AtomicBool::new(false) };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let prepare = prepare.clone();
            let builder = thread::Builder::new().name(format!("ferrule-cpu-{thread}"));
            pool.workers.push(builder.spawn(move || {
                let _while_it_serves = prepare();
                shared.serve(thread);
            })?);
        }
        Ok(pool)
    }

    #[inline]
    pub(crate) fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs tasks `0..count` and returns when all are done. Tasks that run at once get different thread numbers.
    /// If another caller has the workers, this one does all its tasks itself. If it has to wait long for the workers,
    /// it calls `meanwhile` now and then. A task's panic goes on in the caller.
    pub(crate) fn run(&self, count: usize, task: &TaskFn<'_>, meanwhile: &dyn Fn()) {
        if count <= 1 || self.threads() == 1 || self.is_taken.swap(true, Acquire) {
            for index in 0..count {
                task(index, 0);
            }
            return;
        }
        let shared = &*self.shared;
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(thread * count / self.threads(), Relaxed);
        }
        // SAFETY: the last job is closed and empty. The borrow outlives its use, since nothing unwinds until
        // the job is closed and empty again.
        shared.job.with_mut(|job| unsafe {
            *job = Some((std::mem::transmute::<&TaskFn<'_>, &'static TaskFn<'static>>(task), count))
        });
        shared.state.0.fetch_add(SERIAL + OPEN, Release);
        for worker in self.workers.iter().take(count - 1) {
            worker.thread().unpark();
        }

        shared.work(task, count, 0);
        shared.state.0.fetch_sub(OPEN, Relaxed);
        let mut backoff = Backoff::default();
        while shared.state.0.load(Acquire) & INSIDE != 0 {
            if backoff.wait() {
                shared.catching(meanwhile);
            }
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.is_taken.store(false, Release);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let mut served = 0;
        let mut backoff = Backoff::default();
        while !self.stopping.load(Relaxed) {
            let mut state = self.state.0.load(Relaxed);
            if state / SERIAL == served {
                if backoff.wait() {
                    thread::park();
                }
                continue;
            }
            if state & OPEN != 0 {
                // Entering before checking again avoids a compare-and-swap loop in which many workers would compete.
                state = self.state.0.fetch_add(1, Acquire);
                if state & OPEN != 0 {
                    // SAFETY: this thread is inside the job, which is open.
                    let job = self.job.with(|job| unsafe { *job });
                    if let Some((task, count)) = job {
                        self.work(task, count, thread);
                    }
                }
                self.state.0.fetch_sub(1, Release);
            }
            served = state / SERIAL;
            backoff = Backoff::default();
        }
    }

    fn work(&self, task: &TaskFn<'_>, count: usize, thread: usize) {
        let threads = self.cursors.len();
        let all_shares = || {
            for owner in (thread..threads).chain(0..thread) {
                let cursor = &self.cursors[owner].0;
                let end = (owner + 1) * count / threads;
                while cursor.load(Relaxed) < end {
                    let index = cursor.fetch_add(1, Relaxed);
                    if index >= end {
                        break;
                    }
                    task(index, thread);
                }
            }
        };
        self.catching(all_shares);
    }

    fn catching(&self, work: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}
