//! Arenas: scratch buffers that are reused from call to call, since fresh pages cost a fault each.

use std::sync::{Arc, Weak};

use ferrule_tensor_core::Result;
use ferrule_tensor_core::limits::{self, Budget, Idle};
use ferrule_tensor_core::sync::Mutex;

use crate::memory::{IS_ISOLATED, PageBuffer};

/// The arenas that no call is using. They are freed when memory runs short.
#[derive(Default)]
pub struct ArenaPool(Mutex<Vec<PageBuffer>>);

impl ArenaPool {
    /// An arena of at least `bytes`, with arbitrary contents.
    pub fn take(&self, bytes: usize) -> Result<PageBuffer> {
        let idle = self.0.lock().pop();
        // One that is too small is freed before the next is allocated.
        match idle.filter(|arena| arena.bytes() >= bytes && !IS_ISOLATED) {
            Some(arena) => Ok(arena),
            None => with_slack(bytes, PageBuffer::new),
        }
    }

    /// Keeps an arena for a later call.
    pub fn put(&self, arena: PageBuffer) {
        self.0.lock().push(arena);
    }
}

impl Idle for ArenaPool {
    fn free(&self) {
        self.0.lock().clear();
    }
}

/// Allocates a little more than `bytes` if it can. That costs nothing until it is touched, and lets a value that grows
/// from call to call keep its memory.
pub fn with_slack<T, E>(bytes: usize, allocate: impl Fn(usize) -> Result<T, E>) -> Result<T, E> {
    allocate(bytes.saturating_add(if IS_ISOLATED { 0 } else { bytes / 8 })).or_else(|_| allocate(bytes))
}

/// The arena pools of an engine, one for each budget. A pool is freed with its last user.
#[derive(Clone, Default)]
pub(crate) struct ArenasByBudget(Arc<Mutex<Vec<BudgetArenas>>>);

struct BudgetArenas {
    budget: Option<Budget>,
    pool: Weak<ArenaPool>,
}

impl ArenasByBudget {
    /// The pool for this thread's budget.
    pub(crate) fn current(&self) -> Arc<ArenaPool> {
        let mut known = self.0.lock();
        let budget = Budget::current();
        known.retain(|entry| entry.pool.strong_count() > 0);
        if let Some(pool) = known.iter().filter(|entry| entry.budget == budget).find_map(|entry| entry.pool.upgrade()) {
            return pool;
        }
        let pool = Arc::<ArenaPool>::default();
        limits::offer_idle(Arc::downgrade(&pool) as _);
        known.push(BudgetArenas { budget, pool: Arc::downgrade(&pool) });
        pool
    }
}
