//! From ferrule's errors to the exceptions of `ferrule.errors`.

use ferrule_api::{Error, ErrorKind};
use pyo3::exceptions::PyMemoryError;
use pyo3::{PyErr, import_exception};

import_exception!(ferrule.errors, BudgetError);
import_exception!(ferrule.errors, CancelledError);
import_exception!(ferrule.errors, DeadlineError);
import_exception!(ferrule.errors, DeviceError);
import_exception!(ferrule.errors, DeviceLostError);
import_exception!(ferrule.errors, InputError);
import_exception!(ferrule.errors, ModelError);
import_exception!(ferrule.errors, UnsupportedError);

/// An error where the caller's arguments may be at fault.
pub(crate) fn of_call(error: impl Into<Error>) -> PyErr {
    exception(&error.into(), InputError::new_err)
}

/// An error where only the model can be at fault.
pub(crate) fn of_model(error: impl Into<Error>) -> PyErr {
    exception(&error.into(), ModelError::new_err)
}

fn exception(error: &Error, invalid: fn(String) -> PyErr) -> PyErr {
    let class = match error.kind() {
        ErrorKind::File => ModelError::new_err,
        ErrorKind::Unsupported => UnsupportedError::new_err,
        ErrorKind::Device => DeviceError::new_err,
        ErrorKind::DeviceLost => DeviceLostError::new_err,
        ErrorKind::OverBudget => BudgetError::new_err,
        ErrorKind::DeadlinePassed => DeadlineError::new_err,
        ErrorKind::Cancelled => CancelledError::new_err,
        ErrorKind::OutOfMemory => PyMemoryError::new_err,
        _ => invalid,
    };
    class(error.to_string())
}
