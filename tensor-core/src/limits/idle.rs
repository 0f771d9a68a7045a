//! Memory that is kept only for speed, and is given up before an allocation fails.

use std::sync::Weak;

use super::Budget;
use crate::sync::{Mutex, MutexGuard};

/// A cache of memory that nothing is using, such as plans that wait for another call.
pub trait Idle: Send + Sync {
    /// Frees it. Any allocation may call this, so nothing may allocate while it holds a lock that this takes.
    fn free(&self);
}

type Offers = Vec<(Option<Budget>, Weak<dyn Idle>)>;

fn offers() -> MutexGuard<'static, Offers> {
    static OFFERS: Mutex<Offers> = Mutex::new(Vec::new());
    OFFERS.lock()
}

/// Has `cache` freed whenever this thread's present budget, the host or a device runs out of memory.
pub fn offer_idle(cache: Weak<dyn Idle>) {
    let mut offers = offers();
    if offers.len() == offers.capacity() {
        offers.retain(|(_, cache)| cache.strong_count() > 0);
        let room = offers.len();
        offers.reserve(room);
    }
    offers.push((Budget::current(), cache));
}

/// Frees all idle memory of the process. Call it when an allocation has failed, and then try once more.
pub fn free_idle() {
    free(|_| true);
}

/// Frees the caches whose budget is `chosen`.
pub(super) fn free(chosen: impl Fn(Option<&Budget>) -> bool) {
    let caches: Vec<_> =
        offers().iter().filter(|(own, _)| chosen(own.as_ref())).filter_map(|(_, cache)| cache.upgrade()).collect();
    caches.iter().for_each(|cache| cache.free());
}
