//! Where a rank's letters wait, whatever brought them.
//!
//! Letters belong to a *round*, such as one call of a model. What a failed round leaves behind is dropped in the next.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::tensor_core::limits;
use ferrule_runtime::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// How long a receiver stays awake. Waking it takes longer than many layers do.
const SPIN: Duration = Duration::from_micros(300);

/// How often a sleeping receiver looks at its interrupts, since a rank that hangs sends nothing.
const PATIENCE: Duration = Duration::from_millis(10);

pub(super) enum Letter {
    /// A tensor, or why its receiver could not take it.
    Tensor(u64, Result<Tensor>),
    /// The sender cannot finish this round, for a reason.
    Failed(u64, String),
    /// The sender is gone for good.
    Left,
}

pub(super) struct Mailbox {
    senders: Mutex<Vec<Sender>>,
    arrival: Condvar,
}

#[derive(Default)]
struct Sender {
    tensors: VecDeque<(u64, Result<Tensor>)>,
    failures: VecDeque<(u64, String)>,
    has_left: bool,
}

impl Mailbox {
    pub(super) fn new(ranks: usize) -> Self {
        Self { senders: Mutex::new((0..ranks).map(|_| Sender::default()).collect()), arrival: Condvar::new() }
    }

    pub(super) fn deliver(&self, from: usize, letter: Letter) {
        let sender = &mut self.senders.lock()[from];
        match letter {
            Letter::Tensor(round, tensor) => sender.tensors.push_back((round, tensor)),
            Letter::Failed(round, reason) => sender.failures.push_back((round, reason)),
            Letter::Left => sender.has_left = true,
        }
        self.arrival.notify_all();
    }

    /// Waits for the next tensor, until it is certain that none will come. `names` are those of the ranks.
    pub(super) fn take(&self, from: usize, round: u64, names: &[String]) -> Result<Tensor> {
        let mut senders = self.senders.lock();
        let started = Instant::now();
        loop {
            if let Some(outcome) = outcome(&mut senders, from, round, names) {
                return outcome;
            } else if started.elapsed() < SPIN {
                MutexGuard::unlocked(&mut senders, std::thread::yield_now);
            } else if self.arrival.wait_for(&mut senders, PATIENCE).timed_out() {
                MutexGuard::unlocked(&mut senders, limits::check)?;
            }
        }
    }
}

fn outcome(senders: &mut [Sender], from: usize, round: u64, names: &[String]) -> Option<Result<Tensor>> {
    for (rank, sender) in senders.iter_mut().enumerate() {
        sender.failures.retain(|(own, _)| *own >= round);
        if let Some((_, reason)) = sender.failures.front().filter(|(own, _)| *own == round) {
            return Some(Err(Error::device(&names[rank], reason.clone())));
        }
    }
    let Sender { tensors, failures, has_left } = &mut senders[from];
    while tensors.pop_front_if(|(own, _)| *own < round).is_some() {}
    if let Some((_, tensor)) = tensors.pop_front_if(|(own, _)| *own == round) {
        return Some(tensor);
    }
    let is_over = *has_left || !tensors.is_empty() || !failures.is_empty();
    is_over.then(|| Err(Error::device(&names[from], "it has ended without sending what was expected")))
}
