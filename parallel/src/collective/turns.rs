//! Two threads of one rank that take turns, so that one computes while the messages of the other travel.
//!
//! A thread passes the turn when it has sent something and is about to receive. If all ranks of a group do so at the same places, the
//! messages of the two threads alternate in the same way on all of them, and need no tags.

use std::sync::Arc;

use ferrule_runtime::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// One thread's share of a rank.
#[derive(Clone)]
pub(super) struct Turn {
    shared: Arc<Shared>,
    side: usize,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The side whose turn it is.
    current: usize,
    /// Whether that side has sent anything in this turn.
    has_sent: bool,
    is_finished: [bool; 2],
    is_abandoned: bool,
}

/// Why a thread stops whose partner has failed. It is the cause of an [`Error::Device`].
#[derive(Debug, thiserror::Error)]
#[error("its other thread has failed")]
pub(crate) struct Abandoned;

impl Turn {
    /// The first has the turn.
    pub(super) fn pair() -> [Self; 2] {
        let shared = Arc::<Shared>::default();
        [0, 1].map(|side| Self { shared: shared.clone(), side })
    }

    /// Waits for its first turn, and then does `work` for its side. If that fails or panics, the other thread stops.
    pub(super) fn run<T>(&self, work: impl FnOnce(usize) -> Result<T>) -> Result<T> {
        let _guard = AbandonUnlessFinished(self);
        self.wait(&mut self.shared.state.lock())?;
        let value = work(self.side)?;
        let mut state = self.shared.state.lock();
        state.is_finished[self.side] = true;
        self.hand_over(&mut state);
        Ok(value)
    }

    pub(super) fn note_send(&self) {
        self.shared.state.lock().has_sent = true;
    }

    /// Lets the other thread have a turn, if this one has sent anything.
    pub(super) fn pass(&self) -> Result<()> {
        let mut state = self.shared.state.lock();
        if state.has_sent {
            self.hand_over(&mut state);
        }
        self.wait(&mut state)
    }

    fn hand_over(&self, state: &mut State) {
        let other = 1 - self.side;
        state.has_sent = false;
        if !state.is_finished[other] {
            state.current = other;
            self.shared.changed.notify_all();
        }
    }

    fn wait(&self, state: &mut MutexGuard<'_, State>) -> Result<()> {
        self.shared.changed.wait_while(state, |state| state.current != self.side && !state.is_abandoned);
        if state.is_abandoned { Err(Error::device("a rank", Abandoned)) } else { Ok(()) }
    }
}

struct AbandonUnlessFinished<'a>(&'a Turn);

impl Drop for AbandonUnlessFinished<'_> {
    fn drop(&mut self) {
        let Turn { shared, side } = self.0;
        let mut state = shared.state.lock();
        if !state.is_finished[*side] {
            state.is_abandoned = true;
            shared.changed.notify_all();
        }
    }
}
