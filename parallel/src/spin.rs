//! Waiting for another rank without sleeping.

use std::time::{Duration, Instant};

/// Much longer than waking a thread takes. Otherwise a rank that has slept once answers so late that the other sleeps too, and
/// so on in turn.
const SPIN_TIME: Duration = Duration::from_millis(2);

/// The core is yielded now and then, in case there are more threads than cores.
const POLLS_PER_YIELD: usize = 512;

/// What `poll` gives, if it does so soon.
pub(crate) fn spin_for<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < SPIN_TIME {
        for _ in 0..POLLS_PER_YIELD {
            if let Some(value) = poll() {
                return Some(value);
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }
    None
}
