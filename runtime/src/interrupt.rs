//! Stopping a call before it is done.

use std::fmt;
use std::sync::Arc;

use crate::{Error, Result};

/// Says whether calls are to stop. The default never does.
///
/// It is asked before each call and each pass of a loop, and on the CPU before each kernel, so it must be quick. Work
/// that a GPU has been given runs to its end, and so does work that overwrites a [`State`](crate::State).
#[derive(Clone, Default)]
pub struct Interrupt(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Interrupt {
    pub(crate) const NEVER: Self = Self(None);

    /// Stops a call for which `is_due` is true, on the thread that runs it.
    pub fn new(is_due: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_due)))
    }

    /// Fails with [`Error::Interrupted`] if the call is to stop.
    pub fn check(&self) -> Result<()> {
        if self.0.as_ref().is_some_and(|is_due| is_due()) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Interrupt").finish_non_exhaustive()
    }
}
