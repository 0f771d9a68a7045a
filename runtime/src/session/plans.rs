//! The plans of one executable that wait for their next call.

use ferrule_graph::Bindings;
use ferrule_graph::tensor_core::limits::Idle;
use ferrule_graph::tensor_core::sync::Mutex;

use super::lru::Lru;
use crate::Plan;
use crate::tune::Choices;

/// The most plans that wait.
const MAX_IDLE_PLANS: usize = 16;

/// A plan, and what it was bound with.
pub(super) struct BoundPlan {
    pub(super) plan: Box<dyn Plan>,
    pub(super) sizes: Bindings,
    pub(super) choices: Choices,
    /// Whether its sizes have come more than once. A decoder's never do, so its one plan moves on to each new length.
    pub(super) recurs: bool,
}

pub(super) struct IdlePlans {
    plans: Mutex<Lru<BoundPlan>>,
    /// The latest sizes whose plans have moved on.
    given_up: Mutex<Lru<Bindings>>,
}

impl IdlePlans {
    pub(super) fn new() -> Self {
        Self { plans: Mutex::new(Lru::new(MAX_IDLE_PLANS)), given_up: Mutex::new(Lru::new(MAX_IDLE_PLANS)) }
    }

    /// The plan for these very sizes.
    pub(super) fn take(&self, sizes: &Bindings) -> Option<BoundPlan> {
        let plan = self.plans.lock().take(|idle| idle.sizes == *sizes)?;
        Some(BoundPlan { recurs: true, ..plan })
    }

    /// Whether these sizes have had a plan that has moved on since.
    pub(super) fn has_given_up(&self, sizes: &Bindings) -> bool {
        self.given_up.lock().take(|own| own == sizes).is_some()
    }

    /// A plan whose own sizes have come only once, and that can be rebound to these.
    pub(super) fn take_rebindable(&self, sizes: &Bindings, choices: &Choices) -> Option<Box<dyn Plan>> {
        let suits = |idle: &BoundPlan| !idle.recurs && idle.choices == *choices && idle.plan.can_rebind(sizes);
        let idle = self.plans.lock().take(suits)?;
        self.given_up.lock().insert(idle.sizes);
        Some(idle.plan)
    }

    pub(super) fn insert(&self, plan: BoundPlan) {
        let _outside_the_lock = self.plans.lock().insert(plan);
    }
}

impl Idle for IdlePlans {
    fn free(&self) {
        let _outside_the_lock = self.plans.lock().remove(|_| true);
    }
}
