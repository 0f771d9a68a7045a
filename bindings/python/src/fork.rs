//! What the child of a `fork` may do with its parent's objects.

use std::process;
use std::sync::Arc;

use ferrule_api::Backend;
use ferrule_api::runtime::DeviceKind;
use pyo3::PyResult;

use crate::errors::DeviceError;

/// The process that made an object. A forked child has none of its threads, and only a single CPU device works without
/// them.
#[derive(Clone, Copy)]
pub(crate) struct Maker {
    process: u32,
    survives_a_fork: bool,
}

impl Maker {
    /// This process, for an object that uses `backends`.
    pub(crate) fn of(backends: &[Arc<dyn Backend>]) -> Self {
        let survives_a_fork = backends.iter().all(|backend| backend.device().kind == DeviceKind::Cpu);
        Self { process: process::id(), survives_a_fork }
    }

    /// Fails in a child that cannot use the object.
    pub(crate) fn check(self) -> PyResult<()> {
        if self.survives_a_fork || self.process == process::id() {
            return Ok(());
        }
        let advice = "what is on a GPU or on several devices does not survive a fork: start processes with \"spawn\"";
        Err(DeviceError::new_err(advice))
    }

    /// Keeps a child from freeing what `shared` refers to, which would wait for threads that the child lacks.
    pub(crate) fn leak_in_a_child(self, shared: &impl Clone) {
        if self.process != process::id() {
            std::mem::forget(shared.clone());
        }
    }
}
