//! A rank's end of a transport.

use std::fmt::Display;
use std::sync::Arc;

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Error, Result};

use super::Collectives;
use super::mailbox::{Mailbox, Message};

/// Carries one rank's messages.
pub(super) trait Transport: Send + Sync {
    fn send(&self, to: usize, message: Message);

    /// The rank's own mailbox, on which it is about to wait.
    fn mailbox(&self) -> &Mailbox;
}

/// One rank's connection to the others, which implements [`Collectives`].
pub struct Endpoint {
    pub(super) rank: usize,
    pub(super) round: u64,
    /// The name of each rank in errors.
    pub(super) names: Arc<[String]>,
    pub(super) transport: Arc<dyn Transport>,
}

impl Endpoint {
    /// Tells all ranks that this one has failed. Their receives then return an error with its name and the reason.
    pub fn fail(&self, reason: impl Display) {
        for to in 0..self.size() {
            self.transport.send(to, Message::Failed { round: self.round, reason: reason.to_string() });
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
        self.transport.send(to, Message::Tensor { round: self.round, tensor: Ok(tensor.clone()) });
        Ok(())
    }

    fn receive(&self, from: usize) -> Result<Tensor> {
        self.check_rank(from)?;
        self.transport.mailbox().receive(from, self.round, &self.names)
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
    (0..names.len()).map(|rank| Endpoint { rank, round: 0, names: names.clone(), transport: transport(rank) }).collect()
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
