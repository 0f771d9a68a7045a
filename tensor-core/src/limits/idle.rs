//! Caches and buffer pools that are freed under memory pressure, before an allocation fails.

use std::sync::Weak;

use super::Budget;
use crate::sync::{Mutex, MutexGuard};

/// A cache of unused memory, such as a buffer pool or plans that wait for the next call.
pub trait Idle: Send + Sync {
    /// Frees the unused memory. Any allocation may call this, so never allocate while holding a lock that it takes.
    fn free(&self);
}

type Registry = Vec<(Option<Budget>, Weak<dyn Idle>)>;

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(Vec::new());
    REGISTRY.lock()
}

/// Registers `cache` to be freed whenever this thread's current budget, the host or a device runs out of memory.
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
    for cache in &caches {
        cache.free();
    }
}
