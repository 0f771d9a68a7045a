//! Memory that is kept only for speed, and is given up before an allocation fails.

use std::sync::Weak;

use super::Budget;
use crate::sync::{Mutex, MutexGuard};

/// A cache of memory that nothing is using, such as plans that wait for another call.
pub trait Idle: Send + Sync {
    /// Frees it. Any allocation may call this, so nothing may allocate while it holds a lock that this takes.
    fn free(&self);
}

type Registry = Vec<(Option<Budget>, Weak<dyn Idle>)>;

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(Vec::new());
    REGISTRY.lock()
}

/// Has `cache` freed whenever this thread's present budget, the host or a device runs out of memory.
pub fn offer_idle(cache: Weak<dyn Idle>) {
    let mut registry = registry();
    if registry.len() == registry.capacity() {
        registry.retain(|(_, cache)| cache.strong_count() > 0);
        let live = registry.len();
        registry.reserve(live);
    }
    registry.push((Budget::current(), cache));
}

/// Frees all idle memory of the process. Call it when an allocation has failed, and then try once more.
pub fn free_idle() {
    free(|_| true);
}

/// Frees the caches whose budget is `chosen`.
pub(super) fn free(chosen: impl Fn(Option<&Budget>) -> bool) {
    let caches: Vec<_> =
        registry().iter().filter(|(own, _)| chosen(own.as_ref())).filter_map(|(_, cache)| cache.upgrade()).collect();
    caches.iter().for_each(|cache| cache.free());
}
