//! What stops a run: its own timeout, `RunOptions.terminate`, and Ctrl-C while Python's handlers have no turn.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::InputError;

/// Taking the GIL may mean waiting for another thread, so it is done seldom.
const INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    /// While this thread is in a run, when it last looked for signals.
    static LOOKED: Cell<Option<Instant>> = const { Cell::new(None) };
    /// What a signal's handler raised.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// A cancel handle.
#[pyclass(frozen, module = "ferrule._native")]
pub(crate) struct Interrupt(pub(crate) ferrule_api::Interrupt);

#[pymethods]
impl Interrupt {
    #[new]
    fn new() -> Self {
        Self(ferrule_api::Interrupt::new())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

pub(crate) fn timeout(seconds: f64) -> PyResult<Duration> {
    if seconds > 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(InputError::new_err(format!("timeout must be a positive number of seconds, not {seconds}")))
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

/// Does `work` without the GIL, until a signal's handler raises. `blame` makes the exception for any other error.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    blame: fn(ferrule_api::Error) -> PyErr,
    work: impl FnOnce() -> ferrule_api::Result<T> + Send,
) -> PyResult<T> {
    // A handler may start a run of its own.
    let outer = LOOKED.replace(Some(Instant::now()));
    let result = py.detach(|| ferrule_api::Interrupt::when(has_raised).watch(work));
    LOOKED.set(outer);
    RAISED.take().map_or_else(|| result.map_err(blame), Err)
}

/// Does `work` under all of `interrupts`.
pub(crate) fn watched<T>(interrupts: &[Option<ferrule_api::Interrupt>], work: impl FnOnce() -> T) -> T {
    match interrupts {
        [] => work(),
        [None, others @ ..] => watched(others, work),
        [Some(first), others @ ..] => first.watch(|| watched(others, work)),
    }
}
