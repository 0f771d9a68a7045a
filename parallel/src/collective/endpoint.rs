//! A rank's end of a transport.

use std::fmt::Display;
use std::sync::Arc;

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Data, Error, Result};

use super::mailbox::{Mailbox, Message};
use super::turns::Turn;
use super::{Collectives, all_reduce_by_sends};

/// Carries one rank's messages.
pub(super) trait Transport: Send + Sync {
    fn send(&self, to: usize, message: Message);

    /// The rank's own mailbox, on which it is about to wait.
    fn mailbox(&self) -> &Mailbox;

    /// Starts an all-reduce over all ranks, if it has a way of its own for such a tensor. The sum then comes as a message from
    /// this rank to itself.
    fn start_all_reduce(&self, _round: u64, _tensor: &Tensor) -> bool {
        false
    }
}

/// One rank's connection to the others, which implements [`Collectives`].
pub struct Endpoint {
    rank: usize,
    round: u64,
    /// The name of each rank in errors.
    names: Arc<[String]>,
    transport: Arc<dyn Transport>,
    /// If two threads share the rank.
    turn: Option<Turn>,
}

impl Endpoint {
    pub(super) fn new(rank: usize, round: u64, names: &Arc<[String]>, transport: Arc<dyn Transport>) -> Self {
        Self { rank, round, names: names.clone(), transport, turn: None }
    }

    /// A task for each of two threads, which do `work` with their number and [take turns](super::turns).
    pub(crate) fn interleave<T, F>(&self, work: F) -> [impl FnOnce() -> Result<T> + use<T, F>; 2]
    where
        F: Fn(usize, &Arc<Self>) -> Result<T> + Clone,
    {
        Turn::pair().map(|turn| {
            let mut world = Self::new(self.rank, self.round, &self.names, self.transport.clone());
            world.turn = Some(turn.clone());
            let work = work.clone();
            move || turn.run(|side| work(side, &Arc::new(world)))
        })
    }

    /// Tells all ranks that this one has failed. Their receives then return an error with its name and the reason.
    pub fn fail(&self, reason: impl Display) {
        for to in 0..self.size() {
            self.transport.send(to, Message::Failed { round: self.round, reason: reason.to_string() });
        }
    }

    /// The name of this rank in errors.
    pub(crate) fn name(&self) -> &str {
        &self.names[self.rank]
    }

    /// Like [`Collectives::send`], but a rank of this process gets a device's tensor as it is.
    pub(crate) fn send_data(&self, to: usize, data: Data) {
        self.note_send();
        self.transport.send(to, Message::Tensor { round: self.round, tensor: Ok(data) });
    }

    pub(crate) fn receive_data(&self, from: usize) -> Result<Data> {
        if let Some(turn) = &self.turn {
            turn.pass()?;
        }
        self.transport.mailbox().receive(from, self.round, &self.names)
    }

    fn note_send(&self) {
        if let Some(turn) = &self.turn {
            turn.note_send();
        }
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        if rank >= self.size() {
            return Err(Error::Input(format!("there is no rank {rank} among {}", self.size())));
        }
        Ok(())
    }
}

impl Collectives for Endpoint {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.names.len()
    }

    fn send(&self, to: usize, tensor: &Tensor) -> Result<()> {
        self.check_rank(to)?;
        self.send_data(to, tensor.into());
        Ok(())
    }

    fn receive(&self, from: usize) -> Result<Tensor> {
        self.check_rank(from)?;
        self.receive_data(from)?.to_host()
    }

    fn all_reduce(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.transport.start_all_reduce(self.round, tensor) {
            self.note_send();
            self.receive(self.rank)
        } else {
            all_reduce_by_sends(self, tensor)
        }
    }
}

/// `count` connected ranks, for threads of this process. Tensors pass between them without a copy. Dropping an endpoint
/// ends its rank.
pub fn threads(count: usize) -> Vec<Endpoint> {
    named_threads(&(0..count).map(|rank| format!("rank {rank}")).collect())
}

pub(crate) fn named_threads(names: &Arc<[String]>) -> Vec<Endpoint> {
    let mailboxes: Arc<[Mailbox]> = names.iter().map(|_| Mailbox::new(names.len())).collect();
    let transport = |rank| Arc::new(InProcess { rank, mailboxes: mailboxes.clone() });
    (0..names.len()).map(|rank| Endpoint::new(rank, 0, names, transport(rank))).collect()
}

struct InProcess {
    rank: usize,
    mailboxes: Arc<[Mailbox]>,
}

impl Transport for InProcess {
    fn send(&self, to: usize, message: Message) {
        self.mailboxes[to].deliver(self.rank, message);
    }

    fn mailbox(&self) -> &Mailbox {
        &self.mailboxes[self.rank]
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        for to in 0..self.mailboxes.len() {
            self.send(to, Message::Closed);
        }
    }
}
