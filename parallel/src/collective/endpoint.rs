//! A rank's end of a transport.

use std::fmt::Display;
use std::sync::Arc;

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Error, Result};

use super::Collectives;
use super::mailbox::{Letter, Mailbox};

/// What carries one rank's letters.
pub(super) trait Post: Send + Sync {
    fn post(&self, to: usize, letter: Letter);

    /// The rank's own mailbox, at which it is about to wait.
    fn mailbox(&self) -> &Mailbox;
}

/// One rank of a group.
pub struct Endpoint {
    pub(super) rank: usize,
    pub(super) round: u64,
    /// What errors call each rank.
    pub(super) names: Arc<[String]>,
    pub(super) post: Arc<dyn Post>,
}

impl Endpoint {
    /// Makes what any rank waits for an error that names this one and the reason.
    pub fn fail(&self, reason: impl Display) {
        for to in 0..self.size() {
            self.post.post(to, Letter::Failed(self.round, reason.to_string()));
        }
    }

    fn check(&self, rank: usize) -> Result<()> {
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
        self.check(to)?;
        self.post.post(to, Letter::Tensor(self.round, Ok(tensor.clone())));
        Ok(())
    }

    fn receive(&self, from: usize) -> Result<Tensor> {
        self.check(from)?;
        self.post.mailbox().take(from, self.round, &self.names)
    }
}

/// `count` ranks for the threads of this process. Tensors pass between them without a copy, and a rank that is
/// dropped has ended.
pub fn threads(count: usize) -> Vec<Endpoint> {
    named_threads(&(0..count).map(|rank| format!("rank {rank}")).collect())
}

pub(crate) fn named_threads(names: &Arc<[String]>) -> Vec<Endpoint> {
    let mailboxes: Arc<[Mailbox]> = names.iter().map(|_| Mailbox::new(names.len())).collect();
    let post = |rank| Arc::new(InProcess { rank, mailboxes: mailboxes.clone() });
    (0..names.len()).map(|rank| Endpoint { rank, round: 0, names: names.clone(), post: post(rank) }).collect()
}

struct InProcess {
    rank: usize,
    mailboxes: Arc<[Mailbox]>,
}

impl Post for InProcess {
    fn post(&self, to: usize, letter: Letter) {
        self.mailboxes[to].deliver(self.rank, letter);
    }

    fn mailbox(&self) -> &Mailbox {
        &self.mailboxes[self.rank]
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        for to in 0..self.mailboxes.len() {
            self.post(to, Letter::Left);
        }
    }
}
