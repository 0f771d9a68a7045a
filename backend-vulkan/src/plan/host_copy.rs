//! Copies in host memory. One core copies at a fraction of the speed of the bus, so large ones use several threads.

use std::sync::LazyLock;

use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::error::Result;

/// The threads beyond which memory is no faster.
const MAX_THREADS: usize = 6;
/// The bytes for which it pays to wake a thread.
const MIN_BYTES_PER_THREAD: usize = 512 << 10;

/// Started by the first large copy. If that fails, callers copy alone.
static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let workers = std::thread::available_parallelism().ok()?.get().min(MAX_THREADS) - 1;
    if workers == 0 {
        return None;
    }
    ThreadPoolBuilder::new().num_threads(workers).thread_name(|i| format!("ferrule-copy-{i}")).build().ok()
});

pub(super) fn copy(from: &[u8], to: &mut [u8]) -> Result<()> {
    copy_pieces(from, to, MIN_BYTES_PER_THREAD / 4, |_| Ok(()))
}

/// Copies in pieces of `bytes`, and calls `done` with the number of each.
pub(super) fn copy_pieces(
    from: &[u8],
    to: &mut [u8],
    bytes: usize,
    done: impl Fn(usize) -> Result<()> + Sync,
) -> Result<()> {
    let pieces = Mutex::new(from.chunks(bytes).zip(to.chunks_mut(bytes)).enumerate());
    let next = || pieces.lock().next();
    let outcome = Mutex::new(Ok(()));
    let work = || {
        while let Some((number, (from, to))) = next() {
            to.copy_from_slice(from);
            if let Err(error) = done(number) {
                *outcome.lock() = Err(error);
            }
        }
    };
    let extra_threads = (from.len() / bytes.max(MIN_BYTES_PER_THREAD)).saturating_sub(1);
    if extra_threads > 0
        && let Some(pool) = POOL.as_ref()
    {
        pool.in_place_scope(|scope| {
            for _ in 0..extra_threads.min(pool.current_num_threads()) {
                scope.spawn(|_| work());
            }
            work();
        });
    } else {
        work();
    }
    outcome.into_inner()
}
