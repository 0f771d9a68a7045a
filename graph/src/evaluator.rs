//! Who computes the values of an example that a graph's form depends on.
//!
//! A size or an axis may be the result of a whole network. By default the interpreter computes it. A session sets an
//! evaluator that uses its devices instead. Like a budget, that is set on the thread, so that it reaches every builder
//! which a [`Source`](crate::Source) makes.

use std::cell::RefCell;
use std::rc::Rc;

use crate::{Bindings, Graph, Result, Tensor, interpret_bound};

/// Runs graphs faster than the interpreter.
pub trait Evaluator {
    /// Does what [`interpret_bound`] does.
    fn evaluate(&self, graph: &Graph, inputs: &[Tensor], sizes: &Bindings) -> Result<Vec<Tensor>>;
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<dyn Evaluator>>> = const { RefCell::new(None) };
}

/// Runs `work`, in which `evaluator` computes all that is large or costly of each example.
pub fn with_evaluator<T>(evaluator: Rc<dyn Evaluator>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Rc<dyn Evaluator>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.replace(self.0.take());
        }
    }

    let _at_the_end = Restore(CURRENT.replace(Some(evaluator)));
    work()
}

/// Runs `graph` with this thread's evaluator, or else with the interpreter.
pub(crate) fn evaluate_quickly(graph: &Graph, inputs: &[Tensor], sizes: &Bindings) -> Result<Vec<Tensor>> {
    match CURRENT.with_borrow(Clone::clone) {
        Some(evaluator) => evaluator.evaluate(graph, inputs, sizes),
        None => interpret_bound(graph, inputs, sizes),
    }
}
