//! The thread pool: fork-join loops with work stealing.
//!
//! Kernels follow each other within microseconds, less than it takes to wake a sleeping thread, so workers spin
//! for a moment before they park.

mod protocol;
mod sync;

pub(crate) use self::protocol::ThreadPool;

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicBool, AtomicUsize};

    use super::ThreadPool;
    use super::sync::SPIN;

    #[test]
    fn each_task_runs_once_whoever_calls() {
        let pool = ThreadPool::new(3, || ()).unwrap();
        let caller = || {
            for count in (0..40).cycle().take(2000) {
                let runs: Vec<AtomicUsize> = (0..count).map(|_| 0.into()).collect();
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
