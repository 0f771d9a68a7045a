//! The random state of each call.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicU32, Ordering};

use ferrule_graph::{RandomState, Tensor};

use super::Session;
use super::arguments::PortKey;
use crate::Result;

/// The key of the input that holds it.
pub(super) const RANDOM_STATE: PortKey = (usize::MAX, 0);

/// The number of a session's calls that have drawn random numbers.
#[derive(Default)]
pub(super) struct RandomCallCounter(AtomicU32);

/// The random state of one call. It is made when a graph first asks for it, so that other models pay nothing.
pub(super) struct LazyRandomState<'s> {
    session: &'s Session,
    state: OnceCell<RandomState>,
}

impl<'s> LazyRandomState<'s> {
    pub(super) fn new(session: &'s Session) -> Self {
        Self { session, state: OnceCell::new() }
    }

    pub(super) fn state(&self) -> Result<Tensor> {
        if let Some(state) = self.state.get() {
            return Ok(state.to_tensor());
        }
        let Session { options, backends, random_calls, .. } = self.session;
        let seed = options.seed.map_or_else(|| backends[0].fresh_seed(), Ok)?;
        let call = random_calls.0.fetch_add(1, Ordering::Relaxed);
        Ok(self.state.get_or_init(|| RandomState { seed, call }).to_tensor())
    }
}
