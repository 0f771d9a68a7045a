//! Counting memory against a limit.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Stop, free_idle, idle, scoped, with_current};
use crate::Error;

/// The most memory that some work may hold at once, on the host and on devices together. Clones share the count.
///
/// Memory counts from before it is allocated until it is freed, so an output counts for as long as its caller keeps it.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Account>);

#[derive(Debug)]
struct Account {
    bytes: usize,
    used: AtomicUsize,
}

impl Budget {
    /// A budget of `bytes`, of which none are used.
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Account { bytes, used: AtomicUsize::new(0) }))
    }

    /// The budget that [covers](Self::cover) this thread's work, if any.
    pub fn current() -> Option<Self> {
        with_current(|limits| limits.budget.clone())
    }

    /// The bytes that count against it at this moment.
    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// Runs `work` on this thread, and counts its allocations against this budget instead of any outer one.
    pub fn cover<T>(&self, work: impl FnOnce() -> T) -> T {
        scoped(|limits| limits.budget.replace(self.clone()), |limits, outer| limits.budget = outer, work)
    }

    fn take(&self, bytes: usize) -> Result<(), Stop> {
        let budget = self.0.bytes;
        let add_if_fits = |used: usize| used.checked_add(bytes).filter(|&total| total <= budget);
        match self.0.used.try_update(Relaxed, Relaxed, add_if_fits) {
            Ok(_) => Ok(()),
            Err(used) => Err(Stop::OverBudget { bytes, used, budget }),
        }
    }
}

/// A budget is equal only to its clones.
impl PartialEq for Budget {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Budget {}

impl Hash for Budget {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// Bytes that count against a budget until this and its clones are dropped. Keep it beside the memory.
#[derive(Clone, Debug, Default)]
pub struct Charge {
    _reservation: Option<Arc<Reservation>>,
}

#[derive(Debug)]
struct Reservation {
    budget: Budget,
    bytes: usize,
}

impl Charge {
    /// Counts `bytes` against this thread's budget, if it has one. [Idle](super::Idle) memory is freed to make room.
    pub fn new(bytes: usize) -> Result<Self, Stop> {
        let Some(budget) = Budget::current() else { return Ok(Self::default()) };
        if let Err(over_budget) = budget.take(bytes) {
            if bytes > budget.0.bytes {
                return Err(over_budget);
            }
            idle::free(|owner| owner == Some(&budget));
            budget.take(bytes)?;
        }
        Ok(Self { _reservation: Some(Arc::new(Reservation { budget, bytes })) })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// Charges `bytes` to this thread's budget and calls `attempt` to allocate them. If that fails, frees idle memory and
/// tries once more.
pub fn allocate<T>(bytes: usize, mut attempt: impl FnMut() -> Option<T>) -> crate::Result<(T, Charge)> {
    let charge = Charge::new(bytes)?;
    let memory = attempt().or_else(|| {
        free_idle();
        attempt()
    });
    Ok((memory.ok_or(Error::OutOfMemory { bytes })?, charge))
}

/// An empty vector with capacity for `len` items, [allocated](allocate) within the budget.
pub fn reserve<T>(len: usize) -> crate::Result<(Vec<T>, Charge)> {
    let mut items = Vec::new();
    let ((), charge) = allocate(len.saturating_mul(size_of::<T>()), || items.try_reserve_exact(len).ok())?;
    Ok((items, charge))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Layout, Tensor};

    #[test]
    fn a_tensor_counts_until_its_last_view_is_dropped() {
        let budget = Budget::new(1000);
        let zeros = |len: usize| budget.cover(|| Tensor::zeros(DType::U8, [len]));
        let view = zeros(600).unwrap().reshape([2, 300]).unwrap().select(&Layout::dense(&[5])).unwrap();
        let over_budget = Stop::OverBudget { bytes: 500, used: 600, budget: 1000 };
        assert!(matches!(zeros(500), Err(Error::Stopped(stop)) if stop == over_budget));
        assert!(Tensor::zeros(DType::U8, [5000]).is_ok());
        drop(view);
        assert_eq!(budget.used(), 0);
        assert!(zeros(1000).is_ok());
    }

    #[test]
    fn a_panic_ends_the_cover() {
        assert!(std::panic::catch_unwind(|| Budget::new(0).cover(|| panic!("on purpose"))).is_err());
        assert_eq!(Budget::current(), None);
    }
}
