//! Ctrl-C during a run, while Python's own handlers have no turn.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ferrule_api::runtime::Interrupt;
use pyo3::prelude::*;

use crate::errors;

/// Taking the GIL may mean waiting for another thread, so it is done seldom.
const INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    /// While this thread is in a run, when it last looked for signals.
    static LOOKED: Cell<Option<Instant>> = const { Cell::new(None) };
    /// What a signal's handler raised.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs Python's signal handlers now and then, and says whether one has raised.
fn has_raised() -> bool {
    if LOOKED.get().is_none_or(|looked| looked.elapsed() < INTERVAL) {
        return false;
    }
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    LOOKED.set(Some(Instant::now()));
    raised.map(|error| RAISED.set(Some(error))).is_some()
}

/// Does `work` without the GIL. It stops for a signal.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> ferrule_api::Result<T> + Send,
) -> PyResult<T> {
    // A handler may start a run of its own.
    let outer = LOOKED.replace(Some(Instant::now()));
    let result = py.detach(|| Interrupt::when(has_raised).watch(work));
    LOOKED.set(outer);
    RAISED.take().map_or_else(|| result.map_err(errors::of_call), Err)
}
