//! Optimisers that users write.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use ferrule_runtime::graph::{Array, Result, Var};

type Rule = dyn for<'g> Fn(&Update<'_, 'g>) -> Array<'g> + Send + Sync;

/// An update rule of your own. See [`Recipe::custom`](crate::Recipe::custom).
#[derive(Clone)]
pub struct CustomOptimizer(pub(crate) Arc<Rule>);

impl PartialEq for CustomOptimizer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for CustomOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CustomOptimizer")
    }
}

/// What a rule knows of one parameter. The scalars have the parameter's type.
#[non_exhaustive]
pub struct Update<'a, 'g> {
    /// The parameter's name.
    pub name: &'a str,
    /// Its present value.
    pub parameter: Array<'g>,
    /// Its gradient, accumulated and clipped as the recipe says.
    pub gradient: Array<'g>,
    /// The learning rate of this update, after the parameter's group and the schedule.
    pub rate: Array<'g>,
    /// The number of this update, from 1.
    pub number: Array<'g>,
    /// The parameter's weight decay, which is the rule's to apply.
    pub weight_decay: f64,
    /// Adds a state tensor of this kind, and gives its present value.
    pub(crate) declare: &'a dyn Fn(&str) -> Result<Var<'g>>,
    pub(crate) states: RefCell<Vec<StateUpdate<'g>>>,
}

pub(crate) struct StateUpdate<'g> {
    pub(crate) kind: String,
    pub(crate) old: Array<'g>,
    pub(crate) new: Array<'g>,
}

impl<'g> Update<'_, 'g> {
    /// Keeps a tensor of the parameter's shape from update to update, and returns its next value, which `advance` makes
    /// of the present one. It starts at zero, and a checkpoint holds it as `ferrule.KIND.NAME`.
    pub fn state(&self, kind: &str, advance: impl FnOnce(Array<'g>) -> Array<'g>) -> Array<'g> {
        let old = self.parameter.builder().array((self.declare)(kind));
        let new = advance(old);
        self.states.borrow_mut().push(StateUpdate { kind: kind.into(), old, new });
        new
    }
}
