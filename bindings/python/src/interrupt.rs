//! What stops a run: its own timeout, `RunOptions.terminate`, and Ctrl-C, for which it polls Python's signal handlers.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::InputError;

/// Taking the GIL may mean waiting for another thread, so signals are polled rarely.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    /// While this thread is in a run, when it last polled for signals.
    static LAST_POLL: Cell<Option<Instant>> = const { Cell::new(None) };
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

/// What stops one call, for [`watched`].
pub(crate) fn of_call(
    cancel: Option<&Bound<'_, Interrupt>>,
    seconds: Option<f64>,
) -> PyResult<[Option<ferrule_api::Interrupt>; 2]> {
    let deadline = seconds.map(timeout).transpose()?.map(ferrule_api::Interrupt::after);
    Ok([deadline, cancel.map(|cancel| cancel.get().0.clone())])
}

/// Runs Python's signal handlers now and then, and says whether one has raised.
fn has_raised() -> bool {
    if LAST_POLL.get().is_none_or(|last| last.elapsed() < POLL_INTERVAL) {
        return false;
    }
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    LAST_POLL.set(Some(Instant::now()));
    let Some(error) = raised else { return false };
    RAISED.set(Some(error));
    true
}

/// Does `work` without the GIL, until a signal's handler raises. `to_exception` makes the exception for any other
/// error.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    to_exception: fn(ferrule_api::Error) -> PyErr,
    work: impl FnOnce() -> ferrule_api::Result<T> + Send,
) -> PyResult<T> {
    // A handler may start a run of its own.
    let outer = LAST_POLL.replace(Some(Instant::now()));
    let result = py.detach(|| ferrule_api::Interrupt::when(has_raised).watch(work));
    LAST_POLL.set(outer);
    match RAISED.take() {
        Some(raised) => Err(raised),
        None => result.map_err(to_exception),
    }
}

/// Does `work` under all of `interrupts`.
pub(crate) fn watched<T>(interrupts: &[Option<ferrule_api::Interrupt>], work: impl FnOnce() -> T) -> T {
    match interrupts {
        [] => work(),
        [None, others @ ..] => watched(others, work),
        [Some(first), others @ ..] => first.watch(|| watched(others, work)),
    }
}
