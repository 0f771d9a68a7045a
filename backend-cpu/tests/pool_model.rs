//! The thread pool's own protocol under loom, which tries the orders and the stale reads that the memory model allows.
//!
//! It finds a data race on the job or on a task's results, a task that runs twice or never, and a worker that sleeps
//! for ever. `LOOM_MAX_PREEMPTIONS` deepens the search.

#![allow(unsafe_code, reason = "the protocol shares a job between threads")]

#[path = "../../cpu-kernels/src/pool/protocol.rs"]
mod protocol;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use loom::cell::UnsafeCell;
use protocol::ThreadPool;

/// What the protocol finds in place of `cpu-kernels/src/pool/sync.rs`.
mod sync {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic;

    pub(crate) use crate::loom_thread as thread;

    /// Every wait is a long one, so a worker parks as soon as it is idle.
    #[derive(Default)]
    pub(crate) struct Backoff {}

    impl Backoff {
        pub(crate) fn wait(&mut self) -> bool {
            loom::thread::yield_now();
            true
        }
    }
}

/// Loom's threads, with parking as the standard library has it. Loom's own forgets an unpark when the thread yields.
pub(crate) mod loom_thread {
    use std::cell::OnceCell;
    use std::sync::Arc;

    use loom::sync::Notify;

    loom::thread_local! {
        static TOKEN: OnceCell<Arc<Notify>> = OnceCell::new();
    }

    pub(crate) fn park() {
        TOKEN.with(|token| token.get().cloned()).expect("only workers park").wait();
    }

    pub(crate) struct Builder;

    impl Builder {
        pub(crate) fn new() -> Self {
            Self
        }

        pub(crate) fn name(self, _: String) -> Self {
            self
        }

        pub(crate) fn spawn(self, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
            let token = Arc::new(Notify::new());
            let own = token.clone();
            let thread = loom::thread::spawn(move || {
                TOKEN.with(|token| drop(token.set(own)));
                work();
            });
            Ok(JoinHandle(thread, token))
        }
    }

    pub(crate) struct JoinHandle<T>(loom::thread::JoinHandle<T>, Arc<Notify>);

    impl<T> JoinHandle<T> {
        pub(crate) fn thread(&self) -> &Self {
            self
        }

        pub(crate) fn unpark(&self) {
            self.1.notify();
        }

        pub(crate) fn join(self) -> std::thread::Result<T> {
            self.0.join()
        }
    }
}

/// A count without any synchronisation of its own.
#[derive(Default)]
struct Plain(UnsafeCell<usize>);

// SAFETY: loom fails the test on any access that the pool has not ordered, before it happens.
unsafe impl Sync for Plain {}

impl Plain {
    fn add(&self, amount: usize) -> usize {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|count| unsafe {
            *count += amount;
            *count
        })
    }
}

fn explore(preemptions: usize, scenario: fn()) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(preemptions);
    checker.check(scenario);
}

/// Runs a job whose tasks each write a result, and their thread's scratch memory.
fn job(pool: &ThreadPool, count: usize) {
    let plain = |len: usize| (0..len).map(|_| Plain::default()).collect::<Vec<_>>();
    let results = plain(count);
    let scratch = plain(pool.threads());
    let task = |task: usize, thread: usize| {
        results[task].add(1);
        scratch[thread].add(1);
    };
    pool.run(count, &task, &|| ());
    assert!(results.iter().all(|result| result.add(0) == 1));
    assert_eq!(scratch.iter().map(|own| own.add(0)).sum::<usize>(), count);
}

#[test]
fn one_job_follows_another() {
    explore(3, || {
        let pool = ThreadPool::new(2, || ()).unwrap();
        job(&pool, 3);
        job(&pool, 2);
    });
}

#[test]
fn two_workers_share_a_job() {
    explore(1, || job(&ThreadPool::new(3, || ()).unwrap(), 3));
}

#[test]
fn two_callers_compete_for_the_worker() {
    explore(2, || {
        let pool = Arc::new(ThreadPool::new(2, || ()).unwrap());
        let shared = pool.clone();
        let other = loom::thread::spawn(move || job(&shared, 2));
        job(&pool, 2);
        other.join().unwrap();
    });
}

#[test]
fn a_panic_reaches_its_own_caller_only() {
    explore(2, || {
        let pool = ThreadPool::new(2, || ()).unwrap();
        let failing = || {
            pool.run(
                2,
                &|task, _| {
                    if task == 1 {
                        resume_unwind(Box::new(7))
                    }
                },
                &|| (),
            )
        };
        assert_eq!(catch_unwind(AssertUnwindSafe(failing)).unwrap_err().downcast_ref(), Some(&7));
        job(&pool, 2);
    });
}
