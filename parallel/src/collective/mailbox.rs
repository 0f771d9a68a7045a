//! A rank's queues of incoming messages, for any transport.
//!
//! Each message belongs to a *round*, such as one call of a model. Messages that a failed round leaves behind are
//! dropped in the next.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrule_runtime::tensor_core::limits;
use ferrule_runtime::{Data, Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::spin::spin_for;

/// How often a sleeping receiver checks its interrupts, since a rank that hangs sends nothing.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) enum Message {
    /// A tensor, or the reason why the receiver could not store it.
    Tensor { round: u64, tensor: Result<Data> },
    /// The sender cannot finish this round.
    Failed { round: u64, reason: String },
    /// The sender will send nothing more.
    Closed,
    /// Nothing has come from the sender for so long, not even a sign of life.
    #[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "threads are never silent"))]
    Silent(Duration),
}

/// Why a rank cannot go on through the fault of another. It is the cause of an [`Error::Device`] that names the other.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PeerError {
    #[error("{reason}")]
    Failed { reason: String },
    #[error("it has ended without sending what was expected")]
    Ended,
    #[error("it has not been heard for {0:?}: it has stopped, or the link to it has")]
    Silent(Duration),
    #[error("its model, inputs or flags differ from those of rank 0, if only in a weight")]
    Mismatch,
}

pub(super) struct Mailbox {
    /// One for each sender.
    queues: Mutex<Vec<PeerQueue>>,
    arrival: Condvar,
    /// How many messages have come. A receiver spins on this, so that it does not hold up the sender.
    deliveries: AtomicU64,
}

/// What one rank has sent, each with its round.
#[derive(Default)]
struct PeerQueue {
    tensors: VecDeque<(u64, Result<Data>)>,
    failures: VecDeque<(u64, String)>,
    is_closed: bool,
    silence: Option<Duration>,
}

impl Mailbox {
    pub(super) fn new(ranks: usize) -> Self {
        let queues = Mutex::new((0..ranks).map(|_| PeerQueue::default()).collect());
        Self { queues, arrival: Condvar::new(), deliveries: AtomicU64::new(0) }
    }

    pub(super) fn deliver(&self, from: usize, message: Message) {
        let mut queues = self.queues.lock();
        let queue = &mut queues[from];
        match message {
            Message::Tensor { round, tensor } => queue.tensors.push_back((round, tensor)),
            Message::Failed { round, reason } => queue.failures.push_back((round, reason)),
            Message::Closed => queue.is_closed = true,
            Message::Silent(time) => queue.silence = Some(time),
        }
        drop(queues);
        self.deliveries.fetch_add(1, Ordering::Release);
        self.arrival.notify_all();
    }

    /// Waits for the next tensor from a rank, or until it is certain that none will come. Errors use the ranks'
    /// `names`.
    pub(super) fn receive(&self, from: usize, round: u64, names: &[String]) -> Result<Data> {
        let mut queues = self.queues.lock();
        let mut may_spin = true;
        loop {
            let seen = self.deliveries.load(Ordering::Acquire);
            if let Some(result) = try_receive(&mut queues, from, round, names) {
                return result;
            } else if may_spin {
                let next_delivery = || (self.deliveries.load(Ordering::Acquire) != seen).then_some(());
                may_spin = MutexGuard::unlocked(&mut queues, || spin_for(next_delivery)).is_some();
            } else if self.arrival.wait_for(&mut queues, POLL_INTERVAL).timed_out() {
                MutexGuard::unlocked(&mut queues, limits::check)?;
            }
        }
    }
}

/// `None` if the tensor may still come.
fn try_receive(queues: &mut [PeerQueue], from: usize, round: u64, names: &[String]) -> Option<Result<Data>> {
    for (rank, queue) in queues.iter_mut().enumerate() {
        if let Some(time) = queue.silence {
            return Some(Err(Error::device(&names[rank], PeerError::Silent(time))));
        }
        queue.failures.retain(|(sent_in, _)| *sent_in >= round);
        if let Some((sent_in, reason)) = queue.failures.front()
            && *sent_in == round
        {
            return Some(Err(Error::device(&names[rank], PeerError::Failed { reason: reason.clone() })));
        }
    }
    let queue = &mut queues[from];
    while queue.tensors.pop_front_if(|(sent_in, _)| *sent_in < round).is_some() {}
    if let Some((_, tensor)) = queue.tensors.pop_front_if(|(sent_in, _)| *sent_in == round) {
        return Some(tensor);
    }
    let is_in_later_round = !queue.tensors.is_empty() || !queue.failures.is_empty();
    if queue.is_closed || is_in_later_round {
        return Some(Err(Error::device(&names[from], PeerError::Ended)));
    }
    None
}
